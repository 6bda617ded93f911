"""What the layout needs of a place to keep files."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

TICKETS = "tracekit_guests"
"""While a trace is being written, this folder has one for its writer and one for each guest."""


class Ticket(NamedTuple):
    """The file that lets a process write for as long as it exists."""

    key: str
    refusal: Callable[[], Exception]
    """Makes the error to raise once it is gone."""


class Files(Protocol):
    """A local folder, or a prefix in an object store."""

    def get(self, key: str, start: int = 0, stop: int | None = None) -> bytes | None: ...
    def put(self, key: str, data: bytes | memoryview) -> None: ...
    def sync(self) -> None: ...
    def names(self, key: str = "") -> list[str]: ...
    def is_file(self, key: str) -> bool: ...
    def remove(self, key: str) -> None: ...
    def close(self) -> None: ...

    def batch(self) -> AbstractContextManager[None]:
        """Group some `put`s of different keys, which need be in place only at its end."""

    def fence(self, ticket: Ticket | None) -> None:
        """From now on, replace or remove no file that was stored after `ticket` is gone."""

    def check_ticket(self) -> None:
        """Raise if the ticket is gone."""

    def check_fencing(self, scratch_key: str) -> bool:
        """Find out whether a write and the check of its ticket can be made one step."""

    def remove_if_empty(self, key: str) -> None:
        """Remove a folder that holds nothing."""
