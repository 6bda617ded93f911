"""Moving a chain out of a local mode that holds next to none of the posterior.

Before warmup, each chain climbs from a few starts of its own and keeps the best peak that it finds.
Later it compares the mass around that peak with the mass around itself, each as if it were normal.
It moves only if its own is negligible, so chains in modes of like mass stay apart, and the verdict
reports them. No chain looks at another.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tracekit.models.compiling import full_precision
from tracekit.samplers.nuts.descent import FIRST_STEP, Point
from tracekit.samplers.states import choose, stored_as

STARTS = 4
_MAX_STARTS = 20
"""So many are tried if the first climbs end on peaks of different heights."""
MAX_CLIMB = 100
"""The most gradients that one climb takes."""
_ARRIVED = 0.005
"""A climb ends when a further step promises to gain less than this in log density."""
_NUDGE = 0.01
"""The curvature is measured over this share of a standard deviation."""
_MIN_GAP = 15.0
"""The peak must have this much more log mass, plus half the dimension for the errors of both."""


@stored_as(
    position="position",
    potential="potential",
    gradient="gradient",
    curvature="curvature",
    gain="gain",
)
class Peak(NamedTuple):
    """The best point that a chain's climbs have reached."""

    position: Array
    potential: Array
    gradient: Array
    curvature: Array
    """The Hessian of the potential."""
    gain: Array
    """The log density that the chain gained by moving there. It is 0 unless it has."""


class _Climb(NamedTuple):
    """How far one climb has come."""

    point: Point
    covariance: Array
    """BFGS's estimate of the inverse Hessian."""
    radius: Array
    """How far a coordinate may move in the next step."""
    gradients: Array


class _Search(NamedTuple):
    """What the climbs so far have found."""

    first: Point
    best: _Climb
    lowest_peak: Array
    """The greatest potential at which a climb has arrived."""
    climbs: Array
    gradients: Array


def find_peak(
    potential: Callable[[Array], Array], start: Callable[[Array], Point], like: Array
) -> tuple[Point, Peak, Array]:
    """Climb from numbered starts. Return the first of them, the best peak, and the cost."""

    def evaluate(position: Array) -> Point:
        return Point(position, *jax.value_and_grad(potential)(position))

    def may_find_more(search: _Search) -> Array:
        has_several_peaks = search.lowest_peak > search.best.point.potential + 1
        return search.climbs < jnp.where(has_several_peaks, _MAX_STARTS, STARTS)

    def climb_again(search: _Search) -> _Search:
        climb, is_first = _climb(evaluate, begun := start(search.climbs)), search.climbs == 0
        has_arrived, reached = climb.gradients < MAX_CLIMB, climb.point.potential
        return _Search(
            first=choose(is_first, begun, search.first),
            best=choose(reached < search.best.point.potential, climb, search.best),
            lowest_peak=jnp.fmax(search.lowest_peak, jnp.where(has_arrived, reached, -jnp.inf)),
            climbs=search.climbs + 1,
            gradients=search.gradients + climb.gradients,
        )

    infinite, zero = jnp.full((), jnp.inf, like.dtype), jnp.zeros((), int)
    nowhere = Point(like, infinite, like)
    search = _Search(nowhere, _begin_climb(nowhere), -infinite, zero, zero)
    search = lax.while_loop(may_find_more, climb_again, search)
    point, covariance, *_ = search.best
    nudges = _NUDGE * jnp.sqrt(jnp.diagonal(covariance))
    nudged = lax.map(lambda step: evaluate(point.position + step).gradient, jnp.diag(nudges))
    curvature = (nudged - point.gradient) / nudges[:, None]
    position, lowest, gradient = point
    peak = Peak(position, lowest, gradient, (curvature + curvature.T) / 2, jnp.zeros_like(lowest))
    return search.first, peak, search.gradients + len(nudges)


def gain_of_moving(peak: Peak, potential: float, log_volume: float) -> float:
    """Return the log density that a chain would gain at the peak, or 0 if it should stay.

    `log_volume` is the sum of the logarithms of the standard deviations around the chain.
    """
    size = len(peak.position)
    try:
        root = np.linalg.cholesky(np.asarray(peak.curvature, float))
    except np.linalg.LinAlgError:  # The climb has ended on a slope, as in the neck of a funnel.
        return 0.0
    has_arrived = np.square(np.linalg.solve(root, peak.gradient)).sum() < 1
    # A typical draw lies half the dimension below its own peak.
    gain = potential - size / 2 - float(peak.potential)
    mass_gain = gain - np.log(np.diagonal(root)).sum() - log_volume
    return gain if has_arrived and min(gain, mass_gain) > _MIN_GAP + size / 2 else 0.0


def _climb(evaluate: Callable[[Array], Point], start: Point) -> _Climb:
    """Run BFGS with a trust region, at one gradient for each step."""

    def times(left: Array, right: Array) -> Array:
        return jnp.matmul(left, right, precision=full_precision())

    def may_gain(climb: _Climb) -> Array:
        promise = times(climb.point.gradient, times(climb.covariance, climb.point.gradient))
        return (promise > _ARRIVED) & (climb.gradients < MAX_CLIMB)

    def try_step(climb: _Climb) -> _Climb:
        point, covariance, radius, gradients = climb
        step = -times(covariance, point.gradient)
        step *= jnp.minimum(radius / jnp.abs(step).max(), 1)
        tried = evaluate(point.position + step)
        change = tried.gradient - point.gradient
        is_better = (tried.potential < point.potential) & jnp.isfinite(tried.potential)
        is_better &= jnp.isfinite(change).all()
        bend = times(step, change)
        shear = jnp.eye(len(step), dtype=step.dtype) - jnp.outer(step, change) / bend
        updated = times(times(shear, covariance), shear.T) + jnp.outer(step, step) / bend
        return _Climb(
            point=choose(is_better, tried, point),
            covariance=jnp.where(is_better & (bend > 0), updated, covariance),
            radius=jnp.where(is_better, 2 * radius, jnp.abs(step).max() / 4),
            gradients=gradients + 1,
        )

    return lax.while_loop(may_gain, try_step, _begin_climb(start))


def _begin_climb(start: Point) -> _Climb:
    identity = jnp.eye(len(start.position), dtype=start.position.dtype)
    return _Climb(start, identity, jnp.full((), FIRST_STEP, identity.dtype), jnp.zeros((), int))
