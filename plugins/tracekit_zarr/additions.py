"""Finding the groups, arrays and attributes that other programs have added to a Zarr trace.

Each node's own document is read: the consolidated metadata may be older than an addition.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from tracekit import Layout, Manifest
from tracekit_zarr import metadata
from tracekit_zarr.files import TICKETS, Files
from tracekit_zarr.metadata import Document
from tracekit_zarr.user_data import outgrown_dimension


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
    """As `added_attrs`, without the one by which xarray knows a group's coordinates."""
    found = added_attrs(files, layout, group)
    found.get("", {}).pop("coordinates", None)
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
    """Return whether tracekit wrote a group that is not in the layout, as one does that is killed.

    Such a group may be incomplete. No other library gives arrays the same keys and checksums.
    """
    if (node := read_node(files, group)) is None or node["node_type"] != "group":
        return False
    names = set(files.names(group)) - {metadata.FILE}
    children = [child for name in names if (child := read_node(files, f"{group}/{name}"))]
    if not children:
        return bool(layout.attrs) and node.get("attributes") == layout.attrs
    return all(map(metadata.is_our_array, children))


def as_shown(path: str, node: Document, manifest: Manifest) -> Document:
    """Return an added array's document with dimensions that xarray can put beside the others."""
    if node["node_type"] != "array":
        return node
    group, _, name = path.rpartition("/")
    shape = node.get("shape", ())
    given = node.get("dimension_names") or [None] * len(shape)
    dims = [dim or f"{name}_dim_{axis}" for axis, dim in enumerate(given)]
    if "draw" in dims and group in manifest.counts:
        axis = dims.index("draw")
        if shape[axis] != min(manifest.counts[group]):
            dims[axis] = outgrown_dimension("draw", shape[axis])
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
