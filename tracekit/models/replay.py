"""Running a model at a trace's stored draws, for log likelihoods and predictions."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from tracekit.errors import InputError, ModelError, warn
from tracekit.models.alignment import Alignment
from tracekit.models.compiling import preparing
from tracekit.models.faults import model_errors
from tracekit.models.fingerprint import changed_data
from tracekit.models.fit import lacking_latents, other_data, other_likelihoods
from tracekit.models.frontends import problem_for
from tracekit.models.replay_program import Program
from tracekit.read.trace import Trace, view_of
from tracekit.samplers.settings import replay_request
from tracekit.validation import listing, suggestion

_NOT_SAMPLED = ("observed", "enumerated")


def in_full_precision() -> Any:
    return jax.enable_x64(True)


@contextlib.contextmanager
def replaying(
    trace: Trace, model: Any, args: Any, kwargs: Any, coords: Mapping[str, Any]
) -> Iterator["Replay"]:
    """In the precision of the stored draws, whatever JAX's own setting is."""
    stored = view_of(trace).variables("posterior").values()
    with jax.enable_x64(any(draws.dtype == "float64" for draws in stored)):
        with preparing(), model_errors("Preparing the model"):
            replay = Replay(trace, model, args, kwargs, coords)
        yield replay


class Replay:
    def __init__(
        self, trace: Trace, model: Any, args: Any, kwargs: Any, coords: Mapping[str, Any]
    ) -> None:
        self.trace = trace
        self.longest_chain = int(np.argmax(trace.chain_draws))
        self.problem = problem_for(replay_request(model, args, kwargs), sampled=False)
        if self.problem.model is None:
            raise InputError("This kernel has no model, so no observed sites. Pass the model.")
        self.observed = self.problem.names("observed")
        posterior, sites = view_of(trace).variables("posterior"), self.problem.sites
        unobserved = self.problem.latents
        self.latents = {name: posterior[name] for name in unobserved if name in posterior}
        self._unstored = [name for name in unobserved if name not in posterior]
        self.has_stored_data = not changed_data(view_of(trace).manifest, self.problem)
        """Whether every array that the model is given now is what the run was given."""
        alignment = Alignment(trace, self.problem, coords, same_data=self.has_stored_data)
        self._positions = {name: alignment.flat_positions(name) for name in self.latents}
        for name, positions in self._positions.items():
            shape = self.latents[name].shape if positions is None else positions.shape
            if shape != sites[name].shape:
                raise ModelError(
                    f"The site {name!r} has the shape {sites[name].shape}, and its stored draws "
                    f"{shape}. Give the sites of any new groups names of their own."
                )
        if not self.latents:
            raise ModelError(
                f"The trace has none of the model's latent sites ({listing(unobserved)}). "
                "Pass the model that was sampled, and store its latent sites."
            )

    def read(self, chain: int, span: range) -> dict[str, Any]:
        """Read some draws of the latent sites as (draw, value), in the model's order of labels."""
        view = view_of(self.trace.select_chains([chain])).variables("posterior", list(self.latents))
        strip = {name: draws.read(range(1), span)[0] for name, draws in view.items()}
        return {
            name: strip[name] if positions is None else strip[name][:, positions.ravel()]
            for name, positions in self._positions.items()
        }

    def coords(self, sizes: Mapping[str, int]) -> dict[str, Any]:
        """The labels of these dimensions. New data of the old length need not have the old ones."""
        known = view_of(self.trace).coords(sizes) if self.has_stored_data else {}
        own = self.problem.coords
        return known | {dim: own[dim] for dim in sizes if len(own.get(dim, ())) == sizes[dim] > 0}

    def log_likelihood(
        self, names: Sequence[str] | None, budget: int, *, held_out: bool = False
    ) -> Program:
        """Unless the data are `held_out`, they are expected to be those of the fit."""
        self._require_stored(self._unstored)
        chosen = _chosen(names, self.observed, self.observed, "observed site")
        program = Program(self, functools.partial(self.problem.log_likelihoods, chosen), budget, 0)
        trace, problem = self.trace, self.problem
        with preparing(), model_errors("Preparing the model"), problem.params_held():
            found, data = lacking_latents(trace, problem), other_data(trace, problem, chosen)
            if not found and not data:
                found = other_likelihoods(trace, problem, program.arguments, chosen)
        if found := found + ([] if held_out else data):
            warn(
                f"This is not the model that was fitted: {'; '.join(found)}. So the log "
                "likelihood, and LOO from it, do not describe the fit. Pass the model and the "
                "data that were sampled, or for held-out data give log_likelihood another group."
            )
        return program

    def predictive(self, names: Sequence[str] | None, budget: int, seed: int) -> Program:
        """A site that the run observed or did not have is drawn; one that it sampled is needed."""
        sampled = view_of(self.trace).manifest.fingerprint.get("sites", {})
        self._require_stored(
            [n for n in self._unstored if not sampled.get(n, "observed").startswith(_NOT_SAMPLED)]
        )
        drawn = [*self.observed, *self._unstored]
        sites = self.problem.sites
        known = [n for n in sites if sites[n].shape is not None and n not in self.problem.hidden]
        chosen = _chosen(names, drawn, known, "site to predict")
        with preparing(), model_errors("Preparing the model"):
            simulator = self.problem.simulator(chosen, self.latents)
        at_one_draw = functools.partial(self.problem.predictions, chosen)
        return Program(self, at_one_draw, budget, seed, simulator)

    def _require_stored(self, missing: Sequence[str]) -> None:
        if missing:
            raise ModelError(
                f"The trace has no draws of {listing(missing)}. Give the model its data if that "
                "is observed; otherwise sample again with every latent site in var_names."
            )


def _chosen(
    names: Sequence[str] | None, default: Sequence[str], known: Sequence[str], kind: str
) -> list[str]:
    for name in (name for name in names or () if name not in known):
        raise InputError(f"var_names has {name!r}, which is no {kind}. {suggestion(name, known)}")
    if not (names or default):
        raise ModelError(f"The model has no {kind}. Pass its data in model_args or model_kwargs.")
    return list(dict.fromkeys(names or default))
