"""The summary table of a trace: means, intervals, effective sample sizes and R-hat."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from tracekit.analysis.context import analysis_context, map_parameters
from tracekit.budget import Budget
from tracekit.errors import InputError, warn
from tracekit.read.opening import as_trace
from tracekit.read.trace import Trace, view_of
from tracekit.target import Location
from tracekit.validation import real_between, whole_number
from tracekit.waiting import preserve_interrupts

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr
    from distributed import Client

_DIAGNOSTICS = ("ess_bulk", "ess_tail", "r_hat", "mcse_mean", "mcse_sd")
"""These columns are computed by the methods of `Batch` that have the same names."""


def summary(
    trace: Trace | Location,
    var_names: str | Sequence[str] | None = None,
    memory_budget: int | str = "256MiB",
    *,
    group: str = "posterior",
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
        var_names: The variables to summarise. "~name" leaves one out.
        ci_prob, ci_kind: The credible interval: "eti" has equal tails, and "hdi" is the shortest.
        superchains: Adds the column `r_hat_nested`. Give a number of equal groups of consecutive
            chains, or each chain's group. By default they are those of the run, if it has any.
        client: A Dask client. Its workers then do the work, each within the budget.
    """
    table, problems = summarise(
        as_trace(trace),
        var_names,
        memory_budget,
        group=group,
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
    trace: Trace,
    var_names: str | Sequence[str] | None,
    memory_budget: int | str,
    *,
    group: str = "posterior",
    ci_prob: float = 0.89,
    ci_kind: str = "eti",
    superchains: int | Sequence[int] | None = None,
    progress: bool,
    client: "Client | None",
) -> tuple["pd.DataFrame", list[str]]:
    """Return the table, and sentences that name the chains which disagree with the others."""
    import pandas as pd

    from tracekit.diagnostics.agreement import Disagreement, measure_disagreement
    from tracekit.diagnostics.comparison import ChainComparison, is_long_enough
    from tracekit.diagnostics.series import MIN_DRAWS, Batch
    from tracekit.diagnostics.superchains import count_superchains

    view, budget = view_of(trace), Budget.parse(memory_budget)
    ci_prob = real_between("ci_prob", ci_prob, 0, 1)
    if ci_kind not in ("eti", "hdi"):
        raise InputError(f"ci_kind must be 'eti' or 'hdi', not {ci_kind!r}.")
    if superchains is None:
        superchains = count_superchains(trace) or None
    chain_groups = _parse_superchains(superchains, trace.chains)
    variables = view.real_variables(group, var_names)
    for name in view.variables(group, var_names):
        if name not in variables:
            warn(f"{name!r} is complex, so it is left out.")
    view.common_draws(group)  # This raises if a chain has no draws yet.
    compare = group == "posterior" and is_long_enough(trace)
    comparison = ChainComparison(trace, variables, budget) if compare else None
    interval = Batch.equal_tailed_interval if ci_kind == "eti" else Batch.shortest_interval

    def summarise_batch(batch: Batch) -> tuple[np.ndarray, Disagreement | None]:
        statistics = [batch.mean, batch.sd, *interval(batch, ci_prob)]
        if batch.draws >= MIN_DRAWS:  # Otherwise the remaining columns stay NaN.
            statistics += [getattr(batch, name)() for name in _DIAGNOSTICS]
            if chain_groups:
                statistics.append(batch.r_hat_nested(chain_groups))
        disagreement = measure_disagreement(batch) if compare else None
        return np.where(batch.has_nan, np.nan, statistics), disagreement

    ends = [f"{ci_kind}{int(100 * ci_prob)}_{end}" for end in ("lb", "ub")]
    columns = ["mean", "sd", *ends, *_DIAGNOSTICS, *(["r_hat_nested"] if chain_groups else [])]
    sizes = [draws.size for draws in variables.values()]
    first_rows = dict(zip(variables, itertools.accumulate(sizes, initial=0), strict=False))
    values = np.full((len(columns), sum(sizes)), np.nan)
    with analysis_context(trace, budget, progress, client) as context:
        batches = map_parameters(variables, summarise_batch, context, "Summarising")
        for name, positions, (statistics, disagreement) in batches:
            values[: len(statistics), first_rows[name] + positions] = statistics
            if comparison and disagreement:
                comparison.add(name, positions, disagreement)
    if trace.chains == 1:  # as in ArviZ
        values[columns.index("r_hat")] = np.nan
    labels = [label for name in variables for label in _row_labels(trace[group][name])]
    table = pd.DataFrame(values.T, labels, columns, copy=False)
    return table, comparison.problems() if comparison else []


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
