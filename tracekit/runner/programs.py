"""The compiled programs of a run: start chains, advance them, and turn positions into draws.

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

from tracekit.runner.arguments import Arguments, ways_to_pass
from tracekit.runner.compiling import compile_program
from tracekit.runner.kernels import (
    copy_kernel,
    transition_stats,
    tree_depth_limits,
)
from tracekit.runner.problem import Problem
from tracekit.runner.states import check_is_arrays
from tracekit.runner.values import Values, nbytes
from tracekit.sizes import MIB

_POSITION_BYTES = 2 * MIB
_BLOCK_BYTES = 1 * MIB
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


class Programs:
    """Traces on creation, so that a model's errors show before any time goes into compiling."""

    def __init__(self, problem: Problem, arguments: Arguments, *, eager_start: bool) -> None:
        self._problem, self.arguments = problem, arguments
        self._kernel = copy_kernel(problem.kernel)
        self._vectorized = problem.request.settings.vectorized
        self._over_chains: Any = jax.vmap if self._vectorized else lambda function: function
        self.data = jax.device_put(arguments.arrays())
        self.device = problem.key.device
        self.depth_limits = tree_depth_limits(self._kernel)
        chains = problem.request.settings.chain_groups[0]
        self._width = len(chains)
        with problem.params_held():
            if eager_start:
                self._start: Any = None
                state = jax.eval_shape(lambda same: same, self.start(chains))
            else:
                self._start = jax.jit(self._start_chains).lower(
                    *self._start_inputs(chains), self.data
                )
                state = self._start.out_info
            self.state = state
            """The shapes of the state of one group of chains."""
            self.state_bytes = sum(map(nbytes, jax.tree.leaves(state)))
            size = sum(map(nbytes, jax.tree.leaves(self._position(state)))) + 64 * self._width
            self.capacity = min(max(_POSITION_BYTES // size, 1), _MOST_POSITIONS)
            limits = Limits(*[np.int32(0)] * len(Limits._fields))
            inputs = (state, limits, self.data)
            # The state is not donated: it is what gets committed if this call fails.
            traced = jax.jit(self._advance_chains).trace(*inputs)
            if len(traced.jaxpr.in_avals) > len(jax.tree.leaves(inputs)):
                raise TypeError("the kernel kept a traced value from its init")
            self._advance: Any = traced.lower()
            _, self._positions, stride = self._advance.out_info
            self.stats = jax.tree.map(_one_draw, stride.stats)
            self.position = jax.tree.map(_one_draw, self._positions)
            self.values = Values(problem, self._kernel, arguments, state, self.position)
            self.likelihoods: dict[str, Any] = {}
            """The shapes of the log likelihoods that are to be stored."""
            if problem.request.settings.log_likelihood:
                terms = self.values.log_likelihoods
                self.likelihoods = jax.eval_shape(terms, self.position, self.data)

    def compile(self, names: Sequence[str]) -> None:
        """Compile what it takes to store the values with these names."""
        self._start = self._start and compile_program(self._start)
        self._advance = compile_program(self._advance)
        self._names, self.block = names, self.capacity
        self._recorders: list[tuple[str, Any]] = []
        at = functools.partial(self.values.at, key=self._problem.key)
        batches: list[tuple[str, Any, dict[str, Any]]] = [
            ("posterior", at, {name: self.values.shapes[name] for name in batch})
            for batch in self.values.batches(names)
        ]
        if self.likelihoods:
            batches.append(("log_likelihood", self.values.log_likelihoods, self.likelihoods))
        for group, compute, shapes in batches:
            size = self._width * sum(map(nbytes, shapes.values()))
            block = min(max(_BLOCK_BYTES // max(size, 1), 1), self.capacity)
            lowered = self._lower_recorder(compute, shapes, block)
            self._recorders.append((group, compile_program(lowered)))
            self.block = min(self.block, block)

    def host_bytes(self) -> int:
        """The memory that computing takes. An accelerator's own is not the host's."""
        on_cpu = self.device.platform == "cpu"
        programs = [self._advance] * on_cpu + [recorder for _, recorder in self._recorders]
        sizes = [memory for program in programs if (memory := program.memory_analysis())]
        # One program runs at a time, but the results of all are held together.
        scratch = max((size.temp_size_in_bytes for size in sizes if on_cpu), default=0)
        return int(scratch + sum(size.output_size_in_bytes for size in sizes))

    def start(self, chains: range) -> Any:
        numbers, given = self._start_inputs(chains)
        if self._start is not None:
            return self._start(numbers, given, self.data)
        call = self.arguments.with_arrays(self.data)
        with self._problem.params_held():
            states = [
                self._problem.start(self._kernel, c, self._problem.initial_values(c), call)
                for c in chains
            ]
        check_is_arrays(self._kernel, states[0])
        join = jnp.stack if self._vectorized else lambda leaves: jnp.array(leaves[0])
        return jax.tree.map(lambda *leaves: join(leaves), *states)

    def first_position(self, state: Any) -> Any:
        """That of the group's first chain, on the host."""
        position = jax.device_get(self._position(state))
        return jax.tree.map(lambda leaf: leaf[0], position) if self._vectorized else position

    def advance(self, state: Any, limits: Limits) -> tuple[Any, Any, Stride]:
        """The new state and the kept positions, on the device, and the rest on the host."""
        state, positions, stride = self._advance(state, Limits(*map(np.int32, limits)), self.data)
        return state, positions, jax.device_get(stride)

    def record(self, positions: Any, first: int, count: int) -> dict[str, dict[str, Any]]:
        """By group, the values at `count` of the kept positions, at most `block`, on the host."""
        groups: dict[str, dict[str, Any]] = {"posterior": {}, "log_likelihood": {}}
        for group, recorder in self._recorders:
            groups[group] |= recorder(positions, np.int32(first), np.int32(count), self.data)
        groups["posterior"] = {name: groups["posterior"][name] for name in self._names}
        return {
            group: {name: np.asarray(values)[:, :count] for name, values in draws.items()}
            for group, draws in groups.items()
        }

    def _lower_recorder(self, compute: Any, shapes: dict[str, Any], block: int) -> Any:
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

        with self._problem.params_held():
            return jax.jit(record).lower(self._positions, np.int32(0), np.int32(0), self.data)

    def _start_inputs(self, chains: range) -> tuple[Any, Any]:
        each = [(np.uint32(chain), self._problem.initial_values(chain)) for chain in chains]
        stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *each)
        return stacked if self._vectorized else each[0]

    def _start_chains(self, numbers: Any, given: Any, data: Any) -> Any:
        call = self.arguments.with_arrays(data)
        start = functools.partial(self._problem.start, self._kernel, call=call)
        return self._over_chains(start)(numbers, given)

    def _advance_chains(self, state: Any, limits: Limits, data: Any) -> tuple[Any, Any, Stride]:
        call = self.arguments.with_arrays(data)
        depth_limit = None if self.depth_limits is None else limits.tree_depth

        def transition(before: Any) -> tuple[Any, dict[str, Any]]:
            after = self._kernel.sample(before, *call)
            return after, transition_stats(before, after, depth_limit)

        def unfinished(carry: tuple[Any, Any, Stride]) -> Any:
            done = carry[2]
            room = (done.kept < self.capacity) & (done.work < limits.work)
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

        def buffers(tree: Any) -> Any:
            one = (lambda leaf: leaf[0]) if self._vectorized else jnp.asarray
            return jax.tree.map(lambda leaf: self._buffer(one(leaf), self.capacity), tree)

        stats = self._over_chains(lambda one: transition_stats(one, one, depth_limit))(state)
        zero, zeros = jnp.zeros((), "int32"), jnp.zeros(self._width, "int32")
        nothing = Stride(limits.first, zero, zero, zeros, zeros, zeros * 0.0, buffers(stats))
        return lax.while_loop(unfinished, step, (state, buffers(self._position(state)), nothing))

    def _position(self, state: Any) -> Any:
        return getattr(state, self._kernel.sample_field)

    def _buffer(self, like: Any, draws: int) -> Any:
        return jnp.zeros((self._width, draws, *like.shape), like.dtype)

    def _store(self, buffers: Any, slot: Any, values: Any) -> Any:
        def store(buffer: Any, value: Any) -> Any:
            value = jnp.reshape(value, (self._width, *buffer.shape[2:])).astype(buffer.dtype)
            return lax.dynamic_update_index_in_dim(buffer, value, slot, axis=1)

        return jax.tree.map(store, buffers, values)


def trace_programs(problem: Problem) -> Programs:
    """The programs for the first way of passing the data that the model can take."""
    ways = list(ways_to_pass(problem.request.args, problem.request.kwargs))
    for arguments in ways:
        try:
            return Programs(problem, arguments, eager_start=False)
        except Exception:
            continue
    # As NumPyro itself runs it: some kernels keep values from `init` that must be concrete.
    return Programs(problem, ways[-1], eager_start=True)


def _one_draw(buffer: Any) -> Any:
    return jax.ShapeDtypeStruct(buffer.shape[2:], buffer.dtype)
