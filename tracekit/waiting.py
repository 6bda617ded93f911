"""What every wait shares: Ctrl-C, a request to stop, and signs that a sink makes progress."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar

stop_requested: ContextVar[Callable[[], bool]] = ContextVar("stop_requested", default=lambda: False)
"""Tells the sinks that are opened in this context whether their run has been asked to stop."""

progress_listener: ContextVar[Callable[[], None]] = ContextVar(
    "progress_listener", default=lambda: None
)
"""Set for the length of one call to a sink."""


def note_progress() -> None:
    """Report, from inside a sink, that a long call such as a copy or an upload is making progress.

    A call that reports none is taken to be stalled. This raises if tracekit has stopped waiting for
    the call.
    """
    progress_listener.get()()


@contextlib.contextmanager
def stopping_when(is_requested: Callable[[], bool]) -> Iterator[None]:
    """Give up a stalled store once `is_requested()` is true, but only until the block ends."""
    active = True
    token = stop_requested.set(lambda: active and is_requested())
    try:
        yield
    finally:
        active = False
        stop_requested.reset(token)


@contextlib.contextmanager
def preserve_interrupts() -> Iterator[None]:
    """Guard a wait, or decorate a function that waits, so that an interrupt keeps its type.

    Ctrl-C inside the `threading` module can leave a lock released. Releasing it again then raises
    a `RuntimeError`, which would hide the interrupt or pass for a fault of the store.
    """
    already_handled = sys.exception()
    try:
        yield
    except RuntimeError as error:
        first: BaseException | None = error
        while isinstance(first, RuntimeError):
            first = first.__context__
        if isinstance(first, KeyboardInterrupt | SystemExit) and first is not already_handled:
            raise first from None
        raise
