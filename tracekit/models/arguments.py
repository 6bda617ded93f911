"""Choosing which of a model's arrays are inputs of its programs, and which are compiled in.

Arrays that are compiled in are copied, and slow compilation down. But a model that calls NumPy on
its data, or takes a shape from their values, can run no other way.

The model's NumPy arithmetic on an input becomes JAX's, which may have other dtypes. In float32,
large integers then wrap, and timestamps lose their differences. `passing_changes_nothing` detects
that.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import jax
import numpy as np

from tracekit.models.checks import may_fail
from tracekit.models.interface import Call, Model, PyTree, fixed_key
from tracekit.models.jax_private import SplitProgram

T = TypeVar("T")

Data = Sequence[np.ndarray | jax.Array]
"""The arrays that are passed to a program."""

_ALL_KINDS = "biufc"

ROUNDING = 32
"""Floats count as equal within this many times their type's epsilon."""


@dataclass(frozen=True)
class Arguments:
    """A call in which the arrays of some `kinds` of dtype are passed, and the rest compiled in."""

    call: Call
    kinds: str

    @property
    def passes_all(self) -> bool:
        """Whether no array is compiled in."""
        return self.kinds == _ALL_KINDS

    def arrays(self) -> Data:
        """Return the arrays that are passed."""
        found: list[np.ndarray] = []
        replace_leaves(
            self.call, lambda leaf: found.append(leaf) if self._is_passed(leaf) else None
        )
        return found

    def with_arrays(self, arrays: Data) -> Call:
        """Return the call with other arrays, such as tracers, in place of those that are passed."""
        remaining = iter(arrays)
        return replace_leaves(
            self.call, lambda leaf: next(remaining) if self._is_passed(leaf) else leaf
        )

    def _is_passed(self, node: PyTree) -> bool:
        if type(node) not in (np.ndarray, np.memmap) and not isinstance(node, jax.Array):
            return False
        return isinstance(node.dtype, np.dtype) and node.dtype.kind in self.kinds and node.ndim > 0


def replace_leaves(call: Call, change: Callable[[PyTree], object]) -> Call:
    """Return a call with each value changed, also inside dicts, lists and tuples."""

    # jax.tree would sort each dict, and a model may depend on the order of its items.
    def visit(node: PyTree) -> PyTree:
        if type(node) is dict:
            return {key: visit(value) for key, value in node.items()}
        if type(node) in (list, tuple):
            return type(node)(map(visit, node))
        if isinstance(node, tuple) and hasattr(node, "_make"):
            return node._make(map(visit, node))
        return change(node)

    return Call(visit(tuple(call.args)), visit(dict(call.kwargs)))


def ways_to_pass(call: Call) -> Iterator[Arguments]:
    """Yield the distinct ways to split a call: pass all arrays, only the floats, or none."""
    previous = None
    for kinds in (_ALL_KINDS, "fc", ""):
        arguments = Arguments(call, kinds)
        if (count := len(arguments.arrays())) != previous:
            yield arguments
        previous = count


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
        return numbers_in(model.intermediates(key, arguments.with_arrays(arrays)))

    fixed = SplitProgram.of(jax.make_jaxpr(lambda key: run(key, arrays))(key))
    passed = SplitProgram.of(jax.make_jaxpr(run)(key, arrays))
    if fixed.random_operations != passed.random_operations:
        return False
    if len(fixed.operands) != len(passed.operands):
        return False
    places = passed.computed_operands()
    expected, found = fixed.evaluate(places, key), passed.evaluate(places, key, *arrays)
    return all(map(_agree, map(np.asarray, expected), map(np.asarray, found)))


def numbers_in(tree: PyTree) -> list[object]:
    """Return those leaves of a tree that a traced function can return."""
    kinds = jax.Array | np.ndarray | np.number | int | float
    return [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, kinds)]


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
