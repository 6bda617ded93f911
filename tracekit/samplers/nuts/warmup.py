"""Warmup's schedule, and how each iteration adapts the step size and the metric.

The metric comes from two overlapping windows of draws. The older gives the estimate, and at a
*swap* the newer takes its place. The last 15% of warmup tunes the step size alone, and ends with a
short trial of the final one. If the length was left open, warmup begins with the shortest of a few
lengths, and goes on to the next when the metric would become final in a chain that has not settled.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from tracekit.models.compiling import runs_on_cpu
from tracekit.models.numpyro.numpyro_private import dual_averaging
from tracekit.samplers.kernel import CHAINS
from tracekit.samplers.nuts.metric import (
    MIN_DRAWS,
    Metric,
    estimate_scale,
    initial_metric,
)
from tracekit.samplers.nuts.settling import Plan, add_iteration, new_plan
from tracekit.samplers.settings import FULL_RANK
from tracekit.samplers.states import choose, select, stored_as, when

T = TypeVar("T")
Count = TypeVar("Count", int, Array)

# The schedule, in iterations or as shares of warmup.
_EARLY_SHARE = 0.3
_EARLY_WINDOW = 10
_FIRST_LATE_WINDOW = 80
_WINDOW_GROWTH = 1.5
_CENTRING_SHARE = 0.5
_STEP_SIZE_PERCENT = 15
_TUNING_AFTER_RESTART = 50
_MAX_TRIAL = 10
_INHERITED_ITERATIONS = 1000
"""Dual averaging takes an inherited step size to be the mean of so many."""

_MIN_STEPS_TO_A_WALL = 32
"""A tree that diverges only after so many steps has met a wall, which no step size avoids."""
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
    moments="memory",
    recent="recent",
    diagonal="diagonal",
    plan="plan",
)
class AdaptationState(NamedTuple):
    """What one chain has learnt in warmup so far."""

    step_size: Array
    metric: Metric
    averaging: Averaging
    has_diverged: Array
    """Whether a transition has diverged since the early windows."""
    moments: Moments
    recent: RecentDraws | None
    """Only the low-rank warmup keeps draws."""
    diagonal: Array | None
    """In the low-rank warmup, the scale that a metric with no directions would have."""
    plan: Plan | None = None
    """Only a warmup whose length was left open has one."""


class Outcome(NamedTuple):
    """What adaptation needs to know of one transition."""

    sample: Array
    """The position and its gradient, as (2, size)."""
    moved: Array
    acceptance: Array
    diverged: Array
    potential: Array
    leaves: Array
    has_ended: Array | bool = True
    """False for a vectorized chain that is still in its tree. Its new state will be discarded."""


def swaps(warmup: int) -> list[int]:
    """Return the iterations after which the windows swap."""
    early, final = int(_EARLY_SHARE * warmup), last_metric_update(warmup)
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
    count, mean, squares = state.moments
    recent = state.recent
    return state._replace(
        metric=state.metric._replace(scale=factor * state.metric.scale),
        moments=Moments(count, shifts + factors * mean, factors**2 * squares),
        diagonal=None if state.diagonal is None else factor * state.diagonal,
        recent=recent and recent._replace(samples=shifts + factors * recent.samples),
    )


def last_metric_update(warmup: Count) -> Count:
    """Return the iteration after which the metric is final."""
    return warmup - _share(warmup, _STEP_SIZE_PERCENT)


def _is_among(done: Array, iterations: Sequence[int]) -> Array:
    """Compare with each in turn. As an array they would be taken for data, and not be cached.

    The early windows take one comparison together, or a long warmup would make a huge program.
    """
    early = next(
        (count for count, at in enumerate(iterations) if at != _EARLY_WINDOW * (count + 1)),
        len(iterations),
    )
    is_early = (done > 0) & (done <= _EARLY_WINDOW * early) & (done % _EARLY_WINDOW == 0)
    return functools.reduce(operator.or_, (done == at for at in iterations[early:]), is_early)


def _share(count: Count, percent: int) -> Count:
    return count * percent // 100


@dataclass(frozen=True)
class Warmup:
    """Pure functions that adapt a chain. In all of them, `done` counts iterations from 1."""

    lengths: Sequence[int]
    """The lengths that it may have, the shortest first."""
    target_accept: float
    max_rank: int
    """The most directions that the metric may have. With 0 it is diagonal."""
    pooled: bool
    vectorized: bool = False
    keeps_metric: bool = False
    """Whether the metric and the centring are final from the start, so only the step is tuned."""
    is_over: bool = False
    """Whether these functions are traced for a program that runs only after warmup."""

    @property
    def is_compiled_apart(self) -> bool:
        """Whether warmup has a program of its own, as vectorized chains on an accelerator need.

        With no branch, one program would adapt after warmup too, and discard the result.
        """
        return self.vectorized and not runs_on_cpu()

    @property
    def centring_updates(self) -> list[int]:
        """The iterations after which the centring is estimated."""
        first, *longer = self.lengths
        if first <= 1 or self.keeps_metric or self.is_over:
            return []
        return centring_updates(first) + [centring_updates(length)[-1] for length in longer]

    def length(self, state: AdaptationState) -> Array | int:
        """Return the length that a chain's warmup has, as far as is known."""
        return state.plan.length if state.plan else self.lengths[0]

    def is_centring_due(self, state: AdaptationState, done: Array) -> Array:
        """Return whether the centring is estimated after this iteration."""
        return _is_among(done, self.centring_updates) & (done <= self.length(state))

    def start(self, gradient: Array, step_size: ArrayLike) -> AdaptationState:
        """Return the state before the first iteration."""
        size, dtype = gradient.size, gradient.dtype
        moments, recent = Moments(jnp.zeros(2, dtype), *jnp.zeros((2, 2, 2, size), dtype)), None
        if self.max_rank:
            rows = self._recent_draws(size)
            recent = RecentDraws(jnp.zeros((rows, 2, size), dtype), jnp.zeros(rows, bool))
        metric = initial_metric(gradient, min(size, self.max_rank))
        if not self.lengths[0]:
            metric = metric._replace(scale=jnp.ones_like(gradient))
        step = jnp.asarray(step_size, dtype)
        averaging = _start_averaging(jnp.log(10 * step))
        if self.keeps_metric:  # The step suits this metric, so it is only refined.
            log_step, (_, _, error, count, _) = jnp.log(step), averaging
            averaging = log_step, log_step, error, count + _INHERITED_ITERATIONS, log_step
        diagonal = metric.scale if recent else None
        plan = new_plan(self.lengths[0], dtype) if len(self.lengths) > 1 else None
        no = jnp.array(False)
        return AdaptationState(step, metric, averaging, no, moments, recent, diagonal, plan)

    def update(self, state: AdaptationState, done: Array, outcome: Outcome) -> AdaptationState:
        """Return the state after an iteration of warmup."""
        if recent := state.recent:
            # JAX drops a write past the end, which is far cheaper than discarding it later.
            row = jnp.where(outcome.has_ended, (done - 1) % len(recent.moved), len(recent.moved))
            samples = recent.samples.at[row].set(outcome.sample)
            recent = RecentDraws(samples, recent.moved.at[row].set(outcome.moved))
        return self._adapt(state, done, outcome)._replace(recent=recent)

    def while_it_lasts(
        self, state: AdaptationState, done: Array, change: Callable[[T], T], carried: T
    ) -> T:
        """Apply a change if this iteration is part of warmup."""
        if self.is_over or not self.lengths[0]:
            return carried
        if self.is_compiled_apart:
            return change(carried)
        return self.up_to(self.length(state), done, change, carried)

    def up_to(self, last: Array | int, done: Array, change: Callable[[T], T], state: T) -> T:
        """Apply a change up to iteration `last`, at which vectorized chains wait for each other."""
        if self.is_over:
            return state
        if not runs_on_cpu():  # A branch would make the device wait for the host.
            return select(done <= last, change, state)
        # With one condition for all chains, the change is not computed only to be discarded.
        beyond = lax.pmin(done - last, CHAINS) if self.vectorized else done - last
        return when(beyond <= 0, change, state)

    def _adapt(self, state: AdaptationState, done: Array, outcome: Outcome) -> AdaptationState:
        """Adapt the step size, add the draw to both windows, and estimate from the older one."""
        state = self._adapt_step_size(state, done, outcome)
        if self.keeps_metric:
            return state
        moments = self._add_to_windows(state.moments, done, outcome)
        metric_end = self._metric_end(state)
        if state.plan:
            plan = add_iteration(state.plan, metric_end - done, outcome.potential, outcome.leaves)
            state = state._replace(plan=plan)
        count, squares = moments.draws[0], moments.squares[0]
        if self.pooled:
            count, squares = lax.psum((count, squares), CHAINS)
        metric, is_known = state.metric, (count >= MIN_DRAWS) & (done <= metric_end)
        diagonal = jnp.where(is_known, estimate_scale(squares, metric.scale), metric.scale)
        # Directions suit only the diagonal that they were found for.
        metric = metric._replace(scale=jnp.where(metric.rank == 0, diagonal, metric.scale))
        state = state._replace(metric=metric, moments=moments)
        return state._replace(diagonal=diagonal) if self.max_rank else state

    def _adapt_step_size(
        self, state: AdaptationState, done: Array, outcome: Outcome
    ) -> AdaptationState:
        """Move the step size towards the longest that meets the target, by dual averaging.

        In a funnel that step leaves chains stuck. So a divergence counts double, and after one the
        averaging restarts near the end, as Stan's does, which gives a shorter step. A diagonal
        metric leaves stiff directions, in which any step above the average diverges. So with that
        metric, divergences at such steps do not count. Nor do those at a wall, or the step would
        shrink without end.
        """
        tried, usual = state.averaging[:2]
        is_at_wall = outcome.leaves >= _MIN_STEPS_TO_A_WALL
        counts = (bool(self.max_rank) | (tried <= usual)) & ~is_at_wall
        diverged = outcome.diverged & counts & (done > int(_EARLY_SHARE * self.lengths[0]))
        error = self.target_accept - outcome.acceptance + diverged
        has_diverged = state.has_diverged | diverged
        if self.pooled:
            error, has_diverged = lax.pmean(error, CHAINS), lax.psum(1 * has_diverged, CHAINS) > 0
        averaging = _update_averaging(error, state.averaging)
        if self.keeps_metric:  # Its longer warmup may have shortened the step for a rare funnel.
            inherited = averaging[-1]
            averaging = *(jnp.minimum(each, inherited) for each in averaging[:2]), *averaging[2:]
        latest, mean = averaging[:2]
        length = jnp.asarray(self.length(state))
        trial_start = length - jnp.minimum(length // 30, _MAX_TRIAL)  # Dual averaging ends here.
        restart_at = jnp.maximum(trial_start - _TUNING_AFTER_RESTART, self._metric_end(state) + 1)
        restart = has_diverged & (done == restart_at)
        averaging = choose(restart, (mean, mean, *_start_averaging(mean)[2:]), averaging)
        in_trial = self._shrink_if_stuck(state.averaging, outcome)
        averaging = choose(done > trial_start, in_trial, averaging)
        limits = np.finfo(mean.dtype)
        log_step = jnp.where(done >= trial_start, averaging[1], latest)
        if self.pooled:
            log_step += self._log_share_of_pooled_step(state, done, outcome)
        step = jnp.clip(jnp.exp(log_step), limits.tiny, limits.max)
        return state._replace(step_size=step, averaging=averaging, has_diverged=has_diverged)

    def _metric_end(self, state: AdaptationState) -> Array:
        return last_metric_update(jnp.asarray(self.length(state)))

    @property
    def _swaps(self) -> list[int]:
        """A longer warmup swaps where the shorter one was judged, and halfway to its own end."""
        ends = [last_metric_update(length) for length in self.lengths]
        later = [(start + 1, (start + end) // 2) for start, end in itertools.pairwise(ends)]
        return [*swaps(self.lengths[0]), *itertools.chain(*later)]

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
        may_differ = (done > 1) & (done < self._metric_end(state))
        return jnp.where(may_differ, jnp.minimum(before + change, 0), 0)

    def _add_to_windows(self, moments: Moments, done: Array, outcome: Outcome) -> Moments:
        """Add a draw to both windows, and swap them if that is due."""
        (count, mean, squares), sample, moved = moments, outcome.sample, outcome.moved
        count, deviation = count + moved, jnp.where(moved, sample - mean, 0)
        mean = mean + deviation / jnp.maximum(count, 1)[:, None, None]
        moments = Moments(count, mean, squares + deviation * jnp.where(moved, sample - mean, 0))
        swap = _is_among(done, self._swaps)
        return Moments(*(jnp.where(swap, jnp.stack([m[1], 0 * m[1]]), m) for m in moments))

    def _recent_draws(self, size: int) -> int:
        """Return the length of the ring buffer, which is shorter for larger models."""
        has_reduced_rank = self.max_rank < min(size, FULL_RANK)
        if size > 4096 or has_reduced_rank:
            draws = 48
        elif size > 128:
            draws = 128
        else:
            draws = 256
        return max(min(draws, self.lengths[0]), 1)
