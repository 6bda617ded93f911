"""Finding the directions in which a diagonal metric is wrong, and the evidence that it is.

For normal draws x with gradients g, the covariance S solves S cov(g) S = cov(x) exactly. But a
posterior is not quite normal, and among many parameters some directions look stretched by chance.
Correcting those makes the metric worse. So the directions are first fitted to the older draws, and
only as many are kept as the newer draws confirm. If there are none, the metric is diagonal.

This runs in NumPy and float64, between blocks. It is needed about twenty times in a warmup, and
compiling it would take far longer than running it does.
"""

from typing import NamedTuple

import numpy as np

from tracekit.samplers.nuts.metric import MIN_DRAWS

_HELD_OUT_SHARE = 1 / 3
_STANDARD_ERRORS = 2.0
"""By how many standard errors the held-out draws must show a stretch."""
_RIDGE = 1e-5


class LowRank(NamedTuple):
    """A `Metric` on the host, with only the directions that are in use."""

    scale: np.ndarray
    directions: np.ndarray
    stretches: np.ndarray


def estimate_low_rank(
    samples: np.ndarray, diagonal: np.ndarray, previous: LowRank, max_rank: int
) -> LowRank:
    """Add directions to a diagonal metric, or return the `previous` metric if that fails.

    `samples` holds positions and gradients as (draw, 2, size), the newest first.
    """
    (count, _, size), scale = samples.shape, diagonal
    if (held_out := int(_HELD_OUT_SHARE * count)) < MIN_DRAWS:
        return previous
    with np.errstate(all="ignore"):
        if len(previous.stretches) and max_rank < size:
            scale = _refined_scale(samples, previous)
        samples = samples * np.stack([1 / scale, scale])
        try:
            long, short = _count_confirmed(samples[held_out:], samples[:held_out], max_rank)
            if not long + short:
                return LowRank(diagonal, np.zeros((0, size)), np.ones(0))
            directions, logs = _fit(samples, max_rank)
        except np.linalg.LinAlgError:  # Some number has overflowed.
            return previous
    place = np.arange(len(logs))
    is_kept = ((place < long) & (logs > 0)) | ((place[::-1] < short) & (logs < 0))
    found = LowRank(scale, directions[is_kept], np.exp(logs[is_kept]))
    return found if np.isfinite(logs).all() and np.isfinite(directions).all() else previous


def revise_low_rank(
    samples: np.ndarray, diagonal: np.ndarray, previous: LowRank, max_rank: int
) -> LowRank:
    """Like `estimate_low_rank`, but only rescale the `previous` metric if that fits better.

    After a warm start, its directions may come from far more draws than there are now.
    """
    held_out = int(_HELD_OUT_SHARE * len(samples))
    if len(previous.stretches) and held_out >= MIN_DRAWS:
        newer, older = samples[:held_out], samples[held_out:]
        with np.errstate(all="ignore"):
            rescaled = previous._replace(scale=_refined_scale(older, previous))
            fresh = estimate_low_rank(older, diagonal, previous, max_rank)
            if _misfit(newer, rescaled) <= _misfit(newer, fresh):
                return previous._replace(scale=_refined_scale(samples, previous))
    return estimate_low_rank(samples, diagonal, previous, max_rank)


def _whiten(samples: np.ndarray, metric: LowRank) -> tuple[np.ndarray, np.ndarray]:
    """Return positions and gradients in the space where the metric expects a standard normal."""

    def stretch(rows: np.ndarray, factors: np.ndarray) -> np.ndarray:
        return np.asarray(rows + (factors - 1) * (rows @ metric.directions.T) @ metric.directions)

    draws = stretch(samples[:, 0] / metric.scale, 1 / metric.stretches)
    return draws, stretch(samples[:, 1] * metric.scale, metric.stretches)


def _misfit(samples: np.ndarray, metric: LowRank) -> float:
    """Estimate the Fisher divergence. For a standard normal, a draw equals its gradient."""
    draws, gradients = _whiten(samples, metric)
    return float((draws - gradients).var(axis=0).sum())


def _refined_scale(samples: np.ndarray, metric: LowRank) -> np.ndarray:
    """Estimate the diagonal from what a metric's directions leave unexplained.

    One strong direction adds to the variance of every parameter. A diagonal that follows it is
    wrong in all other directions, which are too many to correct.
    """
    draws, gradients = _whiten(samples, metric)
    factor = np.sqrt(draws.std(axis=0) / gradients.std(axis=0))
    return np.asarray(metric.scale * np.where(np.isfinite(factor) & (factor > 0), factor, 1))


def _count_confirmed(older: np.ndarray, newer: np.ndarray, max_rank: int) -> tuple[int, int]:
    """Return how many long and short directions of the older draws the newer draws confirm."""
    directions, expected = _fit(older, max_rank)
    draws, gradients = _deviations(newer @ directions.T)
    draw_squares, gradient_squares = (draws**2).sum(axis=0), (gradients**2).sum(axis=0)
    seen = np.log(draw_squares / gradient_squares) / 4
    correlation = (draws * gradients).sum(axis=0) / np.sqrt(draw_squares * gradient_squares)
    standard_error = np.sqrt(np.maximum(1 - correlation**2, 0) / len(newer)) / 2
    # A variance this near to 1 is left alone. The more parameters, the less it would gain.
    smallest = np.log1p(min(2 * older.shape[2] / (len(older) + len(newer)), 1)) / 2
    confirmed = np.sign(expected) * seen > np.maximum(smallest, _STANDARD_ERRORS * standard_error)
    return int((confirmed & (seen > 0)).sum()), int((confirmed & (seen < 0)).sum())


def _fit(samples: np.ndarray, max_rank: int) -> tuple[np.ndarray, np.ndarray]:
    """Return some orthonormal rows, and the logarithms of their stretches in falling order."""
    draws, gradients = _deviations(samples)
    basis = None
    if max_rank < draws.shape[1]:
        # Where the diagonal is right, a draw and its gradient cancel. Look where they do not.
        residuals = draws - gradients
        mixtures = np.linalg.eigh(residuals @ residuals.T)[1][:, 1:][:, -max_rank:]
        basis = np.linalg.qr(residuals.T @ mixtures)[0]
        draws, gradients = draws @ basis, gradients @ basis
    # Covariances can be very ill-conditioned, so only their square roots are formed.
    ridge = np.sqrt(_RIDGE) * np.eye(draws.shape[1])
    draw_root, gradient_root = (
        np.linalg.qr(np.concatenate([rows, ridge]), "r") for rows in (draws, gradients)
    )
    _, values, right = np.linalg.svd(gradient_root @ draw_root.T)
    columns, stretches, _ = np.linalg.svd((right @ draw_root).T / np.sqrt(values))
    return (columns if basis is None else basis @ columns).T, np.log(stretches)


def _deviations(samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions and the gradients, less their means."""
    deviations = samples - samples.mean(axis=0)
    return deviations[:, 0], deviations[:, 1]
