"""Finding what an operation changed, by comparing a folder before it and after it.

So no system call has to be imitated, and a change that none explains is noticed.
"""

import os
import stat

from tracekit_conformance.crashes.states import ROOT, Change, Log, Name, content_changes

MAX_FILE_BYTES = 2**24


class FolderWatcher:
    """Keeps a copy of a folder. Its files stay open, so that no inode's number is used again."""

    def __init__(self, folder: str, log: Log) -> None:
        self._log = log
        self._nodes: dict[int, int] = {}
        self._descriptors: list[int] = []
        self._names: dict[int, dict[str, int]] = {}
        self._contents: dict[int, bytes] = {}
        self.reachable: dict[int, str] = {}
        """A name of each node that is in the folder now."""
        self.too_large: str | None = None
        """A file that is too large to copy after each operation."""
        self.node_of(folder)
        log.start = tuple(self.changes())

    def close(self) -> None:
        """Close the files."""
        while self._descriptors:
            os.close(self._descriptors.pop())

    def node_of(self, path: str, folder: int | None = None) -> int:
        """Return the node at a path. Only without a folder's descriptor is a link followed."""
        found = os.stat(path, dir_fd=folder, follow_symlinks=folder is None)
        if found.st_ino not in self._nodes:
            node, is_file = len(self._nodes), stat.S_ISREG(found.st_mode)
            flags = os.O_PATH | os.O_NOFOLLOW
            if is_file or stat.S_ISDIR(found.st_mode):
                flags = os.O_RDONLY
                self._log.folders.update([] if is_file else [node])
            elif stat.S_ISLNK(found.st_mode):
                self._log.links[node] = os.readlink(path, dir_fd=folder)
            self._descriptors.append(os.open(path, flags, dir_fd=folder))
            self._nodes[found.st_ino] = node
            self._contents |= {node: b""} if is_file else {}
        return self._nodes[found.st_ino]

    def changes(self, *unnamed: int) -> list[Change]:
        """Return what has changed since the last call, in the folder and in these other nodes."""
        changes: list[Change] = []
        self.reachable, folders = {ROOT: "."}, [ROOT]
        for folder in folders:
            descriptor, old, new = self._descriptors[folder], self._names.get(folder, {}), {}
            for name in sorted(os.listdir(descriptor)):
                new[name] = node = self.node_of(name, descriptor)
                self.reachable[node] = name
                folders += [node] if node in self._log.folders else []
            moved = [name for name in {**old, **new} if old.get(name) != new.get(name)]
            changes += [Name(folder, name, new.get(name)) for name in moved]
            self._names[folder] = new
        for node in self._contents.keys() & {*self.reachable, *unnamed}:
            descriptor = self._descriptors[node]
            if (size := os.fstat(descriptor).st_size) > MAX_FILE_BYTES:
                self.too_large = self.reachable.get(node, "a temporary file")
            elif (content := os.pread(descriptor, size, 0)) != self._contents[node]:
                changes += content_changes(node, self._contents[node], content)
                self._contents[node] = content
        return changes
