"""A sink over any zarr-python store, which uses no keys but Zarr's own.

Each chunk is one key, so a write replaces it whole and a read fetches it whole. The root group's
attributes hold the manifest, and replacing the root is the commit. They also list the groups and
arrays that tracekit has made. A path is listed before it is made and until it has been removed, so
that what a crash leaves behind can be told from what a user has added.
"""

import asyncio
import contextlib
import glob
import itertools
import json
import os
import re
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Coroutine, Iterable
from pathlib import Path
from typing import ClassVar, NamedTuple, TypeVar

import google_crc32c
import numpy as np
from numcodecs import VLenUTF8  # type: ignore[import-untyped]
from zarr.abc.store import Store
from zarr.buffer import default_buffer_prototype
from zarr.core.sync import sync
from zarr.storage import FsspecStore

from tracekit.errors import FormatError, TargetError
from tracekit.format.arrays import ArraySpec, Block, Layout, Region, region_shape, split_region
from tracekit.format.manifest import Manifest
from tracekit.sinkkit import zarr_metadata as metadata
from tracekit.sinkkit.additions import name_taken_error
from tracekit.sinkkit.locks import WriterLock
from tracekit.sinkkit.zarr_metadata import ZARR_JSON, Document, join
from tracekit.target import Target
from tracekit.waiting import note_progress

_T = TypeVar("_T")

_MANIFEST = "tracekit_store_manifest"
_PATHS = "tracekit_store_paths"
_AHEAD = "tracekit_ahead"  # the group that keeps the chunks which `finalize` cuts off
_KEY_ENCODING = {"name": "default", "configuration": {"separator": "/"}}  # Icechunk takes no other
_HALF_WRITTEN_ROOT = re.compile(r"zarr\.\w+\.partial")  # what a kill leaves in a `LocalStore`
_CHUNK_KEY = re.compile(r"c(/\d+)+")
_CRC_BYTES = 4
_CHUNKS_AT_ONCE = 4  # overlapping requests hide some of a remote store's latency


class _Root(NamedTuple):
    """What the root group records."""

    manifest: str | None = None
    paths: frozenset[str] = frozenset()


class ZarrStoreSink(ABC):
    """A complete sink that keeps a trace in any zarr-python store that can list and delete.

    A subclass implements `open_store`, and `flush` if the store's writes are not durable at once.
    The trace is as safe in a crash as the store is: replacing a key must be atomic. For a local
    target, a writer holds a lock beside it. `target.sink_options` are left to the subclass.
    """

    transactional: ClassVar[bool] = False
    """Whether writes are hidden until `flush` publishes them all in one step.

    Such a store is flushed once for each commit, and is then opened again.
    """

    target: Target

    def __init__(self, target: Target, writable: bool) -> None:
        self.target = target
        self._view: Store | None = None  # read-only, as of the last call of `manifest`
        self._store: Store | None = None  # writable, and opened only when there is a change to make
        self._root: _Root | None = None  # as this writer has found it or left it
        self._declared: Layout | None = None
        self._flush_failed = False
        self._lock: WriterLock | None = None
        if target.scheme is None and os.path.isfile(target.location):
            raise TargetError(f"{target} is a file, not a trace. Choose another target.")
        if target.scheme is None and writable:
            self._lock = WriterLock(f"{target.location}.tracekit.lock", target)

    # For subclasses.

    @abstractmethod
    def open_store(self, writable: bool) -> Store | None:
        """Return a new store object for `self.target`, which shows all that has been flushed.

        Unless `writable`, create nothing, and return None if there is no store to open. A writable
        one is asked for only once the target is known to hold a trace or nothing.
        """

    def flush(self, store: Store) -> None:  # noqa: B027
        """Make all writes to `store` durable and visible to readers, if they are not yet."""

    # TraceSink.

    def manifest(self) -> Manifest | None:
        """Open the store afresh, and read the manifest from its root group."""
        text = self._read_root().manifest
        return None if text is None else Manifest.from_json(text)

    def declare(self, layout: Layout) -> None:
        """Remove what `layout` lacks, create what is new, and give the rest its declared shape."""
        if self._declared is None:
            committed = self.manifest()
            self._declared = committed.layout if committed else Layout(())
        before = {array.path for array in self._declared.arrays}
        kept = [array for array in layout.arrays if array.path in before]
        for array in kept:
            self._resize(array.path, array.shape)
            if _ahead_path(array) in self._own_root().paths:
                tiles = self._chunks(_ahead_path(array), array)
                self._copy_chunks(_ahead_path(array), array.path, tiles)
        # A path that is new may still hold chunks, from a run that died before it committed.
        kept_paths = {path for array in kept for path in (array.group, array.path)}
        self._remove_all_but(kept_paths)
        self._declared = Layout(tuple(kept), layout.attrs)
        nodes = dict.fromkeys(layout.groups, metadata.group_document(layout.attrs))
        nodes |= {array.path: _array_document(array) for array in layout.arrays}
        self._create({path: node for path, node in nodes.items() if path not in kept_paths})
        self._declared = layout

    def append(self, block: Block) -> None:
        """Replace each chunk that a piece touches, keeping the part that it does not cover."""
        store = self._writable()
        for array, region, values in block:
            # A task gets a copy, as a store's own threads may keep its frame for a moment longer.
            _run_all(
                _write_chunk(store, array, tile, in_chunk, values[in_region or ...].copy())
                for tile, _, in_chunk, in_region in split_region(region, array.chunks)
            )

    def commit(self, manifest: Manifest) -> None:
        """Make the chunks durable, and then replace the root group."""
        self._write_root(self._own_root()._replace(manifest=manifest.to_json()), manifest.layout)
        self._publish()

    def finalize(self, manifest: Manifest) -> None:
        """Shrink each array to what every chain has committed, and commit.

        A store may drop the chunks outside an array's shape, as Icechunk does. So those are first
        copied to an array of the full shape, from which `declare` puts them back.
        """
        short = [a for a in manifest.layout.arrays if manifest.shape_of(a) != a.shape]
        for array in short:
            axis = array.dims.index("draw")
            end, height = manifest.shape_of(array)[axis], array.chunks[axis]
            if cut := [t for t in self._chunks(array.path, array) if t[axis] * height >= end]:
                groups = _AHEAD, join(_AHEAD, array.group)
                nodes = dict.fromkeys(groups, metadata.group_document({}))
                self._create(nodes | {_ahead_path(array): _array_document(array)})
                self._copy_chunks(array.path, _ahead_path(array), cut)
        self._barrier()
        for array in short:
            self._resize(array.path, manifest.shape_of(array))
        self.commit(manifest)

    def read(self, array: ArraySpec, region: Region) -> np.ndarray:
        """Return one region, and raise if a chunk is missing or fails its checksum."""
        if self._store is None and self._view is None:
            self._read_root()
        if (store := self._store or self._view) is None:
            raise OSError(f"there is no trace at {self.target}")
        out = np.empty(region_shape(region), array.numpy_dtype)

        async def read_chunk(tile: tuple[int, ...], in_chunk: Region, in_region: Region) -> None:
            for path in (array.path, _ahead_path(array)):
                if (data := await _get(store, _chunk_key(path, tile))) is not None:
                    out[in_region] = _decode(array, tile, data)[in_chunk]
                    return
            raise OSError(f"the chunk {_chunk_key(array.path, tile)} is missing")

        parts = split_region(region, array.chunks)
        _run_all(read_chunk(part.tile, part.in_tile, part.in_region) for part in parts)
        return out

    def clear(self) -> None:
        """Remove the manifest and the arrays, and then the root group if nothing else is in it."""
        root = self._own_root()
        if root != _Root() or (self._view is not None and _has_root(self._view)):
            self._write_root(root._replace(manifest=None), Layout(()))
            self._declared = Layout(())
            self._remove_all_but(set())
            if self._names("") <= {ZARR_JSON}:
                sync(_delete(self._writable(), ZARR_JSON))
                self._root = _Root()
            self._publish()
        self._declared = Layout(())

    def close(self) -> None:
        """Close the stores, and release the lock."""
        stores, self._view, self._store = (self._view, self._store), None, None
        with contextlib.ExitStack() as closing:
            if self._lock is not None:
                closing.callback(self._lock.release)
            for store in stores:
                if store is not None:
                    closing.callback(store.close)

    def _read_root(self) -> _Root:
        """Open a new view and return its root, or raise if the target holds something else."""
        if self._view is not None:
            self._view.close()
        self._view = view = self.open_store(writable=False)
        if view is None:
            folder = Path(self.target.location)
            is_taken = self.target.scheme is None and folder.is_dir() and any(folder.iterdir())
        elif (text := _root_text(view)) is None:
            names = _collect(view.list_dir(""))
            if ZARR_JSON in names and _has_root(view):  # a writer has just begun
                return self._read_root()
            is_taken = not all(map(_HALF_WRITTEN_ROOT.fullmatch, names))
        elif not (is_taken := _PATHS.encode() not in text):
            try:
                attrs = json.loads(text)["attributes"]
                return _Root(attrs[_MANIFEST] or None, frozenset(attrs[_PATHS]))
            except (ValueError, LookupError, TypeError) as error:
                raise FormatError(
                    f"The {ZARR_JSON} of {self.target} is damaged. Restore it from a copy."
                ) from error
        if is_taken:
            raise TargetError(
                f"{self.target} holds something that is not this sink's trace, and is left as it "
                "is. Choose another target."
            )
        return _Root()

    def _own_root(self) -> _Root:
        """Return the root with this writer's changes, which may not be published yet."""
        if self._root is None:
            self._root = self._read_root()
        return self._root

    def _write_root(self, root: _Root, layout: Layout | None = None) -> None:
        """Replace the root. It becomes durable after earlier writes, and before later ones."""
        layout = layout or self._declared or Layout(())
        attrs = {_PATHS: sorted(root.paths), _MANIFEST: root.manifest or "", **layout.attrs}
        self._barrier()
        self._write_node("", metadata.group_document(attrs))
        self._root = root
        self._barrier()

    def _writable(self) -> Store:
        """Return the store to write to, and open it if need be."""
        if self._flush_failed:
            raise OSError("an earlier flush failed, so what was written before it may be lost")
        if self._store is None:
            self._own_root()  # this refuses a target that holds something else
            self._store = self.open_store(writable=True)
        assert self._store is not None, "open_store must create the store for a writer"
        return self._store

    def _flush(self) -> None:
        store = self._writable()
        self._flush_failed = True
        self.flush(store)
        self._flush_failed = False

    def _barrier(self) -> None:
        """Keep later writes from becoming durable before earlier ones. A transaction needs none."""
        if not self.transactional:
            self._flush()

    def _publish(self) -> None:
        """Publish a transaction and begin the next. Other stores have only to be flushed."""
        self._flush()
        if self.transactional:
            self._writable().close()
            self._store = None
            self._writable()

    def _write_node(self, path: str, document: Document) -> None:
        sync(_set(self._writable(), join(path, ZARR_JSON), metadata.encode(document)))

    def _resize(self, path: str, shape: tuple[int, ...]) -> None:
        """Change the shape in an array's document, and nothing else."""
        text = sync(_get(self._writable(), join(path, ZARR_JSON)))
        if text is None:
            raise OSError(f"the array {path} is missing")
        if tuple((document := json.loads(text))["shape"]) != shape:
            self._write_node(path, {**document, "shape": list(shape)})

    def _create(self, nodes: dict[str, Document]) -> None:
        """List these groups and arrays in the root, and then write their documents in order."""
        root = self._own_root()
        if new := nodes.keys() - root.paths:
            for parent in {path.rpartition("/")[0] for path in new} - new:
                if taken := new & {join(parent, name) for name in self._names(parent)}:
                    raise name_taken_error(self.target, min(taken))
            self._write_root(root._replace(paths=root.paths | new))
        for path, document in nodes.items():
            self._write_node(path, document)

    def _remove_all_but(self, kept: set[str]) -> None:
        """Remove tracekit's other arrays, and its other groups unless a user has added to them."""
        root = self._own_root()
        if not (unwanted := root.paths - kept):
            return
        self._barrier()
        remaining = set(root.paths)
        for path in sorted(unwanted, reverse=True):  # a group comes after what is in it
            is_group = "/" not in path.removeprefix(f"{_AHEAD}/")
            if not is_group or self._names(path) <= {ZARR_JSON}:
                sync(_delete(self._writable(), path))
                if not self._names(path):
                    remaining.remove(path)
        self._write_root(root._replace(paths=frozenset(remaining)))

    def _names(self, path: str) -> set[str]:
        """List what is directly in a group or an array."""
        names = _collect(self._writable().list_dir(path))
        return {name for name in names if not _HALF_WRITTEN_ROOT.fullmatch(name)}

    def _chunks(self, path: str, array: ArraySpec) -> list[tuple[int, ...]]:
        """List the positions of the chunks at `path` that lie within the shape of `array`."""
        keys = _collect(self._writable().list_prefix(f"{path}/"))
        names = filter(_CHUNK_KEY.fullmatch, (key.removeprefix(f"{path}/") for key in keys))
        tiles = (tuple(map(int, name.split("/")[1:])) for name in names)
        return [tile for tile in tiles if all(np.multiply(tile, array.chunks) < array.shape)]

    def _copy_chunks(self, source: str, destination: str, tiles: list[tuple[int, ...]]) -> None:
        """Copy these chunks of one array to another that lacks them, without decoding them."""
        store = self._writable()

        async def copy(tile: tuple[int, ...]) -> None:
            if not await store.exists(key := _chunk_key(destination, tile)):
                if (data := await _get(store, _chunk_key(source, tile))) is None:
                    raise OSError(f"the chunk {_chunk_key(source, tile)} is missing")
                await _set(store, key, data)

        _run_all(map(copy, tiles))


def _array_document(array: ArraySpec) -> Document:
    document = metadata.array_document(array, array.shape, None, sharded=False)
    return {**document, "chunk_key_encoding": _KEY_ENCODING}


def _ahead_path(array: ArraySpec) -> str:
    return join(_AHEAD, array.path)


def _chunk_key(path: str, tile: tuple[int, ...]) -> str:
    return join(path, "c", *map(str, tile))


async def _write_chunk(
    store: Store, array: ArraySpec, tile: tuple[int, ...], in_chunk: Region, values: np.ndarray
) -> None:
    """Store values in a part of one chunk, and keep the rest of it."""
    key = _chunk_key(array.path, tile)
    is_whole = values.shape == array.chunks
    if is_whole or (stored := await _get(store, key)) is None:
        chunk = np.full(array.chunks, "" if array.dtype == "str" else 0, array.numpy_dtype)
    else:
        chunk = _decode(array, tile, stored).copy()
        del stored
    chunk[in_chunk or ...] = values
    data = _encode(array, chunk)
    del chunk  # the store may copy the data again
    await _set(store, key, data)


# zarr-python's own codecs would copy a chunk more often than the protocol allows, and its arrays
# read a missing chunk as fill values.


def _encode(array: ArraySpec, chunk: np.ndarray) -> bytes:
    """Return a chunk's little-endian bytes or its text, followed by their CRC-32C."""
    if array.dtype == "str":
        data = np.frombuffer(VLenUTF8().encode(chunk), np.uint8)
    else:
        data = chunk.astype(chunk.dtype.newbyteorder("<"), copy=False).reshape(-1).view(np.uint8)
    return b"".join((data.data, _crc(data)))


def _decode(array: ArraySpec, tile: tuple[int, ...], stored: bytes) -> np.ndarray:
    """Undo `_encode`, or raise if the checksum does not match."""
    data = np.frombuffer(stored, np.uint8)[:-_CRC_BYTES]
    if not data.size or stored[-_CRC_BYTES:] != _crc(data):
        raise OSError(f"the chunk {_chunk_key(array.path, tile)} fails its checksum")
    if array.dtype == "str":
        return np.asarray(VLenUTF8().decode(data)).reshape(array.chunks)
    return data.view(array.numpy_dtype.newbyteorder("<")).reshape(array.chunks)


def _crc(data: np.ndarray) -> bytes:
    return int(google_crc32c.value(data)).to_bytes(_CRC_BYTES, "little")


def _root_text(store: Store) -> bytes | None:
    try:
        return sync(_get(store, ZARR_JSON))
    except FileNotFoundError:  # a read-only `LocalStore` raises this if its folder is missing
        return None


def _has_root(store: Store) -> bool:
    return _root_text(store) is not None


async def _get(store: Store, key: str) -> bytes | None:
    buffer = await store.get(key, default_buffer_prototype())
    return None if buffer is None else buffer.to_bytes()


async def _set(store: Store, key: str, data: bytes) -> None:
    await store.set(key, default_buffer_prototype().buffer.from_bytes(data))


async def _delete(store: Store, path: str) -> None:
    """Delete the root's document, or a group or an array with all that it holds."""
    if isinstance(store, FsspecStore) and glob.has_magic(join(store.path, path)):
        # The store's own methods would take "run[1]" for a pattern, and delete "run1".
        for file in await store.fs._find(join(store.path, path)):
            await store.fs._rm_file(file)
    elif path == ZARR_JSON:
        await store.delete(path)
    else:
        await store.delete_dir(path)


def _collect(listing: AsyncIterator[_T]) -> list[_T]:
    async def collect() -> list[_T]:
        return [each async for each in listing]

    return sync(collect())


def _run_all(tasks: Iterable[Coroutine[None, None, None]]) -> None:
    """Run a few tasks at a time on zarr-python's event loop. None is still running on an error."""

    async def run(batch: list[Coroutine[None, None, None]]) -> None:
        for error in await asyncio.gather(*batch, return_exceptions=True):
            if error is not None:
                raise error

    remaining = iter(tasks)
    while batch := list(itertools.islice(remaining, _CHUNKS_AT_ONCE)):
        sync(run(batch))
        note_progress()
