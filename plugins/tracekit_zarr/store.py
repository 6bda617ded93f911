"""`Files` as the store that zarr-python reads and writes shards through."""

from collections.abc import AsyncIterator, Iterable
from typing import Any

import zarr
from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, Store
from zarr.core.buffer import Buffer, BufferPrototype
from zarr.storage import StorePath

from tracekit_zarr.files import Files


def open_array(files: Files, path: str, document: Any, *, strict: bool) -> Any:
    # With every chunk written, one that is missing can only be damage.
    config: Any = {"write_empty_chunks": True, "order": "C"}
    place = StorePath(ShardStore(files, strict=strict), path)
    return zarr.Array(zarr.AsyncArray(document, place, config))


class ShardStore(Store):
    """Only gets and sets. With `strict`, a missing shard is an error and not a fill value.

    Its calls block zarr-python's event loop rather than use its thread pool: the sink has one
    caller, and each extra thread would keep freed shards in an allocator arena of its own.
    """

    supports_writes = True
    supports_deletes = False
    supports_listing = False

    def __init__(self, files: Files, *, strict: bool) -> None:
        super().__init__()
        self._files, self._strict = files, strict

    def __eq__(self, other: object) -> bool:
        return self is other

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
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
        self._files.put(key, value.as_numpy_array().data)

    async def exists(self, key: str) -> bool:
        return self._files.get(key, 0, 0) is not None

    async def delete(self, key: str) -> None:
        raise NotImplementedError("every shard is written, even one of fill values")

    def list(self) -> AsyncIterator[str]:
        raise NotImplementedError("the manifest lists the arrays")

    def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        return self.list()

    def list_dir(self, prefix: str) -> AsyncIterator[str]:
        return self.list()
