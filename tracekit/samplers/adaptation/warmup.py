"""Warmup's schedule, and how each iteration adapts the step size and the metric.

The metric comes from two overlapping windows of draws. The older gives the estimate, and at a
*swap* the newer takes its place. The last 15% of warmup tunes the step size alone, and ends with a
short trial of the final one.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tracekit.models.numpyro_private import dual_averaging
from tracekit.samplers.adaptation.metric import (
    MIN_DRAWS,
    Metric,
    estimate_low_rank,
    estimate_scale,
    initial_metric,
)
from tracekit.samplers.control_flow import choose
from tracekit.samplers.states import stored_as

CHAINS = "chains"
"""The name of the axis over which chains are vectorized."""

# The schedule, in iterations or as shares of warmup.
_EARLY_SHARE = 0.3
_EARLY_WINDOW = 10
_FIRST_LATE_WINDOW = 80
_WINDOW_GROWTH = 1.5
_FIRST_LOW_RANK_UPDATE = 5
_LOW_RANK_UPDATE_EVERY = 40
_CENTRING_SHARE = 0.5
_STEP_SIZE_SHARE = 0.15
_TUNING_AFTER_RESTART = 50
_MAX_TRIAL = 10

_MAX_RANK = 64
_STUCK_ACCEPTANCE = 0.01
"""A chain that accepts less than this counts as stuck."""
_SHRINKAGE = 0.6
"""In the trial, the step size is multiplied by this whenever the chain is stuck."""
_POOLED_SHRINKAGE = 0.9
_MANY_STUCK = 1 / 16
"""The share of stuck chains at which the pooled shrinkage applies in full."""

Averaging: TypeAlias = tuple[Array, ...]
"""NumPyro's state of dual averaging. It starts with the latest log step size, and their mean."""

_start_averaging, _update_averaging = dual_averaging()


@stored_as(draws="count", mean="mean", squares="squares")
class Moments(NamedTuple):
    """Welford's running sums of positions and gradients. The first axis is the two windows."""

    draws: Array
    mean: Array
    squares: Array


@stored_as(samples="samples", moved="moved")
class RecentDraws(NamedTuple):
    """A ring buffer of the latest positions and gradients, and whether each transition moved."""

    samples: Array
    moved: Array


@stored_as(
    step_size="step_size",
    metric="metric",
    averaging="averaging",
    has_diverged="troubled",
    history="memory",
)
class AdaptationState(NamedTuple):
    """What one chain has learnt in warmup so far."""

    step_size: Array
    metric: Metric
    averaging: Averaging
    has_diverged: Array
    """Whether a transition has diverged since the early windows."""
    history: Any
    """`Moments` for a diagonal metric, and `RecentDraws` for a low-rank one."""


class Outcome(NamedTuple):
    """What adaptation needs to know of one transition."""

    sample: Array
    """The position and its gradient, as (2, size)."""
    moved: Array
    acceptance: Array
    diverged: Array


def swaps(warmup: int) -> list[int]:
    """Return the iterations after which the windows swap."""
    early, final = int(_EARLY_SHARE * warmup), _last_metric_update(warmup)
    found = list(range(_EARLY_WINDOW, early + 1, _EARLY_WINDOW))
    at, window = max(found, default=0), float(_FIRST_LATE_WINDOW)
    # The last window also takes what is too short to be another.
    while at + int(window) + int(_WINDOW_GROWTH * window) <= final:
        found.append(at := at + int(window))
        window *= _WINDOW_GROWTH
    return found


def centring_updates(warmup: int) -> list[int]:
    """Return the iterations after which the centring is estimated from the draws since the last.

    The second half of warmup is left for the metric to settle in the final coordinates.
    """
    final, found, window = int(_CENTRING_SHARE * warmup), [0], float(_EARLY_WINDOW)
    while found[-1] + int(window) + int(_WINDOW_GROWTH * window) <= final:
        found.append(found[-1] + int(window))
        window *= _WINDOW_GROWTH
    return [*found[1:], final]


def change_coordinates(state: AdaptationState, factor: Array, shift: Array) -> AdaptationState:
    """Carry the metric and the windows over to the coordinates `shift + factor * position`."""
    factors, shifts = jnp.stack([factor, 1 / factor]), jnp.stack([shift, 0 * shift])
    history = state.history
    if isinstance(history, RecentDraws):
        history = history._replace(samples=shifts + factors * history.samples)
    else:
        mean, squares = shifts + factors * history.mean, factors**2 * history.squares
        history = history._replace(mean=mean, squares=squares)
    metric = state.metric._replace(scale=factor * state.metric.scale)
    return state._replace(metric=metric, history=history)


def _last_metric_update(warmup: int) -> int:
    """Return the iteration after which the metric is final."""
    return warmup - int(_STEP_SIZE_SHARE * warmup)


@dataclass(frozen=True)
class Warmup:
    """Pure functions that adapt a chain. In all of them, `done` counts iterations from 1."""

    length: int
    target_accept: float
    has_low_rank: bool
    pooled: bool

    def start(self, gradient: Array, step_size: float) -> AdaptationState:
        """Return the state before the first iteration."""
        size, dtype = gradient.size, gradient.dtype
        history: RecentDraws | Moments
        if self.has_low_rank:
            rows = self._recent_draws(size)
            history = RecentDraws(jnp.zeros((rows, 2, size), dtype), jnp.zeros(rows, bool))
        else:
            history = Moments(jnp.zeros(2, dtype), *jnp.zeros((2, 2, 2, size), dtype))
        metric = initial_metric(gradient, min(size, _MAX_RANK) if self.has_low_rank else 0)
        if not self.length:
            metric = metric._replace(scale=jnp.ones_like(gradient))
        step = jnp.asarray(step_size, dtype)
        averaging = _start_averaging(jnp.log(10 * step))
        return AdaptationState(step, metric, averaging, jnp.array(False), history)

    def update(self, state: AdaptationState, done: Array, outcome: Outcome) -> AdaptationState:
        """Return the state after an iteration. After warmup, the step size and metric stay."""
        if not self.length:
            return state
        if not self.has_low_rank:
            adapt = partial(self._adapt_diagonal, state, done, outcome)
            updated: AdaptationState = lax.cond(done <= self.length, adapt, lambda: state)
            return updated

        # The ring buffer stays outside the `cond`, which would copy it at every iteration.
        samples, moved = state.history
        row = (done - 1) % len(samples)
        recent = RecentDraws(samples.at[row].set(outcome.sample), moved.at[row].set(outcome.moved))
        rest = state._replace(history=None)
        adapt = partial(self._adapt_low_rank, rest, recent, done, outcome)
        updated = lax.cond(done <= self.length, adapt, lambda: rest)
        return updated._replace(history=recent)

    def _adapt_step_size(
        self, state: AdaptationState, done: Array, outcome: Outcome
    ) -> AdaptationState:
        """Move the step size towards the longest that meets the target, by dual averaging.

        In a funnel that step leaves chains stuck. So a divergence counts double, and after one the
        averaging restarts near the end, as Stan's does, which gives a shorter step. A diagonal
        metric leaves stiff directions, in which any step above the average diverges. So with that
        metric, divergences at such steps do not count.
        """
        tried, usual = state.averaging[:2]
        counts = self.has_low_rank | (tried <= usual)
        diverged = outcome.diverged & counts & (done > int(_EARLY_SHARE * self.length))
        error = self.target_accept - outcome.acceptance + diverged
        has_diverged = state.has_diverged | diverged
        if self.pooled:
            error, has_diverged = lax.pmean(error, CHAINS), lax.psum(1 * has_diverged, CHAINS) > 0
        averaging = _update_averaging(error, state.averaging)
        latest, mean = averaging[:2]
        restart_at = max(self._trial_start - _TUNING_AFTER_RESTART, self._metric_end)
        restart = has_diverged & (done == restart_at)
        averaging = choose(restart, (mean, mean, *_start_averaging(mean)[2:]), averaging)
        in_trial = self._shrink_if_stuck(state.averaging, outcome)
        averaging = choose(done > self._trial_start, in_trial, averaging)
        limits = np.finfo(mean.dtype)
        log_step = jnp.where(done >= self._trial_start, averaging[1], latest)
        if self.pooled:
            log_step += self._log_share_of_pooled_step(state, done, outcome)
        step = jnp.clip(jnp.exp(log_step), limits.tiny, limits.max)
        return state._replace(step_size=step, averaging=averaging, has_diverged=has_diverged)

    @property
    def _metric_end(self) -> int:
        return _last_metric_update(self.length)

    @property
    def _trial_start(self) -> int:
        """The iteration at which dual averaging ends, and the trial of its result begins."""
        return self.length - min(self.length // 30, _MAX_TRIAL)

    def _shrink_if_stuck(self, averaging: Averaging, outcome: Outcome) -> Averaging:
        """Shorten the final step if a chain is stuck with it.

        Dual averaging follows a chain into a funnel's neck with ever shorter steps. With their
        much longer average, a chain that ended warmup there might never move again.
        """
        latest, mean, *rest = averaging
        is_stuck = ~outcome.moved & (outcome.acceptance < _STUCK_ACCEPTANCE)
        change = jnp.where(is_stuck, math.log(_SHRINKAGE), 0)
        if self.pooled:
            # Among hundreds of chains a few are stuck by chance, and must not slow all the rest.
            weight = jnp.minimum(lax.pmean(is_stuck.astype(mean.dtype), CHAINS) / _MANY_STUCK, 1)
            change = weight * math.log(_POOLED_SHRINKAGE)
        return latest, mean + change, *rest

    def _log_share_of_pooled_step(
        self, state: AdaptationState, done: Array, outcome: Outcome
    ) -> Array:
        """Return the logarithm of the share of the pooled step that this chain takes next.

        A chain that starts in a stiff region cannot move with the step that suits the others. So
        until the metric is final, its step halves while it is stuck, and doubles back after that.
        """
        before = jnp.log(state.step_size) - state.averaging[0]
        change = jnp.where(outcome.acceptance < _STUCK_ACCEPTANCE, -math.log(2), math.log(2))
        may_differ = (done > 1) & (done < self._metric_end)
        return jnp.where(may_differ, jnp.minimum(before + change, 0), 0)

    def _adapt_diagonal(
        self, state: AdaptationState, done: Array, outcome: Outcome
    ) -> AdaptationState:
        """Adapt the step size, add the draw to both windows, and estimate from the older one."""
        state = self._adapt_step_size(state, done, outcome)
        (count, mean, squares), sample, moved = state.history, outcome.sample, outcome.moved
        count, deviation = count + moved, jnp.where(moved, sample - mean, 0)
        mean = mean + deviation / jnp.maximum(count, 1)[:, None, None]
        moments = Moments(count, mean, squares + deviation * jnp.where(moved, sample - mean, 0))
        swap = jnp.isin(done, jnp.array(swaps(self.length), done.dtype))
        moments = Moments(*(jnp.where(swap, jnp.stack([m[1], 0 * m[1]]), m) for m in moments))
        count, squares = moments.draws[0], moments.squares[0]
        if self.pooled:
            count, squares = lax.psum((count, squares), CHAINS)
        scale = estimate_scale(squares, state.metric.scale)
        updating = (count >= MIN_DRAWS) & (done <= self._metric_end)
        metric = state.metric._replace(scale=jnp.where(updating, scale, state.metric.scale))
        return state._replace(metric=metric, history=moments)

    def _adapt_low_rank(
        self, state: AdaptationState, recent: RecentDraws, done: Array, outcome: Outcome
    ) -> AdaptationState:
        """Adapt the step size, and estimate the metric if an update is due."""
        state = self._adapt_step_size(state, done, outcome)
        rows, updates = len(recent.samples), self._low_rank_updates()
        windows = jnp.array(list(updates.values()))
        window = jnp.where(jnp.array(list(updates)) == done, windows, 0).sum()

        def estimate_from_last(count: int) -> Metric:
            ages = jnp.arange(count)
            samples, moved = (array[(done - 1 - ages) % rows] for array in recent)
            counted = moved & (ages < window)
            if self.pooled:  # Take the most recent draws of every chain.
                each = max(count // lax.axis_size(CHAINS), 1)
                samples, counted = (
                    lax.all_gather(array[:each], CHAINS, tiled=True)[:count]
                    for array in (samples, counted)
                )
            return estimate_low_rank(samples, counted, state.metric)

        # A short window has a cheaper branch of its own, unless pooling fills the buffer anyway.
        short = 2 * _EARLY_WINDOW
        branches: list[Callable[[], Metric]] = [
            lambda: state.metric,
            partial(estimate_from_last, min(short, rows)),
            partial(estimate_from_last, rows),
        ]
        branch = (window > 0).astype(int) + (window > (0 if self.pooled else short))
        return state._replace(metric=lax.switch(branch, branches))

    def _low_rank_updates(self) -> dict[int, int]:
        """Return the iterations at which the metric is estimated, each with its window's length.

        The decomposition is expensive, so it is done only at each swap and a few times between.
        """
        final, edges = self._metric_end, [0, 0, *swaps(self.length)]
        early = int(_EARLY_SHARE * self.length) // _EARLY_WINDOW * _EARLY_WINDOW
        regular = range(early + _LOW_RANK_UPDATE_EVERY, final, _LOW_RANK_UPDATE_EVERY)
        times = {*edges[2:], _FIRST_LOW_RANK_UPDATE, *regular, final}
        return {at: at - [e for e in edges if e <= at][-2] for at in times if at <= final}

    def _recent_draws(self, size: int) -> int:
        """Return the length of the ring buffer, which is shorter for larger models."""
        return max(min(256 if size <= 128 else 128 if size <= 4096 else 48, self.length), 1)
