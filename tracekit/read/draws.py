"""One variable's draws in a view of a trace, read as plain arrays."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tracekit.format.arrays import ArraySpec, Region, split_region, whole
from tracekit.read.source import Positions, Source


class StoredRange(NamedTuple):
    """A range of the draws of one stored array."""

    array: ArraySpec
    draws: range


@dataclass(frozen=True)
class Draws:
    """The draws of one variable: some chains of one or more stored ranges, laid end to end.

    There are two ranges where `split_warmup` has joined the first draws to saved warmup.
    """

    source: Source
    ranges: Sequence[StoredRange]
    stored_chains: tuple[int, ...]

    @property
    def chains(self) -> int:
        """The number of chains."""
        return len(self.stored_chains)

    @property
    def count(self) -> int:
        """The number of draws in each chain."""
        return sum(len(draws) for _, draws in self.ranges)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one draw."""
        return self.ranges[0].array.shape[2:]

    @property
    def size(self) -> int:
        """The number of parameters in one draw."""
        return math.prod(self.shape)

    @property
    def chunks(self) -> tuple[int, ...]:
        """The shape of a stored chunk, as (chain, draw, ...)."""
        return self.ranges[0].array.chunks

    @property
    def dtype(self) -> np.dtype:
        """The type of the values."""
        return self.ranges[0].array.numpy_dtype

    @property
    def series_bytes(self) -> int:
        """The size of all the draws of one parameter, in all chains."""
        return self.chains * self.count * self.dtype.itemsize

    @property
    def reading_bytes(self) -> int:
        """The extra memory that reading takes: see `Source.reading_bytes`."""
        return max(self.source.reading_bytes(array) for array, _ in self.ranges)

    def read(self, chains: range, draws: range, region: Region | None = None) -> np.ndarray:
        """Read a region of each of these draws, flattened, as (chain, draw, parameter)."""
        rest = [range(axis.start, axis.stop) for axis in region or whole(self.shape)]
        values = self.take([chains, draws, *rest])
        return values.reshape(len(chains), len(draws), math.prod(map(len, rest)))

    def read_parameter(self, position: int) -> np.ndarray:
        """Read the parameter at this flat position in a draw, as float64 (chain, draw)."""
        region = tuple(slice(i, i + 1) for i in np.unravel_index(position, self.shape))
        return self.read(range(self.chains), range(self.count), region)[..., 0].astype(float)

    def take(self, positions: Sequence[Positions]) -> np.ndarray:
        """Read the values at every combination of these positions along (chain, draw, ...)."""
        chains = _as_range(np.array([self.stored_chains[i] for i in positions[0]], np.intp))
        wanted = np.asarray(positions[1], np.intp)
        result, first = None, 0
        for array, draws in self.ranges:
            inside = (first <= wanted) & (wanted < first + len(draws))
            stored = _as_range((wanted[inside] - first) * draws.step + draws.start)
            values = self.source.read(array, [chains, stored, *positions[2:]])
            if inside.all():
                return values
            if result is None:
                result = np.empty([len(axis) for axis in positions], self.dtype)
            result[:, inside] = values
            first += len(draws)
        assert result is not None
        return result

    def shard_lengths(self) -> tuple[int, ...]:
        """Return how many of these draws each stored shard holds."""
        lengths = tuple(
            part.in_array[0].stop - part.in_array[0].start
            for array, draws in self.ranges
            for part in split_region((slice(draws.start, draws.stop),), array.shards[1:2])
        )
        return lengths or (0,)

    def spans(self, max_draws: int) -> list[range]:
        """Split a chain's draws into ranges, which end with chunks if they can."""
        whole_chunks = max_draws - max_draws % self.chunks[1]
        height = max(whole_chunks or max_draws, 1)
        starts = range(-(self.ranges[0].draws.start % height), self.count, height)
        return [range(max(start, 0), min(start + height, self.count)) for start in starts]


def _as_range(positions: np.ndarray) -> Positions:
    """Return consecutive positions as a range, which is quicker to read, and others as they are."""
    if len(positions) and (np.diff(positions) == 1).all():
        return range(int(positions[0]), int(positions[-1]) + 1)
    return positions
