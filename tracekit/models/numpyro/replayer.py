"""The log likelihood and the predictions of a NumPyro model, at one draw of its latent sites."""

import contextlib
import functools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from numpyro import handlers, validation_enabled
from numpyro.infer import init_to_uniform
from numpyro.primitives import Message

from tracekit.errors import ModelError, warn
from tracekit.models.arguments import Call, PyTree, numbers_in
from tracekit.models.interface import (
    Predictor,
    Redraws,
    Values,
    first_invalid_row,
    fixed_key,
    invalid_key,
)
from tracekit.models.jax_private import names_that_depend
from tracekit.models.numpyro.density import NumPyroDensity
from tracekit.models.numpyro.numpyro_private import ModelFunction
from tracekit.models.numpyro.sites import (
    AllRows,
    DefaultKey,
    NewGroups,
    Unobserved,
    is_improper,
    prototype_trace,
    trace_at,
    unwrap,
)
from tracekit.models.numpyro.widening import parameters_of, widened
from tracekit.validation import listing


class NumPyroReplayer:
    """Implements `Replayer`, which documents the methods."""

    def __init__(self, model: NumPyroDensity) -> None:
        self._model = model

    def log_likelihoods(self, names: Sequence[str], latents: Values, call: Call) -> Values:
        """As in NumPyro's `log_likelihood`, masked observations count 0 and `scale` is ignored."""
        function = widened(DefaultKey(AllRows(self._model.function)))
        trace = trace_at(function, latents, call, fixed_key())
        terms = {name: trace[name]["fn"].log_prob(trace[name]["value"]) for name in names}
        if not self._model.sites.names("enumerated"):
            return terms
        self._model.require_funsor()
        from tracekit.models.numpyro.enumeration import SummedOut

        summed = SummedOut(function, call, latents, trace)
        for name in filter(summed.involves_enumerated, names):
            if self._model.sites[name].kind != "observed":
                raise ModelError(
                    f"The prior of {name!r} depends on a site that is summed out, so it has no "
                    "density of its own. Leave it out with var_names."
                )
            terms[name] = summed.log_likelihood(name, jnp.shape(terms[name]))
        return terms

    def predictor(
        self, names: Sequence[str], latents: Collection[str], redraws: Redraws
    ) -> Predictor:
        model = self._model
        if not latents:
            self._check_priors()
        if redraws.given_data:
            model.require_funsor()
        prediction = Prediction(model.function, names, model.sites.names("observed"), redraws)
        return Predictor(prediction.compute, terms=prediction.terms)

    def shared_enumerated_sites(self, latents: Collection[str]) -> list[str]:
        sizes: dict[str, int] = {}

        def predicted_distributions(name: str, value: jax.Array) -> Mapping[str, PyTree]:
            function = handlers.substitute(self._model.function, {name: value})
            trace = prototype_trace(function, fixed_key(), init_to_uniform, self._model.call)
            sampled = self._model.sites.names("observed", "continuous", "discrete")
            sites = {other: trace[other] for other in sampled if other not in latents}
            for other, site in sites.items():
                sizes[other] = jnp.size(site["value"]) // math.prod(site["fn"].event_shape)
            return {other: numbers_in(site["fn"]) for other, site in sites.items()}

        def is_shared(name: str) -> bool:
            value = jnp.zeros(self._model.sites[name].shape, int)
            affected = names_that_depend(functools.partial(predicted_distributions, name), value)
            return any(sizes[other] > value.size for other in affected)

        return list(filter(is_shared, self._model.sites.names("enumerated")))

    def _check_priors(self) -> None:
        """Raise if a prior cannot be drawn from, and warn of any factor."""
        factors: list[str] = []

        def inspect_sites(key: jax.Array) -> None:
            for name, site in self._model.prototype(key).items():
                if site["type"] == "sample" and name not in self._model.sites:
                    factors.append(name)
                elif site["type"] == "sample" and is_improper(site["fn"]):
                    raise ModelError(
                        f"The prior of {name!r} is improper, so nothing can be drawn from it. "
                        "Give it a proper one."
                    )

        jax.eval_shape(inspect_sites, fixed_key())
        if factors:
            warn(
                f"Draws from the prior ignore the factor {listing(factors)}, as NumPyro's own do. "
                "If it is part of the prior, they are wrong."
            )


@dataclass(frozen=True)
class Prediction:
    """The functions of a `Predictor` for the sites with these `names`."""

    function: ModelFunction
    names: Sequence[str]
    observed: Sequence[str]
    redraws: Redraws

    def compute(self, latents: Values, call: Call, key: jax.Array) -> Values:
        """Draw the sites, and say for each discrete one where its draw means nothing."""
        if self.redraws.is_stored:
            key, own_key = jax.random.split(key)
            latents = self._with_new_groups(latents, call, own_key)
        if self.redraws.given_data:
            key, own_key = jax.random.split(key)
            latents = latents | self._given_data(latents, call, own_key)
        trace = trace_at(widened(Unobserved(self.function, self.observed)), latents, call, key)
        found = {name: trace[name]["value"] for name in self.names}
        for name, site in trace.items():
            is_used = name in self.names or name not in self.observed
            is_drawn = site["type"] == "sample" and name not in latents and not site["is_observed"]
            if is_used and is_drawn and site["fn"].support.is_discrete:
                found[invalid_key(name)] = _first_meaningless_row(site)
        return found

    def terms(self, latents: Values, call: Call, key: jax.Array) -> Values:
        """Return the density of some value of each site, which masked rows do not change."""
        given = handlers.substitute(Unobserved(self.function, self.observed), latents)
        started = handlers.substitute(handlers.seed(given, key), substitute_fn=_any_value)
        with validation_enabled(False):
            trace = handlers.trace(started).get_trace(*call.args, **call.kwargs)
        sampled = {name: site for name, site in trace.items() if site["type"] == "sample"}
        found = {}
        for name, site in sampled.items():
            with contextlib.suppress(NotImplementedError):  # a site that is only predicted
                found[name] = site["fn"].log_prob(site["value"])
        if all(unwrap(site["fn"])[1] is True for site in sampled.values()):
            found |= {name: trace[name]["value"] for name in self.names if name not in sampled}
        return found

    def _with_new_groups(self, latents: Values, call: Call, key: jax.Array) -> Values:
        """Return the latent values, with those of new groups drawn from their priors."""
        seeded, is_stored = handlers.seed(self.function, key), self.redraws.is_stored
        rest = {name: value for name, value in latents.items() if name not in is_stored}
        function = NewGroups(handlers.substitute(seeded, rest), latents, is_stored)
        trace = handlers.trace(function).get_trace(*call.args, **call.kwargs)
        return {name: trace[name]["value"] for name in latents}

    def _given_data(self, latents: Values, call: Call, key: jax.Array) -> Values:
        from tracekit.models.numpyro.enumeration import draw_given_data

        function = DefaultKey(self.function)
        trace = trace_at(function, latents, call, fixed_key())
        return draw_given_data(function, call, latents, trace, self.redraws.given_data, key)


def _any_value(site: Message) -> object:
    """Return a valid value for a site that has none, without running its sampler."""
    if site["type"] != "sample" or site["value"] is not None:
        return None
    support = site["fn"].support
    if support.is_discrete:
        return support.feasible_like(
            jnp.zeros(site["fn"].shape(site["kwargs"]["sample_shape"]), int)
        )
    return init_to_uniform(site)


def _first_meaningless_row(site: Message) -> jax.Array:
    """A discrete draw cannot be NaN, so one from invalid parameters looks like any other."""
    base, _ = unwrap(site["fn"])
    has_nan = (jnp.isnan(array) for array in parameters_of(base))
    return first_invalid_row([*has_nan, ~base.support(site["value"])])
