"""Building a netCDF-4 file in which every byte that a run will write already has its place.

HDF5 survives a crash only if its metadata does not change. So shapes are fixed, chunks are
allocated at creation and have no filters, and the file's format is the oldest, which has no
"open for writing" flag for a kill to leave set.
"""

import contextlib
import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path

import h5py
import numpy as np

from tracekit import ArraySpec, Layout, sinkkit
from tracekit_hdf5.paged import PagedFile

MANIFEST = "tracekit_manifest"
CHECKSUMS = "tracekit_checksums"
AHEAD = "tracekit_ahead"
"""The group for the draws of chains that are longer than the shortest."""
FIRST_CHECKSUM = "_tracekit_first_checksum"
"""The attribute that says where in `CHECKSUMS` those of a dataset begin."""
CHECKSUM_BYTES = 8

_OWN_GROUPS = "_tracekit_groups"
_METADATA_CACHE_BYTES = 2**18

# netCDF shows a dimension scale of this name as a bare dimension, so other readers see no variable.
_NOT_A_VARIABLE = "This is a netCDF dimension but not a netCDF variable.{:10d}"


@contextlib.contextmanager
def edit(path: Path, mode: str = "r+", **options: object) -> Iterator[h5py.File]:
    """Open a file for changes. A crash may corrupt it, so use a copy."""
    with PagedFile(path) as handle, h5py.File(handle, mode, **options) as file:
        yield with_small_cache(file)


def with_small_cache(file: h5py.File) -> h5py.File:
    """Limit HDF5's cache of metadata. An index of many chunks takes 7 times its size there."""
    config = file.id.get_mdc_config()
    config.set_initial_size = True
    config.initial_size = config.min_size = config.max_size = _METADATA_CACHE_BYTES
    file.id.set_mdc_config(config)
    return file


def ahead_path(array: ArraySpec) -> str:
    """Return the path of the dataset with an array's draws beyond the shortest chain."""
    return f"{AHEAD}/{array.group}.{array.name}"


def netcdf_dtype(dtype: np.dtype) -> np.dtype:
    """Return the dtype to store: netCDF has no bool, and its C library crashes on float16."""
    return np.dtype({"bool": "int8", "float16": "float32"}.get(dtype.name, dtype))


def built_groups(file: h5py.File) -> list[str] | None:
    """List the groups that the file was built with. Version 0.1.0 did not record them."""
    stored = file[MANIFEST].attrs.get(_OWN_GROUPS)
    return None if stored is None else list(json.loads(stored))


def own_names(file: h5py.File) -> set[str]:
    """Return the names that tracekit put at the root, even of a group that has been dropped."""
    fixed = MANIFEST, CHECKSUMS, AHEAD, *filter(sinkkit.is_reserved_name, file)
    return {*fixed, "complex64", "complex128", *(built_groups(file) or ())}


def build(
    path: Path, layout: Layout, slot_bytes: int, counts: Mapping[str, tuple[int, ...]] | None = None
) -> None:
    """Fill an empty file with room for a layout, its checksums, and two manifests of `slot_bytes`.

    With `counts`, arrays end where the shortest chain does, and further draws go in `AHEAD`.
    """
    # netCDF's C library adds to a file only if it records the order in which things were made.
    with edit(path, "w", track_order=True) as file:
        file.attrs.update(layout.attrs)
        for group in layout.groups:
            file.create_group(group, track_order=True).attrs.update(layout.attrs)
        datasets = []
        for array in sorted(layout.arrays, key=lambda array: array.dims != (array.name,)):
            done = counts.get(array.group) if counts and "draw" in array.dims else None
            dataset = _create(file, array.path, array, min(done) if done else None)
            datasets.append(dataset)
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
                datasets.append(_create(file, ahead_path(array), array, max(done) - min(done)))
                for axis, size in zip(datasets[-1].dims, datasets[-1].shape, strict=True):
                    name = f"{AHEAD}/axis_{len(file[AHEAD])}"
                    axis.attach_scale(bare_dimension(file, name, size))
        starts = np.cumsum([0, *(math.prod(chunk_grid(dataset)) for dataset in datasets)])
        for dataset, start in zip(datasets, starts, strict=False):
            dataset.attrs[FIRST_CHECKSUM] = start
        bare_dimension(file, CHECKSUMS, int(starts[-1] + 1) * CHECKSUM_BYTES)
        slots = bare_dimension(file, MANIFEST, 2 * slot_bytes)
        slots.attrs[_OWN_GROUPS] = json.dumps(layout.groups)


def full_shape(dataset: h5py.Dataset) -> tuple[int, ...]:
    """Return the shape that a dataset has room for. Other readers may be shown fewer draws."""
    return tuple(most or size for most, size in zip(dataset.maxshape, dataset.shape, strict=True))


def chunk_shape(dataset: h5py.Dataset) -> tuple[int, ...]:
    """Return the shape of a dataset's chunks. One without chunks counts as a single chunk."""
    return dataset.chunks or tuple(max(size, 1) for size in dataset.shape)


def chunk_grid(dataset: h5py.Dataset) -> tuple[int, ...]:
    """Return the number of chunks along each axis."""
    sizes = zip(full_shape(dataset), chunk_shape(dataset), strict=True)
    return tuple(math.ceil(size / chunk) for size, chunk in sizes)


def _create(file: h5py.File, path: str, array: ArraySpec, draws: int | None) -> h5py.Dataset:
    """Create the dataset for an array, with this many draws or else as many as it declares."""
    shape = tuple(
        draws if dim == "draw" and draws is not None else size
        for dim, size in zip(array.dims, array.shape, strict=True)
    )
    if array.dtype == "str":
        return file.create_dataset(path, shape, h5py.string_dtype())
    dtype = netcdf_dtype(array.numpy_dtype)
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


def bare_dimension(file: h5py.File, path: str, size: int) -> h5py.Dataset:
    """Make an array of bytes that netCDF's readers show as a dimension with no variable."""
    dataset = file.create_dataset(path, (size,), "uint8", **_allocated())
    dataset.make_scale(_NOT_A_VARIABLE.format(size))
    return dataset


def _allocated() -> dict[str, object]:
    """Return the options that allocate a dataset at once, unfilled: filling takes seconds a GiB."""
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    properties.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    return {"dcpl": properties, "fill_time": "never", "track_order": False}
