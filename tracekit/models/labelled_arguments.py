"""Giving a model plain arrays in place of pandas' and xarray's objects, which JAX refuses."""

from collections.abc import Callable

import jax
import numpy as np

from tracekit.errors import ModelError
from tracekit.models.arguments import numbers_in, replace_leaves
from tracekit.models.checks import may_fail, model_errors
from tracekit.models.interface import Call, Model, PyTree, fixed_key


def with_arrays_if_needed(load: Callable[[Call], Model], call: Call) -> Model:
    """Load a model with the first form of its arguments that it can be traced with.

    It may use the methods of a Series, so it first gets them as they are. Then each column
    becomes an array, and a DataFrame either a matrix or a dict of its columns.
    """
    kinds = set[str]()
    replace_leaves(
        call, lambda leaf: kinds.add(type(leaf).__name__) if _is_labelled(leaf) else None
    )
    if not kinds:
        return load(call)

    def traced(call: Call) -> Model:
        if (model := load(call)).sites:
            jax.eval_shape(lambda key: numbers_in(model.intermediates(key, call)), fixed_key())
        return model

    try:
        with model_errors("Preparing the model"):
            return traced(call)
    except ModelError as error:
        if error.__cause__ is None:
            raise
        for convert in (_as_array, _as_columns):
            with may_fail("Giving the model arrays"):
                return traced(replace_leaves(call, convert))
        raise ModelError(
            f"{error} JAX cannot compute with a {' or '.join(sorted(kinds))}, so pass numeric "
            "arrays, from .to_numpy()."
        ) from error.__cause__


def _is_labelled(value: PyTree) -> bool:
    return hasattr(value, "to_numpy")


def _as_array(value: PyTree) -> PyTree:
    """A nullable column gives NaN where it has a missing value."""
    return np.asarray(value.to_numpy()) if _is_labelled(value) else value


def _as_columns(value: PyTree) -> PyTree:
    if _is_labelled(value) and hasattr(value, "columns"):
        return {name: _as_array(column) for name, column in value.items()}
    return _as_array(value)
