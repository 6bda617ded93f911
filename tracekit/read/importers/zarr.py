"""Opening a Zarr store, of version 2 or 3, as a tree.

It is read node by node: consolidated metadata may be stale, and an odd array must not hide others.
"""

import asyncio
import base64
import contextlib
import json
import posixpath
import struct
import zipfile
from collections.abc import Awaitable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, TypeVar

import fsspec
import numpy as np

from tracekit.format.arrays import Region, split_region
from tracekit.read.importers.interface import MANIFEST_KEY, Array, Group, Tree
from tracekit.target import Target

if TYPE_CHECKING:
    from zarr.abc.store import Store

T = TypeVar("T")


@contextlib.contextmanager
def open_tree(target: Target, fs: fsspec.AbstractFileSystem, path: str) -> Iterator[Tree | None]:
    """Yield the groups of another library's Zarr folder or local zip, or None if it is not one."""
    is_zip = not target.scheme and fs.isfile(path) and zipfile.is_zipfile(path)
    if not is_zip and not fs.isdir(path):
        yield None
        return
    with contextlib.ExitStack() as stack:
        if is_zip:
            fs = stack.enter_context(contextlib.closing(fsspec.filesystem("zip", fo=path)))
            path = ""
        reader = stack.enter_context(contextlib.closing(_Reader(target, fs, path.rstrip("/"))))
        attrs = reader.group_attrs("")
        if attrs is None or MANIFEST_KEY in attrs or reader.group_attrs("posterior") is None:
            yield None
        else:
            yield {"": Group(attrs), **dict(reader.groups())}


class _Reader:
    """Reads a store whose files are under `root`: metadata with `fs`, values with zarr-python.

    It has its own event loop, because each thread of zarr-python's pool would keep what it frees.
    """

    def __init__(self, target: Target, fs: fsspec.AbstractFileSystem, root: str) -> None:
        from zarr.storage import FsspecStore, LocalStore, ZipStore

        self._fs, self._root = fs, root
        self._loop, self._runner = asyncio.new_event_loop(), ThreadPoolExecutor(1, "tracekit-zarr")
        self._loop.set_default_executor(ThreadPoolExecutor(1, "tracekit-decode"))
        self._store: Store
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

    def group_attrs(self, path: str) -> dict[str, object] | None:
        """Return a group's attributes, or None if there is no group at this path."""
        node = self._read_json(path, "zarr.json", ".zgroup")
        if not isinstance(node, dict) or node.get("node_type", "group") != "group":
            return None
        return dict(node.get("attributes") or self._read_json(path, ".zattrs") or {})

    def groups(self) -> Iterator[tuple[str, Group]]:
        """Yield each group below the root, with its name."""
        for group in self._folders(""):
            if (attrs := self.group_attrs(group)) is None:
                continue
            arrays = {}
            for name in self._folders(group):
                if node := self._read_json(f"{group}/{name}", "zarr.json", ".zarray"):
                    arrays[name] = self._array(f"{group}/{name}", node)
            yield group, Group(attrs, arrays)

    def _run(self, call: Awaitable[T]) -> T:
        return self._runner.submit(self._loop.run_until_complete, call).result()

    def _read_json(self, path: str, *names: str) -> Any:
        """Return the first of these files that exists and is JSON, or None."""
        for name in names:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError, KeyError, ValueError):
                return json.loads(self._fs.cat_file(posixpath.join(self._root, path, name)))
        return None

    def _folders(self, path: str) -> list[str]:
        found = self._fs.ls(posixpath.join(self._root, path), detail=True)
        folders = (entry["name"].rstrip("/") for entry in found if entry["type"] == "directory")
        return sorted(map(posixpath.basename, folders))

    def _array(self, path: str, node: dict[str, Any]) -> Array | None:
        """Open the array with this metadata. Return None for a pickle, or one that is invalid."""
        from zarr.api.asynchronous import open_array
        from zarr.buffer import default_buffer_prototype

        if "pickle" in json.dumps([node.get(k) for k in ("codecs", "filters", "compressor")]):
            return None
        try:
            array = self._run(
                open_array(store=self._store, path=path, zarr_format=node["zarr_format"], mode="r")
            )
        except (ValueError, LookupError, TypeError):
            return None
        attrs: dict[str, Any] = dict(array.attrs)
        dims = node.get("dimension_names") or attrs.pop("_ARRAY_DIMENSIONS", [None] * array.ndim)
        dims = tuple(dim or f"{posixpath.basename(path)}_dim_{i}" for i, dim in enumerate(dims))

        if isinstance(fill := attrs.pop("_FillValue", None), str):  # how xarray writes a float
            with contextlib.suppress(ValueError, struct.error):
                (attrs["_FillValue"],) = struct.unpack("<d", base64.b64decode(fill))
        elif fill is not None and array.dtype.kind in "iuf":
            attrs["_FillValue"] = fill
        elif node["zarr_format"] == 2 and array.dtype.kind == "f" and node["fill_value"]:
            attrs["_FillValue"] = float(node["fill_value"])

        def read_into(region: Region, out: np.ndarray) -> None:
            if region and out.dtype.kind in "biufc":  # in place, which saves a copy of the chunk
                buffer = default_buffer_prototype().nd_buffer.from_numpy_array(out)
                self._run(array.get_orthogonal_selection(region, out=buffer))
            else:
                out[...] = self._run(array.getitem(region))

        def has_chunk(position: tuple[int, ...]) -> bool:
            key = posixpath.join(self._root, path, array.metadata.encode_chunk_key(position))
            return bool(array.shards or self._fs.exists(key))

        def files(region: Region) -> list[str]:
            if self._fs.protocol == "zip":
                return [""]
            tiles = (part.tile for part in split_region(region, array.shards or array.chunks))
            keys = ["zarr.json", ".zarray", *map(array.metadata.encode_chunk_key, tiles)]
            return [f"{path}/{key}" for key in keys]

        shape, chunks = array.shape, array.chunks
        return Array(dims, shape, array.dtype, chunks, attrs, read_into, has_chunk, files)
