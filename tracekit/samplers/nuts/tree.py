"""One NUTS transition with a unit metric: multinomial sampling, and Stan's U-turn checks.

NumPyro's tree tests only the two ends of each subtree. In a well whitened posterior the orbit can
then close on itself between two tests, and a healthy chain runs to the maximum depth. Stan also
tests across the seam of every two subtrees that it joins, and so does this tree.

A transition has four pure parts: `_plant`, `_open_subtree`, `_add_leaf` and `_close_subtree`.
`transition` runs them in nested loops. `begin` and `advance` run them two leapfrog steps at a time,
with no branch, for vectorized chains that should not wait for each other's trees.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from tracekit.models.compiling import full_precision, runs_on_cpu
from tracekit.samplers.nuts.descent import Point
from tracekit.samplers.states import choose

MAX_ENERGY_ERROR = 1000.0
"""A step whose energy rises by more than this has diverged."""


Evaluate: TypeAlias = Callable[[jax.Array], Point]
"""Takes a position, and returns it with the potential and its gradient there."""


class Leaf(NamedTuple):
    """A point of the trajectory, with its momentum."""

    point: Point
    momentum: jax.Array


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
    steps: jax.Array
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
    step: jax.Array
    """The step size, which is negative if the subtree grows to the left."""


class Trajectory(NamedTuple):
    """A transition between two calls of `advance`."""

    tree: _Tree
    subtree: _Subtree

    @property
    def is_finished(self) -> jax.Array:
        """Whether `tree.draw` is the transition's result."""
        return ~_tree_grows(self.tree)


def transition(
    key: jax.Array,
    evaluate: Evaluate,
    start: Point,
    step_size: jax.Array,
    depth_limit: jax.Array,
    max_depth: int,
) -> Draw:
    """Draw a momentum, and double the trajectory until it turns, diverges or is at `depth_limit`.

    `max_depth` is the largest value that `depth_limit` can take.
    """

    def double(tree: _Tree) -> _Tree:
        grows, add_leaf = partial(_subtree_grows, tree), partial(_add_leaf, evaluate, tree)
        return _close_subtree(tree, lax.while_loop(grows, add_leaf, _open_subtree(tree)))

    tree = _plant(key, start, step_size, depth_limit, max_depth)
    return lax.while_loop(_tree_grows, double, tree).draw


def begin(
    key: jax.Array, start: Point, step_size: jax.Array, depth_limit: jax.Array, max_depth: int
) -> Trajectory:
    """Begin the transition that `transition` would make, without taking a step."""
    tree = _plant(key, start, step_size, depth_limit, max_depth)
    return Trajectory(tree, _open_subtree(tree))


def replace_if(condition: jax.Array, begun: Trajectory, old: Trajectory) -> Trajectory:
    """Return a result of `begin` if the condition holds, and otherwise the old trajectory."""
    tree = choose(condition, begun.tree, old.tree)
    return Trajectory(tree, _subtree_if(condition, begun.subtree, old.subtree))


def advance(evaluate: Evaluate, trajectory: Trajectory) -> Trajectory:
    """Take two leapfrog steps, or one if that ends a subtree. A finished tree stays as it is.

    So the first leaf is even in every chain, and only begins spans. The second only ends them.
    """
    tree, subtree = trajectory
    subtree = _add_leaf(evaluate, tree, subtree, is_odd=False)
    longer = _add_leaf(evaluate, tree, subtree, is_odd=True)
    subtree = _subtree_if(_subtree_grows(tree, subtree), longer, subtree)
    has_ended = ~_subtree_grows(tree, subtree)
    tree = choose(has_ended & _tree_grows(tree), _close_subtree(tree, subtree), tree)
    return Trajectory(tree, _subtree_if(has_ended, _open_subtree(tree), subtree))


def _subtree_if(condition: jax.Array, new: _Subtree, old: _Subtree) -> _Subtree:
    """Choose a subtree. The old span starts serve either, as a row is written before it is read."""
    return choose(condition, new, old)._replace(span_starts=old.span_starts)


def _plant(
    key: jax.Array, start: Point, step_size: jax.Array, depth_limit: jax.Array, max_depth: int
) -> _Tree:
    """Draw a momentum, and return the tree whose only leaf is the start."""
    momentum_key, subtrees_key, leaves_key = jax.random.split(key, 3)
    origin = Leaf(start, jax.random.normal(momentum_key, start.position.shape, step_size.dtype))
    energy, zero, no = _energy(origin), jnp.zeros_like(step_size), jnp.array(False)
    return _Tree(
        draw=Draw(start, energy, zero, zero, jnp.zeros((), int), no, no),
        left=origin,
        right=origin,
        momentum_sum=origin.momentum,
        depth=jnp.zeros((), int),
        first_energy=energy,
        step_size=step_size,
        depth_limit=depth_limit,
        chances=jax.random.uniform(subtrees_key, (max_depth, 2), step_size.dtype),
        key=leaves_key,
    )


def _tree_grows(tree: _Tree) -> jax.Array:
    return (tree.depth < tree.depth_limit) & ~tree.draw.turned & ~tree.draw.diverged


def _subtree_grows(tree: _Tree, subtree: _Subtree) -> jax.Array:
    return (subtree.draw.steps < 2**tree.depth) & ~subtree.draw.turned & ~subtree.draw.diverged


def _open_subtree(tree: _Tree) -> _Subtree:
    """Choose an end of the tree, and return a subtree there that has no leaves yet."""
    rightwards = tree.chances[tree.depth, 0] < 0.5
    near = choose(rightwards, tree.right, tree.left)
    zero, no = jnp.zeros_like(tree.step_size), jnp.array(False)
    rows = jnp.zeros((max(len(tree.chances) - 1, 1), near.momentum.size), zero.dtype)
    return _Subtree(
        draw=Draw(near.point, tree.first_energy, zero - jnp.inf, zero, jnp.zeros((), int), no, no),
        tip=near,
        momentum_sum=jnp.zeros_like(near.momentum),
        span_starts=_SpanStart(rows, rows, rows),
        step=jnp.where(rightwards, tree.step_size, -tree.step_size),
    )


def _add_leaf(
    evaluate: Evaluate, tree: _Tree, subtree: _Subtree, *, is_odd: bool | None = None
) -> _Subtree:
    """Take one leapfrog step, and choose the new leaf in proportion to its weight.

    Leaves are numbered from 0 in each subtree. `is_odd` is None if that is not known in tracing.
    """
    so_far, leaf = subtree.draw, _leapfrog(evaluate, subtree.tip, subtree.step)
    span_start = _SpanStart(leaf.momentum, subtree.tip.momentum, subtree.momentum_sum)
    span_starts, remember = subtree.span_starts, partial(_remember, span_start, so_far.steps)
    if is_odd is None:
        span_starts = lax.cond(so_far.steps % 2 == 0, remember, lambda same: same, span_starts)
    elif not is_odd:
        span_starts = remember(span_starts)
    momentum_sum, turned = subtree.momentum_sum + leaf.momentum, jnp.array(False)
    if is_odd is not False:
        turned = _completed_span_turns(span_starts, so_far.steps, leaf.momentum, momentum_sum)
    energy = _energy(leaf)
    error = jnp.where(jnp.isnan(energy - tree.first_energy), jnp.inf, energy - tree.first_energy)
    acceptance, one = jnp.minimum(jnp.exp(-error), 1), jnp.ones((), int)
    new = Draw(leaf.point, energy, -error, acceptance, one, error > MAX_ENERGY_ERROR, turned)
    own_key = jax.random.fold_in(tree.key, tree.draw.steps + so_far.steps)
    chance = jax.random.uniform(own_key, dtype=error.dtype)
    draw = _merge(so_far, new, chance < _share_of(new, so_far))
    return subtree._replace(draw=draw, tip=leaf, momentum_sum=momentum_sum, span_starts=span_starts)


def _share_of(new: Draw, old: Draw) -> jax.Array:
    """Return the share that `new` has of the weight of both."""
    return jax.nn.sigmoid(new.log_weight - old.log_weight)


def _close_subtree(tree: _Tree, new: _Subtree) -> _Tree:
    """Join a finished subtree to the tree, and test the whole for a U-turn."""
    rightwards = new.step > 0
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
    """Keep the even leaf with this number, which begins a span."""
    row = lax.population_count(number >> 1)
    return _SpanStart(*(a.at[row].set(b) for a, b in zip(span_starts, span_start, strict=True)))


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
    return (_dot(displacement, span.first) <= 0) | (_dot(displacement, span.last) <= 0)


def _leapfrog(evaluate: Evaluate, leaf: Leaf, step: jax.Array) -> Leaf:
    """Take one leapfrog step."""
    momentum = leaf.momentum - step / 2 * leaf.point.gradient
    position = leaf.point.position + step * momentum
    point = evaluate(position)
    return Leaf(point, momentum - step / 2 * point.gradient)


def _merge(old: Draw, new: Draw, is_chosen: jax.Array) -> Draw:
    """Combine two sets of leaves, taking the point of `new` if it `is_chosen`."""
    return Draw(
        point=choose(is_chosen, new.point, old.point),
        energy=jnp.where(is_chosen, new.energy, old.energy),
        log_weight=jnp.logaddexp(old.log_weight, new.log_weight),
        acceptance_sum=old.acceptance_sum + new.acceptance_sum,
        steps=old.steps + new.steps,
        diverged=new.diverged,
        turned=new.turned,
    )


def _energy(leaf: Leaf) -> jax.Array:
    """Return the potential plus the kinetic energy."""
    return leaf.point.potential + _dot(leaf.momentum, leaf.momentum) / 2


def _dot(left: jax.Array, right: jax.Array) -> jax.Array:
    """Multiply at full precision. A GPU would round to ten bits when chains are vectorized."""
    return jnp.dot(left, right, precision=full_precision())
