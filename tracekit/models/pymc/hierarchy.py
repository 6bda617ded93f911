"""Recognising the priors of `tracekit.models.priors` among a PyMC model's variables."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import pymc as pm
import pytensor.tensor as pt
from jax import lax
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from tracekit.models import priors
from tracekit.models.arguments import Call, PyTree
from tracekit.models.interface import Values
from tracekit.models.jax_private import names_that_depend
from tracekit.models.priors import Place, Prior
from tracekit.models.pymc.density import PyMCDensity, prior_term
from tracekit.models.pymc.edges import simplex_density
from tracekit.models.pymc.graphs import as_function
from tracekit.models.pymc.pymc_private import (
    AutoRegressiveRV,
    IntervalTransform,
    LogOddsTransform,
    LogTransform,
    RandomWalkRV,
    SimplexTransform,
    TruncatedRV,
    ZeroSumTransform,
    distribution_parameters,
    has_default_bounds,
)
from tracekit.models.pymc.scans import Recursion, recursion_of

Family: TypeAlias = Callable[..., Prior]
Placer: TypeAlias = Callable[[Values, Place], tuple[jax.Array, PyTree]]
"""Calls `place` with one variable's prior at a position, and returns what that gives."""

_UNTRANSFORMED = type(None)

_FAMILIES: dict[tuple[type, type], Family] = {
    (pm.Normal.rv_type, _UNTRANSFORMED): priors.normal,
    (pm.StudentT.rv_type, _UNTRANSFORMED): priors.student_t,
    (pm.Cauchy.rv_type, _UNTRANSFORMED): priors.cauchy,
    (pm.Laplace.rv_type, _UNTRANSFORMED): priors.laplace,
    (pm.Logistic.rv_type, _UNTRANSFORMED): priors.logistic,
    (pm.Gumbel.rv_type, _UNTRANSFORMED): priors.gumbel,
    (pm.MvNormal.rv_type, _UNTRANSFORMED): priors.multivariate_normal,
    (pm.LogNormal.rv_type, LogTransform): priors.normal,
    (pm.HalfNormal.rv_type, LogTransform): lambda zero, scale: priors.half_normal(scale),
    (pm.HalfCauchy.rv_type, LogTransform): priors.half_cauchy,
    (pm.HalfStudentT.rv_type, LogTransform): priors.half_student_t,
    (pm.Exponential.rv_type, LogTransform): priors.exponential,
    (pm.Weibull.rv_type, LogTransform): priors.weibull,
    (pm.Gamma.rv_type, LogTransform): priors.gamma,
    (pm.InverseGamma.rv_type, LogTransform): priors.inverse_gamma,
    (pm.Beta.rv_type, LogOddsTransform): priors.beta,
    (pm.Dirichlet.rv_type, SimplexTransform): lambda a: priors.log_ratios(
        a, lambda u: simplex_density(u, a)
    ),
    (pm.ZeroSumNormal.rv_type, ZeroSumTransform): lambda scale, shape: priors.normal(0.0, scale),
}
"""By the class of a variable's operation and of its transform. Each takes PyTensor's parameters.

A subclass does not match, since it may have another density.
"""


class PyMCHierarchy:
    """Implements `Hierarchy`, which documents the methods."""

    def __init__(self, density: PyMCDensity) -> None:
        self._density = density

    @functools.cached_property
    def sites(self) -> list[str]:
        density, latents = self._density, set(self._density.model.free_RVs)

        def prior_parameters(position: Values) -> dict[str, PyTree]:
            def place(site: str, prior: Prior, step: jax.Array | None) -> tuple[jax.Array, PyTree]:
                return position[site] if step is None else position[site][step], prior.parameters()

            return {
                name: placer(position, place)[1]
                for name, placer in self._placers.items()
                if not latents.isdisjoint(ancestors(density.free[name].owner.inputs))
            }

        names = names_that_depend(prior_parameters, density.sites.zero_position())
        return [name for name in self._placers if name in names]

    @functools.cached_property
    def plain_sites(self) -> list[str]:
        density = self._density
        if density.discrete:  # One of those could be taken for a part of such a site's scale.
            return []
        return [
            name
            for name in self._placers
            if name not in self.sites
            and _real_family(density.free[name].owner.op)
            and math.prod(density.sites[density.position_names[name]].position_shape) > 1
            and density.model.rvs_to_transforms[density.free[name]] is None
        ]

    def log_density_without_priors(
        self, position: Values, call: Call, names: Collection[str], place: Place
    ) -> tuple[jax.Array, dict[str, PyTree]]:
        density, position, notes, left_out = self._density, dict(position), {}, set()
        for name, placer in self._placers.items():
            if (site := density.position_names[name]) in names:
                position[site], notes[site] = placer(density.inside(position), place)
                left_out.add(prior_term(name))
        return density.log_density_without(position, left_out), notes

    @functools.cached_property
    def _placers(self) -> dict[str, Placer]:
        """One for each variable whose prior is recognised, parents first."""
        density = self._density
        discrete = {density.free[name] for name in density.discrete}
        found = {
            name: _placer(density, rv)
            for name, rv in density.priors_in_jax.items()
            if discrete.isdisjoint(ancestors([rv]))  # A score must keep its meaning as they move.
        }
        order = parents_first({name: density.free[name] for name in found if found[name]})
        return {name: placer for name in order if (placer := found[name])}


def parents_first(variables: Mapping[str, Variable]) -> list[str]:
    """Return the names of some variables, each after all that it depends on."""
    chosen = set(variables.values())
    return sorted(
        variables, key=lambda name: len(chosen.intersection(ancestors([variables[name]])))
    )


def _placer(density: PyMCDensity, variable: Variable) -> Placer | None:
    """Return a free variable's placer, or None if the variable must be left alone."""
    model = density.model
    site, transform = model.rvs_to_values[variable].name, model.rvs_to_transforms[variable]
    if transform is None and (recursion := recursion_of(variable)):
        return _scan_placer(model, site, recursion)
    if type(transform) is IntervalTransform and has_default_bounds(variable, transform):
        return _truncated_placer(model, variable)
    shape = density.sites[site].position_shape
    family, parameters = _recognise(variable, type(transform), shape)
    if family is None:
        return None
    compute = _at_positions(model, parameters)
    return lambda position, place: place(site, family(*compute(position)), None)


def _recognise(
    variable: Variable, transform: type, shape: tuple[int, ...]
) -> tuple[Family | None, Sequence[Variable]]:
    """Return a variable's family, and the graphs of that family's arguments."""
    operation = variable.owner.op
    if (type(operation), transform) == (RandomWalkRV, _UNTRANSFORMED):
        first, steps, _ = distribution_parameters(variable)
        if type(first.owner.op) is type(steps.owner.op) is pm.Normal.rv_type:
            parameters = [*distribution_parameters(first), *distribution_parameters(steps)]
            return functools.partial(_random_walk, shape), parameters
    if (type(operation), transform) == (AutoRegressiveRV, _UNTRANSFORMED):
        weights, scale, first, _ = distribution_parameters(variable)
        if type(first.owner.op) is pm.Normal.rv_type:
            used = weights[..., : operation.ar_order + operation.constant_term]
            parameters = [used, scale, *distribution_parameters(first)]
            return functools.partial(_autoregression, shape, operation.ar_order), parameters
    if (family := _FAMILIES.get((type(operation), transform))) is None:
        return None, []
    parameters = distribution_parameters(variable)
    if family is priors.multivariate_normal:
        mean, covariance = parameters
        return family, [mean, pt.linalg.cholesky(covariance, lower=True)]
    return family, parameters


def _real_family(operation: object) -> Family | None:
    """Return the family of an operation that draws independent real numbers."""
    family = _FAMILIES.get((type(operation), _UNTRANSFORMED))
    return None if family is priors.multivariate_normal else family


def _truncated_placer(model: pm.Model, variable: Variable) -> Placer | None:
    operation, site = variable.owner.op, model.rvs_to_values[variable].name
    if type(operation) is pm.TruncatedNormal.rv_type:
        family, parameters = priors.normal, distribution_parameters(variable)
    elif type(operation) is TruncatedRV and (base := _real_family(operation.base_rv_op)):
        # Its inputs are a size, the whole distribution's parameters, the bounds and generators.
        tensors = [each for each in variable.owner.inputs if isinstance(each.type, pt.TensorType)]
        family, parameters = base, tensors[-len(inspect.signature(base).parameters) - 2 :]
    else:
        return None
    compute = _at_positions(model, parameters)
    inputs = model.continuous_value_vars
    own_term = _converted(inputs, lambda: model.logp(variable, sum=False))

    def placer(position: Values, place: Place) -> tuple[jax.Array, PyTree]:
        def density(u: jax.Array) -> jax.Array:
            return own_term([u if v.name == site else position[v.name] for v in inputs])[0]

        *own, low, high = compute(position)
        return place(site, priors.truncated(family(*own), low, high, density), None)

    return placer


def _scan_placer(model: pm.Model, site: str, recursion: Recursion) -> Placer | None:
    if (family := _real_family(recursion.innovation.owner.op)) is None:
        return None
    lags, series, constants = recursion.lags, recursion.series, recursion.constants
    outside = _at_positions(model, [recursion.first_states, *series.values(), *constants.values()])
    inside = _converted(
        [*lags, *series, *constants],
        lambda: [recursion.shift, *distribution_parameters(recursion.innovation)],
    )

    def placer(position: Values, place: Place) -> tuple[jax.Array, PyTree]:
        first_states, *given = outside(position)

        def take_step(recent: jax.Array, step: jax.Array) -> tuple[jax.Array, PyTree]:
            earlier, rows = (recent[lag] for lag in lags.values()), given[: len(series)]
            arrays = [*earlier, *(jnp.asarray(row)[step] for row in rows), *given[len(series) :]]
            shift, *parameters = inside(arrays)
            prior = family(*parameters)
            state, notes = place(site, dataclasses.replace(prior, loc=prior.loc + shift), step)
            return jnp.concatenate([recent[1:], state[None]]), (state, notes)

        start = jnp.asarray(first_states, position[site].dtype)
        steps = jnp.arange(len(position[site]))
        placed: tuple[jax.Array, PyTree] = lax.scan(take_step, start, steps)[1]
        return placed

    return placer


def _at_positions(
    model: pm.Model, graphs: Sequence[Variable]
) -> Callable[[Values], list[jax.Array]]:
    """Return the function from a position to some graphs of the model's variables."""
    inputs = model.continuous_value_vars
    compute = _converted(inputs, lambda: model.replace_rvs_by_values(list(graphs)))
    return lambda position: compute([position[value.name] for value in inputs])


def _converted(
    inputs: Sequence[Variable], outputs: Callable[[], Sequence[Variable]]
) -> Callable[[Sequence[jax.Array]], list[jax.Array]]:
    """Return a JAX function of lists. It is converted when it is first called, as that is slow."""

    def numbered(items: Sequence[PyTree]) -> dict[str, PyTree]:
        return {str(number): item for number, item in enumerate(items)}

    convert = functools.cache(lambda: as_function(numbered(inputs), numbered(outputs())))
    return lambda arrays: list(convert()(numbered(arrays)).values())


def _autoregression(
    shape: tuple[int, ...],
    order: int,
    weights: jax.Array,
    step_scale: jax.Array,
    first_loc: jax.Array,
    first_scale: jax.Array,
) -> Prior:
    """Return the prior of `pm.AR`, whose weights begin with the constant term if it has one."""
    *batch, length = shape

    def join(first: jax.Array, later: jax.Array) -> jax.Array:
        later = jnp.broadcast_to(jnp.asarray(later)[..., None], (*batch, length - order))
        return jnp.concatenate([jnp.broadcast_to(first, (*batch, order)), later], -1)

    constant = jnp.sum(weights[..., :-order], -1)
    loc, scale = join(first_loc, constant), join(first_scale, step_scale)
    return priors.Autoregression(loc, scale, coefficients=weights[..., -order:])


def _random_walk(
    shape: tuple[int, ...],
    first_loc: jax.Array,
    first_scale: jax.Array,
    drift: jax.Array,
    step_scale: jax.Array,
) -> Prior:
    """Return the prior of a Gaussian random walk. In PyMC's parameters, time is the first axis."""
    *batch, length = shape

    def join(first: jax.Array, later: jax.Array) -> jax.Array:
        parts = jnp.broadcast_to(first, (1, *batch)), jnp.broadcast_to(later, (length - 1, *batch))
        return jnp.moveaxis(jnp.concatenate(parts), 0, -1)

    return priors.RandomWalk(join(first_loc, drift), join(first_scale, step_scale))
