"""A block of vectorized NUTS in which no chain waits for another's tree.

This follows Dance et al. (arXiv 2503.17405). In each *round* of the loop, every chain takes a few
leapfrog steps. One whose tree has ended then stores its draw, and begins its next transition in the
next round. All chains end the block at the same iteration, so the state between two blocks holds
no trajectory, and a chain's draws do not depend on where blocks end.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from tracekit.models.arguments import Call, PyTree
from tracekit.models.compiling import runs_on_cpu
from tracekit.samplers.blocks import Block, BlockSummary, LoopLimits, empty_block
from tracekit.samplers.kernel import CHAINS, transition_stats
from tracekit.samplers.nuts import tree
from tracekit.samplers.nuts.kernel import FisherNUTS
from tracekit.samplers.nuts.state import State

DESYNCHRONISED_BLOCK_SECONDS = 5.0
"""A block may take this long. In a short one, the chains' work does not even out."""


def steps_per_round() -> int:
    """Return how many gradients each chain spends in a round.

    A full tree has one step less than a power of 2, so it leaves just one of its steps idle.
    After each round an accelerator waits for the host, so there a round is longer.
    """
    return 4 if runs_on_cpu() else 8


class _Chain(NamedTuple):
    """One chain between two rounds."""

    state: State
    trajectory: tree.Trajectory
    is_running: jax.Array
    """Whether `trajectory` is a transition from `state` that has not been stored yet."""
    positions: PyTree
    summary: BlockSummary
    """This chain's own part. Its `work` is the same in all chains."""


def advance_desynchronised(
    kernel: FisherNUTS, call: Call, state: State, limits: LoopLimits, spare: PyTree
) -> Block:
    """Advance vectorized chains by one block."""
    done_before = state.i[0].astype("int32")  # Unlike `limits.first`, it counts warmup too.
    stop = _last_iteration(kernel, done_before, limits, jax.tree.leaves(spare)[0].shape[1])
    limits = limits._replace(stop=stop)
    in_lockstep = kernel.settings.pool_adaptation & (done_before < kernel.warmup_length(state))
    each_chain = partial(jax.vmap, axis_name=CHAINS)

    def enter(state: State, positions: PyTree, summary: BlockSummary) -> _Chain:
        # Every transition begins inside the loop. Here the same code might round differently.
        blank = jax.tree.map(jnp.zeros_like, kernel.begin(state, call))
        return _Chain(state, blank, jnp.array(False), positions, summary)

    def is_unfinished(chains: _Chain) -> jax.Array:
        is_behind = chains.summary.iterations < _block_end(chains, limits)
        unfinished: jax.Array = is_behind.any()
        return unfinished

    def run_round(chains: _Chain) -> _Chain:
        run = partial(_run_round, kernel, call, limits, _block_end(chains, limits), in_lockstep)
        after: _Chain = each_chain(run)(chains)
        return after

    summary = empty_block(kernel, state, limits, spare).summary
    shared_or_own = BlockSummary(None, None, None, 0, 0, 0, 0)
    chains = each_chain(enter, in_axes=(0, 0, shared_or_own))(state, spare, summary)
    chains = lax.while_loop(is_unfinished, run_round, chains)
    iterations, kept, work = (count[0] for count in chains.summary[:3])
    meet = partial(kernel.meet, done=done_before + iterations - limits.first, call=call)
    summary = chains.summary._replace(iterations=iterations, kept=kept, work=work)
    return Block(each_chain(meet)(chains.state), chains.positions, summary)


def _last_iteration(
    kernel: FisherNUTS, done_before: jax.Array, limits: LoopLimits, capacity: int
) -> jax.Array:
    """Return the furthest that the block may go: to a full buffer, or warmup's next meeting."""
    first, stop, keep_every = limits.first, limits.stop, limits.keep_every
    last_kept = jnp.minimum(first // keep_every + capacity, stop // keep_every)
    stop = jnp.where(last_kept < stop // keep_every, last_kept * keep_every, stop)
    for meeting in kernel.meetings():
        stop = jnp.where(meeting > done_before, jnp.minimum(stop, meeting), stop)
    return stop


def _block_end(chains: _Chain, limits: LoopLimits) -> jax.Array:
    """Return the iteration at which the block ends, as far as that is known so far.

    It is what the slowest chain would reach within `max_work` at its pace in this block, unless
    another chain has already begun a later one.
    """
    done, work = chains.summary.iterations - limits.first, chains.summary.work[0]
    affordable = (done.min() + 1) * (limits.max_work / (work + 1))
    begun = jnp.maximum((done + chains.is_running).max(), 1)
    count = jnp.maximum(jnp.minimum(affordable, 2**30).astype("int32"), begun)
    end: jax.Array = limits.first + jnp.minimum(count, limits.stop - limits.first)
    return end


def _run_round(
    kernel: FisherNUTS,
    call: Call,
    limits: LoopLimits,
    end: jax.Array,
    in_lockstep: jax.Array,
    chain: _Chain,
) -> _Chain:
    """Begin a transition if the chain needs one, take some steps, and store it if it has ended."""
    state, trajectory, is_running, positions, done = chain
    begins = ~is_running & (done.iterations < end)
    trajectory = tree.replace_if(begins, kernel.begin(state, call), trajectory)
    trajectory = lax.fori_loop(
        0, steps_per_round() // 2, lambda _, so_far: kernel.advance(state, so_far, call), trajectory
    )
    is_running |= begins
    # A pooled warmup adapts to the same iteration of all chains at once.
    must_wait = in_lockstep & (lax.pmin(1 * trajectory.is_finished, CHAINS) == 0)
    has_ended = is_running & trajectory.is_finished & ~must_wait
    after = kernel.finish(state, trajectory.draw, call, has_ended)
    stats = transition_stats(state, after, limits.tree_depth)
    is_kept = has_ended & ((done.iterations + 1) % limits.keep_every == 0)

    def store(buffer: jax.Array, value: jax.Array) -> jax.Array:
        return buffer.at[jnp.where(is_kept, done.kept, len(buffer))].set(value, mode="drop")

    summary = BlockSummary(
        iterations=done.iterations + has_ended,
        kept=done.kept + is_kept,
        work=done.work + steps_per_round(),
        divergences=done.divergences + (has_ended & stats["diverging"]),
        saturated=done.saturated + (has_ended & stats["reached_max_tree_depth"]),
        step_size=jnp.where(has_ended, stats["step_size"], done.step_size),
        stats=jax.tree.map(store, done.stats, stats),
    )
    positions = jax.tree.map(store, positions, kernel.position(after))
    return _Chain(after, trajectory, is_running & ~has_ended, positions, summary)
