"""Estimating the metric: a linear map under which the posterior is close to a standard normal.

The map minimises the Fisher divergence between the two, which is estimated from draws and their
gradients. That needs far shorter windows than an estimate from the draws alone.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from tracekit.models.compiling import full_precision, runs_on_cpu
from tracekit.samplers.states import stored_as

MIN_DRAWS = 3
"""A metric is not estimated from fewer draws."""

_BLOCK_ROWS = 4
_MAX_UNBLOCKED = 2048
"""On the CPU, directions with more numbers are applied in blocks, so that unused ones are free."""
_SCALE_LIMITS = (1e-10, 1e10)
_SCALE_LIMITS_IN_FLOAT64 = (1e-30, 1e30)


@stored_as(scale="scale", directions="rows", stretches="stretches")
class Metric(NamedTuple):
    """The map from a whitened vector y to a displacement x in the model's coordinates.

    x = scale * (y + directions.T @ ((stretches - 1) * (directions @ y)))
    """

    scale: Array
    directions: Array
    """Orthonormal rows. A diagonal metric has none."""
    stretches: Array
    """A direction is unused if its stretch is 1. Those come last."""

    @property
    def rank(self) -> Array:
        """How many of the directions are in use."""
        return (self.stretches != 1).sum()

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
        is_small = self.directions.size <= _MAX_UNBLOCKED
        if is_small or len(factors) % _BLOCK_ROWS or not runs_on_cpu():
            along = (factors - 1) * _product(self.directions, vector)
            return vector + _product(along, self.directions)

        def add_block(block: Array, total: Array) -> Array:
            rows, own_factors = (
                lax.dynamic_slice_in_dim(array, block * _BLOCK_ROWS, _BLOCK_ROWS)
                for array in (self.directions, factors)
            )
            along = (own_factors - 1) * _product(rows, vector)
            # Written as a sum, this fuses into one pass over the vector.
            return sum((along[row] * rows[row] for row in range(_BLOCK_ROWS)), total)

        stretched: Array = lax.fori_loop(0, -(-self.rank // _BLOCK_ROWS), add_block, vector)
        return stretched


def initial_metric(gradient: Array, rank: int) -> Metric:
    """Guess a diagonal metric from one gradient, with room for `rank` directions."""
    scale = jnp.where(gradient == 0, 1, lax.rsqrt(jnp.abs(gradient)))
    directions = jnp.zeros((rank, gradient.size), gradient.dtype)
    return Metric(jnp.clip(scale, *_SCALE_LIMITS), directions, jnp.ones(rank, gradient.dtype))


def estimate_scale(squares: Array, previous: Array) -> Array:
    """Estimate the diagonal, and keep the `previous` value wherever the estimate is not usable.

    `squares` has two rows: the summed squared deviations of the draws, and of the gradients.
    """
    scale = jnp.sqrt(jnp.sqrt(squares[0]) / jnp.sqrt(squares[1]))
    limits = _SCALE_LIMITS_IN_FLOAT64 if scale.dtype == "float64" else _SCALE_LIMITS
    return jnp.where(jnp.isfinite(scale) & (scale > 0), jnp.clip(scale, *limits), previous)


def _product(left: Array, right: Array) -> Array:
    """Multiply at full precision. With a GPU's ten bits, the map would not invert."""
    return jnp.matmul(left, right, precision=full_precision())
