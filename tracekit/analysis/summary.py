"""The summary table of a trace: means, intervals, effective sample sizes and R-hat."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tracekit.analysis.context import AnalysisContext, analysis_context, map_moments, map_parameters
from tracekit.budget import Budget
from tracekit.errors import BudgetError, InputError, warn
from tracekit.format.schema import is_prior
from tracekit.machine import release_free_memory
from tracekit.read.draws import Draws
from tracekit.read.view import TraceView
from tracekit.trace import TraceLike, as_view
from tracekit.validation import listing, real_between, whole_number
from tracekit.waiting import preserve_interrupts

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr
    from distributed import Client

_DIAGNOSTICS = ("ess_bulk", "ess_tail", "r_hat", "mcse_mean", "mcse_sd")
"""These columns are computed by the methods of `Batch` that have the same names."""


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
    progress: bool = True,
    client: "Client | None" = None,
) -> "pd.DataFrame":
    """Return ArviZ's summary table, unrounded, for the draws that every chain has.

    Chains that have not converged are named in a `TracekitWarning`.

    Args:
        trace: A trace or its location. It may be unfinished.
        var_names: The variables to summarise. "~name" leaves one out. Complex ones are always
            left out.
        kind: "moments" gives only the mean, the sd, a batch-means `mcse_mean` and plain split
            R-hat. It ranks nothing, so it is far faster, and its memory is the same for any length.
        ci_prob, ci_kind: The credible interval: "eti" has equal tails, and "hdi" is the shortest.
        superchains: Adds the column `r_hat_nested`. Give a number of equal groups of consecutive
            chains, or each chain's group. A group must share a start. By default they are the
            run's, and with under 100 draws the command and the report then go by this column.
        client: A Dask client. Its workers then do the work, each within the budget.
    """
    table, problems = summarise(
        as_view(trace),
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
    for problem in problems:
        warn(problem)
    return table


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
) -> tuple["pd.DataFrame", list[str]]:
    """Return the table, and sentences that name the chains which disagree with the others."""
    import pandas as pd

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
    with analysis_context(view, budget, progress, client) as context:
        if kind == "moments":
            table, problems = _moments(view, variables, context, group)
        else:
            interval = _Interval(ci_kind, ci_prob)
            table, problems = _ranked(view, variables, context, group, interval, superchains)
    if view.dataset(group).sizes["chain"] == 1:  # as in ArviZ
        table.values[table.columns.index("r_hat")] = np.nan
    release_free_memory()  # or what reading has freed would lie beside the labels
    labels = [label for name in variables for label in _row_labels(view.dataset(group)[name])]
    return pd.DataFrame(table.values.T, labels, table.columns, copy=False), problems


class _Interval(NamedTuple):
    """The kind of a credible interval, and its probability."""

    kind: str
    probability: float


class _Table:
    """Statistics as (column, parameter), filled in as they come. The rest stay NaN."""

    def __init__(self, variables: Mapping[str, Draws], columns: Sequence[str]) -> None:
        sizes = [draws.size for draws in variables.values()]
        self._first = dict(zip(variables, itertools.accumulate(sizes, initial=0), strict=False))
        self.columns, self.values = list(columns), np.full((len(columns), sum(sizes)), np.nan)

    def fill(self, name: str, positions: np.ndarray, statistics: np.ndarray) -> None:
        """Set the leading columns for the parameters at these flat positions of a variable."""
        self.values[: len(statistics), self._first[name] + positions] = statistics


def _ranked(
    view: TraceView,
    variables: Mapping[str, Draws],
    context: AnalysisContext,
    group: str,
    interval: _Interval,
    superchains: int | Sequence[int] | None,
) -> tuple[_Table, list[str]]:
    """Return ArviZ's columns, and the problems that comparing the chains shows."""
    from tracekit.diagnostics.agreement import Disagreement, measure_disagreement
    from tracekit.diagnostics.comparison import ChainComparison, is_long_enough
    from tracekit.diagnostics.series import MIN_DRAWS, Batch
    from tracekit.diagnostics.superchains import count_superchains

    if superchains is None and not is_prior(group):
        superchains = count_superchains(view) or None
    chain_groups = _parse_superchains(superchains, view.dataset(group).sizes["chain"])
    compare = group == "posterior" and is_long_enough(view)
    comparison = ChainComparison(view, variables, context.budget) if compare else None
    ends_of = Batch.equal_tailed_interval if interval.kind == "eti" else Batch.shortest_interval

    def summarise_batch(batch: Batch) -> tuple[np.ndarray, Disagreement | None]:
        statistics = [batch.mean, batch.sd, *ends_of(batch, interval.probability)]
        if batch.draws >= MIN_DRAWS:
            statistics += [getattr(batch, name)() for name in _DIAGNOSTICS]
            if chain_groups:
                statistics.append(batch.r_hat_nested(chain_groups))
        disagreement = measure_disagreement(batch) if compare else None
        return np.where(batch.has_nan, np.nan, statistics), disagreement

    ends = [f"{interval.kind}{int(100 * interval.probability)}_{end}" for end in ("lb", "ub")]
    nested = ["r_hat_nested"] if chain_groups else []
    table = _Table(variables, ["mean", "sd", *ends, *_DIAGNOSTICS, *nested])
    try:
        batches = map_parameters(variables, summarise_batch, context, "Summarising")
    except BudgetError as error:
        raise BudgetError(
            f"{error} With kind='moments' nothing is ranked.", error.smallest
        ) from None
    for name, positions, (statistics, disagreement) in batches:
        table.fill(name, positions, statistics)
        if comparison and disagreement:
            comparison.add(name, positions, disagreement)
    return table, comparison.problems() if comparison else []


def _moments(
    view: TraceView, variables: Mapping[str, Draws], context: AnalysisContext, group: str
) -> tuple[_Table, list[str]]:
    """Return the columns that one pass gives, and a warning if R-hat is beyond all chance."""
    from tracekit.diagnostics.agreement import Limits
    from tracekit.diagnostics.comparison import count_iterations, is_long_enough
    from tracekit.diagnostics.moments import COLUMNS

    table, largest = _Table(variables, COLUMNS), dict.fromkeys(variables, 1.0)
    for name, positions, statistics in map_moments(variables, context):
        table.fill(name, positions, statistics)
        largest[name] = np.fmax.reduce(statistics[COLUMNS.index("r_hat")], initial=largest[name])
    if group != "posterior" or not is_long_enough(view) or not table.values.size:
        return table, []
    limit = Limits(view.chains, count_iterations(view), view.draws, table.values.shape[1]).r_hat
    if not (failed := [name for name in largest if largest[name] > limit]):
        return table, []
    return table, [
        f"The chains have not converged in {listing(failed)}: split R-hat is up to "
        f"{max(largest.values()):.3g}. Summarise those with kind='all' to see which are at fault."
    ]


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
