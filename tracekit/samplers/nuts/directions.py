"""Updating the directions of a batch's metrics between two blocks of warmup."""

import functools
import threading

import jax
import numpy as np
from threadpoolctl import ThreadpoolController

from tracekit.samplers.nuts.low_rank import LowRank, estimate_low_rank, revise_low_rank
from tracekit.samplers.nuts.metric import Metric
from tracekit.samplers.nuts.warmup import AdaptationState, RecentDraws, last_metric_update

_MIN_GAP = 10
_GAP_GROWTH = 0.25
"""The gap to the next update is this share of the iterations so far."""

_thread_pools = functools.cache(ThreadpoolController)  # Finding the libraries is slow.
_LIMITING_THREADS = threading.Lock()  # The limit is the whole process's, and must be put back.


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
