"""Keeping a process that has lost its ticket from replacing objects, by conditional writes."""

import contextlib
import time
from abc import ABC, abstractmethod
from typing import Any

from tracekit import note_progress
from tracekit_zarr.files import Ticket

_TRIES = 5
_GCS_REWRITE_INTERVAL = 1.0  # Google Cloud Storage takes one write a second to an object


class ObjectFiles(ABC):
    """An object store makes each `put` atomic and durable, but has no locks."""

    def __init__(self, scheme: str | None) -> None:
        self._ticket: Ticket | None = None
        self._is_conditional = True
        self._rewrite_interval = _GCS_REWRITE_INTERVAL if scheme in ("gs", "gcs") else 0.0
        self._recent_writes: dict[str, float] = {}

    @abstractmethod
    def get(self, key: str, start: int = 0, stop: int | None = None) -> bytes | None: ...

    @abstractmethod
    def store(self, key: str, data: bytes) -> None: ...

    @abstractmethod
    def delete(self, key: str) -> None:
        """Delete an object, or all that are under a prefix."""

    @abstractmethod
    def version(self, key: str) -> Any:
        """None where writes cannot be conditional."""

    @abstractmethod
    def store_if(self, key: str, data: bytes, version: Any) -> bool:
        """False if the object is no longer at that version."""

    def batch(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def fence(self, ticket: Ticket | None) -> None:
        self._ticket = ticket

    def check_ticket(self) -> None:
        if self._ticket is not None and self.get(self._ticket.key) is None:
            raise self._ticket.refusal()

    def check_fencing(self, scratch_key: str) -> bool:
        """Old clients drop a write's condition, and some servers ignore or refuse it."""
        self._is_conditional = False
        if (missing := self.version(scratch_key)) is None:
            return False
        self.store(scratch_key, b"first")
        outdated = self.version(scratch_key)
        time.sleep(self._rewrite_interval)
        try:
            self._is_conditional = (
                self.store_if(scratch_key, b"second", outdated)
                and not self.store_if(scratch_key, b"third", outdated)
                and not self.store_if(scratch_key, b"fourth", missing)
            )
        except (OSError, ValueError):  # it has just taken a plain write, so that is a refusal
            return False
        return self._is_conditional

    def sync(self) -> None:  # noqa: B027
        """Nothing is pending when `put` returns."""

    def remove_if_empty(self, key: str) -> None:  # noqa: B027
        """A prefix with nothing under it does not exist."""

    def is_file(self, key: str) -> bool:
        return bool(self.get(key))  # an empty object may be a folder's marker

    def remove(self, key: str) -> None:
        self.check_ticket()
        self.delete(key)
        note_progress()

    def put(self, key: str, data: bytes | memoryview) -> None:
        note_progress()
        self._pace(key)
        for _ in range(_TRIES):
            # In this order, a version that a successor stored is never seen with a valid ticket.
            version = self.version(key) if self._ticket and self._is_conditional else None
            self.check_ticket()
            if version is None:
                return self.store(key, bytes(data))
            if self.store_if(key, bytes(data), version):
                return None
        raise OSError(f"the server keeps refusing a conditional write of {key}")

    def _pace(self, key: str) -> None:
        """Wait until the store will take another write to this object."""
        if self._rewrite_interval:
            now = time.monotonic()
            self._recent_writes = {k: due for k, due in self._recent_writes.items() if due > now}
            time.sleep(self._recent_writes.get(key, now) - now)
            self._recent_writes[key] = time.monotonic() + self._rewrite_interval
