"""A cheap verdict on whether a run has converged."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from tracekit.diagnostics import sampler_stats
from tracekit.diagnostics.batches import each_batch, plan_small_batches
from tracekit.diagnostics.comparison import (
    ChainComparison,
    iterations_of,
    joined,
    measure,
    named_chains,
    scalar_stats,
)
from tracekit.diagnostics.subsample import choose_parameters, thinned
from tracekit.read.draws import Draws
from tracekit.read.trace import Trace, view_of

MIN_ITERATIONS = 100
MIN_ITERATIONS_OF_MANY = 40
"""For each chain, where all of them together have `MIN_TOTAL_ITERATIONS`."""
MIN_TOTAL_ITERATIONS = 1000
MIN_STORED_DRAWS = 20


class Verdict(NamedTuple):
    checked: str
    """A sentence on what was checked, or on why nothing was."""
    problems: list[str]


CUT_SHORT = Verdict("The check of convergence was cut short.", [])


def is_long_enough(trace: Trace) -> bool:
    iterations = iterations_of(trace)
    are_many = iterations * trace.chains >= MIN_TOTAL_ITERATIONS
    needed = MIN_ITERATIONS_OF_MANY if are_many else MIN_ITERATIONS
    return iterations >= needed and trace.draws >= MIN_STORED_DRAWS


def judge(trace: Trace, names: Sequence[str], budget: int, give_up: Callable[[], bool]) -> Verdict:
    """Check the sampler's statistics, and a bounded sample of the named variables."""
    if not is_long_enough(trace):
        return Verdict(
            f"The run is too short to judge its convergence, which takes {MIN_ITERATIONS} "
            f"iterations after warmup in each chain, with {MIN_STORED_DRAWS} of them stored.",
            [],
        )
    stored = view_of(trace).real_variables("posterior")
    variables = {name: thinned(stored[name]) for name in names if name in stored}
    comparison = ChainComparison(trace, variables, budget)
    if boxes := choose_parameters(variables):
        for batch in each_batch(variables, measure, plan_small_batches(variables, budget), boxes):
            comparison.add(*batch)
            if give_up():
                return CUT_SHORT
    problems = comparison.problems() + _low_bfmi(trace)
    if comparison.with_nan:
        problems.append(f"Some draws of {joined(comparison.with_nan)} are NaN, and go unchecked.")
    return Verdict(_checked(trace, variables, comparison), problems)


def _checked(trace: Trace, variables: Mapping[str, Draws], comparison: ChainComparison) -> str:
    stats = scalar_stats(trace)
    subjects = ["the log density"] if "lp" in stats else []
    if total := sum(draws.size for draws in variables.values()):
        share = f"{comparison.examined:,} of " if comparison.examined < total else ""
        subjects.append(f"{share}{total:,} parameter{'s' if total > 1 else ''}")
    if not subjects:
        return "Nothing is stored by which to judge convergence."
    checks = [f"split R-hat of {joined(subjects)} (largest {comparison.largest_r_hat:.3f})"]
    if trace.chains > 1:
        checks.append("each chain against the others")
        if "step_size" in stats:
            checks.append("step sizes")
    if "energy" in stats:
        checks.append("E-BFMI")
    return f"Checked {joined(checks)}."


def _low_bfmi(trace: Trace) -> list[str]:
    if (energy := scalar_stats(trace).get("energy")) is None:
        return []
    estimates = sampler_stats.recent_bfmi(energy)
    if not (low := sampler_stats.low_bfmi(estimates, trace.draws)):
        return []
    return [
        f"E-BFMI is below {sampler_stats.MIN_BFMI} in {named_chains(trace, low)}, down to "
        f"{estimates[low].min():.2g}, so the sampler may miss the posterior's tails. "
        "Reparameterise the model: a hierarchy often needs its non-centred form."
    ]
