"""The report's plots, as PNG data URLs. None holds a user's text: that stays in the page."""

import base64
import io
import math
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from scipy import stats

from tracekit.analysis.findings import LEAST_ESS, MOST_R_HAT

COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#8a6d3b", "#7a5195", "#555555")
_ALARM = "#c62828"
_MOST_POINTS = 1500
_RANK_BINS = 20


def trace_and_ranks(values: Any, diverging: Any) -> str:
    """Both are (chain, draw). Ranks are among all chains, though only the first are drawn."""
    figure, (left, right) = _panels(1.9, 3, 2)
    draws = values.shape[1]
    shown = slice(None, None, math.ceil(draws / _MOST_POINTS))
    ranks = stats.rankdata(np.nan_to_num(values)).reshape(values.shape)
    for chain, colour in zip(range(len(values)), COLOURS, strict=False):
        left.plot(np.arange(draws)[shown], values[chain, shown], color=colour, lw=0.6, alpha=0.75)
        counts, edges = np.histogram(ranks[chain], _RANK_BINS, (0.5, values.size + 0.5))
        right.stairs(counts, edges, baseline=None, color=colour, lw=1.3)
    if diverging is not None and len(at := np.flatnonzero(diverging.any(axis=0))):
        at = at[:: math.ceil(len(at) / _MOST_POINTS)]
        left.vlines(at, 0, 0.06, transform=left.get_xaxis_transform(), color=_ALARM, lw=0.8)
    right.axhline(draws / _RANK_BINS, color="black", lw=0.8, ls="--")
    left.set(xlabel="draw", xlim=(0, max(draws - 1, 1)))
    right.set(xlabel="rank among all draws", ylabel="draws", ylim=(0, None))
    return _as_url(figure)


def spread(table: Any) -> str:
    figure, panels = _panels(2.2, 1, 1, 1)
    columns = ("r_hat", "R-hat", MOST_R_HAT), ("ess_bulk", "bulk ESS", LEAST_ESS)
    for axes, (column, name, limit) in zip(
        panels, (*columns, ("ess_tail", "tail ESS", LEAST_ESS)), strict=True
    ):
        values = table[column].to_numpy()
        values = values[np.isfinite(values)]
        span = values.min(initial=limit), values.max(initial=limit)
        axes.hist(values, 40, range=span, color=COLOURS[0], log=len(values) > 1000)
        axes.axvline(limit, color=_ALARM, lw=1, ls="--")
        axes.set(xlabel=name, ylabel="parameters")
        axes.xaxis.set_major_locator(MaxNLocator(5))
        if len(values) <= 1000:
            axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    return _as_url(figure)


def energy_and_divergences(energy: Any, diverging: Any) -> str:
    figure, (left, right) = _panels(2.2, 1, 1)
    left.set_visible(energy is not None)
    right.set_visible(diverging is not None)
    if energy is not None:
        kinds = {
            "energy": energy - energy.mean(axis=1, keepdims=True),
            "change in one transition": np.diff(energy, axis=1),
        }
        for (label, values), colour in zip(kinds.items(), COLOURS, strict=False):
            if len(finite := values[np.isfinite(values)]):
                left.hist(finite, 50, density=True, alpha=0.6, color=colour, label=label)
        left.set(xlabel="energy, centred", yticks=[])
        if left.patches:
            left.legend(frameon=False, fontsize="small")
    if diverging is not None:
        for chain, colour in zip(diverging, COLOURS, strict=False):
            right.plot(np.cumsum(chain), color=colour, lw=1.3)
        most = max(diverging.sum(axis=1).max(), 1)
        right.set(xlabel="draw", ylabel="divergences so far", ylim=(-0.05 * most, 1.05 * most))
        right.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    return _as_url(figure)


def _panels(height: float, *widths: int) -> tuple[Any, Any]:
    figure = Figure((9.6, height), dpi=150, layout="constrained")
    panels = figure.subplots(1, len(widths), width_ratios=widths)
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(labelsize="small")
    return figure, panels


def _as_url(figure: Any) -> str:
    figure.savefig(image := io.BytesIO(), format="png", metadata={"Software": None})
    return "data:image/png;base64," + base64.b64encode(image.getvalue()).decode()
