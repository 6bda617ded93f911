"""Nested R-hat, which judges many short chains (Margossian et al. 2024).

The chains of a *superchain* start at one point. Once warmup has made them forget it, superchains
differ no more than any other groups of chains would. That holds however few draws each chain has.
"""

import math
from collections.abc import Callable, Mapping

import numpy as np
from scipy import special

from tracekit.budget import Budget
from tracekit.diagnostics.agreement import FALSE_ALARM_RATE
from tracekit.diagnostics.batches import each_batch, plan_thinned_batches
from tracekit.diagnostics.series import MIN_DRAWS, Batch
from tracekit.diagnostics.subsample import choose_parameters
from tracekit.diagnostics.wording import join_words
from tracekit.read.draws import Draws
from tracekit.read.view import TraceView


def count_superchains(view: TraceView) -> int:
    """Return how many superchains a run has, or 0 if nested R-hat cannot judge it."""
    if view.run is None:
        return 0
    count, chains = view.run.superchains, view.run.chains
    has_all_chains = view.source.chain_origins == view.source.stores[0].chain_origins
    has_all_chains &= view.chains == chains
    return count if has_all_chains and count < chains and view.draws >= MIN_DRAWS else 0


def nested_r_hat_limit(chains: int, superchains: int, parameters: int) -> float:
    """Return the largest nested R-hat that chance explains, even if no chain moves after warmup."""
    rate = FALSE_ALARM_RATE / (2 * max(parameters, 1))  # for location, and for spread
    ratio = special.fdtri(superchains - 1, chains - superchains, 1 - rate)
    return math.sqrt(1 + ratio / (chains // superchains - 1))


class SuperchainComparison:
    """The nested R-hat of a bounded sample of parameters, by their variable's name in a message."""

    def __init__(self, chains: int, superchains: int) -> None:
        self._chains, self._superchains = chains, superchains
        self._largest: dict[str, float] = {}
        self._parameters = 0

    def measure(
        self, variables: Mapping[str, Draws], budget: Budget, should_stop: Callable[[], bool]
    ) -> None:
        """Read the variables, unless `should_stop` ends that early."""
        groups = [chain * self._superchains // self._chains for chain in range(self._chains)]

        def nested_r_hat(batch: Batch) -> np.ndarray:
            return np.where(batch.is_constant | batch.has_nan, 1, batch.r_hat_nested(groups))

        if not (regions := choose_parameters(variables)):
            return
        plan = plan_thinned_batches(variables, budget)
        for label, positions, values in each_batch(variables, nested_r_hat, plan, regions):
            self._largest[label] = max(self._largest.get(label, 1), values.max())
            self._parameters += len(positions)
            if should_stop():
                return

    def describe(self) -> str:
        """Return a phrase that says what was checked."""
        largest = max(self._largest.values(), default=1)
        return (
            f"nested R-hat across {self._superchains} superchains "
            f"(largest {largest:.3f}, limit {self._limit:.3f})"
        )

    def problems(self) -> list[str]:
        """Return a warning if the superchains disagree."""
        failed = {label: value for label, value in self._largest.items() if value > self._limit}
        if not failed:
            return []
        labels = sorted(failed, key=failed.__getitem__, reverse=True)
        return [
            "The chains have not forgotten where they started, so do not rely on these draws: "
            f"superchains disagree on {join_words(labels)}, with nested R-hat up to "
            f"{max(failed.values()):.3g}. Try a longer warmup. If they still disagree, the "
            "posterior has several modes or is not identified."
        ]

    @property
    def _limit(self) -> float:
        return nested_r_hat_limit(self._chains, self._superchains, self._parameters)
