"""The groups, variables and attributes that other programs have added to an HDF5 trace."""

import contextlib
import json
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import h5py
import numpy as np

from tracekit import Layout, TracekitWarning, note_progress
from tracekit_hdf5 import structure
from tracekit_zarr.metadata import json_value
from tracekit_zarr.user_data import (
    coordinates_attribute,
    copy_variables,
    open_lazily,
    outgrown_dimension,
)

if TYPE_CHECKING:
    import xarray as xr

# These refer to other objects of one file, or number its dimensions.
_LINK_ATTRS = {"DIMENSION_LIST", "REFERENCE_LIST", "_Netcdf4Dimid", "_Netcdf4Coordinates"}
_STRUCTURE_ATTRS = {*_LINK_ATTRS, "CLASS", "NAME", "_NCProperties", "_tracekit_first_checksum"}
_XARRAYS_ATTRS = {"coordinates", "_FillValue"}


def added_groups(file: h5py.File, layout: Layout) -> list[str]:
    """List the added groups, each after its parent."""
    objects = (each for top in added_objects(file, layout) for each in with_descendants(top))
    return [each.name.lstrip("/") for each in objects if isinstance(each, h5py.Group)]


def added_objects(file: h5py.File, layout: Layout) -> Iterator[Any]:
    """Yield what was added directly to the root or to one of the trace's own groups."""
    for group in ("", *layout.groups):
        yield from _added_children(file, layout, group)


def added_attrs(file: h5py.File, layout: Layout, group: str) -> dict[str, dict[str, Any]]:
    """Read the attributes that a group, under "", and its arrays have beyond the layout's."""
    found = {}
    for name, (node, keys) in _added_keys(file, layout, group).items():
        attrs = {key: _decoded(node.attrs[key]) for key in keys if key not in _XARRAYS_ATTRS}
        if attrs:
            found[name] = attrs
    return found


def added_variables(
    file: h5py.File, layout: Layout, group: str, reopen: Callable[[], IO[bytes]]
) -> "xr.Dataset | None":
    """Open the added variables of a group lazily, in a file object of their own."""
    if not any(isinstance(each, h5py.Dataset) for each in _added_children(file, layout, group)):
        return None
    own = [array.name for array in layout.arrays if array.group == group]
    options = {"group": group or None, "drop_variables": own, "phony_dims": "sort"}
    return open_lazily(reopen(), engine="h5netcdf", **options)


def copy_attrs_and_links(old: h5py.File, layout: Layout, new: h5py.File) -> None:
    """Copy what else was added to the trace's own nodes, to those that `new` has too."""
    for group in ("", *layout.groups):
        for node, keys in _added_keys(old, layout, group).values():
            if node.name in new:
                _copy_attrs(node, keys, new)
                _copy_links(node, new)


def copy_objects(objects: Iterable[Any], new: h5py.File) -> None:
    """Copy groups and datasets to the same paths in `new`, with their netCDF dimensions.

    HDF5's own copy would leave references and the fill value of text pointing into the old file.
    """
    nodes = [each for top in objects if top.parent.name in new for each in with_descendants(top)]
    copies: dict[Any, str] = {}
    for node in nodes:
        if node.id in copies:  # a second hard link to it
            new[node.name] = new[copies[node.id]]
            continue
        copies[node.id] = node.name
        if isinstance(node, h5py.Dataset):
            _warn_of_references(node.name, node.dtype)
        if isinstance(node, h5py.Group):
            new.create_group(node.name, track_order=True)
        elif isinstance(node, h5py.Dataset) and h5py.check_vlen_dtype(node.dtype):
            new.create_dataset(node.name, dtype=node.dtype, data=node[()])
        else:
            new.copy(node, node.name, without_attrs=True)
        _copy_attrs(node, [key for key in node.attrs if key not in _LINK_ATTRS], new)
        _copy_links(node, new)
        note_progress()
    for dataset in (n for n in nodes if copies[n.id] == n.name and "DIMENSION_LIST" in n.attrs):
        for axis, dimension in enumerate(dataset.dims):
            for scale in dimension.values():
                new[dataset.name].dims[axis].attach_scale(_same_dimension(scale, new))


def store_additions(
    path: Path,
    group: str,
    attrs: Mapping[str, Mapping[str, Any]],
    variables: "xr.Dataset | None",
    block_bytes: int,
) -> None:
    """Add to a file in place. That is not safe against a crash, so it is for a new copy only."""
    attrs = {**attrs, "": {**attrs.get("", {}), **coordinates_attribute(variables)}}
    with h5py.File(path, "r+", locking=False) as file:
        if group and group not in file:
            file.create_group(group, track_order=True)
        for name, added in attrs.items():
            if (node := file.get(f"/{group}/{name}")) is not None:
                node.attrs.update({key: _netcdf_value(value) for key, value in added.items()})
    if variables is not None:
        _write_variables(path, group, variables, block_bytes)


def _write_variables(path: Path, group: str, variables: "xr.Dataset", block_bytes: int) -> None:
    import h5netcdf

    def write_whole(dataset: "xr.Dataset") -> None:
        wider = {name: {"dtype": "f4"} for name, v in dataset.items() if v.dtype == "f2"}
        with path.open("r+b") as handle:  # by its path, HDF5 would want a lock
            dataset.to_netcdf(handle, "a", group=group or None, engine="h5netcdf", encoding=wider)

    class Array:
        def __init__(self, name: str, variable: Any, chunks: tuple[int, ...]) -> None:
            self._path = f"/{group}/{name}"
            with h5netcdf.File(path, "a", locking=False) as file:
                node = file[group] if group else file
                node.dimensions.update(
                    {
                        dim: size
                        for dim, size in variable.sizes.items()
                        if dim not in node.dimensions
                    }
                )
                dtype = structure.netcdf_dtype(variable.dtype)
                created = node.create_variable(name, variable.dims, dtype, chunks=chunks)
                created.attrs.update(variable.attrs)
                if variable.dtype == bool:
                    created.attrs["dtype"] = "bool"

        def __setitem__(self, region: Any, values: Any) -> None:
            with h5py.File(path, "r+", locking=False) as file:
                file[self._path][region] = values.astype(file[self._path].dtype, copy=False)

    copy_variables(variables, block_bytes, _netcdf_value, write_whole, Array)


def _added_children(file: h5py.File, layout: Layout, group: str) -> Iterator[Any]:
    own = {array.name for array in layout.arrays if array.group == group}
    if not group:
        own = {*structure.own_names(file), *layout.groups}
    node = file.get(group or "/", {})
    for name in (name for name in node if name not in own):
        if _is_hard_link(node, name):
            yield node[name]


def _added_keys(file: h5py.File, layout: Layout, group: str) -> dict[str, tuple[Any, list[str]]]:
    """For a group, under "", and for the layout's arrays in it: the node and its added keys."""
    own: dict[str, Mapping[str, Any]] = {"": layout.attrs if group in ("", *layout.groups) else {}}
    own |= {a.name: {**a.attrs, "dtype": "bool"} for a in layout.arrays if a.group == group}
    found = {}
    for name, ours in own.items():
        if (node := file.get(f"/{group}/{name}")) is not None:
            keys = (key for key in node.attrs if key not in _STRUCTURE_ATTRS)
            changed = [k for k in keys if not np.array_equal(node.attrs[k], ours.get(k))]  # type: ignore[arg-type]
            found[name] = node, changed
    return found


def _copy_attrs(node: Any, keys: Iterable[str], new: h5py.File) -> None:
    for key in keys:
        old = node.attrs.get_id(key)
        _warn_of_references(f"the attribute {key!r} of {node.name}", old.dtype)
        if old.shape is None or old.dtype.hasobject:
            new[node.name].attrs.create(key, node.attrs[key], dtype=old.dtype)
            continue
        # Byte for byte, as netCDF and HDF5's dimensions each pad their text in another way.
        stored_type, content = old.get_type().copy(), np.empty(old.shape, old.dtype)
        old.read(content, stored_type)
        with contextlib.suppress(KeyError):
            del new[node.name].attrs[key]
        copy = h5py.h5a.create(new[node.name].id, key.encode(), stored_type, old.get_space())
        copy.write(content, stored_type)


def _copy_links(node: Any, new: h5py.File) -> None:
    for name in node if isinstance(node, h5py.Group) else ():
        if not isinstance(link := node.get(name, getlink=True), h5py.HardLink):
            new[node.name][name] = link


def _warn_of_references(what: str, dtype: np.dtype[Any]) -> None:
    if h5py.check_ref_dtype(dtype):
        message = f"The HDF5 references in {what!r} no longer hold, as the file was rebuilt."
        warnings.warn(message, TracekitWarning, stacklevel=1)


def with_descendants(top: Any) -> list[Any]:
    """List a node and all below it, under each of their names. Each group is entered once."""
    found, entered = [top], set()
    for node in found:
        if isinstance(node, h5py.Group) and node.id not in entered:
            entered.add(node.id)
            found += [node[name] for name in node if _is_hard_link(node, name)]
    return found


def _is_hard_link(group: h5py.Group, name: str) -> bool:
    return isinstance(group.get(name, getlink=True), h5py.HardLink)


def _same_dimension(scale: Any, new: h5py.File) -> Any:
    """Find a dimension in `new`. If the trace has changed its length, make one of the old."""
    path = scale.name
    if path not in new or new[path].shape != scale.shape:
        path = outgrown_dimension(path, len(scale))
    return new[path] if path in new else structure.bare_dimension(new, path, len(scale))


def _decoded(value: Any) -> Any:
    """Return an attribute as netCDF's readers do, to whom a number is an array of one."""
    if isinstance(value, h5py.Empty):
        return ""
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.ravel()[0]
    if isinstance(value, np.ndarray) and value.dtype.kind in "OS":
        return [_decoded(item) for item in value.ravel()]
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _netcdf_value(value: Any) -> Any:
    """Keep numbers, text and flat lists of either. netCDF holds all else only as JSON text."""
    plain = json_value(value)
    items = plain if isinstance(plain, list) else [plain]
    kinds = {type(item) for item in items}
    if kinds == {str} or (kinds and kinds <= {int, float} and np.array(items).dtype != object):
        return plain
    return json.dumps(plain, ensure_ascii=False)
