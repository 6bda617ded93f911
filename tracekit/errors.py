"""The errors and the warning that tracekit raises."""

import inspect
import warnings
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

DAMAGE_ADVICE = (
    "If the store is damaged, restore it from a copy, or save the draws that are still sound with "
    "tracekit.convert(..., salvage=True) (tracekit convert --salvage)."
)
SALVAGE_ADVICE = (
    "Restore it from a copy, or recover the trace with tracekit.convert(..., salvage=True) "
    "(tracekit convert --salvage)."
)


class TracekitError(Exception):
    """The base class of all tracekit's errors. Each message says what to do next."""


class InputError(TracekitError, ValueError):
    """A setting, a schema or a block of draws cannot be used as given."""


class BudgetError(InputError):
    """The memory budget is too small. `smallest` is the smallest one that works, in bytes."""

    def __init__(self, message: str, smallest: int = 0) -> None:
        super().__init__(message)
        self.smallest = smallest


class ModelError(TracekitError):
    """The model cannot be sampled. If the model itself raised an error, that is `__cause__`."""


class TargetError(TracekitError):
    """The target is missing, taken, locked, too small, not a trace, or out of a worker's reach."""


class NoTraceError(TargetError):
    """There is nothing at the target."""


class ResumeError(TargetError):
    """The target holds a run that this call cannot resume. Nothing was changed."""


class DifferentRunError(ResumeError):
    """The stored run is another fit. `differences` says how, in one clause."""

    def __init__(self, message: str, differences: str = "") -> None:
        super().__init__(message)
        self.differences = differences


class SinkError(TracekitError):
    """A sink cannot be found or loaded, failed to read or write, or stalled and was given up."""


class ClusterError(TracekitError):
    """The Dask cluster cannot be reached, cannot load the model, or keeps losing its workers."""


class FormatError(TracekitError):
    """The target is a trace, but it is damaged or in a newer format.

    The error for stored values that cannot be read is also a `SinkError`.
    """


class DamageError(FormatError, SinkError):
    """Stored values cannot be read. A writer that meets them fails, so this is of both kinds."""


class ManifestError(FormatError):
    """The manifest is damaged. `copies` are the sound ones that a salvage can choose from."""

    def __init__(self, message: str, copies: Sequence[Any] = ()) -> None:
        super().__init__(message)
        self.copies = copies


class LeftOutError(SinkError):
    """A sink has stored what other programs added to a group, except for what the message names."""


class StalledError(SinkError):
    """The store made no progress after a request to stop, and was given up."""


class BackpressureTimeout(TracekitError, TimeoutError):
    """`TraceWriter.append` found no room for a block within its timeout, and took none of it."""


class MissingGroupError(TracekitError, KeyError, AttributeError):
    """The trace has no such group, whether asked for as a key or as an attribute."""

    def __str__(self) -> str:
        return Exception.__str__(self)  # KeyError would put the message in quotes


class MissingVariableError(MissingGroupError):
    """A group lacks a variable that the run did not store."""


class Failure(NamedTuple):
    """Why a model has given NaN and gone on, in its own words."""

    message: str
    spoils_draws: bool = False
    """Whether the NaN is stored, and not just a proposal that is rejected."""


class TracekitWarning(UserWarning):
    """The call could continue, but something about it or its result should be checked."""


held_warnings: ContextVar[list[str] | None] = ContextVar("held_warnings", default=None)
"""While this is a list, warnings go into it: to be sent to a client, or to be dropped."""


def warn(message: str) -> None:
    """Issue a `TracekitWarning` that points to the user's own line of code."""
    if (held := held_warnings.get()) is not None:
        held.append(message)
        return
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith(("tracekit.", "contextlib")):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, TracekitWarning, stacklevel=level)
