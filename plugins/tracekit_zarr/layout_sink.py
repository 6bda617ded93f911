"""A trace in Zarr v3: full-size arrays, and a root document that says how much of them counts."""

import contextlib
import json
from abc import ABC, abstractmethod
from typing import Any

from numpy.typing import NDArray

from tracekit import (
    ArraySpec,
    Block,
    FormatError,
    Layout,
    Manifest,
    Region,
    Target,
    TargetError,
)
from tracekit_zarr import metadata
from tracekit_zarr.files import GUESTS, Files


class LayoutSink(ABC):
    """All of a sink but reading and writing shards, which a subclass does with its library."""

    files: Files

    def __init__(self, target: Target) -> None:
        self.target = target
        self._compression = metadata.compressor(target.sink_options)
        self._declared: Layout | None = None
        self._root: tuple[bytes, Manifest | None] | None = None
        self._unclaim = self._has_guests = self.is_guest = False
        self._ours: list[bytes] = []
        """The root that this writer started from or last stored, and any that it tried to since."""

    @abstractmethod
    def append(self, block: Block) -> None: ...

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
        text = self.files.get(metadata.FILE)
        if text is None and not set(self.files.names()) - {GUESTS}:
            return None
        if text is None or self._root is None or self._root[0] != text:
            self._root = (text or b"", self._parse(text or b""))
        return self._root[1]

    def declare(self, layout: Layout) -> None:
        if self._declared is None:
            self.files.remove(GUESTS)
            if (committed := self.manifest()) is None:
                self._claim()
            else:
                assert self._root is not None
                self._ours = [self._root[0]]
                self._remove_uncommitted(committed)
            self._declared = committed.layout if committed else Layout(())
        # A path that is new may still hold shards, from a run that died before it committed.
        before, after = _paths(self._declared), _paths(layout)
        for path in before ^ after:
            if "/" not in path or path.split("/")[0] in before & after:
                self.files.remove(path)
        shapes = {array.path: array.shape for array in self._declared.arrays}
        self._declared = layout
        for group in (group for group in layout.groups if group not in before):
            self._put(group, metadata.group_document(layout.attrs))
        for array in (array for array in layout.arrays if array.shape != shapes.get(array.path)):
            self._put(array.path, self.document(array))
            if any(
                new < old for new, old in zip(array.shape, shapes.get(array.path, ()), strict=False)
            ):
                self._remove_shards_outside(array)

    def commit(self, manifest: Manifest) -> None:
        self._check_still_ours()
        self.files.sync()
        self._put_root(metadata.root_document(manifest, self._compression), manifest)

    def finalize(self, manifest: Manifest) -> None:
        self._check_still_ours()
        # Readers that ignore consolidated metadata go by each array's own document.
        for array in manifest.layout.arrays:
            if "draw" in array.dims:
                shape = manifest.shape_of(array)
                self._put(array.path, metadata.array_document(array, shape, self._compression))
        self.commit(manifest)

    def clear(self) -> None:
        self.files.remove(GUESTS)
        self._claim()
        for name in self.files.names():
            # Groups go, whoever added them. Other files stay, and so does another trace.
            node = None if name == metadata.FILE else self.files.get(f"{name}/{metadata.FILE}")
            if node is not None and metadata.MANIFEST_ATTRIBUTE.encode() not in node:
                self.files.remove(name)
        self._declared = Layout(())
        self._compression = metadata.compressor(self.target.sink_options)

    def admit(self, ticket: str) -> None:
        self._has_guests = True
        self.files.put(f"{GUESTS}/{ticket}/ticket", b"admitted")

    def revoke(self, ticket: str) -> None:
        self.files.remove(f"{GUESTS}/{ticket}")

    def join(self, ticket: str) -> None:
        self.is_guest = True
        self.files.fence(f"{GUESTS}/{ticket}/ticket")
        self.files.put(f"{GUESTS}/{ticket}/joined", b"joined")

    def sync(self) -> None:
        self.files.sync()

    def close(self) -> None:
        try:
            with contextlib.suppress(Exception):
                if self._has_guests and not self.files.names(GUESTS):
                    self.files.remove(GUESTS)
            if self._unclaim and self.files.names() == [metadata.FILE]:
                self.files.remove(metadata.FILE)
            with contextlib.suppress(Exception):  # it may be a fault that closes the sink
                self._remove_uncommitted_groups()
        finally:
            self._unclaim, self._has_guests, self._declared = False, False, None
            self.files.close()

    def _parse(self, text: bytes) -> Manifest | None:
        try:
            root = json.loads(text)
            stored = root["attributes"][metadata.MANIFEST_ATTRIBUTE]
        except (ValueError, LookupError, TypeError, RecursionError):
            raise TargetError(
                f"{self.target} is not a tracekit trace, so tracekit will neither read nor "
                "replace it. Check the path."
            ) from None
        if stored is None:
            return None
        manifest = Manifest.from_json(stored)
        try:
            self._compression = metadata.stored_compressor(root)
        except (ValueError, LookupError, TypeError) as error:
            raise FormatError(
                f"The metadata of {self.target} was damaged or rewritten. Read it with xarray, "
                "or restore it from a copy."
            ) from error
        return manifest

    def _check_still_ours(self) -> None:
        """An object store has no locks, but the loser of a race can at least stop."""
        if self.target.scheme and self._ours and self.files.get(metadata.FILE) not in self._ours:
            raise TargetError(
                f"Another writer has replaced {self.target}, or resumed it. "
                "Give each run its own target."
            )

    def _remove_uncommitted_groups(self) -> None:
        """Readers that ignore consolidated metadata would take a half-written one for whole."""
        known = self._root and self._root[1]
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
        text = metadata.encode(document)
        self._ours.append(text)
        self.files.put(metadata.FILE, text)
        self._ours = [text]
        self._root, self._unclaim = (text, manifest), manifest is None
        self.files.sync()

    def _put(self, path: str, document: metadata.Document) -> None:
        self.files.put(f"{path}/{metadata.FILE}", metadata.encode(document))


def _paths(layout: Layout) -> set[str]:
    return {*layout.groups, *(array.path for array in layout.arrays)}
