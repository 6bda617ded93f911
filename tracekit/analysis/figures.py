"""The report's plots, as PNG data URLs. They hold no text of the user's, which stays in HTML."""

import base64
import io
import math
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from scipy.stats import kstwo

COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#8a6d3b", "#7a5195", "#555555")
"""One for each chain. Any further chains are not drawn."""

_RED = "#c62828"
_MAX_POINTS = 1500
_RANK_BINS = 20
_MAX_BINS = 60
_MAX_LINEAR_COUNT = 1000  # A histogram of more parameters has a log scale.
_HISTOGRAMS = {"r_hat": "R-hat", "ess_bulk": "bulk ESS", "ess_tail": "tail ESS"}
_SKEW_FOR_LOG_SCALE = 50  # a positive parameter's median over its least draw


def trace_and_ranks(values: np.ndarray, diverging: np.ndarray | None) -> str:
    """Plot one parameter's draws, and their ranks among all chains. Arrays are (chain, draw)."""
    figure, (left, right) = _panels(height=1.9, widths=[3, 2])
    draws = values.shape[1]
    shown = np.arange(0, draws, math.ceil(draws / _MAX_POINTS))
    ranks = untied_ranks(values)
    for chain, chain_ranks, colour in zip(values, ranks, COLOURS, strict=False):
        left.plot(shown, chain[shown], color=colour, lw=0.6, alpha=0.75)
        counts, edges = np.histogram(chain_ranks, _RANK_BINS, (0.5, values.size + 0.5))
        right.stairs(counts, edges, baseline=None, color=colour, lw=1.3)
    if diverging is not None and len(ticks := np.flatnonzero(diverging.any(axis=0))):
        ticks = ticks[:: math.ceil(len(ticks) / _MAX_POINTS)]
        left.vlines(ticks, 0, 0.06, transform=left.get_xaxis_transform(), color=_RED, lw=0.8)
    right.axhline(draws / _RANK_BINS, color="black", lw=0.8, ls="--")
    left.set(xlabel="draw", xlim=(0, max(draws - 1, 1)))
    right.set(xlabel="rank among all draws", ylabel="draws", ylim=(0, None))
    return _as_url(figure)


def untied_ranks(values: np.ndarray) -> np.ndarray:
    """Rank draws from 1, with ties in random order, so that a discrete variable's plot is flat."""
    luck = np.random.default_rng(0).random(values.size)
    order = np.lexsort((luck, values.ravel()))
    return np.argsort(order).reshape(values.shape) + 1


def divergent_region(culprits: list[np.ndarray], diverging: np.ndarray) -> str:
    """Plot the first parameter's divergent draws beside the rest, and against a second if given."""
    figure, (left, right) = _panels(height=3, widths=[1, 1])
    first, flags = culprits[0].ravel(), diverging.ravel()
    is_log = _needs_log_scale(first)
    low, high = np.nanquantile(first, [0, 1])
    edges = (np.geomspace if is_log else np.linspace)(low, high, 41)
    others = culprits[1].ravel() if len(culprits) > 1 else np.indices(diverging.shape)[1].ravel()
    for chosen, colour, label in ((~flags, COLOURS[0], "other"), (flags, _RED, "divergent")):
        shares = np.histogram(first[chosen], edges)[0] / chosen.sum()
        left.stairs(shares, edges, fill=True, color=colour, alpha=0.55, label=label)
        shown = np.flatnonzero(chosen)[:: math.ceil(chosen.sum() / (2 * _MAX_POINTS))]
        right.plot(first[shown], others[shown], ".", color=colour, ms=3, alpha=0.6)
    for axes in (left, right):
        axes.set(xlabel="the likeliest culprit", xscale="log" if is_log else "linear")
    left.set(ylabel="share of its kind")
    left.legend(frameon=False, fontsize="small")
    right.set(ylabel="the next" if len(culprits) > 1 else "draw")
    right.set(yscale="log" if _needs_log_scale(others) else "linear")
    return _as_url(figure)


def _needs_log_scale(values: np.ndarray) -> bool:
    return bool(values.min() > 0 and np.median(values) > _SKEW_FOR_LOG_SCALE * values.min())


def r_hat_and_ess(table: pd.DataFrame) -> str:
    """Plot histograms of R-hat and ESS over all parameters."""
    figure, panels = _panels(height=2.2, widths=[1, 1, 1])
    for axes, (column, label) in zip(panels, _HISTOGRAMS.items(), strict=True):
        values = table[column].to_numpy()
        values = values[np.isfinite(values)]
        span = (
            (values.min(initial=1), values.max(initial=1))
            if column == "r_hat"
            else (0, values.max(initial=1))
        )
        axes.hist(values, 40, range=span, color=COLOURS[0], log=len(values) > _MAX_LINEAR_COUNT)
        axes.set(xlabel=label, ylabel="parameters")
        axes.xaxis.set_major_locator(MaxNLocator(5))
        if len(values) <= _MAX_LINEAR_COUNT:
            axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    return _as_url(figure)


def energy_and_divergences(energy: np.ndarray | None, diverging: np.ndarray | None) -> str:
    """Plot the energy beside its changes, and each chain's running count of divergences."""
    figure, (left, right) = _panels(height=2.2, widths=[1, 1])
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
        top = max(diverging.sum(axis=1).max(), 1)
        right.set(xlabel="draw", ylabel="divergences so far", ylim=(-0.05 * top, 1.05 * top))
        right.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    return _as_url(figure)


def data_and_replicates(observed: np.ndarray, replicates: np.ndarray) -> str:
    """Plot the distribution of the data among those of some replicates, as (replicate, value)."""
    figure, (left, right) = _panels(height=2.6, widths=[1, 1])
    observed, replicates = observed[np.isfinite(observed)].astype(float), replicates.astype(float)
    finite = replicates[np.isfinite(replicates)]
    shown = np.append(observed, np.quantile(finite, [0.01, 0.99]) if finite.size else 0)
    low, high = shown.min(), shown.max()
    bins = int(np.clip(math.sqrt(observed.size), _RANK_BINS, _MAX_BINS))
    edges = np.histogram_bin_edges(shown, bins)
    if (observed % 1 == 0).all() and (finite % 1 == 0).all():  # Each bin gets as many values.
        width = math.ceil((high - low + 1) / bins)
        edges = math.floor(low) - 0.5 + width * np.arange(math.ceil((high - low + 2) / width) + 1.0)
    steps = np.linspace(edges[0], edges[-1], _MAX_POINTS // 4)
    faint, bold = {"color": COLOURS[0], "lw": 0.7, "alpha": 0.3}, {"color": "black", "lw": 1.6}
    lines: list[tuple[np.ndarray, dict[str, Any]]] = [(each, faint) for each in replicates]
    for values, style in [*lines, (observed, bold)]:
        size = max(values.size, 1)
        left.stairs(np.histogram(values, edges)[0] / size, edges, baseline=None, **style)
        right.plot(steps, np.sort(values).searchsorted(steps, "right") / size, **style)
    left.set(xlabel="value", ylabel="share", ylim=(0, None))
    right.set(xlabel="value", ylabel="share at or below it")
    return _as_url(figure)


def calibration(values: np.ndarray) -> str:
    """Plot values that should be uniform: their histogram, and their ECDF's distance from that."""
    figure, (left, right) = _panels(height=2.2, widths=[1, 1])
    bins = int(np.clip(values.size // 10, 5, _RANK_BINS))
    left.hist(values.clip(0, 1), bins, range=(0, 1), color=COLOURS[0])
    left.axhline(values.size / bins, color="black", lw=0.8, ls="--")
    steps, band = np.linspace(0, 1, _MAX_POINTS // 4), kstwo.isf(0.05, values.size)
    right.axhspan(-band, band, color="#e1e5e8")
    right.plot(
        steps, np.sort(values).searchsorted(steps, "right") / values.size - steps, color=COLOURS[0]
    )
    left.set(xlabel="LOO-PIT", ylabel="rows", xlim=(0, 1))
    right.set(xlabel="LOO-PIT", ylabel="excess share below it", xlim=(0, 1))
    return _as_url(figure)


def _panels(height: float, widths: list[int]) -> tuple[Figure, list[Axes]]:
    """Make a figure as wide as the page, with panels of these relative widths side by side."""
    figure = Figure((9.6, height), dpi=150, layout="constrained")
    for axes in figure.subplots(1, len(widths), width_ratios=widths):
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(labelsize="small")
    return figure, figure.axes


def _as_url(figure: Figure) -> str:
    """Render a figure as a data URL."""
    figure.savefig(image := io.BytesIO(), format="png", metadata={"Software": None})
    return "data:image/png;base64," + base64.b64encode(image.getvalue()).decode()
