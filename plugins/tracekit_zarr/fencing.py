"""Keeping a guest that was given up for dead from replacing objects, by conditional writes."""

from abc import ABC, abstractmethod
from typing import Any

from tracekit_zarr.files import revoked

_TRIES = 5


class ObjectFiles(ABC):
    """An object store makes each `put` atomic and durable, but has no locks."""

    _ticket: str | None = None

    @abstractmethod
    def get(self, key: str, start: int = 0, stop: int | None = None) -> bytes | None: ...

    @abstractmethod
    def store(self, key: str, data: bytes) -> None: ...

    @abstractmethod
    def version(self, key: str) -> Any: ...

    @abstractmethod
    def store_if(self, key: str, data: bytes, version: Any) -> bool:
        """False if the object is no longer at that version."""

    def fence(self, ticket: str) -> None:
        self._ticket = ticket

    def sync(self) -> None:  # noqa: B027
        """Nothing is pending when `put` returns."""

    def put(self, key: str, data: bytes | memoryview) -> None:
        if self._ticket is None:
            return self.store(key, bytes(data))
        for _ in range(_TRIES):
            # In this order, a version that a successor stored is never seen with a valid ticket.
            version = self.version(key)
            if self.get(self._ticket) is None:
                raise revoked()
            if self.store_if(key, bytes(data), version):
                return None
        raise OSError(f"the server keeps refusing a conditional write of {key}")
