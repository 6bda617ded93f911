"""Reading what a writer has committed so far."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import cast

from tracekit.protocol import TraceSink
from tracekit.read.source import StoredSource
from tracekit.write.queue import WriteQueue
from tracekit.write.session import WriteSession


def committed_source(queue: WriteQueue) -> StoredSource:
    """Return the trace as of the queue's last commit."""
    destination = queue.session.destination
    info = destination.info
    if destination.is_staged and not queue.is_closed:
        info = dataclasses.replace(info, open=lambda *_: cast(TraceSink, _StagedReader(queue)))
    return StoredSource(info, destination.target, queue.session.committed)


@dataclasses.dataclass(frozen=True)
class _StagedReader:
    """A sink that reads through the writer, which alone can reach a trace until it is uploaded."""

    queue: WriteQueue

    def __getattr__(self, method: str) -> Callable[..., object]:
        return functools.partial(self._call, method)

    def close(self) -> None:
        """Leave the sink open, as it is the writer's."""

    def _call(self, method: str, *arguments: object) -> object:
        if self.queue.is_closed:
            destination = self.queue.session.destination
            with contextlib.closing(destination.info.open(destination.target, False)) as sink:
                return getattr(sink, method)(*arguments)

        def attempt(session: WriteSession) -> object:
            try:
                return getattr(session.sink, method)(*arguments)
            except Exception as error:  # A failed read must not end the run.
                return error

        if isinstance(result := self.queue.call(attempt), Exception):
            raise result
        return result
