"""The traced programs of a run: start chains, advance them, and turn positions into draws.

The budget and the choice of what to store do not enter them, so neither can change a draw.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.stages import Traced

from tracekit.budget import MIB
from tracekit.models.arguments import Arguments, Data, passing_changes_nothing, ways_to_pass
from tracekit.models.checks import may_fail
from tracekit.models.compiling import runs_on_cpu
from tracekit.models.interface import PyTree, Values, fixed_key, seed_words
from tracekit.models.variables import nbytes
from tracekit.samplers.adaptation.warmup import CHAINS
from tracekit.samplers.kernels import Kernel, transition_stats
from tracekit.samplers.states import check_is_arrays
from tracekit.samplers.values import DrawValues

_MAX_POSITIONS = 1024
_STATS_BYTES = 64  # the statistics of one transition


class _BufferSizes(NamedTuple):
    """The bytes of positions that `advance` may keep, and of values that a recorder may return."""

    positions: int
    values: int


_ON_CPU = _BufferSizes(positions=2 * MIB, values=1 * MIB)
_ON_ACCELERATOR = _BufferSizes(positions=64 * MIB, values=8 * MIB)  # Each call costs more there.


class LoopLimits(NamedTuple):
    """`BlockLimits` as the inputs of a program. The phase has become its greatest tree depth."""

    first: int
    stop: int
    keep_every: int
    max_work: int
    tree_depth: int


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


class Recorder(NamedTuple):
    """A program that turns up to `block` of the kept positions into some of a group's values."""

    group: str
    block: int
    program: Traced


class BlockPrograms(NamedTuple):
    """All that a block runs, for a buffer of `capacity` positions of each chain."""

    capacity: int
    advance: Traced
    recorders: list[Recorder]


_Carry = tuple[PyTree, PyTree, BlockSummary]  # the state, the kept positions, and the rest


class Programs:
    """Traces a run's programs on creation, so that a model's errors show before any compiling."""

    def __init__(
        self, kernel: Kernel, arguments: Arguments, *, eager_start: bool, needs_own_arrays: bool
    ) -> None:
        self.kernel, self.arguments = kernel, arguments
        kernel.reset()
        self.needs_own_arrays = needs_own_arrays
        """Whether arrays are compiled in because passing them would change the model."""
        self._vectorized, self.width = kernel.settings.vectorized, len(kernel.settings.batches[0])
        self.data = jax.device_put(arguments.arrays())
        self._data_shapes = _shapes(self.data)
        self.start: Traced | None = None
        """None if the kernel must be started eagerly, as NumPyro itself does it."""
        if eager_start:
            self.state = _shapes(self.start_eagerly(0))
        else:
            self.start = jax.jit(self._start_chains).trace(*self.start_inputs(0), self._data_shapes)
            self.state = _shapes(self.start.out_info)
        self.state_bytes = nbytes(self.state)
        self.position = jax.eval_shape(lambda s: self._first_chain(kernel.position(s)), self.state)
        self._sizes = _ON_CPU if runs_on_cpu() else _ON_ACCELERATOR
        iteration_bytes = self.width * (nbytes(self.position) + _STATS_BYTES)
        self.capacity = min(max(self._sizes.positions // iteration_bytes, 1), _MAX_POSITIONS)
        """How many positions of each chain one call of `advance` can keep."""
        self._advance = self._trace_advance(self.capacity)
        self.stats = self._advance.out_info[2].stats
        self.values = DrawValues(kernel, arguments, self.position)
        self.likelihoods: Values = {}
        """The shapes of the log likelihoods that are to be stored."""
        if kernel.settings.log_likelihood:
            inputs = self.position, self._data_shapes
            self.likelihoods = jax.eval_shape(self.values.log_likelihoods, *inputs)

    def for_block(self, names: Sequence[str], capacity: int) -> BlockPrograms:
        """Return what advances a batch and computes the posterior values with these names."""
        at = functools.partial(self.values.at, fixed_key())
        recorders = [
            self._trace_recorder(
                "posterior", at, {n: self.values.shapes[n] for n in batch}, capacity
            )
            for batch in self.values.batches(names)
        ]
        if shapes := self.likelihoods:
            compute = self.values.log_likelihoods
            recorders.append(self._trace_recorder("log_likelihood", compute, shapes, capacity))
        advance = self._advance if capacity == self.capacity else self._trace_advance(capacity)
        return BlockPrograms(capacity, advance, recorders)

    def positions(self, capacity: int) -> PyTree:
        """Return the shapes of a buffer of positions, which lead with (chain, draw)."""
        return jax.eval_shape(lambda: self._buffers(self.position, capacity))

    def start_inputs(self, first: int) -> tuple[PyTree, ...]:
        """Return the inputs of `start`. Spare chains fill a short batch, so one program serves."""
        chains = range(first, first + self.width)
        each = [(np.uint32(chain), self.kernel.start_hint(chain)) for chain in chains]
        stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *each)
        return seed_words(self.kernel.settings.seed), *(stacked if self._vectorized else each[0])

    def start_eagerly(self, first: int) -> PyTree:
        """Return the first state of the batch that begins at this chain, without tracing."""
        kernel, call = self.kernel, self.arguments.with_arrays(self.data)
        states = [
            kernel.start(seed_words(kernel.settings.seed), chain, kernel.start_hint(chain), call)
            for chain in range(first, first + self.width)
        ]
        check_is_arrays(kernel.equivalent, states[0])
        if self._vectorized:
            return jax.tree.map(lambda *leaves: jnp.stack(leaves), *states)
        return jax.tree.map(jnp.array, states[0])

    def first_position(self, state: PyTree) -> PyTree:
        """Return a copy, on the host, of the position of a batch's first chain."""
        return jax.tree.map(
            np.array, self._first_chain(jax.device_get(self.kernel.position(state)))
        )

    def _start_chains(
        self, seed: jax.Array, chains: jax.Array, hints: PyTree, data: Data
    ) -> PyTree:
        start = functools.partial(self.kernel.start, seed, call=self.arguments.with_arrays(data))
        return self._over_chains(start)(chains, hints)

    def _trace_advance(self, capacity: int) -> Traced:
        limits = LoopLimits(*jax.tree.map(np.int32, [0] * len(LoopLimits._fields)))
        inputs = (self.state, limits, self._data_shapes, self.positions(capacity))
        # The buffer is donated. The state is not, since it is what is committed if the call fails.
        traced = jax.jit(self._advance_chains, donate_argnums=3).trace(*inputs)
        if len(traced.jaxpr.in_avals) > len(jax.tree.leaves(inputs)):
            raise TypeError("the kernel kept a traced value from its init")
        return traced

    def _advance_chains(
        self, state: PyTree, limits: LoopLimits, data: Data, spare: PyTree
    ) -> _Carry:
        capacity, call = jax.tree.leaves(spare)[0].shape[1], self.arguments.with_arrays(data)
        depth_limit = limits.tree_depth if self.kernel.depth_limits else None

        def transition(before: PyTree) -> tuple[PyTree, Values]:
            after = self.kernel.step(before, call)
            return after, transition_stats(before, after, depth_limit)

        def is_unfinished(carry: _Carry) -> PyTree:
            _, _, done = carry
            has_room = (done.kept < capacity) & (done.work < limits.max_work)
            return has_room & (done.iterations < limits.stop)

        def iterate(carry: _Carry) -> _Carry:
            state, positions, done = carry
            state, stats = self._over_chains(transition)(state)
            # Every iteration is written to the next slot. Only a kept one moves past it.
            positions = self._store(positions, done.kept, self.kernel.position(state))
            summary = BlockSummary(
                iterations=done.iterations + 1,
                kept=done.kept + ((done.iterations + 1) % limits.keep_every == 0),
                work=done.work + 1 + jnp.max(stats.get("n_steps", 0)).astype("int32"),
                divergences=done.divergences + stats.get("diverging", False),
                saturated=done.saturated + stats.get("reached_max_tree_depth", False),
                step_size=jnp.full_like(done.step_size, stats.get("step_size", math.nan)),
                stats=self._store(done.stats, done.kept, stats),
            )
            return state, positions, summary

        stats = self._over_chains(lambda one: transition_stats(one, one, depth_limit))(state)
        buffers = self._buffers(self._first_chain(stats), capacity)
        zero, zeros = jnp.zeros((), "int32"), jnp.zeros(self.width, "int32")
        nothing = BlockSummary(limits.first, zero, zero, zeros, zeros, zeros * 0.0, buffers)
        return lax.while_loop(is_unfinished, iterate, (state, spare, nothing))

    def _trace_recorder(
        self, group: str, compute: Callable[[PyTree, Data], Values], shapes: Values, capacity: int
    ) -> Recorder:
        room = self._sizes.values * capacity // self.capacity
        block = min(max(room // max(self.width * nbytes(shapes), 1), 1), capacity)

        def record(positions: PyTree, first: jax.Array, count: jax.Array, data: Data) -> PyTree:
            def chosen(position: PyTree) -> Values:
                values = compute(position, data)
                return {name: values[name] for name in shapes}

            # One draw at a time, so that the model's intermediates do not multiply.
            def add_draw(i: jax.Array, draws: Values) -> PyTree:
                chains = slice(None) if self._vectorized else 0
                position = jax.tree.map(lambda buffer: buffer[chains, first + i], positions)
                return self._store(draws, i, self._over_chains(chosen)(position))

            return lax.fori_loop(0, count, add_draw, self._buffers(shapes, block))

        inputs = self.positions(capacity), np.int32(0), np.int32(0), self._data_shapes
        return Recorder(group, block, jax.jit(record).trace(*inputs))

    def _over_chains(self, function: Callable[..., PyTree]) -> Callable[..., PyTree]:
        return jax.vmap(function, axis_name=CHAINS) if self._vectorized else function

    def _first_chain(self, tree: PyTree) -> PyTree:
        return jax.tree.map(lambda leaf: leaf[0], tree) if self._vectorized else tree

    def _buffers(self, like: PyTree, draws: int) -> PyTree:
        return jax.tree.map(lambda one: jnp.zeros((self.width, draws, *one.shape), one.dtype), like)

    def _store(self, buffers: PyTree, slot: jax.Array, values: PyTree) -> PyTree:
        def store(buffer: jax.Array, value: jax.Array) -> PyTree:
            value = jnp.reshape(value, (self.width, *buffer.shape[2:])).astype(buffer.dtype)
            return lax.dynamic_update_index_in_dim(buffer, value, slot, axis=1)

        return jax.tree.map(store, buffers, values)


def trace_programs(kernel: Kernel) -> Programs:
    """Trace the programs, passing as many of the model's arrays as it can take unchanged."""
    ways, is_changed = list(ways_to_pass(kernel.model.call)), False
    for arguments in ways:
        with may_fail("Tracing the kernel"):
            if passing_changes_nothing(kernel.model, arguments):
                return Programs(kernel, arguments, eager_start=False, needs_own_arrays=is_changed)
            is_changed = True
    # Some kernels keep values from `init` that must be concrete.
    return Programs(kernel, ways[-1], eager_start=True, needs_own_arrays=is_changed)


def _shapes(tree: PyTree) -> PyTree:
    """Return the shapes and dtypes of a tree's arrays."""
    return jax.eval_shape(lambda same: same, tree)
