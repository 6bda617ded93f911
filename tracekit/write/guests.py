"""Workers as guests of a sink: they append, and the client, which admitted them, commits."""

import contextlib
import functools
import math
import uuid
from collections.abc import Callable, Iterator
from typing import Any, cast

from tracekit.errors import SinkError, TargetError
from tracekit.executors.interface import Executor, Task, TaskContext
from tracekit.protocol import ConcurrentSink, SinkInfo, TraceSink
from tracekit.registry import sink_errors
from tracekit.supervision import open_supervised
from tracekit.target import Target
from tracekit.validation import describe


def require_concurrent(info: SinkInfo) -> None:
    if not info.concurrent_writers:
        raise SinkError(
            f"The sink {info.name!r} takes one writer at a time, so a cluster's workers cannot "
            "share it. Use a .zarr target, and tracekit.convert afterwards."
        )


def admit(sink: TraceSink, target: Target) -> str:
    with sink_errors(f"write to {target}", "Check that it can be written to."):
        cast(ConcurrentSink, sink).admit(ticket := uuid.uuid4().hex)
    return ticket


def revoke(sink: TraceSink, target: Target, ticket: str) -> None:
    with sink_errors(f"write to {target}", "Check that it can be written to."):
        cast(ConcurrentSink, sink).revoke(ticket)


@contextlib.contextmanager
def as_guest(info: SinkInfo, target: Target, ticket: str) -> Iterator[ConcurrentSink]:
    with contextlib.ExitStack() as stack:
        try:
            sink = cast(ConcurrentSink, open_supervised(info, target, writable=False))
            stack.callback(sink.close)
            sink.join(ticket)
        except Exception as error:
            raise TargetError(
                f"A worker cannot see {target}, or cannot write there ({describe(error)}). Use a "
                "file system that every machine mounts at the same path, or a bucket."
            ) from error
        yield sink


def check_reach(crew: Executor, sink: TraceSink, info: SinkInfo, target: Target) -> None:
    """Refuse a target that any present worker cannot write to. It is left as it was."""
    tickets: list[str] = []

    def visit() -> Task[object]:
        tickets.append(admit(sink, target))
        return functools.partial(_visit, info, target, tickets[-1], None)

    try:
        crew.run_on_each(visit)
    finally:
        for ticket in tickets:
            revoke(sink, target, ticket)


def share_writing(
    crew: Executor,
    sink: TraceSink,
    info: SinkInfo,
    target: Target,
    chains: int,
    write: Callable[[TraceSink, range, Callable[[int], None]], None],
    advance: Callable[[int], None],
) -> None:
    """Have workers call `write` for some of the chains each, with a sink of their own."""
    size = math.ceil(chains / crew.worker_count())
    parts = [range(first, min(first + size, chains)) for first in range(0, chains, size)]
    tickets: dict[range, str] = {}

    def work_for(chains: range) -> Task[object]:
        tickets[chains] = admit(sink, target)
        return functools.partial(
            _visit, info, target, tickets[chains], lambda s, a: write(s, chains, a)
        )

    try:
        for _ in crew.map(parts, work_for, advance, lambda c: revoke(sink, target, tickets.pop(c))):
            pass
    finally:
        for ticket in tickets.values():
            revoke(sink, target, ticket)


def _visit(info: SinkInfo, target: Target, ticket: str, write: Any, link: TaskContext) -> None:
    with as_guest(info, target, ticket) as sink:
        if write is not None:
            write(sink, link.advance)
            sink.sync()
