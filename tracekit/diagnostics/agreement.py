"""Tests of whether chains agree, with limits that allow for the number of comparisons.

Half-chains of a healthy run differ by Monte Carlo error. The limits are quantiles of that error for
a sampler that mixes tolerably: one with an effective draw in every five iterations, and from which
no more than 50 are asked for each half-chain. So a longer run is not held to a stricter limit than
R-hat's usual 1.05 or so. All tests are on rank-normalised draws, which heavy tails do not upset.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special

from tracekit.diagnostics.series import Batch, Moments

FALSE_ALARM_RATE = 0.002
"""How often each kind of test may flag a healthy run, over all its parameters and chains."""
_ITERATIONS_PER_EFFECTIVE_DRAW = 5
_MAX_EFFECTIVE_DRAWS = 50
_ENOUGH_EFFECTIVE_DRAWS = 100  # over all chains, which gives a mean to a tenth of its sd
# Once a parameter has failed, weaker evidence is enough to say which chains are the cause.
_FALSE_NAMING_RATE = 0.01


class OddChains(NamedTuple):
    """The chains that are at fault in one parameter. There may be none in particular."""

    apart: list[int]
    """These do not drift, but disagree with the largest group of chains that agree."""
    drifting: list[int]
    """The two halves of each of these disagree."""
    furthest: int


def largest_offset(batch: Batch) -> np.ndarray:
    """Return how far each parameter's furthest chain is from the rest, in location or spread."""
    return np.asarray(np.fmax(*map(_largest_offset, batch.half_chains)))


@dataclass(frozen=True)
class Limits:
    """The largest disagreement that chance explains in a healthy run of this size."""

    chains: int
    iterations: int
    """The length of each chain before any thinning."""
    draws: int
    """How many draws of each chain are compared."""
    parameters: int

    @property
    def r_hat(self) -> float:
        """The limit for split R-hat, from the F distribution."""
        halves = 2 * self.chains
        within = halves * max(1 / self._error_variance - 1, 1)  # degrees of freedom
        ratio = special.fdtri(halves - 1, within, 1 - self._rate_per_parameter)
        return math.sqrt(1 + ratio * self._error_variance - 1 / (self.draws // 2))

    @property
    def offset(self) -> float:
        """The limit for one chain's offset. Among hundreds, a far chain hardly moves R-hat."""
        rate = self._rate_per_parameter / self.chains
        return normal_limit(rate) * math.sqrt(self._error_variance / 2)

    @property
    def ess(self) -> float:
        """The limit for the bulk ESS. It catches slow mixing that R-hat, being noisy, may miss."""
        per_chain = 1 / (_ITERATIONS_PER_EFFECTIVE_DRAW / self.iterations + 1 / self.draws)
        # The smallest of many estimates is lower, and more so if they come from few chains. This
        # is fitted to `FALSE_ALARM_RATE` on AR(1) chains, by `benchmarks/verdict.py limits`.
        margin = (2 + math.log10(self.parameters)) * (1 + 3.5 / self.chains**1.5)
        # Two chains of 100 that never overlap score up to 3.4, and healthy ones at least 4.2. One
        # healthy chain scores at least 1.6.
        least = 2 * self.chains - 0.4
        limit = max(float(self.chains * per_chain / margin), least)
        return min(limit, _ENOUGH_EFFECTIVE_DRAWS)

    def find_odd_chains(self, batch: Batch) -> OddChains:
        """Find the chains at fault in the batch's only parameter."""
        scores = [np.nan_to_num(_standardised(moments)[0]) for moments in batch.half_chains]
        # Use the location or the spread, whichever differs more.
        halves = max(scores, key=np.ptp).reshape(-1, 2)
        error = normal_limit(_FALSE_NAMING_RATE / self.chains) * math.sqrt(self._error_variance)
        drifting = np.abs(halves[:, 0] - halves[:, 1]) > math.sqrt(2) * error
        apart, means = np.zeros(self.chains, bool), halves.mean(axis=1)
        if len(steady := np.sort(means[~drifting])):
            agreeing = steady.searchsorted(steady + error) - steady.searchsorted(steady - error)
            # Of two groups of one size the higher is the reference, as suits the log density.
            reference = steady[np.flatnonzero(agreeing == agreeing.max())[-1]]
            apart = ~drifting & (np.abs(means - reference) > error)
        furthest = int(np.abs(halves).max(axis=1).argmax())
        return OddChains(
            np.flatnonzero(apart).tolist(), np.flatnonzero(drifting).tolist(), furthest
        )

    @property
    def _rate_per_parameter(self) -> float:
        return FALSE_ALARM_RATE / (2 * max(self.parameters, 1))  # for location, and for spread

    @property
    def _error_variance(self) -> float:
        """The variance of a half-chain's mean, as a share of the parameter's own variance."""
        effective = min(self.iterations / 2 / _ITERATIONS_PER_EFFECTIVE_DRAW, _MAX_EFFECTIVE_DRAWS)
        return 1 / effective + 1 / (self.draws // 2)


def nested_r_hat_limit(limits: Limits, superchains: int) -> float:
    """Return the largest nested R-hat that chance explains, even if no chain moves after warmup.

    The chains of a *superchain* start at one point. Once warmup has made them forget it,
    superchains differ no more than any other groups of chains would (Margossian et al. 2024).
    """
    rate = FALSE_ALARM_RATE / (2 * limits.parameters)  # for location, and for spread
    ratio = special.fdtri(superchains - 1, limits.chains - superchains, 1 - rate)
    return math.sqrt(1 + ratio / (limits.chains // superchains - 1))


def normal_limit(rate: float) -> float:
    """Return the distance from 0 that a standard normal variable exceeds at this rate."""
    return -float(special.ndtri(rate / 2))


def _standardised(moments: Moments) -> np.ndarray:
    """Return the half-chains' means about their own mean, in within-chain standard deviations."""
    spread = np.sqrt(moments.variances.mean(axis=1, keepdims=True))
    centred = moments.means - moments.means.mean(axis=1, keepdims=True)
    return np.asarray(centred / np.maximum(spread, 1e-9))  # 0 where no chain has moved


def _largest_offset(moments: Moments) -> np.ndarray:
    """Return the largest distance of a whole chain's standardised mean from 0."""
    halves = _standardised(moments)
    return np.asarray(np.abs((halves[:, ::2] + halves[:, 1::2]) / 2).max(axis=1))
