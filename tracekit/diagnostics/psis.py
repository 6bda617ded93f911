"""Pareto-smoothed leave-one-out densities, computed in one pass over the draws.

Smoothing (Vehtari et al. 2024, "Pareto smoothed importance sampling") changes only an
observation's largest importance ratios. Those are kept, and the others only summed.
"""

import math

import numpy as np

from tracekit.budget import FLOAT64_BYTES

_MIN_TAIL = 5
MIN_SAMPLES = 5 * _MIN_TAIL
"""The tail of a short run is a fifth of its draws, so LOO needs this many."""

_VALUES_AT_ONCE = 2**15  # The temporaries then stay in a core's cache.


def tail_length(draws: int, r_eff: float) -> int:
    """Return how many of the largest ratios are smoothed, by the rule that ArviZ 1 follows."""
    length = int(3 * math.sqrt(draws / r_eff)) if draws * r_eff > 225 else draws // 5
    return min(max(length, _MIN_TAIL), draws - 1)


def bytes_per_observation(tail: int, *, has_scores: bool = False) -> int:
    """Return the memory that `RatioTails` needs for each observation."""
    ratios, sums, mask, results = 2 * (tail + 1), 3, 1, 4
    return ((1 + has_scores) * ratios + sums + mask + results) * FLOAT64_BYTES


class RatioTails:
    """Keeps the largest log importance ratios of some observations, and sums of the others.

    Its buffer holds twice as many as it keeps. Whenever that fills, the smaller half is dropped.
    If it `has_scores`, each draw comes with a number from 0 to 1, of which it finds the mean too.
    """

    def __init__(self, observations: int, tail: int, *, has_scores: bool = False) -> None:
        self._kept = tail + 1  # The largest ratio outside the tail marks where the tail starts.
        self._ratios = np.empty((observations, 2 * self._kept))
        self._scores = np.empty_like(self._ratios) if has_scores else None
        self._filled = self._draws = 0
        self._sums = np.full((3, observations), -np.inf)
        """The log sums of the dropped ratios, of their inverses, and of them times their scores."""
        self._is_masked = np.ones(observations, bool)
        """Whether the log likelihood has been exactly 0 at every draw."""

    def add(self, log_likelihood: np.ndarray, scores: np.ndarray | None = None) -> None:
        """Take in the log likelihood at some more draws, as (draw, observation)."""
        self._draws += len(log_likelihood)
        if self._is_masked.any():
            self._is_masked &= ~log_likelihood.any(axis=0)
        while len(log_likelihood):
            room = self._ratios.shape[1] - self._filled
            part, log_likelihood = log_likelihood[:room], log_likelihood[room:]
            for rows in self._row_blocks():
                into = self._ratios[rows, self._filled : self._filled + len(part)]
                np.negative(part[:, rows].T, out=into)
            if self._scores is not None and scores is not None:
                self._scores[:, self._filled : self._filled + len(part)] = scores[:room].T
                scores = scores[room:]
            self._filled += len(part)
            if self._filled == self._ratios.shape[1]:
                self._drop_smallest()

    def finish(self) -> np.ndarray:
        """Return rows of elpd and lppd, which are 0 if masked, Pareto k, and any mean score."""
        self._drop_smallest()
        results = np.hstack([self._smooth(rows) for rows in self._row_blocks()])
        results[:2, self._is_masked] = 0
        return results

    def _row_blocks(self) -> list[slice]:
        step = max(_VALUES_AT_ONCE // self._kept, 1)
        return [slice(start, start + step) for start in range(0, len(self._ratios), step)]

    @np.errstate(all="ignore")
    def _drop_smallest(self) -> None:
        if self._filled <= self._kept:
            return
        for rows in self._row_blocks():
            ratios = self._ratios[rows, : self._filled]
            cut, scored = self._filled - self._kept, []
            if self._scores is None:
                ranked = np.partition(ratios, cut, axis=1)
            else:
                order = np.argpartition(ratios, cut, axis=1)
                ranked, scores = (
                    np.take_along_axis(a, order, 1) for a in (ratios, self._scores[rows])
                )
                self._scores[rows, : self._kept] = scores[:, cut:]
                scored = [ranked[:, :cut] + np.log(scores[:, :cut])]
            dropped, ratios[:, : self._kept] = ranked[:, :cut], ranked[:, cut:]
            for sums, terms in zip(self._sums[:, rows], (dropped, -dropped, *scored), strict=False):
                np.logaddexp(sums, _log_sum_exp(terms), out=sums)
        self._filled = self._kept

    @np.errstate(all="ignore")
    def _smooth(self, rows: slice) -> np.ndarray:
        """Replace the tails by quantiles of fitted Pareto distributions, and return the results."""
        ratios = np.sort(self._ratios[rows, : self._kept], axis=1)
        largest, (dropped, likelihoods, scored) = ratios[:, -1:], self._sums[:, rows]
        lppd = np.logaddexp(likelihoods, _log_sum_exp(-ratios)) - math.log(self._draws)
        cutoff, raw = ratios[:, :1] - largest, ratios[:, 1:] - largest
        shape, scale = _fit_pareto(np.exp(raw) - np.exp(cutoff))
        levels = -np.log1p(-(np.arange(raw.shape[1]) + 0.5) / raw.shape[1])
        quantiles = np.exp(cutoff) + scale * np.expm1(shape * levels) / shape
        smooth = np.where(np.isfinite(quantiles), np.minimum(np.log(quantiles), 0), raw)
        body = np.logaddexp(dropped - largest[:, 0], cutoff[:, 0])
        # Outside the tail, a weight times its likelihood is 1.
        weighted = np.logaddexp(math.log(self._draws - raw.shape[1]), _log_sum_exp(smooth - raw))
        total = np.logaddexp(body, _log_sum_exp(smooth))
        results = [weighted - total - largest[:, 0], lppd, shape[:, 0]]
        if self._scores is not None:
            order = self._ratios[rows, : self._kept].argsort(axis=1)
            scores = np.take_along_axis(self._scores[rows], order, axis=1)
            in_tail = (np.exp(np.hstack([cutoff, smooth]) - total[:, None]) * scores).sum(axis=1)
            results.append(in_tail + np.exp(scored - largest[:, 0] - total))
        return np.array(results)


def _fit_pareto(excess: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the shape and scale of a generalised Pareto distribution for each sorted row.

    The estimate is that of Zhang and Stephens (2009), with PSIS's prior on the shape.
    """
    size = excess.shape[1]
    points = 30 + int(math.sqrt(size))
    quartile = excess[:, [int(size / 4 + 0.5) - 1]]
    quartile = np.where(quartile > excess[:, :1], quartile, np.nan)  # too flat to be fitted
    grid = 1 / excess[:, -1:] + (1 - np.sqrt(points / (np.arange(points) + 0.5))) / (3 * quartile)
    shapes = np.stack([np.log1p(-theta[:, None] * excess).mean(axis=1) for theta in grid.T], axis=1)
    profile = size * (np.log(-grid / shapes) - shapes - 1)
    theta = (grid * np.exp(profile - _log_sum_exp(profile)[:, None])).sum(axis=1, keepdims=True)
    shape = np.log1p(-theta * excess).mean(axis=1, keepdims=True)
    shrunk = (size * shape + 10 * 0.5) / (size + 10)
    return np.where(np.isnan(shrunk) & np.isfinite(quartile), np.inf, shrunk), -shape / theta


def _log_sum_exp(terms: np.ndarray) -> np.ndarray:
    """Return the logarithm of the sum of each row's exponentials, without overflow."""
    largest = terms.max(axis=1)
    largest[~np.isfinite(largest)] = 0
    return np.asarray(largest + np.log(np.exp(terms - largest[:, None]).sum(axis=1)))
