"""A compiled function of one stored draw, run over a trace in blocks."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tracekit.budget import MIB
from tracekit.models.arguments import Arguments, Data, passing_changes_nothing, ways_to_pass
from tracekit.models.checks import may_fail, model_errors, warn_of_bad_data
from tracekit.models.compiling import compile_program, memory_of, runs_on_cpu
from tracekit.models.interface import (
    HostValues,
    Predictor,
    PyTree,
    Shape,
    Values,
    seed_words,
    seeded_key,
)
from tracekit.models.variables import dimensions, nbytes, storable
from tracekit.read.trace import view_of
from tracekit.schema import Variable

if TYPE_CHECKING:
    from tracekit.models.replay import Replay

_BLOCK_BYTES = 2 * MIB
_MAX_BLOCK_DRAWS = 1024
# A strip is the draws of the posterior that are read at once: a whole number of blocks.
_MAX_STRIP_BYTES = 8 * MIB
_STRIP_SHARE = 16  # A strip takes at most this fraction of the budget.
_STRIP_COPIES = 4  # the strip, and the three copies that the protocol allows a sink
_RESULT_COPIES = 2  # the block that is being computed, and the one that is being stored
_SIMULATED_COPIES = 4  # the single draws, their block, the block before, and NumPy's temporaries


class GroupOutline(NamedTuple):
    """What a program will produce, and the memory that it needs. It can be pickled."""

    variables: list[Variable]
    coords: dict[str, object]
    same_data: bool
    host_bytes: int


class ReplayProgram:
    """Computes some values at each stored draw.

    Its blocks are sized from the model alone, so the results do not depend on the budget.
    """

    def __init__(self, replay: "Replay", predictor: Predictor, budget: int, seed: int) -> None:
        self._replay, self._predictor, self._seed = replay, predictor, seed
        self._key, model = seeded_key(seed_words(seed)), replay.model
        longest_chain = int(np.argmax(replay.trace.chain_draws))
        first = {name: draws[0] for name, draws in replay.read(longest_chain, range(1)).items()}
        self._one_draw = jax.eval_shape(lambda same: same, first)
        *others, last = ways_to_pass(model.call)
        for arguments in others:
            with may_fail("Passing the model's arrays"):
                if passing_changes_nothing(model, arguments):
                    lowered, shapes = self._lower(arguments)
                    break
        else:
            lowered, shapes = self._lower(arguments := last)
        self.arguments, self._compiled = arguments, compile_program(lowered)
        warn_of_bad_data(model, arguments, dict(first))
        self.host_bytes = self._plan_reading(budget)
        """The memory that running the program takes."""
        if predictor.simulate:  # Only making a draw shows its shape.
            _, parameters = next(self._computed(longest_chain, 1))
            shapes = self._simulate(parameters, 0, spawn_key=())
            self._simulated_block = _draws_per_block(shapes)
            self.host_bytes += _SIMULATED_COPIES * self._simulated_block * nbytes(shapes)
        shape_of = {name: value.shape for name, value in shapes.items()}
        dims = dimensions(model, shape_of, self._stored_dims(shape_of))
        self.variables = [Variable(n, s.shape, s.dtype, dims[n]) for n, s in shapes.items()]

    def outline(self) -> GroupOutline:
        """Describe the group that the program's results would make."""
        sizes = {dim: n for v in self.variables for dim, n in zip(v.dims, v.shape, strict=True)}
        replay = self._replay
        return GroupOutline(
            self.variables, replay.coords(sizes), replay.has_stored_data, self.host_bytes
        )

    def of_chains(
        self, chains: range, advance: Callable[[int], None]
    ) -> Iterator[tuple[int, HostValues]]:
        """Yield every block of these chains with its chain, and report its bytes to `advance`."""
        for chain in chains:
            for block in self.blocks(chain, self._replay.trace.chain_draws[chain]):
                yield chain, block
                advance(nbytes(block))

    def blocks(self, chain: int, count: int) -> Iterator[HostValues]:
        """Yield the values at the first `count` draws of a chain. Arrays lead with the draw."""
        for draws, computed in self._computed(chain, count):
            if not self._predictor.simulate:
                yield computed
                continue
            for part in _split(draws, self._simulated_block):
                drawn = [self._simulate(computed, i - draws.start, (chain, i)) for i in part]
                yield {name: np.stack([one[name] for one in drawn]) for name in drawn[0]}

    def _computed(self, chain: int, count: int) -> Iterator[tuple[range, HostValues]]:
        """Yield the numbers of each block's draws, and what the compiled program gives there."""
        for span in _split(range(count), self._strip):
            strip = self._replay.read(chain, span)
            for draws in _split(span, self._block):
                size, latents = len(draws), {}
                for name, one in self._one_draw.items():
                    latents[name] = np.zeros((self._block, *one.shape), one.dtype)
                    latents[name][:size] = strip[name][draws.start - span.start :][:size]
                numbers = np.uint32(chain), np.uint32(draws.start), np.int32(size)
                with model_errors("Running the model"):
                    found = jax.device_get(self._compiled(latents, self._key, *numbers, self._data))
                yield draws, {name: values[:size] for name, values in found.items()}

    def _simulate(self, parameters: HostValues, row: int, spawn_key: Shape) -> HostValues:
        assert self._predictor.simulate
        seed = np.random.SeedSequence(self._seed, spawn_key=spawn_key)
        with model_errors("Drawing from the model"):
            return self._predictor.simulate({n: v[row] for n, v in parameters.items()}, seed)

    def _plan_reading(self, budget: int) -> int:
        """Choose the length of a strip, and return the memory that reading and computing take."""
        stored, memory = self._replay.latents.values(), memory_of(self._compiled)
        draw_bytes = sum(draws.size * draws.dtype.itemsize for draws in stored)
        fitting = min(_MAX_STRIP_BYTES, budget // _STRIP_SHARE) // max(draw_bytes, 1)
        self._strip = max(fitting // self._block, 1) * self._block
        return int(
            (memory.scratch if runs_on_cpu() else 0)
            + _RESULT_COPIES * memory.results
            + max(draws.reading_bytes for draws in stored)
            + _STRIP_COPIES * draw_bytes * min(self._strip, max(self._replay.trace.chain_draws))
        )

    def _stored_dims(self, shapes: Mapping[str, Shape]) -> dict[str, object]:
        """Return the dimensions that the run gave these sites' values or data."""
        trace, dims = self._replay.trace, dict[str, object]()
        for group, leading in (("posterior", 2), ("observed_data", 0)):
            stored = trace[group].data_vars if group in view_of(trace).own_groups else {}
            for name in filter(stored.__contains__, shapes):
                dims[name] = stored[name].dims[leading:][: len(shapes[name])]
        return dims

    def _lower(self, arguments: Arguments) -> tuple[jax.stages.Lowered, PyTree]:
        """Trace the program for a block. Also return the shapes of one draw's results."""
        self._data = jax.device_put(arguments.arrays())

        def at(latents: Values, key: jax.Array, data: Data) -> Values:
            values = self._predictor.compute(latents, arguments.with_arrays(data), key)
            return OrderedDict((name, storable(value)) for name, value in values.items())

        shapes = jax.eval_shape(at, self._one_draw, self._key, self._data)
        self._block = block = _draws_per_block((shapes, self._one_draw))

        def run(
            latents: Values,
            key: jax.Array,
            chain: jax.Array,
            first: jax.Array,
            count: jax.Array,
            data: Data,
        ) -> PyTree:
            # One draw at a time, so that the model's intermediates do not multiply.
            def add_draw(i: jax.Array, found: Values) -> Values:
                own = jax.random.fold_in(jax.random.fold_in(key, chain), first + i.astype("uint32"))
                values = at({name: draws[i] for name, draws in latents.items()}, own, data)
                return {name: found[name].at[i].set(values[name]) for name in found}

            empty = {name: jnp.zeros((block, *s.shape), s.dtype) for name, s in shapes.items()}
            return jax.lax.fori_loop(np.int32(0), count, add_draw, empty)

        latents = {
            name: jax.ShapeDtypeStruct((block, *one.shape), one.dtype)
            for name, one in self._one_draw.items()
        }
        numbers = np.uint32(0), np.uint32(0), np.int32(0)
        return jax.jit(run).lower(latents, self._key, *numbers, self._data), shapes


def _draws_per_block(one_draw: PyTree) -> int:
    """Return how many draws of this size make a block."""
    return min(max(_BLOCK_BYTES // max(nbytes(one_draw), 1), 1), _MAX_BLOCK_DRAWS)


def _split(draws: range, size: int) -> list[range]:
    """Split draws into consecutive ranges of at most `size`."""
    return [draws[first : first + size] for first in range(0, len(draws), size)]
