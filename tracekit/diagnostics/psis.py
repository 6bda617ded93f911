"""Pareto-smoothed leave-one-out densities, from draws that pass by once.

Smoothing (Vehtari et al. 2024, "Pareto smoothed importance sampling") changes only an
observation's largest importance ratios. Those are kept, and the others only summed.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

LEAST_TAIL = 5
_AT_ONCE = 2**15  # values; the temporaries then stay in a core's cache


class Pointwise(NamedTuple):
    elpd: Array
    lppd: Array
    pareto_k: Array


def tail_length(draws: int, r_eff: float) -> int:
    return int(3 * math.sqrt(draws / r_eff)) if draws * r_eff > 225 else draws // 5


class Tails:
    """For some observations. It holds `2 * (tail + 1)` numbers for each."""

    def __init__(self, observations: int, tail: int) -> None:
        self._kept = tail + 1  # the largest ratio outside the tail is where that starts
        self._ratios = np.empty((observations, 2 * self._kept))
        self._filled = self._draws = 0
        self._sums = np.full((2, observations), -np.inf)
        """The log sums of the dropped ratios, and of their inverses, which are likelihoods."""
        self._is_masked = np.ones(observations, bool)
        """Whether the log likelihood has been exactly 0 at every draw."""

    def add(self, log_likelihood: Array) -> None:
        """Takes (draw, observation)."""
        self._draws += len(log_likelihood)
        if self._is_masked.any():
            self._is_masked &= ~log_likelihood.any(axis=0)
        while len(log_likelihood):
            room = self._ratios.shape[1] - self._filled
            part, log_likelihood = log_likelihood[:room], log_likelihood[room:]
            for rows in self._row_blocks():
                into = self._ratios[rows, self._filled : self._filled + len(part)]
                np.negative(part[:, rows].T, out=into)
            self._filled += len(part)
            if self._filled == self._ratios.shape[1]:
                self._drop_smallest()

    def finish(self) -> Pointwise:
        """Return the results. A masked observation has an elpd and an lppd of exactly 0."""
        self._drop_smallest()
        with np.errstate(all="ignore"):
            parts = [self._smooth(rows) for rows in self._row_blocks()]
        found = Pointwise(*map(np.concatenate, zip(*parts, strict=True)))
        found.elpd[self._is_masked] = found.lppd[self._is_masked] = 0
        return found

    def _row_blocks(self) -> list[slice]:
        step = max(_AT_ONCE // self._kept, 1)
        return [slice(start, start + step) for start in range(0, len(self._ratios), step)]

    def _drop_smallest(self) -> None:
        if self._filled <= self._kept:
            return
        for rows in self._row_blocks():
            ratios = self._ratios[rows, : self._filled]
            ranked = np.partition(ratios, self._filled - self._kept, axis=1)
            dropped, ratios[:, : self._kept] = ranked[:, : -self._kept], ranked[:, -self._kept :]
            with np.errstate(all="ignore"):
                for sums, terms in zip(self._sums[:, rows], (dropped, -dropped), strict=True):
                    np.logaddexp(sums, _log_sum(terms), out=sums)
        self._filled = self._kept

    def _smooth(self, rows: slice) -> Pointwise:
        ratios = np.sort(self._ratios[rows, : self._kept], axis=1)
        largest, (dropped, likelihoods) = ratios[:, -1:], self._sums[:, rows]
        lppd = np.logaddexp(likelihoods, _log_sum(-ratios)) - math.log(self._draws)
        cutoff, raw = ratios[:, :1] - largest, ratios[:, 1:] - largest
        shape, scale = _fit_pareto(np.exp(raw) - np.exp(cutoff))
        levels = -np.log1p(-(np.arange(raw.shape[1]) + 0.5) / raw.shape[1])
        quantiles = np.exp(cutoff) + scale * np.expm1(shape * levels) / shape
        smooth = np.where(np.isfinite(quantiles), np.minimum(np.log(quantiles), 0), raw)
        body = np.logaddexp(dropped - largest[:, 0], cutoff[:, 0])
        # Outside the tail, a weight times its likelihood is 1.
        weighted = np.logaddexp(math.log(self._draws - raw.shape[1]), _log_sum(smooth - raw))
        elpd = weighted - np.logaddexp(body, _log_sum(smooth)) - largest[:, 0]
        return Pointwise(elpd, lppd, shape[:, 0])


def _fit_pareto(excess: Array) -> tuple[Array, Array]:
    """Shape and scale for sorted rows, by Zhang and Stephens (2009), with PSIS's prior on shape."""
    size = excess.shape[1]
    points = 30 + int(math.sqrt(size))
    quartile = excess[:, [int(size / 4 + 0.5) - 1]]
    quartile = np.where(quartile > excess[:, :1], quartile, np.nan)  # too flat to be fitted
    grid = 1 / excess[:, -1:] + (1 - np.sqrt(points / (np.arange(points) + 0.5))) / (3 * quartile)
    shapes = np.stack([np.log1p(-theta[:, None] * excess).mean(axis=1) for theta in grid.T], axis=1)
    profile = size * (np.log(-grid / shapes) - shapes - 1)
    theta = (grid * np.exp(profile - _log_sum(profile)[:, None])).sum(axis=1, keepdims=True)
    shape = np.log1p(-theta * excess).mean(axis=1, keepdims=True)
    shrunk = (size * shape + 10 * 0.5) / (size + 10)
    return np.where(np.isnan(shrunk) & np.isfinite(quartile), np.inf, shrunk), -shape / theta


def _log_sum(terms: Array) -> Array:
    largest = terms.max(axis=1)
    largest[~np.isfinite(largest)] = 0
    return np.asarray(largest + np.log(np.exp(terms - largest[:, None]).sum(axis=1)))
