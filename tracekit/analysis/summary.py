"""The summary table of a trace: means, intervals, effective sample sizes and R-hat."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tracekit.analysis.context import AnalysisContext, analysis_context, map_moments, map_parameters
from tracekit.budget import Budget
from tracekit.errors import BudgetError, InputError, warn
from tracekit.format.schema import is_prior
from tracekit.format.verdict import Verdict, stored_verdict
from tracekit.machine import release_free_memory
from tracekit.read.draws import Draws
from tracekit.read.view import TraceView
from tracekit.trace import TraceLike, as_view
from tracekit.validation import real_between, whole_number
from tracekit.waiting import preserve_interrupts

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr
    from distributed import Client

    from tracekit.diagnostics.batches import VariableRegion
    from tracekit.diagnostics.evidence import Evidence

_DIAGNOSTICS = ("ess_bulk", "ess_tail", "r_hat", "mcse_mean", "mcse_sd")
"""These columns are computed by the methods of `Batch` that have the same names."""
_MAX_RANKED_ROWS = 8
"""In a table of moments, the verdict ranks the worst row of each of so many variables."""


def summary(
    trace: TraceLike,
    var_names: str | Sequence[str] | None = None,
    memory_budget: int | str = "256MiB",
    *,
    group: str = "posterior",
    kind: str = "all",
    ci_prob: float = 0.89,
    ci_kind: str = "eti",
    superchains: int | Sequence[int] | None = None,
    fmt: str = "wide",
    progress: bool = True,
    client: "Client | None" = None,
) -> Any:
    """Return ArviZ's summary table, unrounded, for the draws that every chain has.

    Each fault in the verdict on the trace is a `TracekitWarning`.

    Args:
        trace: A trace or its location. It may be unfinished.
        var_names: The variables to summarise. "~name" leaves one out. Complex ones are always
            left out.
        kind: "moments" gives only the mean, the sd, a batch-means `mcse_mean` and split R-hat
            without ranks. It is far faster, and its memory is the same for any length. Where the
            chains' standard deviations differ beyond chance, `r_hat` is that of those, if it is
            larger. Heavy tails make it unreliable, so go by the verdict. `mcse_mean` is from about
            √N batches of all N draws. It is uncertain by about a tenth at 4,000 draws, and too
            small if the ESS is not well above √N.
        ci_prob, ci_kind: The credible interval: "eti" has equal tails, and "hdi" is the shortest.
        superchains: Adds the column `r_hat_nested`. Give a number of equal groups of consecutive
            chains, or each chain's group. A group must share a start. By default they are the
            run's.
        fmt: "wide" gives a DataFrame with a row for each parameter. "xarray" gives a Dataset whose
            variables have the dimension "summary", and then their own, with their labels.
        client: A Dask client. Its workers then do the work, each within the budget.
    """
    from tracekit.diagnostics.verdict import calls_for_warning

    if fmt not in ("wide", "xarray"):
        raise InputError(f"fmt must be 'wide' or 'xarray', not {fmt!r}.")
    table, verdict = summarise(
        view := as_view(trace),
        var_names,
        memory_budget,
        group=group,
        kind=kind,
        ci_prob=ci_prob,
        ci_kind=ci_kind,
        superchains=superchains,
        progress=progress,
        client=client,
    )
    for finding in filter(calls_for_warning, [] if verdict is None else verdict.findings):
        warn(finding.message)
    return (table.as_frame if fmt == "wide" else table.as_dataset)(view.dataset(group))


@preserve_interrupts()
def summarise(
    view: TraceView,
    var_names: str | Sequence[str] | None,
    memory_budget: int | str,
    *,
    group: str = "posterior",
    kind: str = "all",
    ci_prob: float = 0.89,
    ci_kind: str = "eti",
    superchains: int | Sequence[int] | None = None,
    progress: bool,
    client: "Client | None",
) -> tuple["Table", Verdict | None]:
    """Return the table and, for the posterior, the verdict.

    That is the stored one if there is one. Otherwise the pass that fills the table also judges it.
    """
    from tracekit.diagnostics.evidence import LOG_DENSITY, Evidence
    from tracekit.diagnostics.verdict import conclude, judged_variables

    budget = Budget.parse(memory_budget)
    ci_prob = real_between("ci_prob", ci_prob, 0, 1)
    if ci_kind not in ("eti", "hdi"):
        raise InputError(f"ci_kind must be 'eti' or 'hdi', not {ci_kind!r}.")
    if kind not in ("all", "moments"):
        raise InputError(f"kind must be 'all' or 'moments', not {kind!r}.")
    if kind == "moments" and superchains is not None:
        raise InputError("Nested R-hat is of ranks, so superchains needs kind='all'.")
    variables = view.real_variables(group, var_names)
    for name in view.variables(group, var_names):
        if name not in variables:
            warn(f"{name!r} is complex, so it is left out.")
    view.common_draws(group)  # This raises if a chain has no draws yet.
    verdict, evidence = stored_verdict(view.manifest) if group == "posterior" else None, None
    if group == "posterior" and verdict is None:
        evidence = Evidence(view, judged_variables(view) if var_names is None else variables)
    with analysis_context(view, budget, progress, client) as context:
        if kind == "moments":
            table = _moments(view, variables, context)
        else:
            interval = _Interval(ci_kind, ci_prob)
            table = _ranked(view, variables, context, group, interval, superchains, evidence)
        if evidence is not None:
            unscored = _worst_rows(table, evidence) if kind == "moments" else []
            unscored += [(LOG_DENSITY, ())] if LOG_DENSITY in evidence.variables else []
            verdict = context.executor.run(lambda _: conclude(evidence, unscored, budget))
    if view.dataset(group).sizes["chain"] == 1:  # as in ArviZ
        table.values[table.columns.index("r_hat")] = np.nan
    return table, verdict


class _Interval(NamedTuple):
    """The kind of a credible interval, and its probability."""

    kind: str
    probability: float


class Table:
    """Statistics as (column, parameter), filled in as they come. The rest stay NaN."""

    def __init__(self, variables: Mapping[str, Draws], columns: Sequence[str]) -> None:
        self.sizes = {name: draws.size for name, draws in variables.items()}
        sizes = self.sizes.values()
        self._first = dict(zip(variables, itertools.accumulate(sizes, initial=0), strict=False))
        self.columns, self.values = list(columns), np.full((len(columns), sum(sizes)), np.nan)

    def fill(self, name: str, positions: np.ndarray, statistics: np.ndarray) -> None:
        """Set the leading columns for the parameters at these flat positions of a variable."""
        self.values[: len(statistics), self._first[name] + positions] = statistics

    def column(self, name: str, column: str) -> np.ndarray:
        """Return one statistic of a variable's parameters."""
        return self.values[self.columns.index(column), self._first[name] :][: self.sizes[name]]

    def as_frame(self, group: "xr.Dataset") -> "pd.DataFrame":
        """Return a row for each parameter, with its label in the group that it comes from."""
        import pandas as pd

        release_free_memory()  # or what reading has freed would lie beside the labels
        labels = [label for name in self.sizes for label in _row_labels(group[name])]
        return pd.DataFrame(self.values.T, labels, self.columns, copy=False)

    def as_dataset(self, group: "xr.Dataset") -> "xr.Dataset":
        """Return each variable with the dimension "summary" in place of its chains and draws."""
        import xarray as xr

        chosen = group[list(self.sizes)]
        if "summary" in chosen.variables:
            raise InputError("'summary' names a variable or a dimension. Leave it out, or fmt.")
        variables = {
            name: (
                ("summary", *chosen[name].dims[2:]),
                self.values[:, first : first + self.sizes[name]].reshape(
                    len(self.columns), *chosen[name].shape[2:]
                ),
            )
            for name, first in self._first.items()
        }
        labels = chosen.drop_dims(["chain", "draw"]).coords
        return xr.Dataset(variables, labels).assign_coords(summary=self.columns)


def _ranked(
    view: TraceView,
    variables: Mapping[str, Draws],
    context: AnalysisContext,
    group: str,
    interval: _Interval,
    superchains: int | Sequence[int] | None,
    evidence: "Evidence | None",
) -> Table:
    """Return ArviZ's columns, and add the scores of the same draws to the evidence."""
    from tracekit.diagnostics.evidence import Scores, count_superchains
    from tracekit.diagnostics.series import MIN_DRAWS, Batch
    from tracekit.diagnostics.verdict import can_be_scored

    if superchains is None and not is_prior(group):
        superchains = count_superchains(view) or None
    chain_groups = _parse_superchains(superchains, view.dataset(group).sizes["chain"])
    scorer = evidence.scorer if evidence and can_be_scored(evidence) else None
    step = evidence.step if evidence else 1
    ends_of = Batch.equal_tailed_interval if interval.kind == "eti" else Batch.shortest_interval

    def summarise_batch(batch: Batch) -> tuple[np.ndarray, Scores | None]:
        statistics = [batch.mean, batch.sd, *ends_of(batch, interval.probability)]
        if batch.draws >= MIN_DRAWS:
            statistics += [getattr(batch, name)() for name in _DIAGNOSTICS]
            if chain_groups:
                statistics.append(batch.r_hat_nested(chain_groups))
        scores = scorer(batch.thinned(step)) if scorer else None
        return np.where(batch.has_nan, np.nan, statistics), scores

    ends = [f"{interval.kind}{int(100 * interval.probability)}_{end}" for end in ("lb", "ub")]
    nested = ["r_hat_nested"] if chain_groups else []
    table = Table(variables, ["mean", "sd", *ends, *_DIAGNOSTICS, *nested])
    try:
        batches = map_parameters(variables, summarise_batch, context, "Summarising")
    except BudgetError as error:
        raise BudgetError(
            f"{error} With kind='moments' nothing is ranked.", error.smallest
        ) from None
    for name, positions, (statistics, scores) in batches:
        table.fill(name, positions, statistics)
        if evidence and scores and name in evidence.variables:
            evidence.add(name, positions, scores)
    return table


def _moments(view: TraceView, variables: Mapping[str, Draws], context: AnalysisContext) -> Table:
    """Return the columns that one pass gives."""
    from tracekit.diagnostics.agreement import Limits
    from tracekit.diagnostics.evidence import count_iterations, is_long_enough
    from tracekit.diagnostics.moments import COLUMNS

    table, limit = Table(variables, COLUMNS), math.inf
    if is_long_enough(view):
        limit = Limits(view.chains, count_iterations(view), view.draws, table.values.shape[1]).r_hat
    for name, positions, statistics in map_moments(variables, context, limit):
        table.fill(name, positions, statistics)
    return table


def _worst_rows(table: Table, evidence: "Evidence") -> list["VariableRegion"]:
    """Return the parameters in a table of moments that the verdict should rank."""
    suspects = []
    for name in evidence.variables.keys() & table.sizes.keys():
        mean, r_hat = (table.column(name, column) for column in ("mean", "r_hat"))
        r_hat = np.where(np.isfinite(mean), np.nan_to_num(r_hat), math.inf)
        index = np.unravel_index(r_hat.argmax(), evidence.variables[name].shape)
        suspects.append((-r_hat.max(), name, tuple(slice(int(i), int(i) + 1) for i in index)))
    return [(name, region) for _, name, region in sorted(suspects)[:_MAX_RANKED_ROWS]]


def _row_labels(variable: "xr.DataArray") -> Iterator[str]:
    """Yield a label such as "theta[a, 2]" for each of a variable's parameters."""
    axes = [[str(label) for label in variable[dim].values] for dim in variable.dims[2:]]
    for position in itertools.product(*axes):
        yield f"{variable.name}[{', '.join(position)}]" if position else str(variable.name)


def _parse_superchains(given: int | Iterable[int] | None, chains: int) -> list[int]:
    """Return the number of each chain's superchain, or an empty list if there are none."""
    if given is None:
        return []
    if isinstance(given, Iterable):
        groups = [whole_number("A superchain's number", group, 0) for group in given]
    else:
        count = whole_number("superchains", given, 2)
        groups = [chain * count // chains for chain in range(chains)] if count <= chains else []
    sizes = np.unique(groups, return_counts=True)[1]
    if len(groups) != chains or len(sizes) < 2 or len(set(sizes)) > 1:
        raise InputError(
            f"superchains must split the {chains} chains into two or more equal groups."
        )
    return groups
