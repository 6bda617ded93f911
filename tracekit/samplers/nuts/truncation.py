"""The map from a standard normal score to the same quantile of a truncated standard normal.

Given its pseudo-observation, a truncated normal effect is again a truncated normal. With this map
its score is standard normal, however near the bound the effect lies. All probabilities are kept
as logarithms, since the interval may be far out in a tail.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import log_ndtr, ndtri
from jax.scipy.stats import norm

from tracekit.models.edges import log_normal_mass

_FAR = 1000.0
"""So many standard deviations away, a bound is as good as none."""
_DEEP_TAIL = -60.0
"""Below this log probability, the probability itself may underflow."""


class Interval(NamedTuple):
    """Two bounds in standard deviations from the mean. Both are finite."""

    low: Array
    high: Array

    @classmethod
    def of(cls, low: Array, high: Array, mean: Array, sd: Array) -> "Interval":
        """Standardize two bounds, of which either may be infinite."""
        has_low, has_high = jnp.isfinite(low), jnp.isfinite(high)
        low, high = (
            (jnp.where(has_low, low, 0) - mean) / sd,
            (jnp.where(has_high, high, 0) - mean) / sd,
        )
        far = lax.stop_gradient(_FAR + abs(low) + abs(high))
        return cls(jnp.where(has_low, low, -far), jnp.where(has_high, high, far))

    def quantile_at(self, score: Array) -> tuple[Array, Array]:
        """Return the value at a score's quantile, and the logarithm of its derivative by that."""
        # One call gives the probability below and above each point, as calls are slow to compile.
        points = jnp.stack(jnp.broadcast_arrays(score, self.low, self.high))
        (before, after), at_low, at_high = log_ndtr(jnp.stack([points, -points], axis=1))
        below, above = jnp.logaddexp(at_low + after, at_high + before)
        value = _normal_quantile(below, above)
        return value, (value - score) * (value + score) / 2 + log_normal_mass(self.low, self.high)

    def score_of(self, value: Array) -> Array:
        """Undo `quantile_at`."""
        to_low, to_high = self.distances(value)
        whole = log_normal_mass(self.low, self.high)
        below = log_normal_mass(jnp.minimum(self.low, value - to_low), value) - whole
        return _normal_quantile(
            below, log_normal_mass(value, jnp.maximum(self.high, value + to_high)) - whole
        )

    def distances(self, value: Array) -> tuple[Array, Array]:
        """Return how far a value is from each bound. Rounding never takes that to 0."""
        least = lax.stop_gradient(8 * np.finfo(value.dtype).eps * (1 + abs(value)))
        return jnp.maximum(value - self.low, least), jnp.maximum(self.high - value, least)


def _normal_quantile(below: Array, above: Array) -> Array:
    """Return the standard normal value that has these log probabilities below and above it."""
    wanted = jnp.where(below < above, below, above)
    fixed = lax.stop_gradient(wanted)
    deep = -2 * jnp.minimum(fixed, _DEEP_TAIL)
    guess = jnp.where(
        fixed < _DEEP_TAIL, -jnp.sqrt(deep - jnp.log(2 * math.pi * deep)), ndtri(jnp.exp(fixed))
    )
    # Newton's steps polish the guess, and the last gives the derivative.
    for target in (fixed, fixed, wanted):
        reached = log_ndtr(guess)
        guess -= (reached - target) * jnp.exp(reached - norm.logpdf(guess))
    return jnp.where(below < above, guess, -guess)
