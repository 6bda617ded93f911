"""A Zarr store as a tree of nodes.

It is read node by node: consolidated metadata may be stale, and an odd array must not hide others.
"""

import asyncio
import base64
import contextlib
import json
import posixpath
import struct
from collections.abc import Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from numpy.typing import NDArray
from zarr.api.asynchronous import open_array
from zarr.buffer import default_buffer_prototype
from zarr.storage import FsspecStore, LocalStore, ZipStore

from tracekit.format.arrays import Region
from tracekit.read.importers.nodes import OUR_MARK, Array, Group, Tree
from tracekit.target import Target


@contextlib.contextmanager
def zarr_tree(target: Target, fs: Any, root: str) -> Iterator[Tree]:
    """`fs` has the store's files under `root`."""
    with contextlib.closing(_Store(target, fs, root)) as store:
        attrs = store.attrs_of("")
        if attrs is None or OUR_MARK in attrs or store.attrs_of("posterior") is None:
            yield {}
        else:
            yield {"": Group(attrs), **dict(store.groups())}


class _Store:
    """On a loop of its own: each thread of zarr-python's pool would keep what it has freed."""

    def __init__(self, target: Target, fs: Any, root: str) -> None:
        self._fs, self._root = fs, root
        self._loop, self._runner = asyncio.new_event_loop(), ThreadPoolExecutor(1, "tracekit-zarr")
        self._loop.set_default_executor(ThreadPoolExecutor(1, "tracekit-decode"))
        self._store: Any
        if target.scheme:
            options = {**target.storage_options, "skip_instance_cache": True}
            self._store = FsspecStore.from_url(target.location, options, read_only=True)
        elif fs.protocol == "zip":
            self._store = self._run(ZipStore.open(target.location, mode="r"))
        else:
            self._store = LocalStore(target.location, read_only=True)

    def close(self) -> None:
        self._store.close()
        self._runner.shutdown(wait=False)
        if not self._loop.is_running():
            self._loop.close()

    def attrs_of(self, path: str) -> dict[str, Any] | None:
        """None if it is not a group."""
        node = self._document(path, "zarr.json", ".zgroup")
        if not isinstance(node, dict) or node.get("node_type", "group") != "group":
            return None
        return dict(node.get("attributes") or self._document(path, ".zattrs") or {})

    def groups(self) -> Iterator[tuple[str, Group]]:
        for group in self._children(""):
            if (attrs := self.attrs_of(group)) is not None:
                arrays = {
                    name: self._array(path, node)
                    for name in self._children(group)
                    if (node := self._document(path := f"{group}/{name}", "zarr.json", ".zarray"))
                }
                yield group, Group(attrs, arrays)

    def _run(self, call: Coroutine[Any, Any, Any]) -> Any:
        return self._runner.submit(self._loop.run_until_complete, call).result()

    def _document(self, path: str, *names: str) -> Any:
        for name in names:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError, KeyError, ValueError):
                return json.loads(self._fs.cat_file(posixpath.join(self._root, path, name)))
        return None

    def _children(self, path: str) -> list[str]:
        found = self._fs.ls(posixpath.join(self._root, path), detail=True)
        folders = (entry["name"].rstrip("/") for entry in found if entry["type"] == "directory")
        return sorted(map(posixpath.basename, folders))

    def _array(self, path: str, node: Any) -> Array | None:
        if "pickle" in json.dumps([node.get(k) for k in ("codecs", "filters", "compressor")]):
            return None
        try:
            array = self._run(
                open_array(store=self._store, path=path, zarr_format=node["zarr_format"], mode="r")
            )
        except (ValueError, LookupError, TypeError):
            return None
        attrs, name = dict(array.attrs), posixpath.basename(path)
        dims = node.get("dimension_names") or attrs.pop("_ARRAY_DIMENSIONS", [None] * array.ndim)
        dims = tuple(dim or f"{name}_dim_{i}" for i, dim in enumerate(dims))

        if isinstance(fill := attrs.pop("_FillValue", None), str):  # how xarray writes a float
            with contextlib.suppress(ValueError, struct.error):
                (attrs["_FillValue"],) = struct.unpack("<d", base64.b64decode(fill))
        elif fill is not None and array.dtype.kind in "iuf":
            attrs["_FillValue"] = fill
        elif node["zarr_format"] == 2 and array.dtype.kind == "f" and node["fill_value"]:
            attrs["_FillValue"] = float(node["fill_value"])

        def read_into(region: Region, out: NDArray[Any]) -> None:
            if region and out.dtype.kind in "biufc":  # in place, which saves a copy of the chunk
                buffer = default_buffer_prototype().nd_buffer.from_numpy_array(out)
                self._run(array.get_orthogonal_selection(region, out=buffer))
            else:
                out[...] = self._run(array.getitem(region))

        def has_chunk(tile: tuple[int, ...]) -> bool:
            key = posixpath.join(self._root, path, array.metadata.encode_chunk_key(tile))
            return bool(array.shards or self._fs.exists(key))

        return Array(dims, array.shape, array.dtype, array.chunks, attrs, read_into, has_chunk)
