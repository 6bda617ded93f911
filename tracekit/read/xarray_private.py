"""Every use of xarray's private API. tests/project/test_private_apis.py checks each of them.

xarray's guide for backends tells them to use `xarray.core.indexing`, but does not keep it stable.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from xarray.core import indexing

from tracekit.read.source import Positions

Reader = Callable[[list[Positions]], np.ndarray]
"""Reads the values at every combination of the positions given for each axis."""


def lazy_array(
    read: Reader, shape: tuple[int, ...], dtype: np.dtype, *, read_only: bool = False
) -> object:
    """Return data for an `xarray.Variable` that calls `read` only when its values are needed."""
    lazy: Any = indexing.LazilyIndexedArray(_LazyArray(read, shape, dtype))
    return _ReadOnlyUntilLoaded(lazy) if read_only else indexing.CopyOnWriteArray(lazy)


class _ReadOnlyUntilLoaded(indexing.CopyOnWriteArray):
    """Makes `.values` read-only. They are read anew each time, so a change would be lost."""

    __slots__ = ()

    def __array__(self, dtype: Any = None, /, *, copy: bool | None = None) -> np.ndarray:
        values = super().__array__(dtype, copy=copy)
        if not copy and not self._copied:
            values = values.view()
            values.flags.writeable = False
        return values

    def transpose(self, order: Any) -> Any:
        transposed = self.array.transpose(order)
        return transposed if self._copied else type(self)(transposed)


@dataclass(eq=False, repr=False)
class _LazyArray(xr.backends.BackendArray):
    """Turns xarray's indexers into positions on each axis."""

    read: Reader
    shape: tuple[int, ...]
    dtype: np.dtype

    def __getitem__(self, key: indexing.ExplicitIndexer) -> object:
        if not isinstance(key, indexing.VectorizedIndexer):
            return self._read_outer(key.tuple)
        return indexing.explicit_indexing_adapter(
            key, self.shape, indexing.IndexingSupport.OUTER, self._read_outer
        )

    def _read_outer(self, key: tuple[int | slice | np.ndarray, ...]) -> np.ndarray:
        positions: list[Positions] = [
            range(size)[index] if isinstance(index, slice) else np.atleast_1d(index) % max(size, 1)
            for index, size in zip(key, self.shape, strict=True)
        ]
        drop_scalars = (0 if isinstance(i, int | np.integer) else slice(None) for i in key)
        return self.read(positions)[(*drop_scalars, ...)]
