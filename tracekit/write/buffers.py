"""Gathering appended draws into buffers one shard tall, so that a shard is written once."""

import math
import mmap
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tracekit.budget import MIB
from tracekit.format.arrays import ArraySpec, Piece, whole
from tracekit.format.chunks import WritePlan
from tracekit.schema import WARMUP_PREFIX

Counts = Mapping[bool, Sequence[int]]
"""The draws of each chain: in warmup under True, and after it under False."""


class Lane(NamedTuple):
    """Chains that receive the same draws of one phase at the same time."""

    warmup: bool
    chains: range


class Sealed(NamedTuple):
    """A buffer's filled part, and the bytes that writing it will free."""

    piece: Piece
    held: int


@dataclass(frozen=True)
class _Buffer:
    array: ArraySpec
    start: int
    values: np.ndarray

    @property
    def stop(self) -> int:
        return self.start + int(self.values.shape[1])


class ShardBuffers:
    """Open buffers, sealed ones, and the bytes that both hold. The caller does the locking."""

    def __init__(
        self, drawn: Sequence[ArraySpec], counts: Mapping[str, Sequence[int]], plan: WritePlan
    ) -> None:
        self.arrays = {
            warmup: [a for a in drawn if a.group.startswith(WARMUP_PREFIX) == warmup]
            for warmup in (False, True)
        }
        self.counts = {
            warmup: list(counts[arrays[0].group]) if arrays else []
            for warmup, arrays in self.arrays.items()
        }
        self._heights = _heights(self.arrays.values(), plan)
        self.sealed: deque[Sealed] = deque()
        self.held = 0
        self._open: dict[Lane, dict[str, _Buffer]] = {}

    def group_counts(self, counts: Counts | None = None) -> dict[str, tuple[int, ...]]:
        """`counts`, or those of all that was taken, for each stored group."""
        rows = {warmup: tuple(row) for warmup, row in (counts or self.counts).items()}
        return {a.group: rows[warmup] for warmup, arrays in self.arrays.items() for a in arrays}

    def row_bytes(self, lane: Lane) -> int:
        """What a lane holds with a buffer open for every variable."""
        return sum(_nbytes(a, lane, self._heights[a.path]) for a in self.arrays[lane.warmup])

    def parts(self, lane: Lane, draws: int) -> Iterator[slice]:
        """The lane's next draws, cut wherever some variable's buffer becomes full."""
        first, done = self._position(lane), 0
        while done < draws:
            edge = min(self._edge(array, first + done) for array in self.arrays[lane.warmup])
            yield slice(done, done := min(edge - first, draws))

    def bytes_to_take(self, lane: Lane, draws: int) -> int:
        """The size of the new buffers that `draws` more draws would need."""
        at, buffers, total = self._position(lane), self._open.get(lane, {}), 0
        for array in self.arrays[lane.warmup]:
            covered = buffers[array.path].stop if array.path in buffers else at
            total += _nbytes(array, lane, self._edge(array, at + draws - 1) - covered)
        return total

    def take(self, lane: Lane, values: Mapping[str, np.ndarray], part: slice) -> None:
        """Copy `part` of each array's draws, which is one of `parts`.

        The count moves only after every copy, and a buffer is queued before it is forgotten, so
        Ctrl-C anywhere in here cannot lead to a commit of draws that are not all there.
        """
        at = self._position(lane)
        end = at + part.stop - part.start
        if lane in self._open:
            self._seal(lane, only_full=True)  # in case Ctrl-C came just before the last call did
        if lane not in self._open:
            self.seal_overlapping(lane)
        buffers = self._open.setdefault(lane, {})
        for array in self.arrays[lane.warmup]:
            if array.path not in buffers:
                shape = (len(lane.chains), self._edge(array, at) - at, *array.shape[2:])
                buffers[array.path] = _Buffer(array, at, _allocate(shape, array.numpy_dtype))
                self.held += buffers[array.path].values.nbytes
            buffer = buffers[array.path]
            into = buffer.values[:, at - buffer.start : end - buffer.start]
            with np.errstate(over="ignore"):  # the writer has warned of that, and named it
                into[...] = values[array.path][:, part]
        self.counts[lane.warmup][lane.chains.start : lane.chains.stop] = [end] * len(lane.chains)
        self._seal(lane, only_full=True)

    def seal_all(self) -> bool:
        """Seal every open buffer, full or not. Returns whether there was one."""
        lanes = list(self._open)
        for lane in lanes:
            self._seal(lane)
        return bool(lanes)

    def discard(self) -> None:
        self._open.clear()
        self.sealed.clear()
        self.held = 0

    def _edge(self, array: ArraySpec, draw: int) -> int:
        """Where the buffer that holds `draw` ends."""
        height, shard = self._heights[array.path], draw - draw % array.shards[1]
        within = min(((draw - shard) // height + 1) * height, array.shards[1])
        return min(shard + within, array.shape[1])

    def _position(self, lane: Lane) -> int:
        return self.counts[lane.warmup][lane.chains.start]

    def seal_overlapping(self, lane: Lane) -> None:
        for other in list(self._open):
            apart = other.chains.stop <= lane.chains.start or lane.chains.stop <= other.chains.start
            if other.warmup == lane.warmup and not apart:
                self._seal(other)

    def _seal(self, lane: Lane, *, only_full: bool = False) -> None:
        at, buffers = self._position(lane), self._open[lane]
        for path, buffer in list(buffers.items()):
            if at == buffer.stop or not only_full:
                chains = slice(lane.chains.start, lane.chains.stop)
                region = (chains, slice(buffer.start, at), *whole(buffer.array.shape[2:]))
                piece = Piece(buffer.array, region, buffer.values[:, : at - buffer.start])
                self.sealed.append(Sealed(piece, buffer.values.nbytes))
                del buffers[path]
        if not buffers:
            del self._open[lane]


def _allocate(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Large buffers bypass malloc, whose leftovers would add to them by as much again."""
    size = math.prod(shape) * dtype.itemsize
    if size < MIB:
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, mmap.mmap(-1, size, access=mmap.ACCESS_COPY))


def _heights(phases: Iterable[list[ArraySpec]], plan: WritePlan) -> dict[str, int]:
    """A shard's height, or less if the trace was laid out for a larger budget than this one."""
    heights: dict[str, int] = {}
    lane = Lane(False, range(plan.pattern.active))
    for arrays in phases:
        row = sum(_nbytes(array, lane, array.shards[1]) for array in arrays)
        room = (plan.queue_bytes - sum(_nbytes(array, lane, 1) for array in arrays)) // 2
        share = 1 if row <= plan.row_bytes else min(room / row, 1)
        heights |= {array.path: max(int(share * array.shards[1]), 1) for array in arrays}
    return heights


def _nbytes(array: ArraySpec, lane: Lane, draws: int) -> int:
    return len(lane.chains) * draws * math.prod(array.shape[2:]) * array.numpy_dtype.itemsize
