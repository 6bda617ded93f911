"""Predicting the sites of a NumPyro model at one draw of its latent sites."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from numpyro import handlers, validation_enabled
from numpyro.infer import init_to_uniform
from numpyro.primitives import Message

from tracekit.models.interface import (
    Call,
    Redraws,
    Values,
    first_invalid_row,
    fixed_key,
    invalid_key,
)
from tracekit.models.numpyro.numpyro_private import ModelFunction
from tracekit.models.numpyro.sites import (
    DefaultKey,
    NewGroups,
    Unobserved,
    trace_at,
    unwrap,
)
from tracekit.models.numpyro.widening import parameters_of, widened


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
