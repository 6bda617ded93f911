"""The traced programs of a run: start chains, advance them, and turn positions into draws.

The budget and the choice of what to store do not enter them, so neither can change a draw.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.stages import Traced

from tracekit.budget import MIB
from tracekit.models.arguments import Arguments, Data, PyTree, ways_to_pass
from tracekit.models.checks import may_fail
from tracekit.models.compiling import local_devices, runs_on_cpu
from tracekit.models.interface import Values, fixed_key, seed_words, seeded_key
from tracekit.models.passing import passing_changes_nothing
from tracekit.models.recall import Origin, Recipe
from tracekit.models.variables import nbytes
from tracekit.samplers.blocks import (
    Block,
    LoopLimits,
    advance_in_lockstep,
    advance_in_parts,
    empty_block,
    empty_buffers,
    over_chains,
    store_draw,
)
from tracekit.samplers.kernel import Kernel
from tracekit.samplers.nuts.desynchronised import advance_desynchronised
from tracekit.samplers.nuts.kernel import FisherNUTS
from tracekit.samplers.nuts.one_chain import advance_one_chain
from tracekit.samplers.starts import Starts
from tracekit.samplers.states import check_is_arrays
from tracekit.samplers.values import DrawValues

_MAX_POSITIONS = 1024
_MIN_POSITIONS = 8
"""A block has room for so many iterations of one chain, however large its position."""
_ANY_LIMITS = LoopLimits(*np.zeros(len(LoopLimits._fields), "int32"))
_NOT_IN_PROGRAMS = ("draws", "chains", "seed", "thin", "save_warmup", "warm_start", "superchains")
"""The settings on which `advance` does not depend."""
_STATS_BYTES = 64  # the statistics of one transition
_DRAWS_TO_EVEN_OUT = 64
"""Over so many draws, desynchronised chains do nearly equal work."""


class _BufferSizes(NamedTuple):
    """The bytes of positions that `advance` may keep, and of values that a recorder may return."""

    positions: int
    desynchronised_positions: tuple[int, int]
    """The least and the most. Between them, there is room for `_DRAWS_TO_EVEN_OUT`."""
    values: int


_ON_CPU = _BufferSizes(2 * MIB, (8 * MIB, 64 * MIB), values=2 * MIB)
_ON_ACCELERATOR = _BufferSizes(64 * MIB, (64 * MIB, 1024 * MIB), values=8 * MIB)
_BUDGETED_VALUES = 1 * MIB
"""A budget need not have room for more of a recorder's values than this, or than one draw."""


class Part(NamedTuple):
    """Some of a block's kept positions, and where they stand in the run. Each field is an int32."""

    first: PyTree
    count: PyTree
    seed: PyTree
    chain: PyTree
    """The first of the batch."""
    is_warmup: PyTree
    kept_before: PyTree
    """The number of draws that this phase had before the block."""
    thin: PyTree

    def keys(self, chains: int, draw: jax.Array) -> jax.Array:
        """Return each chain's key for the generated values of one of these draws."""
        iteration = (self.kept_before + self.first + draw + 1) * self.thin
        key = jax.random.fold_in(seeded_key(self.seed.astype("uint32")), _GENERATING)
        key = jax.random.fold_in(jax.random.fold_in(key, self.is_warmup), iteration)
        return jax.vmap(jax.random.fold_in, (None, 0))(key, self.chain + jnp.arange(chains))


_GENERATING = 2**32 - 1  # Lower numbers give the chains' own keys.
_ANY_PART = Part(*np.zeros(len(Part._fields), "int32"))._replace(seed=np.zeros(2, "int32"))


class Recorder(NamedTuple):
    """A program that turns up to `block` of the kept positions into some of a group's values."""

    group: str
    block: int
    program: Traced


class BlockSize(NamedTuple):
    """What decides the memory that a block takes on its device."""

    capacity: int
    """How many positions of each chain one call of `advance` can keep."""
    part_size: int
    """How many of the batch's chains are computed at once: all, unless memory has run out."""


class BlockPrograms(NamedTuple):
    """All that a block runs."""

    size: BlockSize
    advance: list[Recipe]
    """The first is for warmup, and the last for the draws after it. They may be the same."""
    recorders: list[Recorder]


class Programs:
    """Traces a run's programs on creation, so that a model's errors show before any compiling."""

    def __init__(
        self,
        kernel: Kernel,
        starts: Starts,
        arguments: Arguments,
        *,
        eager_start: bool,
        needs_own_arrays: bool,
    ) -> None:
        self.kernel, self.starts, self.arguments = kernel, starts, arguments
        self.needs_own_arrays = needs_own_arrays
        """Whether arrays are compiled in because passing them would change the model."""
        self._vectorized, self.width = kernel.settings.vectorized, len(kernel.settings.batches[0])
        self.data = jax.device_put(arguments.arrays())
        self._data_shapes = _shapes(self.data)
        self.start: Recipe | None = None
        """None if the kernel must be started eagerly, as NumPyro itself does it."""
        if eager_start:
            self.state = _shapes(self.start_eagerly(0))
        else:
            start = jax.jit(self._start_chains).trace(*self.start_inputs(0), self._data_shapes)
            self.state = _shapes(start.out_info)
            # The steps of this kernel use the model in no way that its start does not.
            origin = Origin.of(start) if isinstance(kernel, FisherNUTS) else None
            self.start = Recipe("start", lambda: start, origin)
        self.state_bytes = nbytes(self.state)
        self.position = jax.eval_shape(lambda s: self._of_chain(kernel.position(s), 0), self.state)
        self._sizes = _ON_CPU if runs_on_cpu() else _ON_ACCELERATOR
        self._iteration_bytes = self.width * (nbytes(self.position) + _STATS_BYTES)
        self.is_desynchronised = self._vectorized and isinstance(kernel, FisherNUTS)
        self._loop: Callable[..., Block] = advance_in_lockstep
        if isinstance(kernel, FisherNUTS):
            self._loop = advance_desynchronised if self._vectorized else advance_one_chain
        room = max(
            self._sizes.positions, 0 if self._vectorized else _MIN_POSITIONS * self._iteration_bytes
        )
        if self.is_desynchronised:
            least, most = self._sizes.desynchronised_positions
            room = min(max(_DRAWS_TO_EVEN_OUT * self._iteration_bytes, least), most)
        self.size = BlockSize(self._capacity_of(room), part_size=self.width)
        self._advance = self._recipes_to_advance(self.size)
        empty, spare = functools.partial(empty_block, kernel), self.positions(self.size.capacity)
        self.stats = jax.eval_shape(empty, self.state, _ANY_LIMITS, spare).summary.stats
        self.values = DrawValues(kernel.model, arguments, self.position)
        self.likelihoods: Values = {}
        """The shapes of the log likelihoods that are to be stored."""
        if kernel.settings.log_likelihood:
            inputs = fixed_key(), self.position, self._data_shapes
            self.likelihoods = jax.eval_shape(self.values.log_likelihoods, *inputs)

    def for_block(self, names: Sequence[str], size: BlockSize) -> BlockPrograms:
        """Return what advances a batch and computes the posterior values with these names."""
        at = self.values.at
        recorders = [
            self._trace_recorder("posterior", at, {n: self.values.shapes[n] for n in batch}, size)
            for batch in self.values.batches(names)
        ]
        if shapes := self.likelihoods:
            compute = self.values.log_likelihoods
            recorders.append(self._trace_recorder("log_likelihood", compute, shapes, size))
        advance = self._advance if size == self.size else self._recipes_to_advance(size)
        return BlockPrograms(size, advance, recorders)

    def bytes_for_speed(self, traced: BlockPrograms) -> int:
        """Return how much of a block's memory only makes it faster, and is part of the floor."""
        further = max(traced.size.capacity - self._capacity_of(self._sizes.positions), 0)
        total = further * self._iteration_bytes
        for recorder in traced.recorders:
            results = nbytes(recorder.program.out_info)
            total += max(results - max(_BUDGETED_VALUES, results // recorder.block), 0)
        return total

    def positions(self, capacity: int) -> PyTree:
        """Return the shapes of a buffer of positions, which lead with (chain, draw)."""
        return jax.eval_shape(lambda: empty_buffers(self.position, self.width, capacity))

    def start_inputs(self, first: int) -> tuple[PyTree, ...]:
        """Return the inputs of `start`. Spare chains fill a short batch, so one program serves."""
        each = list(map(self.starts.inputs, range(first, first + self.width)))
        stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *each)
        seed = seed_words(self.kernel.settings.random_seed)
        return seed, *(stacked if self._vectorized else each[0])

    def start_eagerly(self, first: int) -> PyTree:
        """Return the first state of the batch that begins at this chain, without tracing."""
        kernel, call = self.kernel, self.arguments.with_arrays(self.data)
        seed = seed_words(kernel.settings.random_seed)
        states = [
            kernel.init(self.starts.of_chain(seed, *self.starts.inputs(chain)), call)
            for chain in range(first, first + self.width)
        ]
        check_is_arrays(kernel.info.name, states[0])
        if self._vectorized:
            return jax.tree.map(lambda *leaves: jnp.stack(leaves), *states)
        return jax.tree.map(jnp.array, states[0])

    def first_positions(self, state: PyTree, count: int) -> list[PyTree]:
        """Return copies, on the host, of the positions of up to so many of a batch's chains."""
        positions = jax.device_get(self.kernel.position(state))
        return [
            jax.tree.map(np.array, self._of_chain(positions, chain))
            for chain in range(min(count, self.width))
        ]

    def _capacity_of(self, room: int) -> int:
        """Return how many positions of each chain fit in so many bytes."""
        return min(max(room // self._iteration_bytes, 1), _MAX_POSITIONS)

    def _start_chains(
        self, seed: jax.Array, chains: jax.Array, hints: PyTree, warm_hints: PyTree, data: Data
    ) -> PyTree:
        call = self.arguments.with_arrays(data)

        def start(*inputs: PyTree) -> PyTree:
            return self.kernel.init(self.starts.of_chain(seed, *inputs), call)

        return over_chains(self.kernel, start)(chains, hints, warm_hints)

    def _recipes_to_advance(self, size: BlockSize) -> list[Recipe]:
        start, settings = self.start and self.start.origin, dataclasses.asdict(self.kernel.settings)
        facts = [(name, settings[name]) for name in settings if name not in _NOT_IN_PROGRAMS]
        recipes = []
        for phase, kernel in enumerate(dict.fromkeys([self.kernel, self.kernel.after_warmup()])):
            origin = start.and_also(facts, kernel.info.shown, size, phase) if start else None
            recipe = Recipe("advance", functools.partial(self._trace_loop, kernel, *size), origin)
            recipes.append(recipe)
            if not origin:  # Such a kernel may fail only in its step, which must show now.
                _ = recipe.traced
        return recipes

    def _trace_loop(self, kernel: Kernel, capacity: int, part_size: int) -> Traced:
        def advance(state: PyTree, limits: LoopLimits, data: Data, spare: PyTree) -> Block:
            loop = functools.partial(self._loop, kernel, self.arguments.with_arrays(data))
            if part_size < self.width:
                return advance_in_parts(loop, part_size, state, limits, spare)
            return loop(state, limits, spare)

        inputs = (self.state, _ANY_LIMITS, self._data_shapes, self.positions(capacity))
        # The buffer is donated. The state is not, since it is what is committed if the call fails.
        traced = jax.jit(advance, donate_argnums=3).trace(*inputs)
        if len(traced.jaxpr.in_avals) > len(jax.tree.leaves(inputs)):
            raise TypeError("the kernel kept a traced value from its init")
        return traced

    def _trace_recorder(
        self,
        group: str,
        compute: Callable[[jax.Array, PyTree, Data], Values],
        shapes: Values,
        size: BlockSize,
    ) -> Recorder:
        capacity, part_size = size
        # The threads of all the devices share the host's budget.
        share = max(self._sizes.values // len(local_devices()), _BUDGETED_VALUES)
        room = share * capacity // self.size.capacity
        block = min(max(room // max(self.width * nbytes(shapes), 1), 1), capacity)

        def record(positions: PyTree, part: Part, data: Data) -> PyTree:
            def chosen(draw: tuple[jax.Array, PyTree]) -> Values:
                values = compute(*draw, data)
                return {name: values[name] for name in shapes}

            # One draw at a time, so that the model's intermediates do not multiply.
            def add_draw(i: jax.Array, draws: Values) -> PyTree:
                chains = slice(None) if self._vectorized else 0
                position = jax.tree.map(lambda buffer: buffer[chains, part.first + i], positions)
                draw = part.keys(self.width, i)[chains], position
                if part_size < self.width:
                    return store_draw(draws, i, lax.map(chosen, draw, batch_size=part_size))
                return store_draw(draws, i, over_chains(self.kernel, chosen)(draw))

            return lax.fori_loop(0, part.count, add_draw, empty_buffers(shapes, self.width, block))

        inputs = self.positions(capacity), _ANY_PART, self._data_shapes
        return Recorder(group, block, jax.jit(record).trace(*inputs))

    def _of_chain(self, tree: PyTree, chain: int) -> PyTree:
        return jax.tree.map(lambda leaf: leaf[chain], tree) if self._vectorized else tree


def trace_programs(kernel: Kernel, starts: Starts) -> Programs:
    """Trace the programs, passing as many of the model's arrays as it can take unchanged."""
    ways, is_changed = list(ways_to_pass(kernel.model.call)), False
    for arguments in ways:
        with may_fail("Tracing the kernel"):
            if passing_changes_nothing(kernel.model, arguments):
                return Programs(
                    kernel, starts, arguments, eager_start=False, needs_own_arrays=is_changed
                )
            is_changed = True
    # Some kernels keep values from `init` that must be concrete.
    return Programs(kernel, starts, ways[-1], eager_start=True, needs_own_arrays=is_changed)


def _shapes(tree: PyTree) -> PyTree:
    """Return the shapes and dtypes of a tree's arrays."""
    return jax.eval_shape(lambda same: same, tree)
