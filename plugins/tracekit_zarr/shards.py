"""Uncompressed shards, packed and unpacked directly: each chunk and its CRC-32C, then an index.

zarr-python copies a shard several times and holds the GIL while it does, which made it several
times slower than the disk. It still handles every other kind of array.
"""

import math
from collections.abc import Iterator
from typing import Any

import google_crc32c
import numpy as np
from numpy.typing import NDArray

from tracekit import ArraySpec, Piece, Region, split_region
from tracekit_zarr.files import Files

_CRC = 4
_ABSENT = 2**64 - 1


def write(files: Files, piece: Piece) -> None:
    array, region, values = piece
    (shard,) = split_region(region, array.shards)
    key, size, grid = _key(array, shard.tile), _chunk_bytes(array), _grid(array)
    inside = tuple(
        slice(0, min(step, length - at * step))
        for at, step, length in zip(shard.tile, array.shards, array.shape, strict=True)
    )
    stored = None if shard.in_tile == inside else files.get(key)
    old = _index(array, stored[-_index_bytes(array) :]) if stored else None
    tiles = [chunk.tile for chunk in split_region(inside, array.chunks)]
    given = {chunk.tile: chunk for chunk in split_region(shard.in_tile, array.chunks)}
    packed = np.empty(len(tiles) * size + _index_bytes(array), np.uint8)
    index = np.full((*grid, 2), _ABSENT, "<u8")
    for start, tile in zip(range(0, len(packed), size), tiles, strict=False):
        index[tile] = start, size
        into = packed[start : start + size]
        chunk, part = _values(array, into), given.get(tile)
        if part is None or values[part.in_region].shape != array.chunks:
            if stored and old is not None and old[tile][0] != _ABSENT:
                chunk[...] = _values(array, _checked(stored, int(old[tile][0]), size))
            else:
                chunk[...] = {"f": np.nan, "c": complex(np.nan, np.nan)}.get(chunk.dtype.kind, 0)
        if part is not None:
            chunk[part.in_tile] = values[part.in_region]
        _seal(into)
    packed[len(tiles) * size : -_CRC] = index.ravel().view(np.uint8)
    _seal(packed[len(tiles) * size :])
    del stored
    files.put(key, packed.data)


def read(files: Files, array: ArraySpec, region: Region) -> NDArray[Any]:
    out = np.empty([axis.stop - axis.start for axis in region], array.numpy_dtype)
    size = _chunk_bytes(array)
    for shard in split_region(region, array.shards):
        key, into = _key(array, shard.tile), out[shard.in_region]
        index = _index(array, files.get(key, -_index_bytes(array)) or b"")
        wanted = {int(index[c.tile][0]): c for c in split_region(shard.in_tile, array.chunks)}
        if _ABSENT in wanted:
            raise OSError(f"a chunk of the shard {key} is missing")
        for first, stop in _runs(sorted(wanted), size):
            data = files.get(key, first, stop) or b""
            for start in range(first, stop, size):
                chunk = _values(array, _checked(data, start - first, size))
                into[wanted[start].in_region] = chunk[wanted[start].in_tile]
    return out


def _runs(starts: list[int], size: int) -> Iterator[tuple[int, int]]:
    """Neighbouring chunks are fetched together."""
    first = starts[0]
    for start, following in zip(starts, [*starts[1:], -1], strict=True):
        if following != start + size:
            yield first, start + size
            first = following


def _key(array: ArraySpec, tile: tuple[int, ...]) -> str:
    return f"{array.path}/c.{'.'.join(map(str, tile))}"


def _grid(array: ArraySpec) -> tuple[int, ...]:
    return tuple(shard // chunk for shard, chunk in zip(array.shards, array.chunks, strict=True))


def _chunk_bytes(array: ArraySpec) -> int:
    return math.prod(array.chunks) * array.numpy_dtype.itemsize + _CRC


def _index_bytes(array: ArraySpec) -> int:
    return 16 * math.prod(_grid(array)) + _CRC


def _index(array: ArraySpec, data: bytes) -> NDArray[Any]:
    """For each chunk, its offset and its length."""
    return _checked(data, 0, _index_bytes(array))[:-_CRC].view("<u8").reshape(*_grid(array), 2)


def _values(array: ArraySpec, sealed: NDArray[np.uint8]) -> NDArray[Any]:
    return sealed[:-_CRC].view(array.numpy_dtype.newbyteorder("<")).reshape(array.chunks)


def _crc(sealed: NDArray[np.uint8]) -> bytes:
    return int(google_crc32c.value(sealed[:-_CRC])).to_bytes(_CRC, "little")


def _seal(buffer: NDArray[np.uint8]) -> None:
    buffer[-_CRC:] = np.frombuffer(_crc(buffer), np.uint8)


def _checked(data: bytes, start: int, size: int) -> NDArray[np.uint8]:
    if start + size > len(data):
        raise OSError("a shard is missing or cut short")
    sealed = np.frombuffer(data, np.uint8, size, start)
    if sealed[-_CRC:].tobytes() != _crc(sealed):
        raise OSError("a chunk or a shard's index fails its checksum")
    return sealed
