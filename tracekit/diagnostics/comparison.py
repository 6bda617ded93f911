"""Comparing a trace's chains, and saying which chains and variables are at fault."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tracekit.budget import Budget
from tracekit.diagnostics.agreement import Disagreement, Limits, measure_disagreement
from tracekit.diagnostics.batches import each_batch, plan_thinned_batches
from tracekit.diagnostics.sampler_stats import scalar_stats, step_size_problems
from tracekit.diagnostics.series import Batch
from tracekit.diagnostics.subsample import thin_draws
from tracekit.diagnostics.wording import join_words, mean_and_sd, name_chains
from tracekit.read.draws import Draws
from tracekit.read.view import TraceView

# Chains are compared only if each has this many iterations after warmup, and stored draws.
MIN_ITERATIONS = 100
MIN_STORED_DRAWS = 20
# Shorter chains are enough if there are so many that together they have `_MIN_TOTAL_ITERATIONS`.
_MIN_ITERATIONS_OF_MANY_CHAINS = 40
_MIN_TOTAL_ITERATIONS = 1000

_MAX_EXPLAINED_VARIABLES = 6
LOG_DENSITY = "the log density"


def is_long_enough(view: TraceView) -> bool:
    """Return whether a trace's chains are long enough to be compared."""
    iterations = count_iterations(view)
    are_many = iterations * view.chains >= _MIN_TOTAL_ITERATIONS
    needed = _MIN_ITERATIONS_OF_MANY_CHAINS if are_many else MIN_ITERATIONS
    return iterations >= needed and view.draws >= MIN_STORED_DRAWS


def count_iterations(view: TraceView) -> int:
    """Count the iterations of each chain after warmup, whether or not thinning stored them."""
    return view.draws * (view.run.thin if view.run else 1)


class _Score(NamedTuple):
    """A measure of disagreement, and the flat position of the parameter that has it."""

    value: float = 0
    position: int = 0


@dataclass
class _WorstParameters:
    """The parameters of one variable in which the chains disagree most."""

    draws: Draws
    r_hat: _Score = _Score()  # noqa: RUF009
    offset: _Score = _Score()  # noqa: RUF009
    has_nan: bool = False

    def severity(self, limits: Limits) -> _Score:
        """Return the worst parameter, with a value that is above 1 if it fails a test."""
        return max(
            _Score((self.r_hat.value - 1) / (limits.r_hat - 1), self.r_hat.position),
            _Score(self.offset.value / limits.offset, self.offset.position),
        )


class ChainComparison:
    """Collects the disagreement in batches of parameters, and then describes the worst of it.

    It measures the log density itself. The caller measures batches of `variables` and adds them.
    """

    def __init__(self, view: TraceView, variables: Mapping[str, Draws], budget: Budget) -> None:
        self._view = view
        self._worst = {repr(name): _WorstParameters(draws) for name, draws in variables.items()}
        """The keys are the variables' names as a message shows them."""
        self._has_moved = np.zeros(view.chains, bool)
        self.parameter_count = 0
        """How many parameters have been added."""
        if (stored := scalar_stats(view).get("lp")) is not None:
            log_density = {LOG_DENSITY: thin_draws(stored)}
            self._worst[LOG_DENSITY] = _WorstParameters(log_density[LOG_DENSITY])
            plan = plan_thinned_batches(log_density, budget)
            for batch in each_batch(log_density, measure_disagreement, plan):
                self._keep_worst(*batch)

    def add(self, name: str, positions: np.ndarray, measured: Disagreement) -> None:
        """Take in the disagreement at some flat positions of a variable."""
        self.parameter_count += len(positions)
        self._keep_worst(repr(name), positions, measured)

    @property
    def largest_r_hat(self) -> float:
        """The largest R-hat so far, and at least 1."""
        return max([1.0, *(worst.r_hat.value for worst in self._worst.values())])

    @property
    def variables_with_nan(self) -> list[str]:
        """The variables that have NaN among their draws, as a message names them."""
        return [label for label, worst in self._worst.items() if worst.has_nan]

    def problems(self) -> list[str]:
        """Return warnings about chains that never move, that disagree, or have odd step sizes."""
        return [*self._frozen_chains(), *self._disagreements(), *step_size_problems(self._view)]

    def _keep_worst(self, label: str, positions: np.ndarray, measured: Disagreement) -> None:
        def highest(values: np.ndarray) -> _Score:
            values = np.nan_to_num(values, nan=0, posinf=math.inf)
            return _Score(values.max(), positions[values.argmax()])

        worst = self._worst[label]
        worst.r_hat = max(worst.r_hat, highest(measured.r_hat))
        worst.offset = max(worst.offset, highest(measured.offset))
        worst.has_nan |= measured.has_nan
        self._has_moved |= measured.has_moved

    def _limits(self, draws: Draws) -> Limits:
        parameters = self.parameter_count + 1  # with the log density
        return Limits(draws.chains, count_iterations(self._view), draws.count, parameters)

    def _frozen_chains(self) -> list[str]:
        # Without the log density, constants may be all that was looked at.
        if self._has_moved.all() or not (self._has_moved.any() or LOG_DENSITY in self._worst):
            return []
        return [
            f"The draws of {name_chains(self._view, np.flatnonzero(~self._has_moved))} never "
            "change, so they are not a sample of the posterior. Give initial_values inside the "
            "bulk of the posterior, lengthen the warmup, or rescale the model."
        ]

    def _disagreements(self) -> list[str]:
        severities = {
            label: worst.severity(self._limits(worst.draws)) for label, worst in self._worst.items()
        }
        failed = [label for label in severities if severities[label].value > 1]
        if not failed:
            return []
        failed.sort(key=lambda label: -severities[label].value)
        reasons: dict[frozenset[int], str] = {}
        for label in failed[:_MAX_EXPLAINED_VARIABLES]:
            reasons.setdefault(*self._explain(label, severities[label].position))
        # Each set of chains gets one reason. Slow mixing is given only if there is no other.
        shown = [reason for chains, reason in reasons.items() if chains] or [*reasons.values()]
        largest = max(self._worst[label].r_hat.value for label in failed)
        return [
            f"The chains have not converged, so do not rely on these draws: they disagree on "
            f"{join_words(failed)}, with split R-hat up to {largest:.3g}. {' '.join(shown[:2])} "
            "Try a longer warmup and more draws. If the chains still disagree, the posterior has "
            "several modes or is not identified: tighten the priors, constrain or reparameterise "
            "the model, or give initial_values."
        ]

    @np.errstate(all="ignore")
    def _explain(self, label: str, position: int) -> tuple[frozenset[int], str]:
        """Return the chains at fault in one parameter, and sentences that say how."""
        view, draws = self._view, self._worst[label].draws
        index = [int(i) for i in np.unravel_index(position, draws.shape)]
        subject = f"{label} at index {index}" if index else label
        values = draws.read_parameter(position)
        apart, drifting, furthest = self._limits(draws).find_odd_chains(Batch(values[None]))
        sentences = []
        if apart:
            others = np.delete(values, apart + drifting, axis=0)
            sentences.append(
                f"In {name_chains(view, apart)}, {subject} is {mean_and_sd(values[apart])}, "
                f"against {mean_and_sd(others)} in the rest."
            )
        if drifting:
            first, second = np.array_split(values[drifting[0]], 2)
            example = f" in {name_chains(view, drifting[:1])}" if len(drifting) > 1 else ""
            sentences.append(
                f"In {name_chains(view, drifting)}, {subject} drifts: from {mean_and_sd(first)} "
                f"in the first half to {mean_and_sd(second)} in the second{example}."
            )
        slow = (
            f"All chains mix slowly in {subject}; {name_chains(view, [furthest])} is furthest out."
        )
        return frozenset(apart + drifting), " ".join(sentences) or slow
