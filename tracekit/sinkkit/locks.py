"""Keeping a target to one writer: by a lock where locks work, and otherwise by taking it over."""

import contextlib
import fcntl
import os
from collections.abc import Callable
from pathlib import Path

from tracekit.errors import TargetError
from tracekit.sinkkit.disk import fsync_path, is_same_file
from tracekit.target import Target


class WriterLock:
    """A lock file that keeps a second writer away. The system frees it if its process dies.

    Making one creates the file at `path` and any missing folders above it, and raises
    `TargetError` if another writer holds it. It is a regular file because NFS and Lustre do not
    share locks on folders between machines.
    """

    def __init__(self, path: str | Path, target: Target) -> None:
        self._path = Path(path)
        self._new_folders = [folder for folder in self._path.parents if not folder.exists()]
        self._path.parent.mkdir(parents=True, exist_ok=True)
        for folder in self._new_folders:
            fsync_path(folder.parent)
        while not is_same_file(path, descriptor := _lock(path, target)):
            _unlock(descriptor)  # its last holder removed the file meanwhile
        self._descriptor: int | None = descriptor

    def release(self) -> None:
        """Remove the lock file, and the new folders if they are empty. A second call is a no-op."""
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is None:
            return
        try:
            if is_same_file(self._path, descriptor):  # otherwise it is another writer's by now
                self._path.unlink(missing_ok=True)
        finally:
            _unlock(descriptor)
        with contextlib.suppress(OSError):  # a folder that holds anything stays
            for folder in self._new_folders:
                folder.rmdir()


def _lock(path: str | Path, target: Target) -> int:
    """Open and `flock` a file, and return the descriptor to pass to `_unlock`."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        _unlock(descriptor)
        raise TargetError(
            f"Another writer has {target} open. Let it finish, or choose another target."
        ) from None
    except OSError:
        pass  # some network file systems have no locks; there the writer's ticket guards it
    return descriptor


def _unlock(descriptor: int) -> None:
    """Release a lock and close it. Closing alone would leave the lock with any forked child."""
    with contextlib.suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_UN)
    os.close(descriptor)


def take_over(target: Target, take: Callable[[], None], is_unchanged: Callable[[], bool]) -> None:
    """Call `take()` to shut every other writer out, unless the trace has changed since it was read.

    tracekit decides what to write from the manifest that it last read, so `is_unchanged()` must
    say whether that one is still stored. It is asked before `take()`, so that a writer which is
    making progress is not disturbed, and again after it, in case a commit came in between. If it
    returns false, this raises `taken_over_error(target)`.
    """
    if not is_unchanged():
        raise taken_over_error(target)
    take()
    if not is_unchanged():
        raise taken_over_error(target)


def taken_over_error(target: Target) -> TargetError:
    """Return the error to raise when a writer finds that its target is no longer its own."""
    return TargetError(
        f"Another writer has replaced {target}, or resumed it, or it was moved or deleted. "
        "Give each run its own target, and leave it in place until the run ends."
    )
