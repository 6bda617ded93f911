"""The bounded queue between a sampler and a sink, and the thread that empties it."""

import contextlib
import dataclasses
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from numpy.typing import NDArray

from tracekit.arrays import Block, Piece, shard_pieces
from tracekit.checks import describe
from tracekit.errors import BackpressureTimeout, InputError, SinkError
from tracekit.layout.chunks import WritePlan
from tracekit.manifest import Manifest, Status
from tracekit.protocol import TraceSink
from tracekit.sizes import format_size
from tracekit.target import Target
from tracekit.writer.staging import Lane, Staging


class _Commit(NamedTuple):
    manifest: Manifest
    after: int
    """How many sealed buffers, counted from the start of the run, must be written first."""


class Pipeline:
    """Takes draws from any thread, and from here on makes every call to the sink itself."""

    def __init__(
        self, sink: TraceSink, target: Target, manifest: Manifest, plan: WritePlan, interval: float
    ) -> None:
        self.committed = manifest
        self.bytes_written = 0
        self.seconds_waited = 0.0
        self._sink, self._target, self._plan, self._interval = sink, target, plan, interval
        self.staging = Staging(manifest.layout, len(manifest.counts["posterior"]))
        # Two rows let one fill while the other is written; a longer queue would be no faster.
        active = range(plan.arrival.active)
        row = max(self.staging.row_bytes(Lane(warmup, active)) for warmup in (False, True))
        self._capacity = min(2 * row, plan.queue_bytes)
        self._changed = threading.Condition()
        self._commits: list[_Commit] = []
        self._buffers_written = 0
        self._dirty = False
        self._last_commit = time.monotonic()
        self._closing = False
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._run, name="tracekit-writer", daemon=True)
        self._thread.start()

    def put(
        self, lane: Lane, values: Mapping[str, NDArray[Any]], timeout: float | None = None
    ) -> None:
        """Copy in draws, by array path and led by (chain, draw), waiting while there is no room."""
        draws = next(iter(values.values())).shape[1]
        with self._changed:
            self._check_open()
            parts = self._split(lane, values) if draws else []
            if timeout is not None:
                self._admit_whole([part for part, _ in parts], draws, timeout)
            for part, own in parts:
                self._feed(part, own, draws, wait=timeout is None)

    def seal(self) -> None:
        """Send half-filled buffers on their way, because their chains are going to rest."""
        with self._changed:
            self.staging.seal_all()
            self._changed.notify_all()

    def flush(self) -> None:
        """Commit all that was put so far, and wait for it."""
        with self._changed:
            self._check_open()
            if self._dirty:
                self._request_commit("running")
            awaited = self._commits[-1:]
            while awaited and any(commit is awaited[0] for commit in self._commits):
                self._wait(math.inf)
            self._raise_failure()

    def close(self, status: Status) -> None:
        """Write what is left and finalize. After the first call, only reports how that went."""
        with self._changed:
            if not self._closing and self._error is None:
                self._request_commit(status)
            self._closing = True
        started = time.monotonic()
        self._thread.join()
        self.seconds_waited += time.monotonic() - started
        self._raise_failure()

    # The producer's side. All of it runs under the lock.

    def _split(
        self, lane: Lane, values: Mapping[str, NDArray[Any]]
    ) -> list[tuple[Lane, Mapping[str, NDArray[Any]]]]:
        """The lane as it is, or chain by chain if they are out of step or too large together."""
        counts = self.staging.counts[lane.warmup][lane.chains.start : lane.chains.stop]
        if len(set(counts)) == 1 and self.staging.row_bytes(lane) <= self._capacity:
            return [(lane, values)]
        return [
            (
                Lane(lane.warmup, range(chain, chain + 1)),
                {path: array[i : i + 1] for path, array in values.items()},
            )
            for i, chain in enumerate(lane.chains)
        ]

    def _feed(
        self, lane: Lane, values: Mapping[str, NDArray[Any]], draws: int, *, wait: bool
    ) -> None:
        done = 0
        while done < draws:
            if wait:
                self._make_room(lambda: self.staging.bytes_to_take(lane, 1), math.inf)
            step = min(draws - done, self.staging.until_edge(lane))
            self.staging.take(lane, values, slice(done, done + step))
            done += step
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

        if not self._make_room(needed, time.monotonic() + timeout):
            raise timed_out(timeout)

    def _make_room(self, needed: Callable[[], int], deadline: float) -> bool:
        while self.staging.held + needed() > self._capacity:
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
        self._changed.wait(min(deadline - started, 1.0))
        self.seconds_waited += time.monotonic() - started

    def _request_commit(self, status: Status) -> None:
        self.staging.seal_all()
        counts = self.staging.group_counts()
        manifest = dataclasses.replace(self.committed, status=status, counts=counts)
        self._commits.append(_Commit(manifest, self._buffers_written + len(self.staging.sealed)))
        self._dirty, self._last_commit = False, time.monotonic()
        self._changed.notify_all()

    def _check_open(self) -> None:
        self._raise_failure()
        if self._closing:
            raise InputError(f"The writer of {self._target} is finalized and takes no more draws.")

    def _raise_failure(self) -> None:
        if self._error is not None:
            kept = sum(self.committed.counts["posterior"])
            raise SinkError(
                f"Writing to {self._target} failed: {describe(self._error)}. The {kept:,} draws "
                "committed before that are intact, and tracekit.open reads them."
            ) from self._error

    # The background thread's side.

    def _run(self) -> None:
        try:
            with contextlib.closing(self._sink):
                try:
                    while self.committed.status == "running":
                        self._step()
                except BaseException:
                    # A full disk may refuse even this, and the status then stays "running".
                    with contextlib.suppress(Exception):
                        self._mark_failed()
                    raise
        except BaseException as error:
            with self._changed:
                self._error = error
                self.staging.discard()
                self._commits.clear()
                self._changed.notify_all()

    def _mark_failed(self) -> None:
        # A commit that raised may still have landed, and must not be undone.
        stored = self._sink.manifest()
        if stored is not None and stored.id == self.committed.id:
            self.committed = stored
            if stored.status == "running":
                self._sink.finalize(dataclasses.replace(stored, status="failed"))

    def _step(self) -> None:
        work = self._next_work()
        if isinstance(work, Manifest):
            (self._sink.commit if work.status == "running" else self._sink.finalize)(work)
            with self._changed:
                self.committed = self._commits.pop(0).manifest
                self._changed.notify_all()
            return
        buffers = len(work)
        self._write(work)
        del work  # the memory must be free before the producer hears that it is
        with self._changed:
            for _ in range(buffers):
                self.staging.held -= self.staging.sealed.popleft().held
            self._buffers_written += buffers
            self._changed.notify_all()

    def _next_work(self) -> Manifest | list[Piece]:
        with self._changed:
            while True:
                due = self._last_commit + self._interval - time.monotonic()
                if self._dirty and due <= 0 and not self._commits:
                    self._request_commit("running")
                ready = len(self.staging.sealed)
                if self._commits:
                    ready = self._commits[0].after - self._buffers_written
                    if not ready:
                        return self._commits[0].manifest
                if ready:
                    return self._oldest(ready)
                self._changed.wait(due if self._dirty else None)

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

    def _write(self, buffers: list[Piece]) -> None:
        pieces = (piece for buffer in buffers for piece in shard_pieces(buffer))
        for block in blocks(pieces, self._plan.shard_bytes):
            self._sink.append(block)
            self.bytes_written += sum(piece.values.nbytes for piece in block)


def timed_out(timeout: float) -> BackpressureTimeout:
    return BackpressureTimeout(
        f"The sink made no room within {timeout:g} s, and none of the block was taken. "
        "Append it again, or allow more time."
    )


def blocks(pieces: Iterable[Piece], limit: int) -> Iterator[Block]:
    """Pieces in blocks that touch at most `limit` bytes of shards, and no shard twice."""
    block: dict[tuple[object, ...], Piece] = {}
    size = 0
    for piece in pieces:
        array = piece.array
        shard = (
            array.path,
            *(a.start // n for a, n in zip(piece.region, array.shards, strict=True)),
        )
        cost = math.prod(array.shards) * array.numpy_dtype.itemsize
        if block and (size + cost > limit or shard in block):
            yield tuple(block.values())
            block, size = {}, 0
        block[shard] = piece
        size += cost
    if block:
        yield tuple(block.values())
