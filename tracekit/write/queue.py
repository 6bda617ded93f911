"""The bounded queue between a sampler and a sink, and the thread that empties it."""

import contextlib
import enum
import itertools
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar, cast

import numpy as np

from tracekit import errors
from tracekit.budget import format_size
from tracekit.format.arrays import Piece
from tracekit.format.chunks import WritePlan
from tracekit.format.manifest import Status
from tracekit.format.schema import WARMUP_PREFIX
from tracekit.format.state import Bytes, encode_state
from tracekit.validation import describe
from tracekit.waiting import preserve_interrupts
from tracekit.write.buffers import SealedBuffer, ShardBuffers
from tracekit.write.session import WriteSession

Result = TypeVar("Result")


class Phase(enum.Enum):
    """Warmup, or the sampling after it. The value is the prefix of the phase's stored groups."""

    WARMUP = WARMUP_PREFIX
    SAMPLING = ""

    @classmethod
    def of(cls, group: str) -> "Phase":
        """Return the phase whose draws a stored group holds."""
        return cls.WARMUP if group.startswith(WARMUP_PREFIX) else cls.SAMPLING


DrawCounts: TypeAlias = Mapping[Phase, Sequence[int]]
"""For some phases, a number of draws for each chain. A commit leaves the others as they are."""


@dataclass
class _Task:
    """A use of the session that waits for its turn on the writer's thread."""

    run: Callable[[], object]
    after: int
    """How many sealed buffers, counted from the first, must be written before it runs."""
    is_done: bool = False
    result: object = None


class WriteQueue:
    """Takes draws from any thread, and writes them to a session on a thread of its own.

    Only that thread uses the session from now on, and it closes the session at the end. The queue
    commits when it is told to, and also every `commit_interval` seconds unless that is None.
    """

    def __init__(
        self, session: WriteSession, plan: WritePlan, commit_interval: float | None = None
    ) -> None:
        self.session, self._plan, self.commit_interval = session, plan, commit_interval
        self._sealed: deque[SealedBuffer] = deque()
        self._tasks: deque[_Task] = deque()
        self.buffers = self._split_warmup()
        self._chain_bytes = max(buffers.chain_bytes for buffers in self.buffers.values())
        self.bytes_written = self._bytes_freed = self._buffers_written = 0
        self.seconds_waited = 0.0
        """The time in which at least one thread waited for the sink."""
        self._waited_until, self._last_commit = 0.0, time.monotonic()
        # Always enter the lock itself: Ctrl-C in a Condition's own __enter__ would leave it taken.
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._has_new_draws = self._is_closing = self._is_abandoned = self.is_closed = False
        self._error: BaseException | None = None
        threading.Thread(target=self._run, name="tracekit-writer", daemon=True).start()

    def _split_warmup(self) -> dict[Phase, ShardBuffers]:
        """Give warmup buffers of its own, so that its draws go straight to the warmup groups."""
        manifest, by_phase = self.session.committed, {}
        no_draws = [0] * len(manifest.counts["posterior"])
        for phase in Phase:
            arrays = [a for a in manifest.sampled_arrays() if Phase.of(a.group) is phase]
            counts = manifest.counts.get(phase.value + "posterior", no_draws)
            by_phase[phase] = ShardBuffers(arrays, counts, self._plan, self._sealed.append)
        return by_phase

    @property
    def bytes_held(self) -> int:
        """The size of the buffers that are filling, waiting or being written."""
        return sum(buffers.bytes_allocated for buffers in self.buffers.values()) - self._bytes_freed

    def group_counts(self, counts: DrawCounts | None = None) -> dict[str, tuple[int, ...]]:
        """Return these counts, or those of all the draws that were put, for each stored group."""
        by_group: dict[str, tuple[int, ...]] = {}
        for phase, buffers in self.buffers.items():
            if counts is None or phase in counts:
                row = tuple(buffers.counts if counts is None else counts[phase])
                by_group |= {array.group: row for array in buffers.arrays}
        return by_group

    def put(
        self, phase: Phase, chains: range, values: Mapping[str, np.ndarray], timeout: float | None
    ) -> None:
        """Copy in draws that are by path and lead with (chain, draw), waiting for room.

        Without a timeout they go in a part at a time. With one, they go in whole or not at all.
        """
        buffers, draws = self.buffers[phase], next(iter(values.values())).shape[1]
        with self._lock:
            self._check_open()
            lanes = [chains]
            are_in_step = len(set(buffers.counts[chains.start : chains.stop])) == 1
            if not are_in_step or len(chains) * buffers.chain_bytes > self._capacity(chains):
                lanes = [range(chain, chain + 1) for chain in chains]
            if timeout is not None and draws:
                self._wait_for_room(buffers, lanes, draws, timeout)
            for lane in lanes:
                rows = slice(lane.start - chains.start, lane.stop - chains.start)
                own = {path: array[rows] for path, array in values.items()}
                for part in buffers.parts(lane, draws):
                    if timeout is None:
                        self._wait_for_room(buffers, [lane], 1, timeout=None)
                    buffers.add(lane, own, part)
                    if self._sealed or not self._has_new_draws:
                        self._changed.notify_all()
                    self._has_new_draws = True

    def seal(self, chains: range | None = None) -> None:
        """Queue the half-filled buffers of these chains, or of all chains, to be written."""
        with self._lock:
            for buffers in self.buffers.values():
                buffers.seal(chains)
            self._changed.notify_all()

    @preserve_interrupts()
    def call(self, use: Callable[[WriteSession], Result]) -> Result:
        """Use the session between two writes, and wait for the result."""
        with self._lock:
            self._check_open()
            return cast(Result, self._wait_for(self._submit(lambda: use(self.session), after=0)))

    def save_state(self, entry: int, state: object) -> None:
        """Store a sampler's state in an entry of the checkpoint. The next commit makes it count."""
        parts = encode_state(state)  # A state that cannot be stored must not fail the writer.
        self.call(lambda session: session.save_state(entry, parts))

    @preserve_interrupts()
    def commit_with_state(self, state: object) -> None:
        """Commit all the draws that were put, with a state, in one step that Ctrl-C cannot split.

        From now on the queue commits only when it is told to, so that no draw outruns its state.
        """
        parts = encode_state(state)
        with self._lock:
            self._check_open()
            self.commit_interval = None
            self._wait_for(self._request_commit(None, {}, parts))

    @preserve_interrupts()
    def commit(self, counts: DrawCounts | None = None, **changes: object) -> None:
        """Commit these counts, or all the draws that were put, and wait until that is done.

        `changes` are passed on to `WriteSession.commit`.
        """
        with self._lock:
            self._check_open()
            self._wait_for(self._request_commit(counts, changes))

    @preserve_interrupts()
    def close(self, status: Status, counts: DrawCounts | None = None, **changes: object) -> None:
        """Make the last commit, and wait for it. A second call only reports how the first went."""
        self.request_close(status, counts, **changes)
        self.wait_until_closed()
        self._raise_failure()

    def request_close(
        self, status: Status, counts: DrawCounts | None = None, **changes: object
    ) -> None:
        """Ask for the last commit, which finalizes the trace unless `finalize=False` is passed."""
        with self._lock:
            if not self._is_closing and self._error is None:
                self._request_commit(counts, {"status": status, "finalize": True, **changes})
            self._is_closing = True

    @preserve_interrupts()
    def wait_until_closed(self, timeout: float = math.inf) -> None:
        """Wait until the sink is closed, which releases its lock."""
        deadline = time.monotonic() + timeout
        with self._lock:
            while not self.is_closed and time.monotonic() < deadline:
                self._wait(deadline)

    def abandon(self) -> None:
        """Leave the trace as a kill would, without waiting for the sink."""
        with self._lock:
            self._is_closing = self._is_abandoned = True
            self._changed.notify_all()

    # The methods below run on the callers' threads, under the lock.

    def _wait_for_room(
        self, buffers: ShardBuffers, lanes: list[range], draws: int, timeout: float | None
    ) -> None:
        """Block until the lanes' next `draws` draws fit in the queue. This is the backpressure."""
        limit = self._plan.queue_bytes
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while True:
            needed = sum(buffers.bytes_needed(lane, draws) for lane in lanes)
            if timeout is not None and needed > limit:
                raise errors.InputError(
                    f"With a timeout, a block is queued whole or not at all. This one needs "
                    f"{format_size(needed)}, but the budget leaves {format_size(limit)} for the "
                    "queue. Append fewer draws at a time."
                )
            if self.bytes_held + needed <= self._capacity(lanes[0]):
                return
            if not self._sealed and self.bytes_held + needed > limit:
                self.seal()  # Only half-filled buffers are in the way.
            if not self._sealed:  # Waiting would free nothing.
                return
            if timeout is not None and time.monotonic() >= deadline:
                raise backpressure_timeout(timeout)
            self._wait(deadline)
            self._check_open()

    def _capacity(self, lane: range) -> int:
        """Return the bytes worth holding: every chain's buffers, and a lane's that are written."""
        chains = self._plan.pattern.active + len(lane)
        return min(chains * self._chain_bytes, self._plan.queue_bytes)

    def _wait(self, deadline: float) -> None:
        """Wait for a change, and count the time that no other thread's wait has covered."""
        started = time.monotonic()
        if not self._changed.wait(min(deadline - started, 1.0)):
            self._changed.notify_all()  # Ctrl-C may have kept the writer's thread from waking.
        now = time.monotonic()
        self.seconds_waited += now - max(started, self._waited_until)
        self._waited_until = now

    def _request_commit(
        self, counts: DrawCounts | None, changes: Mapping[str, object], state: Sequence[Bytes] = ()
    ) -> _Task:
        self.seal()
        by_group = self.group_counts(counts)
        self._has_new_draws, self._last_commit = False, time.monotonic()
        after = self._buffers_written + len(self._sealed)

        def commit() -> None:
            if state:
                self.session.save_state(0, state)
            self.session.commit(by_group, **changes)
            if counts is None and not changes:  # Otherwise a move would lose uncommitted draws.
                self.session.make_room()

        return self._submit(commit, after)

    def _submit(self, run: Callable[[], object], after: int) -> _Task:
        self._tasks.append(task := _Task(run, after))
        self._changed.notify_all()
        return task

    def _wait_for(self, task: _Task) -> object:
        while not task.is_done:
            self._raise_failure()
            if self._is_abandoned:
                self._check_open()
            self._changed.wait(1.0)
        return task.result

    def _check_open(self) -> None:
        self._raise_failure()
        if self._is_closing:
            target = self.session.destination.target
            raise errors.InputError(f"The writer of {target} is finalized and takes no more draws.")

    def _raise_failure(self) -> None:
        """If the writer's thread has failed, raise an error that says what that means."""
        error, target = self._error, self.session.destination.target
        if isinstance(error, errors.StalledError):
            raise errors.StalledError(str(error)) from error
        # After damage or a takeover, it would be untrue to say that the earlier draws are intact.
        if isinstance(error, errors.FormatError):
            raise errors.DamageError(f"Writing stopped. {error}") from error
        if isinstance(error, errors.TargetError):
            raise errors.SinkError(f"Writing to {target} failed. {error}") from error
        if error is not None:
            kept = sum(self.session.committed.counts["posterior"])
            raise errors.SinkError(
                f"Writing to {target} failed: {describe(error)}. The {kept:,} draws committed "
                "before that are intact: tracekit.open reads them, and once the cause is fixed, "
                "resume=True (--resume) continues from there."
            ) from error

    # The methods below run on the writer's thread, which holds no lock while it uses the session.

    def _run(self) -> None:
        try:
            with contextlib.closing(self.session), self.session.recording_failure():
                while self.session.committed.status == "running" and (work := self._next_work()):
                    if isinstance(work, _Task):
                        self._run_task(work)
                    else:
                        self._write_buffers(work)
                    del work  # A finished task may hold a large state.
        except BaseException as error:
            with self._lock:
                self._error = error
                for buffers in self.buffers.values():
                    buffers.discard()
                self._sealed.clear()
                self._tasks.clear()
        with self._lock:
            self.is_closed = True
            self._changed.notify_all()

    def _next_work(self) -> _Task | list[Piece] | None:
        """Wait for a task that can run, or else for buffers. Return None once abandoned."""
        with self._lock:
            while not self._is_abandoned:
                until_commit = self._seconds_until_commit()
                if self._has_new_draws and until_commit <= 0 and not self._tasks:
                    self._request_commit(None, {})
                ready = len(self._sealed)
                if self._tasks:
                    ready = self._tasks[0].after - self._buffers_written
                    if ready <= 0:
                        return self._tasks[0]
                if ready:
                    return self._oldest_pieces(ready)
                self._changed.wait(min(until_commit, 3600) if self._has_new_draws else None)
            return None

    def _seconds_until_commit(self) -> float:
        if self.commit_interval is None:
            return math.inf
        if self.session.is_short_of_room and any(self.buffers[Phase.SAMPLING].counts):
            return 0
        return self._last_commit + self.commit_interval - time.monotonic()

    def _oldest_pieces(self, most: int) -> list[Piece]:
        """Return the oldest buffer's piece, and those behind it that fit in the same block."""
        pieces: list[Piece] = []
        size = 0
        for buffer in itertools.islice(self._sealed, most):
            size += buffer.nbytes
            if pieces and size > self._plan.shard_bytes:
                break
            pieces.append(buffer.piece)
        return pieces

    def _run_task(self, task: _Task) -> None:
        task.result = task.run()
        with self._lock:
            self._tasks.popleft().is_done = True
            self._changed.notify_all()

    def _write_buffers(self, pieces: list[Piece]) -> None:
        self.session.write(pieces)
        self.bytes_written += sum(piece.values.nbytes for piece in pieces)
        count = len(pieces)
        pieces.clear()  # The memory must be free before a waiting thread hears that it is.
        with self._lock:
            self._bytes_freed += sum(self._sealed.popleft().nbytes for _ in range(count))
            self._buffers_written += count
            self._changed.notify_all()


def backpressure_timeout(timeout: float) -> errors.BackpressureTimeout:
    """Return the error for an append that found no room in time."""
    return errors.BackpressureTimeout(
        f"The sink made no room within {timeout:g} s, and none of the block was taken. "
        "Append it again, or allow more time."
    )
