"""Recognising the priors of `tracekit.models.priors` among a NumPyro model's sites."""

import functools
from collections.abc import Callable, Collection, Mapping

import jax
import jax.numpy as jnp
from numpyro import distributions as dist
from numpyro.distributions.transforms import (
    ExpTransform,
    IdentityTransform,
    IndependentTransform,
    ZeroSumTransform,
    biject_to,
)
from numpyro.primitives import Message, Messenger

from tracekit.models import priors
from tracekit.models.arguments import Call, PyTree, numbers_in
from tracekit.models.interface import (
    Values,
    fixed_key,
)
from tracekit.models.jax_private import names_that_depend
from tracekit.models.numpyro.density import NumPyroDensity
from tracekit.models.numpyro.edges import constrain
from tracekit.models.numpyro.numpyro_private import ModelFunction, is_after_scan
from tracekit.models.numpyro.sites import (
    prototype_trace,
    unwrap,
)
from tracekit.models.priors import Place, Prior

_REPARAMETERISED_ENDINGS = ("_decentered", "_base")
"""How NumPyro's `LocScaleReparam` and `TransformReparam` name the sites that they add."""

_FAMILIES: dict[tuple[type, type], Callable[[dist.Distribution], Prior]] = {
    (dist.Normal, IdentityTransform): lambda d: priors.normal(d.loc, d.scale),
    (dist.StudentT, IdentityTransform): lambda d: priors.student_t(d.df, d.loc, d.scale),
    (dist.Cauchy, IdentityTransform): lambda d: priors.cauchy(d.loc, d.scale),
    (dist.Laplace, IdentityTransform): lambda d: priors.laplace(d.loc, d.scale),
    (dist.Logistic, IdentityTransform): lambda d: priors.logistic(d.loc, d.scale),
    (dist.Gumbel, IdentityTransform): lambda d: priors.gumbel(d.loc, d.scale),
    (dist.LogNormal, ExpTransform): lambda d: priors.normal(d.loc, d.scale),
    (dist.HalfNormal, ExpTransform): lambda d: priors.half_normal(d.scale),
    (dist.HalfCauchy, ExpTransform): lambda d: priors.half_cauchy(d.scale),
    (dist.Exponential, ExpTransform): lambda d: priors.exponential(1 / d.rate),
    (dist.Weibull, ExpTransform): lambda d: priors.weibull(d.concentration, d.scale),
    (dist.Gamma, ExpTransform): lambda d: priors.gamma(d.concentration, 1 / d.rate),
    (dist.InverseGamma, ExpTransform): lambda d: priors.inverse_gamma(d.concentration, d.rate),
    (dist.ZeroSumNormal, ZeroSumTransform): lambda d: priors.normal(0.0, d.scale),
    (dist.GaussianRandomWalk, IdentityTransform): lambda d: priors.RandomWalk(
        0.0, jnp.expand_dims(d.scale, -1)
    ),
    (dist.MultivariateNormal, IdentityTransform): lambda d: priors.multivariate_normal(
        d.loc, d.scale_tril
    ),
}
"""By the class of a distribution and of its map from the unconstrained space.

A subclass does not match, since it may have another density.
"""


class NumPyroHierarchy:
    """Implements `Hierarchy`, which documents the methods."""

    def __init__(self, model: NumPyroDensity) -> None:
        self._model = model

    @functools.cached_property
    def sites(self) -> list[str]:
        model, continuous = self._model, self._model.sites.names("continuous")

        def prior_parameters(key: jax.Array) -> Mapping[str, PyTree]:
            trace = self._model.prototype(key)
            found = {name: prior_of(trace[name]) for name in continuous}
            return {name: prior.parameters() for name, prior in found.items() if prior}

        def given_continuous(key: jax.Array) -> Mapping[str, PyTree]:
            zeros = {name: jnp.zeros(self._model.sites[name].shape) for name in continuous}
            trace = prototype_trace(model.function, key, lambda s: zeros.get(s["name"]), model.call)
            return {name: numbers_in(trace[name]["fn"]) for name in continuous}

        names = names_that_depend(prior_parameters, fixed_key())
        if names and self._model.sites.names(
            "enumerated"
        ):  # Such a prior is part of what is summed out.
            names -= names_that_depend(given_continuous, fixed_key())
        return [name for name in continuous if name in names]

    def log_density_without_priors(
        self, position: Values, call: Call, names: Collection[str], place: Place
    ) -> jax.Array:
        rest = {name: value for name, value in position.items() if name not in names}
        return self._model.log_density_of(
            PlaceSites(self._model.function, names, place), rest, call
        )


def prior_of(site: Message) -> Prior | None:
    """Return the prior of a continuous latent site, or None if the site must be left alone."""
    if site["scale"] is not None or is_after_scan(site):
        return None
    if site["name"].endswith(_REPARAMETERISED_ENDINGS):
        return None
    distribution, mask = unwrap(site["fn"])
    if mask is False or not any(type(distribution) is family for family, _ in _FAMILIES):
        return None
    transform = biject_to(distribution.support)
    while type(transform) is IndependentTransform:
        transform = transform.base_transform
    family = _FAMILIES.get((type(distribution), type(transform)))
    prior = family(distribution) if family else None
    if prior is None or mask is True:
        return prior
    mask = jnp.reshape(mask, jnp.shape(mask) + (1,) * distribution.event_dim)
    # Whether a mask also hides the Jacobian of a logarithm depends on how it was applied.
    return None if type(transform) is ExpTransform else prior.masked(mask)


class PlaceSites(Messenger):  # type: ignore[misc]
    """Takes the values of some sites from `place`, and keeps their priors out of the density."""

    def __init__(self, fn: ModelFunction, names: Collection[str], place: Place) -> None:
        super().__init__(fn)
        self._names, self._place = names, place
        self._hidden: dict[str, dist.Distribution] = {}

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "sample" and msg["name"] in self._names:
            prior, distribution = prior_of(msg), msg["fn"]
            assert prior is not None
            value = constrain(distribution, self._place(msg["name"], prior))
            self._hidden[msg["name"]] = distribution
            msg.update(value=value, fn=distribution.mask(False))

    def postprocess_message(self, msg: Message) -> None:
        # The model's own handlers come after this one, and must see the site as it was written.
        if msg["type"] == "sample" and msg["name"] in self._hidden:
            msg["fn"] = self._hidden.pop(msg["name"])
