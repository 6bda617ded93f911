"""Being asked to stop, by a signal or by the clock."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

from tracekit.errors import StalledError, warn
from tracekit.waiting import stopping_when

STOPPED = 75  # EX_TEMPFAIL: try again later

_SIGNALS: tuple[int, ...] = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
_LEAST_SAMPLING = 1.0


class Stop:
    """Until `defer`, nothing is worth keeping and a signal ends the call at once."""

    def __init__(self, max_time: float | None = None) -> None:
        self.reason: str | None = None
        self.forced = False
        """Whether Ctrl-C came twice."""
        self.advice = "No draw was made."
        self._signals: list[int] = []
        self._deferred = False
        self._max_time = math.inf if max_time is None else max_time
        self._deadline = time.monotonic() + self._max_time

    def defer(self) -> None:
        self._deferred = True

    def start_sampling(self) -> None:
        """A call whose time went on compiling still gets somewhere, so that repeating it ends."""
        least = time.monotonic() + min(self._max_time, _LEAST_SAMPLING)
        self._deadline = max(self._deadline, least)

    def request(self, reason: str) -> None:
        self.reason = self.reason or reason

    def was_signalled(self) -> bool:
        return bool(self._signals)

    def is_due(self) -> bool:
        if time.monotonic() >= self._deadline:
            self.request("max_time")
        return self.reason is not None

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """If a signal came, this raises at its end, so that no script takes the run for whole."""
        usual: dict[int, Any] = {}
        try:
            if threading.current_thread() is threading.main_thread():
                for number in _SIGNALS:
                    # None is a handler from outside Python, which could not be put back.
                    if signal.getsignal(number) not in (None, signal.SIG_IGN):
                        usual[number] = signal.signal(number, self._handle)
            with stopping_when(self._is_wanted):
                yield
        except StalledError as error:
            if not self._signals:
                raise
            warn(str(error))
            self.advice = str(error)
        finally:
            for number, handler in usual.items():
                signal.signal(number, handler)
            for number in dict.fromkeys(self._signals) if not self.forced else ():
                if callable(usual[number]) and usual[number] is not signal.default_int_handler:
                    usual[number](number, None)
        if self._signals:
            raise self._exit(self._signals[0])

    def _is_wanted(self) -> bool:
        return self.reason is not None or time.monotonic() >= self._deadline

    def _handle(self, number: int, frame: object) -> None:
        if number == signal.SIGINT and number in self._signals:
            self.forced = True
            raise KeyboardInterrupt
        self._signals.append(number)
        self.request("Ctrl-C" if number == signal.SIGINT else signal.Signals(number).name)
        if not self._deferred:
            raise self._exit(number)

    def _exit(self, number: int) -> BaseException:
        return KeyboardInterrupt(self.advice) if number == signal.SIGINT else SystemExit(STOPPED)
