"""Opening a netCDF-4 file as a tree."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
from fsspec import AbstractFileSystem

from tracekit.format.arrays import Region
from tracekit.format.schema import SAMPLE_DIMS
from tracekit.read.importers.interface import MANIFEST_KEY, Array, Group, Tree
from tracekit.sinkkit import HeapCheckingFile
from tracekit.target import Target

if TYPE_CHECKING:
    import h5netcdf
    import h5py

_SIGNATURE = b"\x89HDF"


@contextlib.contextmanager
def open_tree(target: Target, fs: AbstractFileSystem, path: str) -> Iterator[Tree | None]:
    """Yield the groups of another library's netCDF-4 file, or None if the target is not one."""
    with open_hdf5(fs, path) as stored:
        is_foreign = stored is not None and MANIFEST_KEY not in stored
        if not is_foreign or not ("posterior" in stored or set(SAMPLE_DIMS) <= set(stored)):
            yield None
            return
        import h5netcdf

        with h5netcdf.File(stored, "r", phony_dims="sort") as file:
            tree = {}
            groups = {"": file, **file.groups} if "posterior" in file.groups else {"": file}
            for name, group in groups.items():
                arrays = {n: _array(v, stored[v.name]) for n, v in group.variables.items()}
                tree[name] = Group(dict(group.attrs), {**dict.fromkeys(group.groups), **arrays})
            yield tree


@contextlib.contextmanager
def open_hdf5(fs: AbstractFileSystem, path: str) -> Iterator["h5py.File"]:
    """Yield an HDF5 file that is open for reading, or None if the path is not one."""
    if not fs.isfile(path) or fs.cat_file(path, start=0, end=len(_SIGNATURE)) != _SIGNATURE:
        yield None
        return
    import h5py

    # Given a path, HDF5 would share state with others who have the file open, and may crash.
    with fs.open(path) as handle, h5py.File(HeapCheckingFile(handle), "r", rdcc_nbytes=0) as stored:
        yield stored


def _array(variable: "h5netcdf.Variable", dataset: "h5py.Dataset") -> Array:
    """Describe a variable, which is read from its HDF5 dataset."""
    import h5py

    is_text = h5py.check_string_dtype(dataset.dtype) and dataset.dtype == object

    def read_into(region: Region, out: np.ndarray) -> None:
        out[...] = (dataset.asstr() if is_text else dataset)[region]

    attrs = dict(variable.attrs)
    return Array(
        variable.dimensions, dataset.shape, dataset.dtype, dataset.chunks, attrs, read_into
    )
