"""Recognising the densities of `tracekit.models.edges` among a PyMC model's variables."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
import pymc as pm
from jax import Array, nn
from pytensor.graph.basic import Variable

from tracekit.models import edges
from tracekit.models.pymc.pymc_private import (
    IntervalTransform,
    LogOddsTransform,
    LogTransform,
    SimplexTransform,
    distribution_parameters,
    has_default_bounds,
)

Density: TypeAlias = Callable[..., Array]
"""Takes a variable's unconstrained value and its parameters, and returns that value's density."""


class ExactPrior(NamedTuple):
    """What takes the place of a free variable's own term of the log density."""

    density: Density
    parameters: Sequence[Variable]
    inside: Callable[[Array], Array]
    """Moves an unconstrained value to where the rest of the model can compute with it."""


def _log_shares(u: Array) -> Array:
    """Return the logarithm of PyMC's simplex transform."""
    return nn.log_softmax(jnp.concatenate([u, -u.sum(-1, keepdims=True)], -1))


def _on_simplex(density: Density) -> Density:
    return lambda u, first, *_: density(_log_shares(u), first) + math.log(u.shape[-1] + 1)


simplex_density = _on_simplex(edges.dirichlet)


def _inside_simplex(u: Array) -> Array:
    logs = edges.representable(_log_shares(u))
    return (logs - logs.mean(-1, keepdims=True))[..., :-1]


def _inside_unit_interval(u: Array) -> Array:
    return jnp.minimum(edges.representable(u), -math.log(np.finfo(u.dtype).eps))


_FAMILIES: dict[tuple[type, type], Density] = {
    (pm.Beta.rv_type, LogOddsTransform): edges.beta,
    (pm.Kumaraswamy.rv_type, LogOddsTransform): edges.kumaraswamy,
    (pm.Gamma.rv_type, LogTransform): edges.gamma,
    (pm.InverseGamma.rv_type, LogTransform): edges.inverse_gamma,
    (pm.Weibull.rv_type, LogTransform): edges.weibull,
    (pm.LogNormal.rv_type, LogTransform): edges.log_normal,
    (pm.HalfStudentT.rv_type, LogTransform): edges.half_student_t,
    (pm.Pareto.rv_type, IntervalTransform): edges.pareto,
    (pm.Dirichlet.rv_type, SimplexTransform): simplex_density,
    (pm.StickBreakingWeights.rv_type, SimplexTransform): _on_simplex(edges.stick_breaking),
}
"""By the class of a variable's operation and of its transform. Each takes PyTensor's parameters."""

_INSIDE = {LogOddsTransform: _inside_unit_interval, SimplexTransform: _inside_simplex}


def exact_prior(model: pm.Model, variable: Variable) -> ExactPrior | None:
    """Return a free variable's exact prior, or None if PyMC's own term is to be used."""
    transform = model.rvs_to_transforms[variable]
    kind, operation = type(transform), type(variable.owner.op)
    inside = _INSIDE.get(kind, edges.representable)
    if kind is IntervalTransform and not has_default_bounds(variable, transform):
        return None
    if density := _FAMILIES.get((operation, kind)):
        return ExactPrior(density, distribution_parameters(variable), inside)
    if operation is pm.Mixture.rv_type and kind in (LogOddsTransform, LogTransform):
        return _mixture(variable, kind, inside)
    return None


def _mixture(
    variable: Variable, transform: type, inside: Callable[[Array], Array]
) -> ExactPrior | None:
    """Return the prior of a mixture whose components all have an exact one."""
    _, weights, *components = variable.owner.inputs
    keys = [(type(each.owner.op), transform) for each in components]
    if not all(key in _FAMILIES for key in keys):
        return None
    parameters = [distribution_parameters(each) for each in components]

    def mixed(u: Array, weights: Array, *values: Array) -> Array:
        remaining = iter(values)
        own = [[next(remaining) for _ in each] for each in parameters]
        if len(keys) == 1:  # Its last axis is that of the components.
            terms = _FAMILIES[keys[0]](u[..., None], *own[0])
        else:
            each = (_FAMILIES[key](u, *given) for key, given in zip(keys, own, strict=True))
            terms = jnp.stack(jnp.broadcast_arrays(*each), -1)
        return nn.logsumexp(jnp.log(weights) + terms, -1)

    return ExactPrior(mixed, [weights, *(one for each in parameters for one in each)], inside)
