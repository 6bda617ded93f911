"""`tracekit.loo`."""

import contextlib
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from tracekit.analysis.elpd import as_result
from tracekit.arrays import Region, split_region, whole
from tracekit.checks import listing, mapping, real_between, suggestion
from tracekit.errors import InputError, TracekitWarning
from tracekit.layout.chunks import shards_of
from tracekit.machine import cores
from tracekit.meter import meter
from tracekit.opening import as_trace
from tracekit.sizes import MIB, budget_too_small, parse_budget
from tracekit.target import Location
from tracekit.trace.trace import Trace

_GROUP = "log_likelihood"
_STRIP_BYTES = 4 * MIB
_THREAD_BYTES = 4 * MIB


@dataclass(frozen=True)
class _Matrix:
    """A log likelihood that is read, or computed, a box of observations at a time."""

    shape: tuple[int, ...]
    dims: tuple[str, ...]
    coords: Mapping[Any, Any]
    tile: tuple[int, ...]
    """The smallest box that is worth asking for."""
    strips: Callable[[Region], Iterator[Any]]
    """All the draws of a box, as (draw, observation) arrays."""
    host_bytes: int


def loo(
    trace: Trace | Location,
    model: Any = None,
    model_args: Sequence[Any] = (),
    model_kwargs: Mapping[str, Any] | None = None,
    *,
    var_name: str | None = None,
    reff: float | None = None,
    memory_budget: int | str = "256MiB",
    progress: bool = True,
) -> Any:
    """PSIS leave-one-out cross-validation: `.elpd`, `.se`, `.p`, `.elpd_i` and `.pareto_k`.

    Without `model` it reads the trace's `log_likelihood` group. If ArviZ is installed the result
    is its `ELPDData`, for `az.compare`.

    Args:
        var_name: The observed site, if there are several.
        reff: The ESS as a part of all draws; by default its mean over the posterior.
    """
    import xarray as xr

    from tracekit.diagnostics.psis import LEAST_TAIL, tail_length

    trace, budget = as_trace(trace), parse_budget(memory_budget)
    samples = trace.chains * trace._common_draws("posterior")
    if samples < 5 * LEAST_TAIL:
        raise InputError(f"LOO needs at least 25 draws, and the trace has {samples}. Sample more.")
    with contextlib.ExitStack() as stack:
        if model is None:
            matrix = _stored(trace, var_name, budget)
        else:
            from tracekit.runner.replay import replaying

            call = model, model_args, mapping("model_kwargs", model_kwargs)
            matrix = _computed(stack.enter_context(replaying(trace, *call)), var_name, budget)
        reff = _r_eff(trace, budget, progress) if reff is None else real_between("reff", reff, 0)
        tail = min(max(tail_length(samples, reff), LEAST_TAIL), samples - 1)
        elpd, lppd, pareto_k = _pointwise(matrix, samples, tail, budget, progress)
    good_k = min(1 - 1 / math.log10(samples), 0.7)
    # No tail can be fitted to a gross outlier's ratios, nor to a masked observation's equal ones.
    unfitted = np.isnan(pareto_k) & ~(lppd - elpd < 1e-6)
    if doubtful := int(((pareto_k > good_k) | unfitted).sum()):
        warnings.warn(
            f"Pareto k is above {good_k:.2f}, or NaN, for {doubtful:,} of {elpd.size:,} "
            "observations, so LOO is unreliable for them. "
            "Look at .pareto_k, and consider a more robust model.",
            TracekitWarning,
            stacklevel=2,
        )

    def labelled(values: Any, name: str) -> Any:
        return xr.DataArray(values, matrix.coords, matrix.dims, name)

    return as_result(
        elpd=float(elpd.sum()),
        se=math.sqrt(elpd.size * elpd.var(ddof=1)) if elpd.size > 1 else math.nan,
        p=float((lppd - elpd).sum()),
        n_samples=samples,
        n_data_points=elpd.size,
        scale="log",
        warning=bool(doubtful),
        good_k=good_k,
        elpd_i=labelled(elpd, "elpd_i"),
        pareto_k=labelled(pareto_k, "pareto_k"),
    )


def _stored(trace: Trace, var_name: str | None, budget: int) -> _Matrix:
    if _GROUP not in trace.groups:
        raise InputError(
            "The trace has no log_likelihood group. Pass the model and its arguments to loo, "
            "or store the group with tracekit.log_likelihood."
        )
    variables = trace._variables(_GROUP)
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
    return _Matrix(
        draws.shape, dims, coords, draws.chunks[2:], strips, 5 * strip_bytes + draws.reading_bytes
    )


def _computed(replay: Any, var_name: str | None, budget: int) -> _Matrix:
    name = _choose(var_name, replay.observed)
    program = replay.log_likelihood([name], budget)
    (variable,) = program.variables

    def strips(region: Region) -> Iterator[Any]:
        for chain in range(replay.trace.chains):
            for block in program.blocks(chain, replay.trace.draws):
                yield block[name][(slice(None), *region)].reshape(len(block[name]), -1)

    tile = (1,) * len(variable.shape)
    sizes = dict(zip(variable.dims, variable.shape, strict=True))
    coords = replay.coords(sizes)
    return _Matrix(variable.shape, variable.dims, coords, tile, strips, program.host_bytes)


def _choose(name: str | None, known: list[str]) -> str:
    if name is None and len(known) != 1:
        raise InputError(f"The observed sites are {listing(known)}. Choose one with var_name.")
    if name is not None and name not in known:
        raise InputError(f"var_name is {name!r}, which is not observed. {suggestion(name, known)}")
    return name or known[0]


def _r_eff(trace: Trace, budget: int, progress: bool) -> float:
    from tracekit.diagnostics.batches import each_batch, plan_batches
    from tracekit.diagnostics.series import LEAST_DRAWS, Batch

    if trace.chains == 1 or trace.draws < LEAST_DRAWS:
        return 1.0
    samples, total, count = trace.chains * trace.draws, 0.0, 0
    variables = trace._real_variables("posterior")
    size = samples * sum(draws.size * draws.dtype.itemsize for draws in variables.values())
    with meter("Effective sizes", size, progress) as advance:
        for name, _, ess in each_batch(variables, Batch.ess_mean, plan_batches(variables, budget)):
            total, count = total + np.nansum(ess), count + np.isfinite(ess).sum()
            advance(samples * len(ess) * variables[name].dtype.itemsize)
    return total / count / samples if count else 1.0


def _pointwise(matrix: _Matrix, samples: int, tail: int, budget: int, progress: bool) -> Any:
    """As many observations at a time as a quarter of the budget holds the tails of."""
    from tracekit.diagnostics.psis import Tails

    each, least = 16 * (tail + 4), matrix.host_bytes + _THREAD_BYTES + MIB
    if budget < least + each:
        raise budget_too_small(
            budget, least + each, "the log likelihood needs room to pass through"
        )
    threads = min(1 + (budget - least) // 4 // _THREAD_BYTES, cores())
    room = min(budget - least - (threads - 1) * _THREAD_BYTES, max(budget // 4, each)) // each
    tile = matrix.tile if math.prod(matrix.tile) <= room else (1,) * len(matrix.shape)
    found = np.empty((3, *matrix.shape))
    with (
        meter("Leave-one-out", 8 * samples * math.prod(matrix.shape), progress) as advance,
        ThreadPoolExecutor(threads, "tracekit-loo") as pool,
    ):
        for overlap in split_region(whole(matrix.shape), shards_of(matrix.shape, tile, 1, room)):
            into = found[(slice(None), *overlap.in_array)]
            size = into[0].size
            step = max(math.ceil(size / threads), 1024)
            shares = [slice(start, min(start + step, size)) for start in range(0, size, step)]
            tails = [Tails(share.stop - share.start, tail) for share in shares]
            for strip in matrix.strips(overlap.in_array):
                list(pool.map(Tails.add, tails, [strip[:, share] for share in shares]))
                advance(8 * strip.size)
            into[...] = np.hstack(list(pool.map(Tails.finish, tails))).reshape(into.shape)
            del tails
    return found[0, ...], found[1, ...], found[2, ...]
