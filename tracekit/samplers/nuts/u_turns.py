"""Stan's U-turn tests, each as a comparison of the newest leaf with one earlier leaf.

NumPyro tests only the two ends of each subtree. In a well whitened posterior the orbit can then
close on itself between two tests, and a healthy chain runs to the maximum depth. Stan also tests
across the seam of every two halves that it joins: their first leaves, and their last leaves.

Leaves are numbered in the direction in which the tree now grows, from 0 at its far end. Then the
binary digits of a leaf's number tell which earlier leaves it is tested with:

- An even leaf begins a second half. It is tested with the first leaf of the first half.
- An odd leaf ends a subtree for each trailing 1. It is tested with the first leaf of each, and with
  the last leaf of each one's first half.
"""

from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from tracekit.models.arguments import PyTree
from tracekit.models.compiling import runs_on_cpu
from tracekit.samplers.nuts.integrator import Leaf

Earlier: TypeAlias = jax.Array
"""The leaves that a later one may be tested with, as (row, position or momentum, coordinate).

An even leaf's row is the number of 1s in its number. The second half of the rows is for the odd
leaves, by their trailing 1s. So no leaf is overwritten while it is needed.

Only signs are taken from it, so float32 serves. A position is in units of the signed step size, so
that it neither overflows nor depends on the direction.
"""


class Turns(NamedTuple):
    """Whether a leaf makes a U-turn with one of its own subtree, and with one of the older tree."""

    in_subtree: jax.Array
    with_tree: jax.Array


def no_leaves(size: int, max_depth: int) -> Earlier:
    """Return room for the leaves of a tree. A row is always written before it is read."""
    return jnp.zeros((2 * max_depth, 2, size), "float32")


def remember(
    earlier: Earlier, step_size: jax.Array, *numbered: tuple[jax.Array | int, Leaf]
) -> Earlier:
    """Keep some leaves, each given with its number."""
    rows = [_row_of(earlier, number) for number, _ in numbered]
    values = [(leaf.point.position * (1 / step_size), leaf.momentum) for _, leaf in numbered]
    if not runs_on_cpu():  # This is one kernel.
        # A tree's first leaf is both of its ends. Its repeat is written past the end, and dropped.
        places = jnp.array([rows[0], *(jnp.where(r == rows[0], len(earlier), r) for r in rows[1:])])
        new = jnp.array(values, earlier.dtype)
        return earlier.at[places].set(new, mode="drop", unique_indices=True)
    for row, both in zip(rows, values, strict=True):
        for column, vector in enumerate(both):
            new = vector.astype(earlier.dtype)[None, None]
            earlier = lax.dynamic_update_slice(earlier, new, (row, column, 0))
    return earlier


def turns(earlier: Earlier, number: jax.Array) -> Turns:
    """Test the leaf that was kept last with each earlier one that it must be tested with."""
    ones, subtrees = lax.population_count(number), jnp.maximum(_trailing_ones(number), 1)
    own_row, first_odd = _row_of(earlier, number), len(earlier) // 2

    def is_in_tree(row: jax.Array) -> jax.Array:
        """Of the older tree, only the two ends are tested."""
        return (row == 0) | ((ones == subtrees) & (row == first_odd + subtrees - 2))

    if not runs_on_cpu():  # One kernel tests all rows, since a loop would wait for the host.
        rows = jnp.arange(len(earlier))
        is_first = (rows >= ones - subtrees) & (rows < ones)
        is_last = (rows >= first_odd) & (rows < first_odd + subtrees - 1)
        found = _turns(earlier.swapaxes(0, 1), earlier[own_row]) & (is_first | is_last)
        return Turns((found & ~is_in_tree(rows)).any(), (found & is_in_tree(rows)).any())

    def test(place: jax.Array, so_far: Turns) -> Turns:
        row = jnp.where(place < subtrees, ones - 1 - place, first_odd + place - subtrees)
        # With a row that seems to depend on the loop, XLA does not copy it out beforehand.
        found = _turns(*(_read(earlier, each) for each in (row, own_row + (place < 0))))
        in_tree = is_in_tree(row)
        return Turns(so_far.in_subtree | (found & ~in_tree), so_far.with_tree | (found & in_tree))

    no, tests = jnp.array(False), 2 * subtrees - 1
    result: Turns = lax.fori_loop(jnp.zeros_like(tests), tests, test, Turns(no, no))
    return result


def _turns(first: PyTree, last: PyTree) -> jax.Array:
    """Return whether the trajectory between two rows has begun to shorten at either end."""
    away = last[0] - first[0]
    has_turned: jax.Array = ((away * first[1]).sum(-1) <= 0) | ((away * last[1]).sum(-1) <= 0)
    return has_turned


def _read(earlier: Earlier, row: jax.Array) -> list[jax.Array]:
    shape = 1, 1, earlier.shape[2]
    return [lax.dynamic_slice(earlier, (row, column, 0), shape)[0, 0] for column in range(2)]


def _row_of(earlier: Earlier, number: jax.Array | int) -> jax.Array:
    if_odd = len(earlier) // 2 - 1 + _trailing_ones(number)
    return jnp.where(number % 2 == 0, lax.population_count(number), if_odd)


def _trailing_ones(number: jax.Array | int) -> jax.Array:
    return lax.population_count(number & ~(number + 1))
