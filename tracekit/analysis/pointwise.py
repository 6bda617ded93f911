"""Leave-one-out results for each observation, from a log likelihood that is never held whole."""

import contextlib
import functools
import itertools
import math
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from tracekit.analysis.context import split_along_chunks
from tracekit.budget import FLOAT64_BYTES, MIB, Budget
from tracekit.diagnostics.psis import RatioTails, bytes_per_observation
from tracekit.errors import InputError
from tracekit.format.arrays import Region, region_shape, region_size, whole
from tracekit.format.chunks import Shape
from tracekit.machine import cores
from tracekit.models.frontends import ModelCall
from tracekit.read.by_chain import ChainReader, bytes_to_read_by_chain
from tracekit.read.draws import Draws
from tracekit.read.view import TraceView
from tracekit.validation import listing, suggestion

if TYPE_CHECKING:
    from tracekit.models.replay import Replay

_GROUP = "log_likelihood"

# A strip is some consecutive draws of the observations that are being worked on.
_MAX_STRIP_BYTES = 4 * MIB
_STRIP_SHARE = 16  # A strip takes at most this fraction of the budget.
_STRIP_COPIES = 5  # the one in use, the next, and the three copies that the protocol allows a sink
_THREAD_BYTES = 4 * MIB  # `RatioTails` has up to 16 temporaries of 256 KiB at a time.
_OVERHEAD_BYTES = 1 * MIB  # an allowance for Python's own objects
_TAILS_SHARE = 4  # The tails take this fraction of the budget, and further threads as much.
_MIN_OBSERVATIONS_PER_THREAD = 1024
_MAX_RUNS_OF_THE_MODEL = 4  # Beyond that, a temporary file is quicker.
_SHARE_OF_DISK = 0.5  # the most of the free space that this file takes


@dataclass(frozen=True)
class Observations:
    """The name, shape and labels of an observed site."""

    name: str
    shape: Shape
    dims: tuple[str, ...]
    coords: Mapping[str, Any]
    chunk: Shape
    """The shape of the smallest region that is worth reading."""
    masked: np.ndarray | None
    """The flat positions of the observations that the model masks, or None if that is unknown."""
    members: "Observations | None" = None
    """If these are groups, the observations in them."""

    def label(self, position: int) -> str:
        """Return a name such as "y[Oslo, 3]" for the observation at a flat position."""
        labels = [
            str(
                np.asarray(labels)[place] if (labels := self.coords.get(dim)) is not None else place
            )
            for dim, place in zip(self.dims, np.unravel_index(position, self.shape), strict=True)
        ]
        return f"{self.name}[{', '.join(labels)}]" if labels else self.name


Strips: TypeAlias = Callable[[Sequence[Region]], Iterator[Iterator[np.ndarray]]]


@dataclass(frozen=True)
class LogLikelihood:
    """One site's log likelihood, which is read or computed for a region of it at a time."""

    observations: Observations
    strips: Strips
    """Yields for each region in turn all of its draws, as (draw, observation) arrays."""
    budget: Budget
    """What `strips` needs is already reserved in it."""
    has_scores: bool = False
    """Whether each strip is stacked on the scores of its predictions, for LOO-PIT."""

    def whole_draws(self) -> Iterator[np.ndarray]:
        """Yield strips of all the observations."""
        for strips in self.strips([whole(self.observations.shape)]):
            yield from strips

    def pointwise_loo(
        self, within: Region, tail: int, advance: Callable[[int], None]
    ) -> Iterator[tuple[Region, np.ndarray]]:
        """Yield parts of a region, each with its results of `RatioTails` on a first axis.

        A part has as many observations as the budget allows, and takes one pass over the draws.
        """
        threads, max_size = self._plan(tail)
        shape, chunk = self.observations.shape, self.observations.chunk
        regions = list(split_along_chunks(within, shape, chunk, max_size))
        with ThreadPoolExecutor(threads, "tracekit-loo") as pool:
            for region, strips in zip(regions, self.strips(regions), strict=True):
                size = region_size(region)
                step = max(math.ceil(size / threads), _MIN_OBSERVATIONS_PER_THREAD)
                shares = [slice(start, min(start + step, size)) for start in range(0, size, step)]
                tails = [
                    RatioTails(s.stop - s.start, tail, has_scores=self.has_scores) for s in shares
                ]
                for strip in strips:
                    layers = strip if self.has_scores else strip[None]
                    self._require_finite(layers[0], region)
                    parts = ([layer[:, share] for share in shares] for layer in layers)
                    list(pool.map(RatioTails.add, tails, *parts))
                    advance(layers[0].size * FLOAT64_BYTES)
                results = np.hstack(list(pool.map(RatioTails.finish, tails)))
                del tails  # before the next part's are allocated
                yield region, results.reshape(-1, *region_shape(region))

    def _require_finite(self, strip: np.ndarray, region: Region) -> None:
        """Raise for the first observation whose log likelihood is not finite in a strip."""
        if (is_finite := np.isfinite(strip)).all():
            return
        column = int(is_finite.all(axis=0).argmin())
        value, own = strip[is_finite[:, column].argmin(), column], self.observations
        within = np.unravel_index(column, region_shape(region))
        places = [axis.start + int(at) for axis, at in zip(region, within, strict=True)]
        name = own.label(int(np.ravel_multi_index(places, own.shape)) if places else 0)
        raise InputError(
            f"The log likelihood of {name!r} is {value} at one draw or more, so LOO has no value. "
            "Check that observation and its predictors, or mask it."
        )

    def _plan(self, tail: int) -> tuple[int, int]:
        """Return how many threads to use, and how many observations to take in one pass."""
        each = bytes_per_observation(tail, has_scores=self.has_scores)
        budget = self.budget.reserve(_THREAD_BYTES + _OVERHEAD_BYTES, "smoothing")
        budget.reserve(each).check()
        threads, budget = budget.grow(1, _THREAD_BYTES, share=1 / _TAILS_SHARE, most=cores())
        most = budget.total // _TAILS_SHARE // each
        return threads, budget.reserve(each).grow(1, each, most=most)[0]


@contextlib.contextmanager
def open_log_likelihood(
    view: TraceView,
    call: ModelCall | None,
    var_name: str | None,
    budget: Budget,
    *,
    held_out: bool = False,
) -> Iterator[LogLikelihood]:
    """Yield the log likelihood that a model computes or, without one, that the trace stores.

    Unless the data are `held_out`, the model must be the one that was fitted.
    """
    if call is None:
        yield _from_trace(view, var_name, budget)
    else:
        from tracekit.models.replay import replaying

        build = functools.partial(_from_model, var_name=var_name, budget=budget, held_out=held_out)
        with replaying(view, call, build) as found:
            yield found


def stored_strips(
    view: TraceView, variables: Mapping[str, Draws], budget: Budget
) -> tuple[Callable[[Region], Iterator[dict[str, np.ndarray]]], Budget]:
    """Return what reads a region of some variables of one shape, and the budget that is left.

    It yields strips as (draw, element), one chain after another.
    """
    for name, draws in variables.items():
        if draws.count != view.draws:
            raise InputError(
                f"{draws.array.group} has {draws.count:,} draws of {name!r} and the posterior "
                f"{view.draws:,}. Store that group again, or pass the model to loo."
            )
    first = next(iter(variables.values()))
    strip_bytes = min(_MAX_STRIP_BYTES, budget.total // _STRIP_SHARE)

    def strips(region: Region) -> Iterator[dict[str, np.ndarray]]:
        draw_bytes = max(region_size(region) * first.dtype.itemsize, 1)
        chains, counts = range(first.chains), [first.count] * first.chains
        with ChainReader(variables, chains, counts, budget.total, region) as reader:
            for chain, span in itertools.product(chains, first.spans(strip_bytes // draw_bytes)):
                yield reader.read(chain, span)

    reading = sum(_STRIP_COPIES * strip_bytes + each.reading_bytes for each in variables.values())
    reading += bytes_to_read_by_chain(variables.values(), budget.total)
    return strips, budget.reserve(reading, "reading the log likelihood")


def _from_trace(view: TraceView, var_name: str | None, budget: Budget) -> LogLikelihood:
    """Return the log likelihood that the trace stores."""
    if _GROUP not in (*view.own_groups, *view.added_groups):
        raise InputError(
            "The trace has no log_likelihood group. Pass the model and its arguments to loo, "
            "or store the group with tracekit.log_likelihood."
        )
    variables = view.variables(_GROUP)
    draws = variables[name := choose_site(var_name, list(variables))]
    read, left = stored_strips(view, {name: draws}, budget)
    dims = tuple(map(str, view.dataset(_GROUP)[name].dims[2:]))
    coords = {dim: view.dataset(_GROUP).indexes[dim] for dim in dims}
    masked = view.fit.masked(name) if view.fit else None
    return LogLikelihood(
        Observations(name, draws.shape, dims, coords, draws.chunks[2:], masked),
        lambda regions: ((strip[name] for strip in read(region)) for region in regions),
        left,
    )


def _from_model(
    replay: "Replay", var_name: str | None, budget: Budget, held_out: bool
) -> LogLikelihood:
    """Return a log likelihood that runs the model."""
    name, view = choose_site(var_name, replay.likelihoods), replay.view
    program = replay.log_likelihood([name], budget.total, held_out=held_out)
    (variable,) = program.variables

    def blocks() -> Iterator[np.ndarray]:
        chains, counts = range(view.chains), [view.draws] * view.chains
        return (block[name] for _, block in program.blocks(chains, counts))

    chunk = (1,) * len(variable.shape)
    return LogLikelihood(
        Observations(
            name,
            variable.shape,
            variable.dims,
            program.outline().coords,
            chunk,
            replay.masked(name),
        ),
        strips_of_blocks(blocks, view.chains * view.draws, variable.dtype),
        budget.reserve(program.host_bytes, "running the model"),
    )


def strips_of_blocks(
    blocks: Callable[[], Iterator[np.ndarray]], draws: int, dtype: np.dtype
) -> Strips:
    """Return `LogLikelihood.strips` for values that can only be computed as whole draws."""

    def strips(regions: Sequence[Region]) -> Iterator[Iterator[np.ndarray]]:
        size = draws * sum(map(region_size, regions)) * dtype.itemsize
        has_room = size < shutil.disk_usage(tempfile.gettempdir()).free * _SHARE_OF_DISK
        if len(regions) > _MAX_RUNS_OF_THE_MODEL and has_room:
            return _through_a_file(blocks(), regions, draws, dtype)
        return ((_part(block, region) for block in blocks()) for region in regions)

    return strips


def _part(block: np.ndarray, region: Region) -> np.ndarray:
    """Return a region of some draws, as (draw, observation)."""
    return block[:, *region].reshape(len(block), -1)


def _through_a_file(
    blocks: Iterator[np.ndarray], regions: Sequence[Region], draws: int, dtype: np.dtype
) -> Iterator[Iterator[np.ndarray]]:
    """Store whole draws in a temporary file, and yield them for one region after another.

    Running the model again for each region would take time in the square of the observations.
    """
    sizes = [region_size(region) for region in regions]
    starts = [0, *itertools.accumulate(draws * size for size in sizes)]

    def strips(start: int, size: int) -> Iterator[np.ndarray]:
        height = max(block_size // size, 1)
        file.seek(start * dtype.itemsize)
        for first in range(0, draws, height):
            strip = np.empty((min(height, draws - first), size), dtype)
            file.readinto(strip.data)
            yield strip

    with tempfile.TemporaryFile() as file:
        done = block_size = 0
        for block in blocks:
            for region, start, size in zip(regions, starts, sizes, strict=False):
                file.seek((start + done * size) * dtype.itemsize)
                file.write(np.ascontiguousarray(_part(block, region)).data)
            done, block_size = done + len(block), max(block_size, block.size)
        yield from map(strips, starts, sizes)


def choose_site(name: str | None, known: list[str]) -> str:
    """Return the observed site that `var_name` asks for, or else the only one."""
    if not known:
        raise InputError(
            "The model has no observed site, so no log likelihood. Pass its data or, in Stan, "
            "compute log_lik."
        )
    if name is None and len(known) != 1:
        raise InputError(f"The observed sites are {listing(known)}. Choose one with var_name.")
    if name is not None and name not in known:
        raise InputError(f"var_name is {name!r}, which is not observed. {suggestion(name, known)}")
    return name or known[0]
