"""A compiled function of one stored draw, run over a trace in blocks."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tracekit.budget import MIB
from tracekit.models.arguments import Arguments, ways_to_pass
from tracekit.models.compiling import compile_program, preparing
from tracekit.models.faults import model_errors
from tracekit.models.indexes import warn_of_bad_indexes
from tracekit.models.narrowing import passing_changes_nothing, warn_of_wrapped_integers
from tracekit.models.numpyro import Draw, seed_words, seeded_key
from tracekit.read.trace import view_of
from tracekit.samplers.contents import dimensions
from tracekit.samplers.values import nbytes, storable
from tracekit.schema import Variable

if TYPE_CHECKING:
    from tracekit.models.replay import Replay

_BLOCK_BYTES = 2 * MIB
_MOST_DRAWS = 1024
_READ_BYTES = 8 * MIB
_SIMULATED_COPIES = 4  # the single draws, their block, the block before, and NumPy's temporaries

AtOneDraw = Callable[[Any, Any, Any], dict[str, Any]]
"""From the latent sites' values, the model's arguments and a key, to values by name."""

_Block = tuple[range, dict[str, Any]]
"""The numbers of some draws of a chain, and values by name that lead with the draw."""


class GroupOutline(NamedTuple):
    variables: list[Variable]
    coords: dict[str, Any]
    same_data: bool
    host_bytes: int


class Program:
    """Its blocks are sized from the model alone, so the budget changes no bit of a result."""

    def __init__(
        self,
        replay: "Replay",
        at_one_draw: AtOneDraw,
        budget: int,
        seed: int,
        simulator: Draw | None = None,
    ) -> None:
        """A `simulator` takes the results of `at_one_draw` to the final ones, outside JAX."""
        self._replay, self._at_one_draw = replay, at_one_draw
        self._seed, self._simulator = seed, simulator
        problem = replay.problem
        self._one = {
            name: jax.ShapeDtypeStruct(
                problem.sites[name].shape, jax.dtypes.canonicalize_dtype(draws.dtype)
            )
            for name, draws in replay.latents.items()
        }
        with preparing(), model_errors("Preparing the model"), problem.params_held():
            self._key = seeded_key(seed_words(seed))
            *others, last = ways_to_pass(problem.request.args, problem.request.kwargs)
            for arguments in others:
                with contextlib.suppress(Exception):
                    if passing_changes_nothing(problem, arguments):
                        lowered, shapes = self._lower(arguments)
                        break
            else:
                lowered, shapes = self._lower(arguments := last)
            self.arguments = arguments
            self._compiled = compile_program(lowered)
            warn_of_wrapped_integers(problem)
            first = replay.read(replay.longest_chain, range(1))
            latents = {name: first[name].reshape(one.shape) for name, one in self._one.items()}
            warn_of_bad_indexes(problem, arguments, latents)
        draw = sum(draws.size * draws.dtype.itemsize for draws in replay.latents.values())
        self._strip = max(min(_READ_BYTES, budget // 16) // max(draw, 1) // self._block, 1)
        self._strip *= self._block
        memory = self._compiled.memory_analysis()
        on_cpu = problem.key.device.platform == "cpu"
        # Two blocks of results, and a strip of the posterior with the sink's copies of it.
        self.host_bytes = int(
            on_cpu * memory.temp_size_in_bytes
            + 2 * memory.output_size_in_bytes
            + max(draws.reading_bytes for draws in replay.latents.values())
            + 4 * draw * min(self._strip, max(replay.trace.chain_draws))
        )
        if simulator is not None:
            shapes = self._simulated_shapes(simulator)
            size = sum(map(nbytes, shapes.values()))
            self._simulated_block = min(max(_BLOCK_BYTES // max(size, 1), 1), _MOST_DRAWS)
            self.host_bytes += _SIMULATED_COPIES * self._simulated_block * size
        dims = dimensions(problem, {n: s.shape for n, s in shapes.items()}, self._dims(shapes))
        self.variables = [Variable(n, s.shape, s.dtype, dims[n]) for n, s in shapes.items()]

    def outline(self) -> GroupOutline:
        sizes = {dim: n for v in self.variables for dim, n in zip(v.dims, v.shape, strict=True)}
        replay = self._replay
        return GroupOutline(
            self.variables, replay.coords(sizes), replay.has_stored_data, self.host_bytes
        )

    def of_chains(
        self, chains: range, advance: Callable[[int], None]
    ) -> Iterator[tuple[int, dict[str, Any]]]:
        for chain in chains:
            for block in self.blocks(chain, self._replay.trace.chain_draws[chain], advance):
                yield chain, block

    def blocks(
        self, chain: int, count: int, advance: Callable[[int], None] = lambda _: None
    ) -> Iterator[dict[str, Any]]:
        """The values at the first `count` draws of a chain, on the host."""
        blocks = self._computed(chain, count)
        if self._simulator is not None:
            blocks = self._simulated(self._simulator, chain, blocks)
        for _, block in blocks:
            yield block
            advance(sum(values.nbytes for values in block.values()))

    def _computed(self, chain: int, count: int) -> Iterator[_Block]:
        for start in range(0, count, self._strip):
            span = range(start, min(start + self._strip, count))
            strip = self._replay.read(chain, span)
            for first in range(0, len(span), self._block):
                draws = span[first : first + self._block]
                size = len(draws)
                latents = {n: self._padded(n, v[first : first + size]) for n, v in strip.items()}
                numbers = np.uint32(chain), np.uint32(draws.start), np.int32(size)
                with model_errors("Running the model"):
                    found = jax.device_get(self._compiled(latents, self._key, *numbers, self._data))
                yield draws, {name: values[:size] for name, values in found.items()}

    def _simulated(self, simulator: Draw, chain: int, blocks: Iterator[_Block]) -> Iterator[_Block]:
        for draws, parameters in blocks:
            for first in range(0, len(draws), self._simulated_block):
                part = draws[first : first + self._simulated_block]
                with model_errors("Drawing from the model"):
                    drawn = [
                        simulator(
                            {
                                name: values[draw - draws.start]
                                for name, values in parameters.items()
                            },
                            np.random.SeedSequence(self._seed, spawn_key=(chain, draw)),
                        )
                        for draw in part
                    ]
                    block = {name: np.stack([one[name] for one in drawn]) for name in drawn[0]}
                yield part, block

    def _simulated_shapes(self, simulator: Draw) -> dict[str, Any]:
        """Only making a draw shows its shape."""
        _, parameters = next(self._computed(self._replay.longest_chain, 1))
        with model_errors("Drawing from the model"):
            first = {name: values[0] for name, values in parameters.items()}
            return simulator(first, np.random.SeedSequence(self._seed))

    def _padded(self, name: str, values: Any) -> Any:
        block = np.zeros((self._block, math.prod(self._one[name].shape)), self._one[name].dtype)
        block[: len(values)] = values
        return block.reshape(self._block, *self._one[name].shape)

    def _dims(self, shapes: Mapping[str, Any]) -> dict[str, Any]:
        """Those that the run gave a site's data or values, as far as they go."""
        trace, dims = self._replay.trace, {}
        for group, skipped in (("posterior", 2), ("observed_data", 0)):
            for name, variable in (
                trace[group].items() if group in view_of(trace).own_groups else ()
            ):
                if (shape := shapes.get(str(name))) is not None:
                    dims[str(name)] = variable.dims[skipped:][: shape.ndim]
        return dims

    def _lower(self, arguments: Arguments) -> tuple[Any, dict[str, Any]]:
        self._data = jax.device_put(arguments.arrays())
        order: list[str] = []

        def at(latents: Any, key: Any, data: Any) -> dict[str, Any]:
            values = self._at_one_draw(latents, arguments.with_arrays(data), key)
            order[:] = values
            return {name: storable(value) for name, value in values.items()}

        shapes = jax.eval_shape(at, self._one, self._key, self._data)
        size = sum(map(nbytes, [*shapes.values(), *self._one.values()]))
        block = self._block = min(max(_BLOCK_BYTES // max(size, 1), 1), _MOST_DRAWS)

        def run(latents: Any, key: Any, chain: Any, first: Any, count: Any, data: Any) -> Any:
            # Draw by draw, so that the model's intermediates do not multiply.
            def one(i: Any, found: Any) -> Any:
                own = jax.random.fold_in(jax.random.fold_in(key, chain), first + i.astype("uint32"))
                values = at(jax.tree.map(lambda leaf: leaf[i], latents), own, data)
                return {name: found[name].at[i].set(values[name]) for name in found}

            empty = {name: jnp.zeros((block, *s.shape), s.dtype) for name, s in shapes.items()}
            return lax.fori_loop(np.int32(0), count, one, empty)

        blocks = {n: jax.ShapeDtypeStruct((block, *s.shape), s.dtype) for n, s in self._one.items()}
        numbers = np.uint32(0), np.uint32(0), np.int32(0)
        lowered = jax.jit(run).lower(blocks, self._key, *numbers, self._data)
        return lowered, {name: shapes[name] for name in order}
