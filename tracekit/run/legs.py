"""A worker's side of a run on a cluster.

A leg takes some groups of chains from their committed checkpoint, for at most one commit interval.
It appends their draws, stores their states in the spare slots, and reports. The client commits.
"""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, cast

import jax

from tracekit.errors import SinkError
from tracekit.executors.remote import DaskTaskContext, unpack
from tracekit.format.manifest import Manifest, Saved
from tracekit.machine import release_free_memory
from tracekit.models.compiling import preparing
from tracekit.models.faults import model_errors
from tracekit.protocol import ConcurrentSink, TraceSink
from tracekit.run.host import Going
from tracekit.run.ledger import PROBES
from tracekit.run.outline import Outline
from tracekit.run.prepare import Prepared, prepare_to_join
from tracekit.run.process import ThisProcess
from tracekit.run.stopping import Stop
from tracekit.run.tally import ChainTally, Tally
from tracekit.supervision import open_reader
from tracekit.waiting import stopping_when
from tracekit.write.destination import Destination
from tracekit.write.guests import as_guest
from tracekit.write.queue import WriteQueue
from tracekit.write.resume import ExistingTrace
from tracekit.write.session import WriteSession

_SHORTEST_LEG = 0.2
_KEPT_FOR = 3600  # seconds, for a client that never came back

_prepared: dict[tuple[str, str], tuple[float, Prepared]] = {}
"""By run and worker: when its programs were last used, and those."""


@dataclass(frozen=True)
class Run:
    name: str
    destination: Destination
    x64: bool

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        for key, (used, _) in list(_prepared.items()):
            if time.monotonic() > used + _KEPT_FOR:
                _prepared.pop(key, None)
        with jax.enable_x64(self.x64):
            yield

    def prepare(
        self, request: bytes, manifest: Manifest | None, machines: int, link: DaskTaskContext
    ) -> Outline | None:
        """All that `sample` checks before it touches the target."""
        info, target, host = self.destination.info, self.destination.target, ThisProcess()
        with self.active(), contextlib.closing(open_reader(info, target)) as sink:
            stored = ExistingTrace(self.destination, sink, manifest) if manifest else None
            if (outline := host.prepare(unpack(request), stored, machines)) is not None:
                _prepared[self.name, link.worker.address] = time.monotonic(), host.prepared
        return outline

    def forget(self, link: DaskTaskContext) -> None:
        _prepared.pop((self.name, link.worker.address), None)
        release_free_memory()


@dataclass(frozen=True)
class Report:
    tallies: dict[int, list[ChainTally]]
    """By the checkpoint's entry, as is `saved`."""
    saved: dict[int, Saved | None]
    probes: list[Any] | None
    written: int
    waited: float
    threads: int


@dataclass(frozen=True)
class Leg:
    run: Run
    ticket: str
    manifest: Manifest
    entries: tuple[int, ...]
    draws: int
    briefing: tuple[bytes, Outline] | None = field(repr=False)
    """The request and its outline, for a worker that does not know the run."""

    def __call__(self, link: DaskTaskContext) -> Report | None:
        """None if it needs the briefing after all."""
        destination, key = self.run.destination, (self.run.name, link.worker.address)
        with (
            self.run.active(),
            stopping_when(lambda: link.told_to_stop),
            as_guest(destination.info, destination.target, self.ticket) as sink,
        ):
            _, prepared = _prepared.pop(key, (0, None))
            if prepared is None:
                if self.briefing is None:
                    return None
                request = unpack(self.briefing[0])
                with preparing(), model_errors("Preparing the model", request.model):
                    prepared = prepare_to_join(request, self.briefing[1], self.manifest)
            guest, writes = cast(TraceSink, _Guest(sink, self.manifest)), prepared.plan.writes
            pipeline = WriteQueue(
                WriteSession(destination, guest, self.manifest, writes.shard_bytes), writes
            )
            try:
                report = self._go(prepared, pipeline, link)
            finally:
                pipeline.abandon()
        _prepared[key] = time.monotonic(), prepared
        return report

    def _go(self, prepared: Prepared, pipeline: WriteQueue, link: DaskTaskContext) -> Report:
        interval, outline = self.run.destination.commit_interval, prepared.outline
        stop, tally, host = Stop(), Tally(outline.settings, pipeline), ThisProcess(prepared)
        before, ends = list(tally.chains), time.monotonic() + max(interval, _SHORTEST_LEG)

        def tallies() -> dict[int, list[ChainTally]]:
            return {g.entry: tally.chains[g.chains.start : g.chains.stop] for g in groups}

        def attend() -> None:
            rows = [(entry, list(map(list, each))) for entry, each in tallies().items()]
            if link.say((rows, pipeline.bytes_written, pipeline.seconds_waited)):
                stop.request("the client")
            # However long it took to load the states, a leg gets somewhere.
            firsts = (group.chains.start for group in groups)
            if time.monotonic() >= ends and all(tally.chains[c] != before[c] for c in firsts):
                stop.request("its time")

        host.begin(Going(pipeline, tally, stop, interval, attend, on_commit=None))
        groups = [host.checkpoints.groups[entry - 1] for entry in self.entries[: outline.threads]]
        attend()
        host.loop.run(groups, self.draws)
        # One party stores the probes, and one leg at a time is enough to keep them recent.
        wanted = groups[0].entry == PROBES + 1 or not self.manifest.checkpoint[PROBES]
        probes = host.checkpoints.new_probes() if wanted else None
        host.checkpoints.ledger.close("stopped", "", finalize=False)
        saved = {g.entry: pipeline.store.committed.checkpoint[g.entry] for g in groups}
        figures = pipeline.bytes_written, pipeline.seconds_waited, outline.threads
        return Report(tallies(), saved, probes, *figures)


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
