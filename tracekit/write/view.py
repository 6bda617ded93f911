"""The trace that a writer has committed so far."""

import dataclasses
import functools
from typing import Any

from tracekit.read.source import Source
from tracekit.read.trace import Trace
from tracekit.write.destination import Destination
from tracekit.write.queue import WriteQueue
from tracekit.write.session import WriteSession


def running_trace(pipeline: WriteQueue, destination: Destination) -> Trace:
    info = destination.info
    if pipeline.is_open and destination.is_staged:
        through: Any = _ThroughWriter(pipeline, destination)
        info = dataclasses.replace(info, open=lambda *_: through)
    return Trace(Source(info, destination.target, pipeline.store.committed))


class _ThroughWriter:
    """Until it is uploaded, only its writer can reach a staged trace."""

    def __init__(self, pipeline: WriteQueue, destination: Destination) -> None:
        self._pipeline, self._destination = pipeline, destination

    def __getattr__(self, method: str) -> Any:
        getattr(self._pipeline.store.sink, method)  # it has only the methods that the sink has
        return functools.partial(self._call, method)

    def close(self) -> None:
        """The sink is the writer's to close."""

    def _call(self, method: str, *arguments: Any) -> Any:
        if not self._pipeline.is_open:
            sink = self._destination.info.open(self._destination.target, False)
            try:
                return getattr(sink, method)(*arguments)
            finally:
                sink.close()

        def attempt(store: WriteSession) -> Any:
            try:
                return getattr(store.sink, method)(*arguments)
            except Exception as error:  # a failed read must not end the run
                return error

        if isinstance(result := self._pipeline.call(attempt), Exception):
            raise result
        return result
