"""A trace in Zarr v3: full-size arrays, and a root document that says how much of them counts."""

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from tracekit import ArraySpec, Block, FormatError, Layout, Manifest, Piece, Region, Target
from tracekit_zarr import additions, metadata, swap
from tracekit_zarr.additions import Additions
from tracekit_zarr.files import TICKETS, Files
from tracekit_zarr.locks import taken_over
from tracekit_zarr.ownership import Ownership
from tracekit_zarr.root import SPARE_MANIFEST, Root, read_root
from tracekit_zarr.user_data import goes_with_trace, name_taken

if TYPE_CHECKING:
    import xarray as xr


class LayoutSink(ABC):
    """All of a sink but reading and writing shards, which a subclass does with its library."""

    def __init__(self, target: Target, writable: bool) -> None:
        self.target = target
        self._compression = metadata.compressor(target.sink_options)
        self.files = self.open_files(target, writable)
        self._ownership = Ownership(self.files, target)
        self._declared: Layout | None = None
        self._root: Root | None = None
        self._additions: Additions | None = None
        """None until they are read, and again whenever another program has changed the root."""
        self._unclaim = self._has_noted_groups = False

    @staticmethod
    @abstractmethod
    def open_files(target: Target, writable: bool) -> Files: ...

    @abstractmethod
    def write(self, piece: Piece) -> None: ...

    @abstractmethod
    def read(self, array: ArraySpec, region: Region) -> NDArray[Any]: ...

    @property
    def compression(self) -> metadata.Document | None:
        """That of the stored trace, if there is one."""
        if self._root is None:
            self.manifest()
        return self._compression

    def document(self, array: ArraySpec) -> Any:
        """The array at its declared size, whatever its stored document shows to others."""
        return metadata.array_document(array, array.shape, self.compression)

    def manifest(self) -> Manifest | None:
        if (root := read_root(self.files, self.target, self._root)) is not self._root:
            self._root, self._additions = root, None
            if root.manifest is not None:
                self._compression = root.compression
        return root.manifest

    def declare(self, layout: Layout) -> None:
        self._take_over()
        if self._declared is None:
            if (committed := self.manifest()) is None:
                self._claim()
            else:
                self._remove_uncommitted(committed)
            self._declared = committed.layout if committed else Layout(())
        added = self._found_additions()
        before, after = _paths(self._declared), _paths(layout)
        self._require_free(set(layout.groups) - before, self._declared)
        if before and (changing := set(layout.groups) ^ set(self._declared.groups)):
            self._note_groups(changing)
        # A path that is new may still hold shards, from a run that died before it committed.
        for path in before ^ after:
            if "/" not in path or path.split("/")[0] in before & after:
                self.files.remove(path)
                self._additions = None
        shapes = {array.path: array.shape for array in self._declared.arrays}
        self._declared = layout
        for group in (group for group in layout.groups if group not in before):
            self._put(group, metadata.group_document(layout.attrs))
        for array in (array for array in layout.arrays if array.shape != shapes.get(array.path)):
            document = self.document(array)
            is_kept = array.path in before
            self._put(array.path, added.with_attrs(array.path, document) if is_kept else document)
            if any(
                new < old for new, old in zip(array.shape, shapes.get(array.path, ()), strict=False)
            ):
                self._remove_shards_outside(array)

    def append(self, block: Block) -> None:
        # A batch delays its writes, so a second piece for one shard would not see the first.
        shards = {
            (p.array.path, *(a.start // n for a, n in zip(p.region, p.array.shards, strict=True)))
            for p in block
        }
        with self.files.batch() if len(shards) == len(block) else contextlib.nullcontext():
            for piece in block:
                self.write(piece)

    def commit(self, manifest: Manifest) -> None:
        self._take_over()
        root = metadata.root_document(manifest, self._compression)
        root = self._found_additions(manifest.layout).in_root(root, manifest)
        earlier = self._root.manifest if self._root else None
        if earlier and (dropped := set(earlier.layout.groups) - set(manifest.layout.groups)):
            self._note_groups(dropped)
        self.files.sync()
        self.files.put(SPARE_MANIFEST, root["attributes"][metadata.MANIFEST_ATTRIBUTE].encode())
        self.files.sync()
        self._put_root(root, manifest)
        if earlier and manifest.rewinds != earlier.rewinds:
            self._remove_uncommitted(manifest)

    def finalize(self, manifest: Manifest) -> None:
        self._take_over()
        self._additions = None  # zarr-python adds a node without changing the root
        added = self._found_additions(manifest.layout)
        # Readers that ignore consolidated metadata go by each array's own document.
        for array in manifest.layout.arrays:
            if "draw" in array.dims:
                shape = manifest.shape_of(array)
                document = metadata.array_document(array, shape, self._compression)
                self._put(array.path, added.with_attrs(array.path, document))
        for path, node in added.nodes.items():
            if "draw" in (node.get("dimension_names") or ()):
                shown = additions.as_shown(path, node, manifest)
                if shown != node:
                    self._put(path, shown)
        self.commit(manifest)

    def clear(self) -> None:
        self._take_over()
        groups = self._groups_of_trace()
        self._claim()
        for group in groups:
            self.files.remove(group)
        self._declared, self._additions = Layout(()), None
        self._compression = metadata.compressor(self.target.sink_options)

    def close(self) -> None:
        with contextlib.closing(self.files):
            # It may be a fault that closes the sink, or the loss of its ticket.
            with contextlib.suppress(Exception):
                if self._unclaim and set(self.files.names()) <= {metadata.FILE, TICKETS}:
                    self.files.remove(metadata.FILE)
                self._remove_uncommitted_groups()
                self._forget_settled_groups()
            self._unclaim, self._has_noted_groups, self._declared = False, False, None
            with contextlib.suppress(Exception):
                self._ownership.release()

    # For `concurrent_writers`.

    def admit(self, ticket: str) -> None:
        self._ownership.admit(ticket)

    def revoke(self, ticket: str) -> None:
        self._ownership.revoke(ticket)

    def join(self, ticket: str) -> None:
        self._ownership.join(ticket)

    def sync(self) -> None:
        self.files.sync()

    # For `swaps`.

    def replace_with(self, staged: Target) -> None:
        self._take_over()
        old, new = Path(self.target.location), Path(staged.location)
        if kept := set(self.files.names()) - {metadata.FILE, TICKETS, *self._groups_of_trace()}:
            with contextlib.closing(type(self)(staged, True)) as copy:
                manifest = copy.manifest()
                assert manifest is not None
                self._require_free(kept & set(manifest.layout.groups), manifest.layout)
                for name in kept & set(copy.files.names()) - set(manifest.layout.groups):
                    self._require_older_copy(name, set(additions.contents(copy.files, name)))
                swap.link_into(new, (old / name for name in kept - set(copy.files.names())))
                copy.commit(manifest)
        self.files.check_ticket()
        swap.exchange(new, old)

    # For `keeps_additions`.

    def added_groups(self) -> list[str]:
        manifest = self._known_manifest()
        return additions.added_groups(self.files, manifest.layout) if manifest else []

    def added_attrs(self, group: str) -> dict[str, dict[str, Any]]:
        manifest = self._known_manifest()
        return additions.shown_attrs(self.files, manifest.layout, group) if manifest else {}

    def added_variables(self, group: str) -> "xr.Dataset | None":
        manifest = self._known_manifest()
        if not (arrays := manifest and additions.added_arrays(self.files, manifest, group)):
            return None
        from tracekit_zarr.variables import open_variables  # xarray is slow to import

        return open_variables(functools.partial(self.open_files, self.target, False), group, arrays)

    def store_additions(
        self,
        group: str,
        attrs: Mapping[str, Mapping[str, Any]],
        variables: "xr.Dataset | None",
        block_bytes: int,
    ) -> None:
        from tracekit_zarr.variables import write_additions

        self._take_over()
        if group not in ("", *(self._declared or Layout(())).groups):
            names = [] if variables is None else list(variables.variables)
            for name in set(self.files.names(group)) & set(names):  # from an older copy
                self.files.remove(f"{group}/{name}")
        write_additions(self.files, group, attrs, variables, block_bytes)
        self._additions = None

    def _take_over(self) -> None:
        """Before the first change, take the target from any other writer, unless it has moved on.

        What the caller decided rests on the root that it read, so that must still be there.
        """
        if self._ownership.is_taken:
            return
        self._require_same_root()  # a writer that is getting on is not disturbed
        self._ownership.take()
        self._require_same_root()

    def _require_same_root(self) -> None:
        if self._root is not None and self.files.get(metadata.FILE) != self._root.text:
            raise taken_over(self.target)

    def _require_free(self, groups: set[str], layout: Layout) -> None:
        for group in sorted(groups and groups & set(self.files.names())):
            if self.files.is_file(group) or not additions.is_left_over(self.files, group, layout):
                raise name_taken(self.target, group)

    def _require_older_copy(self, group: str, replacement: set[str]) -> None:
        """Refuse to replace a user's group that holds anything which its replacement lacks."""
        if self.files.is_file(group):
            raise name_taken(self.target, group)
        if extra := set(additions.contents(self.files, group)) - replacement:
            raise name_taken(self.target, min(extra))

    def _note_groups(self, groups: set[str]) -> None:
        self._has_noted_groups = True
        additions.store_declared_groups(self.files, groups | additions.declared_groups(self.files))

    def _forget_settled_groups(self) -> None:
        """Keep a note only of the groups that are in the store, but not in its manifest."""
        if self._has_noted_groups and (stored := self.manifest()):
            unsettled = set(self.files.names()) - set(stored.layout.groups)
            noted = additions.declared_groups(self.files)
            additions.store_declared_groups(self.files, noted & unsettled)

    def _known_manifest(self) -> Manifest | None:
        return self.manifest() if self._root is None else self._root.manifest

    def _found_additions(self, layout: Layout | None = None) -> Additions:
        if self._additions is None:
            # A group that the next commit drops is still the trace's until it is declared away.
            layouts = [each for each in (self._declared, layout) if each is not None]
            arrays = tuple({a.path: a for each in layouts for a in each.arrays}.values())
            self._additions = additions.find_additions(
                self.files, Layout(arrays, layouts[-1].attrs)
            )
        return self._additions

    def _groups_of_trace(self) -> list[str]:
        """List the groups that go when the trace does. Other data stay, as does another trace."""
        own = set(self._declared.groups if self._declared else ())
        with contextlib.suppress(FormatError):  # a damaged trace may be replaced too
            if (manifest := self._known_manifest()) is not None:
                own |= set(manifest.layout.groups)
        return [
            name
            for name in self.files.names()
            if name in own
            or (
                goes_with_trace(name)
                and (node := additions.read_node(self.files, name)) is not None
                and metadata.MANIFEST_ATTRIBUTE not in (node.get("attributes") or {})
            )
        ]

    def _remove_uncommitted_groups(self) -> None:
        """Readers that ignore consolidated metadata would take a half-written one for whole."""
        known = self._root and self._root.manifest
        if self._declared and known and set(self._declared.groups) - set(known.layout.groups):
            stored = self.manifest()  # a commit that raised may have landed
            if stored and stored.id == known.id:
                for group in set(self._declared.groups) - set(stored.layout.groups):
                    self.files.remove(group)

    def _remove_uncommitted(self, manifest: Manifest) -> None:
        """What a dead writer left past its commit may be torn, and partial writes read it."""
        for array in (a for a in manifest.layout.arrays if a.role == "draws"):
            self._remove_shards_outside(array, manifest.counts[array.group])

    def _remove_shards_outside(self, array: ArraySpec, counts: tuple[int, ...] = ()) -> None:
        grid = self.document(array)["chunk_grid"]["configuration"]["chunk_shape"]
        for name in (name for name in self.files.names(array.path) if name.startswith("c.")):
            position = name.split(".")[1:]
            inside = all(map(str.isdecimal, position))  # or else a temporary file
            if inside:
                corner = [int(index) * step for index, step in zip(position, grid, strict=False)]
                inside = all(at < size for at, size in zip(corner, array.shape, strict=False))
            if inside and counts:
                inside = corner[1] < max(counts[corner[0] : corner[0] + grid[0]])
            if not inside:
                self.files.remove(f"{array.path}/{name}")

    def _claim(self) -> None:
        self._put_root(metadata.claim_document(), None)

    def _put_root(self, document: metadata.Document, manifest: Manifest | None) -> None:
        self.files.put(metadata.FILE, text := metadata.encode(document))
        self._root, self._unclaim = Root(text, manifest, self._compression), manifest is None
        self.files.sync()

    def _put(self, path: str, document: metadata.Document) -> None:
        additions.write_node(self.files, path, document)


def _paths(layout: Layout) -> set[str]:
    return {*layout.groups, *(array.path for array in layout.arrays)}
