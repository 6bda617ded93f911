"""Reading draws one chain after another, even where many chains share each shard."""

import contextlib
import io
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tracekit.format.arrays import Overlap, Region, region_shape, region_size, split_region, whole
from tracekit.format.chunks import shards_of
from tracekit.read.draws import Draws
from tracekit.read.scratch import open_scratch

_SHARE_OF_BUDGET = 1 / 16
_TILE_COPIES = 4  # the tile, and the three copies that the protocol allows a sink


def bytes_to_read_by_chain(variables: Iterable[Draws], budget: int) -> int:
    """Return the memory that a `ChainReader` takes, beyond a few chunks and what it returns."""
    sizes = [
        math.prod(map(min, tile, (draws.chains, draws.count, *draws.shape))) * draws.dtype.itemsize
        for draws in variables
        if (tile := _tile_of(draws, budget))[0] > 1 and tile != draws.chunks
    ]
    return _TILE_COPIES * max(sizes, default=0)


class _Part(NamedTuple):
    """The parameters of a variable that lie in one tile."""

    name: str
    where: Overlap
    size: int
    """Their bytes in one draw."""
    start: int
    """The bytes of all earlier parts in one draw."""


class ChainReader(contextlib.AbstractContextManager["ChainReader"]):
    """Reads some chains in turn, and each shard only once.

    Vectorized chains share their shards. When the first of them is asked for, all are copied into a
    temporary file, ordered by chain, part and draw. If only some fit, the shards are read again.

    Args:
        chains: The chains that will be read, in this order.
        counts: How many draws will be read, for each of the trace's chains.
        budget: The whole budget of the analysis.
        region: The parameters to read, if there is one variable and not all are wanted.
    """

    def __init__(
        self,
        variables: Mapping[str, Draws],
        chains: range,
        counts: Sequence[int],
        budget: int,
        region: Region = (),
    ) -> None:
        self._variables, self._chains, self._counts = variables, chains, counts
        self._regions = {name: region or whole(draws.shape) for name, draws in variables.items()}
        self._tiles = {name: _tile_of(draws, budget) for name, draws in variables.items()}
        self._parts: list[_Part] = []
        self._draw_bytes = 0
        for name, draws in variables.items():
            for where in split_region(self._regions[name], self._tiles[name][2:]):
                size = region_size(where.in_array) * draws.dtype.itemsize
                self._parts.append(_Part(name, where, size, start=self._draw_bytes))
                self._draw_bytes += size
        self._stack = contextlib.ExitStack()
        self._file: io.BufferedRandom | None = None
        self._held, self._height = range(0), 0
        """The chains in the file, and how many draws of each."""

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def read(self, chain: int, span: range) -> dict[str, np.ndarray]:
        """Return some draws of a chain, as (draw, parameter) for each variable."""
        if chain >= self._held.stop:
            self._copy_chains_from(chain)
        if not self._file or span.stop > self._height:
            return {
                name: draws.read(range(chain, chain + 1), span, self._regions[name])[0]
                for name, draws in self._variables.items()
            }
        found = {
            name: np.empty((len(span), *region_shape(self._regions[name])), draws.dtype)
            for name, draws in self._variables.items()
        }
        for part in self._parts:
            place = found[part.name][:, *part.where.in_region]
            self._file.seek(self._offset(part, chain, span.start))
            stored = np.frombuffer(self._file.read(place.nbytes), place.dtype)
            place[...] = stored.reshape(place.shape)
        return {name: values.reshape(len(span), -1) for name, values in found.items()}

    def _copy_chains_from(self, first: int) -> None:
        """Copy a chain into the file, with those later ones that share its shards and fit."""
        together = max((tile[0] for tile in self._tiles.values()), default=1)
        chains = range(first, min(first - first % together + together, self._chains.stop))
        count = min(self._counts[chain] for chain in chains)
        self._held, self._height = chains, 0
        if len(chains) == 1:
            return
        self._stack.close()  # The chains before these are done with.
        self._file, room = open_scratch(self._stack)
        if (fitting := room // max(count * self._draw_bytes, 1)) < 2:
            return
        self._held, self._height = chains[:fitting], count
        for part in self._parts:
            self._copy(part)

    def _copy(self, part: _Part) -> None:
        assert self._file
        draws, (together, height, *_) = self._variables[part.name], self._tiles[part.name]
        groups = [self._held[at : at + together] for at in range(0, len(self._held), together)]
        for chains, span in itertools.product(groups, draws.spans(height, self._height)):
            tile = draws.read(chains, span, part.where.in_array)
            for chain, rows in zip(chains, tile, strict=True):
                self._file.seek(self._offset(part, chain, span.start))
                self._file.write(rows.tobytes())

    def _offset(self, part: _Part, chain: int, draw: int) -> int:
        before = (chain - self._held.start) * self._draw_bytes + part.start
        return before * self._height + draw * part.size


def _tile_of(draws: Draws, budget: int) -> tuple[int, ...]:
    """Return what is read at once: a shard, or as many of its chunks as the budget allows."""
    shard, chunk, room = draws.array.shards, draws.chunks, int(budget * _SHARE_OF_BUDGET)
    # With the chains as the last axis, a tile takes all of them before anything else.
    *rest, together = shards_of(
        (*shard[1:], shard[0]), (*chunk[1:], chunk[0]), draws.dtype.itemsize, room
    )
    return together, *rest
