"""A linear map under which the posterior is nearest to a standard normal in Fisher divergence.

For normal draws x with gradients g, the covariance S solves S cov(g) S = cov(x) exactly, however
few the draws. So it needs far shorter windows than cov(x) alone.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

_RIDGE = {"float32": 1e-3, "float64": 1e-5}
_SCALES = (1e-10, 1e10)


class Metric(NamedTuple):
    """x = scale * (y + directions @ ((stretches - 1) * (directions.T @ y)))."""

    scale: Any
    directions: Any
    """Orthonormal columns; there are none in a diagonal metric."""
    stretches: Any

    def move(self, whitened: Any) -> Any:
        return self.scale * self._stretch(whitened, self.stretches)

    def whiten_gradient(self, gradient: Any) -> Any:
        return self._stretch(self.scale * gradient, self.stretches)

    def restore_gradient(self, whitened: Any) -> Any:
        return self._stretch(whitened, 1 / self.stretches) / self.scale

    def _stretch(self, vector: Any, factors: Any) -> Any:
        if not self.stretches.size:
            return vector
        along = _product(vector, self.directions)
        return vector + _product(self.directions, (factors - 1) * along)


def first_metric(gradient: Any, rank: int) -> Metric:
    scale = jnp.where(gradient == 0, 1, lax.rsqrt(jnp.abs(gradient)))
    directions = jnp.zeros((gradient.size, rank), gradient.dtype)
    return Metric(jnp.clip(scale, *_SCALES), directions, jnp.ones(rank, gradient.dtype))


def diagonal_scale(squares: Any, previous: Any) -> Any:
    """From the summed squared deviations of the draws and of the gradients, as (2, size)."""
    scale = jnp.sqrt(jnp.sqrt(squares[0]) / jnp.sqrt(squares[1]))
    return jnp.where(jnp.isfinite(scale) & (scale > 0), jnp.clip(scale, *_SCALES), previous)


def low_rank(samples: Any, counted: Any, previous: Metric) -> Metric:
    """From (draw, 2, size) positions and gradients, of which those that are `counted` count."""
    kept = counted[:, None, None]
    mean = jnp.where(kept, samples, 0).sum(axis=0) / counted.sum()
    centred = jnp.where(kept, samples - mean, 0)
    scale = diagonal_scale((centred**2).sum(axis=0), previous.scale)
    draws, gradients = centred[:, 0] / scale, centred[:, 1] * scale
    basis = None
    if 2 * len(samples) < scale.size:  # outside their span there is nothing to correct
        basis = jnp.linalg.qr(jnp.concatenate([draws, gradients]).T)[0]
        draws, gradients = _product(draws, basis), _product(gradients, basis)
    # Only square roots of covariances are formed, whose condition float32 can bear.
    ridge = _RIDGE[scale.dtype.name] ** 0.5 * jnp.eye(draws.shape[1], dtype=scale.dtype)
    root, other = (
        jnp.linalg.qr(jnp.concatenate([rows, ridge]), "r") for rows in (draws, gradients)
    )
    _, values, right = jnp.linalg.svd(_product(other, root.T))
    directions, stretches, _ = jnp.linalg.svd(_product(right, root).T / jnp.sqrt(values))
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
    sound = (counted.sum() >= 3) & jnp.isfinite(directions).all()
    sound &= jnp.isfinite(jnp.log(stretches)).all()
    return Metric(*(jnp.where(sound, new, old) for new, old in zip(found, previous, strict=True)))


def _product(left: Any, right: Any) -> Any:
    """A GPU would otherwise multiply float32 with ten bits, and the map would not invert."""
    return jnp.matmul(left, right, precision=lax.Precision.HIGHEST)
