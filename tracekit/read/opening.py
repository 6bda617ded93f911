"""`tracekit.open` and `tracekit.concat`: from locations to traces."""

import os
from collections.abc import Iterable, Mapping

from tracekit.errors import InputError, NoTraceError, SinkError, TargetError
from tracekit.protocol import SinkInfo
from tracekit.read.stored import StoredSource
from tracekit.read.trace import Trace, view_of
from tracekit.read.views.concatenating import checked_concat
from tracekit.registry import choose_sink, sinks
from tracekit.target import Location, Target, resolve_target

_FORMATS_READ = (
    "tracekit reads its own traces, and netCDF-4 files and Zarr stores with a posterior group, as "
    "ArviZ, nutpie and PyMC write them."
)


def open(
    target: Location,
    sink: str | SinkInfo | None = None,
    storage_options: Mapping[str, object] | None = None,
) -> Trace:
    """Open a trace without reading its draws: a finished one, a running one, or a killed one.

    It may also be an ArviZ file, in netCDF or Zarr, or a store of nutpie's or PyMC's. The trace
    shows the last commit at the time of the call, so open it again to see more.

    Args:
        target: The trace's path or URL.
        sink: The name or `SinkInfo` of the sink to read it with. By default the target's ending
            decides, or else each sink is tried.
        storage_options: fsspec's options for reaching a URL, such as credentials.
    """
    where = resolve_target(target, storage_options)
    try:
        return Trace(_own_source(where, sink))
    except TargetError as error:
        from tracekit.read.importers.source import foreign_source

        if (source := foreign_source(where)) is not None:
            return Trace(source)
        if not isinstance(error, NoTraceError):
            error.args = (f"{error} {_FORMATS_READ}",)
        raise


def concat(traces: Iterable[Trace | Location]) -> Trace:
    """Return a view of several traces' chains side by side, numbered from 0.

    Traces whose variables, labels or data differ are refused. A group that only some of them have
    is left out, with a warning.

    Args:
        traces: Traces, views or locations. The result has the settings of the first.
    """
    is_several = isinstance(traces, Iterable) and not isinstance(traces, Trace | str)
    if not is_several or not (given := list(traces)):
        raise InputError("concat takes a list of traces, such as concat([first, second]).")
    return Trace(checked_concat([view_of(as_trace(trace)).source for trace in given]))


def as_trace(trace: Trace | Location) -> Trace:
    """Return a trace as it is, or open the one at a location."""
    if not isinstance(trace, Trace | str | os.PathLike):
        raise InputError(f"Pass a tracekit trace or its location, not a {type(trace).__name__}.")
    return trace if isinstance(trace, Trace) else open(trace)


def _own_source(target: Target, sink: str | SinkInfo | None) -> StoredSource:
    """Open a trace that tracekit wrote."""
    try:
        info = choose_sink(target, sink)
    except SinkError:
        if sink is None and target.scheme is None and (source := _try_each_sink(target)):
            return source
        raise
    return StoredSource(info, target)


def _try_each_sink(target: Target) -> StoredSource | None:
    """Open a trace whose name does not say its format. Return None if it may be a broken sink's."""
    if not os.path.exists(target.location):
        raise NoTraceError(f"There is no trace at {target}. Check the path.") from None
    installed = sinks().values()
    for sink in installed:
        if sink.info and not sink.problem:
            try:
                return StoredSource(sink.info, target)
            except (TargetError, SinkError):
                continue
    if any(sink.problem for sink in installed):
        return None
    raise TargetError(f"{target} is not a trace that any installed sink can open.") from None
