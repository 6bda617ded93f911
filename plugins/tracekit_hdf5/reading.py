"""Reading what other programs have added, which is the same for a local and a remote file."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import IO, TYPE_CHECKING, Any

from tracekit import Layout
from tracekit_hdf5 import additions
from tracekit_hdf5.tracefile import TraceFile

if TYPE_CHECKING:
    import xarray as xr


class ReadsAdditions(ABC):
    """The three methods of `tracekit.EditableSink` that only read."""

    @abstractmethod
    def _trace_file(self) -> tuple[TraceFile, Layout, Callable[[], IO[bytes]]] | None:
        """Return the file if there is one, with its layout and a way to open it again."""

    def added_groups(self) -> list[str]:
        if (found := self._trace_file()) is None:
            return []
        with found[0].open_h5() as file:
            return additions.added_groups(file, found[1])

    def added_attrs(self, group: str) -> dict[str, dict[str, Any]]:
        if (found := self._trace_file()) is None:
            return {}
        with found[0].open_h5() as file:
            return additions.added_attrs(file, found[1], group)

    def added_variables(self, group: str) -> "xr.Dataset | None":
        if (found := self._trace_file()) is None:
            return None
        with found[0].open_h5() as file:
            return additions.added_variables(file, found[1], group, found[2])
