"""Noticing that another program's files have changed since a trace was opened from them."""

import hashlib
import os
import posixpath
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
from fsspec import AbstractFileSystem

from tracekit.errors import TargetError
from tracekit.target import Target

_TAGS = ("ETag", "etag", "generation", "mtime", "last_modified", "created")
"""What the various remote file systems call a fact that changes with a file's content."""


@dataclass(frozen=True)
class FileVersions:
    """The state of a file, or of all the files in a folder, in sixteen bytes each."""

    target: Target
    root: str
    names: np.ndarray
    """A sorted digest of each file's path."""
    versions: np.ndarray

    @classmethod
    def of(cls, target: Target, fs: AbstractFileSystem, path: str) -> "FileVersions":
        """Note how the files at a path are now."""
        listed: Iterable[Mapping[str, object]] = [fs.info(path)]
        if fs.isdir(path):
            folders = fs.walk(path, detail=True)
            listed = (info for _, _, files in folders for info in files.values())
        pairs = np.fromiter(
            ((_digest(info["name"]), _version(fs, info)) for info in listed), "uint64, uint64"
        )
        pairs.sort()
        return cls(target, path.rstrip("/"), pairs["f0"].copy(), pairs["f1"].copy())

    def require_same(self, fs: AbstractFileSystem, keys: Iterable[str]) -> None:
        """Raise if any of these files was changed, removed or added. "" is the path itself."""
        fs.invalidate_cache()
        for key in keys:
            path = posixpath.join(self.root, key).rstrip("/")
            at = int(self.names.searchsorted(name := np.uint64(_digest(path))))
            before = int(self.versions[at]) if name in self.names[at : at + 1] else None
            try:
                now = _version(fs, fs.info(path))
            except (FileNotFoundError, NotADirectoryError):
                now = None
            if now != before:
                raise TargetError(
                    f"{self.target} was changed or removed after it was opened. Open it again."
                )


def _version(fs: AbstractFileSystem, info: Mapping[str, object]) -> int:
    """Return a digest of what a file system says of a file. A link stands for what it leads to."""
    if info.get("islink"):
        info = fs.info(os.path.realpath(str(info["name"])))
    if "ino" in info:
        return _digest([info["size"], info["mtime"], info["ino"]])
    tag = next((info[key] for key in _TAGS if info.get(key)), None)
    return _digest([info["size"], str(tag).strip('"')])


def _digest(facts: object) -> int:
    """Return 64 bits that stand for a name or for some facts."""
    return int.from_bytes(hashlib.blake2b(ascii(facts).encode(), digest_size=8).digest())
