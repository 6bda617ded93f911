"""The groups, variables and attributes that other programs have added to an HDF5 trace."""

import contextlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import h5py
import numpy as np

from tracekit import Layout, Region, TargetError, note_progress, sinkkit
from tracekit_hdf5 import structure
from tracekit_hdf5.paged import PagedFile
from tracekit_hdf5.tracefile import TraceFile

if TYPE_CHECKING:
    import xarray as xr

# These refer to other objects of one file, or number its dimensions.
_LINK_ATTRS = {"DIMENSION_LIST", "REFERENCE_LIST", "_Netcdf4Dimid", "_Netcdf4Coordinates"}
_STRUCTURE_ATTRS = {*_LINK_ATTRS, "CLASS", "NAME", "_NCProperties", structure.FIRST_CHECKSUM}
_XARRAY_ATTRS = {"coordinates", "_FillValue"}


class UnmovableError(TargetError):
    """Something that another program added would not survive the rebuilding of the file."""


class AdditionsReader(ABC):
    """The three methods of `tracekit.EditableSink` that only read, for a local or a remote file."""

    @abstractmethod
    def current_file(self) -> TraceFile | None:
        """Return the file that holds the trace, if there is one."""

    def added_groups(self) -> list[str]:
        """List the added groups, each after its parent."""
        if (trace := self.current_file()) is None:
            return []
        with trace.open_h5() as file:
            nodes = with_descendants(added_nodes(file, trace.layout))
            return [node.name.lstrip("/") for node in nodes if isinstance(node, h5py.Group)]

    def added_attrs(self, group: str) -> dict[str, dict[str, object]]:
        """Read the attributes that a group (under "") and its arrays have beyond the layout's."""
        found: dict[str, dict[str, object]] = {}
        if (trace := self.current_file()) is not None:
            with trace.open_h5() as file:
                for name, (node, keys) in _added_keys(file, trace.layout, group).items():
                    found[name] = {
                        k: _decoded(node.attrs[k]) for k in keys if k not in _XARRAY_ATTRS
                    }
        return {name: attrs for name, attrs in found.items() if attrs}

    def added_variables(self, group: str) -> "xr.Dataset | None":
        """Open the added variables of a group lazily, in a file object of their own."""
        if (trace := self.current_file()) is None:
            return None
        with trace.open_h5() as file:
            added = added_children(file, trace.layout, group)
            if not any(isinstance(node, h5py.Dataset) for node in added):
                return None
        own = [array.name for array in trace.layout.arrays if array.group == group]
        options = {"group": group or None, "drop_variables": own, "phony_dims": "sort"}
        handle = sinkkit.HeapCheckingFile(trace.reopen())
        return sinkkit.open_added_variables(handle, engine="h5netcdf", **options)


def share_growing_draws(trace: TraceFile) -> bool:
    """Return whether variables were added beside draws that other readers do not yet see all of."""
    with trace.open_h5() as file:
        return any(
            added_children(file, trace.layout, array.group)
            for array in trace.layout.arrays
            if array.name == "draw" and file[array.path].shape != array.shape
        )


def added_nodes(file: h5py.File, layout: Layout) -> list[h5py.HLObject]:
    """List what was added directly to the root or to one of the trace's own groups."""
    return [node for group in ("", *layout.groups) for node in added_children(file, layout, group)]


def users_data(file: h5py.File, layout: Layout) -> list[h5py.HLObject]:
    """List the added groups and variables that outlive the trace."""
    added = added_children(file, layout, "")
    return [node for node in added if not sinkkit.belongs_to_run(node.name[1:])]


def added_children(file: h5py.File, layout: Layout, group: str) -> list[h5py.HLObject]:
    """List what was added directly to one group."""
    own = {array.name for array in layout.arrays if array.group == group}
    if not group:
        own = {*structure.own_names(file), *layout.groups}
    node = file.get(group or "/", {})
    return [node[name] for name in node if name not in own and _is_hard_link(node, name)]


def with_descendants(tops: Iterable[h5py.HLObject]) -> list[h5py.HLObject]:
    """List these nodes and all below them, under each of their names, but never round a cycle."""
    nodes = []
    for top in tops:
        found, entered = [top], set()
        for node in found:
            if isinstance(node, h5py.Group) and node.id not in entered:
                entered.add(node.id)
                found += [node[name] for name in node if _is_hard_link(node, name)]
        nodes += found
    return nodes


def copy_attrs_and_links(old: h5py.File, layout: Layout, new: h5py.File) -> None:
    """Copy the attributes and links added to the trace's own nodes, where `new` has them too."""
    for group in ("", *layout.groups):
        for node, keys in _added_keys(old, layout, group).values():
            if node.name in new:
                _copy_attrs(node, keys, new)
                _copy_links(node, new)


def copy_nodes(tops: Iterable[h5py.HLObject], new: h5py.File) -> None:
    """Copy groups and datasets to the same paths in `new`, with their netCDF dimensions.

    HDF5's own copy would leave references and the fill value of text pointing into the old file.
    """
    nodes = with_descendants(top for top in tops if top.parent.name in new)
    copies: dict[object, str] = {}
    for node in nodes:
        if node.id in copies:  # a second hard link to it
            new[node.name] = new[copies[node.id]]
            continue
        copies[node.id] = node.name
        if isinstance(node, h5py.Dataset):
            _refuse_references(node.name, node.dtype)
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


def store(
    path: Path,
    group: str,
    attrs: Mapping[str, Mapping[str, object]],
    variables: "xr.Dataset | None",
    block_bytes: int,
) -> None:
    """Add to a file in place. That is not safe against a crash, so it is for a new copy only."""
    import h5netcdf

    def write_attrs(name: str, added: dict[str, object]) -> None:
        with structure.edit(path) as file:
            if group and group not in file:
                file.create_group(group, track_order=True)
            if (node := file.get(f"/{group}/{name}")) is not None:
                node.attrs.update(added)

    def write_dataset(dataset: "xr.Dataset") -> None:
        wider = {name: {"dtype": "f4"} for name, v in dataset.items() if v.dtype == "f2"}
        with PagedFile(path) as handle:
            dataset.to_netcdf(handle, "a", group=group or None, engine="h5netcdf", encoding=wider)

    def create_array(
        name: str, variable: "xr.Variable[Any, Any]", chunks: tuple[int, ...]
    ) -> Callable[[Region, np.ndarray], None]:
        dtype = structure.netcdf_dtype(variable.dtype)
        with PagedFile(path) as handle, h5netcdf.File(handle, "r+") as file:
            node = file[group] if group else file
            new_dims = {dim: n for dim, n in variable.sizes.items() if dim not in node.dimensions}
            node.dimensions.update(new_dims)
            created = node.create_variable(name, variable.dims, dtype, chunks=chunks)
            created.attrs.update(variable.attrs)
            if variable.dtype == bool:
                created.attrs["dtype"] = "bool"

        def write(region: Region, values: np.ndarray) -> None:
            with structure.edit(path) as file:
                file[f"/{group}/{name}"][region] = values.astype(dtype, copy=False)

        return write

    sinkkit.copy_additions(
        attrs,
        variables,
        block_bytes,
        write_attrs=write_attrs,
        write_dataset=write_dataset,
        create_array=create_array,
        encode_attr=_netcdf_value,
    )


def _added_keys(
    file: h5py.File, layout: Layout, group: str
) -> dict[str, tuple[h5py.HLObject, list[str]]]:
    """Return a group (under "") and the layout's arrays in it, each with its added attributes."""
    own = {"": layout.attrs if group in ("", *layout.groups) else {}}
    own |= {a.name: {**a.attrs, "dtype": "bool"} for a in layout.arrays if a.group == group}
    found = {}
    for name, ours in own.items():
        if (node := file.get(f"/{group}/{name}")) is not None:
            unchanged = {k for k, value in ours.items() if np.array_equal(node.attrs.get(k), value)}
            found[name] = node, [k for k in node.attrs if k not in _STRUCTURE_ATTRS | unchanged]
    return found


def _copy_attrs(node: h5py.HLObject, keys: Iterable[str], new: h5py.File) -> None:
    """Copy these attributes to the node at the same path in `new`."""
    for key in keys:
        old = node.attrs.get_id(key)
        _refuse_references(f"the attribute {key!r} of {node.name}", old.dtype)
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


def _copy_links(node: h5py.HLObject, new: h5py.File) -> None:
    """Copy a group's soft and external links to the group at the same path in `new`."""
    if isinstance(node, h5py.Group):
        for name in node:
            if not _is_hard_link(node, name):
                new[node.name][name] = node.get(name, getlink=True)


def _refuse_references(what: str, dtype: np.dtype) -> None:
    """Raise if this dtype is HDF5's object reference, which would point into the old file."""
    if h5py.check_ref_dtype(dtype):
        raise UnmovableError(
            f"This needs the file rebuilt, which would break the HDF5 references in {what!r}. "
            "Nothing was changed. Remove them, or store paths in their place."
        )


def _is_hard_link(group: h5py.Group, name: str) -> bool:
    """Return whether a name is a real member of a group, rather than a soft or external link."""
    return isinstance(group.get(name, getlink=True), h5py.HardLink)


def _same_dimension(scale: h5py.Dataset, new: h5py.File) -> h5py.Dataset:
    """Find a dimension in `new`. If its length has changed, make one such as `draw_100`."""
    path = scale.name
    if path not in new or new[path].shape != scale.shape:
        path = f"{path}_{len(scale)}"
    return new[path] if path in new else structure.bare_dimension(new, path, len(scale))


def _decoded(value: object) -> object:
    """Return an attribute as netCDF's readers do, to whom a number is an array of one."""
    if isinstance(value, h5py.Empty):
        return ""
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.ravel()[0]
    if isinstance(value, np.ndarray) and value.dtype.kind in "OS":
        return [_decoded(item) for item in value.ravel()]
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value


def _netcdf_value(value: object) -> object:
    """Keep numbers, text and flat lists of either. netCDF holds all else only as JSON text."""
    items = value if isinstance(value, list) else [value]
    kinds = {type(item) for item in items}
    if kinds == {str} or (kinds and kinds <= {int, float} and np.array(items).dtype != object):
        return value
    return json.dumps(value, ensure_ascii=False)
