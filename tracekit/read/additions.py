"""Showing the groups, variables and attributes that other programs have added to a trace."""

import uuid

import xarray as xr

from tracekit.read.source import Source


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
