"""Checking HDF5's heaps of text as it reads them, since a damaged one makes it loop for ever."""

import gc
import io
import os
import struct
from typing import IO, TYPE_CHECKING

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_SIGNATURE = b"GCOL\x01\0\0\0"  # of a global heap collection. Its size follows.
_HEADER = struct.Struct("<H6xQ")  # an object's index and size. The heap's header is as long.
_MAX_BYTES_CHECKED = 2**24  # A damaged size must not take all memory.


class HeapCheckingFile(io.RawIOBase):
    """Wraps a file that h5py will read, so that a damaged heap of text raises `OSError`.

    The HDF5 library would otherwise loop for ever. It can be pickled if `handle` can.
    """

    def __init__(self, handle: IO[bytes]) -> None:
        self._handle = handle

    def __reduce__(self) -> tuple[type, tuple[IO[bytes]]]:
        return HeapCheckingFile, (self._handle,)

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        return self._handle.seek(offset, whence)

    def tell(self) -> int:
        return self._handle.tell()

    def readinto(self, buffer: "WriteableBuffer", /) -> int:
        # h5py holds its lock while fsspec's thread fetches. If that thread collected garbage, it
        # would wait for the lock to free an object of h5py, and neither would ever go on.
        collects = gc.isenabled()
        gc.disable()
        try:
            return self._read_and_check(buffer)
        finally:
            if collects:
                gc.enable()

    def _read_and_check(self, buffer: "WriteableBuffer") -> int:
        out, start = memoryview(buffer).cast("B"), self.tell()
        count: int = self._handle.readinto(out)  # type: ignore[attr-defined]
        if count >= _HEADER.size and out[: len(_SIGNATURE)] == _SIGNATURE:
            _, size = _HEADER.unpack_from(out)
            self.seek(start)
            _check_heap(self._handle.read(min(size, _MAX_BYTES_CHECKED)), size)
            self.seek(start + count)
        return count


def _check_heap(data: bytes, heap_size: int) -> None:
    """Step from object to object as HDF5 does. The one with the index 0 is the free space."""
    position = _HEADER.size
    while position + _HEADER.size <= len(data):
        index, size = _HEADER.unpack_from(data, position)
        step = _HEADER.size + size + -size % 8 if index else size
        if not 0 < step <= heap_size - position:
            raise OSError("a heap of the file's text is damaged")
        position += step
