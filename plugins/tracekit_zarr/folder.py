"""A local folder of files that are replaced atomically and made durable on request."""

import contextlib
import fcntl
import os
import shutil
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from tracekit import InputError, Target, TargetError
from tracekit_zarr.files import revoked

_PARTIAL = ".partial"
_SYNCS_IN_FLIGHT = 8


class Folder:
    """zarr-python's own local store never calls fsync, so a power cut could undo its commits."""

    def __init__(self, target: Target, writable: bool) -> None:
        self._root = Path(target.location)
        self._created: list[Path] = []
        self._lock: int | None = None
        self._ticket: Path | None = None
        self._changed_folders: set[Path] = set()
        self._syncs: deque[Future[None]] = deque()
        self._syncer = ThreadPoolExecutor(1, "tracekit-fsync")
        if target.storage_options:
            raise InputError(f"{target} is a local path, so it takes no storage_options.")
        if self._root.exists() and not self._root.is_dir():
            raise TargetError(f"{target} is a file, not a trace. Choose another target.")
        if writable:
            self._created = self._make_folders(self._root)
            self._take_lock(target)

    def get(self, key: str, start: int = 0, stop: int | None = None) -> bytes | None:
        """Bytes of a file, counting from its end if `start` is negative; None if it is missing."""
        try:
            with open(self._root / key, "rb") as file:
                if start < 0:
                    start = max(os.fstat(file.fileno()).st_size + start, 0)
                file.seek(start)
                return file.read(-1 if stop is None else stop - start)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def put(self, key: str, data: bytes | memoryview) -> None:
        path = self._root / key
        if self._ticket is None:
            partial = path.with_name(path.name + _PARTIAL)
            self._make_folders(path.parent)
        elif not (partial := self._ticket.with_name(_PARTIAL)).parent.exists():
            raise revoked()
        # A file that is replaced may hold committed draws, so its successor must be on disk
        # first. A new one can reach the disk while the next is being encoded.
        replacing = path.exists()
        try:
            with open(partial, "wb") as file:
                file.write(data)
            if replacing:
                sync_path(partial)
            os.replace(partial, path)
        except BaseException:
            partial.unlink(missing_ok=True)
            raise
        self._changed_folders.add(path.parent)
        if not replacing:
            self._syncs.append(self._syncer.submit(sync_path, path))
            self._await_syncs(_SYNCS_IN_FLIGHT)

    def fence(self, ticket: str) -> None:
        """Files are written beside the ticket: once that folder is gone, no rename can succeed."""
        self._ticket = self._root / ticket

    def sync(self) -> None:
        """Make every earlier `put` durable."""
        self._await_syncs(0)
        for folder in self._changed_folders:
            with contextlib.suppress(FileNotFoundError):  # removed since
                sync_path(folder)
        self._changed_folders.clear()

    def names(self, key: str = "") -> list[str]:
        """What a folder holds, apart from a root document that a kill left half written."""
        found = os.listdir(self._root / key) if (self._root / key).is_dir() else []
        return [name for name in found if name != "zarr.json" + _PARTIAL]

    def remove(self, key: str) -> None:
        self._await_syncs(0)
        path = self._root / key
        if path.is_dir() and not path.is_symlink():
            # A guest may still be adding a file. Its next attempt then finds no folder.
            shutil.rmtree(path, ignore_errors=True)
            if path.exists():
                shutil.rmtree(path.rename(path.with_name(f"{path.name}.{os.getpid()}{_PARTIAL}")))
        else:
            path.unlink(missing_ok=True)

    def close(self) -> None:
        self._syncer.shutdown()
        with contextlib.suppress(OSError):  # a folder that holds anything stays
            while self._created:
                self._created.pop().rmdir()
        self._created.clear()
        if self._lock is not None:
            # Closing alone would leave the lock with any child that was forked meanwhile.
            with contextlib.suppress(OSError):
                fcntl.flock(self._lock, fcntl.LOCK_UN)
            os.close(self._lock)
            self._lock = None

    def _take_lock(self, target: Target) -> None:
        """Lock the folder itself: the system releases that when the writer dies."""
        self._lock = os.open(self._root, os.O_RDONLY)
        try:
            take_lock(self._lock, target)
        except TargetError:
            self._created.clear()
            self.close()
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


def take_lock(descriptor: int, target: Target) -> None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise TargetError(
            f"Another writer has {target} open. Let it finish, or choose another target."
        ) from None
    except OSError:
        pass  # some network file systems have no locks


def sync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
