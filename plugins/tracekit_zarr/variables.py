"""Reading and writing, with xarray, the variables that users add to a Zarr trace."""

import functools
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any

import xarray as xr
import zarr
from zarr.abc.store import ByteRequest
from zarr.core.buffer import Buffer, BufferPrototype

from tracekit_zarr import metadata
from tracekit_zarr.additions import join, read_node, write_node
from tracekit_zarr.files import Files
from tracekit_zarr.metadata import Document
from tracekit_zarr.store import ShardStore
from tracekit_zarr.user_data import coordinates_attribute, copy_variables, open_lazily


def open_variables(
    open_files: Callable[[], Files], group: str, arrays: Mapping[str, Document]
) -> xr.Dataset:
    """Open these arrays of a group lazily."""
    attrs = (read_node(open_files(), group) or {}).get("attributes") or {}
    store = _GroupStore(open_files, group, metadata.consolidated_group(attrs, arrays))
    return open_lazily(store, engine="zarr", consolidated=True)


def write_additions(
    files: Files,
    group: str,
    attrs: Mapping[str, Mapping[str, Any]],
    variables: xr.Dataset | None,
    block_bytes: int,
) -> None:
    """Add attributes to a group, under "", and to its arrays; and add variables to the group."""
    attrs = {**attrs, "": {**attrs.get("", {}), **coordinates_attribute(variables)}}
    for name, added in attrs.items():
        node = read_node(files, path := join(group, name))
        if node is not None or not name:
            node = node or metadata.group_document({})
            merged = {**node.get("attributes", {}), **metadata.json_value(added)}
            write_node(files, path, {**node, "attributes": merged})
    if variables is not None:
        _write_variables(files, group, variables, block_bytes)


def _write_variables(files: Files, group: str, variables: xr.Dataset, block_bytes: int) -> None:
    """xarray would replace the group's attributes, so it is shown a stand-in for its document."""
    store: Any = _GroupStore(lambda: files, group, metadata.group_document({}))

    def create(name: str, variable: Any, chunks: tuple[int, ...]) -> Any:
        return zarr.create_array(
            store,
            name=name,
            shape=variable.shape,
            dtype=variable.dtype,
            chunks=chunks,
            dimension_names=tuple(map(str, variable.dims)),
            attributes=variable.attrs,
        )

    write_whole = functools.partial(xr.Dataset.to_zarr, store=store, mode="a", consolidated=False)
    copy_variables(variables, block_bytes, metadata.json_value, write_whole, create)


class _GroupStore(ShardStore):
    """One group as a store of its own, whose root document is given and is never written."""

    supports_deletes = True
    supports_listing = True

    def __init__(self, open_files: Callable[[], Files], group: str, document: Document) -> None:
        super().__init__(open_files(), strict=False)
        self._open_files, self._group, self._document = open_files, group, document

    def __reduce__(self) -> tuple[Any, ...]:
        return _GroupStore, (self._open_files, self._group, self._document)

    def with_read_only(self, read_only: bool = False) -> "_GroupStore":
        store = _GroupStore(self._open_files, self._group, self._document)
        store._read_only = read_only
        return store

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        if key == metadata.FILE:
            return prototype.buffer.from_bytes(metadata.encode(self._document))
        return await super().get(join(self._group, key), prototype, byte_range)

    async def set(self, key: str, value: Buffer) -> None:
        if key != metadata.FILE:
            await super().set(join(self._group, key), value)

    async def exists(self, key: str) -> bool:
        return key == metadata.FILE or await super().exists(join(self._group, key))

    async def delete(self, key: str) -> None:
        """Only new arrays are written, so a chunk of fill values has no earlier one to delete."""

    async def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        """List nothing, so that xarray leaves the trace's own arrays alone."""
        for key in list[str]():
            yield key

    def list_dir(self, prefix: str) -> AsyncIterator[str]:
        return self.list_prefix(prefix)
