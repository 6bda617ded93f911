"""Running a model at a trace's stored draws, for log likelihoods and predictions."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tracekit.errors import InputError, ModelError, warn
from tracekit.models.arithmetic import Arithmetic
from tracekit.models.call import ModelCall
from tracekit.models.checks import model_errors
from tracekit.models.compiling import preparing
from tracekit.models.fingerprint import changed_data
from tracekit.models.fit import LabelMatcher, differences_from_fit, fitted_kinds
from tracekit.models.frontends import load_model
from tracekit.models.interface import Call, HostValues, Predictor
from tracekit.models.replay_program import ReplayProgram
from tracekit.read.trace import Trace, view_of
from tracekit.validation import check_model_args, listing, suggestion


@contextlib.contextmanager
def replaying(trace: Trace, call: ModelCall) -> Iterator["Replay"]:
    """Yield a `Replay` in the precision of the stored draws, whatever JAX's own setting is."""
    stored = view_of(trace).variables("posterior").values()
    products = call.matmul_precision or Arithmetic.current().matmul_precision
    with Arithmetic(any(draws.dtype == "float64" for draws in stored), products).active():
        with preparing(), model_errors("Preparing the model"):
            replay = Replay(trace, call)
        yield replay


class Replay:
    """A model whose latent sites have been matched to the draws of a trace."""

    def __init__(self, trace: Trace, call: ModelCall) -> None:
        check_model_args(call.args)
        self.trace = trace
        self.model = model = load_model(call.model, Call(call.args, call.kwargs), sampled=False)
        self.observed = model.names("observed")
        posterior = view_of(trace).variables("posterior")
        self.latents = {name: posterior[name] for name in model.latents if name in posterior}
        self._unstored = [name for name in model.latents if name not in posterior]
        self.has_stored_data = not changed_data(view_of(trace).manifest, model)
        """Whether every array that the model is given now is what the run was given."""
        matcher = LabelMatcher(trace, model, call.coords, same_data=self.has_stored_data)
        self._indexes = {name: matcher.flat_indexes(name) for name in self.latents}
        for name, indexes in self._indexes.items():
            shape = self.latents[name].shape if indexes is None else indexes.shape
            if shape != model.sites[name].shape:
                raise ModelError(
                    f"The site {name!r} has the shape {model.sites[name].shape}, and its stored "
                    f"draws {shape}. Give the sites of any new groups names of their own."
                )
        if not self.latents:
            raise ModelError(
                f"The trace has none of the model's latent sites ({listing(model.latents)}). "
                "Pass the model that was sampled, and store its latent sites."
            )

    def read(self, chain: int, span: range) -> HostValues:
        """Read some draws of the latent sites, in the model's shapes and order of labels."""
        view = view_of(self.trace.select_chains([chain])).variables("posterior", list(self.latents))
        found = {}
        for name, indexes in self._indexes.items():
            draws = view[name].read(range(1), span)[0]
            if indexes is not None:
                draws = draws[:, indexes.ravel()]
            found[name] = np.reshape(draws, (len(span), *(self.model.sites[name].shape or ())))
        return found

    def coords(self, sizes: Mapping[str, int]) -> dict[str, object]:
        """Return the labels of these dimensions: the model's, or for the fit's data the trace's."""
        labels: dict[str, object] = {}
        if self.has_stored_data:
            labels |= view_of(self.trace).coords(sizes)
        own = self.model.coords
        return labels | {dim: own[dim] for dim in sizes if len(own.get(dim, ())) == sizes[dim] > 0}

    def log_likelihood(
        self, names: Sequence[str] | None, budget: int, *, held_out: bool = False
    ) -> ReplayProgram:
        """Compile the log likelihood. Unless the data are `held_out`, they should be the fit's."""
        self._require_stored(self._unstored)
        model, chosen = self.model, _choose(names, self.observed, self.observed, "observed site")
        compute = Predictor(lambda latents, call, _: model.log_likelihoods(chosen, latents, call))
        with preparing(), model_errors("Preparing the model"):
            program = ReplayProgram(self, compute, budget, seed=0)
            found = differences_from_fit(
                self.trace, model, program.arguments, chosen, held_out=held_out
            )
        if found:
            warn(
                f"This is not the model that was fitted: {'; '.join(found)}. So the log "
                "likelihood, and LOO from it, do not describe the fit. Pass the model and the "
                "data that were sampled, or for held-out data give log_likelihood another group."
            )
        return program

    def predictive(self, names: Sequence[str] | None, budget: int, seed: int) -> ReplayProgram:
        """Compile the predictions. Each site is drawn, unless the run sampled it."""
        model, kinds = self.model, fitted_kinds(self.trace)
        drawable = (None, "observed", "enumerated")
        self._require_stored([name for name in self._unstored if kinds.get(name) not in drawable])
        known = [n for n, s in model.sites.items() if s.shape is not None and n not in model.hidden]
        chosen = _choose(names, [*self.observed, *self._unstored], known, "site to predict")
        with preparing(), model_errors("Preparing the model"):
            return ReplayProgram(self, model.predictor(chosen, self.latents), budget, seed)

    def _require_stored(self, missing: Sequence[str]) -> None:
        if missing:
            raise ModelError(
                f"The trace has no draws of {listing(missing)}. Give the model its data if that "
                "is observed; otherwise sample again with every latent site in var_names."
            )


def _choose(
    names: Sequence[str] | None, default: Sequence[str], known: Sequence[str], kind: str
) -> list[str]:
    """Return the sites that `var_names` asks for, or else the default ones."""
    for name in names or ():
        if name not in known:
            raise InputError(
                f"var_names has {name!r}, which is no {kind}. {suggestion(name, known)}"
            )
    if not (names or default):
        raise ModelError(f"The model has no {kind}. Pass its data in model_args or model_kwargs.")
    return list(dict.fromkeys(names or default))
