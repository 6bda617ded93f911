"""Ending a rule in which the sink waits for ever, as for a lock that its own process holds."""

import contextlib
import signal
import threading
import traceback
from collections.abc import Iterator
from types import FrameType


class Hung(BaseException):
    """The time has run out. It is no `Exception`, which a sink or a rule might catch."""


@contextlib.contextmanager
def deadline(seconds: float) -> Iterator[None]:
    """Raise `Hung` in the block each time that this long has passed, as cleaning up may hang too.

    It does nothing outside the main thread, or if the program has a timer of its own.
    """
    if threading.current_thread() is not threading.main_thread() or any(
        signal.getitimer(signal.ITIMER_REAL)
    ):
        yield
        return

    def interrupt(_: int, frame: FrameType | None) -> None:
        last = traceback.extract_stack(frame)[-1]
        place = f"`{last.name}`, {last.filename}:{last.lineno}"
        raise Hung(f"after {seconds:.0f} s, the rule was still waiting (in {place})")

    usual = signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, seconds, min(seconds, 10))
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, usual)
