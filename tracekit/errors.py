"""The errors and the warning that tracekit raises."""


class TracekitError(Exception):
    """The base of every error of ours. The message says what to do next."""


class InputError(TracekitError, ValueError):
    """A setting, a schema or a block of draws cannot be used as given."""


class BudgetError(InputError):
    """The memory budget cannot be met. `smallest` is the least that can, in bytes."""

    def __init__(self, message: str, smallest: int = 0) -> None:
        super().__init__(message)
        self.smallest = smallest


class ModelError(TracekitError):
    """The model cannot be sampled."""


class TargetError(TracekitError):
    """The target is missing, taken, locked, too small, or not a trace."""


class ResumeError(TargetError):
    """The target holds a run that this call cannot go on with. Nothing was changed."""


class SinkError(TracekitError):
    """A sink cannot be found or loaded, or failed while reading or writing."""


class FormatError(TracekitError):
    """The target is a trace, but it is damaged or in a newer format."""


class BackpressureTimeout(TracekitError, TimeoutError):
    """The sink made no room for a block in time. None of the block was taken."""


class MissingGroupError(TracekitError, KeyError, AttributeError):
    """The trace has no such group, whether asked for as a key or as an attribute."""

    def __str__(self) -> str:
        return Exception.__str__(self)  # KeyError would put the message in quotes


class TracekitWarning(UserWarning):
    """The run goes on, or has ended, but something deserves a look."""
