"""`tracekit.prior_sensitivity`: how much each parameter depends on the prior."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from tracekit.analysis.context import analysis_context, map_parameters
from tracekit.analysis.pointwise import stored_strips
from tracekit.analysis.summary import Table
from tracekit.budget import Budget
from tracekit.errors import InputError
from tracekit.format.arrays import whole
from tracekit.read.draws import Draws
from tracekit.read.view import TraceView
from tracekit.trace import TraceLike, as_view
from tracekit.waiting import preserve_interrupts

if TYPE_CHECKING:
    import pandas as pd
    from distributed import Client


@preserve_interrupts()
def prior_sensitivity(
    trace: TraceLike,
    var_names: str | Sequence[str] | None = None,
    *,
    priors: str | Sequence[str] | None = None,
    memory_budget: int | str = "256MiB",
    progress: bool = True,
    client: "Client | None" = None,
) -> "pd.DataFrame":
    """Return how far each parameter moves when the prior, or the likelihood, is given more weight.

    It reads the groups `log_prior` and, if there is one, `log_likelihood`. A `prior` above 0.05
    means that the prior matters. If `likelihood` is above that too, the two disagree, and otherwise
    the data say little. The column `diagnosis` says which.

    Args:
        var_names: The variables to examine. The default is the latent ones.
        priors: The sites whose priors are weighted. The default is all in `log_prior` but those
            whose centring the run has learnt, as a hierarchy's own level is meant to matter.
    """
    from tracekit.diagnostics.power_scaling import THRESHOLD, sensitivities
    from tracekit.diagnostics.verdict import judged_variables

    view, budget = as_view(trace), Budget.parse(memory_budget)
    densities = {"prior": weighted_priors(view, priors)}
    if "log_likelihood" in view.own_groups:
        densities["likelihood"] = view.variables("log_likelihood")
    variables = view.real_variables("posterior", var_names) if var_names else judged_variables(view)
    table = Table(variables, list(densities))
    with analysis_context(view, budget, progress, client) as context:
        totals = context.executor.run(
            lambda _: [_total(view, d, budget) for d in densities.values()]
        )
        for name, positions, found in map_parameters(
            variables, lambda batch: sensitivities(batch.joined, totals), context, "Power scaling"
        ):
            table.fill(name, positions, found)
    frame = table.as_frame(view.dataset("posterior"))
    diagnosis = np.where(frame["prior"] >= THRESHOLD, "strong prior", "")
    if "likelihood" in frame:
        diagnosis = np.where((frame >= THRESHOLD).all(axis=1), "prior-data conflict", diagnosis)
    return frame.assign(diagnosis=diagnosis)


def weighted_priors(view: TraceView, names: str | Sequence[str] | None = None) -> dict[str, Draws]:
    """Return the variables of `log_prior` that these names, or else the default, choose."""
    if "log_prior" not in view.own_groups:
        raise InputError("The trace has no log_prior group. Store it with tracekit.log_prior.")
    found = view.variables("log_prior", names)
    levels = view.run.reparameterized if view.run and names is None else ()
    return {name: draws for name, draws in found.items() if name not in levels} or found


def _total(view: TraceView, terms: Mapping[str, Draws], budget: Budget) -> np.ndarray:
    """Return the sum of all elements of some variables at each draw, one chain after another."""
    total = np.zeros(view.chains * view.draws)
    for name, draws in terms.items():
        strips, left = stored_strips(view, {name: draws}, budget)
        left.check()
        total += np.hstack(
            [each[name].sum(axis=1, dtype=float) for each in strips(whole(draws.shape))]
        )
        if not np.isfinite(total).all():
            raise InputError(f"The log density of {name!r} is not finite at some draws.")
    return total
