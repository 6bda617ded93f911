"""What the verdict rests on: some scores of every parameter, and the worst one of each variable.

Which draws are read depends on shapes alone, so the budget and the sink cannot change a verdict.
"""

import dataclasses
import enum
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tracekit.diagnostics.agreement import Limits, largest_offset
from tracekit.diagnostics.series import MIN_DRAWS, Batch
from tracekit.format.verdict import Finding
from tracekit.read.draws import Draws
from tracekit.read.view import TraceView

# Chains are compared only if each has this many iterations after warmup, and stored draws.
MIN_ITERATIONS = 100
MIN_STORED_DRAWS = 20
# Shorter chains are enough if there are so many that together they have `_MIN_TOTAL_ITERATIONS`.
_MIN_ITERATIONS_OF_MANY_CHAINS = 40
_MIN_TOTAL_ITERATIONS = 1000

# The draws of one parameter, over all chains, are thinned to this range.
_MAX_DRAWS, _MIN_DRAWS = 8000, 400
_MAX_VALUES = 40_000_000  # Ranking so many takes a few seconds.

LOG_DENSITY = "the log density"
"""The name of `lp` among the variables, and in messages."""


class Score(enum.Enum):
    """What is measured of each parameter. More is worse."""

    R_HAT = enum.auto()
    OFFSET = enum.auto()
    """How far the furthest chain's mean is from the mean of all, in standard deviations."""
    INVERSE_ESS = enum.auto()
    NESTED_R_HAT = enum.auto()
    NOT_FINITE = enum.auto()
    DIVERGENCE = enum.auto()
    """How far the divergent draws are from the rest on average, in standard deviations."""
    PILING = enum.auto()
    """If the draws are densest at an edge, its distance from 0 over their distance from it."""


class Scores(NamedTuple):
    """The scores of a batch of parameters. Workers send it, so it is small."""

    values: dict[Score, np.ndarray]
    has_moved: np.ndarray
    """For each chain, whether any parameter of the batch changes in it."""


class Parameter(NamedTuple):
    """A variable's name, and a flat position in one of its draws."""

    name: str
    position: int


@dataclass(frozen=True)
class Scorer:
    """Scores batches of thinned draws, here or on a worker."""

    diverging: np.ndarray | None
    """Which of those draws diverged, as (chain, draw), if some did and some did not."""
    superchains: Sequence[int]
    """Each chain's superchain, if there are any."""

    def __call__(self, batch: Batch) -> Scores:
        found = {
            Score.R_HAT: batch.r_hat(),
            Score.OFFSET: largest_offset(batch),
            Score.INVERSE_ESS: 1 / batch.ess_bulk(),
            Score.PILING: _piling(batch),
        }
        if self.superchains:
            found[Score.NESTED_R_HAT] = batch.r_hat_nested(self.superchains)
        if self.diverging is not None:
            found[Score.DIVERGENCE] = np.abs(batch.mean_scores(self.diverging)).max(axis=0)
        is_usable = batch.is_finite & ~batch.is_constant
        values = {score: np.where(is_usable & (v > 0), v, 0) for score, v in found.items()}
        values[Score.NOT_FINITE] = 1.0 * ~batch.is_finite
        return Scores(values, batch.has_moved.any(axis=0))


class Evidence:
    """Collects the scores of some of a view's variables, and of its log density."""

    def __init__(self, view: TraceView, variables: Mapping[str, Draws]) -> None:
        self.view, self.superchains = view, count_superchains(view)
        stats = scalar_stats(view)
        chosen = {name: draws for name, draws in variables.items() if draws.size}
        self.parameter_count = sum(draws.size for draws in chosen.values())
        if "lp" in stats:
            chosen[LOG_DENSITY] = stats["lp"]
        self._keep(_MAX_DRAWS)
        self.diverging = self._read_diverging()
        if self.diverging is None:  # Otherwise further thinning would lose the few that diverged.
            affordable = _MAX_VALUES // max(self.parameter_count, 1)
            self._keep(min(max(affordable, _MIN_DRAWS), _MAX_DRAWS))
        self.variables = {name: self._thinned(draws) for name, draws in chosen.items()}
        groups = [chain * self.superchains // view.chains for chain in range(view.chains)]
        self.scorer = Scorer(self.diverging, groups if self.superchains else ())
        self.has_moved = np.zeros(view.chains, bool)
        self._worst: dict[Score, dict[str, tuple[float, int]]] = {score: {} for score in Score}
        """Each variable's highest score, with minus its position so that the first wins a tie."""

    @property
    def limits(self) -> Limits:
        """What chance explains, given the number of draws and of parameters."""
        draws, parameters = len(range(0, self.view.draws, self.step)), self.parameter_count + 1
        return Limits(self.view.chains, count_iterations(self.view), draws, parameters)

    def add(self, name: str, positions: np.ndarray, scores: Scores) -> None:
        """Take in the scores at some flat positions of a variable."""
        for score, values in scores.values.items():
            best = float(values.max()), -int(positions[values == values.max()].min())
            self._worst[score][name] = max(best, self._worst[score].get(name, best))
        self.has_moved |= scores.has_moved

    def worst(self, score: Score) -> dict[Parameter, float]:
        """Return each variable's highest score, if that is above 0. The highest comes first."""
        found = self._worst[score]
        names = [name for name in self.variables if name in found and found[name][0] > 0]
        names.sort(key=lambda name: -found[name][0])
        return {Parameter(name, -found[name][1]): found[name][0] for name in names}

    def read(self, parameter: Parameter) -> np.ndarray:
        """Read a parameter's thinned draws, as (chain, draw)."""
        return self.variables[parameter.name].read_parameter(parameter.position)

    def index(self, parameter: Parameter) -> list[int]:
        """Return a parameter's index in its variable."""
        shape = self.variables[parameter.name].shape
        return [int(i) for i in np.unravel_index(parameter.position, shape)]

    def describe(self, parameter: Parameter) -> str:
        """Return a phrase such as "'x' at index [2]". It has no labels, which may be private."""
        index = self.index(parameter)
        return quoted(parameter.name) + (f" at index {index}" if index else "")

    def finding(
        self,
        kind: str,
        message: str,
        parameters: Iterable[Parameter] = (),
        chains: Iterable[int] = (),
        *,
        is_fault: bool = True,
    ) -> Finding:
        """Return a finding about some parameters, and some chains by their place in the view."""
        indices: dict[str, list[int]] = {}
        for each in sorted(parameters, key=lambda each: each.name == LOG_DENSITY):
            indices.setdefault("lp" if each.name == LOG_DENSITY else each.name, self.index(each))
        stored = self.view.source.chain_numbers
        numbers = [int(stored[chain]) for chain in chains]
        return Finding(kind, message, list(indices), list(indices.values()), numbers, is_fault)

    def _keep(self, draws: int) -> None:
        per_chain = max(draws // self.view.chains, 2 * MIN_STORED_DRAWS)
        self.step = max(math.ceil(self.view.draws / per_chain), 1)

    def _thinned(self, draws: Draws) -> Draws:
        return dataclasses.replace(draws, draws=draws.draws[:: self.step])

    def _read_diverging(self) -> np.ndarray | None:
        stored = scalar_stats(self.view).get("diverging")
        if stored is None or not stored.count:
            return None
        diverging = self._thinned(stored).read_parameter(0) > 0
        return diverging if diverging.any() and not diverging.all() else None


def quoted(name: str) -> str:
    """Return a variable's name as a message shows it."""
    return name if name == LOG_DENSITY else repr(name)


def scalar_stats(view: TraceView) -> dict[str, Draws]:
    """Return the sampler's statistics that have one value for each draw."""
    # In another library's store they may be absent, or belong to other draws than the posterior's.
    if "sample_stats" not in view.own_groups or "sample_stats" not in view.manifest.counts:
        return {}
    stats = view.real_variables("sample_stats")
    return {name: d for name, d in stats.items() if d.shape == () and d.count == view.draws}


def count_iterations(view: TraceView) -> int:
    """Count the iterations of each chain after warmup, whether or not thinning stored them."""
    return view.draws * (view.run.thin if view.run else 1)


def is_long_enough(view: TraceView) -> bool:
    """Return whether a trace's chains are long enough to be compared."""
    iterations = count_iterations(view)
    are_many = iterations * view.chains >= _MIN_TOTAL_ITERATIONS
    needed = _MIN_ITERATIONS_OF_MANY_CHAINS if are_many else MIN_ITERATIONS
    return iterations >= needed and view.draws >= MIN_STORED_DRAWS


def count_superchains(view: TraceView) -> int:
    """Return how many superchains a run has, or 0 if nested R-hat cannot judge it."""
    if view.run is None:
        return 0
    count, chains = view.run.superchains, view.run.chains
    has_all_chains = view.source.chain_origins == view.source.stores[0].chain_origins
    has_all_chains &= view.chains == chains
    return count if has_all_chains and count < chains and view.draws >= MIN_DRAWS else 0


def _piling(batch: Batch) -> np.ndarray:
    """Score the draws whose density is highest at one end, and falls from there.

    From the edge, a half-normal's 10% quantile is at 0.19 of its median and a normal's at over 0.4.
    The median is at 0.34 of the 95% quantile, and a uniform's at 0.53.
    """
    scores = []
    for shares in ((0, 0.1, 0.5, 0.95), (1, 0.9, 0.5, 0.05)):
        edge, *inner = map(batch.quantile, shares)
        near, median, far = np.abs(np.subtract(inner, edge))
        is_piled = (near > 0) & (near < 0.25 * median) & (median < 0.42 * far)
        scores.append(np.where(is_piled, np.abs(edge) / median, 0))
    return np.asarray(np.fmax(*scores))
