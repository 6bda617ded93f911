"""The locks that keep a second writer away, where the file system has them."""

import contextlib
import fcntl
import os
from pathlib import Path

from tracekit import Target, TargetError


class Lock:
    """An `flock` on a file or a folder. The system releases it when its process dies."""

    def __init__(self, path: Path, target: Target, flags: int = os.O_RDONLY) -> None:
        self._descriptor: int | None = os.open(path, flags, 0o666)
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.release()
            raise TargetError(
                f"Another writer has {target} open. Let it finish, or choose another target."
            ) from None
        except OSError:
            pass  # some network file systems have no locks; a writer's ticket then guards it

    def is_at(self, path: Path) -> bool:
        """Return whether `path` still names what is locked."""
        return self._descriptor is not None and names_open_file(path, self._descriptor)

    def release(self) -> None:
        if self._descriptor is not None:
            # Closing alone would leave the lock with any child that was forked meanwhile.
            with contextlib.suppress(OSError):
                fcntl.flock(self._descriptor, fcntl.LOCK_UN)
            os.close(self._descriptor)
            self._descriptor = None


class LockFile:
    """A regular file that is locked while it exists. NFS and Lustre share no lock on a folder."""

    def __init__(self, path: Path, target: Target) -> None:
        self._path = path
        while not (lock := Lock(path, target, os.O_RDWR | os.O_CREAT)).is_at(path):
            lock.release()  # its last holder removed it meanwhile
        self._lock = lock

    def release(self) -> None:
        try:
            if self._lock.is_at(self._path):  # or else it is another writer's by now
                self._path.unlink(missing_ok=True)
        finally:
            self._lock.release()


def names_open_file(path: Path, descriptor: int) -> bool:
    """Return whether `path` names the very file that `descriptor` has open."""
    try:
        return os.path.samestat(os.stat(path), os.fstat(descriptor))
    except (FileNotFoundError, NotADirectoryError):
        return False


def taken_over(target: Target) -> TargetError:
    """Make the error for a writer whose target is no longer its own."""
    return TargetError(
        f"Another writer has replaced {target}, or resumed it, or it was moved or deleted. "
        "Give each run its own target, and leave it in place until the run ends."
    )
