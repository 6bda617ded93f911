"""Running a function in a forked process: that takes milliseconds, where a new one takes a second.

The process that forks must never have used a sink, as the threads of a backend are not forked.
"""

import os
import pickle
import signal
import tempfile
import traceback
from collections.abc import Callable
from typing import Generic, TypeVar, cast

T = TypeVar("T")


class Died(Exception):
    """A forked process ended without a result."""


class Fork(Generic[T]):
    """A process that runs `function`, and is killed after `seconds` unless that is 0."""

    def __init__(self, function: Callable[[], T], seconds: int = 0) -> None:
        self._seconds = seconds
        self._output = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self.pid = os.fork()
        if self.pid:
            return
        try:
            signal.alarm(seconds)
            outcome: tuple[T | None, str | None]
            try:
                outcome = function(), None
            except BaseException:
                outcome = None, traceback.format_exc()
            pickle.dump(outcome, self._output)
        finally:
            os._exit(0)

    def result(self, status: int | None = None) -> T:
        """Return the function's result. `status` is the process's, if it has been waited for."""
        code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1] if status is None else status)
        with self._output as output:
            output.seek(0)
            data = output.read()
        if code == -signal.SIGALRM:
            raise Died(f"the process hung for {self._seconds} s")
        if code < 0:
            raise Died(f"the process died of {signal.Signals(-code).name}")
        if code or not data:
            raise Died(f"the process exited with code {code}")
        value, error = pickle.loads(data)
        if error:
            raise RuntimeError(error)
        return cast(T, value)
