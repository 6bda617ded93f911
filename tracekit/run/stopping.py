"""Being asked to stop: by a signal, by the clock, or by another part of the run."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Iterator

from tracekit.errors import StalledError, warn
from tracekit.waiting import stopping_when

STOPPED = 75  # the exit status EX_TEMPFAIL: try again later

SIGNALS: tuple[int, ...] = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
MIN_SAMPLING_SECONDS = 1.0


class StopSignal:
    """Records whether a run should stop, and why. The loop looks at it after each block."""

    def __init__(self, max_time: float | None = None) -> None:
        self.reason: str | None = None
        self.forced = False
        """Whether Ctrl-C came twice, so that nothing more is waited for."""
        self.advice = "No draw was made."
        """The message of the `KeyboardInterrupt` that follows a Ctrl-C."""
        self._signals: list[int] = []
        self._is_deferred = False
        self._max_time = math.inf if max_time is None else max_time
        self._deadline = time.monotonic() + self._max_time

    def defer(self) -> None:
        """Let a signal wait for the next commit. Before this, it ends the call at once."""
        self._is_deferred = True

    def start_sampling(self) -> None:
        """Leave a little time for sampling, even if compiling has used up `max_time`.

        A job that is queued again and again then gets further each time.
        """
        earliest = time.monotonic() + min(self._max_time, MIN_SAMPLING_SECONDS)
        self._deadline = max(self._deadline, earliest)

    def request(self, reason: str) -> None:
        """Ask the run to stop. The first reason is the one that is kept."""
        self.reason = self.reason or reason

    def was_signalled(self) -> bool:
        """Return whether the process has received one of the signals."""
        return bool(self._signals)

    def is_due(self) -> bool:
        """Return whether the run should stop, after looking at the clock."""
        if time.monotonic() >= self._deadline:
            self.request("max_time")
        return self.reason is not None

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Handle the signals inside a `with` block, and pass them on to the user's handlers after.

        If one came, the block ends by raising, so that no script takes the run for complete.
        """
        previous = {}
        try:
            if threading.current_thread() is threading.main_thread():
                for number in SIGNALS:
                    # None is a handler from outside Python, which could not be put back.
                    if signal.getsignal(number) not in (None, signal.SIG_IGN):
                        previous[number] = signal.signal(number, self._handle)
            with stopping_when(lambda: bool(self.reason) or time.monotonic() >= self._deadline):
                yield
        except StalledError as error:
            if not self._signals:
                raise
            warn(str(error))
            self.advice = str(error)
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
            for number in dict.fromkeys(self._signals):
                handler = previous[number]
                if (
                    callable(handler)
                    and handler is not signal.default_int_handler
                    and not self.forced
                ):
                    handler(number, None)
        if self._signals:
            raise self._exception_for(self._signals[0])

    def _handle(self, number: int, frame: object) -> None:
        if number == signal.SIGINT and number in self._signals:
            self.forced = True
            raise KeyboardInterrupt
        self._signals.append(number)
        self.request("Ctrl-C" if number == signal.SIGINT else signal.Signals(number).name)
        if not self._is_deferred:
            raise self._exception_for(number)

    def _exception_for(self, number: int) -> BaseException:
        return KeyboardInterrupt(self.advice) if number == signal.SIGINT else SystemExit(STOPPED)
