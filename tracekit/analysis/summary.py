"""`tracekit.summary`."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tracekit.analysis.passes import each_series, means_for
from tracekit.budget import parse_budget
from tracekit.errors import InputError, warn
from tracekit.read.opening import as_trace
from tracekit.read.trace import Trace, view_of
from tracekit.target import Location
from tracekit.validation import real_between, whole_number
from tracekit.waiting import preserve_interrupts

if TYPE_CHECKING:
    import pandas as pd

    from tracekit.diagnostics.series import Batch

_DIAGNOSTICS = ("ess_bulk", "ess_tail", "r_hat", "mcse_mean", "mcse_sd")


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
    client: Any = None,
) -> "pd.DataFrame":
    """ArviZ's summary table, unrounded, for the draws that every chain has.

    Chains that have not converged are named in a `TracekitWarning`.

    Args:
        trace: A trace or its location. It may be unfinished.
        var_names: The variables to take; "~name" leaves one out.
        ci_prob, ci_kind: The interval: "eti" has equal tails, and "hdi" is the shortest.
        superchains: Adds the column `r_hat_nested`. A number of equal groups of consecutive
            chains, or each chain's group.
        client: A `dask.distributed.Client`, whose workers then do the work, each in the budget.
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
    client: Any,
) -> tuple["pd.DataFrame", list[str]]:
    """Return the table, and sentences that name the chains which disagree with the others."""
    import pandas as pd

    from tracekit.diagnostics.comparison import ChainComparison
    from tracekit.diagnostics.verdict import is_long_enough

    budget = parse_budget(memory_budget)
    ci_prob = real_between("ci_prob", ci_prob, 0, 1)
    if ci_kind not in ("eti", "hdi"):
        raise InputError(f"ci_kind must be 'eti' or 'hdi', not {ci_kind!r}.")
    groups = _superchains(superchains, trace.chains)
    variables = view_of(trace).real_variables(group, var_names)
    for name in (
        name for name in view_of(trace).variables(group, var_names) if name not in variables
    ):
        warn(f"{name!r} is complex, so it is left out.")
    view_of(trace).common_draws(group)
    interval = [f"{ci_kind}{int(100 * ci_prob)}_{end}" for end in ("lb", "ub")]
    columns = ["mean", "sd", *interval, *_DIAGNOSTICS, *(["r_hat_nested"] if groups else [])]
    sizes = [draws.size for draws in variables.values()]
    starts = dict(zip(variables, itertools.accumulate([0, *sizes]), strict=False))
    values = np.empty((len(columns), sum(sizes)))
    comparison = None
    if group == "posterior" and is_long_enough(trace):
        comparison = ChainComparison(trace, variables, budget)
    rows = functools.partial(_rows_and_measures, ci_prob, ci_kind, groups, comparison is not None)
    with means_for(trace, budget, progress, client) as means:
        for name, at, (found, measures) in each_series(variables, rows, means, "Summarising"):
            values[:, starts[name] + at] = found
            if comparison:
                comparison.add(name, at, measures)
    if trace.chains == 1:  # as in ArviZ
        values[columns.index("r_hat")] = np.nan
    labels = [label for name in variables for label in _labels(trace[group][name])]
    table = pd.DataFrame(values.T, labels, columns, copy=False)
    return table, comparison.problems() if comparison else []


def _rows_and_measures(
    ci_prob: float, ci_kind: str, superchains: list[int], compare: bool, batch: "Batch"
) -> tuple[Any, Any]:
    from tracekit.diagnostics.comparison import measure

    return _rows(ci_prob, ci_kind, superchains, batch), measure(batch) if compare else None


def _rows(ci_prob: float, ci_kind: str, superchains: list[int], batch: "Batch") -> Any:
    from tracekit.diagnostics.series import MIN_DRAWS

    values = np.full((4 + len(_DIAGNOSTICS) + bool(superchains), len(batch.mean)), np.nan)
    values[:2] = batch.mean, batch.sd
    if ci_kind == "eti":
        values[2:4] = batch.quantile((1 - ci_prob) / 2), batch.quantile(1 - (1 - ci_prob) / 2)
    else:
        values[2:4] = batch.shortest_interval(ci_prob)
    if batch.draws >= MIN_DRAWS:
        values[4:9] = [getattr(batch, name)() for name in _DIAGNOSTICS]
        values[9:] = batch.r_hat_nested(superchains) if superchains else np.nan
    values[:, batch.has_nan] = np.nan
    return values


def _labels(variable: Any) -> Iterator[str]:
    axes = [[str(label) for label in variable[dim].values] for dim in variable.dims[2:]]
    for position in itertools.product(*axes):
        yield f"{variable.name}[{', '.join(position)}]" if position else variable.name


def _superchains(given: Any, chains: int) -> list[int]:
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
