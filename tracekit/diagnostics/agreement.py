"""Tests of whether chains agree, with limits that allow for the number of comparisons.

Half-chains of a sound run differ by Monte Carlo error. The limits are quantiles of that error for
a sampler that mixes tolerably: one with an effective draw in every five iterations, and from which
no more than 50 are asked for each half-chain. So a longer run is not held to a stricter limit than
R-hat's usual 1.05 or so. All tests are on rank-normalised draws, which heavy tails do not upset.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special

from tracekit.diagnostics.series import Array, Batch, Moments

FALSE_ALARM_RATE = 0.002
"""For each kind of test in one run, over all of its parameters and chains."""
_ITERATIONS_PER_EFFECTIVE_DRAW = 5
_MAX_EFFECTIVE_DRAWS = 50
# Once a parameter has failed, weaker evidence is enough to say which chains are the cause.
_FALSE_NAMING_RATE = 0.01


class Disagreement(NamedTuple):
    """Each has one value for each parameter. It is NaN for one that is constant, or has a NaN."""

    r_hat: Array
    offset: Array
    """How far the furthest chain's mean is from the mean of all, in standard deviations."""


class Culprits(NamedTuple):
    """The chains that are at fault in one parameter. There may be none in particular."""

    apart: list[int]
    """Those that do not drift, but disagree with the largest group of chains that agree."""
    drifting: list[int]
    """Those whose two halves disagree."""
    furthest: int


def disagreement(batch: Batch) -> Disagreement:
    offsets = [np.abs(_chain_offsets(moments)).max(axis=1) for moments in batch.half_chains]
    unknown = batch.is_constant | batch.has_nan
    return Disagreement(*(np.where(unknown, np.nan, x) for x in (batch.r_hat(), np.fmax(*offsets))))


@dataclass(frozen=True)
class Limits:
    chains: int
    iterations: int
    """In each chain, before any thinning."""
    draws: int
    """Those of each chain that are compared."""
    parameters: int

    @property
    def r_hat(self) -> float:
        halves = 2 * self.chains
        within = halves * max(1 / self._error_variance - 1, 1)  # degrees of freedom
        ratio = special.fdtri(halves - 1, within, 1 - self._rate_per_parameter)
        return math.sqrt(1 + ratio * self._error_variance - 1 / (self.draws // 2))

    @property
    def offset(self) -> float:
        """With hundreds of chains, one of them can be far off and hardly move R-hat."""
        rate = self._rate_per_parameter / self.chains
        return normal_limit(rate) * math.sqrt(self._error_variance / 2)

    def culprits(self, batch: Batch) -> Culprits:
        """Find the chains at fault in the batch's only parameter."""
        bulk, folded = batch.half_chains
        spreads = [np.nan_to_num(_standardised(moments)[0]) for moments in (bulk, folded)]
        halves = max(spreads, key=np.ptp).reshape(-1, 2)
        error = normal_limit(_FALSE_NAMING_RATE / self.chains) * math.sqrt(self._error_variance)
        drifting = np.abs(halves[:, 0] - halves[:, 1]) > math.sqrt(2) * error
        apart, means = np.zeros(self.chains, bool), halves.mean(axis=1)
        if len(steady := np.sort(means[~drifting])):
            agreeing = steady.searchsorted(steady + error) - steady.searchsorted(steady - error)
            # Of two groups of one size the higher is the reference, as suits the log density.
            reference = steady[np.flatnonzero(agreeing == agreeing.max())[-1]]
            apart = ~drifting & (np.abs(means - reference) > error)
        furthest = int(np.abs(halves).max(axis=1).argmax())
        return Culprits(np.flatnonzero(apart).tolist(), np.flatnonzero(drifting).tolist(), furthest)

    @property
    def _rate_per_parameter(self) -> float:
        return FALSE_ALARM_RATE / (2 * max(self.parameters, 1))  # for location, and for spread

    @property
    def _error_variance(self) -> float:
        """The variance of a half-chain's mean, as a share of the parameter's own variance."""
        effective = min(self.iterations / 2 / _ITERATIONS_PER_EFFECTIVE_DRAW, _MAX_EFFECTIVE_DRAWS)
        return 1 / effective + 1 / (self.draws // 2)


def normal_limit(rate: float) -> float:
    """Return the distance from 0 that a standard normal variable exceeds at this rate."""
    return -float(special.ndtri(rate / 2))


def _standardised(moments: Moments) -> Array:
    """Return the half-chains' means about their own mean, in within-chain standard deviations."""
    spread = np.sqrt(moments.variances.mean(axis=1, keepdims=True))
    centred = moments.means - moments.means.mean(axis=1, keepdims=True)
    return np.asarray(centred / np.maximum(spread, 1e-9))  # 0 where no chain has moved


def _chain_offsets(moments: Moments) -> Array:
    halves = _standardised(moments)
    return np.asarray((halves[:, ::2] + halves[:, 1::2]) / 2)
