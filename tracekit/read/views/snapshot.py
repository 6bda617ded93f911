"""A user's function as it is now, whatever later happens to the names that it uses.

A view calls the function long after it was given. By then a loop has moved on, and Python would
show every lambda of that loop the last value of its variable.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from types import CellType, CodeType, FunctionType
from typing import Any


class Snapshot:
    """Calls a function with the values that its global and enclosing names have now.

    The same goes for the functions of its module that it calls. No value is copied.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        earlier: Mapping[str, object] | None = None,
        callers: tuple[object, ...] = (),
    ) -> None:
        self._function, self._values = function, _outside_values(function)
        callers = (*callers, function)
        for name, value in self._values.items():
            is_helper = isinstance(value, FunctionType) and value not in callers
            if is_helper and value.__globals__ is getattr(function, "__globals__", None):
                self._values[name] = Snapshot(value, callers=callers)
        self._values |= earlier or {}
        self.call = self._bind()
        """The function, with its names bound to those values."""

    def __reduce__(self) -> tuple[object, ...]:
        return Snapshot, (self._function, self._changed())

    def _changed(self) -> dict[str, object]:
        """Return the values that the function would no longer find by itself."""
        now = _outside_values(self._function)

        def is_current(name: str, value: object) -> bool:
            if isinstance(value, Snapshot):
                return now.get(name) is value._function and not value._changed()
            return name in now and now[name] is value

        return {name: value for name, value in self._values.items() if not is_current(name, value)}

    def _bind(self) -> Callable[..., Any]:
        if not isinstance(old := self._function, FunctionType):
            return old
        values = {n: v.call if isinstance(v, Snapshot) else v for n, v in self._values.items()}
        cells = tuple(
            CellType(values.pop(name)) if name in values else CellType()
            for name in old.__code__.co_freevars
        )
        module = {name: value for name, value in old.__globals__.items() if name.startswith("__")}
        new = FunctionType(old.__code__, module | values, old.__name__, old.__defaults__, cells)
        new.__kwdefaults__, new.__dict__ = old.__kwdefaults__, old.__dict__
        return new


def _outside_values(function: object) -> dict[str, Any]:
    """Return the global and enclosing variables that a function uses, by name."""
    if not isinstance(function, FunctionType):
        return {}
    code, module = function.__code__, function.__globals__
    found = {name: module[name] for name in _names_in(code) if name in module}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It has no value yet.
            found[name] = cell.cell_contents
    return found


def _names_in(code: CodeType) -> Iterator[str]:
    """Yield the names that some code may look up, and that the functions inside it may."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
