"""Building a netCDF-4 file in which every byte that a run will write already has its place.

HDF5 survives a crash only if its metadata does not change. So shapes are fixed, chunks are
allocated at creation and have no filters, and the file's format is the oldest, which has no
"open for writing" flag for a kill to leave set.
"""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from tracekit import ArraySpec, Layout
from tracekit_zarr.user_data import is_reserved

MANIFEST = "tracekit_manifest"
CHECKSUMS = "tracekit_checksums"
AHEAD = "tracekit_ahead"
CHECKSUM_BYTES = 8

_OWN_GROUPS = "_tracekit_groups"

# netCDF shows a dimension scale of this name as a bare dimension, so other readers see no variable.
_NOT_A_VARIABLE = "This is a netCDF dimension but not a netCDF variable.{:10d}"


def ahead_path(array: ArraySpec) -> str:
    return f"{AHEAD}/{array.group}.{array.name}"


def netcdf_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """netCDF has no bool, and its C library crashes on float16."""
    return np.dtype({"bool": "int8", "float16": "float32"}.get(dtype.name, dtype))


def built_groups(file: Any) -> list[str] | None:
    """List the groups that the file was built with. Version 0.1.0 did not record them."""
    stored = file[MANIFEST].attrs.get(_OWN_GROUPS)
    return None if stored is None else list(json.loads(stored))


def own_names(file: Any) -> set[str]:
    """Name what tracekit put at the root, even a group that the manifest no longer has."""
    fixed = MANIFEST, CHECKSUMS, AHEAD, *filter(is_reserved, file)
    return {*fixed, "complex64", "complex128", *(built_groups(file) or ())}


def build(
    path: Path, layout: Layout, slot_bytes: int, counts: Mapping[str, tuple[int, ...]] | None = None
) -> None:
    """With `counts`, arrays end where the shortest chain does, and further draws get their own."""
    # netCDF's C library adds to a file only if it records the order in which things were made.
    with h5py.File(path, "w", locking=False, track_order=True) as file:
        file.attrs.update(layout.attrs)
        for group in layout.groups:
            file.create_group(group, track_order=True).attrs.update(layout.attrs)
        tiled = []
        for array in sorted(layout.arrays, key=lambda array: array.dims != (array.name,)):
            done = counts.get(array.group) if counts and "draw" in array.dims else None
            dataset = _create(file, array.path, array, min(done) if done else None)
            tiled.append(dataset)
            dataset.attrs.update(array.attrs)
            if array.role == "state":
                dataset.make_scale(_NOT_A_VARIABLE.format(dataset.size))
            elif array.dims == (array.name,):
                dataset.make_scale(array.name)
            else:
                for axis, dim in zip(dataset.dims, array.dims, strict=True):
                    axis.attach_scale(file[array.group][dim])
            if done and array.role == "draws" and max(done) > min(done):
                if AHEAD not in file:
                    file.create_group(AHEAD, track_order=True)
                tiled.append(_create(file, ahead_path(array), array, max(done) - min(done)))
                for axis, size in zip(tiled[-1].dims, tiled[-1].shape, strict=True):
                    name = f"{AHEAD}/axis_{len(file[AHEAD])}"
                    axis.attach_scale(bare_dimension(file, name, size))
        starts = np.cumsum([0, *(math.prod(chunk_grid(dataset)) for dataset in tiled)])
        for dataset, start in zip(tiled, starts, strict=False):
            dataset.attrs["_tracekit_first_checksum"] = start
        bare_dimension(file, CHECKSUMS, int(starts[-1] + 1) * CHECKSUM_BYTES)
        bare_dimension(file, MANIFEST, 2 * slot_bytes).attrs[_OWN_GROUPS] = json.dumps(
            layout.groups
        )


def chunk_grid(dataset: Any) -> tuple[int, ...]:
    chunks = dataset.chunks or [max(size, 1) for size in dataset.shape]
    return tuple(math.ceil(size / chunk) for size, chunk in zip(dataset.shape, chunks, strict=True))


def _create(file: Any, path: str, array: ArraySpec, draws: int | None) -> Any:
    shape = tuple(
        draws if dim == "draw" and draws is not None else size
        for dim, size in zip(array.dims, array.shape, strict=True)
    )
    if array.dtype == "str":
        return file.create_dataset(path, shape, h5py.string_dtype())
    dtype: Any = netcdf_dtype(array.numpy_dtype)
    if dtype.kind == "c":  # netCDF reads a compound type only if the file gives it a name
        if array.dtype not in file:
            file[array.dtype] = dtype
        dtype = file[array.dtype]
    chunks = tuple(map(min, array.chunks, shape)) if shape and all(shape) else None
    dataset = file.create_dataset(path, shape, dtype, chunks=chunks, **_allocated())
    if not shape:
        dataset[()] = 0  # h5py gives a scalar its place only when it is written
    if array.dtype == "bool":
        dataset.attrs["dtype"] = "bool"  # how xarray marks it
    return dataset


def bare_dimension(file: Any, path: str, size: int) -> Any:
    """Make an array of bytes that netCDF's readers show as a dimension with no variable."""
    dataset = file.create_dataset(path, (size,), "uint8", **_allocated())
    dataset.make_scale(_NOT_A_VARIABLE.format(size))
    return dataset


def _allocated() -> dict[str, Any]:
    """Given its place at once, but left as a hole: filling it would take seconds for each GiB."""
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    properties.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    return {"dcpl": properties, "fill_time": "never"}
