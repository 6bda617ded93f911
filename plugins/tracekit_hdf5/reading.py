"""Reading what other programs have added, which is the same for a local and a remote file."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import IO, TYPE_CHECKING, Any, NamedTuple

from tracekit import Layout
from tracekit_hdf5 import additions
from tracekit_hdf5.tracefile import TraceFile

if TYPE_CHECKING:
    import xarray as xr


class OpenTrace(NamedTuple):
    """A file, the layout of its trace, and a way to open the file once more."""

    file: TraceFile
    layout: Layout
    reopen: Callable[[], IO[bytes]]


class ReadsAdditions(ABC):
    """The three methods of `tracekit.EditableSink` that only read."""

    @abstractmethod
    def open_trace(self) -> OpenTrace | None:
        """Return None if there is no file."""

    def added_groups(self) -> list[str]:
        if (trace := self.open_trace()) is None:
            return []
        with trace.file.open_h5() as file:
            return additions.added_groups(file, trace.layout)

    def added_attrs(self, group: str) -> dict[str, dict[str, Any]]:
        if (trace := self.open_trace()) is None:
            return {}
        with trace.file.open_h5() as file:
            return additions.added_attrs(file, trace.layout, group)

    def added_variables(self, group: str) -> "xr.Dataset | None":
        if (trace := self.open_trace()) is None:
            return None
        with trace.file.open_h5() as file:
            return additions.added_variables(file, trace.layout, group, trace.reopen)
