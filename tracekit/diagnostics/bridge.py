"""The predictive density of held-out data, from draws with them and draws without them.

It is the ratio of the two posteriors' normalising constants, which bridge sampling estimates with
the least variance (Bennett 1976; Meng and Wong 1996). A plain mean over the second sample would
rest on a few draws just where the data are surprising.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import optimize, special

from tracekit.diagnostics.series import Batch

_MARGIN = 50  # The logistic function is 0 or 1 so far beyond every log likelihood.


class Estimate(NamedTuple):
    """A log density, and its Monte Carlo error."""

    value: float
    error: float


def log_predictive_density(fitted: np.ndarray, held_out: np.ndarray) -> Estimate:
    """Both are the data's log likelihood as (chain, draw): where they were fitted, and not."""
    odds = math.log(fitted.size / held_out.size)
    held_out = np.where(np.isnan(held_out), -np.inf, held_out)

    def confusions(value: float) -> list[np.ndarray]:
        """Return each draw's probability of having come from the other sample."""
        return [special.expit(value - fitted - odds), special.expit(held_out - value + odds)]

    def imbalance(value: float) -> float:
        ours, theirs = confusions(value)
        return float(ours.sum() - theirs.sum())

    finite = np.append(fitted, held_out[np.isfinite(held_out)])
    value = optimize.brentq(imbalance, finite.min() - _MARGIN, finite.max() + _MARGIN)
    with np.errstate(all="ignore"):
        batches = [Batch(each[None]) for each in confusions(value)]
        errors = [np.where(b.is_constant, 0, b.mcse_mean()) / b.mean for b in batches]
    return Estimate(value, float(np.nan_to_num(np.hypot(*errors)[0], nan=np.inf, posinf=np.inf)))
