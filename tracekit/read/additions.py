"""Showing the groups, variables and attributes that other programs have added to a trace."""

import uuid

import pandas as pd
import xarray as xr

from tracekit.read.source import Source
from tracekit.schema import WARMUP_PREFIX, is_prior


def with_additions(
    dataset: xr.Dataset, source: Source, group: str, chains: tuple[int, ...], draws: range | None
) -> xr.Dataset:
    """Return one of the trace's own groups with its additions, cut to these chains and draws."""
    attrs = source.added_attrs(group)
    dataset = dataset.assign_attrs(attrs.get("", {}))
    for array in source.manifest.layout.arrays:
        if array.group == group and array.name in attrs:
            name = array.label if array.label in dataset.variables else array.name
            dataset.variables[name].attrs.update(attrs[array.name])
    if (added := source.added_variables(group)) is None:
        return dataset
    added = _for_dask(added)
    if draws is not None:
        if added.sizes.get("draw", draws.stop) < draws.stop:  # a view of the chains that ran ahead
            added = added.drop_dims("draw")
        added = added.isel(
            chain=list(chains), draw=slice(draws.start, draws.stop), missing_dims="ignore"
        )
    coords = {name: added.variables[name] for name in added.coords}
    return dataset.assign({name: added.variables[name] for name in added}).assign_coords(coords)


def added_group(source: Source, group: str, chains: tuple[int, ...], split: int) -> xr.Dataset:
    """Open an added group.

    If it has the posterior's chains, it shows only `chains`, and not the first `split` draws.
    """
    added = source.added_variables(group)
    dataset = xr.Dataset() if added is None else _for_dask(added)
    dataset = dataset.assign_attrs(source.added_attrs(group).get("", {}))
    if not follows_chains(source, group, dataset):
        return dataset
    if chains != tuple(range(dataset.sizes["chain"])):
        dataset = dataset.isel(chain=list(chains))
    if split and "draw" in dataset.dims and not group.startswith(WARMUP_PREFIX):
        dataset = dataset.isel(draw=slice(split, None))
        dataset = dataset.assign_coords(draw=pd.RangeIndex(dataset.sizes["draw"]))
    return dataset


def follows_chains(source: Source, group: str, variables: xr.Dataset) -> bool:
    """Return whether the chains of these added variables are those of the posterior."""
    chains = len(source.manifest.counts["posterior"])
    return not is_prior(group) and variables.sizes.get("chain") == chains


def _for_dask(dataset: xr.Dataset) -> xr.Dataset:
    """Give each variable its preferred chunks, and a new token for Dask to name it by.

    Other programs may change these values, so Dask must not reuse those of an earlier opening.
    """
    for variable in dataset.variables.values():
        chunks = {**variable.sizes, **variable.encoding.get("preferred_chunks", {})}
        variable.encoding = {"preferred_chunks": chunks, "source": uuid.uuid4().hex}
    return dataset
