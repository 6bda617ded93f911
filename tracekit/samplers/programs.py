"""The programs of a run: start chains, advance them, and turn positions into draws.

None of them depends on the budget or on what is stored, so neither can change a bit of a draw.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tracekit.budget import MIB
from tracekit.models.arguments import Arguments, ways_to_pass
from tracekit.models.narrowing import passing_changes_nothing
from tracekit.models.numpyro import Problem
from tracekit.samplers.adaptation.warmup import CHAINS
from tracekit.samplers.kernels import (
    copy_kernel,
    transition_stats,
    tree_depth_limits,
    with_adaptation,
)
from tracekit.samplers.states import check_is_arrays
from tracekit.samplers.values import Values, nbytes

# On the CPU, and on an accelerator, where each call and each copy to the host costs more.
_POSITION_BYTES = {True: 2 * MIB, False: 64 * MIB}
_BLOCK_BYTES = {True: 1 * MIB, False: 8 * MIB}
_MOST_POSITIONS = 1024


class Limits(NamedTuple):
    """What one call of `advance` may do. None of it is fixed at compile time."""

    first: Any
    """The number of the next iteration within its phase."""
    stop: Any
    keep_every: Any
    work: Any
    """It also stops after this many gradient evaluations, which bounds its time."""
    tree_depth: Any


class Stride(NamedTuple):
    """What one call of `advance` did. Arrays lead with the chain."""

    iteration: Any
    kept: Any
    work: Any
    divergences: Any
    saturated: Any
    step_size: Any
    stats: dict[str, Any]


class Recorder(NamedTuple):
    """Turns up to `block` of the kept positions into some of a group's values."""

    group: str
    block: int
    program: Any


class Programs:
    """Traces on creation, so that a model's errors show before any time goes into compiling."""

    def __init__(
        self, problem: Problem, arguments: Arguments, *, eager_start: bool, needs_own_arrays: bool
    ) -> None:
        self.problem, self.arguments = problem, arguments
        self.needs_own_arrays = needs_own_arrays
        """Whether arrays are fixed in the programs because passing them would change the model."""
        settings = problem.request.settings
        self._kernel = with_adaptation(copy_kernel(problem.kernel), settings)
        self._vectorized, self.width = settings.vectorized, len(settings.batches[0])
        self._over_chains: Any = lambda function: function
        if self._vectorized:
            self._over_chains = functools.partial(jax.vmap, axis_name=CHAINS)
        self.data = jax.device_put(arguments.arrays())
        self.depth_limits = tree_depth_limits(self._kernel)
        self._shapes = jax.eval_shape(lambda same: same, self.data)
        with problem.params_held():
            self.start: Any = None
            """Traced, unless the kernel must be started as NumPyro itself does it."""
            if eager_start:
                state = self.start_eagerly(0, self.data)
            else:
                self.start = jax.jit(self._start_chains).trace(*self.start_inputs(0), self._shapes)
                state = self.start.out_info
            self.state = jax.eval_shape(lambda same: same, state)
            """The shapes of the state of one group of chains."""
            self.state_bytes = sum(map(nbytes, jax.tree.leaves(self.state)))
            one = jax.eval_shape(lambda state: self._one_chain(self._position(state)), self.state)
            self.position = one
            self._on_cpu = problem.key.device.platform == "cpu"
            size = self.width * (sum(map(nbytes, jax.tree.leaves(one))) + 64)
            self.capacity = min(max(_POSITION_BYTES[self._on_cpu] // size, 1), _MOST_POSITIONS)
            self.advance = self.trace_advance(self.capacity)
            self.stats = jax.tree.map(_one_draw, self.advance.out_info[2].stats)
            self.values = Values(problem, self._kernel, arguments, self.state, one)
            self.likelihoods: dict[str, Any] = {}
            """The shapes of the log likelihoods that are to be stored."""
            if settings.log_likelihood:
                self.likelihoods = jax.eval_shape(self.values.log_likelihoods, one, self._shapes)

    def trace_advance(self, capacity: int) -> Any:
        """From a state, limits, data and a buffer for positions, which is donated.

        The state is not: it is what gets committed if the call fails.
        """
        limits = Limits(*[np.int32(0)] * len(Limits._fields))
        inputs = (self.state, limits, self._shapes, self.positions(capacity))
        traced = jax.jit(self._advance_chains, donate_argnums=3).trace(*inputs)
        if len(traced.jaxpr.in_avals) > len(jax.tree.leaves(inputs)):
            raise TypeError("the kernel kept a traced value from its init")
        return traced

    def trace_recorders(self, names: Sequence[str], capacity: int) -> list[Recorder]:
        """What it takes to store the values with these names."""
        at = functools.partial(self.values.at, key=self.problem.key)
        batches: list[tuple[str, Any, dict[str, Any]]] = [
            ("posterior", at, {name: self.values.shapes[name] for name in batch})
            for batch in self.values.batches(names)
        ]
        if self.likelihoods:
            batches.append(("log_likelihood", self.values.log_likelihoods, self.likelihoods))
        recorders = []
        for group, compute, shapes in batches:
            size = self.width * sum(map(nbytes, shapes.values()))
            room = _BLOCK_BYTES[self._on_cpu] * capacity // self.capacity
            block = min(max(room // max(size, 1), 1), capacity)
            recorders.append(
                Recorder(group, block, self._trace_recorder(compute, shapes, block, capacity))
            )
        return recorders

    def positions(self, capacity: int) -> Any:
        return jax.tree.map(
            lambda one: jax.ShapeDtypeStruct((self.width, capacity, *one.shape), one.dtype),
            self.position,
        )

    def start_inputs(self, first: int) -> tuple[Any, ...]:
        """A short last group is filled with further chains, so that one program serves all."""
        chains = range(first, first + self.width)
        each = [(np.uint32(chain), self.problem.starting_point(chain)) for chain in chains]
        stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *each)
        return self.problem.seed, *(stacked if self._vectorized else each[0])

    def start_eagerly(self, first: int, data: Any) -> Any:
        problem, call = self.problem, self.arguments.with_arrays(data)
        with problem.params_held():
            states = [
                problem.start(self._kernel, problem.seed, c, problem.starting_point(c), call)
                for c in range(first, first + self.width)
            ]
        check_is_arrays(self._kernel, states[0])
        join = jnp.stack if self._vectorized else lambda leaves: jnp.array(leaves[0])
        return jax.tree.map(lambda *leaves: join(leaves), *states)

    def first_position(self, state: Any) -> Any:
        """That of the group's first chain, as a copy on the host."""
        return jax.tree.map(np.array, self._one_chain(jax.device_get(self._position(state))))

    def _one_chain(self, tree: Any) -> Any:
        return jax.tree.map(lambda leaf: leaf[0], tree) if self._vectorized else tree

    def _trace_recorder(
        self, compute: Any, shapes: dict[str, Any], block: int, capacity: int
    ) -> Any:
        def record(positions: Any, first: Any, count: Any, data: Any) -> Any:
            def chosen(position: Any) -> dict[str, Any]:
                values = compute(position, data)
                return {name: values[name] for name in shapes}

            # Draw by draw, so that the model's intermediates do not multiply.
            def one(i: Any, draws: Any) -> Any:
                chains = slice(None) if self._vectorized else 0
                position = jax.tree.map(lambda buffer: buffer[chains, first + i], positions)
                return self._store(draws, i, self._over_chains(chosen)(position))

            empty = {name: self._buffer(shape, block) for name, shape in shapes.items()}
            return lax.fori_loop(0, count, one, empty)

        return jax.jit(record).trace(
            self.positions(capacity), np.int32(0), np.int32(0), self._shapes
        )

    def _start_chains(self, seed: Any, numbers: Any, given: Any, data: Any) -> Any:
        call = self.arguments.with_arrays(data)
        start = functools.partial(self.problem.start, self._kernel, seed, call=call)
        return self._over_chains(start)(numbers, given)

    def _advance_chains(
        self, state: Any, limits: Limits, data: Any, spare: Any
    ) -> tuple[Any, Any, Stride]:
        capacity = jax.tree.leaves(spare)[0].shape[1]
        call = self.arguments.with_arrays(data)
        depth_limit = None if self.depth_limits is None else limits.tree_depth

        def transition(before: Any) -> tuple[Any, dict[str, Any]]:
            after = self._kernel.sample(before, *call)
            return after, transition_stats(before, after, depth_limit)

        def unfinished(carry: tuple[Any, Any, Stride]) -> Any:
            done = carry[2]
            room = (done.kept < capacity) & (done.work < limits.work)
            return room & (done.iteration < limits.stop)

        def step(carry: tuple[Any, Any, Stride]) -> tuple[Any, Any, Stride]:
            state, positions, done = carry
            state, stats = self._over_chains(transition)(state)
            # Every iteration is written to the next slot; only a kept one moves past it.
            return (
                state,
                self._store(positions, done.kept, self._position(state)),
                Stride(
                    iteration=done.iteration + 1,
                    kept=done.kept + ((done.iteration + 1) % limits.keep_every == 0),
                    work=done.work + 1 + jnp.max(stats.get("n_steps", 0)).astype("int32"),
                    divergences=done.divergences + stats.get("diverging", False),
                    saturated=done.saturated + stats.get("reached_max_tree_depth", False),
                    step_size=jnp.full_like(done.step_size, stats.get("step_size", math.nan)),
                    stats=self._store(done.stats, done.kept, stats),
                ),
            )

        stats = self._over_chains(lambda one: transition_stats(one, one, depth_limit))(state)
        buffers = jax.tree.map(lambda one: self._buffer(one, capacity), self._one_chain(stats))
        zero, zeros = jnp.zeros((), "int32"), jnp.zeros(self.width, "int32")
        nothing = Stride(limits.first, zero, zero, zeros, zeros, zeros * 0.0, buffers)
        return lax.while_loop(unfinished, step, (state, spare, nothing))

    def _position(self, state: Any) -> Any:
        return getattr(state, self._kernel.sample_field)

    def _buffer(self, like: Any, draws: int) -> Any:
        return jnp.zeros((self.width, draws, *like.shape), like.dtype)

    def _store(self, buffers: Any, slot: Any, values: Any) -> Any:
        def store(buffer: Any, value: Any) -> Any:
            value = jnp.reshape(value, (self.width, *buffer.shape[2:])).astype(buffer.dtype)
            return lax.dynamic_update_index_in_dim(buffer, value, slot, axis=1)

        return jax.tree.map(store, buffers, values)


def trace_programs(problem: Problem) -> Programs:
    """Trace the programs with as many arrays passed as the model can take unchanged."""
    ways, changed = list(ways_to_pass(problem.request.args, problem.request.kwargs)), False
    for arguments in ways:
        try:
            if passing_changes_nothing(problem, arguments):
                return Programs(problem, arguments, eager_start=False, needs_own_arrays=changed)
            changed = True
        except Exception:
            continue
    # As NumPyro itself runs it: some kernels keep values from `init` that must be concrete.
    return Programs(problem, ways[-1], eager_start=True, needs_own_arrays=changed)


def _one_draw(buffer: Any) -> Any:
    return jax.ShapeDtypeStruct(buffer.shape[2:], buffer.dtype)
