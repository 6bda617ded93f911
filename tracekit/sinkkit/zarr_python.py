"""Reading and writing `Files` through zarr-python, which is slow to import and so is kept here."""

from collections.abc import AsyncIterator, Callable, Iterable
from typing import TYPE_CHECKING, Any

import zarr
from zarr.abc.buffer import Buffer, BufferPrototype
from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, Store
from zarr.storage import StorePath

from tracekit.sinkkit.additions import WriteRegion
from tracekit.sinkkit.files import Files
from tracekit.sinkkit.zarr_metadata import ZARR_JSON, Document, encode, join

if TYPE_CHECKING:
    import xarray as xr


def open_array(files: Files, path: str, document: Any, *, strict: bool) -> "zarr.Array[Any]":
    """Open an array as `document` describes it. With `strict`, a missing shard is an error."""
    # With every chunk written, one that is missing can only be damage.
    config: Any = {"write_empty_chunks": True, "order": "C"}
    store = NodeStore(lambda: files, path, document, strict)
    return zarr.Array(zarr.AsyncArray(document, StorePath(store), config))


def create_array(
    store: Store, name: str, variable: "xr.Variable[Any, Any]", chunks: tuple[int, ...]
) -> WriteRegion:
    """Create an empty array for a variable, and return a function that writes a region of it."""
    return zarr.create_array(
        store,
        name=name,
        shape=variable.shape,
        dtype=variable.dtype,
        chunks=chunks,
        dimension_names=tuple(map(str, variable.dims)),
        attributes=variable.attrs,
    ).__setitem__


class NodeStore(Store):
    """One array or group of a trace as a zarr-python store. Its document is given, not stored.

    Its calls block zarr-python's event loop rather than use its thread pool: the sink has one
    caller, and each extra thread would keep freed shards in an allocator arena of its own.
    """

    supports_writes = supports_deletes = supports_listing = True

    def __init__(
        self,
        open_files: Callable[[], Files],
        path: str,
        document: Document,
        strict: bool = False,
        read_only: bool = False,
    ) -> None:
        super().__init__(read_only=read_only)
        self._arguments = open_files, path, document, strict
        self._files, self._path, self._document, self._strict = open_files(), path, document, strict

    def __eq__(self, other: object) -> bool:
        return self is other

    def __reduce__(self) -> tuple[object, ...]:
        return NodeStore, self._arguments

    def with_read_only(self, read_only: bool = False) -> "NodeStore":
        return NodeStore(*self._arguments, read_only=read_only)

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        if key == ZARR_JSON:
            return prototype.buffer.from_bytes(encode(self._document))
        key = join(self._path, key)
        if byte_range is None:
            data = self._files.get(key)
        elif isinstance(byte_range, RangeByteRequest):
            data = self._files.get(key, byte_range.start, byte_range.end)
        elif isinstance(byte_range, OffsetByteRequest):
            data = self._files.get(key, byte_range.offset)
        else:
            data = self._files.get(key, -byte_range.suffix)
        if not data and self._strict:
            raise OSError(f"the shard {key} is missing or cut short")
        return None if data is None else prototype.buffer.from_bytes(data)

    async def get_partial_values(
        self, prototype: BufferPrototype, key_ranges: Iterable[tuple[str, ByteRequest | None]]
    ) -> list[Buffer | None]:
        return [await self.get(key, prototype, byte_range) for key, byte_range in key_ranges]

    async def set(self, key: str, value: Buffer) -> None:
        if key != ZARR_JSON:
            self._files.put(join(self._path, key), value.as_numpy_array().data)

    async def exists(self, key: str) -> bool:
        return key == ZARR_JSON or self._files.get(join(self._path, key), 0, 0) is not None

    async def delete(self, key: str) -> None:
        """Do nothing in a group: only new arrays are written, so there is no chunk to delete."""
        if self._document["node_type"] == "array":
            raise NotImplementedError("every shard is written, even one of fill values")

    async def list_prefix(self, prefix: str = "") -> AsyncIterator[str]:
        """List nothing, so that xarray leaves the trace's own arrays alone."""
        return
        yield  # which makes this a generator

    list = list_dir = list_prefix
