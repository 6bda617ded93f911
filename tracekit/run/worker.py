"""One thread's share of a run: strides of a group of chains, on one device."""

import contextlib
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from tracekit.format.stat_names import with_both_names
from tracekit.run.checkpoints import Checkpoints, Group, Moment
from tracekit.run.stopping import Stop
from tracekit.run.tally import Tally
from tracekit.samplers.engines import Engine, Engines, is_out_of_memory
from tracekit.samplers.programs import Limits, Stride
from tracekit.samplers.settings import MAX_ITERATIONS, Settings
from tracekit.schema import WARMUP_PREFIX
from tracekit.write.buffers import Lane
from tracekit.write.queue import WriteQueue

SHORTEST_STRIDE = 0.01

_STRIDE_SECONDS = 0.2  # short enough for prompt signals and commits, long enough to cost nothing
_NEVER = MAX_ITERATIONS + 1


@dataclass(frozen=True)
class Job:
    """What all the workers of a run share."""

    settings: Settings
    depth_limits: tuple[int, int] | None
    engines: Engines
    pipeline: WriteQueue
    checkpoints: Checkpoints
    tally: Tally
    stop: Stop
    commit_interval: float


class Worker:
    def __init__(self, job: Job, device: Any, overlap: bool) -> None:
        self.job, self._device, self._overlap = job, device, overlap
        self._work = {True: 1, False: 1}
        """The gradients that fit a stride, in warmup and after it."""

    def take_turns(self, group: Group, waiting: deque[Group], draws: int, turn: float) -> None:
        while not self.job.stop.reason:
            engine = self.job.engines[self._device]
            try:
                with engine.active():
                    self._turn(engine, group, waiting, draws, time.monotonic() + turn)
            except Exception as error:
                if not is_out_of_memory(error) or not self.job.engines.shrink(engine):
                    raise
                continue
            self.job.pipeline.seal(group.chains)
            if group.moment.tallies[0].draws < draws:
                waiting.append(group)
            try:
                group = waiting.popleft()
            except IndexError:
                return

    def _turn(
        self, engine: Engine, group: Group, waiting: deque[Group], draws: int, ends: float
    ) -> None:
        job, spare = self.job, None
        moment = group.moment._replace(state=job.checkpoints.state_of(group, job.engines.start))
        storing: Future[Any] | None = None
        with contextlib.ExitStack() as stack:
            helper = self._overlap and stack.enter_context(ThreadPoolExecutor(1, "tracekit-store"))
            while moment.tallies[0].draws < draws and not job.stop.reason:
                started, warmup = (
                    time.perf_counter(),
                    moment.tallies[0].warmup < job.settings.warmup,
                )
                limits = self._limits(moment, warmup, draws)
                state, positions, stride = engine.advance(moment.state, limits, spare)
                tallies = (t.after(stride, i, warmup) for i, t in enumerate(moment.tallies))
                moment = Moment(state, tuple(tallies))
                results = engine, group, moment, warmup, positions, stride
                if helper:
                    spare = storing and storing.result()
                    storing = helper.submit(self._store, *results)
                else:
                    spare = self._store(*results)
                self._pace(warmup, int(stride.work), time.perf_counter() - started)
                if waiting and time.monotonic() >= ends:
                    break
            if storing:
                storing.result()

    def _limits(self, moment: Moment, warmup: bool, draws: int) -> Limits:
        settings = self.job.settings
        return Limits(
            first=moment.tallies[0].warmup if warmup else moment.tallies[0].draws,
            stop=settings.warmup if warmup else draws,
            keep_every=_NEVER if warmup and not settings.save_warmup else settings.thin,
            work=self._work[warmup],
            tree_depth=(self.job.depth_limits or (0, 0))[not warmup],
        )

    def _pace(self, warmup: bool, work: int, seconds: float) -> None:
        """`seconds` include storing, so a slow sink makes strides short too."""
        wanted = min(max(self.job.commit_interval / 2, SHORTEST_STRIDE), _STRIDE_SECONDS)
        on_time = int(work * wanted / max(seconds, 1e-6))
        self._work[warmup] = min(max(on_time, 1), 4 * self._work[warmup], 2**29)

    def _store(
        self,
        engine: Engine,
        group: Group,
        moment: Moment,
        warmup: bool,
        positions: Any,
        stride: Stride,
    ) -> Any:
        """Hand the stride's draws to the writer, and only then let its state be committed."""
        job, chains, kept = self.job, group.chains, int(stride.kept)
        staging, lane = job.pipeline.staging, Lane(warmup, chains)
        # A stride that is repeated for want of memory may have been stored in part.
        before = int(stride.iteration) // job.settings.thin - kept
        for first in range(
            staging.counts[warmup][chains.start] - before if kept else 0, kept, engine.block
        ):
            count = min(engine.block, kept - first)
            with engine.active():
                groups = engine.record(positions, first, count)
            groups["sample_stats"] = with_both_names(
                {n: s[:, first : first + count] for n, s in stride.stats.items()}
            )
            values = {
                a.path: groups[a.group.removeprefix(WARMUP_PREFIX)][a.label][: len(chains)]
                for a in staging.arrays[warmup]
            }
            job.pipeline.put(lane, values)
            del groups, values
        group.moment = moment
        job.tally.chains[chains.start : chains.stop], job.tally.active = moment.tallies, chains
        return positions
