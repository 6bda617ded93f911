"""A source's groups as lazy xarray Datasets, with what other programs have added to them."""

import functools
import uuid
from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd
import xarray as xr

from tracekit.errors import MissingVariableError
from tracekit.format.arrays import ArraySpec
from tracekit.format.coords import decode_coord
from tracekit.read.draws import Draws
from tracekit.read.source import Source
from tracekit.read.xarray_private import Reader, lazy_array

_ADVICE = "tracekit_unstored"


def lazy_dataset(
    source: Source,
    group: str,
    draws: Mapping[str, Draws],
    *,
    for_tree: bool,
) -> xr.Dataset:
    """Return a stored group as a Dataset. Only its coordinates are read now.

    Args:
        source: The trace.
        group: The group's stored name.
        draws: The draws to show of each variable, by the user's name for it.
        for_tree: Whether to avoid the names that a DataTree would take for paths.
    """
    arrays = [array for array in source.manifest.layout.arrays if array.group == group]
    names = {a.name: a.name if for_tree and _is_path(a.label) else a.label for a in arrays}
    dataset = xr.Dataset(
        {
            names[a.name]: _variable(source, a, [names[d] for d in a.dims], draws.get(a.label))
            for a in arrays
            if a.role in ("draws", "constant")
        }
    )
    for axis in (a for a in arrays if a.dims == (a.name,)):
        dim = names[axis.name]
        labels = {
            names[a.name]: decode_coord(source.read_all(a), a.attrs)
            for a in arrays
            if a.role == "coordinate" and a.dims == axis.dims
        }
        if not labels:
            labels[dim] = pd.RangeIndex(dataset.sizes[dim] if dim == "draw" else axis.shape[0])
        if dim in labels:
            dataset = dataset.assign_coords({dim: (dim, labels[dim])})
        else:
            index = pd.MultiIndex.from_arrays(list(labels.values()), names=list(labels))
            dataset = dataset.assign_coords(xr.Coordinates.from_pandas_multiindex(index, dim))
    return dataset


class Dataset(xr.Dataset):  # type: ignore[no-untyped-call]
    """A Dataset that says how to get a variable which was not stored. It prints like any other."""

    __slots__ = ()

    def __getitem__(self, key: Any) -> Any:
        names = key if isinstance(key, list) else [key]
        for name in (name for name in names if isinstance(name, str)):
            if advice := self._advice_on(name):
                raise MissingVariableError(f"There is no variable {name!r}. {advice}")
        return super().__getitem__(key)

    def __getattr__(self, name: str) -> Any:
        return (
            self[name]
            if not name.startswith("_") and self._advice_on(name)
            else super().__getattr__(name)
        )

    def _advice_on(self, name: str) -> str | None:
        return None if name in self.variables else self.encoding.get(_ADVICE, {}).get(name)


def explaining_absence(dataset: xr.Dataset, names: Iterable[str], advice: str) -> xr.Dataset:
    """Return the same Dataset, in which asking for one of these names gives the advice."""
    explaining = Dataset(dataset.data_vars.variables, dataset.coords, dataset.attrs)
    explaining.encoding = {_ADVICE: dict.fromkeys(names, advice)}
    return explaining


def _is_path(name: str) -> bool:
    """Return whether a DataTree would take this name for a path."""
    return "/" in name or name in (".", "..")


def _variable(
    source: Source, array: ArraySpec, dims: list[str], draws: Draws | None
) -> "xr.Variable[Any, Any]":
    """Return a lazy variable of these draws, or of the whole array if it is a constant."""
    preferred: dict[str, object] = dict(zip(dims, array.shards, strict=True))
    read: Reader = functools.partial(source.read, array)
    shape = array.shape
    if draws is not None:
        read, shape = draws.take, (draws.chains, draws.count, *draws.shape)
        preferred[dims[1]] = draws.shard_lengths()
    data = lazy_array(read, shape, array.numpy_dtype, read_only=True)
    return xr.Variable(dims, data, encoding={"preferred_chunks": preferred})


def with_additions(dataset: xr.Dataset, source: Source, group: str) -> xr.Dataset:
    """Return one of the trace's own groups with its additions, cut to the draws that it shows."""
    attrs = source.new_attrs(group)
    dataset = dataset.assign_attrs(attrs.get("", {}))
    for array in source.manifest.layout.arrays:
        if array.group == group and array.name in attrs:
            name = array.label if array.label in dataset.variables else array.name
            dataset.variables[name].attrs.update(attrs[array.name])
    if (added := source.added_variables(group)) is None:
        return dataset
    added = _for_dask(added)
    if group in source.manifest.counts:
        count = dataset.sizes["draw"]
        if added.sizes.get("draw", count) < count:  # a view of the chains that ran ahead
            added = added.drop_dims("draw")
        added = added.isel(draw=slice(count), missing_dims="ignore")
    coords = {name: added.variables[name] for name in added.coords}
    return dataset.assign({name: added.variables[name] for name in added}).assign_coords(coords)


def added_group(source: Source, group: str) -> xr.Dataset:
    """Open a group that another program added."""
    added = source.added_variables(group)
    dataset = xr.Dataset() if added is None else _for_dask(added)
    attrs = source.added_attrs(group) if group else source.new_attrs(group)
    return dataset.assign_attrs(attrs.get("", {}))


def _for_dask(dataset: xr.Dataset) -> xr.Dataset:
    """Give each variable its preferred chunks, and a new token for Dask to name it by.

    Other programs may change these values, so Dask must not reuse those of an earlier opening.
    """
    for variable in dataset.variables.values():
        chunks = {**variable.sizes, **variable.encoding.get("preferred_chunks", {})}
        variable.encoding = {"preferred_chunks": chunks, "source": uuid.uuid4().hex}
    return dataset
