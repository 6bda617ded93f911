"""Stored groups as xarray Datasets that read values only when they are asked for."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray
from xarray.core import indexing

from tracekit.format.arrays import ArraySpec
from tracekit.format.coords import decode_coord
from tracekit.read.draws import Draws, StoredRange
from tracekit.read.source import Positions, Source


class _LazyArray(xr.backends.BackendArray):
    """A constant, or with `draws`, those of a variable."""

    def __init__(self, source: Source, array: ArraySpec, draws: Draws | None) -> None:
        self._source, self._array, self._draws = source, array, draws
        self.dtype = array.numpy_dtype
        self.shape = (draws.chains, draws.count, *draws.shape) if draws else array.shape

    def __getitem__(self, key: indexing.ExplicitIndexer) -> Any:
        if not isinstance(key, indexing.VectorizedIndexer):
            return self._read(key.tuple)
        return indexing.explicit_indexing_adapter(
            key, self.shape, indexing.IndexingSupport.OUTER, self._read
        )

    def _read(self, key: tuple[Any, ...]) -> NDArray[Any]:
        positions: list[Positions] = [
            range(size)[index] if isinstance(index, slice) else np.atleast_1d(index) % max(size, 1)
            for index, size in zip(key, self.shape, strict=True)
        ]
        if self._draws:
            values = self._draws.take(positions[0], positions[1], positions[2:])
        else:
            values = self._source.read(self._array, positions)
        scalars = (isinstance(index, int | np.integer) for index in key)
        return values[(*(0 if scalar else slice(None) for scalar in scalars), ...)]


def lazy_dataset(
    source: Source,
    stretches: Sequence[tuple[str, range | None]],
    chains: tuple[int, ...],
    attrs: Mapping[str, Any],
    *,
    for_tree: bool = False,
) -> xr.Dataset:
    """The stored groups in `stretches`, joined along `draw`; a group of constants has no range."""
    stored = {(array.group, array.name): array for array in source.manifest.layout.arrays}
    arrays = [array for array in stored.values() if array.group == stretches[0][0]]
    # A DataTree reads "/", "." and ".." in a name as a path.
    names = {
        a.name: a.name if for_tree and ("/" in a.label or a.label in (".", "..")) else a.label
        for a in arrays
    }
    variables = {}
    for array in (a for a in arrays if a.role in ("draws", "constant")):
        parts = [
            StoredRange(stored[g, array.name], span) for g, span in stretches if span is not None
        ]
        draws = Draws(source, parts, chains) if parts else None
        data: Any = indexing.LazilyIndexedArray(_LazyArray(source, array, draws))
        dims = [names[dim] for dim in array.dims]
        preferred: list[Any] = list(array.shards)
        if draws:
            preferred[1] = draws.shard_lengths()
        encoding = {"preferred_chunks": dict(zip(dims, preferred, strict=True))}
        variables[names[array.name]] = xr.Variable(
            dims, indexing.CopyOnWriteArray(data), encoding=encoding
        )
    dataset = xr.Dataset(variables, attrs=dict(attrs))
    for axis in (a for a in arrays if a.dims == (a.name,)):
        dim = names[axis.name]
        labels = {
            names[a.name]: decode_coord(source.read_all(a), a.attrs)
            for a in arrays
            if a.role == "coordinate" and a.dims == axis.dims
        }
        if not labels:
            labels[dim] = pd.RangeIndex(dataset.sizes[dim] if dim == "draw" else axis.shape[0])
        if axis.name == "chain" and stretches[0][1] is not None:
            labels = {name: index[list(chains)] for name, index in labels.items()}
        if dim in labels:
            dataset = dataset.assign_coords({dim: (dim, labels[dim])})
        else:
            index = pd.MultiIndex.from_arrays(list(labels.values()), names=list(labels))
            dataset = dataset.assign_coords(xr.Coordinates.from_pandas_multiindex(index, dim))
    return dataset
