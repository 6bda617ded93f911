"""Calling a sink so that a stalled store is reported, and can be given up."""

import contextlib
import contextvars
import functools
import os
import queue
import threading
from collections.abc import Callable
from typing import cast

from tracekit.errors import SinkError, StalledError, TracekitWarning, warn
from tracekit.format.arrays import Block
from tracekit.protocol import SinkInfo, TraceSink, open_sink
from tracekit.redaction import errors_without_secrets
from tracekit.target import Target
from tracekit.waiting import progress_listener, stop_requested

# All in seconds without progress.
FIRST_REPORT = 10.0
REPORT_INTERVAL = 60.0
STOP_TIMEOUT = 45.0
INTERRUPT_TIMEOUT = 2.0  # for cleaning up after Ctrl-C has cut a call short

_POLL_INTERVAL = 0.25


def open_supervised(info: SinkInfo, target: Target, *, writable: bool) -> TraceSink:
    """Open a sink whose calls are supervised."""
    return cast(TraceSink, SupervisedSink(info, target, writable))


def open_reader(info: SinkInfo, target: Target) -> TraceSink:
    """Open a sink for reading. Local reads are too many and too quick to be worth supervising."""
    if target.scheme is None:
        return open_sink(info, target, False)
    return open_supervised(info, target, writable=False)


class _Call:
    """One call to a sink, and its result or error."""

    def __init__(self, function: Callable[[], object]) -> None:
        self.function: Callable[[], object] | None = function
        self.context = contextvars.copy_context()
        # A bare lock is the one thing to wait on that Ctrl-C cannot leave in a bad state.
        self.unfinished = threading.Lock()
        self.unfinished.acquire()
        self.is_abandoned = False
        self.result: object = None
        self.error: BaseException | None = None

    def run(self) -> None:
        assert self.function is not None
        try:
            self.result = self.context.run(self.function)
        except BaseException as error:
            self.error = error
        self.function = None  # its block of draws must be free before the caller hears
        self.unfinished.release()


class SupervisedSink:
    """A sink that is called on a thread of its own, while the caller waits and watches.

    A call that hangs cannot be ended, but its caller can leave it behind. The sink is then closed
    if and when that call returns.
    """

    def __init__(self, info: SinkInfo, target: Target, writable: bool) -> None:
        self._target, self._writable, self._process = target, writable, os.getpid()
        self._stop_requested = stop_requested.get()
        self._timeout: float | None = None
        self._idle_seconds = 0.0
        self._given_up = self._closed = self._used_after_closing = False
        self._sink: TraceSink | None = None
        self._calls: queue.SimpleQueue[_Call | None] = queue.SimpleQueue()
        threading.Thread(
            target=_serve, args=(self._calls,), name="tracekit-sink", daemon=True
        ).start()

        def open_it() -> None:
            self._sink = open_sink(info, target, writable)

        try:
            self._call(open_it)
        except BaseException:
            self.close()
            raise

    def __getattr__(self, name: str) -> Callable[..., object]:
        method = getattr(self._sink, name)
        return lambda *arguments: self._call(functools.partial(method, *arguments))

    def append_while(self, block: Block, meanwhile: Callable[[], None]) -> None:
        """Append a block, and use the wait for other work."""
        assert self._sink is not None
        self._call(functools.partial(self._sink.append, block), meanwhile)

    def request_stop(self) -> None:
        """From now on, give the store up if it stalls."""
        self._stop_requested = lambda: True

    def close(self) -> None:
        """Close the sink once its last call has returned, and end the thread."""
        if self._used_after_closing and self._sink is not None:  # It may have opened a file again.
            self._used_after_closing = False
            self._sink.close()
        if self._closed or os.getpid() != self._process:
            return
        self._closed = True
        call = self._submit(lambda: None if self._sink is None else self._sink.close())
        self._calls.put(None)
        # A reader holds no lock, and may be closed by the garbage collector, which must not wait.
        if self._writable and not self._given_up:
            with contextlib.suppress(StalledError):  # nothing that was committed depends on it
                self._outcome(call)

    def _call(
        self, function: Callable[[], object], meanwhile: Callable[[], None] = lambda: None
    ) -> object:
        """Run a function on the sink's thread, and wait for its result."""
        if self._closed or os.getpid() != self._process:  # so there is no thread to call it on
            self._used_after_closing = os.getpid() == self._process and not self._given_up
            meanwhile()
            return function()
        if self._given_up:
            raise self._stalled()
        return self._outcome(self._submit(function), meanwhile)

    def _submit(self, function: Callable[[], object]) -> _Call:
        call = _Call(errors_without_secrets(self._target)(function))
        call.context.run(progress_listener.set, functools.partial(self._note_progress, call))
        self._calls.put(call)
        return call

    def _note_progress(self, call: _Call) -> None:
        self._idle_seconds = 0.0
        if call.is_abandoned:
            raise SinkError(f"A call to {self._target} was cut short.")

    def _outcome(self, call: _Call, meanwhile: Callable[[], None] = lambda: None) -> object:
        """Wait for a call, and return its result or raise its error."""
        try:
            meanwhile()
            self._wait_for(call)
        except BaseException:
            call.is_abandoned, self._timeout = True, self._timeout or INTERRUPT_TIMEOUT
            raise
        finally:
            result, error = call.result, call.error
            call.result = call.error = None  # the call is part of a reference cycle
        if error is None:
            return result
        try:
            raise error
        finally:
            del error

    def _wait_for(self, call: _Call) -> None:
        """Wait for a call, warn while it makes no progress, and give up if asked to stop.

        Time is counted in polls, not by the clock, so that a suspended process blames no store.
        """
        self._idle_seconds = since_stop = 0.0
        next_report = FIRST_REPORT
        while not call.unfinished.acquire(timeout=_POLL_INTERVAL):
            if self._idle_seconds == 0:
                next_report = FIRST_REPORT
            self._idle_seconds += _POLL_INTERVAL
            is_stopping = self._timeout is not None or self._stop_requested()
            if is_stopping:
                since_stop += _POLL_INTERVAL
            if min(self._idle_seconds, since_stop) >= (timeout := self._timeout or STOP_TIMEOUT):
                self._given_up, self._timeout = True, timeout
                raise self._stalled()
            if self._idle_seconds >= next_report:
                next_report += REPORT_INTERVAL
                self._report(is_stopping)

    def _report(self, is_stopping: bool) -> None:
        deadline = f" It will be given up after {STOP_TIMEOUT:g} s." if is_stopping else ""
        with contextlib.suppress(TracekitWarning):  # raised as an error, it would cost draws
            warn(
                f"Still waiting for {self._target}, which has made no progress for "
                f"{self._idle_seconds:.0f} s. Check its disk or server.{deadline}"
            )

    def _stalled(self) -> StalledError:
        return StalledError(
            f"Gave up waiting for {self._target}, which made no progress for {self._timeout:g} s "
            "after the request to stop. Its last commit is kept: once the store answers again, "
            "resume=True (--resume) continues from there."
        )


def _serve(calls: "queue.SimpleQueue[_Call | None]") -> None:
    """Run calls in order until None arrives."""
    while (call := calls.get()) is not None:
        call.run()
