"""A file for HDF5 to change, through which no failed write goes unnoticed.

HDF5 writes small values only when their dataset is freed, and h5py ignores an error then. It can
also crash if it reads back what it failed to write. So its writes gather in memory, and
stay there if they cannot be stored. Closing the file then raises.
"""

import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from tracekit import split_region
from tracekit_hdf5.disk import LocalFile

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer, WriteableBuffer

_PAGE_BYTES = 2**15
_MAX_PAGES = 16
_MAX_PAGES_AFTER_ERROR = 2**11  # Only a copy of large arrays writes more, and that can fail safely.


class PagedFile(io.RawIOBase):
    """An existing file, with its latest changes in memory. HDF5 takes no lock on a file object."""

    def __init__(self, path: Path) -> None:
        self._file = LocalFile(path, before_write=lambda: None)
        self._descriptor = self._file.handle.fileno()
        self._position, self._size = 0, os.fstat(self._descriptor).st_size
        self._pages: dict[int, bytearray] = {}
        self._error: BaseException | None = None

    def readable(self) -> bool:
        return True

    writable = seekable = readable

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: "WriteableBuffer", /) -> int:
        out, start = memoryview(buffer).cast("B"), self._position
        self._position = max(min(start + len(out), self._size), start)
        for page, in_page, in_out in self._pages_from(start):
            if page in self._pages:
                out[in_out] = self._pages[page][in_page]
            else:
                out[in_out] = self._stored(start + in_out.start, in_out.stop - in_out.start)
        return self._position - start

    def write(self, buffer: "ReadableBuffer", /) -> int:
        data, start = memoryview(buffer).cast("B"), self._position
        self._position += len(data)
        self._size = max(self._size, self._position)
        try:
            for page, in_page, in_data in self._pages_from(start):
                if page not in self._pages:
                    self._make_room()
                    self._pages[page] = bytearray(self._stored(page * _PAGE_BYTES, _PAGE_BYTES))
                self._pages[page][in_page] = data[in_data]
        except BaseException as error:
            self._error = self._error or error
            raise
        return len(data)

    def truncate(self, size: int | None = None, /) -> int:
        position, size = self._position, self._position if size is None else size
        for start in range(size, self._size, _PAGE_BYTES):  # It may grow over these bytes again.
            self.seek(start)
            self.write(bytes(min(_PAGE_BYTES, self._size - start)))
        self._position, self._size = position, size
        return size

    def close(self) -> None:
        """Store what is left, and raise the first error that any write has met."""
        if self.closed:
            return
        super().close()
        with self._file.handle:
            if self._error is not None:
                raise self._error
            self._store_pages()
            os.ftruncate(self._descriptor, self._size)

    def _make_room(self) -> None:
        if self._error is None and len(self._pages) >= _MAX_PAGES:
            try:
                self._store_pages()
            except OSError as error:
                self._error = error
        if self._error is not None and len(self._pages) >= _MAX_PAGES_AFTER_ERROR:
            raise self._error

    def _pages_from(self, start: int) -> Iterator[tuple[int, slice, slice]]:
        """Yield each page up to the position, and the part of it and of the bytes from `start`."""
        for part in split_region((slice(start, self._position),), (_PAGE_BYTES,)):
            yield part.tile[0], part.in_tile[0], part.in_region[0]

    def _stored(self, start: int, size: int) -> bytes:
        return os.pread(self._descriptor, size, start).ljust(size, b"\0")

    def _store_pages(self) -> None:
        for page, data in sorted(self._pages.items()):
            start = page * _PAGE_BYTES
            self._file.write_at(start, memoryview(data)[: max(self._size - start, 0)])
        self._pages.clear()
