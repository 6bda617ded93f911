"""A local file written in place, and what keeps a second writer away from it."""

import contextlib
import os
import re
import uuid
from collections.abc import Callable
from pathlib import Path

from tracekit import Target
from tracekit_zarr.folder import copy_permissions, sync_path
from tracekit_zarr.locks import LockFile, names_open_file, taken_over


class LocalFile:
    """An open file. It is writable if it has a `before_write`, which raises to forbid a write."""

    def __init__(self, path: Path, before_write: Callable[[], None] | None = None) -> None:
        self.handle = open(path, "r+b" if before_write else "rb", buffering=0)  # noqa: SIM115
        self._before_write = before_write

    def is_at(self, path: Path) -> bool:
        return names_open_file(path, self.handle.fileno())

    def read_at(self, offset: int, size: int) -> bytes:
        data = os.pread(self.handle.fileno(), size, offset)
        if len(data) < size:
            raise OSError("the file is cut short")
        return data

    def write_at(self, offset: int, data: bytes | memoryview) -> None:
        assert self._before_write is not None, "the file was opened for reading"
        self._before_write()
        done = 0
        while done < len(data):  # a disk that fills up first takes a part, and then says so
            done += os.pwrite(self.handle.fileno(), memoryview(data)[done:], offset + done)

    def sync(self) -> None:
        os.fsync(self.handle.fileno())


class Ownership:
    """A writer's hold on a path: a lock and, in case locks do not work, a ticket.

    Both are files beside the trace, as a lock on the trace itself would shut HDF5's readers out.
    A new writer removes every other's ticket and draft.
    """

    def __init__(self, path: Path, target: Target) -> None:
        self._path, self._target = path, target
        self._created = [parent for parent in path.parents if not parent.exists()]
        path.parent.mkdir(parents=True, exist_ok=True)
        for folder in self._created:
            sync_path(folder.parent)
        self._lock = LockFile(path.with_name(path.name + ".lock"), target)
        own = f"{path.name}.{uuid.uuid4().hex[:8]}"
        self._ticket, self.draft = path.with_name(f"{own}.ticket"), path.with_name(f"{own}.partial")
        self.is_taken = False
        self._file: LocalFile | None = None
        """What this writer found or put at the path, kept open so that its inode is not reused."""
        self._permissions: os.stat_result | None = None

    def take(self) -> None:
        """Of writers that do this at the same moment, at most one keeps its ticket."""
        self._ticket.touch()
        self.is_taken = True
        endings = r"\.([0-9a-f]{8}\.(ticket|partial)|partial)"  # the last is a draft of 0.1.0's
        others = re.compile(re.escape(self._path.name) + endings)
        for name in filter(others.fullmatch, os.listdir(self._path.parent)):
            if name != self._ticket.name:
                self._path.with_name(name).unlink(missing_ok=True)
        self._hold(self._path if self._path.exists() else None)

    def check_ticket(self) -> None:
        """Raise unless this writer still has its ticket."""
        try:
            os.close(os.open(self._ticket, os.O_RDONLY))  # NFS would answer a stat from its cache
        except (FileNotFoundError, NotADirectoryError):
            raise taken_over(self._target) from None

    def check(self) -> None:
        """Raise unless this writer has its ticket, and the path names the file that it expects."""
        self.check_ticket()
        if not (self._file.is_at(self._path) if self._file else not self._path.exists()):
            raise taken_over(self._target)

    def start_draft(self) -> None:
        """Make an empty draft. An earlier one stays readable while it is open."""
        self.check()
        self.draft.unlink(missing_ok=True)
        self.draft.touch(0o666 if self._permissions is None else 0o600)

    def publish(self, file: Path) -> None:
        """Rename a file to the path, with the permissions of the one that was there."""
        self.check()
        if self._permissions is not None:
            copy_permissions(self._path.stat() if self._file else self._permissions, file)
        os.replace(file, self._path)
        self._hold(self._path)
        sync_path(self._path.parent)

    def remove(self) -> None:
        """Remove the file at the path."""
        self.check()
        self._path.unlink(missing_ok=True)
        self._hold(None)

    def give_up_ticket(self) -> None:
        self.is_taken = False
        self._hold(None)
        for path in (self.draft, self._ticket):
            path.unlink(missing_ok=True)

    def release(self) -> None:
        try:
            self.give_up_ticket()
        finally:
            self._lock.release()
        with contextlib.suppress(OSError):  # a folder that holds anything stays
            while self._created:
                self._created.pop(0).rmdir()

    def _hold(self, path: Path | None) -> None:
        if self._file is not None:
            self._file.handle.close()
        self._file = None if path is None else LocalFile(path)
        if path is not None:
            self._permissions = path.stat()
