"""The finding on divergences, with the parameters and the region that set them apart."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import special

from tracekit.diagnostics.evidence import LOG_DENSITY, Evidence, Parameter, Score, quoted
from tracekit.diagnostics.sampler_stats import advice_on_centring, count_events
from tracekit.diagnostics.wording import join_words, rounded
from tracekit.format.verdict import Finding

_FALSE_NAMING_RATE = 0.2
"""How often a variable may be named by chance. It is only a place to look, so a hint is enough."""
_MAX_CULPRITS = 5
_MIN_PLACES = 3  # Fewer divergences outline no region.
_HIGH_TARGET_ACCEPT = 0.99
_MANY_HALVINGS = 4  # These shorten a step by more than a higher target_accept would.


class _Cut(NamedTuple):
    """A limit, and the shares of the divergent draws and of the others that lie within it."""

    limit: float
    divergent: float
    others: float


def divergences(evidence: Evidence) -> Iterator[Finding]:
    """Find divergent transitions, and say where in the posterior they happen."""
    counts, total = count_events(evidence.view, "diverging")
    if not counts.any():
        return
    sentences = [
        f"{counts.sum():,} of {total:,} transitions after warmup diverged, so the draws may be "
        "biased."
    ]
    if culprits := _culprits(evidence):
        sentences.append(_describe_region(evidence, culprits[0]))
        if others := [quoted(each.name) for each in culprits[1:]]:
            sentences.append(f"They also stand out in {join_words(others)}.")
    elif evidence.worst(Score.DIVERGENCE):
        sentences.append("No parameter sets them apart by more than chance would.")
    sentences += [advice_on_centring(evidence.view), _advice(evidence, culprits)]
    message = " ".join(filter(None, sentences))
    yield evidence.finding("divergences", message, culprits, np.flatnonzero(counts))


def _culprits(evidence: Evidence) -> list[Parameter]:
    """Return the parameters that set the divergent draws apart by more than chance would."""
    if (diverging := evidence.diverging) is None:
        return []
    # A stuck chain diverges many times in one place, so this is Kish's effective number of places.
    edges = np.flatnonzero(np.diff(np.pad(diverging, ((0, 0), (1, 1)))))
    lengths = edges[1::2] - edges[::2]
    if len(lengths) < _MIN_PLACES:
        return []
    places = lengths.sum() ** 2 / (lengths**2).sum()
    precision = math.sqrt(places / (1 - diverging.mean()))
    worst = {p: v for p, v in evidence.worst(Score.DIVERGENCE).items() if p.name != LOG_DENSITY}
    log_chances = {}
    for parameter, score in worst.items():
        # Each element is tested on both sides, for its location and for its spread.
        tests = 4 * evidence.variables[parameter.name].size * len(worst)
        log_chances[parameter] = math.log(tests) + special.log_ndtr(-score * precision)
    named = [each for each in worst if log_chances[each] < math.log(_FALSE_NAMING_RATE)]
    return sorted(named, key=log_chances.__getitem__)[:_MAX_CULPRITS]


def _describe_region(evidence: Evidence, parameter: Parameter) -> str:
    """Describe the range of a parameter that best tells the divergent draws from the rest."""
    assert evidence.diverging is not None
    values, diverging = evidence.read(parameter).ravel(), evidence.diverging.ravel()
    middle = float(np.median(values))
    away = np.abs(values - middle)
    keys = {"at most": values, "at least": -values, "within": away, "more than": -away}
    regions = {side: _best_cut(key, diverging) for side, key in keys.items()}
    side = max(regions, key=lambda side: regions[side].divergent - regions[side].others)
    cut, divergent, others = regions[side]
    if side in ("within", "more than"):
        place = f"{abs(cut):.2g} {'of' if side == 'within' else 'from'} {rounded(middle, abs(cut))}"
    else:
        place = rounded(cut if side == "at most" else -cut, float(np.median(away)))
    return (
        f"They gather where {evidence.describe(parameter)} is {side} {place}: "
        f"{divergent:.0%} of them are there, against {others:.0%} of the other draws."
    )


def _best_cut(key: np.ndarray, diverging: np.ndarray) -> _Cut:
    """Return the upper limit on a key under which divergent draws most outweigh the others."""
    cuts, rest = np.sort(key[diverging]), np.sort(key[~diverging])
    divergent, others = (each.searchsorted(cuts, "right") / len(each) for each in (cuts, rest))
    at = (divergent - others).argmax()
    return _Cut(cuts[at], divergent[at], others[at])


def _advice(evidence: Evidence, culprits: list[Parameter]) -> str:
    remedy = "look for a jump or a hard bound in the log density"
    if culprits:
        remedy = (
            f"look at how {quoted(culprits[0].name)} enters the model: a prior that keeps it out "
            "of that region may help"
        )
    settings = evidence.view.manifest.run
    accept, halvings = settings.get("target_accept"), settings.get("max_step_halvings")
    if isinstance(halvings, int) and halvings >= _MANY_HALVINGS:
        return f"Steps {2**halvings:,} times shorter have failed there too, so {remedy}."
    if isinstance(accept, float) and accept >= _HIGH_TARGET_ACCEPT:
        return f"The steps are short already, so {remedy}."
    return f"Raise target_accept, or {remedy}."
