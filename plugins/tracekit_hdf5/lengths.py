"""Showing other readers only the committed draws, by changing each dataset's length in place.

A dataset keeps its place for the whole run, and its full length as its maximum. HDF5's own resizing
would free and allocate chunks, which a crash could corrupt. But the present length is eight bytes
in the dataset's header, and in the oldest version of that header no checksum covers them.
"""

import struct
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import h5py

from tracekit import Manifest
from tracekit_hdf5.chunks import Storage

# From the HDF5 File Format Specification: "Version 1 Data Object Header Prefix", and its messages.
_PREFIX = struct.Struct("<B7xI4x")  # the version, and the size of the first block of messages
_MESSAGE = struct.Struct("<HH4x")  # the type and the size
_CONTINUATION = struct.Struct("<QQ")  # the address and the size of a further block
_DATASPACE = struct.Struct("<BBB5x")  # the version, the rank, and whether a maximum follows
_LENGTH = struct.Struct("<Q")
_DATASPACE_TYPE, _CONTINUATION_TYPE = 0x01, 0x10


class _DrawAxis(NamedTuple):
    """The axis of draws of one dataset."""

    group: str
    header: int
    axis: int
    is_coordinate: bool


class ShownLengths:
    """The number of draws that other readers see in each of a file's groups.

    They take a variable's length from the coordinate `draw`, and pad one that is shorter. So the
    coordinate is the first to shrink and the last to grow, with a sync in between.
    """

    def __init__(self, storage: Storage, file: h5py.File, manifest: Manifest) -> None:
        self._storage = storage
        self._shown: dict[_DrawAxis, int] = {}
        for array in manifest.layout.arrays:
            if array.group in manifest.counts and "draw" in array.dims:
                dataset, axis = file[array.path], array.dims.index("draw")
                header = h5py.h5o.get_info(dataset.id).addr
                found = _DrawAxis(array.group, header, axis, array.name == "draw")
                self._shown[found] = dataset.shape[axis]

    def shrink_coordinates(self, counts: Mapping[str, tuple[int, ...]]) -> None:
        """Hide the draws that a commit is about to take back, or that a new file lacks."""
        for axis, length in self._changes(counts):
            if axis.is_coordinate and length < self._shown[axis]:
                self._show(axis, length)

    def resize(self, counts: Mapping[str, tuple[int, ...]], *, coordinates: bool) -> None:
        """Give the coordinates, or else the variables, the length that every chain has."""
        for axis, length in self._changes(counts):
            if axis.is_coordinate == coordinates:
                self._show(axis, length)

    def _changes(self, counts: Mapping[str, tuple[int, ...]]) -> list[tuple[_DrawAxis, int]]:
        lengths = {group: min(row) for group, row in counts.items()}
        return [
            (axis, lengths[axis.group])
            for axis, shown in self._shown.items()
            if lengths.get(axis.group, shown) != shown
        ]

    def _show(self, axis: _DrawAxis, length: int) -> None:
        # It is looked up each time, as HDF5 may move a message when an attribute is added.
        at = next(at for kind, at in self._messages(axis.header) if kind == _DATASPACE_TYPE)
        version, _, flags = _DATASPACE.unpack(self._storage.read_at(at, _DATASPACE.size))
        if version != 1 or not flags & 1:
            raise OSError("another program has rewritten the file's datasets")
        at += _DATASPACE.size + axis.axis * _LENGTH.size
        self._storage.write_at(at, _LENGTH.pack(length))
        self._shown[axis] = length

    def _messages(self, header: int) -> Iterator[tuple[int, int]]:
        """Yield the type and the address of each message in an object's header."""
        read = self._storage.read_at
        version, size = _PREFIX.unpack(read(header, _PREFIX.size))
        if version != 1:
            raise OSError("another program has rewritten the file's datasets")
        blocks = [(header + _PREFIX.size, size)]
        for start, size in blocks:
            at = start
            while at + _MESSAGE.size <= start + size:
                kind, length = _MESSAGE.unpack(read(at, _MESSAGE.size))
                at += _MESSAGE.size
                if kind == _CONTINUATION_TYPE:
                    blocks.append(_CONTINUATION.unpack(read(at, _CONTINUATION.size)))
                yield kind, at
                at += length
