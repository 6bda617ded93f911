"""Finding the directions in which a diagonal metric is wrong, and the evidence that it is.

For normal draws x with gradients g, the covariance S solves S cov(g) S = cov(x) exactly. But a
posterior is not quite normal, and among many parameters some directions look stretched by chance.
Correcting those makes the metric worse. So the directions are first fitted to the older draws, and
only as many are kept as the newer draws confirm. If there are none, the metric is diagonal.
"""

import jax.numpy as jnp
from jax import Array, lax

from tracekit.samplers.adaptation.metric import MIN_DRAWS, Metric, estimate_scale, product
from tracekit.samplers.control_flow import choose

_HELD_OUT_SHARE = 1 / 3
_STANDARD_ERRORS = 2.0
"""By how many standard errors the held-out draws must show a stretch."""
_RIDGE = {"float32": 1e-3, "float64": 1e-5}


def estimate_low_rank(samples: Array, counted: Array, scale: Array, previous: Metric) -> Metric:
    """Add directions to a diagonal `scale`, or return the `previous` metric if that fails.

    `samples` holds positions and gradients as (draw, 2, size), the newest first. Only the `counted`
    draws are used.
    """
    count, rank = counted.sum(), len(previous.stretches)
    if rank < scale.size:
        scale = jnp.where(previous.rank > 0, _refined_scale(samples, counted, previous), scale)
    samples = samples * jnp.stack([1 / scale, scale])
    held_out = counted & (jnp.cumsum(counted) <= _HELD_OUT_SHARE * count)
    subsets = jnp.stack([counted & ~held_out, counted])
    (trial, directions), (trial_logs, logs) = lax.map(lambda s: _fit(samples, s, rank), subsets)

    # A variance this near to 1 is left alone. The fewer the draws, the more of it is noise.
    smallest = jnp.log1p(jnp.minimum(2 * scale.size / count, 1)) / 2
    seen, error = _log_stretches_along(trial, samples, held_out)
    confirmed = jnp.sign(trial_logs) * seen > jnp.maximum(smallest, _STANDARD_ERRORS * error)
    long, short = (confirmed & (seen > 0)).sum(), (confirmed & (seen < 0)).sum()
    place = jnp.arange(len(logs))  # The stretches are in falling order.
    is_kept = ((place < long) & (logs > 0)) | ((place[::-1] < short) & (logs < 0))
    logs = jnp.where(is_kept, logs, 0)

    order, missing = jnp.argsort(-jnp.abs(logs)), rank - len(logs)
    directions = jnp.pad(directions[order], ((0, missing), (0, 0)))
    found = Metric(scale, directions, jnp.exp(jnp.pad(logs[order], (0, missing))))
    is_usable = (held_out.sum() >= MIN_DRAWS) & jnp.isfinite(directions).all()
    return choose(is_usable & jnp.isfinite(logs).all(), found, previous)


def _refined_scale(samples: Array, counted: Array, metric: Metric) -> Array:
    """Estimate the diagonal from what a metric's directions leave unexplained.

    One strong direction adds to the variance of every parameter. A diagonal that follows it is
    wrong in all other directions, which are too many to correct.
    """
    draws, gradients = _deviations(samples, counted)
    whitened = metric.whiten_draws(draws, gradients)
    squares = jnp.stack([(rows**2).sum(axis=0) for rows in whitened])
    return metric.scale * estimate_scale(squares, jnp.ones_like(metric.scale))


def _fit(samples: Array, counted: Array, rank: int) -> tuple[Array, Array]:
    """Return up to `rank` orthonormal rows, and the logarithms of their stretches, falling."""
    draws, gradients = _deviations(samples, counted)
    basis = None
    if rank < draws.shape[1]:
        # Where the diagonal is right, a draw and its gradient cancel. Look where they do not.
        residuals = draws - gradients
        mixtures = jnp.linalg.eigh(product(residuals, residuals.T))[1][:, ::-1][:, :rank]
        basis = jnp.linalg.qr(product(residuals.T, mixtures))[0]
        draws, gradients = product(draws, basis), product(gradients, basis)
    # Covariances are too ill-conditioned for float32, so only their square roots are formed.
    ridge = _RIDGE[draws.dtype.name] ** 0.5 * jnp.eye(draws.shape[1], dtype=draws.dtype)
    draw_root, gradient_root = (
        jnp.linalg.qr(jnp.concatenate([rows, ridge]), "r") for rows in (draws, gradients)
    )
    _, values, right = jnp.linalg.svd(product(gradient_root, draw_root.T))
    columns, stretches, _ = jnp.linalg.svd(product(right, draw_root).T / jnp.sqrt(values))
    return (columns if basis is None else product(basis, columns)).T, jnp.log(stretches)


def _log_stretches_along(directions: Array, samples: Array, counted: Array) -> tuple[Array, Array]:
    """Return the logarithm of the best stretch along each direction, and its standard error."""
    draws, gradients = _deviations(product(samples, directions.T), counted)
    draw_squares, gradient_squares = (draws**2).sum(axis=0), (gradients**2).sum(axis=0)
    correlation = (draws * gradients).sum(axis=0) / jnp.sqrt(draw_squares * gradient_squares)
    error = jnp.sqrt(jnp.maximum(1 - correlation**2, 0) / counted.sum()) / 2
    return jnp.log(draw_squares / gradient_squares) / 4, error


def _deviations(samples: Array, counted: Array) -> tuple[Array, Array]:
    """Return the counted positions and gradients less their means, and zeros for the others."""
    kept = counted[:, None, None]
    mean = jnp.where(kept, samples, 0).sum(axis=0) / counted.sum()
    deviations = jnp.where(kept, samples - mean, 0)
    return deviations[:, 0], deviations[:, 1]
