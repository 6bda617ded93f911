"""Running a model at a trace's stored draws, for log densities and predictions."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import TypeVar

import jax
import numpy as np

from tracekit.errors import InputError, ModelError, warn
from tracekit.format.fit import DATA_AND_LATENTS, Difference, Topic, fit_of, record_differences
from tracekit.format.run_record import precision_of, unstored_dims
from tracekit.models.arithmetic import Arithmetic
from tracekit.models.call import ModelCall
from tracekit.models.checks import may_fail, model_errors
from tracekit.models.comparison import (
    differences_from_fit,
    digest_unstored,
    refuse,
    require_draws_as_sampled,
)
from tracekit.models.compiling import preparing
from tracekit.models.frontends import load_model, own_precision, with_stored_names
from tracekit.models.identity import describe_model
from tracekit.models.interface import Call, HostValues, Model, Predictor, PyTree, Redraws
from tracekit.models.label_matching import LabelMatcher
from tracekit.models.new_data import (
    fitted_kinds,
    refuse_latents_of_other_rows,
    refuse_renamed_latents,
)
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

_PASS_THE_FIT = "Nothing was changed. Pass the model and the data that were sampled."
_OF_THE_DENSITY = DATA_AND_LATENTS | {Topic.TERM, Topic.DENSITY}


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


def digest_unstored_of(call: ModelCall, trace: Trace) -> Mapping[str, object]:
    """Return `digest_unstored` for the model that has just been fitted."""
    with fitted_arithmetic(trace, call).active(), preparing(), model_errors("Running the model"):
        return digest_unstored(trace, _load_model(call, trace))


def _load_model(call: ModelCall, trace: Trace) -> Model:
    fit = fit_of(view_of(trace).manifest)
    model = with_stored_names(call.model, fit.renamed if fit else {})
    return load_model(model, Call(call.args, call.kwargs), sampled=False)


class Replay:
    """A model whose latent sites have been matched to the draws of a trace."""

    def __init__(self, trace: Trace, call: ModelCall) -> None:
        check_model_args(call.args)
        self.trace, self.chain_draws = trace, trace.chain_draws
        self._call, self._fitted = call, fitted_arithmetic(trace, call)
        self.model = model = _load_model(call, trace)
        self.observed = model.names("observed")
        self.fit = fit = fit_of(view_of(trace).manifest)
        with self._fitted.active():
            found = record_differences(fit, describe_model(model)) if fit else ()
            self._changed_data = [each.name for each in found if each.topic is Topic.DATA]
        self.has_stored_data = not self._changed_data
        """Whether every array that the model is given now is what the run was given."""
        self.latents: dict[str, Draws] = {}
        self._indexes: dict[str, np.ndarray | None] = {}
        self._match_latents(call)
        self.unstored = [name for name in model.latents if name not in self.latents]

    def differences(self, topics: Collection[Topic]) -> list[Difference]:
        """Return how the model differs on these topics from that of any store behind the trace."""
        stores = {store.manifest.id: store for store in view_of(self.trace).source.stores}.values()
        # The stored numbers have the rounding of the fit's own precision.
        is_other_precision = self.fit is not None and self._fitted.x64 != jax.enable_x64.value
        arithmetic = self._fitted.active() if is_other_precision else contextlib.nullcontext()
        with arithmetic, preparing(self.model), model_errors("Comparing the model with the fit"):
            model = _load_model(self._call, self.trace) if is_other_precision else self.model
            return [each for store in stores for each in differences_from_fit(store, model, topics)]

    def _match_latents(self, call: ModelCall) -> None:
        model, posterior = self.model, view_of(self.trace).variables("posterior")
        require_draws_as_sampled(self.trace, model)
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
        """Compile the log likelihood. Unless the data are `held_out`, they must be the fit's."""
        self.require_stored(self.unstored)
        model, chosen = self.model, _choose(names, self.observed, self.observed, "observed site")
        compute = Predictor(lambda latents, call, _: model.log_likelihoods(chosen, latents, call))
        with preparing(model), model_errors("Preparing the model"):
            program = ReplayProgram(self, compute, budget, seed=0, observed=chosen)
        found = self.differences({Topic.LOST_LATENT} if held_out else _OF_THE_DENSITY)
        refuse(
            _without_other_terms(found, chosen),
            f"{_PASS_THE_FIT} For held-out data, give log_likelihood another group.",
        )
        refuse_latents_of_other_rows(self.trace, model, self._changed_data, labelled=())
        return program

    def masked(self, name: str) -> np.ndarray | None:
        """Return the flat positions of a site's masked observations, or None if that is unknown."""
        if self.fit and self.fit.masks is not None:
            return self.fit.masked(name)
        with preparing(self.model), may_fail("Finding the masks"):
            return np.flatnonzero(self.model.masks().get(name, ()))
        return None

    def log_prior(self, names: Sequence[str] | None, budget: int) -> ReplayProgram:
        """Compile the log density of each latent site's prior, on the site's own scale."""
        self.require_stored(self.unstored)
        model = self.model
        model.require_priors()
        chosen = _choose(names, model.latents, model.latents, "latent site")
        compute = Predictor(lambda latents, call, _: model.log_likelihoods(chosen, latents, call))
        with preparing(model), model_errors("Preparing the model"):
            program = ReplayProgram(self, compute, budget, seed=0)
        refuse(self.differences(_OF_THE_DENSITY), _PASS_THE_FIT)
        return program

    def predictive(
        self,
        names: Sequence[str] | None,
        budget: int,
        seed: int,
        *,
        infer_discrete: bool = False,
        for_new_data: bool = False,
    ) -> ReplayProgram:
        """Compile the predictions. Each site is drawn, unless the run sampled it."""
        model, kinds = self.model, fitted_kinds(self.trace)
        drawable = (None, "observed", "enumerated")
        self.require_stored([name for name in self.unstored if kinds.get(name) not in drawable])
        refuse_renamed_latents(self.trace, model, asked_for=names or ())
        refuse_latents_of_other_rows(self.trace, model, self._changed_data, self._call.coords)
        if not for_new_data:
            found = self.differences({Topic.TERM, Topic.DENSITY})
            refuse(
                _without_other_terms(
                    found, [n for n in self.observed if kinds.get(n) == "observed"]
                ),
                f"{_PASS_THE_FIT} To predict from another model, name another group.",
            )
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
        self, names: Sequence[str] | None, budget: int, seed: int, **_: bool
    ) -> ReplayProgram:
        """Compile draws from the prior. A site that the fit observed counts as observed."""
        model = self.model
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
        kinds = fitted_kinds(self.trace)
        observed = {*self.observed, *(name for name in kinds if kinds[name] == "observed")}
        program.variables = [
            Variable(
                v.name, v.shape, v.dtype, v.dims, PRIOR_PREDICTIVE if v.name in observed else PRIOR
            )
            for v in program.variables
        ]
        return program


def _without_other_terms(differences: list[Difference], names: Collection[str]) -> list[Difference]:
    """Leave out the priors and other sites' likelihoods, for which the stored draws stand."""
    return [each for each in differences if each.topic is not Topic.TERM or each.name in names]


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
