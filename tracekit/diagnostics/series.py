"""ArviZ's statistics for a batch of series at once. Arrays are (parameter, chain, draw).

The definitions are those of Vehtari et al. (2021), "Rank-normalization, folding, and
localization", and for nested R-hat of Margossian et al. (2024).
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import fft, special

Array = NDArray[Any]

MIN_DRAWS = 4
COPIES = 18
"""How many times its own size a batch needs while it is being worked on."""

_TAILS = (1 - 0.89, 0.89)


class Moments(NamedTuple):
    """Each is (parameter, half-chain). A chain's two halves are side by side."""

    means: Array
    variances: Array


class Batch:
    """Each statistic has one value for each parameter. What several of them need is made once."""

    def __init__(self, values: Array) -> None:
        self._values, self.draws = values, values.shape[2]
        self._flat = values.reshape(len(values), -1)
        self._halves = _split(values)

    @functools.cached_property
    def mean(self) -> Array:
        # The mean of a constant such as 0.1 would be a little off, and give it a spread.
        return np.where(self.is_constant, self._flat[:, 0], self._flat.mean(axis=1))

    @functools.cached_property
    def sd(self) -> Array:
        variance = self._squares.sum(axis=(1, 2)) / (self._flat.shape[1] - 1)
        return np.asarray(self._unit * np.sqrt(variance))

    @functools.cached_property
    def has_nan(self) -> Array:
        return np.asarray(np.isnan(self._flat).any(axis=1))

    @property
    def is_constant(self) -> Array:
        return np.asarray(self._range[0] == self._range[1])

    def quantile(self, probability: float) -> Array:
        position = (self._sorted.shape[1] - 1) * probability
        low, high = (self._sorted[:, at] for at in (math.floor(position), math.ceil(position)))
        part = position % 1
        # From the nearer end, as NumPy does: which side of it a tied draw falls depends on that.
        gap = high - low
        return np.asarray(low + gap * part if part < 0.5 else high - gap * (1 - part))

    def shortest_interval(self, probability: float) -> tuple[Array, Array]:
        ordered, rows = self._sorted, np.arange(len(self._sorted))
        span = min(int(probability * ordered.shape[1]), ordered.shape[1] - 1)
        start = (ordered[:, span:] - ordered[:, : ordered.shape[1] - span]).argmin(axis=1)
        return ordered[rows, start], ordered[rows, start + span]

    def ess_bulk(self) -> Array:
        return effective_size(self._scores)

    def ess_tail(self) -> Array:
        low, high = (
            effective_size((self._halves <= self.quantile(tail)[:, None, None]).astype(float))
            for tail in _TAILS
        )
        return np.where(high < low, high, low)

    def ess_mean(self) -> Array:
        return effective_size(self._halves / self._unit[:, None, None])

    def r_hat(self) -> Array:
        return _larger(*(_r_hat(moments, self.draws // 2) for moments in self.half_chains))

    def r_hat_nested(self, superchains: Sequence[int]) -> Array:
        members = np.argsort(np.repeat(superchains, 2), kind="stable")
        members = members.reshape(len(set(superchains)), -1)
        return _larger(*(_nested(moments, members) for moments in self.half_chains))

    @functools.cached_property
    def half_chains(self) -> tuple[Moments, Moments]:
        """The moments of the rank-normalised draws, and then of their distances from the median."""
        return _moments(self._scores), _moments(self._folded_scores)

    @property
    def has_moved(self) -> Array:
        """Whether each parameter takes more than one value, as (parameter, chain)."""
        return np.asarray((self._values != self._values[:, :, :1]).any(axis=2))

    def mcse_mean(self) -> Array:
        return np.asarray(self.sd / np.sqrt(self.ess_mean()))

    def mcse_sd(self) -> Array:
        squares = self._squares
        variance, fourth = squares.mean(axis=(1, 2)), (squares * squares).mean(axis=(1, 2))
        spread = (fourth - variance**2) / effective_size(_split(squares))
        return np.asarray(self._unit * np.sqrt(spread / variance / 4))

    @functools.cached_property
    def _range(self) -> tuple[Array, Array]:
        return self._flat.min(axis=1), self._flat.max(axis=1)

    @functools.cached_property
    def _unit(self) -> Array:
        """A power of two near the largest value. In such units no square overflows or vanishes."""
        return np.asarray(np.ldexp(0.5, np.frexp(np.abs(self._range).max(axis=0))[1]))

    @functools.cached_property
    def _squares(self) -> Array:
        """The squared deviations from the mean, in `_unit`s."""
        deviations = self._values - self.mean[:, None, None]
        deviations /= self._unit[:, None, None]
        return np.asarray(np.square(deviations, out=deviations))

    @functools.cached_property
    def _ranking(self) -> tuple[Array, Array]:
        """The half-chains' values in order, and the flat position that each came from."""
        order = _flat_order(self._halves.reshape(len(self._halves), -1), "quicksort")
        return self._halves.ravel()[order], order

    @functools.cached_property
    def _sorted(self) -> Array:
        whole = self._halves.size == self._values.size  # or else each chain's middle is left out
        return self._ranking[0] if whole else np.sort(self._flat, axis=1)

    @functools.cached_property
    def _scores(self) -> Array:
        return _normal_scores(*self._ranking).reshape(self._halves.shape)

    @functools.cached_property
    def _folded_scores(self) -> Array:
        ordered, order = self._ranking
        middle = ordered.shape[1] // 2
        distance = np.abs(ordered - ((ordered[:, middle - 1] + ordered[:, middle]) / 2)[:, None])
        # It falls and then rises, so a merge sort takes one pass.
        again = _flat_order(distance, "stable")
        scores = _normal_scores(distance.ravel()[again], order.ravel()[again])
        return scores.reshape(self._halves.shape)


def effective_size(chains: Array) -> Array:
    """By Geyer's initial monotone sequence."""
    rows, count, draws = chains.shape
    means = chains.mean(axis=2)
    length = fft.next_fast_len(2 * draws, real=True)
    padded = np.zeros((rows, count, length))
    np.subtract(chains, means[..., None], out=padded[..., :draws])
    spectra = fft.rfft(padded).view(float)
    del padded
    # Only the chains' mean autocovariance is needed, so one inverse transform serves them all.
    power = np.einsum("pcf,pcf->pf", spectra, spectra)
    covariance = fft.irfft(power[:, ::2] + power[:, 1::2], length) / (count * draws)
    last = max((draws - 3) // 2, 0)
    within = covariance[:, :1] * draws / (draws - 1)
    total = covariance[:, :1] + means.var(axis=1, ddof=1)[:, None]
    rho = 1 - (within - covariance[:, : 2 * last + 2]) / total
    rho[:, 0] = 1
    pairs = rho[:, ::2] + rho[:, 1::2]
    counted = np.logical_and.accumulate(pairs > 0, axis=1)
    counted[:, last] = False
    each, end = np.arange(rows), counted.sum(axis=1)
    final = np.where(pairs[each, end] >= 0, rho[each, 2 * end], np.maximum(rho[each, 2 * end], 0))
    time = 2 * np.minimum.accumulate(pairs, axis=1).sum(axis=1, where=counted) + final - 1
    size = count * draws
    found = np.where(np.isnan(rho[:, 1]), np.nan, size / np.maximum(time, 1 / math.log10(size)))
    low, high = chains.min(axis=(1, 2)), chains.max(axis=(1, 2))
    is_constant = high - low <= np.finfo(float).resolution * np.maximum(abs(low), abs(high))
    return np.where(is_constant & np.isfinite(high - low), size, found)


def _split(values: Array) -> Array:
    """Each chain as two, side by side."""
    rows, chains, draws = values.shape
    if draws % 2:
        values = np.delete(values, draws // 2, axis=2)
    return np.ascontiguousarray(values).reshape(rows, 2 * chains, draws // 2)


def _flat_order(rows: Array, kind: Any) -> Array:
    order = rows.argsort(axis=1, kind=kind)
    order += np.arange(len(rows))[:, None] * rows.shape[1]
    return order


@functools.lru_cache(maxsize=1)
def _score_table(size: int) -> Array:
    """The normal score of each rank 1, 1.5, 2..."""
    return np.asarray(special.ndtri((np.arange(2, 2 * size + 1) / 2 - 3 / 8) / (size + 1 / 4)))


def _normal_scores(ordered: Array, order: Array) -> Array:
    """Flat, and back in the order of the draws. Tied values share their mean rank."""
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


def _moments(chains: Array) -> Moments:
    means = chains.mean(axis=2)
    deviations = chains - means[..., None]
    return Moments(means, np.einsum("pcd,pcd->pc", deviations, deviations) / (chains.shape[2] - 1))


def _r_hat(moments: Moments, draws: int) -> Array:
    ratio = moments.means.var(axis=1, ddof=1) / moments.variances.mean(axis=1)
    return np.asarray(np.sqrt(ratio + (draws - 1) / draws))


def _nested(moments: Moments, members: Array) -> Array:
    means, variances = (moment[:, members] for moment in moments)
    within = (variances.mean(axis=2) + means.var(axis=2, ddof=1)).mean(axis=1)
    return np.asarray(np.sqrt(1 + means.mean(axis=2).var(axis=1, ddof=1) / within))


def _larger(bulk: Array, folded: Array) -> Array:
    """Folding a variable with two values can leave a constant, whose R-hat is NaN."""
    return np.where(folded > bulk, folded, bulk)
