"""One writer at a time, with or without locks: a new writer takes every other's ticket away."""

import functools
import uuid
import warnings

from tracekit import Target, TracekitWarning
from tracekit_zarr.files import TICKETS, Files, Ticket
from tracekit_zarr.locks import taken_over


class Ownership:
    """A writer's own ticket, and those that it gives to guests."""

    def __init__(self, files: Files, target: Target) -> None:
        self._files, self._target = files, target
        self._folder: str | None = None
        self._can_fence = True
        self._has_guests = self._has_warned = False

    @property
    def is_taken(self) -> bool:
        return self._folder is not None

    def take(self) -> None:
        """Of writers that do this at the same moment, at most one keeps its ticket."""
        files, own = self._files, uuid.uuid4().hex
        self._folder = f"{TICKETS}/{own}"
        self._can_fence = files.check_fencing(f"{self._folder}/probe")
        if self._target.scheme in ("s3", "s3a"):
            self._warn_unless_fenced()
        files.put(key := f"{self._folder}/ticket", b"writer")
        files.fence(Ticket(key, functools.partial(taken_over, self._target)))
        for other in files.names(TICKETS):
            if other != own:
                files.remove(f"{TICKETS}/{other}")

    def admit(self, ticket: str) -> None:
        self._has_guests = True
        self._warn_unless_fenced()
        self._files.put(f"{TICKETS}/{ticket}/ticket", b"admitted")

    def revoke(self, ticket: str) -> None:
        self._files.remove(f"{TICKETS}/{ticket}")

    def join(self, ticket: str) -> None:
        self._files.fence(Ticket(f"{TICKETS}/{ticket}/ticket", _revoked))
        self._files.check_ticket()
        self._files.check_fencing(f"{TICKETS}/{ticket}/probe")
        self._files.put(f"{TICKETS}/{ticket}/joined", b"joined")

    def release(self) -> None:
        """Remove this writer's ticket, and no other."""
        folder, self._folder = self._folder, None
        if folder is not None:
            self._files.fence(None)
            self._files.remove(folder)
        if folder is not None or self._has_guests:
            self._has_guests = False
            self._files.remove_if_empty(TICKETS)

    def _warn_unless_fenced(self) -> None:
        if not self._can_fence and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"Writes to {self._target} cannot be made conditional, so a writer or a worker "
                "that has been replaced may still overwrite one shard. Make sure that only one "
                "run writes there. On S3, upgrading botocore or the server may help.",
                TracekitWarning,
                stacklevel=1,
            )


def _revoked() -> PermissionError:
    return PermissionError("its ticket is not there: it was revoked, or this is another store")
