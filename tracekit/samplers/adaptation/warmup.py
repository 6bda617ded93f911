"""Warmup's schedule, and what it learns at each iteration.

The metric comes from two overlapping windows: the older gives the estimate, and at a swap the
newer takes its place. The last 15% of warmup tunes the step size alone, and ends with a short
trial of the final one.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from tracekit.models.numpyro_private import dual_averaging
from tracekit.samplers.adaptation.metric import Metric, diagonal_scale, first_metric, low_rank

CHAINS = "chains"
"""The name of the axis over which chains are vectorized."""

_EARLY_WINDOW = 10
_FIRST_WINDOW = 80
_GROWTH = 1.5
_MOST_RANK = 64
_UPDATE_EVERY = 40
_LAST_TUNING = 50
_MAX_TRIAL = 10
_STUCK_BELOW = 0.01  # an acceptance rate
_SHRINKAGE = 0.6
_POOLED_SHRINKAGE = 0.9
_MANY_STUCK = 1 / 16  # the share of pooled chains at which that applies in full

_start_averaging, _average = dual_averaging()


class Learnt(NamedTuple):
    step_size: Any
    metric: Metric
    averaging: Any
    troubled: Any
    """Whether a transition has diverged since the early windows."""
    memory: Any
    """For a diagonal metric, each window's `Moments`; for low rank, the `Recent` draws."""


class Moments(NamedTuple):
    count: Any
    mean: Any
    squares: Any


class Outcome(NamedTuple):
    """Of one transition."""

    sample: Any
    """The position and its gradient, as (2, size)."""
    moved: Any
    accepted: Any
    diverged: Any


class Recent(NamedTuple):
    samples: Any
    moved: Any


def swaps(warmup: int) -> list[int]:
    """After these numbers of iterations. The last window runs on until the metric is final."""
    early, final = int(0.3 * warmup), _metric_is_final(warmup)
    found = list(range(_EARLY_WINDOW, early + 1, _EARLY_WINDOW))
    at, window = max(found, default=0), float(_FIRST_WINDOW)
    while at + int(window) + int(_GROWTH * window) <= final:
        found.append(at := at + int(window))
        window *= _GROWTH
    return found


def _metric_is_final(warmup: int) -> int:
    return warmup - int(0.15 * warmup)


@dataclass(frozen=True)
class Warmup:
    length: int
    target_accept: float
    has_low_rank: bool
    pooled: bool

    def start(self, gradient: Any, step_size: float) -> Learnt:
        size, dtype = gradient.size, gradient.dtype
        memory: Any
        if self.has_low_rank:
            rows = self._rows(size)
            memory = Recent(jnp.zeros((rows, 2, size), dtype), jnp.zeros(rows, bool))
        else:
            memory = Moments(jnp.zeros(2, dtype), *jnp.zeros((2, 2, 2, size), dtype))
        metric = first_metric(gradient, min(size, _MOST_RANK) * self.has_low_rank)
        if not self.length:
            metric = metric._replace(scale=jnp.ones_like(gradient))
        step = jnp.asarray(step_size, dtype)
        return Learnt(step, metric, _start_averaging(jnp.log(10 * step)), jnp.array(False), memory)

    def remember(self, learnt: Learnt, done: Any, outcome: Outcome) -> Learnt:
        """Apart from `learn`, as a buffer that changed inside a `cond` would be copied whole."""
        if not self.has_low_rank:
            return learnt
        samples, moved = learnt.memory
        row = (done - 1) % len(samples)
        recent = Recent(samples.at[row].set(outcome.sample), moved.at[row].set(outcome.moved))
        return learnt._replace(memory=recent)

    def learn(self, learnt: Learnt, done: Any, outcome: Outcome) -> Learnt:
        """After iteration number `done`, counted from 1."""
        learnt = self._step_size(learnt, done, outcome)
        if self.has_low_rank:
            return learnt._replace(metric=self._low_rank(learnt, done))
        return self._diagonal(learnt, done, outcome.sample, outcome.moved)

    def _step_size(self, learnt: Learnt, done: Any, outcome: Outcome) -> Learnt:
        """One unbroken dual averaging gives the longest step that meets the target.

        In a funnel that step leaves chains stuck. So a divergence counts double, and after any
        the averaging restarts near the end, as Stan's does, which gives a shorter step. A diagonal
        metric leaves stiff directions, which any step above the average upsets: that is no sign.
        """
        tried, usual = learnt.averaging[:2]
        telling = self.has_low_rank | (tried <= usual)
        diverged = outcome.diverged & telling & (done > int(0.3 * self.length))
        error, troubled = (
            self.target_accept - outcome.accepted + diverged,
            learnt.troubled | diverged,
        )
        if self.pooled:
            error, troubled = lax.pmean(error, CHAINS), lax.psum(1 * troubled, CHAINS) > 0
        averaging = _average(error, learnt.averaging)
        latest, mean = averaging[:2]
        restart = troubled & (
            done == max(self._trial_start - _LAST_TUNING, _metric_is_final(self.length))
        )
        fresh = (mean, mean, *_start_averaging(mean)[2:])
        averaging = _where(restart, fresh, averaging)
        tried_out = self._after_trial(learnt.averaging, outcome)
        averaging = _where(done > self._trial_start, tried_out, averaging)
        limits = np.finfo(mean.dtype)
        log_step = jnp.where(done >= self._trial_start, averaging[1], latest)
        if self.pooled:
            log_step += self._log_share_of_pooled_step(learnt, done, outcome)
        step = jnp.clip(jnp.exp(log_step), limits.tiny, limits.max)
        return learnt._replace(step_size=step, averaging=averaging, troubled=troubled)

    @property
    def _trial_start(self) -> int:
        """The iteration at which dual averaging ends, and the trial of its result begins."""
        return self.length - min(self.length // 30, _MAX_TRIAL)

    def _after_trial(self, averaging: Any, outcome: Outcome) -> Any:
        """Shorten the final step if a chain is stuck with it.

        Dual averaging follows a chain into a funnel's neck with ever shorter steps. With their
        much longer average, a chain that ended warmup there might never move again.
        """
        latest, mean, *rest = averaging
        is_stuck = ~outcome.moved & (outcome.accepted < _STUCK_BELOW)
        change = jnp.where(is_stuck, math.log(_SHRINKAGE), 0)
        if self.pooled:
            # Among hundreds of chains a few are stuck by chance, and must not slow all the rest.
            weight = jnp.minimum(lax.pmean(is_stuck.astype(mean.dtype), CHAINS) / _MANY_STUCK, 1)
            change = weight * math.log(_POOLED_SHRINKAGE)
        return latest, mean + change, *rest

    def _log_share_of_pooled_step(self, learnt: Learnt, done: Any, outcome: Outcome) -> Any:
        """Return the logarithm of the share of the pooled step that this chain takes next.

        A chain that starts in a stiff region cannot move with the step that suits the others. So
        until the metric is final, its step halves while it is stuck, and doubles back after that.
        """
        before = jnp.log(learnt.step_size) - learnt.averaging[0]
        change = jnp.where(outcome.accepted < _STUCK_BELOW, -math.log(2), math.log(2))
        may_differ = (done > 1) & (done < _metric_is_final(self.length))
        return jnp.where(may_differ, jnp.minimum(before + change, 0), 0)

    def _diagonal(self, learnt: Learnt, done: Any, sample: Any, moved: Any) -> Learnt:
        count, mean, squares = learnt.memory
        count, deviation = count + moved, jnp.where(moved, sample - mean, 0)
        mean = mean + deviation / jnp.maximum(count, 1)[:, None, None]
        moments = Moments(count, mean, squares + deviation * jnp.where(moved, sample - mean, 0))
        swap = jnp.isin(done, jnp.array(swaps(self.length), done.dtype))
        moments = Moments(*(jnp.where(swap, jnp.stack([m[1], 0 * m[1]]), m) for m in moments))
        count, squares = moments.count[0], moments.squares[0]
        if self.pooled:
            count, squares = lax.psum((count, squares), CHAINS)
        scale = diagonal_scale(squares, learnt.metric.scale)
        updating = (count >= 3) & (done <= _metric_is_final(self.length))
        metric = learnt.metric._replace(scale=jnp.where(updating, scale, learnt.metric.scale))
        return learnt._replace(metric=metric, memory=moments)

    def _low_rank(self, learnt: Learnt, done: Any) -> Any:
        """Decomposing is dear, so it is done at each swap and a few times between."""
        rows, final = len(learnt.memory.samples), _metric_is_final(self.length)
        edges = [0, 0, *swaps(self.length)]
        early = int(0.3 * self.length) // _EARLY_WINDOW * _EARLY_WINDOW
        times = {*edges[2:], 5, *range(early + _UPDATE_EVERY, final, _UPDATE_EVERY), final}
        updates = {at: at - [e for e in edges if e <= at][-2] for at in times if at <= final}
        spans = jnp.array(list(updates.values()))
        span = jnp.where(jnp.array(list(updates)) == done, spans, 0).sum()

        def from_the_last(count: int) -> Any:
            def estimate() -> Metric:
                ages = jnp.arange(count)
                samples, moved = (m[(done - 1 - ages) % rows] for m in learnt.memory)
                counted = moved & (ages < span)
                if self.pooled:  # the most recent of every chain
                    each = max(count // lax.axis_size(CHAINS), 1)
                    samples, counted = (
                        lax.all_gather(a[:each], CHAINS, tiled=True)[:count]
                        for a in (samples, counted)
                    )
                return low_rank(samples, counted, learnt.metric)

            return estimate

        few = 2 * _EARLY_WINDOW
        branches = [lambda: learnt.metric, from_the_last(min(few, rows)), from_the_last(rows)]
        return lax.switch((span > 0).astype(int) + (span > few * (not self.pooled)), branches)

    def _rows(self, size: int) -> int:
        return max(min(256 if size <= 128 else 128 if size <= 4096 else 48, self.length), 1)


def _where(condition: Any, these: tuple[Any, ...], those: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(jnp.where(condition, *pair) for pair in zip(these, those, strict=True))
