"""One piece of work, as a worker runs it."""

import math
import pickle
import time
from collections.abc import Callable, Generator
from contextvars import copy_context
from dataclasses import dataclass
from typing import Any

from tracekit.errors import ClusterError, TracekitError, held_warnings
from tracekit.machine import core_limit
from tracekit.validation import describe

_PAUSE = 0.25  # between words with the scheduler


class DaskTaskContext:
    """A worker's line to the client, through the scheduler. Only small messages take it."""

    def __init__(self, topic: str, number: int) -> None:
        from distributed import Event, get_worker

        self.worker, self._stop = get_worker(), Event(topic)
        self._topic, self._number = topic, number
        self._spoken, self.told_to_stop = -math.inf, False
        self.done = 0

    def say(self, message: Any) -> bool:
        """Messages that come too often are dropped. Returns whether the client says to stop."""
        if time.monotonic() >= self._spoken + _PAUSE:
            self.worker.log_event(self._topic, (self._number, message))
            self.told_to_stop, self._spoken = self._stop.is_set(), time.monotonic()
        return self.told_to_stop

    def should_stop(self) -> bool:
        return self.say(self.done)

    def advance(self, size: int) -> None:
        """For work that is measured in bytes, and is worthless once the client has left."""
        self.done += size
        if self.say(self.done):
            raise ClusterError("The client has stopped waiting for this work.")


Work = Callable[[DaskTaskContext], Any]


@dataclass(frozen=True)
class Outcome:
    value: Any
    error: Exception | None
    warnings: list[str]
    done: int = 0


@dataclass(frozen=True, repr=False)
class RemoteTask:
    """It raises nothing and has no repr, as Dask would log a failed task with its credentials."""

    work: bytes
    topic: str
    number: int

    def __call__(self) -> Outcome:
        return copy_context().run(self._run)

    def _run(self) -> Outcome:
        link, said = DaskTaskContext(self.topic, self.number), list[str]()
        held_warnings.set(said)
        core_limit.set(link.worker.state.nthreads)
        try:
            value = unpack(self.work)(link)
            value = list(value) if isinstance(value, Generator) else value
            return Outcome(value, None, said, link.done)
        except Exception as error:
            return Outcome(None, _portable(error), said)


def pack(thing: Any) -> bytes:
    import cloudpickle

    try:
        return bytes(cloudpickle.dumps(thing))
    except Exception as error:
        raise ClusterError(
            f"The model or its data cannot be sent to the workers ({describe(error)}). Keep open "
            "files, locks and connections out of them."
        ) from error


def unpack(packed: bytes) -> Any:
    try:
        return pickle.loads(packed)
    except Exception as error:
        raise ClusterError(
            f"A worker cannot load the model or its data ({describe(error)}). Give the workers "
            "this process's packages and modules, for instance with client.upload_file."
        ) from error


def _portable(error: Exception) -> Exception:
    """With its cause and its traceback, unless one of them cannot be pickled."""
    from tblib import pickling_support

    pickling_support.install(error)
    try:
        unpack(pack(error))
    except ClusterError:
        return (
            type(error)(str(error))
            if isinstance(error, TracekitError)
            else ClusterError(describe(error))
        )
    return error
