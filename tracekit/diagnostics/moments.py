"""Means, standard deviations, MCSE and split R-hat in one pass, without holding any whole series.

Each half of a chain is cut into *batches* of consecutive draws. The spread of the batches' means
about the mean of all gives the Monte Carlo standard error, so chains that disagree enlarge it.

Split R-hat compares only means. So where the halves' standard deviations clearly differ, R-hat is
at least what folding would give for normal chains with those deviations.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from tracekit.budget import FLOAT64_BYTES, KIB, MIB, Budget
from tracekit.diagnostics.series import MIN_DRAWS
from tracekit.format.arrays import Region, region_size
from tracekit.read.draws import Draws

COLUMNS = ("mean", "sd", "mcse_mean", "r_hat")

_MIN_STRIP_BYTES = 256 * KIB
_MAX_STRIP_BYTES = 2 * MIB
_STRIP_COPIES = 6  # the strip, its deviations, the sink's three copies, and one for the allocator
_SUMS_PER_SERIES = 26  # the running sums below, and the temporaries that update them
_OVERHEAD_BYTES = 1 * MIB
_FOLDING = 2 / (math.pi - 2)  # a half-normal's squared mean over its variance


class MomentsPlan(NamedTuple):
    """How much of a variable to read at a time, and how many parameters to take in one pass."""

    strip_values: int
    tile: tuple[int, ...]
    """A pass takes whole tiles of this shape, if one fits."""
    parameters: int
    max_draws: int
    """The height of a strip at most. One that lies within a shard is read without a copy."""


class _Spread:
    """A weighted mean, and the sum of squares about it (Chan, Golub and LeVeque, 1979).

    Its arrays change in place. New ones for each update would fragment the heap.
    """

    def __init__(self, *shape: int) -> None:
        self.count, self.mean, self.squares = 0, np.zeros(shape), np.zeros(shape)

    def add(self, count: int, mean: np.ndarray, squares: np.ndarray) -> None:
        """Take in `count` more values, which have this mean and these squares about it."""
        before, self.count = self.count, self.count + count
        step = mean - self.mean
        step *= count / self.count
        self.mean += step
        step *= step
        step *= before * self.count / count
        self.squares += step
        self.squares += squares

    def add_chains(self, count: int, means: np.ndarray, squares: np.ndarray | float = 0) -> None:
        """Take in `count` values from each of some chains, given as (chain, parameter)."""
        mean = means.mean(axis=0)
        self.add(count * len(means), mean, (squares + count * (means - mean) ** 2).sum(axis=0))

    def clear(self) -> None:
        """Forget all values."""
        self.count, self.mean[...], self.squares[...] = 0, 0, 0


def plan_moments(draws: Draws, budget: Budget) -> MomentsPlan:
    """Share a budget between reading and the running sums, or raise a `BudgetError`."""
    chains, height = min(draws.chunks[0], draws.chains), min(draws.chunks[1], draws.count)
    sums = _SUMS_PER_SERIES * FLOAT64_BYTES * chains
    budget = budget.reserve(draws.reading_bytes, "reading a chunk").reserve(_OVERHEAD_BYTES)
    budget = budget.reserve(_STRIP_COPIES * _MIN_STRIP_BYTES + sums, "summing it").check()
    strip, budget = budget.grow(_MIN_STRIP_BYTES, _STRIP_COPIES, share=1 / 4, most=_MAX_STRIP_BYTES)
    values = strip // FLOAT64_BYTES
    # A pass takes at least one chunk's parameters if it can, or chunks would be read again.
    wanted = max(values // (chains * height), math.prod(draws.chunks[2:]))
    per_parameter = sums + _STRIP_COPIES * FLOAT64_BYTES * chains  # A strip has at least one draw.
    # Where a draw spans several shards, a disk is much faster if each is read whole.
    width = math.prod(draws.array.shards[2:])
    in_shard = chains * min(draws.array.shards[1], draws.count) * width
    if (
        width < draws.size
        and _STRIP_COPIES * FLOAT64_BYTES * in_shard + sums * width <= budget.free
    ):
        return MomentsPlan(in_shard, draws.array.shards[2:], width, draws.array.shards[1])
    parameters, _ = budget.grow(1, per_parameter, most=wanted)
    return MomentsPlan(values, draws.chunks[2:], parameters, draws.count)


def moments(
    draws: Draws, region: Region, plan: MomentsPlan, advance: Callable[[int], None], limit: float
) -> np.ndarray:
    """Return `COLUMNS` for a region's parameters, as (column, parameter).

    Spreads differ clearly if their R-hat is above `limit`.
    """
    half, edges = draws.count // 2, _batch_edges(draws.chains, draws.count)
    together = min(draws.chunks[0], draws.chains)
    # Sums are of deviations from one draw. So they lose no digits, and a constant's are exactly 0.
    origin = draws.read(range(1), range(1), region)[0, 0].astype(float)
    origin[~np.isfinite(origin)] = 0
    size = len(origin)
    total, batch_means, half_means, half_spreads = (_Spread(size) for _ in range(4))
    with np.errstate(all="ignore"):  # Constants and NaN give NaN, which is the right answer.
        for first in range(0, draws.chains, together):
            chains = range(first, min(first + together, draws.chains))
            part = _Spread(len(chains), size)  # a half, or the middle draw of an odd number
            for stop, batch in _batches(draws, chains, region, origin, edges, plan, advance):
                batch_means.add_chains(batch.count, batch.mean)
                part.add(batch.count, batch.mean, batch.squares)
                if stop in (half, draws.count):
                    half_means.add_chains(1, part.mean)
                    half_spreads.add_chains(1, np.sqrt(part.squares))
                if stop in (half, draws.count - half, draws.count):
                    total.add_chains(part.count, part.mean, part.squares)
                    part.clear()
        found = np.full((len(COLUMNS), len(origin)), np.nan)
        found[0], found[1] = origin + total.mean, np.sqrt(np.divide(total.squares, total.count - 1))
        if draws.count >= MIN_DRAWS:
            batches = draws.chains * (len(edges) - 1)
            found[2] = np.sqrt(batch_means.squares / (batches - 1) / total.count)
            squares = half_spreads.mean**2 + half_spreads.squares / half_spreads.count
            within = squares / (half - 1)
            between = half_means.squares / (half_means.count - 1)
            found[3] = np.sqrt((half - 1) / half + between / within)
            folded = np.sqrt(
                1 + _FOLDING * half_spreads.squares / (half_spreads.count - 1) / squares
            )
            found[3] = np.where(folded > limit, np.maximum(found[3], folded), found[3])
    return np.where(np.isnan(found[0]), np.nan, found)


def _batch_edges(chains: int, count: int) -> list[int]:
    """Return where a chain's batches begin and end. All chains have about sqrt(draws) of them."""
    half = count // 2
    per_half = max(min(round(math.sqrt(chains * count) / (2 * chains)), half), 1)
    edges = [half * i // per_half for i in range(per_half + 1)]
    return sorted({*edges, *(count - edge for edge in edges)})


def _batches(
    draws: Draws,
    chains: range,
    region: Region,
    origin: np.ndarray,
    edges: list[int],
    plan: MomentsPlan,
    advance: Callable[[int], None],
) -> Iterator[tuple[int, _Spread]]:
    """Read some chains, and yield where each batch ends and its spread, as (chain, parameter)."""
    stops, batch = iter(edges[1:]), _Spread(len(chains), len(origin))
    stop = next(stops)
    height = plan.strip_values // (len(chains) * region_size(region))
    for span in draws.spans(min(height, plan.max_draws)):
        strip, at = draws.read(chains, span, region), span.start
        while at < span.stop:
            end = min(stop, span.stop)
            deviations = strip[:, at - span.start : end - span.start] - origin
            mean = deviations.mean(axis=1)
            deviations -= mean[:, None]
            batch.add(end - at, mean, np.einsum("cdp,cdp->cp", deviations, deviations))
            del deviations, mean
            if (at := end) == stop:
                yield stop, batch
                batch.clear()
                stop = next(stops, stop)
        advance(strip.nbytes)
        del strip  # before the next is read
