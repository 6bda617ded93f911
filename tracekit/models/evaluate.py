"""The one way in which a model is run at stored draws."""

from collections import OrderedDict
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from tracekit.budget import MIB
from tracekit.models.arguments import Arguments, Call, Data, PyTree
from tracekit.models.checks import model_errors
from tracekit.models.compiling import compile_for_few_runs, compile_program, memory_of, runs_on_cpu
from tracekit.models.interface import HostValues, Model, Values, seed_words, seeded_key
from tracekit.models.jax_private import SplitProgram
from tracekit.models.passing import with_most_passed
from tracekit.models.preparation import own_copy
from tracekit.models.variables import nbytes, storable

_BLOCK_BYTES = 2 * MIB
_MAX_BLOCK_DRAWS = 1024


class Evaluator:
    """A function of one draw, compiled to run over any number of draws, a block at a time.

    It is traced when it is made, so later changes to the model do not reach it. Its blocks are
    sized from the model alone, so the results do not depend on the budget.

    Args:
        model: The model, of which this passes as many arrays as it can take unchanged.
        compute: Takes one draw of the latent sites, the model's call and a random key.
        one_draw: The shapes of one draw of the latent sites.
        seed: With a draw's chain and number, it fixes the random key.
        arguments: Which arrays to pass, if that is known already.
    """

    def __init__(
        self,
        model: Model,
        compute: Callable[[Values, Call, jax.Array], Values],
        one_draw: PyTree,
        seed: int = 0,
        arguments: Arguments | None = None,
    ) -> None:
        self._compute, self._one_draw = compute, jax.eval_shape(lambda same: same, one_draw)
        self._key = seeded_key(seed_words(seed))
        if arguments:
            self._trace(arguments)
        else:
            with_most_passed(model, self._trace)

    @property
    def random_names(self) -> list[str]:
        """The results that depend on the random key."""
        is_random = SplitProgram.of(self._traced.jaxpr).is_random
        return [name for name, flag in zip(self.shapes, is_random, strict=False) if flag]

    def compile(self, draws: int | None = None) -> None:
        """Get ready to run. If it will run at only so many draws, it may be left unoptimised."""
        program = self._program
        self._compiled = compile_for_few_runs(program, draws) if draws else compile_program(program)
        self.scratch_bytes = memory_of(self._compiled).scratch if runs_on_cpu() else 0
        """The host's memory for intermediates."""

    def run(self, latents: HostValues, count: int, chain: int = 0, first: int = 0) -> HostValues:
        """Compute `count` draws. `chain` and `first` say which they are, for their random keys."""
        blocks = [
            self._run_block(
                {name: values[at : at + self.block] for name, values in latents.items()},
                count=min(self.block, count - at),
                chain=chain,
                first=first + at,
            )
            for at in range(0, count, self.block)
        ]
        if len(blocks) == 1:
            return blocks[0]
        return {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}

    def _run_block(self, latents: HostValues, count: int, chain: int, first: int) -> HostValues:
        padded = {}
        for name, one in self._one_draw.items():
            padded[name] = np.zeros((self.block, *one.shape), one.dtype)
            padded[name][:count] = latents[name]
        numbers = np.uint32(chain), np.uint32(first), np.int32(count)
        with model_errors("Running the model"):
            found = jax.device_get(self._compiled(padded, self._key, *numbers, self._data))
        return {name: values[:count] for name, values in found.items()}

    def _trace(self, arguments: Arguments) -> None:
        """Trace the function for one draw, and then for a block."""

        def at(key: jax.Array, latents: Values, data: Data) -> Values:
            values = self._compute(latents, arguments.with_arrays(data), key)
            return OrderedDict((name, storable(value)) for name, value in values.items())

        arrays = [a if isinstance(a, jax.Array) else own_copy(a) for a in arguments.arrays()]
        self.arguments, self._data = arguments, arrays
        self._at = jax.jit(at)
        self._traced = self._at.trace(self._key, self._one_draw, self._data)
        self.shapes: Values = self._traced.out_info
        """The shapes of one draw's results."""
        self.block = draws_per_block((self.shapes, self._one_draw))
        self._program = self._trace_block()

    def _trace_block(self) -> jax.stages.Traced:
        block = self.block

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
                values = self._at(own, {name: draws[i] for name, draws in latents.items()}, data)
                return {name: found[name].at[i].set(values[name]) for name in found}

            empty = {name: jnp.zeros((block, *s.shape), s.dtype) for name, s in self.shapes.items()}
            return jax.lax.fori_loop(np.int32(0), count, add_draw, empty)

        latents = {
            name: jax.ShapeDtypeStruct((block, *one.shape), one.dtype)
            for name, one in self._one_draw.items()
        }
        numbers = np.uint32(0), np.uint32(0), np.int32(0)
        return jax.jit(run).trace(latents, self._key, *numbers, self._data)


def draws_per_block(one_draw: PyTree) -> int:
    """Return how many draws of this size make a block."""
    return min(max(_BLOCK_BYTES // max(nbytes(one_draw), 1), 1), _MAX_BLOCK_DRAWS)
