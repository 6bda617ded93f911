"""Finding the directions in which a diagonal metric is wrong, and the evidence that it is.

For normal draws x with gradients g, the covariance S solves S cov(g) S = cov(x) exactly. But a
posterior is not quite normal, and among many parameters some directions look stretched by chance.
Correcting those makes the metric worse. So the directions are first fitted to the older draws, and
only as many are kept as the newer draws confirm. If there are none, the metric is diagonal.

This runs in NumPy and float64, between blocks. It is needed about twenty times in a warmup, and
compiling it would take far longer than running it does.
"""

import functools
import threading
from typing import NamedTuple

import jax
import numpy as np
from threadpoolctl import ThreadpoolController

from tracekit.samplers.nuts.metric import MIN_DRAWS, Metric
from tracekit.samplers.nuts.warmup import AdaptationState, RecentDraws, last_metric_update

_HELD_OUT_SHARE = 1 / 3
_STANDARD_ERRORS = 2.0
"""By how many standard errors the held-out draws must show a stretch."""
_RIDGE = 1e-5


_MIN_GAP = 10
_GAP_GROWTH = 0.25
"""The gap to the next update is this share of the iterations so far."""

_thread_pools = functools.cache(ThreadpoolController)  # Finding the libraries is slow.
_LIMITING_THREADS = threading.Lock()  # The limit is the whole process's, and must be put back.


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


def direction_updates(warmup: int) -> list[int]:
    """Return the iterations after which the directions are estimated."""
    final, found = last_metric_update(warmup), [0]
    while (at := found[-1] + max(int(_GAP_GROWTH * found[-1]), _MIN_GAP)) < final:
        found.append(at)
    return [*found[1:], final]


def update_directions(
    state: AdaptationState, done: int, *, pooled: bool, is_warm: bool = False
) -> AdaptationState:
    """Estimate the metric of one chain, or of each chain of a batch, after `done` iterations."""
    assert state.recent
    estimate = revise_low_rank if is_warm else estimate_low_rank
    batch_axes = state.step_size.ndim
    metric, diagonal, recent = jax.tree.map(
        lambda array: np.asarray(array).reshape(-1, *array.shape[batch_axes:]),
        (state.metric, state.diagonal, state.recent),
    )
    chains = range(len(diagonal))
    found: list[list[np.ndarray]] = []
    for group in [chains] if pooled else [chains[chain : chain + 1] for chain in chains]:
        scale, directions, stretches = (part[group.start].astype(float) for part in metric)
        previous = LowRank(scale, directions[stretches != 1], stretches[stretches != 1])
        samples, rank = _latest_draws(recent, group, done), len(stretches)
        # After each of these small products, BLAS's threads would spin on the chains' cores.
        with _LIMITING_THREADS, _thread_pools().limit(limits=1, user_api="blas"):
            new = estimate(samples, diagonal[group.start].astype(float), previous, rank)
        unused = rank - len(new.stretches)
        directions = np.pad(new.directions, ((0, unused), (0, 0)))
        stretches = np.pad(new.stretches, (0, unused), constant_values=1)
        found += [[new.scale, directions, stretches]] * len(group)
    parts = (
        jax.device_put(np.reshape(part, old.shape).astype(old.dtype), old.sharding)
        for part, old in zip(zip(*found, strict=True), state.metric, strict=True)
    )
    return state._replace(metric=Metric(*parts))


def _latest_draws(recent: RecentDraws, chains: range, done: int) -> np.ndarray:
    """Return the draws of the later half of warmup so far that moved, the newest first.

    Several chains together give no more draws than one chain's buffer holds.
    """
    length = recent.moved.shape[1]
    rows = (done - 1 - np.arange(min(max(done // 2, _MIN_GAP), length))) % length
    moved = np.asarray(recent.moved)[chains.start : chains.stop, rows]
    ages, members = (index[:length] for index in np.nonzero(moved.T))
    return np.asarray(recent.samples[chains.start + members, rows[ages]], float)
