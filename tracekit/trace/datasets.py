"""Stored groups as xarray Datasets that read values only when they are asked for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray
from xarray.core import indexing

from tracekit.arrays import ArraySpec
from tracekit.encoding.coords import decode_coord
from tracekit.trace.source import Positions, Source


@dataclass(frozen=True)
class _Part:
    array: ArraySpec
    draws: range | None


class _LazyArray(xr.backends.BackendArray):
    """A constant, or chosen chains of one or more stretches of draws laid end to end."""

    def __init__(self, source: Source, parts: Sequence[_Part], chains: tuple[int, ...]) -> None:
        self._source, self._parts, self._chains = source, parts, chains
        array = parts[0].array
        self.dtype = array.numpy_dtype
        self.shape = array.shape
        if array.role == "draws":
            draws = sum(len(part.draws or ()) for part in parts)
            self.shape = (len(chains), draws, *array.shape[2:])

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
        if self._parts[0].array.role == "draws":
            values = self._read_draws(positions[0], positions[1], positions[2:])
        else:
            values = self._source.read(self._parts[0].array, positions)
        scalars = (isinstance(index, int | np.integer) for index in key)
        return values[(*(0 if scalar else slice(None) for scalar in scalars), ...)]

    def _read_draws(
        self, chains: Positions, draws: Positions, rest: list[Positions]
    ) -> NDArray[Any]:
        chains = _compact(np.array([self._chains[i] for i in chains], np.intp))
        wanted = np.asarray(draws, np.intp)
        shape = [len(axis) for axis in (chains, wanted, *rest)]
        result, first = None, 0
        for part in self._parts:
            assert part.draws is not None
            inside = (first <= wanted) & (wanted < first + len(part.draws))
            stored = _compact(wanted[inside] - first + part.draws.start)
            values = self._source.read(part.array, [chains, stored, *rest])
            if inside.all():
                return values
            result = np.empty(shape, self.dtype) if result is None else result
            result[:, inside] = values
            first += len(part.draws)
        assert result is not None
        return result


def _compact(positions: NDArray[np.intp]) -> Positions:
    if len(positions) and (np.diff(positions) == 1).all():
        return range(int(positions[0]), int(positions[-1]) + 1)
    return positions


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
        parts = [_Part(stored[group, array.name], draws) for group, draws in stretches]
        data: Any = indexing.LazilyIndexedArray(_LazyArray(source, parts, chains))
        dims = [names[dim] for dim in array.dims]
        encoding = {"preferred_chunks": dict(zip(dims, array.shards, strict=True))}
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
        if axis.name == "chain":
            labels = {name: index[list(chains)] for name, index in labels.items()}
        if dim in labels:
            dataset = dataset.assign_coords({dim: (dim, labels[dim])})
        else:
            index = pd.MultiIndex.from_arrays(list(labels.values()), names=list(labels))
            dataset = dataset.assign_coords(xr.Coordinates.from_pandas_multiindex(index, dim))
    return dataset
