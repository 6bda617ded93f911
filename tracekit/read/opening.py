"""From a location to the source that reads it: tracekit's own trace, or another library's."""

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from tracekit.errors import NoTraceError, SinkError, TargetError, TracekitError, warn
from tracekit.format.incoming import describe_wait, has_displaced, incoming_target, is_meant_for
from tracekit.protocol import SinkInfo
from tracekit.read.source import StoredSource
from tracekit.registry import choose_sink, sinks
from tracekit.target import Location, Target, resolve_target
from tracekit.validation import listing

Opener: TypeAlias = Callable[[SinkInfo, Target], StoredSource]

_FORMATS_READ = (
    "tracekit reads its own traces; netCDF files and Zarr stores as ArviZ, nutpie and PyMC write "
    "them; flat netCDF files with a chain and a draw; Stan's CSV files; and emcee's HDF5 file."
)


def open_targets(
    targets: list[Target], sink: str | SinkInfo | None, opener: Opener
) -> StoredSource:
    """Open a trace of tracekit's own with `opener`, or else another library's."""
    if len(targets) > 1 and (source := _foreign_source(targets)):
        return source
    if len(targets) > 1:
        raise NoTraceError(f"None of {listing(map(str, targets))} has a file of Stan's draws.")
    (where,) = targets
    try:
        return _own_source(where, sink, opener)
    except (SinkError, TargetError) as error:
        failure = error
    # In a bucket, no sink can tell whether a name that it does not know is a trace.
    is_csv = sink is None and str(where).lower().endswith((".csv", ".csv.gz"))
    if (isinstance(failure, TargetError) or is_csv) and (source := _foreign_source(targets)):
        return source
    if isinstance(failure, TargetError) and not isinstance(failure, NoTraceError):
        failure.args = (f"{failure} {_FORMATS_READ}",)
    raise failure


def resolve_targets(
    target: Location | Sequence[Location], storage_options: Mapping[str, object] | None = None
) -> list[Target]:
    """Check one location, or a list of them, and return them as targets."""
    locations: Sequence[Any] = target if isinstance(target, list | tuple) and target else [target]
    return [resolve_target(location, storage_options) for location in locations]


def _foreign_source(targets: list[Target]) -> StoredSource | None:
    """Open what another library wrote. The importers are slow to import, and seldom needed."""
    from tracekit.read.importers.source import foreign_source, stan_source

    return (foreign_source(targets[0]) if len(targets) == 1 else None) or stan_source(targets)


def with_replacement(info: SinkInfo, target: Target, *, newest: bool = False) -> StoredSource:
    """Open the trace that counts as the target's, and warn if another is to take its place."""
    new, incoming = incoming_target(target), None
    if target.scheme or os.path.exists(new.location):
        # The user may be allowed to read nothing but the target.
        with (
            contextlib.suppress(TracekitError),
            contextlib.closing(StoredSource(info, new)) as each,
        ):
            incoming = each
    try:
        source = StoredSource(info, target)
    except NoTraceError as error:
        if incoming is None or not is_meant_for(incoming.manifest, None):
            raise
        if newest or has_displaced(incoming.manifest, None):
            return incoming
        error.args = (f"{error} The unfinished run that was to replace it is at {new}.",)
        raise
    if incoming is None or not is_meant_for(incoming.manifest, source.manifest):
        return source
    if newest or has_displaced(incoming.manifest, source.manifest):
        source.close()
        return incoming
    warn(
        "This is the old trace, and a replacement has begun. If that run has stopped, resume=True "
        f"(--resume) continues it. {describe_wait(new)}"
    )
    return source


def _own_source(target: Target, sink: str | SinkInfo | None, opener: Opener) -> StoredSource:
    """Open a trace that tracekit wrote."""
    try:
        info = choose_sink(target, sink)
    except SinkError:
        if sink is None and target.scheme is None and (source := _try_each_sink(target, opener)):
            return source
        raise
    return opener(info, target)


def _try_each_sink(target: Target, opener: Opener) -> StoredSource | None:
    """Open a trace whose name does not say its format. Return None if it may be a broken sink's."""
    if not os.path.exists(target.location):
        raise NoTraceError(f"There is no trace at {target}. Check the path.") from None
    installed = sinks().values()
    for sink in installed:
        if sink.info and not sink.problem:
            try:
                return opener(sink.info, target)
            except (TargetError, SinkError):
                continue
    if any(sink.problem for sink in installed):
        return None
    raise TargetError(f"{target} is not a trace that any installed sink can open.") from None
