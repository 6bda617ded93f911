"""Running a function in a forked process: that takes milliseconds, where a new one takes a second.

The process that forks must never have used a sink, as the threads of a backend are not forked.
"""

import contextlib
import multiprocessing
import os
import pickle
import signal
import tempfile
import traceback
from collections.abc import Callable
from typing import Generic, TypeVar, cast

T = TypeVar("T")
Request = TypeVar("Request")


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


class Server(Generic[Request, T]):
    """A fork that calls `function` for one request after another, each for at most `seconds`."""

    def __init__(self, function: Callable[[Request], T], seconds: int) -> None:
        self._connection, theirs = multiprocessing.Pipe()

        def serve() -> None:
            self._connection.close()
            while True:
                signal.alarm(0)
                request = theirs.recv()
                signal.alarm(seconds)
                theirs.send(function(request))

        self._fork = Fork(serve, seconds)
        theirs.close()

    def ask(self, request: Request) -> T:
        """Return the function's result. After an error, the server must not be used again."""
        self.send(request)
        return self.receive()

    def send(self, request: Request, wait: float = 0) -> None:
        """Start a call, and give it up to `wait` seconds."""
        with contextlib.suppress(ConnectionError):  # `receive` will say why.
            self._connection.send(request)
        self._connection.poll(wait)

    def receive(self) -> T:
        """Wait for the result of the call that was started."""
        try:
            return cast(T, self._connection.recv())
        except (EOFError, ConnectionError):
            self._connection.close()
            self._fork.result()  # This raises, with the cause.
            raise

    def close(self) -> None:
        """End the process."""
        self._connection.close()
        with contextlib.suppress(RuntimeError, Died):  # It ends by an error, for want of requests.
            self._fork.result()
