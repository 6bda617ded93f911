"""One NUTS transition with a unit metric and multinomial sampling.

`transition` runs it in nested loops. `begin` and `advance` run the same parts two gradients at a
time, with no branch, for vectorized chains that should not wait for each other's trees.

On a large model the time goes into passes over memory. So the tree's growing end moves in place,
and whatever is seldom needed is done only then.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tracekit.models.compiling import runs_on_cpu
from tracekit.samplers.nuts import u_turns
from tracekit.samplers.nuts.descent import Point
from tracekit.samplers.nuts.integrator import (
    MAX_ENERGY_ERROR,
    Evaluate,
    Leaf,
    Step,
    continue_step,
    is_beyond_wall,
    leaf_at,
    no_attempt,
)
from tracekit.samplers.states import OnlyIf, choose, copy_if, select, when

# What a transition's random numbers are for.
_LEAF, _SUBTREE, _SIDE = range(3)


class Rules(NamedTuple):
    """What one transition is given, besides its start and its random key."""

    step_size: jax.Array
    depth_limit: jax.Array
    max_halvings: jax.Array
    is_moved: jax.Array | None = None
    """False for each coordinate that gets no momentum. None if all are moved."""
    walls_diverge: jax.Array | None = None
    """For a model that can reject a point, whether a tree that ends there counts as divergent."""


class Draw(NamedTuple):
    """The point that was chosen from some leaves, and what building those leaves showed."""

    point: Point
    energy: jax.Array
    log_weight: jax.Array
    acceptance_sum: jax.Array
    leaves: jax.Array
    gradients: jax.Array
    diverged: jax.Array
    turned: jax.Array


class Trajectory(NamedTuple):
    """A transition that is under way."""

    draw: Draw
    """From the tree, without the subtree that is being built."""
    subtree: Draw
    will_turn: jax.Array
    """Whether the tree makes a U-turn once that subtree has joined it."""
    step: Step
    """Between two steps, its walker is the end at which the tree grows."""
    far_end: Leaf
    earlier: u_turns.Earlier
    depth: jax.Array
    first_energy: jax.Array
    step_size: jax.Array
    """It is negative while the tree grows backwards in time."""
    depth_limit: jax.Array
    max_halvings: jax.Array
    walls_diverge: jax.Array | None
    seed: jax.Array

    @property
    def is_finished(self) -> jax.Array:
        """Whether `draw` is the transition's result."""
        return (self.depth >= self.depth_limit) | self.draw.turned | self.draw.diverged


def transition(
    key: jax.Array, evaluate: Evaluate, start: Point, rules: Rules, max_depth: int
) -> Draw:
    """Draw a momentum, and double the trajectory until it turns, diverges or is too deep.

    `max_depth` is the largest value that the rules' `depth_limit` can take.
    """

    def double(tree: Trajectory) -> Trajectory:
        grow = partial(_spend_gradient, evaluate, when)
        return _join_subtree(lax.while_loop(_subtree_grows, grow, _remember_ends(tree)), True, when)

    first = begin(key, start, rules, max_depth)
    return lax.while_loop(lambda tree: ~tree.is_finished, double, first).draw


def begin(key: jax.Array, start: Point, rules: Rules, max_depth: int) -> Trajectory:
    """Draw a momentum, and return the tree whose only leaf is the start."""
    momentum = jax.random.normal(key, start.position.shape, rules.step_size.dtype)
    leaf = leaf_at(start, momentum if rules.is_moved is None else momentum * rules.is_moved)
    seed, depth = jax.random.key_data(key), jnp.zeros((), int)
    is_forwards = _chance(seed, _SIDE, depth) < 0.5
    return Trajectory(
        draw=_no_leaves(leaf.point, leaf.energy, log_weight=0),
        subtree=_no_leaves(leaf.point, leaf.energy, log_weight=-jnp.inf),
        will_turn=jnp.array(False),
        step=Step(no_attempt(leaf.energy), leaf, leaf, leaf),
        far_end=leaf,
        earlier=u_turns.no_leaves(momentum.size, max_depth),
        depth=depth,
        first_energy=leaf.energy,
        step_size=jnp.where(is_forwards, rules.step_size, -rules.step_size),
        depth_limit=rules.depth_limit,
        max_halvings=rules.max_halvings,
        walls_diverge=rules.walls_diverge,
        seed=seed,
    )


def replace_if(condition: jax.Array, begun: Trajectory, old: Trajectory) -> Trajectory:
    """Return a result of `begin` if the condition holds, and otherwise the old trajectory."""
    new = choose(condition, begun, old)
    # These are written before they are read, so the old ones serve.
    return new._replace(
        subtree=new.subtree._replace(point=old.subtree.point),
        step=new.step._replace(origin=old.step.origin, end=old.step.end),
        earlier=old.earlier,
    )


def advance(evaluate: Evaluate, tree: Trajectory) -> Trajectory:
    """Spend two gradients, or one if that ends a subtree. A finished tree keeps its draw."""

    def spend(_: int, tree: Trajectory) -> Trajectory:
        # With the barrier, an accelerator copies fewer of the results.
        after: Trajectory = lax.optimization_barrier(_spend_gradient(evaluate, select, tree))
        return after

    # A loop halves the compiling, but on an accelerator it has kernels of its own.
    tree = lax.fori_loop(0, 2, spend, _remember_ends(tree), unroll=not runs_on_cpu())
    return _join_subtree(tree, ~_subtree_grows(tree) & ~tree.is_finished, select)


def _no_leaves(point: Point, energy: jax.Array, log_weight: float) -> Draw:
    zero, count, no = jnp.zeros_like(energy), jnp.zeros((), int), jnp.array(False)
    return Draw(point, energy, zero + log_weight, zero, count, count, no, no)


def _subtree_grows(tree: Trajectory) -> jax.Array:
    subtree = tree.subtree
    has_room = (subtree.leaves < 1 << tree.depth) & ~tree.is_finished
    return has_room & ~subtree.turned & ~subtree.diverged


def _number_of_end(tree: Trajectory) -> jax.Array:
    """Return the number of the leaf at the growing end. That at the far end has the number 0."""
    return tree.draw.leaves + tree.subtree.leaves


def _remember_ends(tree: Trajectory) -> Trajectory:
    """Keep both ends for the U-turn tests, as they may have changed places."""
    step = tree.step
    end = choose(step.attempt.gradients == 0, step.walker, step.origin)
    ends = (0, tree.far_end), (_number_of_end(tree), end)
    return tree._replace(earlier=u_turns.remember(tree.earlier, tree.step_size, *ends))


def _spend_gradient(evaluate: Evaluate, only_if: OnlyIf, tree: Trajectory) -> Trajectory:
    """Go on with the present step, and add its leaf if that finishes it."""
    grows = _subtree_grows(tree)
    size = jnp.where(grows, tree.step_size, 0)  # A vectorized chain that must wait marks time.
    has_walls = tree.walls_diverge is not None
    step = continue_step(evaluate, size, tree.max_halvings, only_if, tree.step, has_walls=has_walls)
    is_over = step.attempt.is_finished
    attempt = choose(is_over | ~grows, no_attempt(tree.first_energy), step.attempt)
    tree = _add_leaf(tree._replace(step=step), is_over & grows, only_if)
    return tree._replace(step=tree.step._replace(attempt=attempt))


def _add_leaf(tree: Trajectory, is_due: jax.Array, only_if: OnlyIf) -> Trajectory:
    """Add the leaf at which a finished step ends, and choose it in proportion to its weight."""
    leaf, attempt, number = tree.step.walker, tree.step.attempt, _number_of_end(tree) + 1
    # If the leaf is not due, its row is not in use either.
    earlier = u_turns.remember(tree.earlier, tree.step_size, (number, leaf))
    turns = u_turns.turns(earlier, number)
    error = leaf.energy - tree.first_energy
    error = jnp.where(jnp.isfinite(error), error, jnp.inf)
    diverged = error > MAX_ENERGY_ERROR
    if tree.walls_diverge is not None:
        diverged &= tree.walls_diverge | ~is_beyond_wall(leaf)
    new = Draw(
        point=leaf.point,
        energy=leaf.energy,
        log_weight=-error,
        acceptance_sum=jnp.minimum(jnp.exp(-error), 1),
        leaves=jnp.ones((), int),
        gradients=attempt.gradients,
        diverged=diverged,
        # A refused step ends the trajectory as a U-turn does: nothing is drawn from its subtree.
        turned=turns.in_subtree | attempt.is_refused,
    )
    is_chosen = _chance(tree.seed, _LEAF, number) < _share_of(new, tree.subtree)
    point, subtree = _merge(tree.subtree, new, is_due, is_chosen, only_if)
    return tree._replace(
        subtree=subtree,
        step=tree.step._replace(walker=leaf._replace(point=point)),
        earlier=earlier,
        will_turn=tree.will_turn | (turns.with_tree & is_due),
    )


def _share_of(new: Draw, old: Draw) -> jax.Array:
    """Return the share that `new` has of the weight of both."""
    return jax.nn.sigmoid(new.log_weight - old.log_weight)


def _join_subtree(tree: Trajectory, is_due: jax.Array | bool, only_if: OnlyIf) -> Trajectory:
    """Join a finished subtree to the tree, and choose the end at which the next one grows."""
    new, depth = tree.subtree, tree.depth + is_due
    # The new half is favoured, which moves the chain further than a fair choice would.
    is_chosen = _chance(tree.seed, _SUBTREE, depth) < jnp.exp(new.log_weight - tree.draw.log_weight)
    is_chosen &= ~new.turned & ~new.diverged
    ending = new._replace(turned=new.turned | tree.will_turn)
    point, draw = _merge(tree.draw, ending, is_due, is_chosen, only_if)
    tree = tree._replace(draw=draw, depth=depth)
    turns_round = is_due & ~tree.is_finished & (_chance(tree.seed, _SIDE, depth) < 0.5)
    end, far_end = only_if(turns_round, lambda ends: ends[::-1], (tree.step.walker, tree.far_end))
    empty = _no_leaves(new.point, new.energy, log_weight=-jnp.inf)
    return tree._replace(
        subtree=choose(is_due, empty, new)._replace(point=point),
        step=tree.step._replace(walker=end),
        far_end=far_end,
        step_size=jnp.where(turns_round, -tree.step_size, tree.step_size),
    )


def _merge(
    old: Draw, new: Draw, is_due: jax.Array | bool, is_chosen: jax.Array, only_if: OnlyIf
) -> tuple[Point, Draw]:
    """Combine two sets of leaves if that `is_due`, taking the point of `new` if it `is_chosen`.

    That point is handed back first, as by `copy_if`.
    """
    both = Draw(
        point=old.point,
        energy=jnp.where(is_chosen, new.energy, old.energy),
        log_weight=jnp.logaddexp(old.log_weight, new.log_weight),
        acceptance_sum=old.acceptance_sum + new.acceptance_sum,
        leaves=old.leaves + new.leaves,
        gradients=old.gradients + new.gradients,
        diverged=new.diverged,
        turned=new.turned,
    )
    offered, taken = copy_if(only_if, is_due & is_chosen, new.point, old.point)
    return offered, choose(is_due, both, old)._replace(point=taken)


def _chance(seed: jax.Array, purpose: int, number: jax.Array) -> jax.Array:
    """Return a uniform number in [0, 1), as a hash of the transition's random seed and a counter.

    JAX's generator would take longer than the rest of a small model's step. This is two rounds of
    MurmurHash3's finaliser, each with its own word of the seed.
    """
    bits = (3 * number + purpose).astype("uint32") * np.uint32(0x9E3779B9)
    for word in (seed[0], seed[-1]):
        bits += word
        bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
        bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
        bits ^= bits >> 16
    return (bits >> 8).astype("float32") / 2**24
