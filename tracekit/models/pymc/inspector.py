"""The terms of a PyMC model, and observations that PyMC would silently change or repeat."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import pymc as pm
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors
from pytensor.scalar import Cast

from tracekit.errors import ModelError
from tracekit.models.arguments import Arguments, Call, PyTree
from tracekit.models.interface import HostValues, Inspector, Shape, Values
from tracekit.models.observations import (
    broadcast_error,
    describe_observed,
    invalid_value_error,
    is_constraint,
)
from tracekit.models.pymc.density import PyMCDensity, prior_term
from tracekit.models.pymc.labels import Labels
from tracekit.models.pymc.pymc_private import (
    WITHOUT_COMPILING,
    MinibatchOp,
    distribution_parameters,
)

_ON_NAN = (
    "PyMC imputes NaN only in an array that is given to observed=, and not through pm.Data or "
    "pm.observe. Give it that way, or drop those entries."
)
_OTHERWISE = "Check the data, or choose a distribution that allows them."
_SUM_TOLERANCE = 1e-6


class PyMCInspector(Inspector):
    """Has a term for each variable and potential. `unchecked` has the observations yet to check."""

    def __init__(self, density: PyMCDensity, unchecked: Labels | None) -> None:
        super().__init__(density)
        self._model, self._unchecked = density, unchecked

    def terms(self, values: Values, call: Call) -> Values:
        return {name: jnp.sum(term) for name, term in self._model.own_terms(values).items()}

    def prior_terms(self) -> dict[str, str]:
        return {name: prior_term(name) for name in self._model.free}

    def elementwise_terms(self, values: Values, call: Call) -> Values:
        return self._model.own_terms(values)

    def intermediates(self, key: jax.Array, call: Call) -> PyTree:
        position = self.start_values(key, self._model.start_hint({}, 0, 0), call)
        return self.terms(position, call), self._model.values(position, call, key)

    def observation_error(self, arguments: Arguments, names: Sequence[str]) -> ModelError | None:
        if self._unchecked is None:
            return None
        return first_observation_error(self._model.model, self._unchecked, names)


def refuse_minibatches(model: pm.Model) -> None:
    """Raise if the model's density is that of a random part of its data."""
    graphs = [
        *model.basic_RVs,
        *model.potentials,
        *map(model.rvs_to_values.get, model.observed_RVs),
    ]
    if any(each.owner and isinstance(each.owner.op, MinibatchOp) for each in ancestors(graphs)):
        raise ModelError(
            "The model uses pm.Minibatch, which gives it another density at every step. That suits "
            "variational inference, and MCMC needs all the data. Pass the whole arrays instead."
        )


def first_observation_error(
    model: pm.Model, labels: Labels, names: Sequence[str]
) -> ModelError | None:
    """Return the error for the first of these observed variables whose data are at fault."""
    errors = (
        _observation_error(model, model[name], labels.observed[name], labels.constants)
        for name in names
        if name in labels.observed
    )
    return next(filter(None, errors), None)


def _observation_error(
    model: pm.Model, variable: Variable, values: np.ndarray, constants: HostValues
) -> ModelError | None:
    """Return the error for an observed variable, if its `values` are at fault."""
    observed = model.rvs_to_values[variable]
    is_cast = observed.owner and isinstance(getattr(observed.owner.op, "scalar_op", None), Cast)
    if is_cast and values.dtype.kind in "biu":  # A discrete distribution cuts off any fraction.
        (source,) = observed.owner.inputs
        given = np.asarray(source.eval(mode=WITHOUT_COMPILING))
        is_invalid, values = given != values, given
        constants = {source.name: given} if source.name else constants
    else:
        is_invalid = np.isnan(values)
    if isinstance(variable.owner.op, pm.Dirichlet.rv_type):
        is_invalid = ~(abs(values.sum(-1) - 1) <= _SUM_TOLERANCE)
    if is_invalid.any():
        subject = describe_observed(variable.name, values, constants)
        return invalid_value_error(
            subject, values, is_invalid, on_nan=_ON_NAN, otherwise=_OTHERWISE
        )
    # PyMC requires the same number of axes, so only one of length 1 can be broadcast.
    if 1 in values.shape and values.size > 1:
        shape = _distribution_shape(variable, values.shape)
        is_larger = math.prod(np.broadcast_shapes(shape, values.shape)) > values.size
        if is_larger and not is_constraint(values, shape):
            subject = describe_observed(variable.name, values, constants)
            return broadcast_error(subject, values.shape, shape)
    return None


def _distribution_shape(variable: Variable, observed: Shape) -> Shape:
    """Return the shape that a variable has by its parameters, or by a `shape` of the user's."""

    def shape_of(graph: Variable) -> Shape:
        return tuple(map(int, graph.shape.eval(mode=WITHOUT_COMPILING)))

    operation = variable.owner.op
    own = variable.type.shape if None not in variable.type.shape else shape_of(variable)
    if getattr(operation, "ndims_params", None) is None:
        return tuple(own)
    shapes = map(shape_of, distribution_parameters(variable))
    batches = [s[: len(s) - n] for s, n in zip(shapes, operation.ndims_params, strict=True)]
    shape = (*np.broadcast_shapes(*batches), *own[len(own) - operation.ndim_supp :])
    return shape if tuple(own) == observed else np.broadcast_shapes(shape, own)
