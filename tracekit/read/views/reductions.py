"""An array that notices when a result is reduced over its draws, whatever its values are."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin


def telling_length(shapes: Iterable[tuple[int, ...]]) -> int:
    """Return the smallest prime that divides the size of none of these shapes.

    With an axis of that length, an array's size shows whether it still has that axis.
    """
    sizes = [math.prod(shape) or 1 for shape in shapes]
    primes = (n for n in itertools.count(2) if all(n % divisor for divisor in range(2, n)))
    return next(prime for prime in primes if all(size % prime for size in sizes))


@dataclass
class Watch:
    """What the arrays of one trial share."""

    length: int
    """That of the watched axis, from `telling_length`."""
    has_escaped: bool = False
    """Whether a reduced number has been taken out, as by `float` or `.values`."""


class WatchedArray(NDArrayOperatorsMixin):
    """NumPy's array for xarray's purposes. `is_reduced` passes to all that is computed from it."""

    def __init__(self, values: Any, watch: Watch, *, is_reduced: bool = False) -> None:
        self._values, self._watch, self.is_reduced = np.asarray(values), watch, is_reduced
        self.shape, self.dtype = self._values.shape, self._values.dtype
        self.ndim, self.size = self._values.ndim, self._values.size

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        return self._call(getattr(ufunc, method), *args, **kwargs)

    def __array_function__(
        self, function: Callable[..., Any], _: object, args: Any, kwargs: Mapping[str, Any]
    ) -> Any:
        if function.__name__.endswith("_like"):  # It takes only the shape.
            return function(*map(self._bare, args), **kwargs)
        return self._call(function, *args, **kwargs)

    def __getitem__(self, key: Any) -> Any:
        return self._call(np.ndarray.__getitem__, self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._values[self._bare(key)] = self._bare(value)
        self.is_reduced |= any(each.is_reduced for each in self._among([key, value]))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if callable(member := getattr(np.ndarray, name)):
            return lambda *args, **kwargs: self._call(member, self, *args, **kwargs)
        return self._call(getattr, self, name)

    def __len__(self) -> int:
        return len(self._values)

    def __bool__(self) -> bool:
        return bool(self._values)  # xarray itself asks such things, as whether any value is NaN.

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        self._watch.has_escaped |= self.is_reduced and self.dtype != bool
        return np.array(self._values, dtype, copy=copy)

    def _call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call a function on bare arrays, and watch those that it returns."""
        inputs, length = self._among([*args, *kwargs.values()]), self._watch.length
        was_reduced = any(each.is_reduced for each in inputs)

        def watched(result: Any) -> Any:
            if type(result) in (list, tuple):
                return type(result)(map(watched, result))
            if not isinstance(result, np.ndarray | np.generic):
                return result
            is_reduced = was_reduced or bool(result.size % length)
            return WatchedArray(result, self._watch, is_reduced=is_reduced)

        options = {name: self._bare(value) for name, value in kwargs.items()}
        return watched(function(*map(self._bare, args), **options))

    def _among(self, values: Iterable[Any]) -> list["WatchedArray"]:
        nested = (self._among(v) if type(v) in (list, tuple) else [v] for v in values)
        return [each for each in itertools.chain(*nested) if isinstance(each, WatchedArray)]

    def _bare(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._bare, value))
        return value._values if isinstance(value, WatchedArray) else value
