"""Reading a summary table for people: the order of its rows, and its numbers as text."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import pandas as pd

# Vehtari et al. (2021) recommend these for one parameter. Here they only weigh R-hat against ESS.
_MAX_R_HAT = 1.01
_MIN_ESS = 400

_NUMBER_FORMATS = {"ess": ",.0f", "r": ".3f", "mcse": ".2g"}
"""The format of a column, by the first word of its name."""


def worst_first(table: "pd.DataFrame") -> np.ndarray:
    """Return the rows' positions, ordered by how far R-hat or ESS is beyond its limit.

    Rows with NaN come first, and constants last.
    """
    r_hat, ess = table["r_hat"].to_numpy(), _smallest_ess(table)
    score = np.fmax((r_hat - 1) / (_MAX_R_HAT - 1), _MIN_ESS / ess)
    score = np.where(np.isnan(score), np.inf, np.where(table["sd"] == 0, 0, score))
    return np.argsort(-score, kind="stable")


def scalars_first(table: "pd.DataFrame", sizes: Sequence[int], count: int) -> np.ndarray:
    """Return the positions of `count` rows: the scalars, and then the worst of the others.

    `sizes` are those of the table's variables. The scalars leave the others a quarter of the rows.
    """
    order = worst_first(table)
    is_scalar = np.repeat(np.equal(sizes, 1), sizes)[order]
    scalars, others = order[is_scalar], order[~is_scalar]
    scalars = scalars[: count - min(len(others), count // 4)]
    return np.concatenate([scalars, others[: count - len(scalars)]])


def formatted(table: "pd.DataFrame") -> list[list[str]]:
    """Return each row as text: its label, and then its numbers."""
    formats = [_NUMBER_FORMATS.get(column.split("_")[0], ".5g") for column in table.columns]
    rows = zip(table.index, table.to_numpy(), strict=True)
    return [[label, *map(format, values, formats)] for label, values in rows]


def _smallest_ess(table: "pd.DataFrame") -> np.ndarray:
    """Return each row's smaller ESS or, in a table of moments, the one that its MCSE implies."""
    if "ess_bulk" in table:
        return np.asarray(np.fmin(table["ess_bulk"], table["ess_tail"]))
    return np.asarray((table["sd"] / table["mcse_mean"]) ** 2)
