"""Deciding what `resume=True` does with what is at the target."""

import dataclasses
from collections.abc import Callable

from tracekit.errors import DifferentRunError, warn
from tracekit.trace import Trace
from tracekit.write.destination import Destination
from tracekit.write.removing import remove
from tracekit.write.resume import ExistingTrace

Run = Callable[[Destination, ExistingTrace | None], Trace]


def resume_or_start(run: Run, destination: Destination) -> Trace:
    """Resume the stored run. If it is another fit that may be overwritten, start again."""
    resuming = dataclasses.replace(destination, overwrite=False, resume=True)
    # After an edit that has been undone, the old trace is the same fit, and its replacement is not.
    for newest in (True, False):
        with ExistingTrace.find(resuming, newest=newest) as existing:
            if existing is None:
                return run(destination, None)
            is_replacement = existing.destination.target.replaces is not None
            try:
                trace = run(resuming, existing)
            except DifferentRunError as error:
                if not destination.overwrite:
                    raise
                differences = error.differences
                if is_replacement:
                    continue
                break
        if not newest:
            remove(
                destination.target.location,
                destination.info,
                destination.target.storage_options,
                only="new",
            )
        return trace
    warn(f"{destination.target} holds another fit, so the model is fitted again: {differences}.")
    return run(destination, None)
