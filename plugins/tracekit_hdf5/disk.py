"""A local file that is written in place, and what keeps a second writer away from it."""

import os
import re
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import IO

from tracekit import Target, sinkkit


class LocalFile:
    """An open file. It is writable if it has a `before_write`, which raises to forbid a write."""

    def __init__(self, path: Path, before_write: Callable[[], None] | None) -> None:
        self.handle: IO[bytes] = path.open("r+b" if before_write else "rb", buffering=0)
        self._before_write = before_write

    def read_at(self, offset: int, size: int) -> bytes:
        """Return exactly `size` bytes."""
        data = os.pread(self.handle.fileno(), size, offset)
        if len(data) < size:
            raise OSError("the file is cut short")
        return data

    def write_at(self, offset: int, data: bytes | memoryview) -> None:
        """Overwrite bytes in place."""
        assert self._before_write is not None, "the file was opened for reading"
        self._before_write()
        done = 0
        while done < len(data):  # a disk that fills up first takes a part, and then says so
            done += os.pwrite(self.handle.fileno(), memoryview(data)[done:], offset + done)

    def sync(self) -> None:
        """Make every earlier write durable."""
        sinkkit.fsync(self.handle.fileno())


class FileOwnership:
    """A writer's hold on a path: a lock and, in case locks do not work, a ticket.

    Both are files beside the trace, as a lock on the trace itself would shut HDF5's readers out.
    So is the writer's `draft`, the next version of the file. A new writer removes every other
    writer's ticket and draft.
    """

    def __init__(self, path: Path, target: Target, *, is_private: bool) -> None:
        """With `is_private`, only its owner may read a new file, as suits one that is staged."""
        self._path, self._target, self._is_private = path, target, is_private
        self._lock = sinkkit.WriterLock(f"{path}.lock", target)
        stem = f"{path}.{uuid.uuid4().hex[:8]}"
        self._ticket, self.draft = Path(f"{stem}.ticket"), Path(f"{stem}.partial")
        self.has_ticket = False
        # What this writer found or put at the path, kept open so that its inode is not reused.
        self._held: IO[bytes] | None = None
        self._permissions: os.stat_result | None = None

    def take_ticket(self) -> None:
        """Store a ticket and remove all others. Of writers that race, at most one keeps its own."""
        self._ticket.touch()
        self.has_ticket = True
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
            raise sinkkit.taken_over_error(self._target) from None

    def check(self) -> None:
        """Raise unless this writer has its ticket, and the path names the file that it expects."""
        self.check_ticket()
        held, path = self._held, self._path
        if not (sinkkit.is_same_file(path, held.fileno()) if held else not path.exists()):
            raise sinkkit.taken_over_error(self._target)

    def start_draft(self) -> None:
        """Make an empty draft. An earlier one stays readable while it is open."""
        self.check()
        self.draft.unlink(missing_ok=True)
        self.draft.touch(0o600 if self._permissions or self._is_private else 0o666)

    def publish(self, file: Path) -> None:
        """Rename a file to the path, with the permissions of the one that was there."""
        self.check()
        if self._permissions is not None:
            sinkkit.copy_permissions(self._path.stat() if self._held else self._permissions, file)
        os.replace(file, self._path)
        self._hold(self._path)
        sinkkit.fsync_path(self._path.parent)

    def remove(self) -> None:
        """Remove the file at the path."""
        self.check()
        self._path.unlink(missing_ok=True)
        self._hold(None)

    def give_up_ticket(self) -> None:
        """Remove this writer's draft and ticket, but keep the lock."""
        self.has_ticket = False
        self._hold(None)
        self.draft.unlink(missing_ok=True)
        self._ticket.unlink(missing_ok=True)

    def release(self) -> None:
        """Give up the ticket and the lock."""
        try:
            self.give_up_ticket()
        finally:
            self._lock.release()

    def _hold(self, path: Path | None) -> None:
        if self._held is not None:
            self._held.close()
        self._held = None if path is None else path.open("rb", buffering=0)
        if path is not None:
            self._permissions = path.stat()
