"""The compiled loop that advances a batch of chains by one block, a whole transition at a time."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tracekit.models.arguments import Call, PyTree
from tracekit.models.interface import Values
from tracekit.samplers.kernel import CHAINS, Kernel, transition_stats


class LoopLimits(NamedTuple):
    """`BlockLimits` as the inputs of a program. The phase has become its greatest tree depth."""

    first: PyTree
    stop: PyTree
    keep_every: PyTree
    max_work: PyTree
    tree_depth: PyTree


class BlockSummary(NamedTuple):
    """What one call of `advance` did. `BlockResult` documents the fields."""

    iterations: PyTree
    kept: PyTree
    work: PyTree
    divergences: PyTree
    saturated: PyTree
    step_size: PyTree
    stats: PyTree
    """The sample statistics by name, each as (chain, kept draw)."""


class Block(NamedTuple):
    """The state after a block, its kept positions as (chain, draw), and all else that it did."""

    state: PyTree
    positions: PyTree
    summary: BlockSummary


def advance_in_lockstep(
    kernel: Kernel, call: Call, state: PyTree, limits: LoopLimits, spare: PyTree
) -> Block:
    """Advance one chain, or several that each wait for the longest transition among them."""
    return continue_block(kernel, call, limits, empty_block(kernel, state, limits, spare))


def is_unfinished(limits: LoopLimits, block: Block) -> PyTree:
    """Return whether a block has room and time for another iteration."""
    done, capacity = block.summary, jax.tree.leaves(block.positions)[0].shape[1]
    has_room = (done.kept < capacity) & (done.work < limits.max_work)
    return has_room & (done.iterations < limits.stop)


def continue_block(kernel: Kernel, call: Call, limits: LoopLimits, block: Block) -> Block:
    """Add transitions to a block until it reaches one of its limits."""
    depth_limit = limits.tree_depth if kernel.info.depth_limits else None

    def transition(before: PyTree) -> tuple[PyTree, Values]:
        after = kernel.step(before, call)
        return after, transition_stats(before, after, depth_limit)

    def iterate(block: Block) -> Block:
        (state, stats), done = over_chains(kernel, transition)(block.state), block.summary
        # Every iteration is written to the next slot. Only a kept one moves past it.
        positions = store_draw(block.positions, done.kept, kernel.position(state))
        summary = BlockSummary(
            iterations=done.iterations + 1,
            kept=done.kept + ((done.iterations + 1) % limits.keep_every == 0),
            work=done.work + 1 + jnp.max(stats.get("n_steps", 0)).astype("int32"),
            divergences=done.divergences + stats.get("diverging", False),
            saturated=done.saturated + stats.get("reached_max_tree_depth", False),
            step_size=jnp.full_like(done.step_size, stats.get("step_size", math.nan)),
            stats=store_draw(done.stats, done.kept, stats),
        )
        return Block(state, positions, summary)

    return lax.while_loop(partial(is_unfinished, limits), iterate, block)


def advance_in_parts(
    loop: Callable[[PyTree, LoopLimits, PyTree], Block],
    size: int,
    state: PyTree,
    limits: LoopLimits,
    spare: PyTree,
) -> Block:
    """Run a loop on `size` vectorized chains at a time, so that it takes less scratch memory.

    If they do not divide the batch, the last part repeats some chains of the part before it.
    """
    width = len(jax.tree.leaves(spare)[0])
    parts = math.ceil(width / size)

    def part_of(tree: PyTree, first: PyTree) -> PyTree:
        return jax.tree.map(lambda leaf: lax.dynamic_slice_in_dim(leaf, first, size), tree)

    def advance_part(part: jax.Array, carry: tuple[Block, LoopLimits]) -> tuple[Block, LoopLimits]:
        (block, limits), first = carry, jnp.minimum(part * size, width - size)

        def insert(whole: jax.Array, own: jax.Array) -> jax.Array:
            return lax.dynamic_update_slice_in_dim(whole, own, first, axis=0) if own.ndim else own

        found = loop(part_of(state, first), limits, part_of(block.positions, first))
        # The first part decides where the block ends.
        limits = limits._replace(stop=found.summary.iterations, max_work=np.int32(2**31 - 1))
        return jax.tree.map(insert, block, found), limits

    def widen(like: jax.ShapeDtypeStruct) -> jax.Array:
        return jnp.zeros((width, *like.shape[1:]) if like.ndim else (), like.dtype)

    summary = jax.eval_shape(loop, part_of(state, 0), limits, part_of(spare, 0)).summary
    empty = Block(state, spare, jax.tree.map(widen, summary))
    block: Block = lax.fori_loop(0, parts, advance_part, (empty, limits))[0]
    return block


def empty_block(kernel: Kernel, state: PyTree, limits: LoopLimits, spare: PyTree) -> Block:
    """Return a block in which nothing has been done yet."""
    width, capacity = jax.tree.leaves(spare)[0].shape[:2]
    depth_limit = limits.tree_depth if kernel.info.depth_limits else None
    one = jax.tree.map(lambda leaf: leaf[0], state) if kernel.settings.vectorized else state
    stats = empty_buffers(transition_stats(one, one, depth_limit), width, capacity)
    zero, zeros = jnp.zeros((), "int32"), jnp.zeros(width, "int32")
    summary = BlockSummary(limits.first, zero, zero, zeros, zeros, zeros * 0.0, stats)
    return Block(state, spare, summary)


def over_chains(kernel: Kernel, function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Turn a function of one chain into a function of the kernel's batch."""
    return jax.vmap(function, axis_name=CHAINS) if kernel.settings.vectorized else function


def empty_buffers(like: PyTree, chains: int, draws: int) -> PyTree:
    """Return zeros for each array of a tree, with (chain, draw) before its own shape."""
    return jax.tree.map(lambda one: jnp.zeros((chains, draws, *one.shape), one.dtype), like)


def store_draw(buffers: PyTree, slot: jax.Array, values: PyTree) -> PyTree:
    """Write one draw of every chain into the same slot of the buffers."""

    def store(buffer: jax.Array, value: jax.Array) -> PyTree:
        value = jnp.reshape(value, (len(buffer), *buffer.shape[2:])).astype(buffer.dtype)
        return lax.dynamic_update_index_in_dim(buffer, value, slot, axis=1)

    return jax.tree.map(store, buffers, values)
