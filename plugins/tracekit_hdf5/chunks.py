"""Reading and writing a dataset's chunks where they lie in the file, each with a checksum."""

import math
import struct
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import google_crc32c
import numpy as np
from numpy.typing import NDArray

from tracekit import Region, split_region
from tracekit_hdf5.structure import CHECKSUM_BYTES, chunk_grid

_CHECKSUM = struct.Struct("<II")


class ChecksumError(OSError):
    pass


class Bytes(Protocol):
    def read_at(self, offset: int, size: int) -> bytes: ...
    def write_at(self, offset: int, data: bytes | memoryview) -> None: ...


class Chunks:
    """One dataset. A chunk's checksum covers its first `rows` draws, so it outlives later appends.

    A constant counts as one row. HDF5's own checksums are a filter, and would move the chunk.
    """

    def __init__(self, file: Bytes, dataset: Any, checksums: int, *, draws: bool) -> None:
        if dataset.id.get_create_plist().get_nfilters():
            raise OSError("another program has rewritten the file with filters")
        self._file, self._draws = file, draws
        self.shape, self._dtype = dataset.shape, dataset.dtype
        self._chunks = dataset.chunks or tuple(max(size, 1) for size in self.shape)
        self._grid = chunk_grid(dataset)
        first = int(dataset.attrs["_tracekit_first_checksum"])
        self._checksums = checksums + first * CHECKSUM_BYTES
        self._offsets = np.zeros(self._grid, "int64")

        def note(chunk: Any) -> None:
            tile = tuple(at // n for at, n in zip(chunk.chunk_offset, self._chunks, strict=True))
            self._offsets[tile] = chunk.byte_offset

        if dataset.chunks:
            dataset.id.chunk_iter(note)
        elif dataset.size:
            self._offsets[...] = dataset.id.get_offset()

    def write(self, region: Region, values: NDArray[Any]) -> None:
        for tile, _, in_tile, in_region in split_region(region, self._chunks):
            part = values[in_region]
            if np.shape(part) == self._chunks:
                chunk, rows = np.asarray(part, self._dtype, order="C"), 0
            else:
                chunk, rows = self._load(tile).copy(), self._checksum(tile)[1]
                chunk[in_tile] = part
            rows = max(rows, in_tile[1].stop) if self._draws else 1
            data = chunk.reshape(-1).view(np.uint8)
            whole = not self._draws or rows == self._chunks[1]
            checksum = google_crc32c.value(data) if whole else self._crc(chunk, rows)
            self._file.write_at(int(self._offsets[tile]), data.data)
            self._file.write_at(self._checksum_at(tile), _CHECKSUM.pack(checksum, rows))

    def read(self, region: Region, out: NDArray[Any], counts: Sequence[int]) -> None:
        """`counts` are the committed draws of each chain, counted from this dataset's first."""
        for tile, _, in_tile, in_region in split_region(region, self._chunks):
            checksum, rows = self._checksum(tile)
            chunk = self._load(tile)
            if rows < (in_tile[1].stop if self._draws else 1):
                raise OSError("a chunk was never written, or has been lost")
            # A crash may have come between a write past the commit and that of its checksum.
            if self._is_committed(tile, rows, counts) and self._crc(chunk, rows) != checksum:
                raise ChecksumError("a chunk fails its checksum")
            out[in_region] = chunk[in_tile]

    def written(self) -> Iterator[Region]:
        """What has been written, a chunk at a time."""
        everything = tuple(slice(0, size) for size in self.shape)
        for tile, region, _, _ in split_region(everything, self._chunks):
            if rows := self._checksum(tile)[1]:
                draws = self._draws and slice(region[1].start, region[1].start + rows)
                yield (region[0], draws, *region[2:]) if draws else region

    def _is_committed(self, tile: tuple[int, ...], rows: int, counts: Sequence[int]) -> bool:
        if not self._draws:
            return True
        width, height = self._chunks[:2]
        chains = counts[tile[0] * width : (tile[0] + 1) * width]
        return bool(tile[1] * height + rows <= min(chains, default=0))

    def _crc(self, chunk: NDArray[Any], rows: int) -> int:
        covered = np.ascontiguousarray(chunk[:, :rows] if self._draws else chunk)
        return int(google_crc32c.value(covered.reshape(-1).view(np.uint8)))

    def _load(self, tile: tuple[int, ...]) -> NDArray[Any]:
        size = math.prod(self._chunks) * self._dtype.itemsize
        data = self._file.read_at(int(self._offsets[tile]), size)
        return np.frombuffer(data, self._dtype).reshape(self._chunks)

    def _checksum(self, tile: tuple[int, ...]) -> tuple[int, ...]:
        return _CHECKSUM.unpack(self._file.read_at(self._checksum_at(tile), CHECKSUM_BYTES))

    def _checksum_at(self, tile: tuple[int, ...]) -> int:
        position = int(np.ravel_multi_index(tile, self._grid)) if tile else 0
        return self._checksums + position * CHECKSUM_BYTES
