"""Reaching a sink's files behind its back, on a disk or at a URL."""

import contextlib
import os
import shutil
from collections.abc import Mapping

import fsspec


class LocationCutShort(ValueError):
    """The end of a URL is no part of the path that it leads to, as after "?" or "::"."""


class StoredFiles:
    """The files whose paths begin with a location's, each named by the rest of its path.

    A trace in one file is named "", a lock beside it ".lock", and a file inside a folder "/name".
    """

    def __init__(self, location: str, storage_options: Mapping[str, object]) -> None:
        self._is_local = os.path.isabs(location)
        if self._is_local:  # fsspec would take "::" in a folder's name for a chain of URLs.
            self._fs, self._root = fsspec.filesystem("file"), location
        else:
            self._fs, self._root = fsspec.core.url_to_fs(location, **storage_options)
        # Only its random name keeps a location from beginning as the user's own files do.
        if not self._root.endswith(location.rpartition("/")[2]):
            raise LocationCutShort(f"fsspec takes only {self._root!r} for its path")

    def read_all(self) -> dict[str, bytes]:
        """Return the content of every file."""
        return {name: self._fs.cat_file(self._root + name) for name in self.names()}

    def names(self) -> list[str]:
        """List the files."""
        tops = self.tops()
        paths = [path for top in tops for path in self._fs.find(self._root + top)]
        self._fs.invalidate_cache()
        return sorted({path.removeprefix(self._root) for path in paths})

    def tops(self) -> list[str]:
        """List the file or folder at the location, and those beside it."""
        self._fs.invalidate_cache()
        try:
            paths = self._fs.ls(self._root.rpartition("/")[0], detail=False)
        except FileNotFoundError:
            return []
        finally:
            self._fs.invalidate_cache()
        return [path.removeprefix(self._root) for path in paths if path.startswith(self._root)]

    def write(self, name: str, data: bytes) -> None:
        """Create or overwrite a file."""
        if self._is_local:
            os.makedirs(os.path.dirname(self._root + name), exist_ok=True)
            with contextlib.suppress(FileNotFoundError):
                os.chmod(self._root + name, 0o600)  # A sink may make its files read-only.
        self._fs.pipe_file(self._root + name, data)

    def remove(self, name: str) -> None:
        """Remove a file."""
        self._fs.rm_file(self._root + name)

    def remove_all(self) -> None:
        """Remove every file, and the folders."""
        for top in self.tops() if self._is_local else ():
            shutil.rmtree(self._root + top, ignore_errors=True)
        for name in self.names():
            self.remove(name)
