"""Estimating the metric: a linear map under which the posterior is close to a standard normal.

The map minimises the Fisher divergence between the two. For normal draws x with gradients g, the
covariance S solves S cov(g) S = cov(x) exactly, however few the draws are. So this needs far
shorter windows than an estimate from cov(x) alone.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from tracekit.samplers.states import stored_as

MIN_DRAWS = 3
"""A metric is not estimated from fewer draws."""

_RIDGE = {"float32": 1e-3, "float64": 1e-5}
_SCALE_LIMITS = (1e-10, 1e10)


@stored_as(scale="scale", directions="directions", stretches="stretches")
class Metric(NamedTuple):
    """The map from a whitened vector y to a displacement x in the model's coordinates.

    x = scale * (y + directions @ ((stretches - 1) * (directions.T @ y)))
    """

    scale: Array
    directions: Array
    """Orthonormal columns. A diagonal metric has none."""
    stretches: Array

    def displacement(self, whitened: Array) -> Array:
        """Map a whitened displacement to the model's coordinates."""
        return self.scale * self._stretch(whitened, self.stretches)

    def whiten_gradient(self, gradient: Array) -> Array:
        """Map a gradient from the model's coordinates to the whitened ones."""
        return self._stretch(self.scale * gradient, self.stretches)

    def restore_gradient(self, whitened: Array) -> Array:
        """Undo `whiten_gradient`."""
        return self._stretch(whitened, 1 / self.stretches) / self.scale

    def _stretch(self, vector: Array, factors: Array) -> Array:
        if not self.stretches.size:
            return vector
        along = _product(vector, self.directions)
        return vector + _product(self.directions, (factors - 1) * along)


def initial_metric(gradient: Array, rank: int) -> Metric:
    """Guess a diagonal metric from one gradient, with room for `rank` directions."""
    scale = jnp.where(gradient == 0, 1, lax.rsqrt(jnp.abs(gradient)))
    directions = jnp.zeros((gradient.size, rank), gradient.dtype)
    return Metric(jnp.clip(scale, *_SCALE_LIMITS), directions, jnp.ones(rank, gradient.dtype))


def estimate_scale(squares: Array, previous: Array) -> Array:
    """Estimate the diagonal, and keep the `previous` value wherever the estimate is not usable.

    `squares` has two rows: the summed squared deviations of the draws, and of the gradients.
    """
    scale = jnp.sqrt(jnp.sqrt(squares[0]) / jnp.sqrt(squares[1]))
    return jnp.where(jnp.isfinite(scale) & (scale > 0), jnp.clip(scale, *_SCALE_LIMITS), previous)


def estimate_low_rank(samples: Array, counted: Array, previous: Metric) -> Metric:
    """Estimate a low-rank metric, or return the `previous` one if that fails.

    `samples` holds positions and gradients, as (draw, 2, size). Only `counted` draws are used.
    """
    kept = counted[:, None, None]
    mean = jnp.where(kept, samples, 0).sum(axis=0) / counted.sum()
    centred = jnp.where(kept, samples - mean, 0)
    scale = estimate_scale((centred**2).sum(axis=0), previous.scale)
    draws, gradients = centred[:, 0] / scale, centred[:, 1] * scale
    basis = None
    if 2 * len(samples) < scale.size:  # Outside the samples' span there is nothing to correct.
        basis = jnp.linalg.qr(jnp.concatenate([draws, gradients]).T)[0]
        draws, gradients = _product(draws, basis), _product(gradients, basis)
    # Covariances are too ill-conditioned for float32, so only their square roots are formed.
    ridge = _RIDGE[scale.dtype.name] ** 0.5 * jnp.eye(draws.shape[1], dtype=scale.dtype)
    draw_root, gradient_root = (
        jnp.linalg.qr(jnp.concatenate([rows, ridge]), "r") for rows in (draws, gradients)
    )
    _, values, right = jnp.linalg.svd(_product(gradient_root, draw_root.T))
    directions, stretches, _ = jnp.linalg.svd(_product(right, draw_root).T / jnp.sqrt(values))
    rank = previous.stretches.size
    strongest = jnp.argsort(-jnp.abs(jnp.log(stretches)))[:rank]
    directions, stretches = directions[:, strongest], stretches[strongest]
    directions = directions if basis is None else _product(basis, directions)
    # A variance this near to 1 is left alone. The fewer the draws, the more of it is noise.
    cutoff = 1 + jnp.minimum(2 * scale.size / counted.sum(), 1)
    stretches = jnp.where(jnp.abs(jnp.log(stretches)) > jnp.log(cutoff) / 2, stretches, 1)
    missing = rank - len(strongest)
    directions = jnp.pad(directions, ((0, 0), (0, missing)))
    found = Metric(scale, directions, jnp.pad(stretches, (0, missing), constant_values=1))
    usable = (counted.sum() >= MIN_DRAWS) & jnp.isfinite(directions).all()
    usable &= jnp.isfinite(jnp.log(stretches)).all()
    return Metric(*(jnp.where(usable, new, old) for new, old in zip(found, previous, strict=True)))


def _product(left: Array, right: Array) -> Array:
    """Multiply at full precision. With a GPU's ten bits, the map would not invert."""
    return jnp.matmul(left, right, precision=lax.Precision.HIGHEST)
