"""Shards through TensorStore, in a local folder, on S3 or on Google Cloud Storage."""

import struct

import google_crc32c
import numpy as np
import tensorstore

from tracekit import ArraySpec, Piece, Region, Target, split_region
from tracekit.sinkkit import Files, LocalFolder, ZarrLayoutSink, release_free_memory
from tracekit_tensorstore.kvstore import KvStoreFiles

_UINT32 = struct.Struct("<I")


class TensorStoreSink(ZarrLayoutSink):
    """The Zarr layout with shards encoded by TensorStore. It has no text dtype, so text is ours."""

    def __init__(self, target: Target, writable: bool) -> None:
        super().__init__(target, writable)
        self._driver = self.files if isinstance(self.files, KvStoreFiles) else KvStoreFiles(target)

    @staticmethod
    def open_files(target: Target, writable: bool) -> Files:
        """Return the files at a URL or in a local folder."""
        # TensorStore's own file driver has no lock, and cannot tell that a ticket is gone.
        return KvStoreFiles(target) if target.scheme else LocalFolder(target, writable)

    def write_piece(self, piece: Piece) -> None:
        """Build the shard in memory, and store it through `files`, which checks the ticket.

        TensorStore would make a partial write conditional, and repeat it for ever on a server
        that answers such requests differently from AWS.
        """
        array, region, values = piece
        if array.dtype == "str":
            self._write_text(piece)
            return
        (shard,) = split_region(region, array.shards)
        name = ".".join(map(str, ("c", *shard.tile)))
        scratch = tensorstore.KvStore.open("memory://").result()
        if values.shape != array.shards and (stored := self._stored_shard(f"{array.path}/{name}")):
            scratch[name] = stored
            del stored
            # A partial write would hold the old shard, its values and the new shard at once.
            region, values = self._whole_shard(array, shard.tile, scratch)
            del scratch[name]
            release_free_memory()
            values[shard.in_tile] = piece.values
        opened = self._open(array, scratch)[region]
        is_own = values is not piece.values
        opened.write(values, can_reference_source_data_indefinitely=is_own).result()
        del opened, values
        encoded = scratch[name]
        del scratch[name]
        self.files.put(f"{array.path}/{name}", encoded)

    def read(self, array: ArraySpec, region: Region) -> np.ndarray:
        """Return one region, and raise if a shard is missing or fails its checksum."""
        if array.dtype != "str":
            stored = self._open(array, self._driver.kvstore + f"{array.path}/")
            return np.asarray(stored[region].read().result())
        labels = []
        for overlap in split_region(region, array.chunks):
            chunk = self.files.get(f"{array.path}/c.{overlap.tile[0]}")
            labels += _decode_text(chunk or b"")[overlap.in_tile[0]]
        return np.array(labels, object)

    def _stored_shard(self, key: str) -> bytes | None:
        """Read a shard. TensorStore sends and receives in small blocks, which the heap keeps."""
        release_free_memory()
        stored = self.files.get(key)
        release_free_memory()
        return stored

    def _whole_shard(
        self, array: ArraySpec, tile: tuple[int, ...], kvstore: tensorstore.KvStore
    ) -> tuple[Region, np.ndarray]:
        """Return the region and the values of a shard, which is read a chunk at a time."""
        edges = zip(tile, array.shards, array.shape, strict=True)
        region = tuple(slice(at * n, min((at + 1) * n, length)) for at, n, length in edges)
        values = np.empty([axis.stop - axis.start for axis in region], array.numpy_dtype)
        opened = self._open(array, kvstore, fills_gaps=True)
        for chunk in split_region(region, array.chunks):
            values[chunk.in_region] = opened[chunk.in_array].read().result()
        return region, values

    def _write_text(self, piece: Piece) -> None:
        for overlap in split_region(piece.region, piece.array.chunks):
            key = f"{piece.array.path}/c.{overlap.tile[0]}"
            stored = self.files.get(key)
            labels = _decode_text(stored) if stored else [""] * piece.array.chunks[0]
            labels[overlap.in_tile[0]] = piece.values[overlap.in_region]
            self.files.put(key, _encode_text(labels))

    def _open(
        self, array: ArraySpec, kvstore: tensorstore.KvStore, *, fills_gaps: bool = False
    ) -> tensorstore.TensorStore:
        spec = {
            "driver": "zarr3",
            "metadata": self.array_metadata(array),
            "store_data_equal_to_fill_value": True,
            "fill_missing_data_reads": fills_gaps,
        }
        return tensorstore.open(
            spec, kvstore=kvstore, context=self._driver.context, open=True, assume_metadata=True
        ).result()


def _encode_text(labels: list[str]) -> bytes:
    """Encode labels as a chunk of Zarr's `vlen-utf8` codec, followed by its CRC-32C."""
    items = [label.encode() for label in labels]
    body = _UINT32.pack(len(items)) + b"".join(_UINT32.pack(len(item)) + item for item in items)
    return body + _UINT32.pack(google_crc32c.value(body))


def _decode_text(chunk: bytes) -> list[str]:
    """Check and decode what `_encode_text` made."""
    body = chunk[: -_UINT32.size]
    if not body or chunk[-_UINT32.size :] != _UINT32.pack(google_crc32c.value(body)):
        raise OSError("a chunk of text is missing or fails its checksum")
    labels, at = [], _UINT32.size
    for _ in range(_UINT32.unpack_from(body)[0]):
        start = at + _UINT32.size
        at = start + _UINT32.unpack_from(body, at)[0]
        labels.append(body[start:at].decode())
    return labels
