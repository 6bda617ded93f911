"""Gathering appended draws into buffers one shard tall, so that each shard is written once.

A *lane* is a range of chains that receive the same draws at the same time. It has one buffer for
each array. To *seal* a buffer is to stop filling it, and pass it on to be written.
"""

import contextlib
import math
import mmap
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tracekit.budget import MIB
from tracekit.format.arrays import ArraySpec, Piece, draw_nbytes, whole
from tracekit.format.chunks import WritePlan

_MIN_DRAWS_TO_TRANSPOSE = 8  # a cache line of float64


class SealedBuffer(NamedTuple):
    """The filled part of a buffer, and the size of the whole buffer."""

    piece: Piece
    nbytes: int


class _Buffer(NamedTuple):
    """Room for the draws of one array from `start` up to `stop`."""

    start: int
    stop: int
    values: np.ndarray


class ShardBuffers:
    """The buffers that are being filled, for arrays whose draws always arrive together.

    `counts` are the draws that each chain has so far. The caller does any locking.
    """

    def __init__(
        self,
        arrays: Sequence[ArraySpec],
        counts: Sequence[int],
        plan: WritePlan,
        on_sealed: Callable[[SealedBuffer], None],
    ) -> None:
        self.arrays, self.counts, self._on_sealed = arrays, list(counts), on_sealed
        self._heights = _buffer_heights(arrays, plan)
        self._open: dict[range, dict[str, _Buffer]] = {}
        self.chain_bytes = sum(self._heights[array.path] * draw_nbytes(array) for array in arrays)
        """The size of one chain's buffers."""
        self.bytes_allocated = 0
        """The size of all the buffers that were ever opened."""

    def parts(self, lane: range, draws: int) -> Iterator[slice]:
        """Cut the lane's next `draws` draws wherever some array's buffer becomes full."""
        first, done = self.counts[lane.start], 0
        while done < draws:
            edge = min(self._buffer_end(array, first + done) for array in self.arrays)
            yield slice(done, done := min(edge - first, draws))

    def bytes_needed(self, lane: range, draws: int) -> int:
        """Return the size of the new buffers that `draws` more draws would need."""
        first, buffers, total = self.counts[lane.start], self._open.get(lane, {}), 0
        for array in self.arrays:
            covered = buffers[array.path].stop if array.path in buffers else first
            total += (self._buffer_end(array, first + draws - 1) - covered) * draw_nbytes(array)
        return len(lane) * total

    def add(self, lane: range, values: Mapping[str, np.ndarray], part: slice) -> None:
        """Copy one of the `parts` of `values`, which are by path and lead with (chain, draw).

        The counts move only after every copy, and a buffer is passed on before it is forgotten.
        So Ctrl-C anywhere in here cannot lead to a commit of draws that are not all there.
        """
        first = self.counts[lane.start]
        end = first + part.stop - part.start
        if lane in self._open:
            self._seal_lane(lane, only_full=True)  # Ctrl-C may have kept the last call from it.
        if lane not in self._open:
            self.seal(lane)  # Its chains may have buffers in other lanes.
        buffers = self._open.setdefault(lane, {})
        for array in self.arrays:
            if array.path not in buffers:
                stop = self._buffer_end(array, first)
                room = _make_room(array, len(lane), stop - first, values[array.path].shape[1])
                buffers[array.path] = _Buffer(first, stop, room)
                self.bytes_allocated += room.nbytes
            start, _, room = buffers[array.path]
            room[:, first - start : end - start] = values[array.path][:, part]
        self.counts[lane.start : lane.stop] = [end] * len(lane)
        self._seal_lane(lane, only_full=True)

    def seal(self, chains: range | None = None) -> None:
        """Seal the buffers that hold any of these chains, or all buffers, full or not."""
        for lane in list(self._open):
            if chains is None or (lane.start < chains.stop and chains.start < lane.stop):
                self._seal_lane(lane)

    def discard(self) -> None:
        """Free the open buffers without writing them."""
        self._open.clear()

    def _seal_lane(self, lane: range, *, only_full: bool = False) -> None:
        end, buffers = self.counts[lane.start], self._open[lane]
        for array in (array for array in self.arrays if array.path in buffers):
            start, stop, room = buffers[array.path]
            if end == stop or not only_full:
                region = (slice(lane.start, lane.stop), slice(start, end), *whole(array.shape[2:]))
                piece = Piece(array, region, room[:, : end - start])
                self._on_sealed(SealedBuffer(piece, room.nbytes))
                del buffers[array.path]
        if not buffers:
            del self._open[lane]

    def _buffer_end(self, array: ArraySpec, draw: int) -> int:
        """Return where the buffer that holds `draw` ends. No buffer crosses a shard's edge."""
        height, shard_start = self._heights[array.path], draw - draw % array.shards[1]
        within_shard = min(((draw - shard_start) // height + 1) * height, array.shards[1])
        return min(shard_start + within_shard, array.shape[1])


def _buffer_heights(arrays: Sequence[ArraySpec], plan: WritePlan) -> dict[str, int]:
    """Return each array's shard height, or less if the trace was laid out for a larger budget."""
    one_draw = plan.pattern.active * sum(map(draw_nbytes, arrays))
    row = plan.pattern.active * sum(array.shards[1] * draw_nbytes(array) for array in arrays)
    room = (plan.queue_bytes - one_draw) // 2  # One row fills while another is written.
    share = 1 if row <= plan.row_bytes else min(room / row, 1)
    return {array.path: max(int(share * array.shards[1]), 1) for array in arrays}


def _make_room(array: ArraySpec, chains: int, height: int, draws_at_once: int) -> np.ndarray:
    """Make a buffer of the shape (chain, draw, ...).

    If a chunk holds one parameter of many chains, each series is kept together in memory, where
    the sink and the checksum find it sooner. That pays only if several draws arrive at once.
    """
    is_narrow = array.chunks[0] > 1 and math.prod(array.chunks[2:]) == 1
    if is_narrow and draws_at_once >= _MIN_DRAWS_TO_TRANSPOSE:
        return np.moveaxis(_allocate((chains, *array.shape[2:], height), array.numpy_dtype), -1, 1)
    return _allocate((chains, height, *array.shape[2:]), array.numpy_dtype)


def _allocate(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Make a buffer. A large one bypasses malloc, whose leftovers would double its cost."""
    size = math.prod(shape) * dtype.itemsize
    if size < MIB:
        return np.empty(shape, dtype)
    memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    if sys.platform == "linux":  # Faults of small pages would take longer than the copying does.
        with contextlib.suppress(OSError):  # The kernel may be built without huge pages.
            memory.madvise(mmap.MADV_HUGEPAGE)
    return np.ndarray(shape, dtype, memory)
