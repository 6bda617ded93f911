"""Findings from the sampler's own statistics: rounding, step sizes, energies and tree depths."""

import math
from collections.abc import Iterator
from typing import Literal

import numpy as np

from tracekit.diagnostics.agreement import FALSE_ALARM_RATE, normal_limit
from tracekit.diagnostics.evidence import Evidence, count_iterations, scalar_stats
from tracekit.diagnostics.wording import join_words, name_chains
from tracekit.format.run_record import MAX_ROUNDING, ChainProgress, PrecisionReason, decode_progress
from tracekit.format.verdict import Finding
from tracekit.read.view import TraceView

_MIN_BFMI = 0.3
_HEALTHY_BFMI = 0.6  # A chain is flagged only if one with this E-BFMI would seldom look so bad.
_MAX_STEP_SIZE_RATIO = 10
_MAX_ENERGIES_PER_CHAIN = 4000
_MAX_VALUES_PER_READ = 2**15
_MANY_DEEP_TREES = 0.05
"""A tree that is cut short biases nothing. Beyond this share, the chains hardly explore."""


def count_events(
    view: TraceView, name: Literal["diverging", "reached_max_tree_depth"]
) -> tuple[np.ndarray, int]:
    """Count a kind of transition in each chain. Also return the number of transitions in all.

    A run's own counts include the iterations that thinning dropped. They serve if no draw is cut.
    """
    progress, thin = _progress_of_chains(view), view.run.thin if view.run else 1
    if all(0 <= chain.draws - count_iterations(view) < thin and chain.draws for chain in progress):
        counts = [each.divergences if name == "diverging" else each.saturated for each in progress]
        return np.array(counts), sum(chain.draws for chain in progress)
    found = np.zeros(view.chains, int)
    if (stored := scalar_stats(view).get(name)) is not None and stored.count:
        for span in stored.spans(_MAX_VALUES_PER_READ // view.chains):
            found += (stored.read(range(view.chains), span) > 0).sum(axis=(1, 2))
    return found, view.chains * view.draws


def rounding(evidence: Evidence) -> Iterator[Finding]:
    """Find chains that warmup left where float32 is too coarse."""
    moved = np.array([chain.rounding or 0 for chain in _progress_of_chains(evidence.view)])
    if len(coarse := np.flatnonzero(moved > MAX_ROUNDING)):
        run = evidence.view.run
        remedy = "Sample with precision='float64'."
        if run and run.precision_reason is PrecisionReason.MODEL:
            remedy = "Rewrite the model so that it can run in float64."
        message = (
            f"The precision is too low: rounding to float32 moves the log density by about "
            f"{moved.max():.2g}, so the draws may be wrong. {remedy}"
        )
        yield evidence.finding("precision", message, chains=coarse)


def abandoned_modes(evidence: Evidence) -> Iterator[Finding]:
    """Note the chains that warmup moved out of a poor local mode."""
    gains = np.array([chain.mode_gain for chain in _progress_of_chains(evidence.view)])
    if len(moved := np.flatnonzero(gains)):
        message = (
            f"Warmup moved {name_chains(evidence.view, moved)} out of a region whose log density "
            f"is at least {gains[moved].min():,.0f} below the best that was found, and whose mass "
            "seemed negligible. If it may be a real mode, start chains there with initial_values."
        )
        yield evidence.finding("local_mode", message, chains=moved, is_fault=False)


def deep_trees(evidence: Evidence) -> Iterator[Finding]:
    """Find transitions that were cut short at the maximum tree depth."""
    counts, total = count_events(evidence.view, "reached_max_tree_depth")
    if counts.any():
        depth = evidence.view.manifest.run.get("max_tree_depth")
        depth = depth[-1] if isinstance(depth, list | tuple) else depth  # the one after warmup
        message = (
            f"{counts.sum():,} of {total:,} transitions after warmup reached the maximum tree "
            f"depth{f' of {depth}' if depth else ''}, so chains may mix slowly. Raise "
            "max_tree_depth, or look for parameters that the data hardly identify."
        )
        is_fault = bool(counts.sum() > _MANY_DEEP_TREES * total)
        yield evidence.finding("tree_depth", message, (), np.flatnonzero(counts), is_fault=is_fault)


def odd_step_sizes(evidence: Evidence) -> Iterator[Finding]:
    """Find chains whose last step size is far from that of the others."""
    if (stored := scalar_stats(evidence.view).get("step_size")) is None:
        return
    sizes = stored.read(range(stored.chains), range(stored.count)[-1:]).ravel().astype(float)
    # This is the upper quartile, because stuck chains have small steps and may be the majority.
    usual = float(np.quantile(np.nan_to_num(sizes), 0.75, method="higher"))
    is_usual = (usual / _MAX_STEP_SIZE_RATIO <= sizes) & (sizes <= usual * _MAX_STEP_SIZE_RATIO)
    if usual > 0 and len(odd := np.flatnonzero(~is_usual)):
        message = (
            f"The step size of {name_chains(evidence.view, odd)} is far from the others' "
            f"({join_words([f'{size:.2g}' for size in sizes[odd]])}, against {usual:.2g}), so "
            "warmup ended in another part of the posterior there. Lengthen the warmup, or give "
            "initial_values."
        )
        yield evidence.finding("step_size", message, chains=odd)


def low_bfmi(evidence: Evidence) -> Iterator[Finding]:
    """Find a recent E-BFMI that is low in most chains, or clearly low in some."""
    if (energy := scalar_stats(evidence.view).get("energy")) is None:
        return
    chains, recent = range(energy.chains), range(energy.count)[-_MAX_ENERGIES_PER_CHAIN:]
    step = max(_MAX_VALUES_PER_READ // len(recent), 1)
    parts = (energy.read(chains[first : first + step], recent) for first in chains[::step])
    bfmi = np.concatenate([estimate_bfmi(part[..., 0]) for part in parts])
    limit = _MIN_BFMI
    if np.count_nonzero(bfmi < _MIN_BFMI) <= len(chains) / 2:
        # Short chains give noisy estimates. For an AR(1) series, this is the standard error of the
        # estimate's logarithm.
        error = math.sqrt((4 / _HEALTHY_BFMI - 1) / len(recent))
        by_chance = _HEALTHY_BFMI * math.exp(-normal_limit(FALSE_ALARM_RATE / len(chains)) * error)
        limit = min(limit, by_chance)
    if len(low := np.flatnonzero(bfmi < limit)):
        message = (
            f"E-BFMI is below {_MIN_BFMI} in {name_chains(evidence.view, low)}, down to "
            f"{bfmi[low].min():.2g}, so the sampler may miss the posterior's tails. Look for a "
            "scale that many parameters share, or a prior with very heavy tails. "
            f"{advice_on_centring(evidence.view)}"
        )
        yield evidence.finding("low_bfmi", message.strip(), chains=low)


def advice_on_centring(view: TraceView) -> str:
    """Return a sentence on what is left to do about hierarchies, given what warmup did."""
    if view.run is None:
        return "If the model is a hierarchy, try its non-centred form."
    if view.fit and view.fit.library in ("stanli", "bridgestan"):
        return (
            "Warmup cannot see into a Stan program, and so learns no centring. If the model is a "
            "hierarchy, try its non-centred form."
        )
    if view.run.reparameterized:
        sites = join_words([repr(name) for name in view.run.reparameterized])
        return f"Warmup has already learnt the centring of {sites}."
    if view.run.reparameterize is False or view.run.adaptation == "stan":
        return "If the model is a hierarchy, the default settings would learn its centring."
    return ""


def _progress_of_chains(view: TraceView) -> list[ChainProgress]:
    """Return what the run that made each chain counted. Another sampler's chains have zeros."""
    stored = {id(store): decode_progress(store.manifest) for store in view.source.stores}
    return [stored[id(store)][chain] for store, chain in view.source.chain_origins]


def estimate_bfmi(energies: np.ndarray) -> np.ndarray:
    """Estimate the Bayesian fraction of missing information (Betancourt 2016) along the last axis.

    It is NaN where the energy never changes.
    """
    energies = energies.astype(float)
    with np.errstate(all="ignore"):
        jumps = np.square(np.diff(energies)).mean(axis=-1)
        return np.asarray(jumps / energies.var(axis=-1, ddof=1))
