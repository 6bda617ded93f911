"""The bounded queue between a sampler and a sink, and the thread that empties it."""

import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from tracekit.budget import format_size
from tracekit.errors import (
    BackpressureTimeout,
    DamageError,
    FormatError,
    InputError,
    SinkError,
    StalledError,
    TargetError,
)
from tracekit.format.arrays import Piece, shard_pieces
from tracekit.format.chunks import WritePlan
from tracekit.format.manifest import Status
from tracekit.validation import describe
from tracekit.waiting import preserve_interrupts
from tracekit.write.buffers import Counts, Lane, ShardBuffers
from tracekit.write.session import WriteSession

T = TypeVar("T")


@dataclass
class _Task:
    run: Callable[[WriteSession], Any]
    after: int
    """How many sealed buffers, counted from the start of the run, must be written first."""
    done: bool = False
    result: Any = None


class WriteQueue:
    """Takes draws from any thread, and from here on makes every call to the store itself.

    It commits by itself every `interval` seconds, and when it is told to.
    """

    def __init__(self, store: WriteSession, plan: WritePlan, interval: float = math.inf) -> None:
        self.store = store
        self.bytes_written = 0
        self.seconds_waited = 0.0
        """The time in which at least one thread waited for the sink."""
        self._waited_until = 0.0
        self._target, self._plan, self._interval = store.destination.target, plan, interval
        self.staging = ShardBuffers(store.committed.sampled_arrays(), store.committed.counts, plan)
        one = max(self.staging.row_bytes(Lane(warmup, range(1))) for warmup in (False, True))
        self._chain_bytes = one
        # Entered by itself: Ctrl-C inside a Condition's own __enter__ would leave it taken.
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._tasks: deque[_Task] = deque()
        self._buffers_written = 0
        self._dirty = False
        self._last_commit = time.monotonic()
        self._closing = self._abandoned = self._ended = False
        self._error: BaseException | None = None
        threading.Thread(target=self._run, name="tracekit-writer", daemon=True).start()

    @property
    def is_open(self) -> bool:
        return not self._ended

    def put(
        self, lane: Lane, values: Mapping[str, np.ndarray], timeout: float | None = None
    ) -> None:
        """Copy in draws, by array path and led by (chain, draw), waiting while there is no room."""
        draws = next(iter(values.values())).shape[1]
        with self._lock:
            self._check_open()
            parts = self._split(lane, values) if draws else []
            if timeout is not None and parts:
                self._admit_whole([part for part, _ in parts], draws, timeout)
            for part, own in parts:
                self._feed(part, own, draws, wait=timeout is None)

    def seal(self, chains: range) -> None:
        """Send half-filled buffers on their way, because these chains are going to rest."""
        with self._lock:
            for warmup in (False, True):
                self.staging.seal_overlapping(Lane(warmup, chains))
            self._changed.notify_all()

    @preserve_interrupts()
    def call(self, run: Callable[[WriteSession], T]) -> T:
        """Use the store between two writes, and wait for the result."""
        with self._lock:
            self._check_open()
            result: T = self._await(self._queue(run, after=0))
            return result

    @preserve_interrupts()
    def commit(self, counts: Counts | None = None, **changes: Any) -> None:
        """Commit these counts, or all that was put so far, and wait for it."""
        with self._lock:
            self._check_open()
            self._await(self._request_commit(counts, **changes))

    @preserve_interrupts()
    def close(
        self, status: Status, counts: Counts | None = None, *, finalize: bool = True, **changes: Any
    ) -> None:
        """Make the last commit. After the first call, only reports how that went."""
        with self._lock:
            self.request_close(status, counts, finalize=finalize, **changes)
            self.wait_until_closed()
        self._raise_failure()

    def request_close(self, status: Status, counts: Counts | None = None, **changes: Any) -> None:
        """Ask for the last commit, without waiting for it."""
        with self._lock:
            if not self._closing and self._error is None:
                self._request_commit(counts, status=status, **changes)
            self._closing = True

    @preserve_interrupts()
    def wait_until_closed(self, timeout: float = math.inf) -> None:
        """Wait until the sink is closed, which releases its lock."""
        deadline = time.monotonic() + timeout
        with self._lock:
            while not self._ended and time.monotonic() < deadline:
                self._wait(deadline)

    def abandon(self) -> None:
        """Leave the trace as a kill would, without waiting for the sink."""
        with self._lock:
            self._closing = self._abandoned = True
            self._changed.notify_all()

    # The producer's side. All of it runs under the lock.

    def _split(
        self, lane: Lane, values: Mapping[str, np.ndarray]
    ) -> list[tuple[Lane, Mapping[str, np.ndarray]]]:
        """The lane as it is, or chain by chain if they are out of step or too large together."""
        counts = self.staging.counts[lane.warmup][lane.chains.start : lane.chains.stop]
        if len(set(counts)) == 1 and self.staging.row_bytes(lane) <= self._capacity(lane):
            return [(lane, values)]
        return [
            (
                Lane(lane.warmup, range(chain, chain + 1)),
                {path: array[i : i + 1] for path, array in values.items()},
            )
            for i, chain in enumerate(lane.chains)
        ]

    def _feed(
        self, lane: Lane, values: Mapping[str, np.ndarray], draws: int, *, wait: bool
    ) -> None:
        for part in self.staging.parts(lane, draws):
            if wait:
                self._make_room(lambda: self.staging.bytes_to_take(lane, 1), lane, math.inf)
            self.staging.take(lane, values, part)
            if self.staging.sealed or not self._dirty:
                self._changed.notify_all()
            self._dirty = True

    def _admit_whole(self, lanes: list[Lane], draws: int, timeout: float) -> None:
        def needed() -> int:
            size = sum(self.staging.bytes_to_take(lane, draws) for lane in lanes)
            if size > self._plan.queue_bytes:
                raise InputError(
                    f"With a timeout a block is queued whole or not at all, and this one needs "
                    f"{format_size(size)} where the budget leaves "
                    f"{format_size(self._plan.queue_bytes)}. Append fewer draws at a time."
                )
            return size

        if not self._make_room(needed, lanes[0], time.monotonic() + timeout):
            raise timed_out(timeout)

    def _capacity(self, lane: Lane) -> int:
        """Every chain fills its buffers while one lane's are written; more would be no faster."""
        chains = self._plan.pattern.active + len(lane.chains)
        return min(chains * self._chain_bytes, self._plan.queue_bytes)

    def _make_room(self, needed: Callable[[], int], lane: Lane, deadline: float) -> bool:
        while self.staging.held + needed() > self._capacity(lane):
            if not self.staging.sealed:
                # Only half-filled buffers are in the way, so waiting would free nothing.
                if self.staging.held + needed() <= self._plan.queue_bytes:
                    break
                self.staging.seal_all()
                self._changed.notify_all()
                if not self.staging.sealed:
                    break
            if time.monotonic() >= deadline:
                return False
            self._wait(deadline)
            self._check_open()
        return True

    def _wait(self, deadline: float) -> None:
        started = time.monotonic()
        if not self._changed.wait(min(deadline - started, 1.0)):
            self._changed.notify_all()  # in case Ctrl-C kept the last word from the writer
        self._count_wait(started)

    def _count_wait(self, started: float) -> None:
        """Add a wait that has just ended, less the part that another thread's wait has covered."""
        now = time.monotonic()
        self.seconds_waited += now - max(started, self._waited_until)
        self._waited_until = now

    def _queue(self, run: Callable[[WriteSession], Any], after: int) -> _Task:
        self._tasks.append(task := _Task(run, after))
        self._changed.notify_all()
        return task

    def _await(self, task: _Task) -> Any:
        while not task.done:
            self._raise_failure()
            if self._abandoned:
                self._check_open()
            self._changed.wait(1.0)
        return task.result

    def _request_commit(self, counts: Counts | None = None, **changes: Any) -> _Task:
        self.staging.seal_all()
        by_group = self.staging.group_counts(counts)
        self._dirty, self._last_commit = False, time.monotonic()
        after = self._buffers_written + len(self.staging.sealed)
        return self._queue(lambda store: store.commit(by_group, **changes), after)

    def _check_open(self) -> None:
        self._raise_failure()
        if self._closing:
            raise InputError(f"The writer of {self._target} is finalized and takes no more draws.")

    def _raise_failure(self) -> None:
        if isinstance(self._error, StalledError):
            raise StalledError(str(self._error)) from self._error
        # After these two, it would be untrue to say that all earlier draws are there to resume.
        if isinstance(self._error, FormatError):
            raise DamageError(f"Writing stopped. {self._error}") from self._error
        if isinstance(self._error, TargetError):
            raise SinkError(f"Writing to {self._target} failed. {self._error}") from self._error
        if self._error is not None:
            kept = sum(self.store.committed.counts["posterior"])
            raise SinkError(
                f"Writing to {self._target} failed: {describe(self._error)}. The {kept:,} draws "
                "committed before that are intact: tracekit.open reads them, and once the cause "
                "is mended, resume=True (--resume) goes on from there."
            ) from self._error

    # The background thread's side.

    def _run(self) -> None:
        try:
            with contextlib.closing(self.store.sink):
                try:
                    while self.store.committed.status == "running" and not self._abandoned:
                        self._step()
                except BaseException:
                    # A full disk may refuse even this, and the status then stays "running".
                    with contextlib.suppress(Exception):
                        self.store.mark_failed()
                    raise
        except BaseException as error:
            with self._lock:
                self._error = error
                self.staging.discard()
                self._tasks.clear()
        with self._lock:
            self._ended = True
            self._changed.notify_all()

    def _step(self) -> None:
        work = self._next_work()
        if isinstance(work, _Task):
            work.result = work.run(self.store)
            with self._lock:
                self._tasks.popleft().done = True
                self._changed.notify_all()
            return
        buffers = len(work)
        self.store.write(piece for buffer in work for piece in shard_pieces(buffer))
        self.bytes_written += sum(buffer.values.nbytes for buffer in work)
        del work  # the memory must be free before the producer hears that it is
        with self._lock:
            for _ in range(buffers):
                self.staging.held -= self.staging.sealed.popleft().held
            self._buffers_written += buffers
            self._changed.notify_all()

    def _next_work(self) -> _Task | list[Piece]:
        with self._lock:
            while not self._abandoned:
                due = self._last_commit + self._interval - time.monotonic()
                if self._dirty and due <= 0 and not self._tasks:
                    self._request_commit()
                ready = len(self.staging.sealed)
                if self._tasks:
                    ready = self._tasks[0].after - self._buffers_written
                    if ready <= 0:
                        return self._tasks[0]
                if ready:
                    return self._oldest(ready)
                self._changed.wait(min(due, 3600) if self._dirty else None)
            return []

    def _oldest(self, most: int) -> list[Piece]:
        """The oldest buffer, and the small ones behind it that fit the same block."""
        pieces: list[Piece] = []
        size = 0
        for piece, held in self.staging.sealed:
            size += held
            if pieces and (len(pieces) == most or size > self._plan.shard_bytes):
                break
            pieces.append(piece)
        return pieces


def timed_out(timeout: float) -> BackpressureTimeout:
    return BackpressureTimeout(
        f"The sink made no room within {timeout:g} s, and none of the block was taken. "
        "Append it again, or allow more time."
    )
