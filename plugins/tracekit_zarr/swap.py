"""Putting one local folder in the place of another."""

import contextlib
import ctypes
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from tracekit_zarr.folder import copy_permissions, sync_path

_renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)  # only Linux has it
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def link_into(folder: Path, paths: Iterable[Path]) -> None:
    """Give `folder` these files and folders too, without moving them."""
    for path in paths:
        if path.is_symlink():
            (folder / path.name).symlink_to(path.readlink())
        elif path.is_dir():
            shutil.copytree(path, folder / path.name, symlinks=True, copy_function=_link)
        else:
            _link(path, folder / path.name)
    for inner, _, _ in os.walk(folder):
        sync_path(Path(inner))


def exchange(new: Path, old: Path) -> None:
    """Swap two folders: in one step where the file system can, and otherwise by renames."""
    copy_permissions(old.stat(), new)
    arguments = _AT_FDCWD, os.fsencode(new), _AT_FDCWD, os.fsencode(old), _RENAME_EXCHANGE
    if _renameat2 is None or _renameat2(*arguments) != 0:
        aside = new.with_suffix(".replaced")
        try:
            os.rename(old, aside)
            os.rename(new, old)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.rename(aside, new if old.exists() else old)
    sync_path(old.parent)


def _link(source: str | Path, destination: str | Path) -> None:
    try:
        os.link(source, destination)
    except OSError:  # the file system has no hard links, or the file is another user's
        shutil.copy2(source, destination)
        sync_path(Path(destination))
