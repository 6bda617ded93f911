"""Presenting an xarray DataTree, which is already open, as a tree."""

from typing import Any

import numpy as np
import xarray as xr

from tracekit.format.arrays import Region
from tracekit.read.importers.interface import Array, Group, Tree


def tree_of(data: Any) -> Tree:
    """Return the groups of a DataTree or of ArviZ 0's InferenceData. No values are read yet."""
    names = list(data.children) if isinstance(data, xr.DataTree) else data.groups()
    tree = {"": Group(dict(data.attrs))}
    for name in names:
        arrays = {str(key): _array(variable) for key, variable in data[name].variables.items()}
        tree[name] = Group(dict(data[name].attrs), arrays)
    return tree


def _array(variable: "xr.Variable[Any, Any]") -> Array:
    def read_into(region: Region, out: np.ndarray) -> None:
        out[...] = variable[region].values

    chunks = tuple(lengths[0] for lengths in variable.chunksizes.values())
    dtype = variable.dtype if isinstance(variable.dtype, np.dtype) else np.dtype(object)
    dims = tuple(map(str, variable.dims))
    return Array(dims, variable.shape, dtype, chunks or None, dict(variable.attrs), read_into)
