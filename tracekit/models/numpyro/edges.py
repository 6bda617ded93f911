"""Giving a NumPyro model's sites their values, with the densities of `tracekit.models.edges`."""

import functools
from collections.abc import Callable
from typing import TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array, lax, nn
from jax.core import Tracer
from jax.scipy.special import log_ndtr
from jax.scipy.stats import norm
from numpyro import distributions as dist
from numpyro import factor, handlers
from numpyro.distributions import transforms
from numpyro.distributions.util import sum_rightmost
from numpyro.primitives import Message

from tracekit.format.migrate import Support
from tracekit.models import edges
from tracekit.models.interface import Values
from tracekit.models.numpyro import numpyro_private
from tracekit.models.numpyro.numpyro_private import ModelFunction
from tracekit.models.numpyro.sites import unwrap

Density: TypeAlias = Callable[[Array], Array]
"""Takes a site's unconstrained value, and returns the log density of that."""


def _log_shares(u: Array) -> Array:
    """Return the logarithm of NumPyro's stick-breaking transform."""
    logits = u - jnp.log(jnp.arange(u.shape[-1], 0, -1, dtype=u.dtype))
    zero = jnp.zeros((*u.shape[:-1], 1), u.dtype)
    remaining = jnp.concatenate([zero, nn.log_sigmoid(-logits).cumsum(-1)], -1)
    return remaining + jnp.concatenate([nn.log_sigmoid(logits), zero], -1)


def _truncated_gamma(u: Array, d: dist.Distribution) -> Array:
    log_value = jnp.log(d.high) + nn.log_sigmoid(u)
    whole = edges.gamma(log_value, d.base_dist.concentration, 1 / d.base_dist.rate)
    return whole + nn.log_sigmoid(-u) - jnp.log(d.base_dist.cdf(d.high))


def truncated_density(distribution: dist.Distribution, u: Array) -> Array:
    """Return the log density of a truncated distribution's unconstrained value.

    A normal's is exact. In NumPyro it is infinite once the mean is 38 scales outside the bounds.
    """
    transform, whole = transforms.biject_to(distribution.support), distribution.base_dist
    value = transform(u)
    jacobian: Array = transform.log_abs_det_jacobian(u, value)
    if type(whole) is not dist.Normal:
        return jacobian + jnp.asarray(distribution.log_prob(value))
    if type(distribution) is dist.LeftTruncatedDistribution:
        log_mass = log_ndtr((whole.loc - distribution.low) / whole.scale)
    elif type(distribution) is dist.RightTruncatedDistribution:
        log_mass = log_ndtr((distribution.high - whole.loc) / whole.scale)
    else:
        bounds = distribution.low, distribution.high
        log_mass = edges.log_normal_mass(*((each - whole.loc) / whole.scale for each in bounds))
    return jacobian + norm.logpdf(value, whole.loc, whole.scale) - log_mass


TRUNCATED = (
    dist.LeftTruncatedDistribution,
    dist.RightTruncatedDistribution,
    dist.TwoSidedTruncatedDistribution,
)

_FAMILIES: dict[type, Callable[[Array, dist.Distribution], Array]] = {
    dist.Beta: lambda u, d: edges.beta(u, d.concentration1, d.concentration0),
    dist.BetaProportion: lambda u, d: edges.beta(u, d.concentration1, d.concentration0),
    dist.Kumaraswamy: lambda u, d: edges.kumaraswamy(u, d.concentration1, d.concentration0),
    dist.Gamma: lambda u, d: edges.gamma(u, d.concentration, 1 / d.rate),
    dist.Chi2: lambda u, d: edges.gamma(u, d.concentration, 1 / d.rate),
    dist.RightTruncatedGamma: _truncated_gamma,
    dist.InverseGamma: lambda u, d: edges.inverse_gamma(u, d.concentration, d.rate),
    dist.Weibull: lambda u, d: edges.weibull(u, d.concentration, d.scale),
    dist.LogNormal: lambda u, d: edges.log_normal(u, d.loc, d.scale),
    dist.Dagum: lambda u, d: edges.dagum(u, d.concentration, d.sharpness, d.scale),
    dist.Pareto: lambda u, d: edges.pareto(u, d.alpha, d.scale),
    dist.LowerTruncatedPowerLaw: lambda u, d: edges.pareto(u, -1 - d.alpha, d.low),
    dist.Dirichlet: lambda u, d: edges.dirichlet(_log_shares(u), d.concentration),
    dist.LKJ: lambda u, d: edges.lkj(u, d.dimension, d.concentration),
    dist.LKJCholesky: lambda u, d: edges.lkj(u, d.dimension, d.concentration),
}
"""A subclass does not match, since it may have another density."""


def exact_density(distribution: dist.Distribution) -> Density | None:
    """Return the density of a distribution's unconstrained value, if it is one that is known."""
    kind = type(distribution)
    if kind in _FAMILIES:
        return lambda u: _FAMILIES[kind](u, distribution)
    if kind in TRUNCATED and type(distribution.base_dist) is dist.Normal:
        return functools.partial(truncated_density, distribution)
    if kind is dist.ExpandedDistribution:
        return exact_density(distribution.base_dist)
    if kind in (dist.TransformedDistribution, dist.RelaxedBernoulliLogits):
        return _transformed(distribution)
    if kind in (dist.MixtureSameFamily, dist.MixtureGeneral):
        return _mixture(distribution)
    return None


def _transformed(distribution: dist.TransformedDistribution) -> Density | None:
    """Return the density of a logit-normal or the like, or of a Beta on another interval."""
    base, (*earlier, last) = distribution.base_dist, distribution.transforms
    if distribution.event_dim or earlier:
        return None
    if type(last) is transforms.SigmoidTransform or (
        type(last) is transforms.ExpTransform and last.domain is dist.constraints.real
    ):
        return base.log_prob  # type: ignore[no-any-return]
    if type(last) is transforms.AffineTransform and last.domain is dist.constraints.unit_interval:
        # NumPyro swaps the bounds if it can see that the scale is negative.
        is_mirrored = not isinstance(last.scale, Tracer) and np.all(np.less(last.scale, 0))
        density = exact_density(base) if unwrap(base)[0].support is last.domain else None
        return (lambda u: density(-u)) if density and is_mirrored else density
    return None


def _mixture(distribution: dist.Distribution) -> Density | None:
    """Return the density of a mixture whose components all have the same simple support."""
    is_one_family = type(distribution) is dist.MixtureSameFamily
    components = (
        [distribution.component_distribution]
        if is_one_family
        else distribution.component_distributions
    )
    simple = (dist.constraints.unit_interval, dist.constraints.positive)
    supports = {id(each.support) for each in (distribution, *components)}
    densities = [density for each in components if (density := exact_density(each))]
    if len(densities) < len(components) or not any(supports == {id(each)} for each in simple):
        return None

    def mixed(u: Array) -> Array:
        if is_one_family:
            terms = densities[0](u[..., None])
        else:
            terms = jnp.stack(jnp.broadcast_arrays(*(density(u) for density in densities)), -1)
        return nn.logsumexp(nn.log_softmax(distribution.mixing_distribution.logits) + terms, -1)

    return mixed


def exact_support(distribution: dist.Distribution) -> Support | None:
    """Return the support of a distribution whose density is exact, if it is a simple one."""
    base, _ = unwrap(distribution)
    supports: dict[int, Support] = {
        id(dist.constraints.unit_interval): "unit interval",
        id(dist.constraints.positive): "positive",
        id(dist.constraints.simplex): "simplex",
    }
    return supports.get(id(base.support)) if exact_density(base) else None


def constrain(distribution: dist.Distribution, u: Array) -> Array:
    """Return a site's value. If its density is exact, the value never reaches the edge."""
    base, _ = unwrap(distribution)
    if type(base) is dist.Dirichlet:
        return edges.representable_shares(_log_shares(u))
    bounded = u if exact_density(base) is None else edges.representable(u)
    value: Array = transforms.biject_to(distribution.support)(bounded)
    return value


def at_values(function: ModelFunction, position: Values) -> ModelFunction:
    """Return the model with the values that follow from a position. It adds no Jacobian."""

    def value_of(site: Message) -> Array | None:
        if site["type"] != "sample" or site["name"] not in position:
            return None
        return constrain(site["fn"], position[site["name"]])

    return handlers.substitute(function, substitute_fn=value_of)  # type: ignore[no-any-return]


class AtPosition(handlers.substitute):  # type: ignore[misc]
    """Makes a model's log density that of a position, with the Jacobian of each transform.

    Unlike other handlers, a `substitute` reaches the sites inside a `scan`.
    """

    def __init__(self, fn: ModelFunction, position: Values) -> None:
        super().__init__(fn, substitute_fn=self._value_of)
        self._position = position
        self._hidden: dict[str, dist.Distribution] = {}

    def _value_of(self, site: Message) -> Array | None:
        if site["type"] != "sample" or site["name"] not in self._position:
            return None
        distribution, name = site["fn"], site["name"]
        base, mask = unwrap(distribution)
        if mask is False or (density := exact_density(base)) is None:
            return numpyro_private.constrain_with_jacobian(self._position, site)
        transform = transforms.biject_to(base.support)
        u = numpyro_private.at_this_step(self._position[name], site)
        value = constrain(distribution, u)
        if mask is True:
            term = density(u)
        else:  # As in NumPyro, a distribution's own mask leaves the Jacobian in.
            each = jnp.reshape(mask, jnp.shape(mask) + (1,) * transform.domain.event_dim)
            unmasked = density(jnp.where(each, u, lax.stop_gradient(u)))
            term = jnp.where(mask, unmasked, transform.log_abs_det_jacobian(u, value))
        factor(f"_{name}_log_density", sum_rightmost(term, distribution.event_dim - base.event_dim))
        if not numpyro_private.is_in_scan(site):
            self._hidden[name] = distribution
        site["fn"] = distribution.mask(False)
        return value

    def postprocess_message(self, msg: Message) -> None:
        # The model's own handlers come after this one, and must see the site as it was written.
        if msg["type"] == "sample" and msg["name"] in self._hidden:
            msg["fn"] = self._hidden.pop(msg["name"])
