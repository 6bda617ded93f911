"""A model's arguments: which arrays are inputs of its programs, and which are compiled in.

Arrays that are compiled in are copied, and slow compilation down. But a model that calls NumPy on
its data, or takes a shape from their values, can run no other way.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeGuard, cast

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

PyTree: TypeAlias = Any

Data = Sequence[np.ndarray | jax.Array]
"""The arrays that are passed to a program."""

_ALL_KINDS = "biufc"


class Call(NamedTuple):
    """The arguments that a model is called with."""

    args: Sequence[object]
    kwargs: Mapping[str, object]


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
        if is_sharded(node):  # It becomes an input with the arrays that the model closes over.
            return False
        return isinstance(node.dtype, np.dtype) and node.dtype.kind in self.kinds and node.ndim > 0


def is_sharded(value: object) -> TypeGuard[jax.Array]:
    """Return whether a value is an array that lies on several devices."""
    is_concrete = isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)
    return is_concrete and len(cast(jax.Array, value).devices()) > 1


def as_traceable(value: PyTree) -> PyTree:
    """Return one of JAX's arrays in this thread's precision, and sharded along automatic axes.

    With a mesh's explicit axes, the model would have to say how most of its results are sharded.
    """
    if isinstance(value, jax.Array) and value.dtype == "float64" and not jax.enable_x64.value:
        value = value.astype("float32")
    if not is_sharded(value) or not isinstance(sharding := value.sharding, NamedSharding):
        return value
    mesh: PyTree = sharding.mesh
    return jax.device_put(value, NamedSharding(Mesh(mesh.devices, mesh.axis_names), sharding.spec))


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


def numbers_in(tree: PyTree) -> list[object]:
    """Return those leaves of a tree that a traced function can return."""
    kinds = jax.Array | np.ndarray | np.number | int | float
    return [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, kinds)]


def named_arguments(function: Callable[..., object], call: Call) -> dict[str, object]:
    """Return a call's arguments by name, whether they are passed by position or by keyword."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    names += [f"argument {i + 1}" for i in range(len(names), len(call.args))]
    return {**dict(zip(names, call.args, strict=False)), **call.kwargs}
