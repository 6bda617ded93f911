"""A model's arguments, split into arrays passed at each call and values fixed at compile time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

Call = tuple[tuple[Any, ...], dict[str, Any]]
"""A model's positional and keyword arguments."""


@dataclass(frozen=True)
class Arguments:
    """Arrays whose dtype is of one of `kinds` are passed; the rest is baked into the program."""

    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    kinds: str

    def arrays(self) -> list[Any]:
        found: list[Any] = []
        self._replace(found.append)
        return found

    def with_arrays(self, arrays: Sequence[Any]) -> Call:
        remaining = iter(arrays)
        return self._replace(lambda _: next(remaining))

    def _replace(self, change: Callable[[Any], Any]) -> Call:
        # jax.tree would sort each dict, and a model may depend on the order of its items.
        def visit(node: Any) -> Any:
            if type(node) is dict:
                return {key: visit(value) for key, value in node.items()}
            if type(node) in (list, tuple):
                return type(node)(map(visit, node))
            if isinstance(node, tuple) and hasattr(node, "_make"):
                return node._make(map(visit, node))
            return change(node) if self._is_passed(node) else node

        return visit(tuple(self.args)), visit(dict(self.kwargs))

    def _is_passed(self, node: Any) -> bool:
        if type(node) not in (np.ndarray, np.memmap) and not isinstance(node, jax.Array):
            return False
        return isinstance(node.dtype, np.dtype) and node.dtype.kind in self.kinds and node.ndim > 0


def ways_to_pass(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[Arguments]:
    """From passing every array to passing none.

    Baked arrays slow compilation and are copied, but a model that calls NumPy on its data, or
    takes a shape from its values, can run no other way. Index arrays are the usual reason.
    """
    passed = None
    for kinds in ("biufc", "fc", ""):
        arguments = Arguments(args, kwargs, kinds)
        if passed != (passed := len(arguments.arrays())):
            yield arguments
