"""`tracekit.loo`."""

import contextlib
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tracekit.analysis.elpd import as_result
from tracekit.analysis.passes import AnalysisContext, boxes_of, each_series, means_for
from tracekit.analysis.pointwise import Matrix, Observations, matrix_of
from tracekit.budget import parse_budget
from tracekit.errors import InputError, warn
from tracekit.executors.dask import DaskExecutor
from tracekit.executors.remote import DaskTaskContext
from tracekit.format.arrays import Region, whole
from tracekit.models.call import ModelCall
from tracekit.progress import byte_progress
from tracekit.read.opening import as_trace
from tracekit.read.trace import Trace, view_of
from tracekit.target import Location
from tracekit.validation import mapping, real_between
from tracekit.waiting import preserve_interrupts

_Opener = Callable[[], contextlib.AbstractContextManager[Matrix]]


@preserve_interrupts()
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
    client: Any = None,
) -> Any:
    """PSIS leave-one-out cross-validation: `.elpd`, `.se`, `.p`, `.elpd_i` and `.pareto_k`.

    Without `model` it reads the trace's `log_likelihood` group. If ArviZ is installed the result
    is its `ELPDData`, for `az.compare`.

    Args:
        var_name: The observed site, if there are several.
        reff: The ESS as a part of all draws; by default its mean over the posterior.
        client: A `dask.distributed.Client`, whose workers then do the work, each in the budget.
    """
    import xarray as xr

    from tracekit.diagnostics.psis import LEAST_TAIL, tail_length

    trace, budget = as_trace(trace), parse_budget(memory_budget)
    samples = trace.chains * view_of(trace).common_draws("posterior")
    if samples < 5 * LEAST_TAIL:
        raise InputError(f"LOO needs at least 25 draws, and the trace has {samples}. Sample more.")
    reff = None if reff is None else real_between("reff", reff, 0)
    kwargs = mapping("model_kwargs", model_kwargs)
    call = None if model is None else ModelCall(model, model_args, kwargs)
    opener = functools.partial(matrix_of, trace, call, var_name, budget)
    with means_for(trace, budget, progress, client) as means, contextlib.ExitStack() as stack:
        if means.crew is None:
            observations = (matrix := stack.enter_context(opener())).observations
        else:
            observations = means.crew.run(functools.partial(_observations, opener))
        tail = tail_length(samples, reff or _r_eff(trace, means))
        tail = min(max(tail, LEAST_TAIL), samples - 1)
        with byte_progress(
            "Leave-one-out", 8 * samples * math.prod(observations.shape), progress
        ) as advance:
            if means.crew is None:
                found = matrix.pointwise(whole(observations.shape), tail, advance)
            else:
                found = _on_workers(means.crew, opener, observations, tail, advance)
    elpd, lppd, pareto_k = found[0, ...], found[1, ...], found[2, ...]
    good_k = min(1 - 1 / math.log10(samples), 0.7)
    counted = elpd[(elpd != 0) | (lppd != 0)]  # without masked observations
    # No tail can be fitted to a gross outlier's ratios, nor to a masked observation's equal ones.
    unfitted = np.isnan(pareto_k) & ~(lppd - elpd < 1e-6)
    doubtful = int(((pareto_k > good_k) | unfitted).sum())
    if problem := _problem(observations.name, counted.size, doubtful, good_k):
        warn(problem)

    def labelled(values: Any, name: str) -> Any:
        return xr.DataArray(values, observations.coords, observations.dims, name)

    return as_result(
        elpd=float(elpd.sum()),
        se=math.sqrt(counted.size * counted.var(ddof=1)) if counted.size > 1 else math.nan,
        p=float((lppd - elpd).sum()),
        n_samples=samples,
        n_data_points=counted.size,
        scale="log",
        warning=problem is not None,
        good_k=good_k,
        elpd_i=labelled(elpd, "elpd_i"),
        pareto_k=labelled(pareto_k, "pareto_k"),
    )


def _problem(name: str, observations: int, doubtful: int, good_k: float) -> str | None:
    if observations == 0:
        return f"Every observation of {name!r} is masked, so LOO has nothing to leave out."
    if observations == 1:
        return (
            f"{name!r} counts as one observation, so LOO leaves out all of it at once, and says "
            "little about the fit. If it is a series or a multivariate value, give the model one "
            "term for each point: leave out to_event, or condition each point on the earlier ones."
        )
    if doubtful:
        return (
            f"Pareto k is above {good_k:.2f}, or NaN, for {doubtful:,} of {observations:,} "
            "observations, so LOO is unreliable for them. "
            "Look at .pareto_k, and consider a more robust model."
        )
    return None


def _r_eff(trace: Trace, means: AnalysisContext) -> float:
    from tracekit.diagnostics.series import MIN_DRAWS, Batch

    if trace.chains == 1 or trace.draws < MIN_DRAWS:
        return 1.0
    total, count, variables = 0.0, 0, view_of(trace).real_variables("posterior")
    for _, _, ess in each_series(variables, Batch.ess_mean, means, "Effective sizes"):
        total, count = total + np.nansum(ess), count + np.isfinite(ess).sum()
    return total / count / (trace.chains * trace.draws) if count else 1.0


def _on_workers(
    crew: DaskExecutor,
    opener: _Opener,
    observations: Observations,
    tail: int,
    advance: Callable[[int], None],
) -> Any:
    shape, found = observations.shape, np.empty((3, *observations.shape))
    share = math.ceil(math.prod(shape) / max(len(crew.workers()), 1))
    parts = list(boxes_of(shape, observations.tile, max(share, 1)))
    for region, values in crew.map(
        parts, lambda region: functools.partial(_pointwise, opener, region, tail), advance
    ):
        found[(slice(None), *region)] = values
    return found


def _observations(opener: _Opener, link: DaskTaskContext) -> Observations:
    with opener() as matrix:
        return matrix.observations


def _pointwise(opener: _Opener, region: Region, tail: int, link: DaskTaskContext) -> Any:
    with opener() as matrix:
        return matrix.pointwise(region, tail, link.advance)
