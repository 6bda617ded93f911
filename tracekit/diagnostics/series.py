"""ArviZ's statistics for a batch of series at once. Arrays are (parameter, chain, draw).

The definitions are those of Vehtari et al. (2021), "Rank-normalization, folding, and
localization", and for nested R-hat of Margossian et al. (2024).
"""

import functools
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft, special

MIN_DRAWS = 4
"""ESS and R-hat need this many draws in each chain, as in ArviZ."""
BATCH_COPIES = 18
"""How many times its own size a batch needs while it is being worked on. A test measures it."""

_FIRST_LAGS = 32
"""A series that mixes well needs no more lags, and these take a fraction of the time of all."""
_DRAWS_FOR_FIRST_LAGS = range(4 * _FIRST_LAGS, 10_000)
"""BLAS shares a longer product between threads, so that its rounding would depend on them."""
_TAIL_PROBABILITIES = (1 - 0.89, 0.89)  # ArviZ 1's, for the tail ESS


class Moments(NamedTuple):
    """Means and variances as (parameter, half-chain). A chain's two halves are side by side."""

    means: np.ndarray
    variances: np.ndarray


class Batch:
    """The draws of some parameters, with statistics that have one value for each parameter.

    Intermediate results that several statistics need, such as ranks, are computed once.
    """

    def __init__(self, values: np.ndarray) -> None:
        self._values, self.draws = values, values.shape[2]
        self._flat = values.reshape(len(values), -1)
        self._halves = _split_chains(values)

    @property
    def joined(self) -> np.ndarray:
        """The draws as (parameter, draw), one chain after another."""
        return self._flat

    @functools.cached_property
    def mean(self) -> np.ndarray:
        """The mean over all chains."""
        # The mean of a constant such as 0.1 would be a little off, and give it a spread.
        return np.where(self.is_constant, self._flat[:, 0], self._flat.mean(axis=1))

    @functools.cached_property
    def sd(self) -> np.ndarray:
        """The sample standard deviation over all chains."""
        variance = self._squares.sum(axis=(1, 2)) / (self._flat.shape[1] - 1)
        return np.asarray(self._unit * np.sqrt(variance))

    @functools.cached_property
    def has_nan(self) -> np.ndarray:
        """Whether any draw is NaN."""
        return np.asarray(np.isnan(self._flat).any(axis=1))

    @property
    def is_finite(self) -> np.ndarray:
        """Whether all draws are finite."""
        return np.asarray(np.isfinite(self._range).all(axis=0))

    @property
    def is_constant(self) -> np.ndarray:
        """Whether all draws are equal."""
        return np.asarray(self._range[0] == self._range[1])

    def thinned(self, step: int) -> "Batch":
        """Return the batch with every `step`-th draw."""
        return self if step == 1 else Batch(np.ascontiguousarray(self._values[:, :, ::step]))

    def quantile(self, probability: float) -> np.ndarray:
        """Return a quantile, with linear interpolation."""
        position = (self._sorted.shape[1] - 1) * probability
        low, high = (self._sorted[:, at] for at in (math.floor(position), math.ceil(position)))
        part = position % 1
        # Interpolate from the nearer end as NumPy does, or rounding could move it past tied draws.
        gap = high - low
        return np.asarray(low + gap * part if part < 0.5 else high - gap * (1 - part))

    def equal_tailed_interval(self, probability: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the ends of the interval that leaves out as many draws on each side."""
        return self.quantile((1 - probability) / 2), self.quantile(1 - (1 - probability) / 2)

    def shortest_interval(self, probability: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the ends of the highest density interval."""
        ordered, rows = self._sorted, np.arange(len(self._sorted))
        span = min(int(probability * ordered.shape[1]), ordered.shape[1] - 1)
        start = (ordered[:, span:] - ordered[:, : ordered.shape[1] - span]).argmin(axis=1)
        return ordered[rows, start], ordered[rows, start + span]

    def ess_bulk(self) -> np.ndarray:
        """Return the effective sample size of the rank-normalised draws."""
        return _effective_size(self._scores)

    def ess_tail(self) -> np.ndarray:
        """Return the smaller of the effective sample sizes of two tail quantiles."""
        low, high = (
            _effective_size((self._halves <= self.quantile(tail)[:, None, None]).astype(float))
            for tail in _TAIL_PROBABILITIES
        )
        return np.where(high < low, high, low)

    def ess_mean(self) -> np.ndarray:
        """Return the effective sample size of the mean."""
        return _effective_size(self._halves / self._unit[:, None, None])

    def r_hat(self) -> np.ndarray:
        """Return the rank-normalised and folded split R-hat."""
        return _larger_r_hat(*(_r_hat(moments, self.draws // 2) for moments in self.half_chains))

    def r_hat_nested(self, superchains: Sequence[int]) -> np.ndarray:
        """Return the nested R-hat, given the number of each chain's superchain."""
        members = np.argsort(np.repeat(superchains, 2), kind="stable")
        members = members.reshape(len(set(superchains)), -1)
        return _larger_r_hat(*(_nested_r_hat(moments, members) for moments in self.half_chains))

    @functools.cached_property
    def half_chains(self) -> tuple[Moments, Moments]:
        """The moments of the rank-normalised draws, and then of their distances from the median."""
        return _moments(self._scores), _moments(self._folded_scores)

    def mean_scores(self, chosen: np.ndarray) -> np.ndarray:
        """Return how far some draws lie from the rest in rank, as (location or spread, parameter).

        `chosen` marks them, as (chain, draw).
        """
        marked = _split_chains(chosen[None])[0]
        both = self._scores, self._folded_scores
        return np.array([s[:, marked].sum(axis=1) / max(marked.sum(), 1) for s in both])

    @property
    def has_moved(self) -> np.ndarray:
        """Whether each parameter takes more than one value, as (parameter, chain)."""
        return np.asarray((self._values != self._values[:, :, :1]).any(axis=2))

    def mcse_mean(self) -> np.ndarray:
        """Return the Monte Carlo standard error of the mean."""
        return np.asarray(self.sd / np.sqrt(self.ess_mean()))

    def mcse_sd(self) -> np.ndarray:
        """Return the Monte Carlo standard error of the standard deviation."""
        squares = self._squares
        variance, fourth = squares.mean(axis=(1, 2)), (squares * squares).mean(axis=(1, 2))
        spread = (fourth - variance**2) / _effective_size(_split_chains(squares))
        return np.asarray(self._unit * np.sqrt(spread / variance / 4))

    @functools.cached_property
    def _range(self) -> tuple[np.ndarray, np.ndarray]:
        return self._flat.min(axis=1), self._flat.max(axis=1)

    @functools.cached_property
    def _unit(self) -> np.ndarray:
        """A power of two near the largest value. In such units no square overflows or vanishes."""
        return np.asarray(np.ldexp(0.5, np.frexp(np.abs(self._range).max(axis=0))[1]))

    @functools.cached_property
    def _squares(self) -> np.ndarray:
        """The squared deviations from the mean, in `_unit`s."""
        deviations = self._values - self.mean[:, None, None]
        deviations /= self._unit[:, None, None]
        return np.asarray(np.square(deviations, out=deviations))

    @functools.cached_property
    def _ranking(self) -> tuple[np.ndarray, np.ndarray]:
        """The half-chains' values in order, and the flat position that each came from."""
        order = _flat_argsort(self._halves.reshape(len(self._halves), -1), "quicksort")
        return self._halves.ravel()[order], order

    @functools.cached_property
    def _sorted(self) -> np.ndarray:
        # Splitting a chain of odd length leaves out its middle draw.
        return np.sort(self._flat, axis=1) if self.draws % 2 else self._ranking[0]

    @functools.cached_property
    def _scores(self) -> np.ndarray:
        return _normal_scores(*self._ranking).reshape(self._halves.shape)

    @functools.cached_property
    def _folded_scores(self) -> np.ndarray:
        ordered, order = self._ranking
        middle = ordered.shape[1] // 2
        distance = np.abs(ordered - ((ordered[:, middle - 1] + ordered[:, middle]) / 2)[:, None])
        # The distance falls and then rises, so a merge sort takes one pass.
        reorder = _flat_argsort(distance, "stable")
        scores = _normal_scores(distance.ravel()[reorder], order.ravel()[reorder])
        return scores.reshape(self._halves.shape)


def _effective_size(chains: np.ndarray) -> np.ndarray:
    """Estimate the effective sample size by Geyer's initial monotone sequence."""
    _, count, draws = chains.shape
    means = chains.mean(axis=2)
    time, is_known = np.empty(len(chains)), np.zeros(len(chains), bool)
    if draws in _DRAWS_FOR_FIRST_LAGS:
        time, is_known = _correlation_time(_first_covariances(chains, means), means, draws)
    if not is_known.all():
        rest = ~is_known if is_known.any() else slice(None)
        covariance = _all_covariances(chains[rest], means[rest])
        time[rest] = _correlation_time(covariance, means[rest], draws)[0]
    size = count * draws
    ess = size / np.maximum(time, 1 / math.log10(size))
    low, high = chains.min(axis=(1, 2)), chains.max(axis=(1, 2))
    is_constant = high - low <= np.finfo(float).resolution * np.maximum(abs(low), abs(high))
    return np.asarray(np.where(is_constant & np.isfinite(high - low), size, ess))


def _first_covariances(chains: np.ndarray, means: np.ndarray) -> np.ndarray:
    """Return the chains' mean autocovariance at the first few lags, as (parameter, lag)."""
    _, count, draws = chains.shape
    lagged = sliding_window_view(_deviations(chains, means, draws + _FIRST_LAGS - 1), draws, axis=2)
    return np.asarray(np.vecdot(lagged[:, :, :1], lagged).sum(axis=1) / (count * draws))


def _all_covariances(chains: np.ndarray, means: np.ndarray) -> np.ndarray:
    """Return the chains' mean autocovariance at every lag that Geyer's sequence can reach."""
    _, count, draws = chains.shape
    length = fft.next_fast_len(2 * draws, real=True)
    spectra = fft.rfft(_deviations(chains, means, length)).view(float)
    # Only the chains' mean is needed, so one inverse transform serves them all.
    power = np.einsum("pcf,pcf->pf", spectra, spectra)
    covariance = fft.irfft(power[:, ::2] + power[:, 1::2], length) / (count * draws)
    return np.asarray(covariance[:, : 2 * max((draws - 3) // 2, 0) + 2])


def _deviations(chains: np.ndarray, means: np.ndarray, length: int) -> np.ndarray:
    """Return each chain's deviations from its mean, followed by zeros up to this length."""
    padded = np.zeros((*means.shape, length))
    np.subtract(chains, means[..., None], out=padded[..., : chains.shape[2]])
    return padded


def _correlation_time(
    covariance: np.ndarray, means: np.ndarray, draws: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the integrated autocorrelation time, and whether these lags were enough for it."""
    within = covariance[:, :1] * draws / (draws - 1)
    total = covariance[:, :1] + means.var(axis=1, ddof=1)[:, None]
    # `rho` is the autocorrelation. Pairs of lags count until the first that is not positive.
    rho = 1 - (within - covariance) / total
    rho[:, 0] = 1
    pairs = rho[:, ::2] + rho[:, 1::2]
    counted = np.logical_and.accumulate(pairs > 0, axis=1)
    has_ended = ~counted[:, -1]
    counted[:, -1] = False
    each, end = np.arange(len(rho)), counted.sum(axis=1)
    final = np.where(pairs[each, end] >= 0, rho[each, 2 * end], np.maximum(rho[each, 2 * end], 0))
    time = 2 * np.minimum.accumulate(pairs, axis=1).sum(axis=1, where=counted) + final - 1
    return np.where(np.isnan(rho[:, 1]), np.nan, time), has_ended


def _split_chains(values: np.ndarray) -> np.ndarray:
    """Return each chain as two half-chains, side by side."""
    rows, chains, draws = values.shape
    if draws % 2:
        values = np.delete(values, draws // 2, axis=2)
    return np.ascontiguousarray(values).reshape(rows, 2 * chains, draws // 2)


def _flat_argsort(rows: np.ndarray, kind: Literal["quicksort", "stable"]) -> np.ndarray:
    """Return the order that sorts each row, as positions in the flattened array."""
    order = rows.argsort(axis=1, kind=kind)
    order += np.arange(len(rows))[:, None] * rows.shape[1]
    return order


@functools.lru_cache(maxsize=1)
def _score_table(size: int) -> np.ndarray:
    """Return the normal score of each of the ranks 1, 1.5, 2, and so on up to `size`."""
    return np.asarray(special.ndtri((np.arange(2, 2 * size + 1) / 2 - 3 / 8) / (size + 1 / 4)))


def _normal_scores(ordered: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Return sorted values' normal scores, flat and in their original order.

    Tied values share their mean rank.
    """
    size = ordered.shape[1]
    table, scores = _score_table(size), np.empty(ordered.size)
    scores[order] = table[::2]
    repeats = np.zeros(ordered.shape, bool)
    np.equal(ordered[:, 1:], ordered[:, :-1], out=repeats[:, 1:])
    if len(tied := np.flatnonzero(repeats)):
        runs = np.flatnonzero(np.diff(tied, prepend=-2) != 1)
        first, lengths = tied[runs] - 1, np.diff(runs, append=len(tied))
        shared = table[2 * (first % size) + lengths]
        scores[order.ravel()[first]] = shared
        scores[order.ravel()[tied]] = np.repeat(shared, lengths)
    return scores


def _moments(chains: np.ndarray) -> Moments:
    """Return the mean and the sample variance of each chain."""
    means = chains.mean(axis=2)
    deviations = chains - means[..., None]
    return Moments(means, np.einsum("pcd,pcd->pc", deviations, deviations) / (chains.shape[2] - 1))


def _r_hat(moments: Moments, draws: int) -> np.ndarray:
    """Return R-hat from the moments of chains that have this many draws."""
    ratio = moments.means.var(axis=1, ddof=1) / moments.variances.mean(axis=1)
    return np.asarray(np.sqrt(ratio + (draws - 1) / draws))


def _nested_r_hat(moments: Moments, members: np.ndarray) -> np.ndarray:
    """Return nested R-hat. Each row of `members` lists one superchain's half-chains."""
    means, variances = (moment[:, members] for moment in moments)
    within = (variances.mean(axis=2) + means.var(axis=2, ddof=1)).mean(axis=1)
    return np.asarray(np.sqrt(1 + means.mean(axis=2).var(axis=1, ddof=1) / within))


def _larger_r_hat(bulk: np.ndarray, folded: np.ndarray) -> np.ndarray:
    """Return the larger R-hat. The folded one may be NaN, if a variable has only two values."""
    return np.where(folded > bulk, folded, bulk)
