"""The client's side of a run on a cluster: hand out legs, and commit what the workers report."""

import contextlib
import dataclasses
import functools
import math
import time
import uuid
from collections import deque
from typing import Self

from tracekit.diagnostics.verdict import CUT_SHORT, Verdict
from tracekit.errors import ClusterError, ResumeError, SinkError
from tracekit.executors.dask import DaskExecutor, Task
from tracekit.executors.remote import DaskTaskContext, pack
from tracekit.format.manifest import Manifest, Status
from tracekit.read.trace import Trace
from tracekit.run.convergence import judge_run
from tracekit.run.host import Going
from tracekit.run.ledger import PROBES, Ledger
from tracekit.run.legs import Leg, Report, Run
from tracekit.run.outline import Outline
from tracekit.run.stopping import Stop
from tracekit.run.tally import ChainTally
from tracekit.run.until import Until
from tracekit.samplers.settings import Request
from tracekit.validation import plural
from tracekit.write.destination import Destination, open_sink
from tracekit.write.guests import admit, check_reach, revoke
from tracekit.write.resume import ExistingTrace

_MOST_SILENCE = 10.0


class OnCluster:
    def __init__(self, crew: DaskExecutor, destination: Destination, x64: bool) -> None:
        self._crew, self._destination = crew, destination
        self._run = Run(uuid.uuid4().hex, destination, x64)
        self._threads: dict[str, int] = {}
        """For each worker that knows the run, how many groups it advances at a time."""
        self._tickets: dict[Task, str] = {}
        self._written = 0
        self._waited: dict[str, float] = {}
        """For each worker, the seconds that its finished legs waited for the sink."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with contextlib.suppress(Exception):  # the cluster may be what failed
            self._crew.leave_with(self._run.forget)

    def prepare(self, request: Request, stored: ExistingTrace | None) -> Outline | None:
        destination, manifest = self._destination, stored.manifest if stored else None
        self._request = pack(dataclasses.replace(request, callback=None))
        if manifest:
            _check_groups_have_own_shards(manifest)
        with contextlib.ExitStack() as stack:
            sink = (
                stored.sink
                if stored
                else stack.enter_context(contextlib.closing(open_sink(destination)))
            )
            check_reach(self._crew, sink, destination.info, destination.target)
        machines = max(len(self._crew.workers()), 1)
        outline: Outline | None = self._crew.run(
            functools.partial(self._run.prepare, self._request, manifest, machines)
        )
        if outline is not None:
            self._outline, self._groups = (
                outline,
                dict(enumerate(outline.settings.chain_groups, PROBES + 1)),
            )
        return outline

    def place(self) -> str:
        workers, device = len(self._crew.workers()), self._outline.record["device"]
        if len(self._groups) >= workers:
            return f"{plural(workers, 'worker')} with {device}"
        hint = " (a smaller group_size would use more)" * (len(self._groups[PROBES + 1]) > 1)
        return f"{len(self._groups)} of {workers} workers with {device}{hint}"

    def begin(self, going: Going) -> None:
        self._going, self._ledger = going, Ledger(going.pipeline, self._outline.settings)

    def advance(self, draws: int) -> None:
        crew, stop = self._crew, self._going.stop

        def is_short(entry: int) -> bool:
            return self._ledger.saved[self._groups[entry].start].draws < draws

        waiting = deque(filter(is_short, self._groups))
        while (waiting and not stop.is_due()) or crew.running:
            if not stop.is_due():
                self._hand_out(waiting, draws)
            else:
                crew.tell_to_stop()
                self._abandon_the_silent()
            for task in crew.ended():
                self._receive(task)
                waiting.extend(filter(is_short, task.about))
            self._show_progress()
            self.commit()  # before those groups go on, as they will reuse the other slot

    def commit(self) -> None:
        if not self._ledger.is_committed:
            self._ledger.commit()
            if self._going.on_commit and not self._going.stop.reason:
                self._going.on_commit()

    def shortfall(self, until: Until, trace: Trace) -> str | None:
        check = functools.partial(_shortfall, until, trace, self._outline.checks)
        try:
            found: str | None = self._crew.run(check, lambda: not self._going.stop.is_due())
        except InterruptedError:
            return "the check was cut short"
        return found

    def verdict(self, trace: Trace, budget: int, stop: Stop) -> Verdict:
        check = functools.partial(_verdict, trace, budget)
        try:
            found: Verdict = self._crew.run(check, lambda: not stop.was_signalled())
        except InterruptedError:
            return CUT_SHORT
        return found

    def close(self, status: Status, reason: str, *, finalize: bool = True) -> None:
        with contextlib.suppress(SinkError):  # the last commit reports it
            for ticket in self._tickets.values():
                self._revoke(ticket)
        self._ledger.close(status, reason, finalize=finalize)

    def _hand_out(self, waiting: deque[int], draws: int) -> None:
        idle, target = self._crew.idle(), self._destination.target
        idle.sort(key=lambda worker: worker not in self._threads)  # the others must compile first
        while waiting and idle:
            share, worker = math.ceil(len(waiting) / len(idle)), idle.pop(0)
            count = min(share, self._threads.get(worker, self._outline.threads))
            entries = tuple(sorted(waiting.popleft() for _ in range(count)))
            ticket = self._going.pipeline.call(lambda store: admit(store.sink, target))
            briefing = None if worker in self._threads else (self._request, self._outline)
            manifest = self._going.pipeline.store.committed
            leg = Leg(self._run, ticket, manifest, entries, draws, briefing)
            try:
                self._tickets[self._crew.start(worker, leg, entries)] = ticket
            except ClusterError:
                self._revoke(ticket)
                raise

    def _receive(self, task: Task) -> None:
        self._revoke(self._tickets.pop(task))
        report: Report | None = task.value
        if report is None:
            self._threads.pop(task.worker, None)
            return
        self._threads[task.worker] = report.threads
        self._written += report.written
        self._waited[task.worker] = self._waited.get(task.worker, 0) + report.waited
        for entry, chains in ((entry, self._groups[entry]) for entry in report.tallies):
            self._going.pipeline.call(lambda store: store.adopt(entry, report.saved[entry]))  # noqa: B023
            self._ledger.saved[chains.start : chains.stop] = report.tallies[entry]
        if report.probes is not None:
            self._ledger.store(PROBES, report.probes)

    def _abandon_the_silent(self) -> None:
        """A stop waits neither for a worker that is still compiling, nor for one that is frozen."""
        for task in [t for t in self._tickets if time.monotonic() > t.heard + _MOST_SILENCE]:
            self._crew.give_up(task)
            self._revoke(self._tickets.pop(task))

    def _revoke(self, ticket: str) -> None:
        self._going.pipeline.call(
            lambda store: revoke(store.sink, self._destination.target, ticket)
        )

    def _show_progress(self) -> None:
        tally, pipeline, chains = self._going.tally, self._going.pipeline, list(self._ledger.saved)
        messages = [task.message for task in self._tickets if task.message]
        for entry, rows in (row for message in messages for row in message[0]):
            tally.active = group = self._groups[entry]
            chains[group.start : group.stop] = [ChainTally(*row) for row in rows]
        tally.chains[:] = chains
        pipeline.bytes_written = self._written + sum(message[1] for message in messages)
        waited = dict(self._waited)
        for task in (task for task in self._tickets if task.message):
            waited[task.worker] = waited.get(task.worker, 0) + task.message[2]
        pipeline.seconds_waited = max(waited.values(), default=0)  # workers wait side by side
        self._going.on_progress()


def _shortfall(until: Until, trace: Trace, budget: int, link: DaskTaskContext) -> str | None:
    with trace:
        return until.shortfall(trace, budget, lambda: link.say(0))


def _verdict(trace: Trace, budget: int, link: DaskTaskContext) -> Verdict:
    return judge_run(trace, budget, lambda: link.say(0))


def _check_groups_have_own_shards(manifest: Manifest) -> None:
    size = manifest.run.get("group_size", 1)
    several = size < len(manifest.counts["posterior"])
    if (
        manifest.fingerprint
        and several
        and any(size % a.shards[0] for a in manifest.sampled_arrays())
    ):
        raise ResumeError(
            "Converting has left this trace with shards that several groups of chains share, which "
            "workers cannot do. Resume it without a cluster."
        )
