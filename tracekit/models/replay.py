"""Running a model at a trace's stored draws, for log densities and predictions."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np

from tracekit.errors import InputError, ModelError, warn
from tracekit.format.fit import DATA_AND_LATENTS, Difference, Kind, Topic, fit_of
from tracekit.format.schema import Variable
from tracekit.models.arguments import PyTree
from tracekit.models.checks import in_float64_if_possible, may_fail, model_errors
from tracekit.models.comparison import (
    refuse,
)
from tracekit.models.compiling import Arithmetic
from tracekit.models.frontends import ModelCall, own_precision
from tracekit.models.interface import Model, Predictor, Redraws, Replayer
from tracekit.models.matching import MatchedModel, fitted_arithmetic
from tracekit.models.preparation import preparing
from tracekit.models.replay_program import ReplayProgram
from tracekit.read.view import TraceView
from tracekit.validation import listing, suggestion

T = TypeVar("T")

PRIOR, PRIOR_PREDICTIVE = "prior", "prior_predictive"

_PASS_THE_FIT = "Nothing was changed. Pass the model and the data that were sampled."
_OF_THE_DENSITY = DATA_AND_LATENTS | {Topic.TERM, Topic.DENSITY}


@contextlib.contextmanager
def replaying(
    view: TraceView, call: ModelCall, build: Callable[["Replay"], T], prior_draws: int = 0
) -> Iterator[T]:
    """Yield what `build` makes of a `Replay`, in the precision in which that is to be run.

    That is float64 if the model allows, whatever the precision of the fit. If `prior_draws` are
    asked for, the replay has no stored draws.
    """
    fitted = fitted_arithmetic(view, call)

    def attempt(precision: str) -> tuple[Arithmetic, T]:
        arithmetic = fitted._replace(x64=precision == "float64")
        is_wider = arithmetic.x64 and not fitted.x64
        with arithmetic.active():
            with preparing(), model_errors("Preparing the model"):
                replay = PriorReplay(view, call, prior_draws) if prior_draws else Replay(view, call)
                is_another_model = is_wider and replay.model.inspector.has_own_random_numbers()
            if not is_another_model:
                return arithmetic, build(replay)
        return attempt("float32")

    if precision := own_precision(call.model):
        arithmetic, built = attempt(precision)
    else:
        arithmetic, built = in_float64_if_possible(attempt, is_news=fitted.x64)
    with arithmetic.active():
        yield built


class Replay(MatchedModel):
    """Compiles what an analysis asks of such a model, or refuses if the result would be wrong."""

    @property
    def likelihoods(self) -> list[str]:
        """The sites that have a log likelihood, or are one."""
        return [*self.observed, *self.model.own_likelihoods]

    def log_likelihood(
        self, names: Sequence[str] | None, budget: int, *, held_out: bool = False
    ) -> ReplayProgram:
        """Compile the log likelihood. Unless the data are `held_out`, they must be the fit's."""
        self.require_stored(self.unstored)
        model, known = self.model, self.likelihoods
        chosen = _choose(names, known, known, "observed site")
        program = self._log_densities(chosen, budget, observed=chosen)
        found = self.differences({Topic.LOST_LATENT} if held_out else _OF_THE_DENSITY)
        refuse(
            self._without_other_terms(found, chosen),
            f"{_PASS_THE_FIT} For held-out data, give log_likelihood another group.",
        )
        refuse_latents_of_other_rows(self.view, model, self._changed_data, labelled=())
        return program

    def masked(self, name: str) -> np.ndarray | None:
        """Return the flat positions of a site's masked observations, or None if that is unknown."""
        if self.fit and self.fit.masks is not None:
            return self.fit.masked(name)
        with preparing(self.model), may_fail("Finding the masks"):
            return np.flatnonzero(self.model.inspector.masks().get(name, ()))
        return None

    def log_prior(self, names: Sequence[str] | None, budget: int) -> ReplayProgram:
        """Compile the log density of each latent site's prior, on the site's own scale."""
        self.require_stored(self.unstored)
        latents = self.model.latents
        program = self._log_densities(_choose(names, latents, latents, "latent site"), budget, ())
        refuse(self.differences(_OF_THE_DENSITY), _PASS_THE_FIT)
        return program

    def _log_densities(
        self, names: Sequence[str], budget: int, observed: Sequence[str]
    ) -> ReplayProgram:
        if set(names) <= set(self.model.own_likelihoods):
            compute = Predictor(functools.partial(self.model.density.deterministics, names))
        else:
            of_sites = _replayer_of(self.model).log_likelihoods
            compute = Predictor(lambda latents, call, _: of_sites(names, latents, call))
        with preparing(self.model), model_errors("Preparing the model"):
            return ReplayProgram(self, compute, budget, seed=0, observed=observed)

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
        model, kinds = self.model, fitted_kinds(self.view)
        drawable = (None, "observed", "enumerated")
        self.require_stored([name for name in self.unstored if kinds.get(name) not in drawable])
        refuse_renamed_latents(self.view, model, asked_for=names or ())
        refuse_latents_of_other_rows(self.view, model, self._changed_data, self._call.coords)
        if not for_new_data:
            found = self.differences({Topic.TERM, Topic.DENSITY})
            refuse(
                self._without_other_terms(
                    found, [n for n in self.observed if kinds.get(n) == "observed"]
                ),
                f"{_PASS_THE_FIT} To predict from another model, name another group.",
            )
        known = [n for n, s in model.sites.items() if s.shape is not None and n not in model.hidden]
        default = [*self.observed, *self.unstored]
        default += [name for name in model.names("generated") if name not in model.own_likelihoods]
        default += model.names("enumerated") if infer_discrete else []
        chosen = _choose(names, default, known, "site to predict")
        is_stored = {
            name: indexes >= 0
            for name, indexes in self._indexes.items()
            if indexes is not None and (indexes < 0).any()
        }
        with preparing(self.model), model_errors("Preparing the model"):
            if model.replayer is None and not is_stored:  # It has only deterministics to give.
                predictor = Predictor(functools.partial(model.density.deterministics, chosen))
            else:
                redraws = Redraws(is_stored, self._to_draw_given_data(infer_discrete))
                predictor = _replayer_of(model).predictor(chosen, self.latents, redraws)
            return ReplayProgram(self, predictor, budget, seed)

    def _without_other_terms(
        self, differences: list[Difference], names: Collection[str]
    ) -> list[Difference]:
        """Leave out the priors and other sites' likelihoods, for which the stored draws stand."""
        if self.model.replayer is None:  # Its one term has them all.
            return differences
        return [each for each in differences if each.topic is not Topic.TERM or each.name in names]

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
        shared = _replayer_of(self.model).shared_enumerated_sites(self.latents)
        if shared and (self.unstored or not self.has_stored_data):
            warn(
                f"{listing(shared)} is summed out, so the trace does not hold what the fit learnt "
                "of it, and without the fit's data it is drawn from its prior. That is right only "
                "for new groups. Pass the fit's data and observations, or set infer_discrete=True."
            )
            return []
        return shared


class PriorReplay(Replay):
    """A model that takes only its labels from a trace, so that every site is drawn afresh."""

    def __init__(self, view: TraceView, call: ModelCall, draws: int) -> None:
        super().__init__(view, call)
        self.chain_draws = (draws,)

    def _match_latents(self, call: ModelCall) -> None:
        """There are no stored draws to match."""

    def predictive(
        self, names: Sequence[str] | None, budget: int, seed: int, **_: bool
    ) -> ReplayProgram:
        """Compile draws from the prior. A site that the fit observed counts as observed."""
        model, replayer = self.model, _replayer_of(self.model)
        known = [
            name
            for name, site in model.sites.items()
            if site.kind not in ("constant", "param")
            and (site.shape is not None or site.kind == "observed")
            and name not in model.hidden
        ]
        chosen = _choose(names, known, known, "site to draw")
        with preparing(model), model_errors("Drawing from the prior"):
            program = ReplayProgram(self, replayer.predictor(chosen, (), Redraws()), budget, seed)
        kinds = fitted_kinds(self.view)
        observed = {*self.observed, *(name for name in kinds if kinds[name] == "observed")}
        program.variables = [
            Variable(
                v.name, v.shape, v.dtype, v.dims, PRIOR_PREDICTIVE if v.name in observed else PRIOR
            )
            for v in program.variables
        ]
        return program


def _replayer_of(model: Model) -> Replayer:
    if model.replayer is None:
        raise ModelError(
            "A LogDensity or a Stan program does not tell its prior from its likelihood. Pass a "
            "NumPyro or a PyMC model or, in Stan, compute this in the generated quantities."
        )
    return model.replayer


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


def fitted_kinds(view: TraceView) -> dict[str, Kind]:
    """Return the kind that each site had in the fit, as far as that is known."""
    if fit := fit_of(view.manifest):
        return {name: site.kind for name, site in fit.sites.items()}
    observed = view.dataset("observed_data") if "observed_data" in view.own_groups else ()
    return dict.fromkeys(map(str, observed), "observed")


def refuse_renamed_latents(view: TraceView, model: Model, asked_for: Collection[str]) -> None:
    """Raise if a site that would be drawn from its prior may be a stored one, renamed."""
    stored, fit = view.variables("posterior"), view.fit
    lost = [n for n in (fit.latents if fit else stored) if n in stored and n not in model.sites]
    known = {*stored, *fitted_kinds(view), *asked_for}
    for name in (name for name in model.latents if name not in known):
        if alike := [old for old in lost if stored[old].shape == model.sites[name].shape]:
            raise ModelError(
                f"This is not the model that was fitted: it lacks the latent {alike[0]!r}, and has "
                f"{name!r}, of which the trace has no draws. Nothing was changed. Use the fit's "
                f"names. If {name!r} is to be drawn from its prior, add it to var_names."
            )


def refuse_latents_of_other_rows(
    view: TraceView, model: Model, changed_data: Collection[str], labelled: Collection[str]
) -> None:
    """Raise if the predictors have new rows, and a latent has a stored value for each old one.

    Labels say which rows are which, so the `labelled` dimensions are left to `LabelMatcher`.
    """
    fit, data = view.fit, model.data
    if fit is None:
        return
    outcomes = [model.sites[name].value for name in model.names("observed")]
    predictors = [n for n in changed_data if n in data and not any(data[n] is y for y in outcomes)]
    lengths = {length for name in predictors for length in _lengths_in(data[name])}
    rows = [
        (site.shape[0], _dim(model, name, 0))
        for name, site in fit.sites.items()
        if site.kind == "observed" and site.shape and site.shape[0] in lengths - {1}
    ]
    for name in (name for name in model.latents if rows and name in view.dataset("posterior")):
        for axis, size in enumerate(model.sites[name].shape or ()):
            own, stored = _dim(model, name, axis), view.dataset("posterior")[name].dims[2 + axis]
            is_row = any(size == n and (own == dim or None in (own, dim)) for n, dim in rows)
            has_labels = list(model.coords.get(str(own), range(size))) != list(range(size))
            if is_row and not has_labels and stored not in labelled:
                raise ModelError(
                    f"{name!r} has a value for each row of the fit, and the data in "
                    f"{listing(predictors)} differ. Nothing was changed. For predictions, say "
                    f"which rows these are with coords={{{stored!r}: ...}}: the fit's labels for "
                    "the same rows, or other labels and new_groups=True for new ones."
                )


def _dim(model: Model, name: str, axis: int) -> str | None:
    """Return the name that a model gives to an axis of a site, if any."""
    dims = model.sites[name].dims if name in model.sites else ()
    return dims[axis] if axis < len(dims) else None


def _lengths_in(data: PyTree) -> set[int]:
    """Return the numbers of rows of the arrays, lists and tables in an argument."""
    if isinstance(data, Mapping):
        return {length for value in data.values() for length in _lengths_in(value)}
    return {len(data)} if isinstance(data, list | tuple) else set(getattr(data, "shape", ())[:1])
