"""A bounded sample of a trace's parameters and draws, for checks that must stay cheap.

The choice depends on shapes alone, so the budget and the sink cannot change a verdict.
"""

import dataclasses
import math
from collections.abc import Mapping

import numpy as np

from tracekit.diagnostics.batches import VariableRegion
from tracekit.format.arrays import Region, region_size
from tracekit.format.chunks import Shape, tile_of
from tracekit.read.draws import Draws

MAX_PARAMETERS = 1000
_MAX_DRAWS = 8000  # of one parameter, over all chains
_MIN_DRAWS_PER_CHAIN = 20
# A region costs as much to read as the chunks that it touches, so there are only a few.
_REGIONS_PER_VARIABLE = 4


def thin_draws(draws: Draws) -> Draws:
    """Return evenly spaced draws from the whole length of each chain."""
    step = math.ceil(draws.count / max(_MAX_DRAWS // draws.chains, _MIN_DRAWS_PER_CHAIN))
    return dataclasses.replace(draws, draws=draws.draws[:: max(step, 1)])


def choose_parameters(variables: Mapping[str, Draws]) -> list[VariableRegion]:
    """Choose up to `MAX_PARAMETERS`: all of each small variable, and some of each large one."""
    sizes = {name: draws.size for name, draws in variables.items() if draws.size}
    by_size = sorted(sizes, key=sizes.__getitem__)
    regions: list[VariableRegion] = []
    left = MAX_PARAMETERS
    for done, name in enumerate(by_size):
        if left == 0:
            break
        share = max(left // (len(by_size) - done), 1)
        for region in _spread_over(variables[name].shape, share):
            regions.append((name, region))
            left -= region_size(region)
    return regions


def _spread_over(shape: Shape, parameters: int) -> list[Region]:
    """Return evenly spaced regions of a variable, with at most this many parameters in all."""
    count = 1 if math.prod(shape) <= parameters else min(_REGIONS_PER_VARIABLE, parameters)
    tile = tile_of(shape, parameters // count)
    grid = [math.ceil(size / length) for size, length in zip(shape, tile, strict=True)]
    places = np.unique(np.linspace(0, math.prod(grid) - 1, count).astype(int))
    return [
        tuple(
            slice(int(index) * length, min((int(index) + 1) * length, size))
            for index, length, size in zip(np.unravel_index(place, grid), tile, shape, strict=True)
        )
        for place in places
    ]
