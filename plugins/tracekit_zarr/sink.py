"""The Zarr sink, which packs and unpacks uncompressed shards itself.

zarr-python copies a shard several times and holds the GIL while it does, which makes it several
times slower than the disk. It still handles text, scalars and compressed arrays.

A shard is its chunks, each followed by its CRC-32C, and then an index followed by its CRC-32C.
"""

import math
from collections.abc import Iterator

import google_crc32c
import numpy as np

from tracekit import ArraySpec, Piece, Region, Target, split_region
from tracekit.sinkkit import Files, LocalFolder, ZarrLayoutSink, read_is_checked
from tracekit_zarr.remote import FsspecStore

_CRC_BYTES = 4
_INDEX_ENTRY_BYTES = 16  # a chunk's offset and its length, each a uint64
_ABSENT = 2**64 - 1  # the offset and the length of a chunk that is not in its shard
_MAX_LOCAL_READ_BYTES = 2**19  # More at once only takes memory. From a URL, it saves requests.


class ZarrSink(ZarrLayoutSink):
    """The Zarr layout in a local folder or at any fsspec URL."""

    @staticmethod
    def open_files(target: Target, writable: bool) -> Files:
        """Return the files at a URL or in a local folder."""
        return FsspecStore(target) if target.scheme else LocalFolder(target, writable)

    def write_piece(self, piece: Piece) -> None:
        """Store one piece, keeping the rest of its shard."""
        if self._packs_directly(piece.array):
            _ShardCodec(piece.array).write(self.files, piece.region, piece.values)
        else:
            super().write_piece(piece)

    def read(self, array: ArraySpec, region: Region) -> np.ndarray:
        """Return one region, and raise if a shard is missing or fails its checksum."""
        try:
            return self._read_once(array, region)
        except (OSError, ValueError):
            # A writer may have replaced the shard between the reads of its index and its chunks.
            return self._read_once(array, region)

    def _read_once(self, array: ArraySpec, region: Region) -> np.ndarray:
        if self._packs_directly(array):
            return _ShardCodec(array).read(self.files, region)
        return super().read(array, region)

    def _packs_directly(self, array: ArraySpec) -> bool:
        return bool(array.shape) and array.dtype != "str" and self.compression is None


class _ShardCodec:
    """Reads and writes the uncompressed shards of one array."""

    def __init__(self, array: ArraySpec) -> None:
        self._array = array
        self._grid = [
            shard // chunk for shard, chunk in zip(array.shards, array.chunks, strict=True)
        ]
        self._chunk_bytes = math.prod(array.chunks) * array.numpy_dtype.itemsize + _CRC_BYTES
        self._index_bytes = _INDEX_ENTRY_BYTES * math.prod(self._grid) + _CRC_BYTES

    def write(self, files: Files, region: Region, values: np.ndarray) -> None:
        """Rewrite the one shard that holds `region`."""
        (shard,) = split_region(region, self._array.shards)
        data: bytes | memoryview = self._packed(files, region, values).data
        if not isinstance(files, LocalFolder):
            data = bytes(data)  # An upload needs bytes, and copies them again, so let the array go.
        files.put(self._key(shard.tile), data)

    def _packed(self, files: Files, region: Region, values: np.ndarray) -> np.ndarray:
        """Return the shard that holds `region`, with these values in it."""
        array, size = self._array, self._chunk_bytes
        (shard,) = split_region(region, array.shards)
        key = self._key(shard.tile)
        in_bounds = tuple(
            slice(0, min(step, length - at * step))
            for at, step, length in zip(shard.tile, array.shards, array.shape, strict=True)
        )
        stored = None if shard.in_tile == in_bounds else files.get(key)
        old_index = self._index(stored[-self._index_bytes :]) if stored else None
        tiles = [chunk.tile for chunk in split_region(in_bounds, array.chunks)]
        parts = {chunk.tile: chunk for chunk in split_region(shard.in_tile, array.chunks)}
        packed = np.empty(len(tiles) * size + self._index_bytes, np.uint8)
        index = np.full((*self._grid, 2), _ABSENT, "<u8")
        for start, tile in zip(range(0, len(packed), size), tiles, strict=False):
            index[tile] = start, size
            chunk, part = self._values(packed[start : start + size]), parts.get(tile)
            if part is None or values[part.in_region].shape != array.chunks:
                if stored and old_index is not None and old_index[tile][0] != _ABSENT:
                    chunk[...] = self._values(_checked(stored, int(old_index[tile][0]), size))
                else:
                    chunk[...] = {"f": np.nan, "c": complex(np.nan, np.nan)}.get(
                        chunk.dtype.kind, 0
                    )
            if part is not None:
                chunk[part.in_tile] = values[part.in_region]
            _set_crc(packed[start : start + size])
        packed[-self._index_bytes : -_CRC_BYTES] = index.ravel().view(np.uint8)
        _set_crc(packed[-self._index_bytes :])
        return packed

    def read(self, files: Files, region: Region) -> np.ndarray:
        """Read only the chunks that `region` touches."""
        array, size = self._array, self._chunk_bytes
        out = np.empty([axis.stop - axis.start for axis in region], array.numpy_dtype)
        skip = read_is_checked()
        for shard in split_region(region, array.shards):
            key, into = self._key(shard.tile), out[shard.in_region]
            index = self._index(files.get(key, -self._index_bytes) or b"")
            parts = {int(index[c.tile][0]): c for c in split_region(shard.in_tile, array.chunks)}
            if _ABSENT in parts:
                raise OSError(f"a chunk of the shard {key} is missing")
            most = _MAX_LOCAL_READ_BYTES if isinstance(files, LocalFolder) else math.inf
            for first, stop in _byte_ranges(sorted(parts), size, most):
                data = files.get(key, first, stop) or b""
                for start in range(first, stop, size):
                    chunk = self._values(_checked(data, start - first, size, skip=skip))
                    into[parts[start].in_region] = chunk[parts[start].in_tile]
        return out

    def _key(self, tile: tuple[int, ...]) -> str:
        return f"{self._array.path}/c.{'.'.join(map(str, tile))}"

    def _index(self, data: bytes) -> np.ndarray:
        """Check a shard's index, and return each chunk's offset and length."""
        return (
            _checked(data, 0, self._index_bytes)[:-_CRC_BYTES].view("<u8").reshape(*self._grid, 2)
        )

    def _values(self, buffer: np.ndarray) -> np.ndarray:
        """View the bytes of a chunk and its CRC as the chunk's values."""
        dtype = self._array.numpy_dtype.newbyteorder("<")
        return buffer[:-_CRC_BYTES].view(dtype).reshape(self._array.chunks)


def _byte_ranges(starts: list[int], size: int, max_bytes: float) -> Iterator[tuple[int, int]]:
    """Merge the chunks that start at these sorted offsets into ranges of at most `max_bytes`."""
    first = starts[0]
    for start, following in zip(starts, [*starts[1:], -1], strict=True):
        if following != start + size or following + size - first > max_bytes:
            yield first, start + size
            first = following


def _crc(buffer: np.ndarray) -> bytes:
    """Return the CRC-32C that a buffer should end with."""
    return int(google_crc32c.value(buffer[:-_CRC_BYTES])).to_bytes(_CRC_BYTES, "little")


def _set_crc(buffer: np.ndarray) -> None:
    """End a buffer with the CRC-32C of the rest of it."""
    buffer[-_CRC_BYTES:] = np.frombuffer(_crc(buffer), np.uint8)


def _checked(data: bytes, start: int, size: int, *, skip: bool = False) -> np.ndarray:
    """Return `size` bytes of `data`. Without `skip`, raise unless they end with their CRC-32C."""
    if start + size > len(data):
        raise OSError("a shard is missing or cut short")
    buffer = np.frombuffer(data, np.uint8, size, start)
    if not skip and buffer[-_CRC_BYTES:].tobytes() != _crc(buffer):
        raise OSError("a chunk or a shard's index fails its checksum")
    return buffer
