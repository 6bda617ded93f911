"""One NUTS transition with a unit metric: multinomial sampling, and Stan's U-turn checks.

NumPyro's tree tests only the two ends of each subtree. In a well whitened posterior the orbit can
then close on itself between two tests, and a healthy chain runs to the maximum depth. Stan also
tests across the seam of every two subtrees that it joins, and so does this tree.

A transition has four pure parts: `_plant`, `_open_subtree`, `_add_leaf` and `_close_subtree`.
`transition` runs them in nested loops. `begin` and `advance` run them two gradients at a time,
with no branch, for vectorized chains that should not wait for each other's trees.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from tracekit.models.compiling import runs_on_cpu
from tracekit.samplers.nuts.descent import Point
from tracekit.samplers.nuts.integrator import (
    MAX_ENERGY_ERROR,
    Evaluate,
    Leaf,
    Step,
    begin_step,
    continue_step,
    dot,
    leaf_at,
)
from tracekit.samplers.states import choose


class Rules(NamedTuple):
    """What one transition is given, besides its start and its random key."""

    step_size: jax.Array
    depth_limit: jax.Array
    max_halvings: jax.Array
    is_moved: jax.Array | None = None
    """False for each coordinate that gets no momentum. None if all are moved."""


class Span(NamedTuple):
    """The momenta of consecutive leaves, as far as the U-turn checks need them."""

    first: jax.Array
    last: jax.Array
    total: jax.Array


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


class _Tree(NamedTuple):
    """The whole trajectory so far, apart from the subtree that is being built."""

    draw: Draw
    left: Leaf
    right: Leaf
    momentum_sum: jax.Array
    depth: jax.Array
    first_energy: jax.Array
    step_size: jax.Array
    depth_limit: jax.Array
    max_halvings: jax.Array
    chances: jax.Array
    """For each depth, the uniform numbers that choose a subtree's side and its draw."""
    key: jax.Array


class _SpanStart(NamedTuple):
    """What the U-turn checks need to remember of the first leaf of a span."""

    momentum: jax.Array
    momentum_before: jax.Array
    sum_before: jax.Array


class _Subtree(NamedTuple):
    """The leaves that one doubling has added so far."""

    draw: Draw
    tip: Leaf
    momentum_sum: jax.Array
    span_starts: _SpanStart
    """A row for each span that is still open, the longest first."""
    step_size: jax.Array
    """It is negative if the subtree grows to the left."""


class Trajectory(NamedTuple):
    """A transition between two calls of `advance`."""

    tree: _Tree
    subtree: _Subtree
    step: Step

    @property
    def is_finished(self) -> jax.Array:
        """Whether `tree.draw` is the transition's result."""
        return ~_tree_grows(self.tree)


def transition(
    key: jax.Array, evaluate: Evaluate, start: Point, rules: Rules, max_depth: int
) -> Draw:
    """Draw a momentum, and double the trajectory until it turns, diverges or is too deep.

    `max_depth` is the largest value that the rules' `depth_limit` can take.
    """

    def grow(tree: _Tree, subtree: _Subtree) -> _Subtree:
        work = partial(_work_on_step, evaluate, tree, subtree)
        step = lax.while_loop(lambda step: ~step.attempt.is_finished, work, begin_step(subtree.tip))
        return _add_leaf(tree, subtree, step)

    def double(tree: _Tree) -> _Tree:
        grows = partial(_subtree_grows, tree)
        return _close_subtree(tree, lax.while_loop(grows, partial(grow, tree), _open_subtree(tree)))

    return lax.while_loop(_tree_grows, double, _plant(key, start, rules, max_depth)).draw


def begin(key: jax.Array, start: Point, rules: Rules, max_depth: int) -> Trajectory:
    """Begin the transition that `transition` would make, without taking a step."""
    tree = _plant(key, start, rules, max_depth)
    return Trajectory(tree, _open_subtree(tree), begin_step(tree.left))


def replace_if(condition: jax.Array, begun: Trajectory, old: Trajectory) -> Trajectory:
    """Return a result of `begin` if the condition holds, and otherwise the old trajectory."""
    return Trajectory(
        choose(condition, begun.tree, old.tree),
        _subtree_if(condition, begun.subtree, old.subtree),
        _restart_if(condition, old.step),
    )


def advance(evaluate: Evaluate, trajectory: Trajectory) -> Trajectory:
    """Spend two gradients, or one if that ends a subtree. A finished tree stays as it is.

    After the first, a chain may add an even leaf, which only begins spans. After the second it may
    add an odd one, which only ends them. A halved step that is finished out of turn waits.
    """
    tree, subtree, step = trajectory
    for is_odd in (False, True):
        step = _work_on_step(evaluate, tree, subtree, step)
        is_its_turn = subtree.draw.leaves % 2 == is_odd
        grows = _subtree_grows(tree, subtree)
        is_added = step.attempt.is_finished & is_its_turn & grows
        longer = _add_leaf(tree, subtree, step, is_odd=is_odd)
        subtree = _subtree_if(is_added, longer, subtree._replace(span_starts=longer.span_starts))
        step = _restart_if(is_added | ~grows, step)
    has_ended = ~_subtree_grows(tree, subtree)
    tree = choose(has_ended & _tree_grows(tree), _close_subtree(tree, subtree), tree)
    return Trajectory(tree, _subtree_if(has_ended, _open_subtree(tree), subtree), step)


def _work_on_step(evaluate: Evaluate, tree: _Tree, subtree: _Subtree, step: Step) -> Step:
    return continue_step(evaluate, subtree.tip, subtree.step_size, tree.max_halvings, step)


def _restart_if(condition: jax.Array, step: Step) -> Step:
    """Begin the next step. The old leaves serve, as they are written before they are read."""
    return step._replace(attempt=choose(condition, begin_step(step.end).attempt, step.attempt))


def _subtree_if(condition: jax.Array, new: _Subtree, old: _Subtree) -> _Subtree:
    """Choose a subtree. The old span starts serve either, as a row is written before it is read."""
    return choose(condition, new, old)._replace(span_starts=old.span_starts)


def _plant(key: jax.Array, start: Point, rules: Rules, max_depth: int) -> _Tree:
    """Draw a momentum, and return the tree whose only leaf is the start."""
    momentum_key, subtrees_key, leaves_key = jax.random.split(key, 3)
    momentum = jax.random.normal(momentum_key, start.position.shape, rules.step_size.dtype)
    origin = leaf_at(start, momentum if rules.is_moved is None else momentum * rules.is_moved)
    return _Tree(
        draw=_no_leaves(origin, log_weight=0),
        left=origin,
        right=origin,
        momentum_sum=origin.momentum,
        depth=jnp.zeros((), int),
        first_energy=origin.energy,
        step_size=rules.step_size,
        depth_limit=rules.depth_limit,
        max_halvings=rules.max_halvings,
        chances=jax.random.uniform(subtrees_key, (max_depth, 2), momentum.dtype),
        key=leaves_key,
    )


def _no_leaves(at: Leaf, log_weight: float) -> Draw:
    zero, count, no = jnp.zeros((), at.momentum.dtype), jnp.zeros((), int), jnp.array(False)
    return Draw(at.point, at.energy, zero + log_weight, zero, count, count, no, no)


def _tree_grows(tree: _Tree) -> jax.Array:
    return (tree.depth < tree.depth_limit) & ~tree.draw.turned & ~tree.draw.diverged


def _subtree_grows(tree: _Tree, subtree: _Subtree) -> jax.Array:
    return (subtree.draw.leaves < 2**tree.depth) & ~subtree.draw.turned & ~subtree.draw.diverged


def _open_subtree(tree: _Tree) -> _Subtree:
    """Choose an end of the tree, and return a subtree there that has no leaves yet."""
    rightwards = tree.chances[tree.depth, 0] < 0.5
    near = choose(rightwards, tree.right, tree.left)
    rows = jnp.zeros((max(len(tree.chances) - 1, 1), near.momentum.size), near.momentum.dtype)
    return _Subtree(
        draw=_no_leaves(near, log_weight=-jnp.inf),
        tip=near,
        momentum_sum=jnp.zeros_like(near.momentum),
        span_starts=_SpanStart(rows, rows, rows),
        step_size=jnp.where(rightwards, tree.step_size, -tree.step_size),
    )


def _add_leaf(
    tree: _Tree, subtree: _Subtree, step: Step, *, is_odd: bool | None = None
) -> _Subtree:
    """Add the leaf at which a finished step ends, and choose it in proportion to its weight.

    Leaves are numbered from 0 in each subtree. `is_odd` is None if that is not known in tracing.
    """
    so_far, leaf = subtree.draw, step.end
    span_start = _SpanStart(leaf.momentum, subtree.tip.momentum, subtree.momentum_sum)
    span_starts, remember = subtree.span_starts, partial(_remember, span_start, so_far.leaves)
    if is_odd is None:
        span_starts = lax.cond(so_far.leaves % 2 == 0, remember, lambda same: same, span_starts)
    elif not is_odd:
        span_starts = remember(span_starts)
    # A refused step ends the trajectory as a U-turn does, and nothing is drawn from its subtree.
    momentum_sum, turned = subtree.momentum_sum + leaf.momentum, step.attempt.is_refused
    if is_odd is not False:
        turned |= _completed_span_turns(span_starts, so_far.leaves, leaf.momentum, momentum_sum)
    error = leaf.energy - tree.first_energy
    error = jnp.where(jnp.isfinite(error), error, jnp.inf)
    new = Draw(
        point=leaf.point,
        energy=leaf.energy,
        log_weight=-error,
        acceptance_sum=jnp.minimum(jnp.exp(-error), 1),
        leaves=jnp.ones((), int),
        gradients=step.attempt.gradients,
        diverged=error > MAX_ENERGY_ERROR,
        turned=turned,
    )
    own_key = jax.random.fold_in(tree.key, tree.draw.leaves + so_far.leaves)
    chance = jax.random.uniform(own_key, dtype=error.dtype)
    draw = _merge(so_far, new, chance < _share_of(new, so_far))
    return subtree._replace(draw=draw, tip=leaf, momentum_sum=momentum_sum, span_starts=span_starts)


def _share_of(new: Draw, old: Draw) -> jax.Array:
    """Return the share that `new` has of the weight of both."""
    return jax.nn.sigmoid(new.log_weight - old.log_weight)


def _close_subtree(tree: _Tree, new: _Subtree) -> _Tree:
    """Join a finished subtree to the tree, and test the whole for a U-turn."""
    rightwards = new.step_size > 0
    far, near = choose(rightwards, (tree.left, tree.right), (tree.right, tree.left))
    old_span = Span(far.momentum, near.momentum, tree.momentum_sum)
    new_span = Span(new.span_starts.momentum[0], new.tip.momentum, new.momentum_sum)
    momentum_sum = old_span.total + new_span.total
    turned = _turns(Span(far.momentum, new.tip.momentum, momentum_sum))
    turned |= _turns_at_seam(old_span, new_span)
    # The new half is favoured, which moves the chain further than a fair choice would.
    is_chosen = jnp.log(tree.chances[tree.depth, 1]) < new.draw.log_weight - tree.draw.log_weight
    draw = _merge(tree.draw, new.draw, is_chosen & ~new.draw.turned & ~new.draw.diverged)
    left, right = choose(rightwards, (far, new.tip), (new.tip, far))
    return tree._replace(
        draw=draw._replace(turned=draw.turned | turned),
        left=left,
        right=right,
        momentum_sum=momentum_sum,
        depth=tree.depth + 1,
    )


def _remember(span_start: _SpanStart, number: jax.Array, span_starts: _SpanStart) -> _SpanStart:
    """Keep the leaf with this number if it is even, and so begins a span."""
    row = jnp.where(number % 2 == 0, lax.population_count(number >> 1), len(span_starts.momentum))
    return _SpanStart(
        *(
            rows.at[row].set(new, mode="drop")
            for rows, new in zip(span_starts, span_start, strict=True)
        )
    )


def _completed_span_turns(
    span_starts: _SpanStart, number: jax.Array, momentum: jax.Array, momentum_sum: jax.Array
) -> jax.Array:
    """Test the spans that end at leaf `number`: one for each trailing 1 of its binary digits."""
    shortest = lax.population_count(number >> 1)

    def ending_here(level: jax.Array) -> tuple[Span, _SpanStart]:
        start = _SpanStart(*(rows[shortest - level] for rows in span_starts))
        return Span(start.momentum, momentum, momentum_sum - start.sum_before), start

    def seam_turns(level: jax.Array) -> jax.Array:
        (_, start), (later, middle) = ending_here(level), ending_here(level - 1)
        earlier = Span(start.momentum, middle.momentum_before, middle.sum_before - start.sum_before)
        return _turns_at_seam(earlier, later)

    def is_complete(carry: tuple[jax.Array, jax.Array]) -> jax.Array:
        level, turned = carry
        return ((number >> level) & 1 == 1) & ~turned

    def test(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        level, _ = carry
        # Across the seam of two single leaves there is nothing more to test.
        at_seam = lax.cond(level > 0, seam_turns, lambda _: False, level)
        return level + 1, _turns(ending_here(level)[0]) | at_seam

    if runs_on_cpu():
        return lax.while_loop(is_complete, test, (jnp.zeros_like(number), jnp.array(False)))[1]
    # An accelerator tests all levels at once, since a loop would make it wait for the host.
    levels = jnp.arange(len(span_starts.momentum), dtype=number.dtype)
    _, turned = jax.vmap(test)((levels, jnp.zeros(len(levels), bool)))
    return (turned & ((number + 1) % (2 << levels) == 0)).any()


def _turns_at_seam(earlier: Span, later: Span) -> jax.Array:
    """Test each of two adjoining spans together with the nearest leaf of the other."""
    past_the_seam = Span(earlier.first, later.first, earlier.total + later.first)
    from_before_the_seam = Span(earlier.last, later.last, earlier.last + later.total)
    return _turns(past_the_seam) | _turns(from_before_the_seam)


def _turns(span: Span) -> jax.Array:
    """Return whether a span makes a U-turn, by Betancourt's generalised criterion."""
    displacement = span.total - (span.first + span.last) / 2
    return (dot(displacement, span.first) <= 0) | (dot(displacement, span.last) <= 0)


def _merge(old: Draw, new: Draw, is_chosen: jax.Array) -> Draw:
    """Combine two sets of leaves, taking the point of `new` if it `is_chosen`."""
    return Draw(
        point=choose(is_chosen, new.point, old.point),
        energy=jnp.where(is_chosen, new.energy, old.energy),
        log_weight=jnp.logaddexp(old.log_weight, new.log_weight),
        acceptance_sum=old.acceptance_sum + new.acceptance_sum,
        leaves=old.leaves + new.leaves,
        gradients=old.gradients + new.gradients,
        diverged=new.diverged,
        turned=new.turned,
    )
