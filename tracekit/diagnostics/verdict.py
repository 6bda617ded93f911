"""The one judge of whether a trace's draws can be trusted."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from tracekit.budget import Budget
from tracekit.diagnostics import chains, geometry, sampler_stats
from tracekit.diagnostics.agreement import nested_r_hat_limit
from tracekit.diagnostics.batches import (
    THINNED_BUDGET,
    VariableRegion,
    each_batch,
    plan_thinned_batches,
)
from tracekit.diagnostics.divergences import divergences
from tracekit.diagnostics.evidence import (
    LOG_DENSITY,
    MIN_ITERATIONS,
    MIN_STORED_DRAWS,
    Evidence,
    Score,
    is_long_enough,
    quoted,
    scalar_stats,
)
from tracekit.diagnostics.series import MIN_DRAWS
from tracekit.diagnostics.wording import join_words
from tracekit.format.arrays import whole
from tracekit.format.verdict import UNMET_TARGET, Finding, Verdict
from tracekit.read.draws import Draws
from tracekit.read.view import TraceView
from tracekit.validation import plural

_KINDS_WITHOUT_WARNING = ("too_short", "unchecked")
"""These keep a verdict from being ok, but the user asked for so few draws or variables."""


def judged_variables(view: TraceView) -> dict[str, Draws]:
    """Return the stored latents or, if there are none or they are not known, all variables."""
    stored = view.real_variables("posterior")
    latents = set(view.fit.latents if view.fit else ())
    return {name: draws for name, draws in stored.items() if name in latents} or stored


def judge(
    view: TraceView,
    variables: Mapping[str, Draws],
    budget: Budget = THINNED_BUDGET,
    should_stop: Callable[[], bool] = lambda: False,
) -> Verdict:
    """Return the verdict on these variables, in this process. No budget is refused."""
    evidence = Evidence(view, variables)
    regions = [(name, whole(draws.shape)) for name, draws in evidence.variables.items()]
    return conclude(evidence, regions, budget, should_stop)


def can_be_scored(evidence: Evidence) -> bool:
    """Return whether the chains are long enough for any score to be used."""
    return is_long_enough(evidence.view) or bool(evidence.superchains)


def conclude(
    evidence: Evidence,
    unscored: Sequence[VariableRegion],
    budget: Budget,
    should_stop: Callable[[], bool] = lambda: False,
) -> Verdict:
    """Score some last regions, and return the verdict. It reads a few parameters again.

    If told to stop, it raises `InterruptedError`.
    """
    if unscored and can_be_scored(evidence):
        plan = plan_thinned_batches(evidence.variables, budget)
        for batch in each_batch(evidence.variables, evidence.scorer, plan, unscored):
            evidence.add(*batch)
            if should_stop():
                raise InterruptedError
    return Verdict(_findings(evidence), _describe_checks(evidence))


@np.errstate(all="ignore")
def _findings(evidence: Evidence) -> list[Finding]:
    """Return the faults, causes before their symptoms, and then the notes."""
    is_long = is_long_enough(evidence.view)
    findings = [*sampler_stats.rounding(evidence), *_not_finite(evidence)]
    notes: list[Finding] = []
    if is_long:
        findings += chains.frozen_chains(evidence)
        sums = list(geometry.unidentified_sums(evidence))
        unidentified = {name for finding in sums for name in finding.variables}
        disagreements = list(chains.disagreeing_chains(evidence, unidentified))
        failed = {name for finding in disagreements for name in finding.variables}
        if all(finding.kind != "label_switching" for finding in disagreements):
            for found in sums:
                if failed & set(found.variables):  # It is then the cause of the disagreement.
                    findings.append(dataclasses.replace(found, is_fault=True))
                else:
                    notes.append(found)
        findings += disagreements
        notes += geometry.piled_draws(evidence, left_out=failed)
    if evidence.superchains:
        findings += chains.disagreeing_superchains(evidence)
    findings += divergences(evidence)
    if is_long:
        findings += [*sampler_stats.odd_step_sizes(evidence), *sampler_stats.low_bfmi(evidence)]
    findings += [
        *sampler_stats.deep_trees(evidence),
        *_unmet_target(evidence),
        *_unjudged(evidence),
    ]
    notes += [*sampler_stats.abandoned_modes(evidence), *_prior_only(evidence.view)]
    return sorted(findings + notes, key=lambda finding: not finding.is_fault)


def calls_for_warning(finding: Finding) -> bool:
    """Return whether a finding is a sign that the draws are wrong."""
    return finding.is_fault and finding.kind not in _KINDS_WITHOUT_WARNING


def _not_finite(evidence: Evidence) -> Iterator[Finding]:
    if found := evidence.worst(Score.NOT_FINITE):
        message = (
            f"Some draws of {join_words([quoted(each.name) for each in found])} are NaN or "
            "infinite, and go unchecked. Look for an overflow, or a logarithm or a root of a "
            "negative number."
        )
        yield evidence.finding("not_finite", message, found)


def _prior_only(view: TraceView) -> Iterator[Finding]:
    if (fit := view.fit) and (names := list(fit.prior_only)):
        message = (
            f"No data depend on {join_words([quoted(name) for name in names])}, directly or "
            "through other parameters, so those draws follow the prior. If that is not intended, "
            "look for a term that the likelihood leaves out. Otherwise remove what is unused."
        )
        first_elements = [[0] * len(fit.sites[name].shape or ()) for name in names]
        yield Finding("prior_only", message, names, first_elements, is_fault=False)


def _unmet_target(evidence: Evidence) -> Iterator[Finding]:
    if unmet := evidence.view.manifest.progress.get(UNMET_TARGET):
        message = (
            f"The run reached its cap of draws unconverged: {unmet}. Resume it with more draws."
        )
        yield Finding("unmet_target", message)


def _unjudged(evidence: Evidence) -> Iterator[Finding]:
    if not can_be_scored(evidence):
        yield Finding(
            "too_short",
            f"The run is too short to judge its convergence, which takes {MIN_ITERATIONS} "
            f"iterations after warmup in each chain, with {MIN_STORED_DRAWS} of them stored, or "
            f"{MIN_DRAWS} draws of many chains in superchains.",
        )
    elif not evidence.has_moved.any():
        message = "Nothing that was examined varies, so convergence is unchecked. Store a latent."
        yield Finding("unchecked", message)


def _describe_checks(evidence: Evidence) -> str:
    """Return a sentence that lists each check which this trace allowed."""
    view, stats, checks = evidence.view, scalar_stats(evidence.view), []
    subjects = [LOG_DENSITY] if LOG_DENSITY in evidence.variables else []
    if evidence.parameter_count:
        subjects.append(plural(evidence.parameter_count, "parameter"))
    if evidence.superchains:
        largest = max([1, *evidence.worst(Score.NESTED_R_HAT).values()])
        limit = nested_r_hat_limit(evidence.limits, evidence.superchains)
        checks.append(
            f"nested R-hat across {evidence.superchains} superchains "
            f"(largest {largest:.3f}, limit {limit:.3f})"
        )
    if is_long_enough(view) and subjects:
        largest = max([1, *evidence.worst(Score.R_HAT).values()])
        checks.append(
            f"split R-hat of {join_words(subjects)} "
            f"(largest {largest:.3f}, limit {evidence.limits.r_hat:.3f})"
        )
        checks.append("ESS")
        if view.chains > 1:
            checks.append("each chain against the others")
        if view.chains > 1 and "step_size" in stats:
            checks.append("step sizes")
        if "energy" in stats:
            checks.append("E-BFMI")
    if "diverging" in stats:
        checks.append("divergences")
    return f"Checked {join_words(checks)}." if checks else "Nothing could be checked."
