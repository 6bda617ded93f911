"""Running a compiled function of one draw over all of a trace's draws."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from tracekit.budget import MIB
from tracekit.errors import ModelError
from tracekit.format.schema import Variable
from tracekit.models.arguments import Call, PyTree
from tracekit.models.checks import model_errors
from tracekit.models.data_checks import check_data
from tracekit.models.data_flow import named_arrays
from tracekit.models.evaluate import Evaluator, draws_per_block
from tracekit.models.interface import (
    INVALID_PREFIX,
    HostValues,
    Predictor,
    Shape,
    Values,
    fixed_key,
)
from tracekit.models.matching import MatchedModel
from tracekit.models.observations import describe_nan, in_row
from tracekit.models.rounding import REMEDY, RoundingCheck, may_be_rounded
from tracekit.models.variables import nbytes
from tracekit.read.by_chain import ChainReader, bytes_to_read_by_chain

T = TypeVar("T")

# A strip is the draws of the posterior that are read at once: a whole number of blocks.
_MIN_STRIP_BYTES = 1 * MIB
_MAX_STRIP_BYTES = 8 * MIB
_MAX_READS_OF_A_CHUNK = 4  # Between those two sizes, a strip is no taller than this needs.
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
    """Computes some values at each of a replay's draws."""

    def __init__(
        self,
        replay: MatchedModel,
        predictor: Predictor,
        budget: int,
        seed: int,
        observed: Sequence[str] = (),
    ) -> None:
        """`observed` names the sites of which this computes the likelihood."""
        self._replay, self._predictor, self._seed, self._budget = replay, predictor, seed, budget
        longest_chain, model = int(np.argmax(replay.chain_draws)), replay.model
        one_draw = replay.read(longest_chain, range(1))
        first = {
            name: np.asarray(draws[0], jnp.result_type(float) if draws.dtype.kind == "f" else None)
            for name, draws in one_draw.items()
        }
        self._program = program = Evaluator(model, predictor.compute, first, seed)
        self.arguments = program.arguments
        terms = predictor.terms or predictor.compute
        flow = check_data(model, self.arguments, terms, first, observed)
        if observed and may_be_rounded(flow):
            self._check_rounding(first)
        program.compile()
        shapes: PyTree = _without_faults(program.shapes)
        self.host_bytes = self._plan_reading(budget)
        """The memory that running the program takes."""
        if predictor.simulate:  # Only making a draw shows its shape.
            parameters = program.run(one_draw, 1, longest_chain)
            self._refuse_meaningless_draws(parameters)
            shapes = self._simulate(_without_faults(parameters), 0, spawn_key=())
            self._simulated_block = draws_per_block(shapes)
            self.host_bytes += _SIMULATED_COPIES * self._simulated_block * nbytes(shapes)
        self.variables = replay.variables(shapes)

    def _check_rounding(self, draw: HostValues) -> None:
        """Raise if float32 is too coarse for the log likelihood at this draw."""

        def density(latents: Values, call: Call) -> jax.Array:
            terms = self._predictor.compute(latents, call, fixed_key()).values()
            return sum(map(jnp.sum, terms), jnp.zeros(()))

        data = jax.device_put(self.arguments.arrays())
        check = RoundingCheck(self._replay.model, self.arguments, density, draw, data)
        if (rounding := check.measure(draw)).matters(at_start=False):
            raise ModelError(f"{rounding}, so the log likelihood would be wrong. {REMEDY}")

    def outline(self) -> GroupOutline:
        """Describe the group that the program's results would make."""
        sizes = {dim: n for v in self.variables for dim, n in zip(v.dims, v.shape, strict=True)}
        replay = self._replay
        return GroupOutline(
            self.variables, replay.coords(sizes), replay.has_stored_data, self.host_bytes
        )

    def observed_data(self) -> list[Variable]:
        """Return the data of those of the results that are observed sites, with the same dims."""
        sites = self._replay.model.sites
        return [
            Variable(each.name, dims=each.dims, value=site.value)
            for each in self.variables
            if (site := sites[each.name]).kind == "observed" and np.shape(site.value) == each.shape
            if site.value is not None
        ]

    def of_chains(
        self, chains: range, advance: Callable[[int], None]
    ) -> Iterator[tuple[int, HostValues]]:
        """Yield every block of these chains with its chain, and report its bytes to `advance`."""
        counts = self._replay.chain_draws
        for chain, block in self.blocks(chains, counts):
            yield chain, block
            advance(nbytes(block))

    def blocks(self, chains: range, counts: Sequence[int]) -> Iterator[tuple[int, HostValues]]:
        """Yield each chain in turn with blocks of its values, which lead with the draw.

        `counts` has the number of draws to take of each of the trace's chains.
        """
        for chain, draws, computed in self._computed(chains, counts):
            if not self._predictor.simulate:
                yield chain, computed
                continue
            for part in _split(draws, self._simulated_block):
                drawn = [self._simulate(computed, i - draws.start, (chain, i)) for i in part]
                yield chain, {name: np.stack([one[name] for one in drawn]) for name in drawn[0]}

    def _computed(
        self, chains: range, counts: Sequence[int]
    ) -> Iterator[tuple[int, range, HostValues]]:
        """Yield the chain and the draws of each block, and what the program gives there."""
        for chain, span, strip in self._strips(chains, counts):
            for draws in _split(span, self._program.block):
                rows = slice(draws.start - span.start, draws.stop - span.start)
                latents = {name: values[rows] for name, values in strip.items()}
                computed = self._program.run(latents, len(draws), chain, draws.start)
                self._refuse_meaningless_draws(computed)
                yield chain, draws, _without_faults(computed)

    def _strips(
        self, chains: range, counts: Sequence[int]
    ) -> Iterator[tuple[int, range, HostValues]]:
        """Yield the chain and the draws of each strip, and the latent values there."""
        replay = self._replay
        with ChainReader(replay.latents, chains, counts, self._budget) as reader:
            for chain in chains:
                for span in _split(range(counts[chain]), self._strip):
                    strip = reader.read(chain, span)
                    yield chain, span, {name: replay.arrange(name, strip[name]) for name in strip}

    def _refuse_meaningless_draws(self, computed: HostValues) -> None:
        for name, rows in computed.items():
            if name.startswith(INVALID_PREFIX) and (rows >= 0).any():
                row = int(rows[rows >= 0].min())
                raise ModelError(
                    f"{name.removeprefix(INVALID_PREFIX)!r} cannot be drawn {in_row(row)}, where "
                    "the parameters of its distribution are NaN or out of range. "
                    f"{describe_nan(named_arrays(self._replay.model.data), row)}Correct that row "
                    "of the data, or drop it."
                )

    def _simulate(self, parameters: HostValues, row: int, spawn_key: Shape) -> HostValues:
        assert self._predictor.simulate
        seed = np.random.SeedSequence(self._seed, spawn_key=spawn_key)
        with model_errors("Drawing from the model"):
            return self._predictor.simulate({n: v[row] for n, v in parameters.items()}, seed)

    def _plan_reading(self, budget: int) -> int:
        """Choose the length of a strip, and return the memory that reading and computing take."""
        stored, program = self._replay.latents.values(), self._program
        draw_bytes = sum(draws.size * draws.dtype.itemsize for draws in stored)
        tallest = max((draws.chunks[1] for draws in stored), default=0)
        wanted = max(_MIN_STRIP_BYTES, tallest * draw_bytes // _MAX_READS_OF_A_CHUNK)
        fitting = min(wanted, _MAX_STRIP_BYTES, budget // _STRIP_SHARE) // max(draw_bytes, 1)
        self._strip = max(fitting // program.block, 1) * program.block
        return (
            program.scratch_bytes
            + _RESULT_COPIES * program.block * nbytes(program.shapes)
            + max((draws.reading_bytes for draws in stored), default=0)
            + bytes_to_read_by_chain(stored, budget)
            + _STRIP_COPIES * draw_bytes * min(self._strip, max(self._replay.chain_draws))
        )


def _without_faults(results: Mapping[str, T]) -> dict[str, T]:
    """Return a predictor's results, without its reports of invalid rows."""
    return {name: each for name, each in results.items() if not name.startswith(INVALID_PREFIX)}


def _split(draws: range, size: int) -> list[range]:
    """Split draws into consecutive ranges of at most `size`."""
    return [draws[first : first + size] for first in range(0, len(draws), size)]
