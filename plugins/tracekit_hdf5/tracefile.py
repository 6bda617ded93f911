"""The manifest and the arrays of one open file. h5py only says where in the file things are."""

import contextlib
import struct
import zlib
from collections.abc import Callable, Iterator
from types import EllipsisType
from typing import IO

import h5py
import numpy as np

from tracekit import ArraySpec, FormatError, Layout, Manifest, Piece, Region, Target, TargetError
from tracekit.sinkkit import HeapCheckingFile
from tracekit_hdf5.chunks import ChunkedDataset, Storage
from tracekit_hdf5.lengths import ShownLengths
from tracekit_hdf5.structure import (
    CHECKSUMS,
    MANIFEST,
    ahead_path,
    built_groups,
    full_shape,
    netcdf_dtype,
    with_small_cache,
)

SLOT_HEADER = struct.Struct("<IQI")
"""What precedes a manifest: a CRC-32 of the rest, a serial number, and the text's length."""

_CRC_BYTES = 4
_MAX_NAMES_SHOWN = 5
_H5PY_ERRORS = OSError, LookupError, TypeError, AttributeError, ValueError, RuntimeError


class TraceFile:
    """A trace in an open file, which this object closes. `reopen` opens it anew, for xarray.

    The manifest has two slots. A commit overwrites one and then the other, so neither a torn write
    nor later damage to one of them loses it.
    """

    def __init__(self, storage: Storage, target: Target, reopen: Callable[[], IO[bytes]]) -> None:
        self.storage, self.reopen, self._target = storage, reopen, target
        self.layout = Layout(())
        """The layout of the manifest that was read last, or the one that a draft was built for."""
        self._datasets: dict[str, list[tuple[int, ChunkedDataset]]] = {}
        self._manifest: Manifest | None = None
        self._serial = 0
        self._intact_offset: int | None = None  # of the slot that the manifest is known to be in
        self._lengths: ShownLengths | None = None
        try:
            with self.open_h5() as file:
                self._slots_offset = int(file[MANIFEST].id.get_offset())
                self.slot_bytes = int(file[MANIFEST].size) // 2
                self._checksums_offset = int(file[CHECKSUMS].id.get_offset())
                self.built_groups = built_groups(file)
        except _H5PY_ERRORS as error:
            with contextlib.closing(self):
                if "truncated file" in str(error):
                    raise FormatError(f"{target} is cut short. Restore it from a copy.") from error
                raise TargetError(
                    f"{target} is {self._describe()}. "
                    "It is not a tracekit trace that can be read, and is left as it is."
                ) from error

    def open_h5(self) -> h5py.File:
        """Open the file with h5py, for reading."""
        return with_small_cache(h5py.File(HeapCheckingFile(self.storage.handle), "r"))

    def close(self) -> None:
        """Close the file."""
        self.storage.handle.close()

    def manifest(self) -> Manifest | None:
        """Return the newest intact manifest, or None if the file holds only the user's data."""
        if self.built_groups == []:
            return None
        offsets = [self._slots_offset, self._slots_offset + self.slot_bytes]
        read, header_bytes = self.storage.read_at, SLOT_HEADER.size
        for _ in range(3):  # a writer may replace both slots while they are being read
            slots = [(*SLOT_HEADER.unpack(read(at, header_bytes)), at) for at in offsets]
            for checksum, serial, size, at in sorted(slots, key=lambda slot: -slot[1]):
                if self._manifest is None or serial != self._serial:
                    slot = read(at, min(header_bytes + size, self.slot_bytes))
                    if not size or zlib.crc32(slot[_CRC_BYTES:]) != checksum:
                        continue
                    self._manifest, self._serial = Manifest.from_json(slot[header_bytes:]), serial
                    self._intact_offset = at
                self.layout = self._manifest.layout
                return self._manifest
        raise FormatError(f"The manifest of {self._target} is damaged. Restore it from a copy.")

    def committed_counts(self, group: str) -> tuple[int, ...]:
        """Return each chain's draws in the manifest that was last read or written, if any."""
        return self._manifest.counts.get(group, ()) if self._manifest else ()

    def commit(self, manifest: Manifest) -> None:
        """Make the chunks durable, then their checksums, and then the manifest."""
        if self._lengths is None:
            with self.open_h5() as file:
                self._lengths = ShownLengths(self.storage, file, manifest)
        self._lengths.shrink_coordinates(manifest.counts)
        self.storage.sync()
        datasets = [dataset for parts in self._datasets.values() for _, dataset in parts]
        had_deferred = [dataset.write_deferred_checksums() for dataset in datasets]
        if any(had_deferred):
            self.storage.sync()
        serial, text = self._serial + 1, manifest.to_json().encode()
        body = SLOT_HEADER.pack(0, serial, len(text))[_CRC_BYTES:] + text
        slot = zlib.crc32(body).to_bytes(_CRC_BYTES, "little") + body
        offsets = [self._slots_offset, self._slots_offset + self.slot_bytes]
        first, second = sorted(offsets, key=lambda at: at == self._intact_offset)
        self._lengths.resize(manifest.counts, coordinates=False)
        self.storage.write_at(first, slot)
        self._manifest, self._serial, self._intact_offset = manifest, serial, first
        self.storage.sync()
        self._lengths.resize(manifest.counts, coordinates=True)
        self.storage.write_at(second, slot)

    def shape(self, array: ArraySpec) -> tuple[int, ...]:
        """Return the shape that the file has room for."""
        _, dataset = self._datasets_of(array)[0]
        return tuple(dataset.shape)

    def write(self, piece: Piece) -> None:
        """Store as much of the piece as the file has room for."""
        for dataset, in_dataset, in_region, counts in self._split(piece.array, piece.region):
            dataset.write(in_dataset, piece.values[in_region], counts)

    def read(self, array: ArraySpec, region: Region) -> np.ndarray:
        """Return one region, and raise if any of it is missing or fails its checksum."""
        if array.dtype == "str":
            with self.open_h5() as file:
                return np.asarray(file[array.path].asstr()[region], object)
        out = np.empty([axis.stop - axis.start for axis in region], netcdf_dtype(array.numpy_dtype))
        found = 0
        for dataset, in_dataset, in_region, counts in self._split(array, region):
            dataset.read(in_dataset, out[in_region], counts)
            found += out[in_region].size
        if found < out.size:
            raise OSError("the file holds fewer values than its manifest says")
        return out.astype(array.numpy_dtype, copy=False)

    def written_regions(self, array: ArraySpec) -> Iterator[Region]:
        """Yield what has been written of an array, a chunk at a time."""
        for first, dataset in self._datasets_of(array):
            for region in dataset.written_regions():
                if first:
                    draws = slice(region[1].start + first, region[1].stop + first)
                    region = (region[0], draws, *region[2:])
                yield region

    def _describe(self) -> str:
        """Say what a file is that is not a trace."""
        try:
            with self.open_h5() as file:
                names = ", ".join(map(repr, list(file)[:_MAX_NAMES_SHOWN])) or "nothing"
        except _H5PY_ERRORS:
            return "damaged, or is no HDF5 file"
        return f"another program's HDF5 file, which holds {names}"

    def _split(
        self, array: ArraySpec, region: Region
    ) -> Iterator[tuple[ChunkedDataset, Region, Region | EllipsisType, list[int]]]:
        """Yield each dataset of an array, its share of `region`, and its committed draws.

        The share is given twice: as a region of the dataset, and as an index into `region`.
        """
        for first, dataset in self._datasets_of(array):
            in_dataset, in_region = [], []
            for i, (axis, size) in enumerate(zip(region, dataset.shape, strict=True)):
                shift = first if i == 1 else 0
                start = max(axis.start, shift)
                stop = max(min(axis.stop, shift + size), start)
                in_dataset.append(slice(start - shift, stop - shift))
                in_region.append(slice(start - axis.start, stop - axis.start))
            counts = [count - first for count in self.committed_counts(array.group)]
            yield dataset, tuple(in_dataset), tuple(in_region) or ..., counts

    def _datasets_of(self, array: ArraySpec) -> list[tuple[int, ChunkedDataset]]:
        """Return an array's dataset and any at its `ahead_path`, each after its first draw."""
        if array.path not in self._datasets:
            offset, has_draws = self._checksums_offset, array.role == "draws"
            with self.open_h5() as file:
                found = [(0, main := file[array.path])]
                if has_draws and ahead_path(array) in file:
                    found.append((full_shape(main)[1], file[ahead_path(array)]))
                self._datasets[array.path] = [
                    (first, ChunkedDataset(self.storage, dataset, offset, has_draws=has_draws))
                    for first, dataset in found
                ]
        return self._datasets[array.path]
