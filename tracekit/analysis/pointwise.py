"""Leave-one-out for each observation, from a log likelihood that is never held whole."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tracekit.budget import MIB, budget_too_small
from tracekit.errors import InputError
from tracekit.format.arrays import Region, split_region
from tracekit.format.chunks import Shape, shards_of
from tracekit.machine import cores
from tracekit.models.call import ModelCall
from tracekit.read.trace import Trace, view_of
from tracekit.validation import listing, suggestion

_GROUP = "log_likelihood"
_STRIP_BYTES = 4 * MIB
_THREAD_BYTES = 4 * MIB


class Observations(NamedTuple):
    name: str
    shape: Shape
    dims: tuple[str, ...]
    coords: Mapping[Any, Any]
    tile: Shape
    """The smallest box that is worth asking for."""


@dataclass(frozen=True)
class Matrix:
    """A log likelihood that is read, or computed, a box of observations at a time."""

    observations: Observations
    strips: Callable[[Region], Iterator[Any]]
    """All the draws of a box, as (draw, observation) arrays."""
    host_bytes: int
    budget: int

    def pointwise(self, within: Region, tail: int, advance: Callable[[int], None]) -> Any:
        """Each observation's elpd, lppd and Pareto k.

        It takes as many at a time as a quarter of the budget holds the tails of.
        """
        from tracekit.diagnostics.psis import Tails

        budget, shape, tile = self.budget, self.observations.shape, self.observations.tile
        each, least = 16 * (tail + 4), self.host_bytes + _THREAD_BYTES + MIB
        if budget < least + each:
            why = "the log likelihood needs room to pass through"
            raise budget_too_small(budget, least + each, why)
        threads = min(1 + (budget - least) // 4 // _THREAD_BYTES, cores())
        room = min(budget - least - (threads - 1) * _THREAD_BYTES, max(budget // 4, each)) // each
        tile = tile if math.prod(tile) <= room else (1,) * len(shape)
        found = np.empty((3, *(axis.stop - axis.start for axis in within)))
        with ThreadPoolExecutor(threads, "tracekit-loo") as pool:
            for overlap in split_region(within, shards_of(shape, tile, 1, room)):
                into = found[(slice(None), *overlap.in_region)]
                size = into[0].size
                step = max(math.ceil(size / threads), 1024)
                shares = [slice(start, min(start + step, size)) for start in range(0, size, step)]
                tails = [Tails(share.stop - share.start, tail) for share in shares]
                for strip in self.strips(overlap.in_array):
                    list(pool.map(Tails.add, tails, [strip[:, share] for share in shares]))
                    advance(8 * strip.size)
                into[...] = np.hstack(list(pool.map(Tails.finish, tails))).reshape(into.shape)
                del tails
        return found


@contextlib.contextmanager
def matrix_of(
    trace: Trace, call: ModelCall | None, var_name: str | None, budget: int
) -> Iterator[Matrix]:
    """From the model, or without one, from the stored group."""
    if call is None:
        yield _stored(trace, var_name, budget)
    else:
        with call.replaying(trace) as replay:
            yield _computed(replay, var_name, budget)


def _stored(trace: Trace, var_name: str | None, budget: int) -> Matrix:
    if _GROUP not in trace.groups:
        raise InputError(
            "The trace has no log_likelihood group. Pass the model and its arguments to loo, "
            "or store the group with tracekit.log_likelihood."
        )
    variables = view_of(trace).variables(_GROUP)
    draws = variables[name := _choose(var_name, list(variables))]
    if draws.count != trace.draws:
        raise InputError(
            f"The log likelihood has {draws.count:,} draws and the posterior {trace.draws:,}. "
            "Call tracekit.log_likelihood again, or pass the model to loo."
        )
    strip_bytes = min(_STRIP_BYTES, budget // 16)

    def strips(region: Region) -> Iterator[Any]:
        size = math.prod(axis.stop - axis.start for axis in region) * draws.dtype.itemsize
        for chain, span in draws.strips(strip_bytes // size):
            yield draws.read(range(chain, chain + 1), span, region)[0]

    dims = tuple(map(str, trace[_GROUP][name].dims[2:]))
    coords = {dim: trace[_GROUP].indexes[dim] for dim in dims}
    observations = Observations(name, draws.shape, dims, coords, draws.chunks[2:])
    return Matrix(observations, strips, 5 * strip_bytes + draws.reading_bytes, budget)


def _computed(replay: Any, var_name: str | None, budget: int) -> Matrix:
    name = _choose(var_name, replay.observed)
    program = replay.log_likelihood([name], budget)
    (variable,) = program.variables

    def strips(region: Region) -> Iterator[Any]:
        for chain in range(replay.trace.chains):
            for block in program.blocks(chain, replay.trace.draws):
                yield block[name][(slice(None), *region)].reshape(len(block[name]), -1)

    tile = (1,) * len(variable.shape)
    coords = program.outline().coords
    observations = Observations(name, variable.shape, variable.dims, coords, tile)
    return Matrix(observations, strips, program.host_bytes, budget)


def _choose(name: str | None, known: list[str]) -> str:
    if name is None and len(known) != 1:
        raise InputError(f"The observed sites are {listing(known)}. Choose one with var_name.")
    if name is not None and name not in known:
        raise InputError(f"var_name is {name!r}, which is not observed. {suggestion(name, known)}")
    return name or known[0]
