"""Object stores: bounded retries, checked uploads, and writes that are conditional on a ticket."""

import base64
import contextlib
import hashlib
import time
from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, ParamSpec, TypeVar

from tracekit.errors import TracekitError
from tracekit.sinkkit.files import Files
from tracekit.target import Target
from tracekit.waiting import note_progress

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

RETRY_PAUSES = (0.5, 2.0, 8.0)
"""The seconds between attempts, on top of any retries that the store's own client makes."""
GCS_REWRITE_INTERVAL = 1.0
"""Google Cloud Storage takes one write a second to an object."""

_MAX_CONDITIONAL_WRITES = 5
_PERMANENT_ERRORS = (
    *(FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError),
    *(TypeError, ValueError, NotImplementedError, TracekitError),
)

P = ParamSpec("P")
T = TypeVar("T")


def retry(call: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Return `call(*args, **kwargs)`, trying up to three more times over about ten seconds.

    An error that waiting cannot fix is raised at once: a missing file, a refused permission, bad
    credentials, a bad argument, or any `TracekitError`.
    """
    for pause in RETRY_PAUSES:
        try:
            return call(*args, **kwargs)
        except Exception as error:
            if isinstance(error, _PERMANENT_ERRORS) or "Credentials" in type(error).__name__:
                raise
            time.sleep(pause)
    return call(*args, **kwargs)


def open_filesystem(target: Target) -> "tuple[AbstractFileSystem, str]":
    """Return fsspec's file system for a URL, and the path in it.

    An S3 client is told to add no checksum of its own to those of `s3_checksum_options`, since some
    servers, such as Cloudflare R2, refuse a request with two.
    """
    import fsspec

    options = dict(target.storage_options)
    if target.scheme in ("s3", "s3a"):
        given = options.get("config_kwargs") or {}
        options["config_kwargs"] = {"request_checksum_calculation": "when_required", **given}
    fs, path = fsspec.core.url_to_fs(target.location, **options)
    return fs, path


def s3_checksum_options(fs: "AbstractFileSystem", data: bytes) -> dict[str, str]:
    """Return the options for `fs.pipe_file` that make an S3 server check `data`; for others, none.

    Without them, SeaweedFS replaces an object with an empty one if the client dies after sending
    the headers.
    """
    if "s3" not in ([fs.protocol] if isinstance(fs.protocol, str) else fs.protocol):
        return {}
    digest = hashlib.md5(data, usedforsecurity=False).digest()
    return {"ContentMD5": base64.b64encode(digest).decode()}


class ObjectStore(Files):
    """The base of `Files` in a store that has no locks, but whose writes are atomic and durable.

    A subclass implements `get`, `list_folder`, `store` and `delete`. If it also implements
    `version` and `store_if`, then a process that loses its ticket during a write replaces nothing.
    """

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._rewrite_interval = GCS_REWRITE_INTERVAL if target.scheme in ("gs", "gcs") else 0.0
        self._next_write_times: dict[str, float] = {}

    @abstractmethod
    def store(self, key: str, data: bytes) -> None:
        """Create or replace an object."""

    @abstractmethod
    def delete(self, key: str) -> None:
        """Delete the object `key`, and all objects under `key + "/"`. There may be none."""

    def version(self, key: str) -> object:
        """Return a token for an object's current state, or None if writes cannot be conditional.

        A missing object has a token too.
        """
        return None

    def store_if(self, key: str, data: bytes, version: object) -> bool:
        """Store an object only if it is still at `version`, and return whether it was."""
        raise NotImplementedError("a store that implements version must implement store_if")

    def put(self, key: str, data: bytes | memoryview) -> None:
        """Check the ticket, and store an object unless another process has just replaced it."""
        note_progress()
        with self._paced(key):
            for _ in range(_MAX_CONDITIONAL_WRITES):
                # In this order, a successor's version is never seen with a valid ticket.
                version = self.version(key) if self._ticket and self._can_fence else None
                self.check_ticket()
                if version is None:
                    return self.store(key, bytes(data))
                if self.store_if(key, bytes(data), version):
                    return None
        raise OSError(f"the server keeps refusing a conditional write of {key}")

    def is_file(self, key: str) -> bool:
        """Return whether `key` names an object with content. An empty one may mark a folder."""
        return bool(self.get(key))

    def remove(self, key: str) -> None:
        """Check the ticket, and delete an object or a prefix."""
        self.check_ticket()
        self.delete(key)
        note_progress()

    def _probe_fencing(self, scratch_key: str) -> bool:
        """Try conditional writes out: old clients drop them, and servers ignore or refuse them."""
        if (missing := self.version(scratch_key)) is None:
            return False
        self.store(scratch_key, b"first")
        first = self.version(scratch_key)
        time.sleep(self._rewrite_interval)
        try:
            return (
                self.store_if(scratch_key, b"second", first)
                and not self.store_if(scratch_key, b"third", first)
                and not self.store_if(scratch_key, b"fourth", missing)
            )
        except (OSError, ValueError):  # a plain write has just worked, so this is a refusal
            return False

    @contextlib.contextmanager
    def _paced(self, key: str) -> Iterator[None]:
        """Wait until the store will take another write to this object, and note when that ends."""
        now = time.monotonic()
        self._next_write_times = {k: t for k, t in self._next_write_times.items() if t > now}
        if key in self._next_write_times:
            time.sleep(self._next_write_times[key] - now)
        try:
            yield
        finally:
            self._next_write_times[key] = time.monotonic() + self._rewrite_interval
