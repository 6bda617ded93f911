"""A netCDF-4 file as a tree of nodes."""

import contextlib
from collections.abc import Iterator
from typing import IO, Any

import h5netcdf
import h5py
from numpy.typing import NDArray

from tracekit.format.arrays import Region
from tracekit.read.importers.nodes import OUR_MARK, Array, Group, Tree


@contextlib.contextmanager
def netcdf_tree(handle: IO[bytes]) -> Iterator[Tree]:
    """By its path, HDF5 would share state with others who have the file open, and may crash."""
    with h5py.File(handle, "r", rdcc_nbytes=0) as stored:
        if OUR_MARK in stored or "posterior" not in stored:
            yield {}
            return
        with h5netcdf.File(stored, "r", phony_dims="sort") as file:
            tree = {"": Group(dict(file.attrs))}
            for name, group in file.groups.items():
                arrays = {n: _array(variable, stored) for n, variable in group.variables.items()}
                tree[name] = Group(dict(group.attrs), {**dict.fromkeys(group.groups), **arrays})
            yield tree


def _array(variable: Any, stored: Any) -> Array:
    dataset = stored[variable.name]
    text = h5py.check_string_dtype(dataset.dtype) and dataset.dtype == object

    def read_into(region: Region, out: NDArray[Any]) -> None:
        out[...] = (dataset.asstr() if text else dataset)[region]

    attrs = dict(variable.attrs)
    return Array(
        variable.dimensions, dataset.shape, dataset.dtype, dataset.chunks, attrs, read_into
    )
