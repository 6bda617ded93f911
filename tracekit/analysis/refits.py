"""Exact leave-one-out densities, from fits that each lack an observation or a group.

The trace keeps each result in the group `loo_refits`. The fit that is under way is a trace beside
it, which is resumed after a stop, and removed when it has served.
"""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tracekit.analysis.context import AnalysisContext
from tracekit.analysis.pointwise import Observations, open_log_likelihood
from tracekit.diagnostics.bridge import Estimate, log_predictive_density
from tracekit.errors import held_warnings, warn
from tracekit.format.schema import Variable
from tracekit.models.frontends import LeavingOut, ModelCall, with_stored_names
from tracekit.progress import choose_display
from tracekit.read.view import TraceView
from tracekit.run.api import sample
from tracekit.target import location_beside
from tracekit.trace import Trace, move_to_commit, view_of
from tracekit.validation import plural, printable
from tracekit.write.addition import adding_to
from tracekit.write.removing import remove

if TYPE_CHECKING:
    from distributed import Client

GROUP = "loo_refits"
MAX_ERROR = 0.3
"""With a larger Monte Carlo error, the two posteriors have only a few draws in common."""

_SETTINGS_KEPT = ("thin", "target_accept", "max_tree_depth", "max_step_halvings", "reparameterize")


@dataclasses.dataclass(frozen=True)
class Refits:
    """Fits a trace's model again, without some of one site's observations."""

    trace: Trace
    call: ModelCall
    observations: Observations
    context: AnalysisContext
    client: "Client | None"

    def estimates(self, left_out: Sequence[tuple[str, np.ndarray]], noun: str) -> list[Estimate]:
        """Return the log predictive density of each named set of flat positions."""
        keys = [self._key(positions) for _, positions in left_out]
        with adding_to(view_of(self.trace).source.stores[0]) as addition:  # This fails first.
            known = _stored(TraceView(addition.source))
        display, needed = choose_display(self.context.progress), len(set(keys) - set(known))
        done = f", of which {len(keys) - needed:,} already done" if needed < len(keys) else ""
        display.say(
            f"Pareto k is too high for {plural(len(keys), noun)}. That takes "
            f"{plural(len(keys), 'more fit')}{done}. After a stop, the same call goes on."
        )
        for number, (key, (label, positions)) in enumerate(zip(keys, left_out, strict=True)):
            if key not in known:
                display.say(printable(f"Fit {number + 1:,} of {len(keys):,}, without {label}."))
                self._refit(positions, label, functools.partial(self._store, known, key))
        return [known[key] for key in keys]

    def _refit(self, positions: np.ndarray, label: str, keep: Callable[[Estimate], None]) -> None:
        view, store = view_of(self.trace), view_of(self.trace).source.stores[0]
        is_kept = np.ones(math.prod(self.observations.shape), bool)
        is_kept[positions] = False
        model = with_stored_names(self.call.model, view.fit.renamed if view.fit else {})
        model = LeavingOut(model, self.observations.name, is_kept.reshape(self.observations.shape))
        place = location_beside(store.target, f".refit-{store.manifest.id[:8]}")
        reach: dict[str, Any] = {
            "sink": store.info,
            "storage_options": store.target.storage_options,
        }
        settings = {n: view.manifest.run[n] for n in _SETTINGS_KEPT if n in view.manifest.run}
        if isinstance(depths := settings.get("max_tree_depth"), list):
            settings["max_tree_depth"] = tuple(depths)
        token = held_warnings.set([])  # Its verdict has all that matters here.
        try:
            refit = sample(
                model,
                place,
                self.call.args,
                self.call.kwargs,
                draws=view.draws * settings.get("thin", 1),
                chains=view.chains,
                var_names=list(view.fit.latents) if view.fit else None,
                warm_start=self.trace,
                resume=True,
                overwrite=True,
                memory_budget=self.context.budget.total,
                progress=False,
                client=self.client,
                **reach,
                **settings,
            )
        finally:
            held_warnings.reset(token)
        with refit:
            fitted, held_out = (
                self._log_likelihood(each, positions) for each in (self.trace, refit)
            )
            estimate = log_predictive_density(fitted, held_out)
            if not refit.verdict.ok:
                warn(printable(f"In the fit without {label}: {refit.verdict.findings[0].message}"))
                estimate = estimate._replace(error=math.inf)
        keep(estimate)
        remove(place, **reach)

    def _log_likelihood(self, trace: Trace, positions: np.ndarray) -> np.ndarray:
        """Return the joint log likelihood of some observations, as (chain, draw)."""
        view, name = view_of(trace), self.observations.name
        call, budget = self.call, self.context.budget

        def add_up(_: object) -> np.ndarray:
            with open_log_likelihood(view, call, name, budget, held_out=True) as found:
                return np.hstack([strip[:, positions].sum(axis=1) for strip in found.whole_draws()])

        return self.context.executor.run(add_up).reshape(view.chains, view.draws)

    def _key(self, positions: np.ndarray) -> int:
        """Name a result. With more draws it is made again, as it may have been too rough."""
        view = view_of(self.trace)
        named = f"{self.observations.name} {view.chains * view.draws} ".encode()
        named += positions.astype("<i8").tobytes()
        return int.from_bytes(hashlib.sha256(named).digest()[:7])

    def _store(self, known: dict[int, Estimate], key: int, estimate: Estimate) -> None:
        """Add an estimate to those that are known, and commit them all."""
        known[key] = estimate
        values, errors = np.transpose(list(known.values()))
        columns = {"key": np.array(list(known), "int64"), "elpd": values, "mcse": errors}
        variables = [Variable(n, dims="refit", group=GROUP, value=v) for n, v in columns.items()]
        with adding_to(view_of(self.trace).source.stores[0]) as addition:
            move_to_commit(self.trace, addition.add_constants(variables, self.context.budget))


def _stored(view: TraceView) -> dict[int, Estimate]:
    """Return the estimates that earlier calls have made, by their keys."""
    if GROUP not in view.own_groups:
        return {}
    keys, *columns = (view.dataset(GROUP)[name].values.tolist() for name in ("key", "elpd", "mcse"))
    return dict(zip(keys, map(Estimate, *columns), strict=True))
