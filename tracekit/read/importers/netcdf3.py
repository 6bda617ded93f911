"""Opening a netCDF-3 file, which has no groups and no chunks, as a tree."""

import contextlib
import functools
from collections.abc import Iterator

import numpy as np
import xarray as xr
from fsspec import AbstractFileSystem

from tracekit.budget import MIB
from tracekit.errors import TargetError
from tracekit.format.arrays import Region, split_region
from tracekit.format.chunks import MAX_CHUNK_BYTES, tile_of
from tracekit.read.importers.interface import Array, Group, Tree
from tracekit.target import Target

_SIGNATURES = (b"CDF\x01", b"CDF\x02")
_CDF5_SIGNATURE = b"CDF\x05"
_MAX_MAPPED_BYTES = 2 * MIB


@contextlib.contextmanager
def open_tree(target: Target, fs: AbstractFileSystem, path: str) -> Iterator[Tree | None]:
    """Yield the variables of a netCDF-3 file as a root group, or None if the target is not one."""
    signature = fs.cat_file(path, start=0, end=4) if fs.isfile(path) else b""
    if signature not in (*_SIGNATURES, _CDF5_SIGNATURE):
        yield None
        return
    if target.scheme or signature == _CDF5_SIGNATURE:
        raise TargetError(
            f"{target} is netCDF-3, which is read only from a local disk, and not in its variant "
            "CDF-5. Download it, or rewrite it as netCDF-4 with `nccopy -k nc4`."
        )
    with xr.open_dataset(path, engine="scipy", decode_cf=False) as dataset:
        arrays = {
            str(name): Array(
                tuple(map(str, variable.dims)),
                variable.shape,
                variable.dtype,
                tile_of(variable.shape, MAX_CHUNK_BYTES // variable.dtype.itemsize),
                {str(key): value for key, value in variable.attrs.items()},
                functools.partial(_read_into, path, str(name)),
            )
            for name, variable in dataset.variables.items()
        }
        attrs = {str(key): value for key, value in dataset.attrs.items()}
    yield {"": Group(attrs, arrays)}


def _read_into(path: str, name: str, region: Region, out: np.ndarray) -> None:
    """Copy a region. Mapped pages count as memory, so the file is mapped afresh for each part."""
    from scipy.io import netcdf_file

    with netcdf_file(path, mmap=True) as file:
        strides = file.variables[name].data.strides
    tile = tuple(max(_MAX_MAPPED_BYTES // max(stride, 1), 1) for stride in strides)
    for part in split_region(region, tile):
        with netcdf_file(path, mmap=True) as file:
            out[part.in_region] = file.variables[name].data[part.in_array]
