"""Finding the groups, arrays and attributes that other programs have added to a Zarr trace.

Each node's own document is read, because the consolidated metadata may be older than an addition.
"""

import json
import math
from collections.abc import Iterator
from typing import NamedTuple

from tracekit.format.arrays import Layout
from tracekit.format.manifest import Manifest
from tracekit.sinkkit import zarr_metadata as metadata
from tracekit.sinkkit.additions import is_reserved_name
from tracekit.sinkkit.files import PARTIAL, Files
from tracekit.sinkkit.zarr_metadata import MANIFEST_ATTRIBUTE, ZARR_JSON, Document, join, read_node

_PENDING_GROUPS = "posterior/draw/tracekit_groups.json"


class Additions(NamedTuple):
    """The added nodes, and the attributes added to the trace's own nodes, each by path."""

    nodes: dict[str, Document]
    attrs: dict[str, Document]

    def with_attrs(self, path: str, document: Document) -> Document:
        """Return the document of one of the trace's own nodes, with the added attributes."""
        return {**document, "attributes": {**document["attributes"], **self.attrs.get(path, {})}}

    def root_document(self, manifest: Manifest, compression: Document | None) -> Document:
        """Return the root document that commits `manifest` and keeps these additions.

        Its consolidated metadata shows other readers only the committed draws.
        """
        layout = manifest.layout
        shown = [array for array in layout.arrays if array.role != "state"]
        own = {array.group: metadata.group_document(layout.attrs) for array in shown}
        own |= {
            a.path: metadata.array_document(a, manifest.shape_of(a), compression) for a in shown
        }
        nodes = {path: self.with_attrs(path, node) for path, node in own.items()}
        nodes |= {path: with_usable_dims(path, node, manifest) for path, node in self.nodes.items()}
        # zarr-python 3.1 loses the nodes of a group unless they are listed together.
        nodes = {path: nodes[path] for path in sorted(nodes, key=lambda path: path.split("/")[:-1])}
        attrs = {**layout.attrs, MANIFEST_ATTRIBUTE: manifest.to_json()}
        return self.with_attrs("", metadata.consolidated_group(attrs, nodes))


def find_additions(files: Files, layout: Layout) -> Additions:
    """Read every document in the store, and return what is not in `layout`."""
    attrs = {
        join(group, name): added
        for group in ("", *layout.groups)
        for name, added in added_attrs(files, layout, group).items()
    }
    return Additions(dict(added_nodes(files, layout)), attrs)


def added_nodes(files: Files, layout: Layout, *groups: str) -> Iterator[tuple[str, Document]]:
    """Yield the path and document of each added node, after its parent.

    This looks below `groups`, or by default below the root and the layout's groups.
    """
    for group in groups or ("", *layout.groups):
        for name, node in added_children(files, layout, group):
            yield join(group, name), node
            if node["node_type"] == "group":
                yield from added_nodes(files, layout, join(group, name))


def added_children(files: Files, layout: Layout, group: str) -> Iterator[tuple[str, Document]]:
    """Yield the name and the document of each added node that is directly in a group."""
    own = {array.name for array in layout.arrays if array.group == group}
    if not group:
        own |= set(layout.groups)
    for name in sorted(set(files.names(group)) - own - {ZARR_JSON}):
        node = read_node(files, join(group, name))
        if node and not metadata.is_trace_root(node):
            node.pop("consolidated_metadata", None)
            if group or not is_left_over(files, name, layout):
                yield name, node


def added_attrs(files: Files, layout: Layout, group: str) -> dict[str, Document]:
    """Read the attributes that a group (under "") and its arrays have beyond the layout's."""
    own = {"": layout.attrs if group in ("", *layout.groups) else {}}
    own |= {array.name: array.attrs for array in layout.arrays if array.group == group}
    found: dict[str, Document] = {}
    for name, ours in own.items():
        for key, value in (read_node(files, join(group, name)).get("attributes") or {}).items():
            if key != MANIFEST_ATTRIBUTE and (key not in ours or ours[key] != value):
                found.setdefault(name, {})[key] = value
    return found


def is_left_over(files: Files, group: str, layout: Layout) -> bool:
    """Return whether a folder that is not in the layout is one that a killed writer left.

    A user's copy of one of tracekit's groups looks the same, except that it has all its shards
    and is not among the pending groups.
    """
    is_whole = []  # for each of tracekit's arrays in the folder
    for name in set(files.names(group)) - {ZARR_JSON}:
        path = f"{group}/{name}"
        node, inside = read_node(files, path), files.names(path)
        if metadata.is_our_array(node):
            is_whole.append(_shard_count(node) <= sum(each.startswith("c") for each in inside))
        elif node or not _holds_only_shards(files, path, inside):
            return False
    if is_reserved_name(group) or group in read_pending_groups(files):
        return True
    if not is_whole:
        node = read_node(files, group)
        return not node or (bool(layout.attrs) and node.get("attributes") == layout.attrs)
    return not layout.arrays or not all(is_whole)


def read_pending_groups(files: Files) -> set[str]:
    """Return the groups that are being added or dropped, which a kill may leave half written."""
    return set(json.loads(files.get(_PENDING_GROUPS) or "[]"))


def write_pending_groups(files: Files, groups: set[str]) -> None:
    """Replace the record of the pending groups."""
    if groups:
        files.put(_PENDING_GROUPS, json.dumps(sorted(groups)).encode())
    else:
        files.remove(_PENDING_GROUPS)


def paths_below(files: Files, path: str) -> Iterator[str]:
    """Yield the paths of all the nodes and other files in a folder, but not of arrays' chunks."""
    if read_node(files, path).get("node_type") != "array":
        for name in set(files.names(path)) - {ZARR_JSON}:
            yield f"{path}/{name}"
            yield from paths_below(files, f"{path}/{name}")


def with_usable_dims(path: str, node: Document, manifest: Manifest) -> Document:
    """Return an added node's document, with dimensions that xarray can put beside the trace's.

    An unnamed dimension gets a name. One whose length is no longer the trace's, such as `draw`
    after a run of 100 draws was extended, becomes `draw_100`.
    """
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
        dims.append((dim or f"{name}_dim_{axis}") if fits else f"{dim}_{size}")
    return {**node, "dimension_names": dims}


def _shard_count(array: Document) -> int:
    """Return the number of shards that an array has when all of it is written."""
    sizes = zip(array["shape"], array["chunk_grid"]["configuration"]["chunk_shape"], strict=True)
    return math.prod(math.ceil(size / shard) for size, shard in sizes)


def _holds_only_shards(files: Files, path: str, inside: list[str]) -> bool:
    """Return whether this is a temporary file, or an array's folder that has no document."""
    if path.endswith(PARTIAL):
        return True
    if not inside:
        return not files.is_file(path)
    return all(name.startswith("c.") or name.endswith(PARTIAL) for name in inside)
