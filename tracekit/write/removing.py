"""`tracekit.remove`: the one call that destroys a trace without a replacement."""

import contextlib
import os
from collections.abc import Mapping
from typing import Literal

from tracekit.errors import InputError, NoTraceError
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
        incoming = replacement.settle()
        if only and incoming is None:
            raise NoTraceError(f"{where} has no unfinished replacement, so nothing was removed.")
        if incoming is None and not destination.holds_trace(replacement.sink):
            raise NoTraceError(f"There is no trace at {where}. Check the path.")
        if only == "old" and incoming is not None:
            session = ReplacingSession(replacement, replacement.open_incoming(), incoming)
            with contextlib.closing(session), destination.errors("replace"):
                session.finish({})
            return
        replacement.remove_incoming()
        if only is None:
            with destination.errors("remove"):
                replacement.sink.clear()
    if where.scheme is None:
        with contextlib.suppress(OSError):  # A folder that holds anything else stays.
            os.rmdir(where.location)
