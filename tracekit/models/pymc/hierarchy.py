"""Recognising the priors of `tracekit.models.priors` among a PyMC model's variables."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence

import jax
import jax.numpy as jnp
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from tracekit.models import priors
from tracekit.models.arguments import Call, PyTree
from tracekit.models.interface import Values
from tracekit.models.jax_private import names_that_depend
from tracekit.models.priors import Place, Prior
from tracekit.models.pymc.density import PyMCDensity, prior_term
from tracekit.models.pymc.graphs import as_function
from tracekit.models.pymc.pymc_private import (
    LogTransform,
    RandomWalkRV,
    ZeroSumTransform,
    distribution_parameters,
)

Family = Callable[..., Prior]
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
        def prior_parameters(position: Values) -> dict[str, PyTree]:
            return {name: prior(position).parameters() for name, prior in self._priors.items()}

        names = names_that_depend(prior_parameters, self._density.sites.zero_position())
        return [name for name in self._priors if name in names]

    def log_density_without_priors(
        self, position: Values, call: Call, names: Collection[str], place: Place
    ) -> jax.Array:
        density, position, left_out = self._density, dict(position), set()
        for name, prior_at in self._priors.items():
            if (site := density.position_names[name]) in names:
                position[site] = place(site, prior_at(density.inside(position)))
                left_out.add(prior_term(name))
        return density.log_density_without(position, left_out)

    @functools.cached_property
    def _priors(self) -> dict[str, Callable[[Values], Prior]]:
        """The functions that give the priors whose centring could be learnt, parents first."""
        free = self._density.free
        found = {name: prior_function(self._density.model, rv) for name, rv in free.items()}
        order = parents_first({name: free[name] for name in found if found[name]})
        return {name: function for name in order if (function := found[name])}


def prior_function(model: pm.Model, variable: Variable) -> Callable[[Values], Prior] | None:
    """Return the function from a position to a free variable's prior.

    Return None if the variable must be left alone, or if no other variable bears on its prior.
    """
    family, parameters = _recognise(variable, type(model.rvs_to_transforms[variable]))
    if family is None or set(model.free_RVs).isdisjoint(ancestors(parameters)):
        return None
    graphs = model.replace_rvs_by_values(parameters)
    inputs = {value.name: value for value in model.value_vars}
    compute = as_function(inputs, {str(place): graph for place, graph in enumerate(graphs)})
    site = model.rvs_to_values[variable].name

    def prior_at(position: Values) -> Prior:
        computed = list(compute(position).values())
        if family is _random_walk:
            return _random_walk(position[site].shape, *computed)
        return family(*computed)

    return prior_at


def parents_first(variables: Mapping[str, Variable]) -> list[str]:
    """Return the names of some variables, each after all that it depends on."""
    chosen = set(variables.values())
    return sorted(
        variables, key=lambda name: len(chosen.intersection(ancestors([variables[name]])))
    )


def _recognise(variable: Variable, transform: type) -> tuple[Family | None, Sequence[Variable]]:
    """Return a variable's family, and the graphs of that family's arguments."""
    operation = type(variable.owner.op)
    if (operation, transform) == (RandomWalkRV, _UNTRANSFORMED):
        first, steps, _ = distribution_parameters(variable)
        if type(first.owner.op) is type(steps.owner.op) is pm.Normal.rv_type:
            return _random_walk, [*distribution_parameters(first), *distribution_parameters(steps)]
    if (family := _FAMILIES.get((operation, transform))) is None:
        return None, []
    parameters = distribution_parameters(variable)
    if family is priors.multivariate_normal:
        mean, covariance = parameters
        return family, [mean, pt.linalg.cholesky(covariance, lower=True)]
    return family, parameters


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
