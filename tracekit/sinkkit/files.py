"""A place that keeps a trace's files, and its implementation in a local folder."""

import contextlib
import os
import shutil
import uuid
import warnings
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from tracekit.errors import InputError, TargetError, TracekitWarning
from tracekit.sinkkit.disk import copy_permissions, fsync_path
from tracekit.sinkkit.locks import WriterLock, take_over, taken_over_error
from tracekit.target import Target
from tracekit.waiting import note_progress

PARTIAL = ".partial"
"""The ending of a temporary file."""

_TICKETS = "tracekit_guests"  # has a subfolder for the writer and for each guest
_LOCK_FILE = "tracekit.lock"
_MAX_PENDING_SYNCS = 8
_SYNC_THREADS = 4


class Files(ABC):
    """Files under one target, named by keys such as "posterior/x/c.0.0".

    Use `LocalFolder`, or subclass `ObjectStore`.

    Locks do not work everywhere, so a process may also hold a *ticket*: a small file that lets it
    write for as long as that file exists. `put` and `remove` raise once the ticket is gone. A new
    writer removes every other ticket, and so shuts out earlier writers and their guests.
    """

    def __init__(self, target: Target) -> None:
        self._target = target
        self._ticket: str | None = None  # the key of the ticket that each write checks
        self._writer_folder: str | None = None  # where that ticket is, if it is a writer's
        self._can_fence = True  # whether a write and the check of its ticket are one step
        self._has_guests = False

    @abstractmethod
    def get(self, key: str, start: int = 0, stop: int | None = None) -> bytes | None:
        """Return a file's bytes, or None if it is missing. A negative `start` is from its end."""

    @abstractmethod
    def put(self, key: str, data: bytes | memoryview) -> None:
        """Create or replace a file atomically, even in a power cut. `sync` makes it durable."""

    @abstractmethod
    def list_folder(self, key: str) -> list[str]:
        """List all that is directly in a folder, for `names`. A missing folder holds nothing."""

    @abstractmethod
    def is_file(self, key: str) -> bool:
        """Return whether `key` names a file, rather than a folder or nothing."""

    @abstractmethod
    def remove(self, key: str) -> None:
        """Remove a file, or a folder with all that it holds, for good. It need not exist."""

    def names(self, key: str = "") -> list[str]:
        """List the files and folders that are directly in a folder, without tickets or the lock."""
        return [name for name in self.list_folder(key) if key or name != _TICKETS]

    def remove_if_empty(self, key: str) -> None:  # noqa: B027
        """Remove a folder if it holds nothing. This does nothing in a store without folders."""

    def sync(self) -> None:  # noqa: B027
        """Make every earlier `put` durable."""

    def batch(self, *, may_tear: bool = False) -> contextlib.AbstractContextManager[None]:
        """Return a context for `put`s of different keys, which need be in place only at its end.

        With `may_tear` a new file is written faster, but a power cut before the next `sync` may
        leave a part of it under its key. The next writer must then remove it unread.
        """
        return contextlib.nullcontext()

    def close(self) -> None:
        """Give up the writer's ticket, if any, and release whatever else is held."""
        folder, self._writer_folder = self._writer_folder, None
        had_guests, self._has_guests = self._has_guests, False
        # A fault of the store may be the reason for closing, and must not be hidden by a second
        # one. The next writer removes a ticket that is left behind.
        with contextlib.suppress(Exception):
            if folder is not None:
                self._ticket = None
                self.remove(folder)
            if folder is not None or had_guests:
                self.remove_if_empty(_TICKETS)
                if self._target.replaces is not None:
                    self.remove_if_empty("")

    def take_over(self, is_unchanged: Callable[[], bool]) -> None:
        """Shut out every other writer. Call this before each change; only the first call acts.

        `is_unchanged()` says whether the manifest that this writer last read is still the stored
        one. If it is not, another writer is at work, and this raises `TargetError`.
        """
        if self._writer_folder is None:
            take_over(self._target, self._take_writer_ticket, is_unchanged)

    def check_ticket(self) -> None:
        """Raise if this process had a ticket and has lost it."""
        if self._ticket is None or self._exists(self._ticket):
            return
        if self._writer_folder is not None:
            raise taken_over_error(self._target)
        raise PermissionError("its ticket is not there: it was revoked, or this is another store")

    def admit(self, ticket: str) -> None:
        """Store a guest's ticket, as `ConcurrentSink.admit` must."""
        self._has_guests = True
        self.put(f"{_TICKETS}/{ticket}/ticket", b"admitted")

    def revoke(self, ticket: str) -> None:
        """Remove a guest's ticket, as `ConcurrentSink.revoke` must."""
        self.remove(f"{_TICKETS}/{ticket}")

    def join(self, ticket: str) -> None:
        """Write as the guest with this ticket from now on, as `ConcurrentSink.join` must."""
        self._ticket = f"{_TICKETS}/{ticket}/ticket"
        self.check_ticket()
        if not self._probe_fencing(f"{_TICKETS}/{ticket}/probe"):
            raise PermissionError(
                "its writes cannot be made conditional, as they can on S3 or with "
                "sink='tensorstore', so a worker that only seemed dead could overwrite draws"
            )
        self.put(f"{_TICKETS}/{ticket}/joined", b"joined")

    def _take_writer_ticket(self) -> None:
        """Store a ticket and remove all others. Of writers that race, at most one keeps its own."""
        own = uuid.uuid4().hex
        self._writer_folder = folder = f"{_TICKETS}/{own}"
        self._can_fence = self._probe_fencing(f"{folder}/probe")
        if not self._can_fence and self._target.scheme in ("s3", "s3a"):
            warnings.warn(
                f"Writes to {self._target} cannot be made conditional, so start no second run "
                "there while this one writes. Upgrading botocore or the server may help.",
                TracekitWarning,
                stacklevel=1,
            )
        self.put(f"{folder}/ticket", b"writer")
        self._ticket = f"{folder}/ticket"
        for other in self.names(_TICKETS):
            if other != own:
                self.revoke(other)

    def _exists(self, key: str) -> bool:
        return self.get(key) is not None

    def _probe_fencing(self, scratch_key: str) -> bool:
        """Return whether a write and the check of its ticket can be made one step."""
        return True


class LocalFolder(Files):
    """The files of a local folder, each written under a temporary name and then renamed.

    A writable one creates the folder and holds a `WriterLock` in it until `close`. With a ticket,
    the temporary files are made in the ticket's folder, so that no rename can succeed once that
    is gone. zarr-python's own local store never calls fsync, so a power cut could undo its commits.
    """

    def __init__(self, target: Target, writable: bool) -> None:
        super().__init__(target)
        self._root = Path(os.path.realpath(target.location))
        if target.storage_options:
            raise InputError(f"{target} is a local path, so it takes no storage_options.")
        if self._root.exists() and not self._root.is_dir():
            raise TargetError(f"{target} is a file, not a trace. Choose another target.")
        # The temporary files of the open batch, each with its final path and its fsync.
        self._batch: list[tuple[Path, Path, Future[None]]] | None = None
        self._may_tear = False
        self._changed_folders: set[Path] = set()
        self._pending_syncs: deque[Future[None]] = deque()
        self._syncer = ThreadPoolExecutor(_SYNC_THREADS, "tracekit-fsync")
        self._lock = WriterLock(self._root / _LOCK_FILE, target) if writable else None

    def get(self, key: str, start: int = 0, stop: int | None = None) -> bytes | None:
        """Read a file, or a range of it."""
        try:
            with open(self._root / key, "rb") as file:
                if start < 0:
                    start = max(os.fstat(file.fileno()).st_size + start, 0)
                file.seek(start)
                return file.read(-1 if stop is None else stop - start)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def put(self, key: str, data: bytes | memoryview) -> None:
        """Write a temporary file, sync it, and rename it to `key`.

        A new file that may tear is synced after the rename, while the caller encodes the next one.
        """
        note_progress()
        path = self._root / key
        with self.batch(), self._fenced():
            assert self._batch is not None
            self._make_folder(path.parent)
            partial = self._temporary(path, f"{len(self._batch)}" if self._ticket else path.name)
            try:
                with open(partial, "wb") as file:
                    replacing = path.exists()
                    with contextlib.suppress(FileNotFoundError):
                        like = path if replacing else self._root / "zarr.json"
                        copy_permissions(like.stat(), partial)
                    file.write(data)
                if replacing or not self._may_tear:
                    self._batch.append((partial, path, self._syncer.submit(fsync_path, partial)))
                else:
                    self._rename(partial, path)
                    self._pending_syncs.append(self._syncer.submit(fsync_path, path))
                    self._await_syncs(_MAX_PENDING_SYNCS)
            except BaseException:
                partial.unlink(missing_ok=True)
                raise

    @contextlib.contextmanager
    def batch(self, *, may_tear: bool = False) -> Iterator[None]:
        """Delay the renaming of files until the block ends, so that their syncs can overlap."""
        if self._batch is not None:
            yield
            return
        self._batch, self._may_tear = [], may_tear
        try:
            yield
            with self._fenced():
                for partial, path, synced in self._batch:
                    synced.result()
                    note_progress()
                    self._rename(partial, path)
        except BaseException:
            for partial, _, _ in self._batch:
                partial.unlink(missing_ok=True)
            raise
        finally:
            self._batch = None

    def sync(self) -> None:
        """Wait for the new files to be synced, and then sync the folders that have changed."""
        with self._fenced():
            self._await_syncs(0)
        for synced in [self._syncer.submit(fsync_path, path) for path in self._changed_folders]:
            with contextlib.suppress(FileNotFoundError):  # the folder has been removed since
                synced.result()
        self._changed_folders.clear()

    def list_folder(self, key: str) -> list[str]:
        """List a folder, without the lock file and without a half-written `zarr.json`."""
        found = os.listdir(self._root / key) if (self._root / key).is_dir() else []
        return [name for name in found if name not in (_LOCK_FILE, "zarr.json" + PARTIAL)]

    def is_file(self, key: str) -> bool:
        """Return whether `key` names a regular file."""
        return (self._root / key).is_file()

    def remove(self, key: str) -> None:
        """Rename a file or a folder away in one durable step, and then delete it."""
        note_progress()
        path = self._root / key
        removed = self._temporary(path, uuid.uuid4().hex)
        with self._fenced():
            # A failed fsync is left for `sync` to raise: it must not keep a ticket in place.
            while self._pending_syncs and self._pending_syncs[0].exception() is None:
                self._pending_syncs.popleft()
            if not os.path.lexists(path):
                return
            os.rename(path, removed)  # works even while another process is adding to the folder
            fsync_path(path.parent)  # or a power cut could bring back a part of it
        if removed.is_dir() and not removed.is_symlink():
            shutil.rmtree(removed, ignore_errors=True)
        else:
            removed.unlink(missing_ok=True)

    def remove_if_empty(self, key: str) -> None:
        """Remove a folder if it holds nothing."""
        with contextlib.suppress(OSError):
            (self._root / key).rmdir()

    def close(self) -> None:
        """Release the ticket and the lock. A folder that this object made goes if it is empty."""
        try:
            with self._syncer:
                super().close()
        finally:
            if self._lock:
                self._lock.release()

    def _exists(self, key: str) -> bool:
        return (self._root / key).exists()

    def _temporary(self, path: Path, stem: str) -> Path:
        """Return a temporary path beside the ticket or, if there is none, beside `path`."""
        return (self._root / self._ticket if self._ticket else path).with_name(stem + PARTIAL)

    def _rename(self, partial: Path, path: Path) -> None:
        os.replace(partial, path)
        self._changed_folders.add(path.parent)

    @contextlib.contextmanager
    def _fenced(self) -> Iterator[None]:
        """Check the ticket first, and again if something fails, as its loss may be the cause."""
        self.check_ticket()
        try:
            yield
        except OSError:
            self.check_ticket()
            raise

    def _make_folder(self, folder: Path) -> None:
        if not folder.exists():
            self._make_folder(folder.parent)
            folder.mkdir(exist_ok=True)
            self._changed_folders.add(folder.parent)

    def _await_syncs(self, max_pending: int) -> None:
        while len(self._pending_syncs) > max_pending:
            self._pending_syncs.popleft().result()
            note_progress()
