"""The report's checks of the model: its predictions, its worst rows, and the weight of its prior.

Each is made if the trace has the groups that it needs.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from tracekit.analysis import figures
from tracekit.analysis.calibration import PREDICTIVE, open_with_scores, predictions_and_data
from tracekit.analysis.context import AnalysisContext
from tracekit.analysis.loo import compute_pointwise, limit_of_k
from tracekit.analysis.observed import observed_values
from tracekit.analysis.pointwise import open_log_likelihood
from tracekit.analysis.sensitivity import prior_sensitivity, weighted_priors
from tracekit.errors import BudgetError, InputError
from tracekit.read.draws import Draws
from tracekit.read.view import TraceView
from tracekit.trace import Trace
from tracekit.validation import listing, plural

if TYPE_CHECKING:
    from distributed import Client

_MAX_SITES = 5
_MAX_ROWS = 10
_REPLICATES = 50
_MAX_PLOTTED_VALUES = 20_000  # of the data, and of each replicate
_INTERVAL = 0.055, 0.945


@dataclass
class Check:
    """One section of the page."""

    title: str
    notes: list[str] = field(default_factory=list)
    images: list[tuple[str, str]] = field(default_factory=list)
    """Each has its description and its URL."""
    columns: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()

    @contextlib.contextmanager
    def noting_faults(self) -> Iterator[None]:
        """Show why a check cannot be made, in place of failing the whole page."""
        try:
            yield
        except BudgetError:
            raise
        except InputError as error:
            self.notes.append(str(error))


def checks_of_data(view: TraceView, context: AnalysisContext) -> Iterator[Check]:
    """Yield a section for each observed site that has predictions or a log likelihood."""

    def names_in(group: str) -> list[str]:
        return list(map(str, view.dataset(group))) if group in view.own_groups else []

    for group in ("prior_predictive", PREDICTIVE):
        for site in [name for name in names_in(group) if name in names_in("observed_data")][
            :_MAX_SITES
        ]:
            yield _replicates(view, site, group)
    for site in names_in("log_likelihood")[:_MAX_SITES]:
        with (check := Check(f"Leaving out each {site}")).noting_faults():
            _add_leave_one_out(check, view, site, context)
        yield check


def _replicates(view: TraceView, site: str, group: str) -> Check:
    check = Check(f"{site} against the {group.replace('_', ' ')}")
    with check.noting_faults():
        draws, observed = predictions_and_data(view, site, group)
        view.common_draws(group)
        masked = view.fit.masked(site) if view.fit else None
        rows = np.delete(np.arange(observed.size), [] if masked is None else masked)
        rows = np.random.default_rng(0).permutation(rows)[:_MAX_PLOTTED_VALUES]
        total = draws.chains * draws.count
        chosen = np.unique(np.linspace(0, total - 1, _REPLICATES).astype(int))
        replicates = [
            draws.read(range(chain, chain + 1), range(at, at + 1))[0, 0, rows].real
            for chain, at in zip(*np.divmod(chosen, draws.count), strict=True)
        ]
        image = figures.data_and_replicates(observed.ravel()[rows].real, np.array(replicates))
        check.images.append(("The data among the replicates", image))
        wanted = "look like one of them" if group == PREDICTIVE else "lie well within them"
        check.notes.append(
            f"The data are black, and {len(chosen)} simulated data sets are blue. The data should "
            f"{wanted}."
        )
    return check


def _add_leave_one_out(check: Check, view: TraceView, site: str, context: AnalysisContext) -> None:
    """Add the rows that the others predict worst and, if there are predictions, LOO-PIT."""
    predicted = None
    with contextlib.suppress(InputError):  # The section on the replicates gives the reason.
        predicted = predictions_and_data(view, site, PREDICTIVE)[0]
    terms = view.variables("log_likelihood")[site]
    opener = functools.partial(open_log_likelihood, view, None, site, context.budget)
    if predicted and (predicted.shape, predicted.count) == (terms.shape, terms.count):
        opener = functools.partial(open_with_scores, view, site, context.budget)
    own, (elpd, _, pareto_k, *pit) = compute_pointwise(view, opener, None, context)
    rows = np.delete(np.arange(elpd.size), [] if own.masked is None else own.masked)
    worst = rows[np.argsort(elpd[rows], kind="stable")[:_MAX_ROWS]]
    columns = {"": list(map(own.label, worst))}
    if (observed := observed_values(view, site)) is not None and observed.shape == own.shape:
        columns["observed"] = [f"{value:.5g}" for value in observed.flat[worst]]
    if predicted and pit and rows.size:
        check.images.append(
            ("The calibration of the predictions", figures.calibration(pit[0][rows]))
        )
        check.notes.append(
            "LOO-PIT is where a value lies among predictions that have not seen it. For a "
            "calibrated model it is flat, and the line stays in the band 19 times in 20. A U shape "
            "means that the predictions are too narrow, and a hump that they are too wide."
        )
        columns["89% of predictions"] = [_interval(predicted, at) for at in worst]
        columns["LOO-PIT"] = [f"{value:.3f}" for value in pit[0][worst]]
    columns["elpd"] = [f"{value:.2f}" for value in elpd[worst]]
    columns["Pareto k"] = [f"{value:.2f}" for value in pareto_k[worst]]
    check.columns, check.rows = list(columns), list(zip(*columns.values(), strict=True))
    high = int((pareto_k > limit_of_k(view)).sum())
    check.notes.append(
        f"The table has the rows that the others predict worst. Pareto k is above "
        f"{limit_of_k(view):.2f}, which makes their figures rough, for {plural(high, 'row')}."
    )


def _interval(draws: Draws, position: int) -> str:
    low, high = np.quantile(draws.read_parameter(position), _INTERVAL)
    return f"{low:.4g} to {high:.4g}"


def check_of_prior(
    view: TraceView,
    var_names: str | Sequence[str] | None,
    context: AnalysisContext,
    client: "Client | None",
) -> Check:
    """Return the section on the parameters that depend most on the prior."""
    with (check := Check("How much the prior matters")).noting_faults():
        table = prior_sensitivity(
            Trace(view.source),
            var_names,
            memory_budget=context.budget.total,
            progress=context.progress,
            client=client,
        )
        check.notes.append(
            f"These are the shifts when the prior of {listing(weighted_priors(view))}, or the "
            "likelihood, is raised to a power near 1. Above 0.05 the prior matters, which is so "
            f"for {(table['diagnosis'] != '').sum():,} of {plural(len(table), 'parameter')}."
        )
        check.columns = ["", *table.columns]
        check.rows = [
            [str(label), *(f"{value:.3f}" for value in values), diagnosis]
            for label, *values, diagnosis in table.nlargest(_MAX_ROWS, "prior").itertuples()
        ]
    return check
