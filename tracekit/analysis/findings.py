"""What a summary and the sampler's statistics say, in plain words."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from tracekit.read.trace import Trace, view_of

MOST_R_HAT = 1.01
LEAST_ESS = 400


@dataclass(frozen=True)
class Transitions:
    """For each chain; None where the sampler does not record it."""

    divergences: Any
    saturated: Any
    bfmi: Any


def worst_first(table: Any) -> Any:
    """The rows' positions, by how far R-hat or ESS is from its limit. NaN leads; constants end."""
    r_hat, ess = table["r_hat"].to_numpy(), table[["ess_bulk", "ess_tail"]].to_numpy().min(axis=1)
    score = np.fmax((r_hat - 1) / (MOST_R_HAT - 1), LEAST_ESS / ess)
    score = np.where(np.isnan(score), np.inf, np.where(table["sd"] == 0, 0, score))
    return np.argsort(-score, kind="stable")


def formatted(table: Any) -> list[list[str]]:
    """Rows of text, each led by its label."""

    def cell(column: str, value: float) -> str:
        if column.startswith("ess"):
            return f"{value:,.0f}"
        if column.startswith("r_hat"):
            return f"{value:.3f}"
        return f"{value:.2g}" if column.startswith("mcse") else f"{value:.5g}"

    rows = zip(table.index, table.to_numpy(), strict=True)
    return [[label, *map(cell, table.columns, values)] for label, values in rows]


def transitions(trace: Trace) -> Transitions:
    from tracekit.diagnostics.sampler_stats import estimate_bfmi

    stats = trace.sample_stats if "sample_stats" in view_of(trace).own_groups else {}

    def by_chain(name: str, statistic: Any) -> Any:
        if name not in stats or stats[name].ndim != 2:
            return None
        return np.array([statistic(chain.values) for chain in stats[name]])

    def bfmi(energy: Any) -> float:
        return float(estimate_bfmi(energy)) if len(energy) > 1 else math.nan

    counts = (by_chain(name, np.count_nonzero) for name in ("diverging", "reached_max_tree_depth"))
    return Transitions(next(counts), next(counts), by_chain("energy", bfmi))


def convergence_problems(table: Any) -> list[str]:
    moving, total = table[table["sd"] != 0], f"of {len(table):,} parameters"
    ess = moving[["ess_bulk", "ess_tail"]].min(axis=1)
    found = []
    if len(table) and not len(moving):
        found.append("Every parameter is constant: no chain has moved.")
    if count := int((~np.isfinite(table["mean"])).sum()):
        found.append(f"Draws are NaN or infinite for {count:,} {total}.")
    if count := int((moving["r_hat"] > MOST_R_HAT).sum()):
        found.append(
            f"R-hat is above {MOST_R_HAT} for {count:,} {total}, up to "
            f"{moving['r_hat'].max():.3f}: the chains do not agree yet."
        )
    if count := int((ess < LEAST_ESS).sum()):
        found.append(
            f"ESS is below {LEAST_ESS} for {count:,} {total}, down to {ess.min():,.0f}: "
            "estimates of them are noisy."
        )
    if len(moving) and moving["r_hat"].isna().all():
        found.append("R-hat needs at least two chains of four draws, so convergence is unchecked.")
    return found


def sampler_problems(found: Transitions, trace: Trace) -> list[str]:
    from tracekit.diagnostics.comparison import named_chains
    from tracekit.diagnostics.sampler_stats import MIN_BFMI

    problems, draws = [], trace.chains * trace.draws
    if found.divergences is not None and (count := found.divergences.sum()):
        problems.append(
            f"{count:,} of {draws:,} stored transitions diverged, so the draws may be biased. "
            "Raise target_accept, or reparameterise the model."
        )
    if found.saturated is not None and (count := found.saturated.sum()):
        problems.append(
            f"{count:,} of {draws:,} stored transitions reached the maximum tree depth, "
            "so chains may mix slowly."
        )
    if found.bfmi is not None and len(low := np.flatnonzero(found.bfmi < MIN_BFMI)):
        problems.append(
            f"The energy's BFMI is below {MIN_BFMI} in {named_chains(trace, low)}, "
            "which may miss the posterior's tails."
        )
    return problems
