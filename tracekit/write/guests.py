"""A cluster's workers as guests of a sink: they append, and the client that admits them commits."""

import contextlib
import functools
import math
import uuid
from collections.abc import Callable
from typing import TypeAlias, cast

from tracekit.errors import SinkError, TargetError
from tracekit.executors.interface import Executor, Task, TaskContext
from tracekit.format.arrays import Layout
from tracekit.format.manifest import Manifest
from tracekit.protocol import ConcurrentSink, SinkInfo, TraceSink
from tracekit.supervision import open_supervised
from tracekit.validation import describe
from tracekit.write.checksums import Uncommitted
from tracekit.write.destination import Destination
from tracekit.write.session import WriteSession

Advance: TypeAlias = Callable[[int], None]
"""Reports that so many more bytes are done."""

WriteChains: TypeAlias = Callable[[WriteSession, range, Advance], None]
"""Writes the draws of some chains through a session, and reports its progress."""


class GuestSession(WriteSession):
    """A session in a trace that another process commits. Its own commit only syncs its appends."""

    def __init__(
        self, destination: Destination, ticket: str, manifest: Manifest, block_bytes: int
    ) -> None:
        super().__init__(destination, _join(destination, ticket), manifest, block_bytes)

    def declare(self, layout: Layout) -> None:
        """Refuse, because only the client can change the arrays."""
        raise SinkError("The sampler's state has outgrown its slot. Resume without a cluster.")

    def _with_checksums(self, manifest: Manifest) -> Manifest:
        """Leave the table to the client, which is sent `checksums.uncommitted`."""
        self.checksums.settle(self.committed, manifest)
        return manifest

    def _with_table(self, layout: Layout) -> Layout:
        return layout

    def _note_commit(self, manifest: Manifest) -> None:
        self.committed = self._pending = manifest

    def _store_manifest(self, manifest: Manifest) -> None:
        cast(ConcurrentSink, self.sink).sync()

    def _check_still_ours(self) -> None:
        """Check nothing: the client commits meanwhile, and the ticket decides who may write."""


def require_concurrent(info: SinkInfo) -> None:
    """Refuse a sink that takes no guests."""
    if not info.concurrent_writers:
        raise SinkError(
            f"The sink {info.name!r} takes one writer at a time, so a cluster's workers cannot "
            "share it. Use a .zarr target, and tracekit.convert afterwards."
        )


def admit(destination: Destination, sink: TraceSink) -> str:
    """Return a new ticket, with which another process can open a `GuestSession`."""
    with destination.errors("write to"):
        cast(ConcurrentSink, sink).admit(ticket := uuid.uuid4().hex)
    return ticket


def revoke(destination: Destination, sink: TraceSink, ticket: str) -> None:
    """Make sure that the guest with this ticket changes nothing any more."""
    with destination.errors("write to"):
        cast(ConcurrentSink, sink).revoke(ticket)


def check_reach(executor: Executor, destination: Destination, sink: TraceSink) -> None:
    """Refuse a target that some worker cannot write to. The target is left as it was."""

    def make_task() -> Task[object]:
        ticket = admit(destination, sink)
        tickets.callback(revoke, destination, sink, ticket)
        return lambda _: _join(destination, ticket).close()

    with contextlib.ExitStack() as tickets:
        executor.run_on_each(make_task)


def write_on_workers(
    executor: Executor, session: WriteSession, write: WriteChains, advance: Advance
) -> None:
    """Share the chains between the executor's workers, each of which calls `write` for its own."""
    destination, manifest, block_bytes = session.destination, session.committed, session.block_bytes
    chains = range(len(manifest.counts["posterior"]))
    if not executor.is_remote:
        write(session, chains, advance)
        return
    size = math.ceil(len(chains) / executor.worker_count())
    tickets: dict[range, str] = {}

    def make_task(part: range) -> Task[Uncommitted]:
        tickets[part] = admit(destination, session.sink)
        join = functools.partial(GuestSession, destination, tickets[part], manifest, block_bytes)
        return functools.partial(_write_as_guest, join, write, part)

    def end(part: range) -> None:
        revoke(destination, session.sink, tickets.pop(part))

    try:
        parts = [chains[first : first + size] for first in chains[::size]]
        for _, checksums in executor.map(parts, make_task, advance, end):
            session.checksums.uncommitted.update(checksums)
    finally:
        for part in list(tickets):
            end(part)


def _write_as_guest(
    join: Callable[[], GuestSession], write: WriteChains, chains: range, context: TaskContext
) -> Uncommitted:
    """On a worker: join the trace, write some chains durably, and return their checksums."""
    with contextlib.closing(join()) as session:
        write(session, chains, context.advance)
        session.commit({})
    return session.checksums.uncommitted


def _join(destination: Destination, ticket: str) -> TraceSink:
    """Open the sink as the guest that has this ticket."""
    with contextlib.ExitStack() as undo:
        try:
            sink = open_supervised(destination.info, destination.target, writable=False)
            undo.callback(sink.close)
            cast(ConcurrentSink, sink).join(ticket)
        except Exception as error:
            raise TargetError(
                f"A worker cannot see {destination.target}, or cannot write there "
                f"({describe(error)}). Use a file system that every machine mounts at the same "
                "path, or a bucket."
            ) from error
        undo.pop_all()
    return sink
