"""The sink: full-size arrays, and a root document that says how much of them counts."""

import json
from typing import Any

import numpy as np
import zarr
from numpy.typing import NDArray
from zarr.storage import StorePath

from tracekit import ArraySpec, Block, InputError, Layout, Manifest, Region, Target, TargetError
from tracekit_zarr import metadata
from tracekit_zarr.folder import Folder
from tracekit_zarr.store import ShardStore


class ZarrSink:
    def __init__(self, target: Target, writable: bool) -> None:
        if target.sink_options or target.storage_options:
            raise InputError(
                "The zarr sink takes no sink_options or storage_options. Leave them out."
            )
        self._target = target
        self._folder = Folder(target, writable)
        self._arrays: dict[tuple[ArraySpec, bool], Any] = {}
        self._declared: set[str] | None = None
        self._root: tuple[bytes, Manifest | None] | None = None
        self._unclaim = False

    def manifest(self) -> Manifest | None:
        text = self._folder.get(metadata.FILE)
        if text is None and not self._folder.names():
            return None
        if text is None or self._root is None or self._root[0] != text:
            try:
                stored = json.loads(text or "")["attributes"][metadata.MANIFEST_ATTRIBUTE]
            except (ValueError, LookupError, TypeError, RecursionError):
                raise TargetError(
                    f"{self._target} is not a tracekit trace, so tracekit will neither read nor "
                    "replace it. Check the path."
                ) from None
            self._root = (text or b"", None if stored is None else Manifest.from_json(stored))
        return self._root[1]

    def declare(self, layout: Layout) -> None:
        if self._declared is None:
            if (committed := self.manifest()) is None:
                self._claim()
            self._declared = _paths(committed.layout) if committed else set()
        # A path that is new may still hold shards, from a run that died before it committed.
        for path in self._declared ^ _paths(layout):
            self._folder.remove(path)
        self._declared = _paths(layout)
        for group in layout.groups:
            self._put(group, metadata.group_document(layout.attrs))
        for array in layout.arrays:
            self._put(array.path, metadata.array_document(array, array.shape))

    def append(self, block: Block) -> None:
        for array, region, values in block:
            self._array(array, reading=False)[region or ...] = values

    def commit(self, manifest: Manifest) -> None:
        self._folder.sync()
        self._put("", metadata.root_document(manifest))
        self._unclaim = False
        self._folder.sync()

    def finalize(self, manifest: Manifest) -> None:
        # Readers that ignore consolidated metadata go by each array's own document.
        for array in manifest.layout.arrays:
            if manifest.shape_of(array) != array.shape:
                self._put(array.path, metadata.array_document(array, manifest.shape_of(array)))
        self.commit(manifest)

    def read(self, array: ArraySpec, region: Region) -> NDArray[Any]:
        return np.asarray(self._array(array, reading=True)[region or ...], array.numpy_dtype)

    def clear(self) -> None:
        self._claim()
        for name in self._folder.names():
            # Groups go, whoever added them. Other files stay, and so does another trace.
            node = self._folder.get(f"{name}/{metadata.FILE}")
            if node is not None and metadata.MANIFEST_ATTRIBUTE.encode() not in node:
                self._folder.remove(name)
        self._declared = set()

    def close(self) -> None:
        try:
            if self._unclaim and self._folder.names() == [metadata.FILE]:
                self._folder.remove(metadata.FILE)
        finally:
            self._unclaim = False
            self._folder.close()

    def _claim(self) -> None:
        self._put("", metadata.claim_document())
        self._folder.sync()
        self._unclaim = True

    def _put(self, path: str, document: metadata.Document) -> None:
        self._folder.put(f"{path}/{metadata.FILE}".lstrip("/"), metadata.encode(document))

    def _array(self, array: ArraySpec, *, reading: bool) -> Any:
        """The array at its declared size, whatever its stored document shows to others."""
        if (array, reading) not in self._arrays:
            path = StorePath(ShardStore(self._folder, strict=reading), array.path)
            document: Any = metadata.array_document(array, array.shape)
            # With every chunk written, one that is missing can only be damage.
            config: Any = {"write_empty_chunks": True, "order": "C"}
            self._arrays[array, reading] = zarr.Array(zarr.AsyncArray(document, path, config))
        return self._arrays[array, reading]


def _paths(layout: Layout) -> set[str]:
    return {*layout.groups, *(array.path for array in layout.arrays)}
