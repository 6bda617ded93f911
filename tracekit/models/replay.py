"""Running a model at a trace's stored draws, for log densities and predictions."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

import jax
import numpy as np

from tracekit.errors import InputError, ModelError, warn
from tracekit.format.run_record import precision_of, unstored_dims
from tracekit.models.arguments import Arguments, with_most_passed
from tracekit.models.arithmetic import Arithmetic
from tracekit.models.call import ModelCall
from tracekit.models.checks import model_errors
from tracekit.models.compiling import preparing
from tracekit.models.fingerprint import changed_data
from tracekit.models.fit import (
    LabelMatcher,
    differences_from_fit,
    differences_in_model,
    fitted_kinds,
)
from tracekit.models.frontends import load_model, own_precision
from tracekit.models.interface import Call, HostValues, Model, Predictor, PyTree, Redraws
from tracekit.models.precision import in_float64_if_possible
from tracekit.models.replay_program import ReplayProgram
from tracekit.models.variables import dimensions
from tracekit.read.draws import Draws
from tracekit.read.trace import Trace, view_of
from tracekit.read.views.arrays import groups_of
from tracekit.schema import SAMPLE_DIMS, Variable
from tracekit.validation import check_model_args, listing, suggestion

T = TypeVar("T")

PRIOR, PRIOR_PREDICTIVE = "prior", "prior_predictive"


@contextlib.contextmanager
def replaying(
    trace: Trace, call: ModelCall, build: Callable[["Replay"], T], prior_draws: int = 0
) -> Iterator[T]:
    """Yield what `build` makes of a `Replay`, in the precision in which that is to be run.

    That is float64 if the model allows, whatever the precision of the fit. If `prior_draws` are
    asked for, the replay has no stored draws.
    """
    fitted = fitted_arithmetic(trace, call)

    def attempt(precision: str) -> tuple[Arithmetic, T]:
        arithmetic = fitted._replace(x64=precision == "float64")
        is_wider = arithmetic.x64 and not fitted.x64
        with arithmetic.active():
            with preparing(), model_errors("Preparing the model"):
                replay = (
                    PriorReplay(trace, call, prior_draws) if prior_draws else Replay(trace, call)
                )
                is_another_model = is_wider and replay.model.has_own_random_numbers()
            if not is_another_model:
                return arithmetic, build(replay)
        return attempt("float32")

    if precision := own_precision(call.model):
        arithmetic, built = attempt(precision)
    else:
        arithmetic, built = in_float64_if_possible(attempt, is_news=fitted.x64)
    with arithmetic.active():
        yield built


def fitted_arithmetic(trace: Trace, call: ModelCall) -> Arithmetic:
    """Return the precision of the stored draws, whatever JAX's own setting is."""
    products = call.matmul_precision or Arithmetic.current().matmul_precision
    return Arithmetic(precision_of(view_of(trace).source.stores[0].manifest) == "float64", products)


class Replay:
    """A model whose latent sites have been matched to the draws of a trace."""

    def __init__(self, trace: Trace, call: ModelCall) -> None:
        check_model_args(call.args)
        self.trace, self.chain_draws = trace, trace.chain_draws
        self._call, self._fitted = call, fitted_arithmetic(trace, call)
        self.model = model = self._load_model()
        self.observed = model.names("observed")
        with self._fitted.active():
            self.has_stored_data = not changed_data(view_of(trace).manifest, model)
            """Whether every array that the model is given now is what the run was given."""
        self.latents: dict[str, Draws] = {}
        self._indexes: dict[str, np.ndarray | None] = {}
        self._match_latents(call)
        self.unstored = [name for name in model.latents if name not in self.latents]

    def _load_model(self) -> Model:
        return load_model(self._call.model, Call(self._call.args, self._call.kwargs), sampled=False)

    def _compare_with_fit(
        self, program: ReplayProgram, differences: Callable[[Model, Arguments], list[str]]
    ) -> list[str]:
        """Compare in the fit's own precision, since its checksums have the rounding of that."""
        if self._fitted.x64 == jax.enable_x64.value or not view_of(self.trace).manifest.fingerprint:
            return differences(self.model, program.arguments)
        with self._fitted.active(), preparing():
            model = self._load_model()
            return with_most_passed(model, functools.partial(differences, model))

    def _match_latents(self, call: ModelCall) -> None:
        model, posterior = self.model, view_of(self.trace).variables("posterior")
        self.latents = {name: posterior[name] for name in model.latents if name in posterior}
        matcher = LabelMatcher(
            self.trace,
            model,
            call.coords,
            same_data=self.has_stored_data,
            new_groups=call.new_groups,
        )
        self._indexes = {name: matcher.flat_indexes(name) for name in self.latents}
        for name, indexes in self._indexes.items():
            shape = self.latents[name].shape if indexes is None else indexes.shape
            if shape != model.sites[name].shape:
                raise ModelError(
                    f"The site {name!r} has the shape {model.sites[name].shape}, and its stored "
                    f"draws {shape}. To predict for new groups, give their labels in coords "
                    "with new_groups=True, or give them sites with names of their own."
                )
        if not self.latents:
            raise ModelError(
                f"The trace has none of the model's latent sites ({listing(model.latents)}). "
                "Pass the model that was sampled, and store its latent sites."
            )

    def read(self, chain: int, span: range) -> HostValues:
        """Read some draws of the latent sites, in the model's shapes and order of labels."""
        return {
            name: self.arrange(name, draws.read(range(chain, chain + 1), span)[0])
            for name, draws in self.latents.items()
        }

    def arrange(self, name: str, draws: np.ndarray) -> np.ndarray:
        """Give a site's stored draws, which are (draw, parameter), the model's shape and order."""
        if (indexes := self._indexes[name]) is not None:
            draws = draws[:, indexes.ravel()]
        return np.reshape(draws, (len(draws), *(self.model.sites[name].shape or ())))

    def variables(self, results: Mapping[str, PyTree]) -> list[Variable]:
        """Describe one draw of some sites, with the dimensions that the run gave them."""
        view, shapes = view_of(self.trace), {name: each.shape for name, each in results.items()}
        known: dict[str, Sequence[object]] = dict(unstored_dims(view.manifest))
        for name, group in groups_of(view.source).items():
            if name in ("posterior", "observed_data"):
                leading = len(SAMPLE_DIMS) if group.counts else 0
                for label in group.variables.keys() & shapes.keys():
                    known[label] = group.dims(label)[leading:]
        given = {name: known[name][: len(shapes[name])] for name in shapes if name in known}
        dims = dimensions(self.model, shapes, given)
        return [Variable(n, each.shape, each.dtype, dims[n]) for n, each in results.items()]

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
        self.require_stored(self.unstored)
        model, chosen = self.model, _choose(names, self.observed, self.observed, "observed site")
        compute = Predictor(lambda latents, call, _: model.log_likelihoods(chosen, latents, call))
        with preparing(model), model_errors("Preparing the model"):
            program = ReplayProgram(self, compute, budget, seed=0, observed=chosen)
            compare = functools.partial(
                differences_from_fit, self.trace, names=chosen, held_out=held_out
            )
            found = self._compare_with_fit(program, compare)
        if found:
            warn(
                f"This is not the model that was fitted: {'; '.join(found)}. So the log "
                "likelihood, and LOO from it, do not describe the fit. Pass the model and the "
                "data that were sampled, or for held-out data give log_likelihood another group."
            )
        return program

    def log_prior(self, names: Sequence[str] | None, budget: int) -> ReplayProgram:
        """Compile the log density of each latent site's prior, on the site's own scale."""
        self.require_stored(self.unstored)
        model = self.model
        model.require_priors()
        chosen = _choose(names, model.latents, model.latents, "latent site")
        compute = Predictor(lambda latents, call, _: model.log_likelihoods(chosen, latents, call))
        with preparing(model), model_errors("Preparing the model"):
            program = ReplayProgram(self, compute, budget, seed=0)
            compare = functools.partial(differences_in_model, self.trace, with_values=False)
            found = self._compare_with_fit(program, compare)
        if found:
            warn(
                f"This is not the model that was fitted: {'; '.join(found)}. So the log prior may "
                "not describe the fit. Pass the model and the data that were sampled."
            )
        return program

    def predictive(
        self, names: Sequence[str] | None, budget: int, seed: int, *, infer_discrete: bool = False
    ) -> ReplayProgram:
        """Compile the predictions. Each site is drawn, unless the run sampled it."""
        model, kinds = self.model, fitted_kinds(self.trace)
        drawable = (None, "observed", "enumerated")
        self.require_stored([name for name in self.unstored if kinds.get(name) not in drawable])
        known = [n for n, s in model.sites.items() if s.shape is not None and n not in model.hidden]
        default = [*self.observed, *self.unstored]
        default += model.names("enumerated") if infer_discrete else []
        chosen = _choose(names, default, known, "site to predict")
        is_stored = {
            name: indexes >= 0
            for name, indexes in self._indexes.items()
            if indexes is not None and (indexes < 0).any()
        }
        with preparing(self.model), model_errors("Preparing the model"):
            redraws = Redraws(is_stored, self._to_draw_given_data(infer_discrete))
            if redraws.is_stored or redraws.given_data:
                return ReplayProgram(self, model.redrawing_predictor(chosen, redraws), budget, seed)
            return ReplayProgram(self, model.predictor(chosen, self.latents), budget, seed)

    def _to_draw_given_data(self, infer_discrete: bool) -> list[str]:
        """Return the enumerated sites that are not to be drawn from their priors.

        A site that several observations share, such as a change point, is a parameter that the fit
        has learnt. One that belongs to a single observation is drawn afresh with that.
        """
        if (
            infer_discrete
            and self.model.names("enumerated")
            and (self.unstored or not self.observed)
        ):
            raise ModelError(
                "infer_discrete draws the enumerated sites given the observations, so pass the "
                "model all of those, and no latent site that the fit lacked."
            )
        if infer_discrete:
            return self.model.names("enumerated")
        shared = self.model.shared_enumerated_sites(self.latents)
        if shared and (self.unstored or not self.has_stored_data):
            warn(
                f"{listing(shared)} is summed out, so the trace does not hold what the fit learnt "
                "of it, and without the fit's data it is drawn from its prior. That is right only "
                "for new groups. Pass the fit's data and observations, or set infer_discrete=True."
            )
            return []
        return shared

    def require_stored(self, missing: Sequence[str]) -> None:
        """Raise if there are any of these latent sites, of which the trace has no draws."""
        if missing:
            raise ModelError(
                f"The trace has no draws of {listing(missing)}. Give the model its data if that "
                "is observed; otherwise sample again with every latent site in var_names."
            )


class PriorReplay(Replay):
    """A model that takes only its labels from a trace, so that every site is drawn afresh."""

    def __init__(self, trace: Trace, call: ModelCall, draws: int) -> None:
        super().__init__(trace, call)
        self.chain_draws = (draws,)

    def _match_latents(self, call: ModelCall) -> None:
        self.model.require_priors()

    def predictive(
        self, names: Sequence[str] | None, budget: int, seed: int, *, infer_discrete: bool = False
    ) -> ReplayProgram:
        """Compile draws from the prior. A site that the fit observed counts as observed."""
        model, view = self.model, view_of(self.trace)
        known = [
            name
            for name, site in model.sites.items()
            if site.kind not in ("constant", "param")
            and (site.shape is not None or site.kind == "observed")
            and name not in model.hidden
        ]
        chosen = _choose(names, known, known, "site to draw")
        with preparing(model), model_errors("Drawing from the prior"):
            program = ReplayProgram(self, model.prior_predictor(chosen), budget, seed)
        observed = {
            *self.observed,
            *(n for n, k in fitted_kinds(self.trace).items() if k == "observed"),
        }
        if "observed_data" in view.own_groups:
            observed.update(map(str, self.trace.observed_data))
        program.variables = [
            Variable(
                v.name, v.shape, v.dtype, v.dims, PRIOR_PREDICTIVE if v.name in observed else PRIOR
            )
            for v in program.variables
        ]
        return program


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
