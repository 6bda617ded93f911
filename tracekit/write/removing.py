"""`tracekit.remove`: the one call that destroys a trace without a replacement."""

import contextlib
import os
from collections.abc import Mapping
from typing import Literal

from tracekit.errors import FormatError, InputError, NoTraceError, TargetError
from tracekit.format.incoming import has_displaced, is_meant_for
from tracekit.protocol import SinkInfo
from tracekit.registry import choose_sink
from tracekit.target import Location, resolve_target
from tracekit.write.destination import Destination
from tracekit.write.replacing import Replacement, ReplacingSession


def remove(
    target: Location,
    sink: str | SinkInfo | None = None,
    storage_options: Mapping[str, object] | None = None,
    *,
    only: Literal["old", "new"] | None = None,
) -> None:
    """Remove a trace, and any unfinished replacement of it. Nothing but a trace is removed.

    Other files and groups in it stay, as they do with `overwrite=True`.

    Args:
        only: "new" gives up an unfinished replacement, and keeps the old trace. "old" lets that
            replacement take the old trace's place as it is.
    """
    if only not in (None, "old", "new"):
        raise InputError(f"only must be 'old' or 'new', or be left out, not {only!r}.")
    where = resolve_target(target, storage_options)
    destination = Destination(choose_sink(where, sink), where, overwrite=True)
    with contextlib.closing(Replacement(destination)) as replacement:
        if only == "old":
            _remove_old(replacement)
            return
        try:
            has_new = (incoming := replacement.read_incoming()) is not None
        except FormatError:
            has_new, incoming = True, None
        if only and not has_new:
            raise _no_replacement_error(replacement)
        if only and incoming and has_displaced(incoming, replacement.present()):
            raise TargetError(f"The old trace at {where} is already gone, so the new one is kept.")
        if not destination.holds_trace(replacement.sink) and not has_new:
            raise NoTraceError(f"There is no trace at {where}. Check the path.")
        replacement.remove_incoming()
        if only is None:
            with destination.errors("remove"):
                replacement.sink.clear()
    if where.scheme is None:
        with contextlib.suppress(OSError):  # A folder that holds anything else stays.
            os.rmdir(where.location)


def _remove_old(replacement: Replacement) -> None:
    """Let the incoming trace take the old one's place, however far it has come."""
    incoming = replacement.read_incoming()
    if incoming is None or not is_meant_for(incoming, replacement.present()):
        raise _no_replacement_error(replacement)
    if replacement.settle() is not None:
        session = ReplacingSession(replacement, replacement.open_incoming(), incoming)
        with contextlib.closing(session), replacement.destination.errors("replace"):
            session.finish({})


def _no_replacement_error(replacement: Replacement) -> NoTraceError:
    """Return the error for `only`, where there is just one trace or none."""
    target = replacement.destination.target
    return NoTraceError(f"{target} has no unfinished replacement, so nothing was removed.")
