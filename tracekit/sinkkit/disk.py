"""Durable operations on local files and folders."""

import contextlib
import ctypes
import errno
import fcntl
import os
import shutil
import stat
from collections.abc import Iterable
from pathlib import Path

renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)  # only Linux has it
_AT_FDCWD = -100  # from <fcntl.h>
_RENAME_EXCHANGE = 2  # from <linux/fs.h>


def fsync(descriptor: int) -> None:
    """Make an open file durable. On macOS, `os.fsync` would leave it in the drive's cache."""
    if (full_sync := getattr(fcntl, "F_FULLFSYNC", None)) is not None:
        try:
            fcntl.fcntl(descriptor, full_sync)
        except OSError as error:
            if error.errno not in (errno.ENOTSUP, errno.ENOTTY, errno.EINVAL):  # a network share
                raise
        else:
            return
    os.fsync(descriptor)


def fsync_path(path: str | Path) -> None:
    """Make a file's content, or a folder's list of names, durable."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fsync(descriptor)
    finally:
        os.close(descriptor)


def copy_permissions(old: os.stat_result, new: str | Path) -> None:
    """Give `new` the mode and group of the file that it replaces, as far as this user may."""
    now = os.stat(new)
    with contextlib.suppress(PermissionError):
        if now.st_mode != old.st_mode:
            os.chmod(new, stat.S_IMODE(old.st_mode))
        if now.st_gid != old.st_gid:
            os.chown(new, -1, old.st_gid)


def copy_outer_permissions(old: str, new: str) -> None:
    """Give a trace the permissions of another, and each file at its top those of its namesake."""
    for name in ("", *(os.listdir(new) if os.path.isdir(new) else ())):
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            copy_permissions(Path(old, name).stat(), Path(new, name))


def make_folder_for(path: Path, folder: Path) -> None:
    """Make a folder that only those can enter who may read `path`."""
    folder.mkdir(0o700, exist_ok=True)
    with contextlib.suppress(FileNotFoundError, PermissionError):
        old = path.stat()
        may_enter = 0 if path.is_dir() else (old.st_mode & 0o444) >> 2
        os.chown(folder, -1, old.st_gid)
        folder.chmod(stat.S_IMODE(old.st_mode) | may_enter | 0o700)
    fsync_path(folder.parent)


def is_same_file(path: str | Path, descriptor: int) -> bool:
    """Return whether `path` still names the file that `descriptor` has open."""
    try:
        return os.path.samestat(os.stat(path), os.fstat(descriptor))
    except (FileNotFoundError, NotADirectoryError):
        return False


def link_into(folder: Path, paths: Iterable[Path]) -> None:
    """Link these files and folders into `folder`, and leave them where they are too."""
    for path in paths:
        if path.is_symlink():
            (folder / path.name).symlink_to(path.readlink())
        elif path.is_dir():
            shutil.copytree(path, folder / path.name, symlinks=True, copy_function=_link_or_copy)
        else:
            _link_or_copy(path, folder / path.name)
    for inner, _, _ in os.walk(folder):
        fsync_path(inner)


def swap_folders(new: Path, old: Path) -> None:
    """Swap two folders: in one step where the file system can, and otherwise by renames."""
    copy_permissions(old.stat(), new)
    arguments = _AT_FDCWD, os.fsencode(new), _AT_FDCWD, os.fsencode(old), _RENAME_EXCHANGE
    if renameat2 is None or renameat2(*arguments) != 0:
        aside = new.with_suffix(".replaced")
        try:
            os.rename(old, aside)
            os.rename(new, old)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.rename(aside, new if old.exists() else old)
    fsync_path(old.parent)


def _link_or_copy(source: str | Path, destination: str | Path) -> None:
    """Make a hard link to a file, or else a durable copy of it."""
    try:
        os.link(source, destination)
    except OSError:  # the file system has no hard links, or the file is another user's
        shutil.copy2(source, destination)
        fsync_path(destination)
