"""A task as a Dask worker runs it, and the pickling that takes it there and back."""

import contextvars
import math
import pickle
import time
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from tracekit.errors import ClusterError, TracekitError, held_warnings
from tracekit.executors import dask_private
from tracekit.machine import core_limit
from tracekit.validation import describe

_MIN_MESSAGE_INTERVAL = 0.25  # seconds


class DaskTaskContext:
    """The `TaskContext` on a worker. It reaches the client through the scheduler."""

    def __init__(self, topic: str, number: int) -> None:
        from distributed import Event, get_worker

        self.worker = get_worker()
        self.told_to_stop = False
        self.bytes_done = 0
        self._topic, self._number, self._stop = topic, number, Event(topic)
        self._last_sent = -math.inf

    def send(self, message: object) -> bool:
        """Send the client a small message, and return whether the client has said to stop.

        A message that comes too soon after the last one is dropped.
        """
        if time.monotonic() >= self._last_sent + _MIN_MESSAGE_INTERVAL:
            self.worker.log_event(self._topic, (self._number, message))
            self.told_to_stop, self._last_sent = self._stop.is_set(), time.monotonic()
        return self.told_to_stop

    def should_stop(self) -> bool:
        """Return whether the client no longer wants the result."""
        return self.send(self.bytes_done)

    def advance(self, size: int) -> None:
        """Report that `size` more bytes are done. This raises if the client has stopped waiting."""
        self.bytes_done += size
        if self.should_stop():
            raise ClusterError("The client has stopped waiting for this work.")


DaskTask: TypeAlias = Callable[[DaskTaskContext], object]
"""A `Task` that may use all of `DaskTaskContext`."""


class Outcome(NamedTuple):
    """What a worker returns for a task: its value or its error, and the warnings that it issued."""

    value: object
    error: Exception | None
    warnings: list[str]
    bytes_done: int = 0


@dataclass(frozen=True, repr=False)
class RemoteTask:
    """A packed task, as it is submitted to Dask.

    It raises nothing and has no repr, because Dask would log a failed task with its credentials.
    """

    packed: bytes
    topic: str
    """The name under which its executor listens for messages, and signals a stop."""
    number: int

    def __call__(self) -> Outcome:
        return contextvars.copy_context().run(self._run)

    def _run(self) -> Outcome:
        context, warnings = DaskTaskContext(self.topic, self.number), list[str]()
        held_warnings.set(warnings)
        core_limit.set(dask_private.thread_count(context.worker))
        try:
            value = unpack(self.packed)(context)
            value = list(value) if isinstance(value, Generator) else value
            return Outcome(value, None, warnings, context.bytes_done)
        except Exception as error:
            return Outcome(None, _picklable(error), warnings)


def pack(value: object) -> bytes:
    """Pickle a value for the workers, or raise a `ClusterError` that says why it cannot be."""
    import cloudpickle

    try:
        return bytes(cloudpickle.dumps(value))
    except Exception as error:
        raise ClusterError(
            f"The model or its data cannot be sent to the workers ({describe(error)}). Keep open "
            "files, locks and connections out of them."
        ) from error


def unpack(packed: bytes) -> Any:
    """Undo `pack` on a worker, or raise a `ClusterError` that says what the worker lacks."""
    try:
        return pickle.loads(packed)
    except Exception as error:
        raise ClusterError(
            f"A worker cannot load the model or its data ({describe(error)}). Give the workers "
            "this process's packages and modules, for instance with client.upload_file."
        ) from error


def _picklable(error: Exception) -> Exception:
    """Return the error with its cause and traceback or, if those do not pickle, its message."""
    from tblib import pickling_support

    pickling_support.install(error)
    try:
        unpack(pack(error))
    except ClusterError:
        is_ours = isinstance(error, TracekitError)
        return type(error)(str(error)) if is_ours else ClusterError(describe(error))
    return error
