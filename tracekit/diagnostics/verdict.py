"""A cheap verdict on whether a run has converged."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from tracekit.budget import Budget
from tracekit.diagnostics.agreement import measure_disagreement
from tracekit.diagnostics.batches import each_batch, plan_thinned_batches
from tracekit.diagnostics.comparison import (
    LOG_DENSITY,
    MIN_ITERATIONS,
    MIN_STORED_DRAWS,
    ChainComparison,
    is_long_enough,
)
from tracekit.diagnostics.sampler_stats import bfmi_problems, scalar_stats
from tracekit.diagnostics.series import MIN_DRAWS
from tracekit.diagnostics.subsample import choose_parameters, thin_draws
from tracekit.diagnostics.superchains import SuperchainComparison, count_superchains
from tracekit.diagnostics.wording import join_words
from tracekit.read.draws import Draws
from tracekit.read.view import TraceView
from tracekit.validation import plural


class Verdict(NamedTuple):
    """What a check of convergence looked at, and the warnings that it found cause for."""

    checked: str
    """A sentence on what was checked, or on why nothing was."""
    problems: list[str]


CUT_SHORT = Verdict("The check of convergence was cut short.", [])
_TOO_SHORT_TO_COMPARE = "The chains are too short to be compared one by one."


def judge(
    view: TraceView, names: Sequence[str], budget: int, should_stop: Callable[[], bool]
) -> Verdict:
    """Check the sampler's statistics, and a bounded sample of the named variables."""
    superchains = count_superchains(view)
    if not is_long_enough(view) and not superchains:
        return Verdict(
            f"The run is too short to judge its convergence, which takes {MIN_ITERATIONS} "
            f"iterations after warmup in each chain, with {MIN_STORED_DRAWS} of them stored, or "
            f"{MIN_DRAWS} draws of many chains in superchains.",
            [],
        )
    stored = view.real_variables("posterior")
    variables = {name: thin_draws(stored[name]) for name in names if name in stored}
    checks: list[str] = []
    problems: list[str] = []
    if superchains:
        labelled = {repr(name): draws for name, draws in variables.items()}
        if (log_density := scalar_stats(view).get("lp")) is not None:
            labelled[LOG_DENSITY] = thin_draws(log_density)
        nested = SuperchainComparison(view.chains, superchains)
        nested.measure(labelled, Budget(budget), should_stop)
        if should_stop():
            return CUT_SHORT
        checks, problems = [nested.describe()], nested.problems()
    if not is_long_enough(view):
        return Verdict(f"Checked {join_words(checks)}. {_TOO_SHORT_TO_COMPARE}", problems)
    comparison = ChainComparison(view, variables, Budget(budget))
    if regions := choose_parameters(variables):
        plan = plan_thinned_batches(variables, Budget(budget))
        for batch in each_batch(variables, measure_disagreement, plan, regions):
            comparison.add(*batch)
            if should_stop():
                return CUT_SHORT
    problems += comparison.problems() + bfmi_problems(view)
    if with_nan := comparison.variables_with_nan:
        problems.append(f"Some draws of {join_words(with_nan)} are NaN, and go unchecked.")
    if not (checks := checks + _list_checks(view, variables, comparison)):
        return Verdict("Nothing is stored by which to judge convergence.", problems)
    return Verdict(f"Checked {join_words(checks)}.", problems)


def _list_checks(
    view: TraceView, variables: Mapping[str, Draws], comparison: ChainComparison
) -> list[str]:
    """Return a phrase for each comparison of single chains that this trace allowed."""
    stats, compared = scalar_stats(view), comparison.parameter_count
    subjects = [LOG_DENSITY] if "lp" in stats else []
    if total := sum(draws.size for draws in variables.values()):
        share = f"{compared:,} of " if compared < total else ""
        subjects.append(share + plural(total, "parameter"))
    if not subjects:
        return []
    checks = [f"split R-hat of {join_words(subjects)} (largest {comparison.largest_r_hat:.3f})"]
    if view.chains > 1:
        checks.append("each chain against the others")
        if "step_size" in stats:
            checks.append("step sizes")
    if "energy" in stats:
        checks.append("E-BFMI")
    return checks
