"""Finding the form in which a model can take its arguments, and still compute the same.

JAX refuses pandas' and xarray's objects, so those may have to become arrays. And the model's NumPy
arithmetic on an array that is passed becomes JAX's, which may have other dtypes. In float32, large
integers then wrap, and timestamps lose their differences.
"""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np

from tracekit.errors import ModelError
from tracekit.models.arguments import (
    Arguments,
    Call,
    Data,
    PyTree,
    numbers_in,
    replace_leaves,
    ways_to_pass,
)
from tracekit.models.checks import may_fail, model_errors
from tracekit.models.interface import Model, fixed_key
from tracekit.models.jax_private import SplitProgram

T = TypeVar("T")

ROUNDING = 32
"""Floats count as equal within this many times their type's epsilon."""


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
            jax.eval_shape(
                lambda key: numbers_in(model.inspector.intermediates(key, call)), fixed_key()
            )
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


def with_most_passed(model: Model, attempt: Callable[[Arguments], T]) -> T:
    """Return the first attempt that works, passing as many arrays as the model takes unchanged."""
    *others, last = ways_to_pass(model.call)
    for arguments in others:
        with may_fail("Passing the model's arrays"):
            if passing_changes_nothing(model, arguments):
                return attempt(arguments)
    return attempt(last)


def passing_changes_nothing(model: Model, arguments: Arguments) -> bool:
    """Return whether the model computes the same when these arrays are passed to it.

    The model is traced both ways, and each trace is cut where values that follow from the data
    alone first meet a latent site. If those values agree, and so do the operations after the cut,
    then the two programs agree at every position.
    """
    arrays, key = arguments.arrays(), fixed_key()
    if all(isinstance(array, jax.Array) for array in arrays):
        return True
    if not model.sites:
        return False

    def run(key: jax.Array, arrays: Data) -> list[object]:
        return numbers_in(model.inspector.intermediates(key, arguments.with_arrays(arrays)))

    fixed = SplitProgram.of(jax.make_jaxpr(lambda key: run(key, arrays))(key))
    passed = SplitProgram.of(jax.make_jaxpr(run)(key, arrays))
    if fixed.random_operations != passed.random_operations:
        return False
    if len(fixed.operands) != len(passed.operands):
        return False
    places = passed.computed_operands()
    expected, found = fixed.evaluate(places, key), passed.evaluate(places, key, *arrays)
    return all(map(_agree, map(np.asarray, expected), map(np.asarray, found)))


def _agree(expected: np.ndarray, found: np.ndarray) -> bool:
    """Return whether two arrays are equal, apart from the rounding of floats."""
    if expected.shape != found.shape:
        return False
    if np.array_equal(expected, found, equal_nan=True):
        return True
    if found.dtype.kind != "f" or expected.dtype.kind != "f":
        return False
    # A value near zero is judged by the size of its row or column, whichever is smaller.
    size = np.abs(np.nan_to_num(expected, posinf=0, neginf=0))
    means = [size.mean(axis, keepdims=True) for axis in range(size.ndim)]
    typical = functools.reduce(np.minimum, means) if means else 0
    tolerance = ROUNDING * np.finfo(expected.dtype).eps
    return bool(np.allclose(found, expected, tolerance, tolerance * typical, equal_nan=True))
