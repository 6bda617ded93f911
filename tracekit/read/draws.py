"""One variable's draws in a view of a trace, read as plain arrays."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tracekit.format.arrays import ArraySpec, Region, split_region, whole
from tracekit.read.source import Positions, Source, among


@dataclass(frozen=True)
class Draws:
    """The draws of one variable that every chain has, or evenly spaced ones among those."""

    source: Source
    array: ArraySpec
    draws: range

    @property
    def chains(self) -> int:
        """The number of chains."""
        return self.array.shape[0]

    @property
    def count(self) -> int:
        """The number of draws in each chain."""
        return len(self.draws)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one draw."""
        return self.array.shape[2:]

    @property
    def size(self) -> int:
        """The number of parameters in one draw."""
        return math.prod(self.shape)

    @property
    def chunks(self) -> tuple[int, ...]:
        """The shape that is best read at once, as (chain, draw, ...)."""
        return self.array.chunks

    @property
    def dtype(self) -> np.dtype:
        """The type of the values."""
        return self.array.numpy_dtype

    @property
    def series_bytes(self) -> int:
        """The size of all the draws of one parameter, in all chains."""
        return self.chains * self.count * self.dtype.itemsize

    @property
    def reading_bytes(self) -> int:
        """The extra memory that reading takes: see `Source.reading_bytes`."""
        return self.source.reading_bytes(self.array)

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
        draws = among(self.draws, positions[1])
        return self.source.read(self.array, [positions[0], draws, *positions[2:]])

    def shard_lengths(self) -> tuple[int, ...]:
        """Return how many of these draws each stored shard holds."""
        first = self.source.draws_cut_off(self.array)
        parts = split_region((slice(first, first + self.count),), self.array.shards[1:2])
        return tuple(part.in_array[0].stop - part.in_array[0].start for part in parts) or (0,)

    def spans(self, max_draws: int, count: int | None = None) -> list[range]:
        """Split a chain's draws, or so many, into ranges that end with chunks if they can."""
        count = self.count if count is None else count
        whole_chunks = max_draws - max_draws % self.chunks[1]
        height = max(whole_chunks or max_draws, 1)
        starts = range(-(self.source.draws_cut_off(self.array) % height), count, height)
        return [range(max(start, 0), min(start + height, count)) for start in starts]
