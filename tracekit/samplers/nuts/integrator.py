"""One step of a trajectory: a leapfrog step, which is halved where the energy error demands it.

This is WALNUTS (Bou-Rabee, Carpenter, Kleppe and Liu, arXiv 2506.18746). A step is tried as 1, 2, 4
and more leapfrog steps that together have its length, until the energy stays within a tolerance.
The draws are exact only if the way back would be divided in the same way. So each coarser division
is then tried from the far end, and if one of them stays within the tolerance, the step is refused.

All this is a state machine that takes one gradient at a time, so that a vectorized chain in a hard
region does not hold up the others.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from tracekit.models.compiling import computed_once
from tracekit.samplers.nuts.descent import Point
from tracekit.samplers.states import OnlyIf, choose, copy_if

MAX_ENERGY_ERROR = 1000.0
"""A trajectory whose energy rises by more than this has diverged."""
TOLERANCE = 3.0
"""A step is halved if the energy varies by more than this within it.

With less, healthy posteriors lose effective draws to refused steps.
"""

Evaluate: TypeAlias = Callable[[jax.Array], Point]
"""Takes a position, and returns it with the potential and its gradient there."""


class Leaf(NamedTuple):
    """A point of the trajectory, with its momentum and its energy."""

    point: Point
    momentum: jax.Array
    energy: jax.Array


class Attempt(NamedTuple):
    """How far the work on one step has come. A *pass* crosses the step in `2**halvings` parts."""

    halvings: jax.Array
    parts_done: jax.Array
    lowest_energy: jax.Array
    highest_energy: jax.Array
    is_going_back: jax.Array
    gradients: jax.Array
    is_finished: jax.Array
    is_refused: jax.Array


class Step(NamedTuple):
    """A step that is being taken."""

    attempt: Attempt
    origin: Leaf
    walker: Leaf
    """Where the present pass has come to. In a finished step, this is the result."""
    end: Leaf
    """Where the accurate pass arrived. It is kept only while the way back is tried."""


def leaf_at(point: Point, momentum: jax.Array) -> Leaf:
    """Return a leaf, whose energy is the potential plus the kinetic energy."""
    return Leaf(point, momentum, point.potential + (momentum * momentum).sum() / 2)


def is_beyond_wall(leaf: Leaf) -> jax.Array:
    """Return whether the model has rejected a leaf. No shorter step would avoid that."""
    return ~jnp.isfinite(leaf.point.potential)


def no_attempt(like: jax.Array) -> Attempt:
    """Return the attempt on which no work has been done. Its energies have the dtype of `like`."""
    zero, no, energy = jnp.zeros((), int), jnp.array(False), jnp.zeros_like(like)
    return Attempt(zero, zero, energy, energy, no, zero, no, no)


def continue_step(
    evaluate: Evaluate,
    size: jax.Array,
    max_halvings: jax.Array,
    only_if: OnlyIf,
    step: Step,
    *,
    has_walls: bool = False,
) -> Step:
    """Spend one more gradient on a step that is not finished.

    If the model `has_walls`, a step is refused as soon as any pass meets one, in either direction.
    """
    attempt = step.attempt
    may_come_back = (attempt.gradients == 0) & (max_halvings > 0)
    before, origin = copy_if(only_if, may_come_back, step.walker, step.origin)
    is_new_pass, is_going_back = attempt.parts_done == 0, attempt.is_going_back
    parts = 1 << attempt.halvings
    walker = _leapfrog(evaluate, before, jnp.where(is_going_back, -size, size) / parts)
    lowest = jnp.where(is_new_pass, before.energy, attempt.lowest_energy)
    highest = jnp.where(is_new_pass, before.energy, attempt.highest_energy)
    moved_on = attempt._replace(
        parts_done=attempt.parts_done + 1,
        lowest_energy=jnp.minimum(lowest, walker.energy),
        highest_energy=jnp.maximum(highest, walker.energy),
        gradients=attempt.gradients + 1,
    )
    after = _decide(moved_on, max_halvings)
    if has_walls:
        yes = jnp.array(True)
        refused = moved_on._replace(is_finished=yes, is_refused=yes)
        after = choose(is_beyond_wall(walker), refused, after)

    def put_back(step: Step) -> Step:
        end = choose(is_going_back, step.end, step.walker)
        return step._replace(walker=choose(after.is_going_back, end, step.origin), end=end)

    # A step that is finished on its way forward, as nearly all are, leaves the walker where it is.
    is_put_back = jnp.where(after.is_finished, is_going_back, after.parts_done == 0)
    return only_if(is_put_back, put_back, Step(after, origin, walker, step.end))


def _decide(attempt: Attempt, max_halvings: jax.Array) -> Attempt:
    """Go on with the pass, begin another, or finish the step."""
    halvings, spread = attempt.halvings, attempt.highest_energy - attempt.lowest_energy
    is_across, is_accurate = attempt.parts_done == 1 << halvings, spread <= TOLERANCE
    # The finest pass is taken whatever its error, so a chain can still cross a jump in the density.
    is_finest = halvings >= max_halvings
    is_forward = ~attempt.is_going_back
    must_halve = is_forward & ~is_accurate & ~is_finest
    has_failed = is_forward & is_finest & (halvings > 0) & ~(spread <= MAX_ENERGY_ERROR)
    has_arrived = is_forward & is_across & ~must_halve & ~has_failed
    must_check = has_arrived | (attempt.is_going_back & ~is_accurate)
    is_refused = has_failed | (attempt.is_going_back & is_across & is_accurate)
    return attempt._replace(
        halvings=jnp.maximum(halvings + must_halve - must_check, 0),
        parts_done=jnp.where(must_halve | must_check, 0, attempt.parts_done),
        is_going_back=attempt.is_going_back | has_arrived,
        is_finished=is_refused | (must_check & (halvings == 0)),
        is_refused=is_refused,
    )


def _leapfrog(evaluate: Evaluate, leaf: Leaf, size: jax.Array) -> Leaf:
    momentum = computed_once(leaf.momentum - size / 2 * leaf.point.gradient)
    point = computed_once(evaluate(computed_once(leaf.point.position + size * momentum)))
    return leaf_at(point, computed_once(momentum - size / 2 * point.gradient))
