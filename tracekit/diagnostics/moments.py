"""Means, standard deviations, MCSE and split R-hat in one pass, without holding any whole series.

Each half of a chain is cut into *batches* of consecutive draws. The spread of the batches' means
about the mean of all gives the Monte Carlo standard error, so chains that disagree enlarge it.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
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
_SUMS_PER_SERIES = 24  # the running sums below, and the temporaries that update them
_OVERHEAD_BYTES = 1 * MIB


class MomentsPlan(NamedTuple):
    """How much of a variable to read at a time, and how many parameters to take in one pass."""

    strip_values: int
    parameters: int


@dataclass
class _Spread:
    """A weighted mean, and the sum of squares about it (Chan, Golub and LeVeque, 1979)."""

    count: int = 0
    mean: np.ndarray | float = 0.0
    squares: np.ndarray | float = 0.0

    def add(self, count: int, mean: np.ndarray | float, squares: np.ndarray | float = 0.0) -> None:
        """Take in `count` more values, which have this mean and these squares about it."""
        self.count += count
        step, share = mean - self.mean, count / self.count
        self.mean = self.mean + share * step
        self.squares = self.squares + squares + (self.count - count) * share * step * step


def plan_moments(draws: Draws, budget: Budget) -> MomentsPlan:
    """Share a budget between reading and the running sums, or raise a `BudgetError`."""
    chains, height = min(draws.chunks[0], draws.chains), min(draws.chunks[1], draws.count)
    sums = _SUMS_PER_SERIES * FLOAT64_BYTES * chains
    budget = budget.reserve(draws.reading_bytes, "reading a chunk").reserve(_OVERHEAD_BYTES)
    budget = budget.reserve(_STRIP_COPIES * _MIN_STRIP_BYTES + sums, "summing it").check()
    strip = min(_MIN_STRIP_BYTES + budget.free // 4 // _STRIP_COPIES, _MAX_STRIP_BYTES)
    budget = budget.reserve(_STRIP_COPIES * (strip - _MIN_STRIP_BYTES))
    values = strip // FLOAT64_BYTES
    # A pass takes at least one chunk's parameters if it can, or chunks would be read again.
    wanted = max(values // (chains * height), math.prod(draws.chunks[2:]))
    per_parameter = sums + _STRIP_COPIES * FLOAT64_BYTES * chains  # A strip has at least one draw.
    return MomentsPlan(values, min(wanted, 1 + budget.free // per_parameter))


def moments(
    draws: Draws, region: Region, plan: MomentsPlan, advance: Callable[[int], None]
) -> np.ndarray:
    """Return `COLUMNS` for a region's parameters, as (column, parameter)."""
    half, edges = draws.count // 2, _batch_edges(draws.chains, draws.count)
    together = min(draws.chunks[0], draws.chains)
    # Sums are of deviations from one draw. So they lose no digits, and a constant's are exactly 0.
    origin = draws.read(range(1), range(1), region)[0, 0].astype(float)
    origin[~np.isfinite(origin)] = 0
    total, batch_means, half_means, within = _Spread(), _Spread(), _Spread(), np.zeros(len(origin))
    with np.errstate(all="ignore"):  # Constants and NaN give NaN, which is the right answer.
        for first in range(0, draws.chains, together):
            chains = range(first, min(first + together, draws.chains))
            halves = {side: _Spread() for side in ("first", "middle", "second")}
            for start, batch in _batches(draws, chains, region, origin, edges, plan, advance):
                side = "second" if start >= draws.count - half else "middle"
                halves["first" if start < half else side].add(
                    batch.count, batch.mean, batch.squares
                )
                _add_chains(batch_means, batch.count, np.asarray(batch.mean))
            for side, each in halves.items():
                if each.count:
                    _add_chains(total, each.count, np.asarray(each.mean), np.sum(each.squares, 0))
                if each.count and side != "middle":
                    _add_chains(half_means, 1, np.asarray(each.mean))
                    within += np.sum(each.squares, axis=0)
        found = np.full((len(COLUMNS), len(origin)), np.nan)
        found[0], found[1] = origin + total.mean, np.sqrt(np.divide(total.squares, total.count - 1))
        if draws.count >= MIN_DRAWS:
            batches = draws.chains * (len(edges) - 1)
            found[2] = np.sqrt(batch_means.squares / (batches - 1) / total.count)
            within /= half_means.count * (half - 1)
            between = half_means.squares / (half_means.count - 1)
            found[3] = np.sqrt((half - 1) / half + between / within)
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
    """Read some chains, and yield each batch's first draw and its spread, as (chain, parameter)."""
    bounds, batch = itertools.pairwise(edges), _Spread()
    start, stop = next(bounds)
    for span in draws.spans(plan.strip_values // (len(chains) * region_size(region))):
        strip, at = draws.read(chains, span, region), span.start
        while at < span.stop:
            end = min(stop, span.stop)
            deviations = strip[:, at - span.start : end - span.start] - origin
            mean = deviations.mean(axis=1)
            deviations -= mean[:, None]
            batch.add(end - at, mean, np.einsum("cdp,cdp->cp", deviations, deviations))
            if (at := end) == stop:
                yield start, batch
                batch, (start, stop) = _Spread(), next(bounds, (stop, stop))
        advance(strip.nbytes)


def _add_chains(
    spread: _Spread, count: int, means: np.ndarray, squares: np.ndarray | float = 0.0
) -> None:
    """Add `count` values from each of several chains, given their means as (chain, parameter)."""
    mean = means.mean(axis=0)
    spread.add(count * len(means), mean, squares + count * ((means - mean) ** 2).sum(axis=0))
