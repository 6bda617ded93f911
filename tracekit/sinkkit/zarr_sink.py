"""A trace in Zarr v3: full-size arrays, and a root document that says how much of them counts."""

import contextlib
import functools
import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tracekit.errors import FormatError, ManifestError
from tracekit.format.arrays import ArraySpec, Block, Layout, Piece, Region
from tracekit.format.manifest import Manifest
from tracekit.sinkkit import additions, disk, zarr_additions
from tracekit.sinkkit import zarr_metadata as metadata
from tracekit.sinkkit.files import Files
from tracekit.sinkkit.zarr_metadata import ZARR_JSON, Document, read_node, write_node
from tracekit.target import Target

if TYPE_CHECKING:
    import xarray as xr


class ZarrLayoutSink(ABC):
    """A complete sink that stores tracekit's Zarr v3 layout in any `Files`.

    A subclass implements `open_files`. It may override `write_piece` and `read` to encode shards
    with another library than zarr-python. The class implements `TraceSink`, `ConcurrentSink`,
    `EditableSink` and, for local folders, `SwappingSink`.
    """

    target: Target
    files: Files
    """What `open_files` returned. Write through it, so that the writer's ticket is checked."""

    def __init__(self, target: Target, writable: bool) -> None:
        self.target = target
        self._compression = metadata.compression_codec(target.sink_options)
        self.files = self.open_files(target, writable)
        self._declared: Layout | None = None
        self._root: metadata.Root | None = None
        # None until they are read, and again whenever another program has changed the root.
        self._additions: zarr_additions.Additions | None = None
        self._has_only_claimed = self._has_pending_groups = False

    # For subclasses.

    @staticmethod
    @abstractmethod
    def open_files(target: Target, writable: bool) -> Files:
        """Return the files at a target."""

    def write_piece(self, piece: Piece) -> None:
        """Store one piece, keeping the rest of its shard."""
        from tracekit.sinkkit.zarr_python import open_array

        array, region, values = piece
        stored = open_array(self.files, array.path, self.array_metadata(array), strict=False)
        stored[region or ...] = values

    def read(self, array: ArraySpec, region: Region) -> np.ndarray:
        """Return one region, and raise if a shard is missing or fails its checksum."""
        from tracekit.sinkkit.zarr_python import open_array

        stored = open_array(self.files, array.path, self.array_metadata(array), strict=True)
        return np.asarray(stored[region or ...], array.numpy_dtype)

    @property
    def compression(self) -> Document | None:
        """The stored trace's compression codec, or for a new trace that of `sink_options`."""
        self._known_manifest()
        return self._compression

    def array_metadata(self, array: ArraySpec) -> Document:
        """Return an array's `zarr.json` at its declared shape, whatever other readers are shown."""
        return metadata.array_document(array, array.shape, self.compression)

    @staticmethod
    def open_with_xarray(target: Target) -> "xr.DataTree":
        """Open a trace with xarray alone. Use it as `SinkInfo.plain_reader`."""
        import xarray as xr

        options = dict(target.storage_options) or None
        return xr.open_datatree(target.location, engine="zarr", storage_options=options)

    # TraceSink.

    def manifest(self) -> Manifest | None:
        """Read the last committed manifest from the root document."""
        if (root := metadata.read_root(self.files, self.target, self._root)) is not self._root:
            self._root, self._additions = root, None
            if root.manifest is not None:
                self._compression = root.compression
        if root.damage is not None:
            raise root.damage
        return root.manifest

    def declare(self, layout: Layout) -> None:
        """Write the documents of new and resized arrays, and remove what `layout` lacks."""
        self._take_over()
        if self._declared is None:
            if (committed := self.manifest()) is None:
                self._claim()
            else:
                self._remove_uncommitted_shards(committed)
            self._declared = committed.layout if committed else Layout(())
        added = self._find_additions()
        before, after = _paths(self._declared), _paths(layout)
        self._require_free(set(layout.groups) - before, self._declared)
        if before:
            self._mark_pending(set(layout.groups) ^ set(self._declared.groups))
        # A path that is new may still hold shards, from a run that died before it committed.
        for path in before ^ after:
            if "/" not in path or path.split("/")[0] in before & after:
                self.files.remove(path)
                self._additions = None
        old_shapes = {array.path: array.shape for array in self._declared.arrays}
        self._declared = layout
        with self.files.batch():
            for group in (group for group in layout.groups if group not in before):
                write_node(self.files, group, metadata.group_document(layout.attrs))
            for array in (array for array in layout.arrays if array.path not in old_shapes):
                write_node(self.files, array.path, self.array_metadata(array))
        for array in layout.arrays:
            if array.shape != (old_shape := old_shapes.get(array.path, array.shape)):
                document = added.with_attrs(array.path, self.array_metadata(array))
                write_node(self.files, array.path, document)
                if any(new < old for new, old in zip(array.shape, old_shape, strict=False)):
                    self._remove_shards_outside(array)

    def append(self, block: Block) -> None:
        """Store each piece with `write_piece`."""
        # A batch delays its writes, so a second piece for one shard would not see the first.
        shards = {
            (p.array.path, *(a.start // n for a, n in zip(p.region, p.array.shards, strict=True)))
            for p in block
        }
        # The next writer removes new shards of draws. It reads no state that was not committed.
        batch = self.files.batch(may_tear=all(p.array.role in ("draws", "state") for p in block))
        with batch if len(shards) == len(block) else contextlib.nullcontext():
            for piece in block:
                self.write_piece(piece)

    def commit(self, manifest: Manifest) -> None:
        """Make the shards durable, then replace the root document, and then the spare manifest."""
        self._take_over()
        root = self._find_additions(manifest.layout).root_document(manifest, self._compression)
        earlier = self._root.manifest if self._root else None
        if earlier:
            self._mark_pending(set(earlier.layout.groups) - set(manifest.layout.groups))
        self.files.sync()
        self._write_root(root, manifest)
        text = root["attributes"][metadata.MANIFEST_ATTRIBUTE]
        self.files.put(metadata.SPARE_MANIFEST, text.encode())
        self.files.sync()
        if earlier and manifest.rewinds != earlier.rewinds:
            self._remove_uncommitted_shards(manifest)

    def finalize(self, manifest: Manifest) -> None:
        """Correct each array's own document, for readers that ignore the root's, and commit."""
        self._take_over()
        self._additions = None  # zarr-python adds a node without changing the root
        added = self._find_additions(manifest.layout)
        for array in manifest.layout.arrays:
            if "draw" in array.dims:
                node = metadata.array_document(array, manifest.shape_of(array), self._compression)
                write_node(self.files, array.path, added.with_attrs(array.path, node))
        for path, node in added.nodes.items():
            has_draws = "draw" in (node.get("dimension_names") or ())
            if has_draws and (new := zarr_additions.with_usable_dims(path, node, manifest)) != node:
                write_node(self.files, path, new)
        self.commit(manifest)

    def clear(self) -> None:
        """Remove the manifest, and then the groups that belong to the run."""
        self._take_over()
        groups = self._groups_of_run()
        if self.target.replaces is not None:  # nothing in such a place is the user's own
            groups = sorted(set(self.files.names()) - {ZARR_JSON})
        if "posterior" in groups:
            self.files.remove(metadata.SPARE_MANIFEST)
        self._claim()
        for group in groups:
            self.files.remove(group)
        self._declared, self._additions = Layout(()), None
        self._compression = metadata.compression_codec(self.target.sink_options)

    def close(self) -> None:
        """Remove what was declared but never committed, and close the files."""
        # A fault of the store, or the loss of the ticket, may be the reason for closing, and must
        # not be hidden by a second error. The next writer removes whatever is left.
        with contextlib.closing(self.files), contextlib.suppress(Exception):
            if self._has_only_claimed and set(self.files.names()) <= {ZARR_JSON}:
                self.files.remove(ZARR_JSON)
            self._remove_uncommitted_groups()
            if self._has_pending_groups and (stored := self.manifest()):
                unlisted = set(self.files.names()) - set(stored.layout.groups)
                pending = zarr_additions.read_pending_groups(self.files)
                zarr_additions.write_pending_groups(self.files, pending & unlisted)
        self._has_only_claimed = self._has_pending_groups = False
        self._declared = None

    # ConcurrentSink.

    def admit(self, ticket: str) -> None:
        """Let a guest join with this ticket."""
        self.files.admit(ticket)

    def revoke(self, ticket: str) -> None:
        """Stop a guest from writing."""
        self.files.revoke(ticket)

    def join(self, ticket: str) -> None:
        """Become the guest with this ticket."""
        self.files.join(ticket)

    def sync(self) -> None:
        """Make a guest's appends durable."""
        self.files.sync()

    # SwappingSink.

    def replace_with(self, staged: Target) -> None:
        """Link what is not part of the run into the folder `staged`, and swap the two folders."""
        self._take_over()
        old, new = Path(self.target.location), Path(staged.location)
        kept = set(self.files.names()) - {ZARR_JSON, *self._groups_of_run()}
        record = Path(f"{new}.linked")  # An earlier attempt's links may be partial, or stale.
        if kept or record.exists():
            with contextlib.closing(type(self)(staged, True)) as copy:
                for name in json.loads(record.read_bytes() or b"[]") if record.exists() else ():
                    copy.files.remove(name)
                manifest = copy.manifest()
                assert manifest is not None
                self._require_free(kept & set(manifest.layout.groups), manifest.layout)
                for name in kept & set(copy.files.names()) - set(manifest.layout.groups):
                    self._require_nothing_lost(name, copy.files)
                names = sorted(kept - set(copy.files.names()))
                record.write_text(json.dumps(names))
                for path in (record, record.parent):
                    disk.fsync_path(path)
                disk.link_into(new, (old / name for name in names))
                copy.commit(manifest)
        self.files.check_ticket()
        disk.swap_folders(new, old)
        record.unlink(missing_ok=True)

    # EditableSink.

    def added_groups(self) -> list[str]:
        """List the groups that other programs have added, each after its parent."""
        manifest = self._known_manifest()
        nodes = zarr_additions.added_nodes(self.files, manifest.layout) if manifest else ()
        return [path for path, node in nodes if node["node_type"] == "group"]

    def added_attrs(self, group: str) -> dict[str, Document]:
        """Return the added attributes, without those that xarray writes for its own use."""
        manifest = self._known_manifest()
        found = zarr_additions.added_attrs(self.files, manifest.layout, group) if manifest else {}
        for name, attrs in found.items():
            attrs.pop("_FillValue" if name else "coordinates", None)
        return {name: attrs for name, attrs in found.items() if attrs}

    def added_variables(self, group: str) -> "xr.Dataset | None":
        """Open the arrays that other programs have added to a group, lazily."""
        if (manifest := self._known_manifest()) is None:
            return None
        arrays = {
            name: zarr_additions.with_usable_dims(metadata.join(group, name), node, manifest)
            for name, node in zarr_additions.added_children(self.files, manifest.layout, group)
            if node["node_type"] == "array"
        }
        if not arrays:
            return None
        from tracekit.sinkkit.zarr_python import NodeStore

        attrs = read_node(self.files, group).get("attributes") or {}
        reopen = functools.partial(self.open_files, self.target, False)  # it outlives this sink
        store = NodeStore(reopen, group, metadata.consolidated_group(attrs, arrays))
        return additions.open_added_variables(store, engine="zarr", consolidated=True)

    def store_additions(
        self,
        group: str,
        attrs: Mapping[str, Mapping[str, object]],
        variables: "xr.Dataset | None",
        block_bytes: int,
    ) -> None:
        """Add attributes to a group (under "") and to its arrays, and add variables to it."""
        from tracekit.sinkkit.zarr_python import NodeStore, create_array

        def write_attrs(name: str, added: dict[str, object]) -> None:
            node = read_node(self.files, path := metadata.join(group, name))
            if node or not name:
                node = node or metadata.group_document({})
                node["attributes"] = {**node.get("attributes", {}), **added}
                write_node(self.files, path, node)

        self._take_over()
        if variables is not None and group not in ("", *(self._declared or Layout(())).groups):
            for name in set(self.files.names(group)) & set(variables.variables):
                self.files.remove(f"{group}/{name}")  # it is from an older copy
        # xarray would replace the group's attributes, so it is shown a stand-in for its document.
        store = NodeStore(lambda: self.files, group, metadata.group_document({}))
        additions.copy_additions(
            attrs,
            variables,
            block_bytes,
            write_attrs=write_attrs,
            write_dataset=lambda dataset: dataset.to_zarr(store, mode="a", consolidated=False),
            create_array=functools.partial(create_array, store),
        )
        self._additions = None

    def _take_over(self) -> None:
        """Take the target from any other writer, before this sink's first change."""
        root = self._root
        self.files.take_over(lambda: root is None or self.files.get(ZARR_JSON) == root.text)

    def _require_free(self, groups: set[str], layout: Layout) -> None:
        """Raise if any of these names is taken by something that the user added."""
        files = self.files
        for name in sorted(groups & set(files.names())) if groups else ():
            if files.is_file(name) or not zarr_additions.is_left_over(files, name, layout):
                raise additions.name_taken_error(self.target, name)

    def _require_nothing_lost(self, group: str, replacement: Files) -> None:
        """Raise if a user's group holds anything that the same group in `replacement` lacks."""
        if self.files.is_file(group):
            raise additions.name_taken_error(self.target, group)
        paths = set(zarr_additions.paths_below(self.files, group))
        if lost := paths - set(zarr_additions.paths_below(replacement, group)):
            raise additions.name_taken_error(self.target, min(lost))

    def _mark_pending(self, groups: set[str]) -> None:
        """Record that these groups are about to be added or dropped. `close` tidies the record."""
        if groups:
            self._has_pending_groups = True
            pending = zarr_additions.read_pending_groups(self.files)
            zarr_additions.write_pending_groups(self.files, pending | groups)
            self.files.sync()  # or a power cut could leave a group that seems to be the user's

    def _known_manifest(self) -> Manifest | None:
        """Return the manifest that was last read or written, and read it only if there is none."""
        if self._root is None:
            with contextlib.suppress(ManifestError):  # a salvage reads by the spare one
                self.manifest()
        return self._root.manifest if self._root else None

    def _find_additions(self, layout: Layout | None = None) -> zarr_additions.Additions:
        """Return what is in neither the declared layout nor `layout`."""
        if self._additions is None:
            # A group that the next commit drops is still the trace's until it is declared away.
            layouts = [each for each in (self._declared, layout) if each is not None]
            arrays = tuple({a.path: a for each in layouts for a in each.arrays}.values())
            both = Layout(arrays, layouts[-1].attrs)
            self._additions = zarr_additions.find_additions(self.files, both)
        return self._additions

    def _groups_of_run(self) -> list[str]:
        """List the groups that go when the trace does. Other data stay, as does another trace."""
        own = set(self._declared.groups if self._declared else ())
        with contextlib.suppress(FormatError):  # a damaged trace may be replaced too
            if (manifest := self._known_manifest()) is not None:
                own |= set(manifest.layout.groups)

        def was_added_to_run(name: str) -> bool:
            node = read_node(self.files, name) if additions.belongs_to_run(name) else {}
            return bool(node) and not metadata.is_trace_root(node)

        return [name for name in self.files.names() if name in own or was_added_to_run(name)]

    def _remove_uncommitted_groups(self) -> None:
        """Remove half-written groups, which readers that ignore the root would take for whole."""
        known = self._root.manifest if self._root else None
        if self._declared and known and set(self._declared.groups) - set(known.layout.groups):
            stored = self.manifest()  # a commit that raised may have landed
            if stored and stored.id == known.id:
                for group in set(self._declared.groups) - set(stored.layout.groups):
                    self.files.remove(group)

    def _remove_uncommitted_shards(self, manifest: Manifest) -> None:
        """Remove the shards past the commit: they may be torn, and a partial write reads them."""
        for array in manifest.layout.arrays:
            if array.role == "draws":
                self._remove_shards_outside(array, manifest.counts[array.group])

    def _remove_shards_outside(self, array: ArraySpec, counts: tuple[int, ...] = ()) -> None:
        """Remove temporary files, and shards that are outside the array or past these counts."""
        grid = self.array_metadata(array)["chunk_grid"]["configuration"]["chunk_shape"]

        def is_inside(position: list[str]) -> bool:
            if not all(map(str.isdecimal, position)):
                return False
            corner = [int(index) * step for index, step in zip(position, grid, strict=False)]
            if any(at >= size for at, size in zip(corner, array.shape, strict=False)):
                return False
            return not counts or corner[1] < max(counts[corner[0] : corner[0] + grid[0]])

        for name in self.files.names(array.path):
            if name.startswith("c.") and not is_inside(name.split(".")[1:]):
                self.files.remove(f"{array.path}/{name}")

    def _claim(self) -> None:
        """Write a root with no manifest, which marks what is in the folder as ours to remove."""
        self._write_root(metadata.group_document({metadata.MANIFEST_ATTRIBUTE: None}), None)

    def _write_root(self, document: Document, manifest: Manifest | None) -> None:
        self.files.put(ZARR_JSON, text := metadata.encode(document))
        self._root = metadata.Root(text, manifest, self._compression)
        self._has_only_claimed = manifest is None
        self.files.sync()


def _paths(layout: Layout) -> set[str]:
    """Return the paths of a layout's groups and arrays."""
    return {*layout.groups, *(array.path for array in layout.arrays)}
