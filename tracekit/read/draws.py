"""One variable's draws in a view of a trace, read as plain arrays."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tracekit.format.arrays import ArraySpec, Region, split_region, whole
from tracekit.read.source import Positions, Source


@dataclass(frozen=True)
class StoredRange:
    array: ArraySpec
    draws: range


@dataclass(frozen=True)
class Draws:
    """Chosen chains of one or more ranges of stored draws, laid end to end."""

    source: Source
    ranges: Sequence[StoredRange]
    stored_chains: tuple[int, ...]

    @property
    def chains(self) -> int:
        return len(self.stored_chains)

    @property
    def count(self) -> int:
        return sum(len(stretch.draws) for stretch in self.ranges)

    @property
    def shape(self) -> tuple[int, ...]:
        """That of one draw."""
        return self.ranges[0].array.shape[2:]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def chunks(self) -> tuple[int, ...]:
        return self.ranges[0].array.chunks

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.ranges[0].array.numpy_dtype

    @property
    def series_bytes(self) -> int:
        """All the draws of one parameter."""
        return self.chains * self.count * self.dtype.itemsize

    @property
    def reading_bytes(self) -> int:
        return max(self.source.reading_bytes(stretch.array) for stretch in self.ranges)

    def read(self, chains: range, draws: range, region: Region | None = None) -> NDArray[Any]:
        """As (chain, draw, parameter), with `region` of each draw made flat."""
        rest = [range(axis.start, axis.stop) for axis in region or whole(self.shape)]
        values = self.take(chains, draws, rest)
        return values.reshape(len(chains), len(draws), math.prod(map(len, rest)))

    def read_parameter(self, position: int) -> NDArray[np.float64]:
        """Read the parameter at this flat position in a draw, as (chain, draw)."""
        region = tuple(slice(i, i + 1) for i in np.unravel_index(position, self.shape))
        return self.read(range(self.chains), range(self.count), region)[..., 0].astype(float)

    def take(self, chains: Positions, draws: Positions, rest: Sequence[Positions]) -> NDArray[Any]:
        """The values at every combination of these positions."""
        chains = _compact(np.array([self.stored_chains[i] for i in chains], np.intp))
        wanted = np.asarray(draws, np.intp)
        shape = [len(axis) for axis in (chains, wanted, *rest)]
        result, first = None, 0
        for stretch in self.ranges:
            inside = (first <= wanted) & (wanted < first + len(stretch.draws))
            stored = _compact((wanted[inside] - first) * stretch.draws.step + stretch.draws.start)
            values = self.source.read(stretch.array, [chains, stored, *rest])
            if inside.all():
                return values
            result = np.empty(shape, self.dtype) if result is None else result
            result[:, inside] = values
            first += len(stretch.draws)
        assert result is not None
        return result

    def shard_lengths(self) -> tuple[int, ...]:
        """How many of these draws each stored shard holds."""
        spans = ((slice(s.draws.start, s.draws.stop), s.array.shards[1]) for s in self.ranges)
        parts = (
            part.in_array[0] for span, tall in spans for part in split_region((span,), (tall,))
        )
        return tuple(part.stop - part.start for part in parts) or (0,)

    def strips(self, most: int) -> Iterator[tuple[int, range]]:
        """Each chain's draws in spans of at most so many, which end where chunks do if they can."""
        height = max(most - most % self.chunks[1] or most, 1)
        offset = self.ranges[0].draws.start % height
        for chain in range(self.chains):
            for start in range(-offset, self.count, height):
                yield chain, range(max(start, 0), min(start + height, self.count))


def _compact(positions: NDArray[np.intp]) -> Positions:
    if len(positions) and (np.diff(positions) == 1).all():
        return range(int(positions[0]), int(positions[-1]) + 1)
    return positions
