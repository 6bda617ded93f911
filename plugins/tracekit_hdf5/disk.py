"""A local file written in place, and the lock that keeps a second writer away from it."""

import contextlib
import os
from pathlib import Path

from tracekit import Target, TargetError
from tracekit_zarr.folder import sync_path, take_lock


class LocalFile:
    def __init__(self, path: Path, writable: bool) -> None:
        self.handle = open(path, "r+b" if writable else "rb", buffering=0)  # noqa: SIM115

    def is_at(self, path: Path) -> bool:
        return path.exists() and os.path.samestat(os.fstat(self.handle.fileno()), path.stat())

    def read_at(self, offset: int, size: int) -> bytes:
        data = os.pread(self.handle.fileno(), size, offset)
        if len(data) < size:
            raise OSError("the file is cut short")
        return data

    def write_at(self, offset: int, data: bytes | memoryview) -> None:
        done = 0
        while done < len(data):  # a disk that fills up first takes a part, and then says so
            done += os.pwrite(self.handle.fileno(), memoryview(data)[done:], offset + done)

    def sync(self) -> None:
        os.fsync(self.handle.fileno())


class WriterLock:
    """A file beside the trace: a lock on the trace itself would shut HDF5's own readers out."""

    def __init__(self, path: Path, target: Target) -> None:
        self._path = path.with_name(path.name + ".lock")
        self._created = [parent for parent in path.parents if not parent.exists()]
        path.parent.mkdir(parents=True, exist_ok=True)
        for folder in self._created:
            sync_path(folder.parent)
        while True:
            self._path.touch()
            self._file = LocalFile(self._path, writable=True)
            try:
                take_lock(self._file.handle.fileno(), target)
            except TargetError:
                self._file.handle.close()
                raise
            if self._file.is_at(self._path):
                return
            self._file.handle.close()  # its last holder removed it meanwhile

    def release(self) -> None:
        if not self._file.handle.closed:
            self._path.unlink(missing_ok=True)
            self._file.handle.close()
            with contextlib.suppress(OSError):  # a folder that holds anything stays
                for folder in self._created:
                    folder.rmdir()
