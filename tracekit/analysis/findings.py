"""Reading a summary table for people: its worst rows, its numbers as text, and its problems."""

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import pandas as pd

    from tracekit.read.view import TraceView

# These are the limits that Vehtari et al. (2021) recommend.
MAX_R_HAT = 1.01
MIN_ESS = 400

_NUMBER_FORMATS = {"ess": ",.0f", "r": ".3f", "mcse": ".2g"}
"""The format of a column, by the first word of its name."""


def worst_first(table: "pd.DataFrame") -> np.ndarray:
    """Return the rows' positions, ordered by how far R-hat or ESS is beyond its limit.

    Rows with NaN come first, and constants last.
    """
    r_hat, ess = table["r_hat"].to_numpy(), _smallest_ess(table)
    score = np.fmax((r_hat - 1) / (MAX_R_HAT - 1), MIN_ESS / ess)
    score = np.where(np.isnan(score), np.inf, np.where(table["sd"] == 0, 0, score))
    return np.argsort(-score, kind="stable")


def formatted(table: "pd.DataFrame") -> list[list[str]]:
    """Return each row as text: its label, and then its numbers."""
    formats = [_NUMBER_FORMATS.get(column.split("_")[0], ".5g") for column in table.columns]
    rows = zip(table.index, table.to_numpy(), strict=True)
    return [[label, *map(format, values, formats)] for label, values in rows]


def convergence_problems(table: "pd.DataFrame", view: "TraceView") -> list[str]:
    """Return a sentence for each kind of problem that the table shows."""
    moving, total = table[table["sd"] != 0], f"of {len(table):,} parameters"
    ess = _smallest_ess(moving)
    problems = []
    if len(table) and not len(moving):
        problems.append("Every parameter is constant: no chain has moved.")
    if count := int((~np.isfinite(table["mean"])).sum()):
        problems.append(f"Draws are NaN or infinite for {count:,} {total}.")
    name, r_hat, limit = _decisive_r_hat(moving, view)
    if count := int((r_hat > limit).sum()):
        problems.append(
            f"{name} is above {limit:.3g} for {count:,} {total}, up to "
            f"{r_hat.max():.3f}: the chains do not agree yet."
        )
    if count := int((ess < MIN_ESS).sum()):
        problems.append(
            f"ESS is below {MIN_ESS} for {count:,} {total}, down to {np.nanmin(ess):,.0f}: "
            "estimates of them are noisy."
        )
    if len(moving) and moving["r_hat"].isna().all():
        problems.append(
            "R-hat needs at least two chains of four draws, so convergence is unchecked."
        )
    return problems


def _smallest_ess(table: "pd.DataFrame") -> np.ndarray:
    """Return each row's smaller ESS or, in a table of moments, the one that its MCSE implies."""
    if "ess_bulk" in table:
        return np.asarray(np.fmin(table["ess_bulk"], table["ess_tail"]))
    return np.asarray((table["sd"] / table["mcse_mean"]) ** 2)


def _decisive_r_hat(
    table: "pd.DataFrame", view: "TraceView"
) -> tuple[str, "pd.Series[float]", float]:
    """Return the R-hat to go by: its name, values and limit. Short chains inflate the plain one."""
    from tracekit.diagnostics.comparison import MIN_ITERATIONS
    from tracekit.diagnostics.superchains import count_superchains, nested_r_hat_limit

    count = count_superchains(view)
    if count and view.draws < MIN_ITERATIONS and "r_hat_nested" in table:
        limit = nested_r_hat_limit(view.chains, count, len(table))
        return "Nested R-hat", table["r_hat_nested"], limit
    return "R-hat", table["r_hat"], MAX_R_HAT
