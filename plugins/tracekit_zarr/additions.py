"""Finding the groups, arrays and attributes that other programs have added to a Zarr trace.

Each node's own document is read: the consolidated metadata may be older than an addition.
"""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from tracekit import Layout, Manifest
from tracekit_zarr import metadata
from tracekit_zarr.files import TICKETS, Files
from tracekit_zarr.metadata import Document
from tracekit_zarr.user_data import is_reserved, outgrown_dimension

DECLARED_GROUPS = "posterior/draw/tracekit_groups.json"
"""Names the groups that are being added or dropped, which a kill may leave half written."""


@dataclass(frozen=True)
class Additions:
    """All that was added, by path. The root's path is ""."""

    nodes: Mapping[str, Document] = field(default_factory=dict)
    attrs: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """Those of the trace's own nodes."""

    def with_attrs(self, path: str, document: Document) -> Document:
        """Return the document of one of the trace's own nodes, with the added attributes."""
        return {**document, "attributes": {**document["attributes"], **self.attrs.get(path, {})}}

    def in_root(self, root: Document, manifest: Manifest) -> Document:
        """Return the root document with these additions, in its consolidated metadata too."""
        consolidated = root["consolidated_metadata"]
        nodes = {p: self.with_attrs(p, node) for p, node in consolidated["metadata"].items()}
        nodes |= {path: as_shown(path, node, manifest) for path, node in self.nodes.items()}
        # zarr-python 3.1 loses the nodes of a group unless they are listed together.
        paths = sorted(nodes, key=lambda path: path.split("/")[:-1])
        nodes = {path: nodes[path] for path in paths}
        return {
            **self.with_attrs("", root),
            "consolidated_metadata": {**consolidated, "metadata": nodes},
        }


def find_additions(files: Files, layout: Layout) -> Additions:
    """Read the whole tree of documents."""
    nodes: dict[str, Document] = {}
    attrs = {}
    for group in ("", *layout.groups):
        for name, added in added_attrs(files, layout, group).items():
            attrs[join(group, name)] = added
        nodes |= dict(_added_below(files, layout, group))
    return Additions(nodes, attrs)


def added_groups(files: Files, layout: Layout) -> list[str]:
    """List the added groups, each after its parent."""
    nodes = (node for group in ("", *layout.groups) for node in _added_below(files, layout, group))
    return [path for path, node in nodes if node["node_type"] == "group"]


def added_attrs(files: Files, layout: Layout, group: str) -> dict[str, dict[str, Any]]:
    """Read the attributes that a group, under "", and its arrays have beyond the layout's."""
    own = {"": layout.attrs if group in ("", *layout.groups) else {}}
    own |= {array.name: array.attrs for array in layout.arrays if array.group == group}
    found = {}
    for name, ours in own.items():
        stored = (read_node(files, join(group, name)) or {}).get("attributes") or {}
        added = {
            key: value
            for key, value in stored.items()
            if key != metadata.MANIFEST_ATTRIBUTE and (key not in ours or ours[key] != value)
        }
        if added:
            found[name] = added
    return found


def shown_attrs(files: Files, layout: Layout, group: str) -> dict[str, dict[str, Any]]:
    """As `added_attrs`, without those that xarray writes for its own use."""
    found = added_attrs(files, layout, group)
    for name, attrs in found.items():
        attrs.pop("_FillValue" if name else "coordinates", None)
    return {name: attrs for name, attrs in found.items() if attrs}


def added_arrays(files: Files, manifest: Manifest, group: str) -> dict[str, Document]:
    """Read the documents of the arrays that were added directly to a group, by name."""
    return {
        name: as_shown(join(group, name), node, manifest)
        for name, node in added_children(files, manifest.layout, group)
        if node["node_type"] == "array"
    }


def added_children(files: Files, layout: Layout, group: str) -> Iterator[tuple[str, Document]]:
    """Yield the name and the document of each added node directly in a group."""
    own = {TICKETS, metadata.FILE, *layout.groups} if not group else {metadata.FILE}
    own |= {array.name for array in layout.arrays if array.group == group}
    for name in sorted(set(files.names(group)) - own):
        node = read_node(files, join(group, name))
        if node is None or metadata.MANIFEST_ATTRIBUTE in (node.get("attributes") or {}):
            continue  # some other file, or another trace
        if group or not is_left_over(files, name, layout):
            yield (
                name,
                {key: value for key, value in node.items() if key != "consolidated_metadata"},
            )


def is_left_over(files: Files, group: str, layout: Layout) -> bool:
    """Return whether a folder that is not in the layout is one that a killed writer left.

    A copy that the user made of one of tracekit's groups looks the same, but it is whole, and is
    not among those that were declared.
    """
    is_whole: dict[str, bool] = {}  # for each of tracekit's arrays in the folder
    for name in set(files.names(group)) - {metadata.FILE}:
        node, inside = read_node(files, path := f"{group}/{name}"), files.names(path)
        if node is not None and metadata.is_our_array(node):
            is_whole[name] = _shard_count(node) <= sum(each.startswith("c") for each in inside)
        elif node is not None or not _holds_only_shards(files, path, inside):
            return False
    if is_reserved(group) or group in declared_groups(files):
        return True
    if not is_whole:
        node = read_node(files, group)
        return node is None or (bool(layout.attrs) and node.get("attributes") == layout.attrs)
    return not layout.arrays or not all(is_whole.values())


def declared_groups(files: Files) -> set[str]:
    """Read the names in `DECLARED_GROUPS`."""
    return set(json.loads(files.get(DECLARED_GROUPS) or "[]"))


def store_declared_groups(files: Files, groups: set[str]) -> None:
    """Replace the names in `DECLARED_GROUPS`."""
    if groups:
        files.put(DECLARED_GROUPS, json.dumps(sorted(groups)).encode())
    else:
        files.remove(DECLARED_GROUPS)


def contents(files: Files, path: str) -> Iterator[str]:
    """Yield the paths of all the nodes and other files in a folder, but not of arrays' chunks."""
    if (read_node(files, path) or {}).get("node_type") != "array":
        for name in set(files.names(path)) - {metadata.FILE}:
            yield f"{path}/{name}"
            yield from contents(files, f"{path}/{name}")


def as_shown(path: str, node: Document, manifest: Manifest) -> Document:
    """Return an added array's document with dimensions that xarray can put beside the others."""
    if node["node_type"] != "array":
        return node
    group, _, name = path.rpartition("/")
    axes = (a for a in manifest.layout.arrays if a.group == group and a.dims == (a.name,))
    own_sizes = {axis.name: manifest.shape_of(axis)[0] for axis in axes}
    shape = node.get("shape", ())
    given = node.get("dimension_names") or [None] * len(shape)
    dims = []
    for axis, (dim, size) in enumerate(zip(given, shape, strict=False)):
        fits = own_sizes.get(dim, size) == size
        dims.append((dim if fits else outgrown_dimension(dim, size)) or f"{name}_dim_{axis}")
    return {**node, "dimension_names": dims}


def read_node(files: Files, path: str) -> Document | None:
    """Read the document of a Zarr v3 group or array. Return None if there is none to be had."""
    try:
        node = json.loads(files.get(join(path, metadata.FILE)) or b"")
    except (ValueError, RecursionError):
        return None
    is_node = isinstance(node, dict) and node.get("node_type") in ("group", "array")
    return node if is_node and isinstance(node.get("attributes") or {}, dict) else None


def write_node(files: Files, path: str, document: Document) -> None:
    """Store the document of a group or an array."""
    files.put(join(path, metadata.FILE), metadata.encode(document))


def join(*names: str) -> str:
    """Join the parts of a path, of which the root's is empty."""
    return "/".join(filter(None, names))


def _added_below(files: Files, layout: Layout, group: str) -> Iterator[tuple[str, Document]]:
    for name, node in added_children(files, layout, group):
        yield (path := join(group, name)), node
        if node["node_type"] == "group":
            yield from _added_below(files, layout, path)


def _shard_count(array: Document) -> int:
    sizes = zip(array["shape"], array["chunk_grid"]["configuration"]["chunk_shape"], strict=True)
    return math.prod(math.ceil(size / shard) for size, shard in sizes)


def _holds_only_shards(files: Files, path: str, inside: list[str]) -> bool:
    """Return whether this is a temporary file, or an array's folder that has no document."""
    if path.endswith(".partial"):
        return True
    if not inside:
        return not files.is_file(path)
    return all(name.startswith("c.") or name.endswith(".partial") for name in inside)
