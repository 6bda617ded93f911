"""Leave-one-out cross-validation by Pareto-smoothed importance sampling (PSIS-LOO)."""

import contextlib
import functools
import importlib
import importlib.metadata
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from tracekit.analysis.context import (
    AnalysisContext,
    analysis_context,
    map_parameters,
    split_along_chunks,
)
from tracekit.analysis.groups import Groups, by_group
from tracekit.analysis.inputs import trace_and_model, with_a_store
from tracekit.analysis.observed import identity_of_data
from tracekit.analysis.pointwise import LogLikelihood, Observations, open_log_likelihood
from tracekit.budget import FLOAT64_BYTES, Budget
from tracekit.diagnostics.psis import MIN_SAMPLES, tail_length
from tracekit.errors import InputError, warn
from tracekit.executors.interface import Opener, TaskContext
from tracekit.format.arrays import Region, whole
from tracekit.models.frontends import ModelCall
from tracekit.models.stan.source import StanModel
from tracekit.progress import byte_progress
from tracekit.read.view import TraceView
from tracekit.trace import TraceLike, view_of
from tracekit.validation import mapping, plural, real_between
from tracekit.waiting import preserve_interrupts

if TYPE_CHECKING:
    import xarray as xr
    from distributed import Client

_LIMIT_FOR_GROUPS = 0.5
"""A group's own effect gives a k near 1, whose estimate from 4,000 draws is often below 0.7."""

# ArviZ 0's result is a pandas Series, which it prints by position. So this order matters.
_ARVIZ_0_FIELDS = (
    *("elpd", "se", "p", "n_samples", "n_data_points"),
    *("warning", "elpd_i", "pareto_k", "scale", "good_k"),
)
_ARVIZ_0_NAMES = {"elpd": "elpd_loo", "p": "p_loo", "elpd_i": "loo_i"}


@preserve_interrupts()
def loo(
    trace: TraceLike,
    model: object = None,
    model_args: Sequence[object] = (),
    model_kwargs: Mapping[str, object] | None = None,
    *,
    var_name: str | None = None,
    groups: object = None,
    refit: bool = False,
    reff: float | None = None,
    memory_budget: int | str = "256MiB",
    progress: bool = True,
    client: "Client | None" = None,
) -> Any:
    """Estimate a model's predictive accuracy by PSIS leave-one-out cross-validation.

    The result has `.elpd`, `.se`, `.p`, `.elpd_i` and `.pareto_k`. If ArviZ is installed, it is
    ArviZ's `ELPDData`, which `az.compare` takes.

    Args:
        model: The fitted model. Without it, the trace's `log_likelihood` group is read.
        var_name: The observed site, if there are several.
        groups: A label for each observation, or for each row of them, in their order. One group is
            then left out at a time, and the results are for the groups. The limit of k is 0.5.
        refit: Where Pareto k is too high, fit the model again without that observation or group.
            Its k is then 0. It needs a NumPyro or a PyMC model, and a trace that can be written.
        reff: The ESS divided by the number of draws. The default is its mean over the posterior,
            which takes a further pass over the draws.
        client: A Dask client. Its workers then do the work, each within the budget.
    """
    import xarray as xr

    budget, (trace, model) = Budget.parse(memory_budget), trace_and_model(trace, model)
    reff = None if reff is None else real_between("reff", reff, 0)
    kwargs = mapping("model_kwargs", model_kwargs)
    call = None if model is None else ModelCall(model, model_args, kwargs)
    if refit and (call is None or isinstance(model, StanModel)):
        raise InputError("refit=True masks observations, so pass a NumPyro or a PyMC model.")
    view = view_of(trace)
    labels = None if groups is None else Groups.of(groups, view)
    single = functools.partial(open_log_likelihood, view, call, var_name, budget)
    opener = functools.partial(_open_by_group, single, labels, view) if labels else single
    with analysis_context(view, budget, progress, client) as context:
        units, (elpd, lppd, pareto_k) = compute_pointwise(view, opener, reff, context)
        masked = _masked(units, is_zero=(elpd == 0) & (lppd == 0))
        good_k = min(limit_of_k(view), _LIMIT_FOR_GROUPS if labels else 1)
        # No tail can be fitted to the ratios of a gross outlier, or of a masked observation.
        is_outlier = np.isnan(pareto_k) & ~(lppd - elpd < 1e-6)
        unreliable = np.flatnonzero((pareto_k > good_k) | is_outlier)
        noun = "group" if labels else "observation"
        if call and refit and unreliable.size:
            from tracekit.analysis.refits import MAX_ERROR, Refits  # SciPy is slow to import.

            observations = units.members or units
            members = labels.members(observations) if labels else np.arange(elpd.size)
            left_out = [
                (
                    f"the group {labels.labels[at]}" if labels else units.label(at),
                    np.flatnonzero(members == at),
                )
                for at in unreliable.tolist()
            ]
            refits = Refits(
                with_a_store(trace, budget, progress), call, observations, context, client
            )
            elpd[unreliable], errors = np.transpose(refits.estimates(left_out, noun))
            pareto_k[unreliable[errors <= MAX_ERROR]] = 0
            unreliable = unreliable[errors > MAX_ERROR]
    unmasked = np.delete(elpd, masked)
    problem = _describe_problem(units.name, noun, unmasked.size, unreliable.size, good_k, refit)
    if problem:
        warn(problem)
    attrs = {"masked": masked} if masked.size else {}
    attrs |= identity_of_data(view, units.name, labels.codes if labels else None)
    labelled = functools.partial(xr.DataArray, coords=units.coords, dims=units.dims)
    return make_loo_result(
        elpd=float(elpd.sum()),
        se=math.sqrt(unmasked.size * unmasked.var(ddof=1)) if unmasked.size > 1 else math.nan,
        p=float((lppd - elpd).sum()),
        n_samples=view.chains * view.draws,
        n_data_points=unmasked.size,
        scale="log",
        warning=problem is not None,
        good_k=good_k,
        elpd_i=labelled(elpd.reshape(units.shape), name="elpd_i", attrs=attrs),
        pareto_k=labelled(pareto_k.reshape(units.shape), name="pareto_k"),
    )


def limit_of_k(view: TraceView) -> float:
    """Return the largest Pareto k that a trace's draws can bear (Vehtari et al. 2024)."""
    return min(1 - 1 / math.log10(view.chains * view.draws), 0.7)


@contextlib.contextmanager
def _open_by_group(
    single: Opener[LogLikelihood], groups: Groups, view: TraceView
) -> Iterator[LogLikelihood]:
    with single() as log_likelihood:
        yield by_group(log_likelihood, groups, view.chains * view.draws)


def _masked(observations: Observations, is_zero: np.ndarray) -> np.ndarray:
    """Return the flat positions of the observations that are masked at every draw."""
    if observations.masked is not None:
        return np.intersect1d(observations.masked, np.flatnonzero(is_zero))
    if is_zero.any():
        warn(
            f"The log likelihood of {plural(int(is_zero.sum()), 'value')} of {observations.name!r} "
            "is always 0. Those count as observations, since the trace does not say that they are "
            "masked. If they are, pass the model to loo."
        )
    return np.zeros(0, int)


def compute_pointwise(
    view: TraceView,
    opener: Opener[LogLikelihood],
    reff: float | None,
    context: AnalysisContext,
) -> tuple[Observations, np.ndarray]:
    """Return the observations, and the results of `RatioTails` as (result, flat position)."""
    if (samples := view.chains * view.common_draws("posterior")) < MIN_SAMPLES:
        raise InputError(
            f"LOO needs at least {MIN_SAMPLES} draws, and the trace has {samples}. Sample more."
        )

    def describe(_: TaskContext) -> tuple[Observations, bool]:
        with open_in_task() as log_likelihood:
            return log_likelihood.observations, log_likelihood.has_scores

    def smooth(region: Region, caller: TaskContext) -> Iterator[tuple[Region, np.ndarray]]:
        with open_in_task() as log_likelihood:
            yield from log_likelihood.pointwise_loo(region, tail, caller.advance)

    executor = context.executor
    with executor.keep_open(opener) as open_in_task:
        observations, has_scores = executor.run(describe)
        tail = tail_length(samples, reff or _relative_efficiency(view, context))
        shape, size = observations.shape, math.prod(observations.shape)
        per_worker = max(math.ceil(size / executor.worker_count()), 1)
        regions = list(split_along_chunks(whole(shape), shape, observations.chunk, per_worker))
        results, total = np.empty((3 + has_scores, *shape)), samples * size * FLOAT64_BYTES
        with byte_progress("Leave-one-out", total, context.progress) as advance:
            for _, parts in executor.map(regions, lambda r: functools.partial(smooth, r), advance):
                for region, values in parts:
                    results[:, *region] = values
    return observations, results.reshape(len(results), -1)


def _relative_efficiency(view: TraceView, context: AnalysisContext) -> float:
    """Return the posterior's mean ESS, divided by the number of draws."""
    from tracekit.diagnostics.series import MIN_DRAWS, Batch

    if view.chains == 1 or view.draws < MIN_DRAWS:
        return 1.0
    total, count, variables = 0.0, 0, view.real_variables("posterior")
    for _, _, ess in map_parameters(variables, Batch.ess_mean, context, "Effective sizes"):
        total, count = total + np.nansum(ess), count + int(np.isfinite(ess).sum())
    return total / count / (view.chains * view.draws) if count else 1.0


def _describe_problem(
    name: str, noun: str, observations: int, unreliable: int, good_k: float, refit: bool
) -> str | None:
    """Return a warning if the result cannot be trusted."""
    if observations == 0:
        return f"Every observation of {name!r} is masked, so LOO has nothing to leave out."
    if observations == 1 and noun == "group":
        return "There is one group, so LOO leaves out all the data at once."
    if observations == 1:
        return (
            f"{name!r} counts as one observation, so LOO leaves out all of it at once, and says "
            "little about the fit. If it is a series or a multivariate value, give the model one "
            "term for each point: leave out to_event, or condition each point on the earlier ones."
        )
    if unreliable and refit:
        return (
            f"For {plural(unreliable, noun)}, the refit has a fault or lies too far from the fit, "
            "so LOO is unreliable there. Look at .pareto_k, and consider a more robust model."
        )
    if unreliable:
        return (
            f"Pareto k is above {good_k:.2f}, or NaN, for {unreliable:,} of {observations:,} "
            f"{noun}s, so LOO is unreliable for them. Look at .pareto_k. With the model, "
            "refit=True (--refit) gives their exact values."
        )
    return None


@dataclass(frozen=True)
class Loo:
    """The result of `loo` when ArviZ is not installed. It has the fields of `ELPDData`."""

    elpd: float
    se: float
    p: float
    n_samples: int
    n_data_points: int
    scale: str
    warning: bool
    good_k: float
    elpd_i: "xr.DataArray" = field(repr=False)
    pareto_k: "xr.DataArray" = field(repr=False)


def make_loo_result(**fields: Any) -> object:
    """Return the fields of `Loo` as ArviZ's `ELPDData` or, without ArviZ, as a `Loo`."""
    try:
        is_arviz_0 = importlib.metadata.version("arviz").startswith("0.")
        module = importlib.import_module("arviz" if is_arviz_0 else "arviz_stats.utils")
    except ImportError:
        return Loo(**fields)
    if is_arviz_0:
        series = {_ARVIZ_0_NAMES.get(name, name): fields[name] for name in _ARVIZ_0_FIELDS}
        return _with_arviz_1_names(module.ELPDData)(list(series.values()), list(series))
    if hasattr(module, "ELPDDataLOO"):
        return module.ELPDDataLOO(**fields)
    return module.ELPDData(kind="loo", **fields)


@functools.cache
def _with_arviz_1_names(base: type) -> type:
    """Subclass ArviZ 0's `ELPDData` to add `.elpd`, `.p` and `.elpd_i`. It pickles as the base."""
    aliases = {new: property(operator.itemgetter(old)) for new, old in _ARVIZ_0_NAMES.items()}
    pickling = {"__reduce__": lambda self: (base, (list(self.values), list(self.index)))}
    return type(base.__name__, (base,), {**aliases, **pickling})
