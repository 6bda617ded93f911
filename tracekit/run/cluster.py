"""The client's side of a run on a cluster: hand out segments, and commit what workers report."""

import contextlib
import functools
import math
import time
import uuid
from collections import defaultdict, deque
from collections.abc import Iterator

from tracekit.errors import ClusterError, ResumeError, SinkError
from tracekit.executors.dask import DaskExecutor, TaskHandle
from tracekit.executors.remote import pack
from tracekit.format.manifest import Manifest
from tracekit.format.run_record import run_of
from tracekit.run.loop import RunContext
from tracekit.run.prepare import RunPlan, RunSpec
from tracekit.run.segments import RemoteRun, SegmentProgress, SegmentReport, SegmentTask
from tracekit.samplers.interface import SamplerFactory
from tracekit.validation import plural
from tracekit.write.destination import Destination
from tracekit.write.guests import admit, check_reach, revoke
from tracekit.write.resume import ExistingTrace

SILENCE_TIMEOUT = 10.0  # seconds for which a stop waits for a worker that says nothing


@contextlib.contextmanager
def cluster_driver(
    executor: DaskExecutor,
    factory: SamplerFactory,
    spec: RunSpec,
    destination: Destination,
    existing: ExistingTrace | None,
) -> Iterator["ClusterDriver | None"]:
    """Prepare a run on one worker, and yield its driver, or None if `existing` is finished."""
    destination = existing.destination if existing else destination
    remote, packed_spec = RemoteRun(uuid.uuid4().hex, factory, destination), pack(spec)
    if existing:
        _check_batches_have_own_shards(existing.manifest)
        check_reach(executor, destination, existing.session.sink)
    else:
        with contextlib.closing(destination.open()) as sink:
            check_reach(executor, destination, sink)
    try:
        manifest, machines = existing.manifest if existing else None, executor.worker_count()
        plan = executor.run(functools.partial(remote.prepare, packed_spec, manifest, machines))
        yield ClusterDriver(executor, remote, packed_spec, plan) if plan else None
    finally:
        with contextlib.suppress(Exception):  # the cluster may be what failed
            executor.broadcast(remote.forget)


class ClusterDriver:
    """Advances a run's chains on a cluster's workers, one segment at a time.

    Each segment writes with a ticket of its own, which is revoked when it ends or is given up. So
    a worker that only seemed dead cannot overwrite what another has made since.
    """

    def __init__(
        self, executor: DaskExecutor, remote: RemoteRun, packed_spec: bytes, plan: RunPlan
    ) -> None:
        self._executor, self._remote, self._packed_spec = executor, remote, packed_spec
        self.plan = plan
        self._threads: dict[str, int] = {}
        """For each worker that has prepared the run, how many batches it advances at a time."""
        self._tickets: dict[TaskHandle, str] = {}
        """Those of the segments that are running."""
        self._bytes_written = 0
        self._seconds_waited: defaultdict[str, float] = defaultdict(float)
        """By worker. Like `_bytes_written`, it counts only the segments that have ended."""

    def describe_place(self) -> str:
        """Say where the chains run, such as "2 workers with cpu"."""
        workers, batches = len(self._executor.workers()), self.plan.settings.batches
        device = self.plan.record["device"]
        if len(batches) >= workers:
            return f"{plural(workers, 'worker')} with {device}"
        hint = " (a smaller group_size would use more)" if len(batches[0]) > 1 else ""
        return f"{len(batches)} of {workers} workers with {device}{hint}"

    def advance(self, run: RunContext, draws: int) -> None:
        """Take every chain to `draws` iterations after warmup, unless told to stop."""

        def is_unfinished(batch: range) -> bool:
            return run.checkpoints.saved[batch.start].draws < draws

        waiting = deque(filter(is_unfinished, self.plan.settings.batches))
        try:
            while (waiting and not run.stop.is_due()) or self._tickets:
                if run.stop.is_due():
                    self._stop_segments(run)
                else:
                    self._start_segments(run, waiting, draws)
                for task in self._executor.ended():
                    self._receive(run, task)
                    waiting.extend(filter(is_unfinished, task.key))
                self._show_progress(run)
                run.commit()  # before those batches advance again, as they reuse the other slot
        except BaseException:
            if not run.stop.forced:
                with contextlib.suppress(SinkError):  # the last commit reports it
                    for ticket in self._tickets.values():
                        _revoke(run, ticket)
            raise

    def _start_segments(self, run: RunContext, waiting: deque[range], draws: int) -> None:
        """Share the waiting batches between the idle workers."""
        # Workers that have already compiled the model come first.
        idle = sorted(self._executor.idle_workers(), key=lambda worker: worker not in self._threads)
        while waiting and idle:
            share, worker = math.ceil(len(waiting) / len(idle)), idle.pop(0)
            count = min(share, self._threads.get(worker, len(self.plan.memory.devices)))
            batches = sorted((waiting.popleft() for _ in range(count)), key=min)
            ticket = run.queue.call(lambda session: admit(session.destination, session.sink))
            run_spec = None if worker in self._threads else (self._packed_spec, self.plan)
            destination, manifest = run.queue.session.destination, run.queue.session.committed
            segment = SegmentTask(
                self._remote, destination, ticket, manifest, batches, draws, run_spec
            )
            try:
                self._tickets[self._executor.start(worker, segment, tuple(batches))] = ticket
            except ClusterError:
                _revoke(run, ticket)
                raise

    def _stop_segments(self, run: RunContext) -> None:
        """Tell the workers to stop, and give up those that are still compiling, or are frozen."""
        self._executor.tell_to_stop()
        for task in list(self._tickets):
            if time.monotonic() > task.last_heard + SILENCE_TIMEOUT:
                self._executor.give_up(task)
                _revoke(run, self._tickets.pop(task))

    def _receive(self, run: RunContext, task: TaskHandle) -> None:
        """Take over the states that an ended segment has saved."""
        _revoke(run, self._tickets.pop(task))
        report: SegmentReport | None = task.value
        if report is None:  # the worker was lost, or no longer has the sampler
            self._threads.pop(task.worker, None)
            return
        self._threads[task.worker] = report.threads
        run.progress.failures += report.failures
        self._bytes_written += report.progress.bytes_written
        self._seconds_waited[task.worker] += report.progress.seconds_waited
        run.queue.call(lambda session: session.checksums.uncommitted.update(report.checksums))
        for batch, state in report.states.items():
            run.checkpoints.adopt(batch, state, report.progress.chains[batch])
        if report.probes is not None:
            run.checkpoints.new_probes = report.probes

    def _show_progress(self, run: RunContext) -> None:
        """Show what has been saved, and on top of that what the running segments have said."""
        chains = list(run.checkpoints.saved)
        written, waited = self._bytes_written, self._seconds_waited.copy()
        for task in self._tickets:
            if task.message:
                segment = SegmentProgress.from_message(task.message)
                for batch, progress in segment.chains.items():
                    chains[batch.start : batch.stop], run.progress.latest = progress, batch.start
                written += segment.bytes_written
                waited[task.worker] += segment.seconds_waited
        run.progress.chains[:], run.progress.bytes_written_by_workers = chains, written
        # Workers wait side by side, so their times do not add up.
        run.progress.seconds_waited_by_workers = max(waited.values(), default=0)
        run.on_progress()


def _check_batches_have_own_shards(manifest: Manifest) -> None:
    """Raise if two batches of chains share a shard, which two workers could not both write."""
    if (run := run_of(manifest)) is None or run.group_size >= run.chains:
        return
    if any(run.group_size % array.shards[0] for array in manifest.sampled_arrays()):
        raise ResumeError(
            "Converting has left this trace with shards that several groups of chains share, which "
            "workers cannot do. Resume it without a cluster."
        )


def _revoke(run: RunContext, ticket: str) -> None:
    """Make sure that the segment with this ticket changes nothing any more."""
    run.queue.call(lambda session: revoke(session.destination, session.sink, ticket))
