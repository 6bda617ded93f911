"""A worker's side of a run on a cluster.

A segment takes some batches of chains from their committed checkpoint, and runs the block loop on
them for about one commit interval. It appends their draws, saves their states in the spare slots,
and reports. The client commits.
"""

import contextlib
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from tracekit.errors import Failure
from tracekit.executors.remote import DaskTaskContext, unpack
from tracekit.format.fit import Probe
from tracekit.format.manifest import Manifest, Saved
from tracekit.format.run_record import PROBES_ENTRY, ChainProgress
from tracekit.machine import release_free_memory
from tracekit.run.checkpoints import CheckpointManager, entry_of
from tracekit.run.loop import BlockLoop, RunContext
from tracekit.run.prepare import PreparedRun, RunPlan, prepare_run, prepare_to_join
from tracekit.run.status import RunProgress
from tracekit.run.stopping import StopSignal
from tracekit.samplers.interface import SamplerFactory
from tracekit.supervision import open_reader
from tracekit.waiting import stopping_when
from tracekit.write.checksums import Uncommitted
from tracekit.write.destination import Destination
from tracekit.write.guests import GuestSession
from tracekit.write.queue import WriteQueue
from tracekit.write.resume import ExistingTrace
from tracekit.write.session import WriteSession

MIN_SEGMENT_SECONDS = 0.2
SAMPLER_TIMEOUT = 3600  # seconds for which a worker keeps the sampler of a client that has vanished

_prepared_runs: dict[tuple[str, str], tuple[float, PreparedRun]] = {}
"""By a run's id and a worker's address: when the sampler was last used, and that sampler."""


@dataclass(frozen=True)
class RemoteRun:
    """A run as its workers know it. Each keeps its compiled sampler from one task to the next."""

    id: str
    factory: SamplerFactory
    destination: Destination

    def prepare(
        self, packed_spec: bytes, manifest: Manifest | None, machines: int, context: DaskTaskContext
    ) -> RunPlan | None:
        """Do what `prepare_run` does, on a worker, and return the plan."""
        info, target = self.destination.info, self.destination.target
        with self.activate(), contextlib.closing(open_reader(info, target)) as sink:
            session = WriteSession(self.destination, sink, manifest) if manifest else None
            existing = ExistingTrace(session) if session else None
            prepared = prepare_run(self.factory, unpack(packed_spec), existing, machines)
        if prepared is None:
            return None
        self.keep(prepared, context)
        return prepared.plan

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        """Drop the samplers of abandoned runs, and enter this one's precision."""
        for key, (last_used, _) in list(_prepared_runs.items()):
            if time.monotonic() > last_used + SAMPLER_TIMEOUT:
                _prepared_runs.pop(key, None)
        with self.factory.activate():
            yield

    def keep(self, prepared: PreparedRun, context: DaskTaskContext) -> None:
        """Keep a sampler for this worker's next segment."""
        _prepared_runs[self.id, context.worker.address] = time.monotonic(), prepared

    def take(self, context: DaskTaskContext) -> PreparedRun | None:
        """Remove and return the sampler that this worker has kept, if any."""
        return _prepared_runs.pop((self.id, context.worker.address), (0, None))[1]

    def forget(self, context: DaskTaskContext) -> None:
        """Free the sampler that this worker has kept."""
        self.take(context)
        release_free_memory()


class SegmentProgress(NamedTuple):
    """How far a segment has come. A worker sends this several times a second."""

    chains: dict[range, list[ChainProgress]]
    """By batch."""
    bytes_written: int
    seconds_waited: float

    def to_message(self) -> object:
        """Return it as plain lists and numbers, which the scheduler can pass on."""
        rows = [(batch.start, list(map(list, chains))) for batch, chains in self.chains.items()]
        return rows, self.bytes_written, self.seconds_waited

    @classmethod
    def from_message(
        cls, message: tuple[list[tuple[int, list[list[int]]]], int, float]
    ) -> "SegmentProgress":
        """Undo `to_message`."""
        rows, bytes_written, seconds_waited = message
        chains = {
            range(first, first + len(batch)): list(map(ChainProgress._make, batch))
            for first, batch in rows
        }
        return cls(chains, bytes_written, seconds_waited)


class SegmentReport(NamedTuple):
    """What the client needs in order to commit a finished segment."""

    progress: SegmentProgress
    states: dict[range, Saved | None]
    """Where each batch's state was saved."""
    checksums: Uncommitted
    probes: list[Probe] | None
    threads: int
    """How many batches this worker advances at a time."""
    failures: Counter[Failure]


@dataclass(frozen=True)
class SegmentTask:
    """The task that runs one segment on a worker."""

    run: RemoteRun
    destination: Destination
    """Where the trace is now. One that replaces another moves."""
    ticket: str
    manifest: Manifest
    batches: list[range]
    draws: int
    run_spec: tuple[bytes, RunPlan] | None = field(repr=False)
    """The packed `RunSpec` and its plan, for a worker that has not prepared this run."""

    def __call__(self, context: DaskTaskContext) -> SegmentReport | None:
        """Run the segment. Return None if the worker needs `run_spec` after all."""
        with self.run.activate(), stopping_when(lambda: context.told_to_stop):
            prepared = self.run.take(context)
            if prepared is None:
                if self.run_spec is None:
                    return None
                spec, plan = unpack(self.run_spec[0]), self.run_spec[1]
                prepared = prepare_to_join(self.run.factory, spec, plan, self.manifest)
            destination, writes = self.destination, prepared.plan.memory.writes
            session = GuestSession(destination, self.ticket, self.manifest, writes.shard_bytes)
            queue = WriteQueue(session, writes)
            try:
                report = self._advance(prepared, queue, context)
            finally:
                queue.abandon()
        self.run.keep(prepared, context)
        return report

    def _advance(
        self, prepared: PreparedRun, queue: WriteQueue, context: DaskTaskContext
    ) -> SegmentReport:
        settings, threads = prepared.plan.settings, len(prepared.plan.memory.devices)
        batches, interval = self.batches[:threads], self.run.destination.commit_interval
        checkpoints, progress = CheckpointManager(queue, settings), RunProgress(settings, queue)
        stop, before = StopSignal(), list(progress.chains)
        deadline = time.monotonic() + max(interval, MIN_SEGMENT_SECONDS)

        def so_far() -> SegmentProgress:
            chains = {batch: progress.chains[batch.start : batch.stop] for batch in batches}
            return SegmentProgress(chains, queue.bytes_written, queue.seconds_waited)

        def tell_client() -> None:
            if context.send(so_far().to_message()):
                stop.request("the client")
            # However long it took to load the states, a segment advances each of its batches.
            have_moved = all(progress.chains[b.start] != before[b.start] for b in batches)
            if have_moved and time.monotonic() >= deadline:
                stop.request("the end of the segment")

        tell_client()
        run = RunContext(queue, checkpoints, progress, stop, interval, tell_client, on_commit=None)
        BlockLoop(prepared).advance_batches(run, batches, self.draws)
        # Only the client stores probes, and the first batch is enough to keep them recent.
        probes, checkpoints.new_probes = checkpoints.new_probes, None
        if batches[0].start > 0 and self.manifest.checkpoint[PROBES_ENTRY]:
            probes = None
        checkpoints.close("stopped", "", finalize=False)
        saved = queue.session.committed.checkpoint
        states = {batch: saved[entry_of(batch, settings)] for batch in batches}
        checksums = queue.session.checksums.uncommitted
        return SegmentReport(so_far(), states, checksums, probes, threads, progress.failures)
