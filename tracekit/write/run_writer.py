"""The `TraceWriter` of tracekit's own samplers, which decide for themselves what a commit holds."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self, cast

from tracekit.errors import SinkError
from tracekit.format.chunks import WritePlan
from tracekit.format.manifest import Manifest, Saved, Status
from tracekit.format.state import encode_state
from tracekit.protocol import ConcurrentSink, TraceSink
from tracekit.read.trace import Trace
from tracekit.schema import Schema
from tracekit.write.create import create_trace
from tracekit.write.destination import Destination
from tracekit.write.guests import admit, as_guest, revoke
from tracekit.write.queue import WriteQueue
from tracekit.write.resume import ExistingTrace
from tracekit.write.session import WriteSession
from tracekit.write.view import running_trace
from tracekit.write.writer import TraceWriter


class DrawCounts(NamedTuple):
    """How many stored draws each chain has, in warmup and after it."""

    warmup: Sequence[int]
    draws: Sequence[int]


class RunWriter(TraceWriter):
    """A `TraceWriter` that commits only when it is told to, and only the counts that it is given.

    Its checkpoint has numbered entries, each of which holds one state.
    """

    def __init__(self, session: WriteSession, schema: Schema, plan: WritePlan) -> None:
        self._set_up(session.destination, schema)
        self._pipeline = WriteQueue(session, plan)

    @classmethod
    def create(
        cls,
        destination: Destination,
        schema: Schema,
        plan: WritePlan,
        *,
        entries: int,
        entry_bytes: int,
        run: Mapping[str, Any],
        fingerprint: Mapping[str, Any],
    ) -> Self:
        """Create a trace whose checkpoint has `entries` states, each of at most `entry_bytes`."""
        fields = {"run": run, "fingerprint": fingerprint}
        remedy = "store less with var_names or thin"
        session = create_trace(destination, schema, plan, remedy, entries, entry_bytes, **fields)
        return cls(session, schema, plan)

    @classmethod
    def resume(
        cls, existing: ExistingTrace, schema: Schema, plan: WritePlan, *, run: Mapping[str, Any]
    ) -> Self:
        """Resume a trace after its last commit, with the schema's number of draws."""
        return cls(existing.reopen(schema, plan, existing.manifest.counts, run=run), schema, plan)

    @classmethod
    @contextlib.contextmanager
    def join(
        cls,
        destination: Destination,
        ticket: str,
        manifest: Manifest,
        schema: Schema,
        plan: WritePlan,
    ) -> Iterator[Self]:
        """Write to another process's trace as its guest. A commit then only syncs the appends."""
        with as_guest(destination.info, destination.target, ticket) as sink:
            guest = cast(TraceSink, _Guest(sink, manifest))
            writer = cls(WriteSession(destination, guest, manifest, plan.shard_bytes), schema, plan)
            try:
                yield writer
            finally:
                writer.abandon()

    @property
    def manifest(self) -> Manifest:
        """The manifest of the last commit."""
        return self._pipeline.store.committed

    @property
    def bytes_written(self) -> int:
        """The bytes of draws that this writer has handed to its sink."""
        return self._pipeline.bytes_written

    @property
    def seconds_waited(self) -> float:
        """The time in which at least one thread waited for the sink."""
        return self._pipeline.seconds_waited

    def trace(self) -> Trace:
        """Return the trace as of the last commit."""
        return running_trace(self._pipeline, self._destination)

    def release_buffers(self, chains: range) -> None:
        """Queue these chains' half-filled buffers, as they will get no draws for a while."""
        self._pipeline.seal(chains)

    def save_state(self, entry: int, state: object) -> None:
        """Store a state in an entry of the checkpoint. It counts from the next commit on."""
        parts = encode_state(state)
        self._pipeline.call(lambda session: session.save(entry, parts))

    def load_state(self, entry: int) -> Any:
        """Return the state that was last saved in an entry, or None."""
        return self._pipeline.call(lambda session: session.load(entry))

    def adopt_state(self, entry: int, saved: Saved | None) -> None:
        """Make a state that a guest has saved count from the next commit on."""
        self._pipeline.call(lambda session: session.adopt(entry, saved))

    def admit_guest(self) -> str:
        """Return a new ticket, with which another process can `join`."""
        return self._pipeline.call(lambda session: admit(session.sink, self._destination.target))

    def revoke_guest(self, ticket: str) -> None:
        """Make sure that the guest with this ticket changes nothing any more."""
        self._pipeline.call(lambda session: revoke(session.sink, self._destination.target, ticket))

    def commit(self, counts: DrawCounts, progress: Mapping[str, Any]) -> None:
        """Commit this many of the appended draws, together with the saved states."""
        self._pipeline.commit({True: counts.warmup, False: counts.draws}, progress=progress)

    def close(
        self, status: Status, counts: DrawCounts, progress: Mapping[str, Any], *, finalize: bool
    ) -> None:
        """Make the last commit. A second call only reports how the first one went."""
        by_phase = {True: counts.warmup, False: counts.draws}
        self._pipeline.close(status, by_phase, finalize=finalize, progress=progress)

    def abandon(self) -> None:
        """Leave the trace as a kill would, without waiting for the sink."""
        self._pipeline.abandon()


class _Guest:
    """A guest's sink as a `WriteQueue` uses it. Its commit only makes the appends durable."""

    def __init__(self, sink: ConcurrentSink, manifest: Manifest) -> None:
        self.append, self.read, self._sync = sink.append, sink.read, sink.sync
        self._manifest = manifest

    def commit(self, manifest: Manifest) -> None:
        self._sync()

    def manifest(self) -> Manifest:
        """The client's commits are no concern of a guest, whose ticket says if it may write."""
        return self._manifest

    def declare(self, layout: object) -> None:
        raise SinkError("The sampler's state has outgrown its slot. Resume without a cluster.")

    def close(self) -> None:
        """That is for whoever opened it."""
