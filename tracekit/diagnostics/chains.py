"""Findings about chains that do not agree: which ones, on what, and why."""

import dataclasses
import math
from collections.abc import Iterator, Sequence, Set

import numpy as np

from tracekit.diagnostics.agreement import OddChains, largest_offset, nested_r_hat_limit
from tracekit.diagnostics.evidence import LOG_DENSITY, Evidence, Parameter, Score, quoted
from tracekit.diagnostics.series import Batch
from tracekit.diagnostics.wording import join_words, mean_and_sd, name_chains
from tracekit.format.verdict import Finding

_MAX_EXPLAINED_VARIABLES = 6
_MAX_COMPONENTS = 32  # of a mixture whose labels may have switched
_MODE_GAP = 3
"""Chains whose means are this many within-chain standard deviations apart are in two modes."""
_LARGE_DENSITY_GAP = 10
"""A mode whose log density is lower by more than this is unlikely to hold any mass."""


def frozen_chains(evidence: Evidence) -> Iterator[Finding]:
    """Find chains that never move."""
    # Without the log density, constants may be all that was looked at.
    has_moved = evidence.has_moved
    if not has_moved.all() and (has_moved.any() or LOG_DENSITY in evidence.variables):
        frozen = np.flatnonzero(~has_moved)
        message = (
            f"The draws of {name_chains(evidence.view, frozen)} never change, so they are not a "
            "sample of the posterior. Give initial_values inside the bulk of the posterior, "
            "lengthen the warmup, or rescale the model."
        )
        yield evidence.finding("stuck", message, chains=frozen)


def disagreeing_superchains(evidence: Evidence) -> Iterator[Finding]:
    """Find parameters in which the chains have not forgotten where they started."""
    limit = nested_r_hat_limit(evidence.limits, evidence.superchains)
    if failed := {p: v for p, v in evidence.worst(Score.NESTED_R_HAT).items() if v > limit}:
        message = (
            "The chains have not forgotten where they started, so do not rely on these draws: "
            f"superchains disagree on {_names(list(failed))}, with nested R-hat up to "
            f"{max(failed.values()):.3g}. Try a longer warmup. If they still disagree, the "
            "posterior has several modes or is not identified."
        )
        yield evidence.finding("not_converged", message, failed)


def disagreeing_chains(evidence: Evidence, unidentified: Set[str]) -> Iterator[Finding]:
    """Find chains that disagree or mix slowly, and tell label switching and modes from that.

    A chain that rests apart in `unidentified` variables alone is on a ridge, and not in a mode.
    """
    if not (failed := _failed_parameters(evidence)):
        return
    explained = [each for each in failed if each.name != LOG_DENSITY][:_MAX_EXPLAINED_VARIABLES]
    explained += [each for each in failed if each.name == LOG_DENSITY]
    values = {each: evidence.read(each) for each in explained}
    odd = {each: evidence.limits.find_odd_chains(Batch(v[None])) for each, v in values.items()}
    # Each set of chains gets one reason. Slow mixing is given only if there is no other.
    reasons: dict[frozenset[int], str] = {}
    for each, chains in odd.items():
        reason = _explain(evidence, each, values[each], chains)
        reasons.setdefault(frozenset(chains.apart + chains.drifting), reason)
    shown = [reason for chains, reason in reasons.items() if chains] or [*reasons.values()]
    kind, advice = "not_converged", _advice_on_mixing(evidence)
    at_fault = next((chains for chains in reasons if chains), frozenset())
    if in_modes := [each for each in explained if _is_in_modes(values[each], odd[each])]:
        density = Parameter(LOG_DENSITY, 0)
        # The log density says best which chains are the wrong ones.
        apart = odd[density if density in in_modes else in_modes[0]].apart
        at_fault, names = frozenset(apart), {each.name for each in in_modes} - {LOG_DENSITY}
        if density not in failed and (permuted := _switched_labels(evidence, in_modes)):
            failed = [*permuted, *failed]
            kind, advice = "label_switching", _advice_on_labels(permuted)
        elif not (names and names <= unidentified):
            kind, advice = "separate_modes", _advice_on_modes(evidence, apart, density in failed)
    largest = max(evidence.worst(Score.R_HAT).values(), default=math.inf)
    smallest = 1 / max(evidence.worst(Score.INVERSE_ESS).values(), default=math.inf)
    message = (
        f"The chains have not converged, so do not rely on these draws: they disagree on "
        f"{_names(failed)}, with split R-hat up to {largest:.3g} and ESS down to {smallest:,.0f}. "
        f"{' '.join(shown[:2])} {advice}"
    )
    yield evidence.finding(kind, message, failed, sorted(at_fault))


def _failed_parameters(evidence: Evidence) -> list[Parameter]:
    """Return the worst parameter of each variable that fails a test, the worst first."""
    limits, severities = evidence.limits, []
    for score, ideal, limit in (
        (Score.R_HAT, 1, limits.r_hat),
        (Score.OFFSET, 0, limits.offset),
        (Score.INVERSE_ESS, 0, 1 / limits.ess),
    ):
        worst = evidence.worst(score).items()
        severities += [
            ((value - ideal) / (limit - ideal), p) for p, value in worst if value > limit
        ]
    failed: dict[str, Parameter] = {}
    for _, parameter in sorted(severities, key=lambda pair: -pair[0]):
        failed.setdefault(parameter.name, parameter)
    return list(failed.values())


def _names(parameters: Sequence[Parameter]) -> str:
    return join_words(list(dict.fromkeys(quoted(each.name) for each in parameters)))


def _explain(evidence: Evidence, parameter: Parameter, values: np.ndarray, odd: OddChains) -> str:
    """Say how the odd chains differ in one parameter."""
    view, subject, (apart, drifting, furthest) = evidence.view, evidence.describe(parameter), odd
    sentences = []
    if apart:
        others = np.delete(values, apart + drifting, axis=0)
        sentences.append(
            f"In {name_chains(view, apart)}, {subject} is {mean_and_sd(values[apart])}, "
            f"against {mean_and_sd(others)} in the rest."
        )
    if drifting:
        first, second = np.array_split(values[drifting[0]], 2)
        example = f" in {name_chains(view, drifting[:1])}" if len(drifting) > 1 else ""
        sentences.append(
            f"In {name_chains(view, drifting)}, {subject} drifts: from {mean_and_sd(first)} "
            f"in the first half to {mean_and_sd(second)} in the second{example}."
        )
    slow = f"All chains mix slowly in {subject}; {name_chains(view, [furthest])} is furthest out."
    return " ".join(sentences) or slow


def _is_in_modes(values: np.ndarray, odd: OddChains) -> bool:
    """Return whether some chains have settled, but far from the rest."""
    if not odd.apart or len(odd.drifting) > len(values) / 4:
        return False
    rest = np.delete(values, odd.apart + odd.drifting, axis=0)
    gaps = np.abs(values[odd.apart].mean(axis=1) - rest.mean())
    spreads = values[odd.apart].std(axis=1)
    is_far = gaps > _MODE_GAP * (spreads + rest.std(axis=1).mean()) / 2
    return bool((is_far & (spreads > 0)).any())


def _switched_labels(evidence: Evidence, in_modes: Sequence[Parameter]) -> list[Parameter]:
    """Return the parameters on which the chains agree once each draw's components are sorted.

    The components lie along an axis of one variable, or else are the scalars that are in modes.
    """
    found = [
        each
        for each in in_modes
        if any(_agree_when_sorted(evidence, line) for line in _lines_through(evidence, each))
    ]
    scalars = [each for each in in_modes if evidence.variables[each.name].size == 1]
    pairs = ((one, other) for i, one in enumerate(scalars) for other in scalars[:i])
    for group in (scalars, *pairs) if not found and len(scalars) > 1 else ():
        if _agree_when_sorted(evidence, np.stack([evidence.read(each) for each in group], -1)):
            return list(group)
    return found


def _lines_through(evidence: Evidence, parameter: Parameter) -> Iterator[np.ndarray]:
    """Yield the elements along each short axis through one, as (chain, draw, element)."""
    draws, index = evidence.variables[parameter.name], evidence.index(parameter)
    for axis, length in enumerate(draws.shape):
        if 1 < length <= _MAX_COMPONENTS:
            line = [slice(i, i + 1) for i in index]
            line[axis] = slice(0, length)
            yield draws.read(range(draws.chains), range(draws.count), tuple(line))


def _agree_when_sorted(evidence: Evidence, components: np.ndarray) -> bool:
    components.sort(axis=-1)
    limits = dataclasses.replace(evidence.limits, parameters=components.shape[-1])
    batches = (Batch(values[None].astype(float)) for values in np.moveaxis(components, -1, 0))
    return not any(b.r_hat() > limits.r_hat or largest_offset(b) > limits.offset for b in batches)


def _advice_on_mixing(evidence: Evidence) -> str:
    run = evidence.view.run
    is_diagonal = run is not None and run.adaptation == "stan"
    other_warmup = ", or adaptation='auto', which learns correlations" if is_diagonal else ""
    return (
        f"Try a longer warmup and more draws{other_warmup}. If the chains still disagree, the "
        "posterior has several modes or is not identified: tighten the priors, or constrain the "
        "model."
    )


def _advice_on_labels(permuted: Sequence[Parameter]) -> str:
    return (
        f"This is label switching: the chains agree once each draw of {_names(permuted)} is "
        "sorted. Order the components in the model, or use only quantities that do not depend on "
        "their order."
    )


def _advice_on_modes(evidence: Evidence, apart: list[int], differ_in_density: bool) -> str:
    weigh = "The share of chains in a mode says nothing of its mass."
    if not differ_in_density:
        alike = " with the same log density" if LOG_DENSITY in evidence.variables else ""
        return (
            f"These are separate modes{alike}. {weigh} If they mirror each other, constrain the "
            "model to one of them."
        )
    density = evidence.read(Parameter(LOG_DENSITY, 0))
    gap = density[apart].mean() - np.delete(density, apart, axis=0).mean()
    found = (
        f"These are separate modes: the log density is {'lower' if gap < 0 else 'higher'} by "
        f"{abs(gap):,.1f} in {name_chains(evidence.view, apart)}."
    )
    if abs(gap) < _LARGE_DENSITY_GAP:
        return f"{found} {weigh} Tighten the priors if one of them makes no sense."
    return (
        f"{found} The lower one probably holds no mass, so start every chain near the higher one "
        "with initial_values."
    )
