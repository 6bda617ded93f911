"""`tracekit.loo_pit`: where each observation lies among predictions that have not seen it."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from tracekit.analysis.context import analysis_context
from tracekit.analysis.loo import compute_pointwise, limit_of_k
from tracekit.analysis.observed import is_for_the_fits_data, observed_values
from tracekit.analysis.pointwise import LogLikelihood, open_log_likelihood, stored_strips
from tracekit.budget import FLOAT64_BYTES, Budget
from tracekit.errors import InputError, warn
from tracekit.format.arrays import Region
from tracekit.read.draws import Draws
from tracekit.read.view import TraceView
from tracekit.trace import TraceLike, as_view
from tracekit.validation import plural
from tracekit.waiting import preserve_interrupts

if TYPE_CHECKING:
    import xarray as xr
    from distributed import Client

PREDICTIVE = "posterior_predictive"


@preserve_interrupts()
def loo_pit(
    trace: TraceLike,
    var_name: str | None = None,
    *,
    memory_budget: int | str = "256MiB",
    progress: bool = True,
    client: "Client | None" = None,
) -> "xr.DataArray":
    """Return for each observation the probability of a lower value, given all the others.

    If the model is calibrated, these are uniform from 0 to 1. A tie counts by a random share, which
    is the same in every call, and a masked observation gets NaN. It reads the groups
    `log_likelihood`, `posterior_predictive` and `observed_data`.

    Args:
        var_name: The observed site, if there are several.
    """
    import xarray as xr

    view, budget = as_view(trace), Budget.parse(memory_budget)
    opener = functools.partial(open_with_scores, view, var_name, budget)
    with analysis_context(view, budget, progress, client) as context:
        own, (_, _, pareto_k, values) = compute_pointwise(view, opener, None, context)
    values[[] if own.masked is None else own.masked] = np.nan
    if high := int((pareto_k > limit_of_k(view)).sum()):
        warn(
            f"Pareto k is too high for {plural(high, 'observation')}, whose values are unreliable."
        )
    return xr.DataArray(values.reshape(own.shape), own.coords, own.dims, own.name)


def predictions_and_data(view: TraceView, site: str, group: str) -> tuple[Draws, np.ndarray]:
    """Return the predictive draws of a site and its data, or raise unless they belong together."""
    draws = view.variables(group).get(site) if group in view.own_groups else None
    observed = observed_values(view, site)
    if draws is None or observed is None:
        raise InputError(
            f"The trace needs the data of {site!r}, and its predictions in {group}. Store those "
            f"with tracekit.{group}."
        )
    if draws.shape != observed.shape or not is_for_the_fits_data(draws):
        raise InputError(
            f"The draws of {site!r} in {group} are for other data than the fit's. Call "
            f"tracekit.{group} with the data that were fitted."
        )
    return draws, observed


@contextlib.contextmanager
def open_with_scores(
    view: TraceView, var_name: str | None, budget: Budget
) -> Iterator[LogLikelihood]:
    """Yield the stored log likelihood, with a score of 1 for each prediction below its datum."""
    with open_log_likelihood(view, None, var_name, budget) as plain:
        site = plain.observations.name
        predicted, observed = predictions_and_data(view, site, PREDICTIVE)
        if predicted.shape != plain.observations.shape:
            raise InputError(f"One observation of {site!r} has several values, so no LOO-PIT.")
        both = {"terms": view.variables("log_likelihood")[site], "drawn": predicted}
        read, left = stored_strips(view, both, budget)
        ties = np.random.default_rng(0).random(observed.shape)

        def strips(region: Region) -> Iterator[np.ndarray]:
            data, tie = np.ravel(observed[region]), np.ravel(ties[region])
            for strip in read(region):
                scores = np.where(strip["drawn"] == data, tie, strip["drawn"] < data)
                yield np.stack([strip["terms"], scores])

        left = left.reserve(observed.nbytes + FLOAT64_BYTES * observed.size, "holding the data")
        yield dataclasses.replace(
            plain, strips=functools.partial(map, strips), budget=left, has_scores=True
        )
