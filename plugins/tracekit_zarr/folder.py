"""A local folder of files that are replaced atomically and made durable on request."""

import contextlib
import os
import shutil
import stat
import uuid
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from tracekit import InputError, Target, TargetError, note_progress
from tracekit_zarr.files import Ticket
from tracekit_zarr.locks import Lock, LockFile

_LOCK_FILE = "tracekit.lock"
_PARTIAL = ".partial"
_SYNCS_IN_FLIGHT = 8
_SYNC_THREADS = 4


@dataclass
class _Write:
    """A file that is written under a temporary name, and then renamed."""

    partial: Path
    path: Path
    synced: Future[None] | None = None


class Folder:
    """zarr-python's own local store never calls fsync, so a power cut could undo its commits."""

    def __init__(self, target: Target, writable: bool) -> None:
        self.root = Path(os.path.realpath(target.location))
        self._created: list[Path] = []
        self._locks = contextlib.ExitStack()
        self._ticket: Ticket | None = None
        self._batch: list[_Write] = []
        self._in_batch = False
        self._changed_folders: set[Path] = set()
        self._syncs: deque[Future[None]] = deque()
        self._syncer = ThreadPoolExecutor(_SYNC_THREADS, "tracekit-fsync")
        if target.storage_options:
            raise InputError(f"{target} is a local path, so it takes no storage_options.")
        if self.root.exists() and not self.root.is_dir():
            raise TargetError(f"{target} is a file, not a trace. Choose another target.")
        if writable:
            self._created = self._make_folders(self.root)
            with contextlib.ExitStack() as locks:
                # Writers of version 0.1.0 lock only the folder.
                locks.callback(Lock(self.root, target).release)
                locks.callback(LockFile(self.root / _LOCK_FILE, target).release)
                self._locks = locks.pop_all()

    def get(self, key: str, start: int = 0, stop: int | None = None) -> bytes | None:
        """Bytes of a file, counting from its end if `start` is negative; None if it is missing."""
        try:
            with open(self.root / key, "rb") as file:
                if start < 0:
                    start = max(os.fstat(file.fileno()).st_size + start, 0)
                file.seek(start)
                return file.read(-1 if stop is None else stop - start)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def put(self, key: str, data: bytes | memoryview) -> None:
        note_progress()
        path = self.root / key
        with self.batch(), self._fenced():
            self._make_folders(path.parent)
            partial = self._beside_ticket(f"{len(self._batch)}{_PARTIAL}")
            partial = partial or path.with_name(path.name + _PARTIAL)
            self._batch.append(write := _Write(partial, path))
            with open(partial, "wb") as file:
                if replacing := path.exists():
                    copy_permissions(path.stat(), partial)
                file.write(data)
            # A file that is replaced may hold committed draws, so its successor must be on disk
            # first. A new one can reach the disk while the next is being encoded.
            if replacing:
                write.synced = self._syncer.submit(sync_path, partial)
            else:
                self._rename(write)
                self._batch.pop()

    @contextlib.contextmanager
    def batch(self) -> Iterator[None]:
        """Files are replaced at the end of the block, so that their syncs can overlap."""
        if self._in_batch:
            yield
            return
        self._in_batch = True
        try:
            yield
            with self._fenced():
                for write in self._batch:
                    self._rename(write)
        except BaseException:
            for write in self._batch:
                write.partial.unlink(missing_ok=True)
            raise
        finally:
            self._batch, self._in_batch = [], False

    def fence(self, ticket: Ticket | None) -> None:
        """Files pass through the ticket's folder: once that is gone, no rename can succeed."""
        self._ticket = ticket

    def check_ticket(self) -> None:
        if self._ticket is not None and not (self.root / self._ticket.key).exists():
            raise self._ticket.refusal()

    def check_fencing(self, scratch_key: str) -> bool:
        return True

    def sync(self) -> None:
        """Make every earlier `put` durable."""
        with self._fenced():
            self._await_syncs(0)
        for synced in [self._syncer.submit(sync_path, path) for path in self._changed_folders]:
            with contextlib.suppress(FileNotFoundError):  # removed since
                synced.result()
        self._changed_folders.clear()

    def names(self, key: str = "") -> list[str]:
        """What a folder holds, apart from the lock, and a root document that was half written."""
        found = os.listdir(self.root / key) if (self.root / key).is_dir() else []
        return [name for name in found if name not in (_LOCK_FILE, "zarr.json" + _PARTIAL)]

    def is_file(self, key: str) -> bool:
        return (self.root / key).is_file()

    def remove(self, key: str) -> None:
        note_progress()
        path, name = self.root / key, uuid.uuid4().hex + _PARTIAL
        doomed = self._beside_ticket(name) or path.with_name(name)
        with self._fenced():
            while self._syncs:
                # Any other failure is for `sync` to raise; it must not keep a ticket in place.
                if self._syncs[0].exception() is not None:
                    break
                self._syncs.popleft()
            if not os.path.lexists(path):
                return
            os.rename(path, doomed)  # at one stroke, though another process may be adding to it
        if doomed.is_dir() and not doomed.is_symlink():
            shutil.rmtree(doomed, ignore_errors=True)
        else:
            doomed.unlink(missing_ok=True)

    def remove_if_empty(self, key: str) -> None:
        with contextlib.suppress(OSError):
            (self.root / key).rmdir()

    def close(self) -> None:
        self._syncer.shutdown()
        self._locks.close()
        with contextlib.suppress(OSError):  # a folder that holds anything stays
            while self._created:
                self._created.pop().rmdir()
        self._created.clear()

    def _rename(self, write: _Write) -> None:
        if write.synced is not None:
            write.synced.result()
            note_progress()
        os.replace(write.partial, write.path)
        self._changed_folders.add(write.path.parent)
        if write.synced is None:
            self._syncs.append(self._syncer.submit(sync_path, write.path))
            self._await_syncs(_SYNCS_IN_FLIGHT)

    def _beside_ticket(self, name: str) -> Path | None:
        return None if self._ticket is None else (self.root / self._ticket.key).with_name(name)

    @contextlib.contextmanager
    def _fenced(self) -> Iterator[None]:
        """Check the ticket first, and again if something fails, as its loss may be the cause."""
        self.check_ticket()
        try:
            yield
        except OSError:
            self.check_ticket()
            raise

    def _make_folders(self, path: Path) -> list[Path]:
        missing = []
        while not path.exists():
            missing.append(path)
            path = path.parent
        for folder in reversed(missing):
            folder.mkdir(exist_ok=True)
            self._changed_folders.add(folder.parent)
        return missing[::-1]

    def _await_syncs(self, allowed: int) -> None:
        while len(self._syncs) > allowed:
            self._syncs.popleft().result()
            note_progress()


def sync_path(path: Path) -> None:
    """Make a file's content, or a folder's list of names, durable."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def copy_permissions(old: os.stat_result, new: Path) -> None:
    """Give a file the mode and group of the one that it replaces, as far as this user may."""
    with contextlib.suppress(PermissionError):
        os.chmod(new, stat.S_IMODE(old.st_mode))
        os.chown(new, -1, old.st_gid)
