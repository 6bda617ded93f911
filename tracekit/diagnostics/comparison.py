"""Comparing a trace's chains, and saying which chains and variables are at fault."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tracekit.diagnostics import sampler_stats
from tracekit.diagnostics.agreement import Disagreement, Limits, disagreement
from tracekit.diagnostics.batches import each_batch, plan_small_batches
from tracekit.diagnostics.series import Array, Batch
from tracekit.diagnostics.subsample import thinned
from tracekit.read.draws import Draws
from tracekit.read.trace import Trace, view_of

_MAX_LISTED = 12
_MAX_EXAMINED = 6
_LOG_DENSITY = "the log density"


class Measures(NamedTuple):
    """What the verdict needs of one batch. Workers send it, so it is small."""

    disagreement: Disagreement
    has_nan: Array
    has_moved: Array
    """For each chain, whether any parameter of the batch has."""


class _Parameter(NamedTuple):
    value: float
    position: int


_NONE_YET = _Parameter(0, 0)


@dataclass
class _Worst:
    """The parameters of one variable in which the chains disagree most."""

    draws: Draws
    r_hat: _Parameter = _NONE_YET
    offset: _Parameter = _NONE_YET
    has_nan: bool = False

    def severity(self, limits: Limits) -> _Parameter:
        """Return the worst parameter, with a value that is above 1 if it fails a test."""
        return max(
            _Parameter((self.r_hat.value - 1) / (limits.r_hat - 1), self.r_hat.position),
            _Parameter(self.offset.value / limits.offset, self.offset.position),
        )


def measure(batch: Batch) -> Measures:
    return Measures(disagreement(batch), batch.has_nan, batch.has_moved.any(axis=0))


class ChainComparison:
    """Gathers the measures of batches of `variables`, and keeps only the worst of each variable."""

    def __init__(self, trace: Trace, variables: Mapping[str, Draws], budget: int) -> None:
        self._trace, self._chains = trace, view_of(trace).stored_chains
        self._stats = scalar_stats(trace)
        self._worst = {repr(name): _Worst(draws) for name, draws in variables.items()}
        self.examined = 0
        """How many parameters have been added."""
        self._has_moved = np.zeros(trace.chains, bool)
        if "lp" in self._stats:
            log_density = {"lp": thinned(self._stats["lp"])}
            self._worst[_LOG_DENSITY] = _Worst(log_density["lp"])
            for _, at, found in each_batch(
                log_density, measure, plan_small_batches(log_density, budget)
            ):
                self._keep_worst(self._worst[_LOG_DENSITY], at, found)

    def add(self, name: str, positions: Array, found: Measures) -> None:
        self.examined += len(positions)
        self._keep_worst(self._worst[repr(name)], positions, found)

    @property
    def largest_r_hat(self) -> float:
        return max([1.0, *(worst.r_hat.value for worst in self._worst.values())])

    @property
    def with_nan(self) -> list[str]:
        """The variables that have NaN among their draws, as a message names them."""
        return [name for name, worst in self._worst.items() if worst.has_nan]

    def problems(self) -> list[str]:
        return [*self._frozen(), *self._disagreements(), *self._step_sizes()]

    def _keep_worst(self, worst: _Worst, positions: Array, found: Measures) -> None:
        r_hat, offset = (np.nan_to_num(x, nan=0, posinf=math.inf) for x in found.disagreement)
        worst.r_hat = max(worst.r_hat, _Parameter(r_hat.max(), positions[r_hat.argmax()]))
        worst.offset = max(worst.offset, _Parameter(offset.max(), positions[offset.argmax()]))
        worst.has_nan |= bool(found.has_nan.any())
        self._has_moved |= found.has_moved

    def _limits(self, draws: Draws) -> Limits:
        return Limits(draws.chains, iterations_of(self._trace), draws.count, self.examined + 1)

    def _frozen(self) -> list[str]:
        # Without the log density, constants may be all that was looked at.
        if self._has_moved.all() or not (self._has_moved.any() or _LOG_DENSITY in self._worst):
            return []
        return [
            f"The draws of {self._named(np.flatnonzero(~self._has_moved))} never change, so they "
            "are not a sample of the posterior. Give initial_values inside the bulk of the "
            "posterior, lengthen the warmup, or rescale the model."
        ]

    def _disagreements(self) -> list[str]:
        severities = {
            name: worst.severity(self._limits(worst.draws)) for name, worst in self._worst.items()
        }
        failed = [name for name in severities if severities[name].value > 1]
        if not failed:
            return []
        failed.sort(key=lambda name: -severities[name].value)
        reasons: dict[frozenset[int], str] = {}
        for name in failed[:_MAX_EXAMINED]:
            reasons.setdefault(*self._explain(name, severities[name].position))
        # One sentence for each set of chains. Slow mixing is the reason only if there is no other.
        shown = [reason for culprits, reason in reasons.items() if culprits] or [*reasons.values()]
        largest = max(self._worst[name].r_hat.value for name in failed)
        return [
            f"The chains have not converged, so do not rely on these draws: they disagree on "
            f"{joined(failed)}, with split R-hat up to {largest:.3g}. {' '.join(shown[:2])} "
            "Try a longer warmup and more draws. If the chains still disagree, the posterior has "
            "several modes or is not identified: tighten the priors, constrain or reparameterise "
            "the model, or give initial_values."
        ]

    def _explain(self, name: str, position: int) -> tuple[frozenset[int], str]:
        """Return the chains at fault in one parameter, and sentences that say how."""
        draws = self._worst[name].draws
        index = tuple(map(int, np.unravel_index(position, draws.shape)))
        values = draws.read_parameter(position)
        subject = f"{name} at index {list(index)}" if index else name
        with np.errstate(all="ignore"):
            apart, drifting, furthest = self._limits(draws).culprits(Batch(values[None]))
            sentences = []
            if apart:
                others = np.delete(values, apart + drifting, axis=0)
                sentences.append(
                    f"In {self._named(apart)}, {subject} is {_described(values[apart])}, against "
                    f"{_described(others)} in the rest."
                )
            if drifting:
                first, second = np.array_split(values[drifting[0]], 2)
                example = f" in chain {self._chains[drifting[0]]}" if len(drifting) > 1 else ""
                sentences.append(
                    f"In {self._named(drifting)}, {subject} drifts: from {_described(first)} in "
                    f"the first half to {_described(second)} in the second{example}."
                )
        if not sentences:
            sentences.append(
                f"All chains mix slowly in {subject}; {self._named([furthest])} is furthest out."
            )
        return frozenset(apart + drifting), " ".join(sentences)

    def _step_sizes(self) -> list[str]:
        if "step_size" not in self._stats:
            return []
        sizes = sampler_stats.last_step_sizes(self._stats["step_size"])
        if not (odd := sampler_stats.odd_step_sizes(sizes)):
            return []
        return [
            f"The step size of {self._named(odd)} is far from the others' "
            f"({joined([f'{size:.2g}' for size in sizes[odd]])}, against "
            f"{sampler_stats.usual_step_size(sizes):.2g}), so warmup ended in another part of the "
            "posterior there. Lengthen the warmup, give initial_values, or reparameterise "
            "the model."
        ]

    def _named(self, chains: Iterable[int]) -> str:
        return named_chains(self._trace, chains)


def named_chains(trace: Trace, chains: Iterable[int]) -> str:
    """Name chains of a view by their numbers in the stored trace."""
    numbers = [str(view_of(trace).stored_chains[chain]) for chain in chains]
    return f"chain{'s' if len(numbers) > 1 else ''} {joined(numbers)}"


def scalar_stats(trace: Trace) -> dict[str, Draws]:
    """Return the sampler's statistics that have one value for each draw."""
    # In another library's store they may be absent, or belong to other draws than the posterior's.
    if (
        "sample_stats" not in view_of(trace).own_groups
        or "sample_stats" not in view_of(trace).manifest.counts
    ):
        return {}
    stats = view_of(trace).real_variables("sample_stats")
    return {name: d for name, d in stats.items() if d.shape == () and d.count == trace.draws}


def iterations_of(trace: Trace) -> int:
    """Count the iterations of each chain after warmup, whether or not thinning stored them."""
    return trace.draws * int(view_of(trace).manifest.run.get("thin", 1))


def joined(items: Sequence[str]) -> str:
    if len(items) > _MAX_LISTED:
        items = [*items[:_MAX_LISTED], f"{len(items) - _MAX_LISTED:,} more"]
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))


def _described(values: Array) -> str:
    """Give the mean to as many digits as the standard deviation makes meaningful."""
    mean, sd = values.mean(), values.std()
    ratio = abs(mean) / sd if sd > 0 else 1000
    digits = 2 + int(np.clip(np.nan_to_num(np.log10(ratio)), 0, 6))
    return f"{_rounded(mean, digits)} (sd {_rounded(sd, 2)})"


def _rounded(value: float, digits: int) -> str:
    """Write 1200, not 1.2e+03."""
    return f"{float(f'{value:.{digits}g}'):.{max(digits, 6)}g}"
