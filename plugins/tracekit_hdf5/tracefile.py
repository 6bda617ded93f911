"""One built file: its manifest and its arrays. h5py only says where things are."""

import struct
import zlib
from collections.abc import Iterator
from typing import Any, Protocol

import h5py
import numpy as np
from numpy.typing import NDArray

from tracekit import ArraySpec, FormatError, Manifest, Piece, Region, Target, TargetError
from tracekit_hdf5.chunks import Bytes, Chunks
from tracekit_hdf5.structure import CHECKSUMS, MANIFEST, ahead_path, built_groups, netcdf_dtype

_SLOT = struct.Struct("<IQI")  # a checksum of the rest, a serial number, the text's length
SLOT_OVERHEAD = _SLOT.size
_NAMES_SHOWN = 5


class Storage(Bytes, Protocol):
    handle: Any
    """A file object for h5py. With one, HDF5 takes no lock and shares no state."""


class TraceFile:
    """The manifest has two slots. A commit overwrites the older, so a torn one does no harm."""

    def __init__(self, storage: Storage, target: Target) -> None:
        self.storage, self._target = storage, target
        self._parts: dict[str, list[Chunks]] = {}
        self._manifest: tuple[int, Manifest] | None = None
        try:
            with self.open_h5() as file:
                self._slots = int(file[MANIFEST].id.get_offset())
                self.slot_bytes = int(file[MANIFEST].size) // 2
                self._checksums = int(file[CHECKSUMS].id.get_offset())
                self.built_groups = built_groups(file)
        except (OSError, LookupError, TypeError, AttributeError, ValueError) as error:
            if "truncated file" in str(error):
                raise FormatError(f"{target} is cut short. Restore it from a copy.") from error
            raise TargetError(
                f"{target} is {self._describe()}. It is not a tracekit trace, and is left as it is."
            ) from error

    def manifest(self) -> Manifest | None:
        """The newest intact one. None for a file that holds only what a removed trace left."""
        if self.built_groups == []:
            return None
        offsets = [self._slots, self._slots + self.slot_bytes]
        for _ in range(3):  # a writer may replace both slots while they are being read
            headers = [(*_SLOT.unpack(self.storage.read_at(at, _SLOT.size)), at) for at in offsets]
            for checksum, serial, size, at in sorted(headers, key=lambda header: -header[1]):
                if self._manifest and self._manifest[0] == serial:
                    return self._manifest[1]
                slot = self.storage.read_at(at, min(_SLOT.size + size, self.slot_bytes))
                if size and zlib.crc32(slot[4:]) == checksum:
                    self._manifest = serial, Manifest.from_json(slot[_SLOT.size :])
                    return self._manifest[1]
        raise FormatError(f"The manifest of {self._target} is damaged. Restore it from a copy.")

    def committed_counts(self, group: str) -> tuple[int, ...]:
        """Each chain's draws in the manifest that was read or written last, if that has them."""
        return self._manifest[1].counts.get(group, ()) if self._manifest else ()

    def commit(self, manifest: Manifest) -> None:
        """Make the chunks durable, then their checksums, and then the manifest."""
        self.storage.sync()
        deferred = [c.write_deferred_checksums() for part in self._parts.values() for c in part]
        if any(deferred):
            self.storage.sync()
        self._write_manifest(manifest)
        self.storage.sync()

    def _write_manifest(self, manifest: Manifest) -> None:
        serial = self._manifest[0] + 1 if self._manifest else 1
        text = manifest.to_json().encode()
        body = _SLOT.pack(0, serial, len(text))[4:] + text
        slot = zlib.crc32(body).to_bytes(4, "little") + body
        self.storage.write_at(self._slots + serial % 2 * self.slot_bytes, slot)
        self._manifest = serial, manifest

    def length(self, array: ArraySpec) -> tuple[int, ...]:
        """The shape that other readers see."""
        return tuple(self._chunks(array)[0].shape)

    def write(self, piece: Piece) -> None:
        """Store as much of the piece as the file has room for."""
        array, region, values = piece
        counts = self.committed_counts(array.group)
        for chunks, stored, within, first in self._places(array, region):
            chunks.write(stored, values[within], [count - first for count in counts])

    def read(self, array: ArraySpec, region: Region) -> NDArray[Any]:
        if array.dtype == "str":
            with self.open_h5() as file:
                return np.asarray(file[array.path].asstr()[region], object)
        out = np.empty([axis.stop - axis.start for axis in region], netcdf_dtype(array.numpy_dtype))
        counts = self.committed_counts(array.group)
        found = 0
        for chunks, stored, within, first in self._places(array, region):
            chunks.read(stored, out[within], [count - first for count in counts])
            found += out[within].size
        if found < out.size:
            raise OSError("the file holds fewer values than its manifest says")
        return out.astype(array.numpy_dtype, copy=False)

    def written(self, array: ArraySpec) -> Iterator[Region]:
        first = 0
        for chunks in self._chunks(array):
            for region in chunks.written():
                if first:
                    draws = slice(region[1].start + first, region[1].stop + first)
                    region = (region[0], draws, *region[2:])
                yield region
            first = chunks.shape[1] if array.role == "draws" else 0

    def _describe(self) -> str:
        """Say what a file is that is not a trace."""
        try:
            with self.open_h5() as file:
                names = ", ".join(map(repr, list(file)[:_NAMES_SHOWN])) or "nothing"
        except OSError:
            return "a file that HDF5 cannot open"
        return f"an HDF5 file of another program's, which holds {names}"

    def _places(
        self, array: ArraySpec, region: Region
    ) -> Iterator[tuple[Chunks, Region, Any, int]]:
        """Each dataset that holds some of `region`: where, which part, and its first draw."""
        first = 0
        for chunks in self._chunks(array):
            stored, within = [], []
            for i, (axis, size) in enumerate(zip(region, chunks.shape, strict=True)):
                shift = first if i == 1 else 0
                start = max(axis.start, shift)
                stop = max(min(axis.stop, shift + size), start)
                stored.append(slice(start - shift, stop - shift))
                within.append(slice(start - axis.start, stop - axis.start))
            yield chunks, tuple(stored), tuple(within) or ..., first
            first = chunks.shape[1] if array.role == "draws" else 0

    def _chunks(self, array: ArraySpec) -> list[Chunks]:
        if array.path not in self._parts:
            with self.open_h5() as file:
                self._parts[array.path] = [
                    Chunks(self.storage, file[path], self._checksums, draws=array.role == "draws")
                    for path in (array.path, ahead_path(array))
                    if path == array.path or path in file
                ]
        return self._parts[array.path]

    def open_h5(self) -> Any:
        """Open the file with h5py, for reading."""
        return h5py.File(self.storage.handle, "r")
