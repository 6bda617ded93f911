"""What the layout needs of a place to keep files."""

from typing import Protocol

GUESTS = "tracekit_guests"
"""While other processes append, this folder has one for each ticket."""


class Files(Protocol):
    """A local folder, or a prefix in an object store."""

    def get(self, key: str, start: int = 0, stop: int | None = None) -> bytes | None: ...
    def put(self, key: str, data: bytes | memoryview) -> None: ...
    def sync(self) -> None: ...
    def names(self, key: str = "") -> list[str]: ...
    def remove(self, key: str) -> None: ...
    def close(self) -> None: ...

    def fence(self, ticket: str) -> None:
        """From now on no `put` replaces a file that was stored after the `ticket` file is gone."""


def revoked() -> PermissionError:
    return PermissionError("its ticket is not there: it was revoked, or this is another store")
