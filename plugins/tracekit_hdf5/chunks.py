"""Reading and writing a dataset's chunks where they lie in the file, each with a checksum."""

import math
import struct
from collections.abc import Iterator, Sequence
from typing import IO, Protocol

import google_crc32c
import h5py
import numpy as np

from tracekit import Region, note_progress, sinkkit, split_region
from tracekit_hdf5.structure import (
    CHECKSUM_BYTES,
    FIRST_CHECKSUM,
    chunk_grid,
    chunk_shape,
    full_shape,
)

_CHECKSUM = struct.Struct("<II")  # a chunk's CRC-32C, and the number of rows that it covers


class Storage(Protocol):
    """The bytes of a local or a remote file."""

    handle: IO[bytes]
    """A file object for h5py. With one, HDF5 takes no lock and shares no state."""

    def read_at(self, offset: int, size: int) -> bytes: ...
    def write_at(self, offset: int, data: bytes | memoryview) -> None: ...
    def sync(self) -> None: ...


class ChunkedDataset:
    """One dataset. A chunk's checksum covers its first `rows` draws, so it outlives later appends.

    A constant counts as one row. HDF5's own checksums are a filter, and would move the chunk.

    Whenever a crash comes, the stored checksum of a chunk with committed draws must be true. So
    it is replaced only once the new rows are durable, and never covers a row that is rewritten.

    The `counts` that methods take are each chain's committed draws, from this dataset's first.
    """

    def __init__(
        self, file: Storage, dataset: h5py.Dataset, checksums_offset: int, *, has_draws: bool
    ) -> None:
        if dataset.id.get_create_plist().get_nfilters():
            raise OSError("another program has rewritten the file with filters")
        self._file, self._has_draws = file, has_draws
        self.shape, self._dtype = full_shape(dataset), dataset.dtype
        self._chunks, self._grid = chunk_shape(dataset), chunk_grid(dataset)
        first = int(np.ravel(dataset.attrs[FIRST_CHECKSUM])[0])  # xarray makes it a list
        self._checksums_offset = checksums_offset + first * CHECKSUM_BYTES
        self._deferred: dict[tuple[int, ...], tuple[int, int]] = {}
        self._offsets = np.zeros(self._grid, "int64")

        def record_offset(chunk: h5py.h5d.StoreInfo) -> None:
            tile = tuple(at // n for at, n in zip(chunk.chunk_offset, self._chunks, strict=True))
            self._offsets[tile] = chunk.byte_offset

        if dataset.chunks:
            dataset.id.chunk_iter(record_offset)
        elif dataset.size:
            self._offsets[...] = dataset.id.get_offset()

    def write(self, region: Region, values: np.ndarray, counts: Sequence[int]) -> None:
        """Write a region, first checking any draws that share a chunk with it."""
        for tile, _, in_tile, in_region in split_region(region, self._chunks):
            part, committed = values[in_region], self._committed_rows(tile, counts)
            start = in_tile[1].start if self._has_draws else 0
            extends = 0 < max(committed) <= start
            if np.shape(part) == self._chunks:
                chunk, rows = np.asarray(part, self._dtype, order="C"), 0
            elif start or any(committed):
                chunk, rows = self._load_checked(tile, committed, max(committed))
                if extends and rows > start and tile not in self._deferred:
                    # An earlier writer went past the commit. Its checksum covers rows that are
                    # about to change, so first make it cover only the committed ones.
                    self._write_checksum(tile, self._crc(chunk, start), start)
                    self._file.sync()
                chunk = chunk.copy()
                chunk[in_tile] = part
            else:
                chunk, rows = self._load(tile).copy(), self._checksum(tile)[1]
                chunk[in_tile] = part
            rows = max(rows, in_tile[1].stop) if self._has_draws else 1
            self._file.write_at(int(self._offsets[tile]), chunk.reshape(-1).view(np.uint8).data)
            if extends:
                self._deferred[tile] = self._crc(chunk, rows), rows
            else:
                self._write_checksum(tile, self._crc(chunk, rows), rows)
            note_progress()

    def write_deferred_checksums(self) -> bool:
        """Store the checksums that waited for a sync, and return whether there were any."""
        deferred = list(self._deferred.items())
        for tile, (checksum, rows) in deferred:
            self._write_checksum(tile, checksum, rows)
        return bool(deferred)

    def read(self, region: Region, out: np.ndarray, counts: Sequence[int]) -> None:
        """Read a region into `out`, and raise if a chunk is missing or fails its checksum."""
        for tile, _, in_tile, in_region in split_region(region, self._chunks):
            if sinkkit.read_is_checked():
                out[in_region] = self._load(tile)[in_tile]
                continue
            committed = self._committed_rows(tile, counts)
            needed = in_tile[1].stop if self._has_draws else 1
            try:
                chunk, _ = self._load_checked(tile, committed, needed)
            except OSError:  # a writer may have changed it between the two reads
                chunk, _ = self._load_checked(tile, committed, needed)
            out[in_region] = chunk[in_tile]

    def written_regions(self) -> Iterator[Region]:
        """Yield the part of each chunk that has been written."""
        everything = tuple(slice(0, size) for size in self.shape)
        for tile, region, _, _ in split_region(everything, self._chunks):
            if rows := self._checksum(tile)[1]:
                if self._has_draws:
                    region = region[0], slice(region[1].start, region[1].start + rows), *region[2:]
                yield region

    def _committed_rows(self, tile: tuple[int, ...], counts: Sequence[int]) -> set[int]:
        """Return the different numbers of committed draws that a chunk holds of its chains."""
        if not self._has_draws or not counts:
            return {0}
        width, height = self._chunks[:2]
        lengths = set(counts[tile[0] * width : (tile[0] + 1) * width])
        return {min(max(length - tile[1] * height, 0), height) for length in lengths}

    def _load_checked(
        self, tile: tuple[int, ...], committed: set[int], needed: int
    ) -> tuple[np.ndarray, int]:
        """Return a chunk that has at least the `needed` rows, and the number that it has."""
        checksum, rows = self._checksum(tile)
        chunk = self._load(tile)
        if not needed <= rows <= (self._chunks[1] if self._has_draws else 1):
            raise OSError("a chunk was never written, or has been lost")
        # One checksum cannot stay true for chains that share a chunk at different lengths. Such
        # a chunk has only tracekit's own checksum, which covers exactly the committed draws.
        if rows and len(committed) == 1 and self._crc(chunk, rows) != checksum:
            raise OSError("a chunk fails its checksum")
        return chunk, rows

    def _crc(self, chunk: np.ndarray, rows: int) -> int:
        covered = np.ascontiguousarray(chunk[:, :rows] if self._has_draws else chunk)
        return int(google_crc32c.value(covered.reshape(-1).view(np.uint8)))

    def _load(self, tile: tuple[int, ...]) -> np.ndarray:
        size = math.prod(self._chunks) * self._dtype.itemsize
        data = self._file.read_at(int(self._offsets[tile]), size)
        return np.frombuffer(data, self._dtype).reshape(self._chunks)

    def _checksum(self, tile: tuple[int, ...]) -> tuple[int, ...]:
        if tile in self._deferred:
            return self._deferred[tile]
        return _CHECKSUM.unpack(self._file.read_at(self._checksum_at(tile), CHECKSUM_BYTES))

    def _write_checksum(self, tile: tuple[int, ...], checksum: int, rows: int) -> None:
        self._file.write_at(self._checksum_at(tile), _CHECKSUM.pack(checksum, rows))
        self._deferred.pop(tile, None)

    def _checksum_at(self, tile: tuple[int, ...]) -> int:
        position = 0
        for index, count in zip(tile, self._grid, strict=True):
            position = position * count + index
        return self._checksums_offset + position * CHECKSUM_BYTES
