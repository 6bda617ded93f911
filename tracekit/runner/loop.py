"""The block loop: advance some chains a little, hand the kept draws to the writer, repeat."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from tracekit.runner.compiling import release_free_memory
from tracekit.runner.programs import Limits, Programs, Stride
from tracekit.runner.settings import MOST_ITERATIONS, Settings
from tracekit.runner.tally import Tally
from tracekit.schema import WARMUP_PREFIX
from tracekit.writer.pipeline import Pipeline
from tracekit.writer.staging import Lane

_STRIDE_SECONDS = 0.2  # short enough for prompt signals and commits, long enough to cost nothing
_NEVER = MOST_ITERATIONS + 1


@dataclass
class BlockLoop:
    programs: Programs
    pipeline: Pipeline
    settings: Settings
    tally: Tally
    on_progress: Callable[[], None]
    commit_interval: float
    _work: int = 1

    def run(self, groups: list[range]) -> None:
        """Take these groups of chains to their end, in turns, so that each commit advances all.

        Nothing of them stays on the device afterwards.
        """
        release_free_memory()
        waiting = deque(self._strides(chains, self.programs.start(chains)) for chains in groups)
        while waiting:
            strides = waiting.popleft()
            turn_ends = time.monotonic() + self.commit_interval / len(groups)
            for _ in strides:
                self.on_progress()
                if waiting and time.monotonic() >= turn_ends:
                    self.pipeline.seal()
                    waiting.append(strides)
                    break

    def _strides(self, chains: range, state: Any) -> Iterator[None]:
        settings = self.settings
        depths = self.programs.depth_limits or (0, 0)
        phases = (True, settings.warmup, depths[0]), (False, settings.draws, depths[1])
        for warmup, stop, depth in phases:
            keep_every = _NEVER if warmup and not settings.save_warmup else settings.thin
            iteration = 0
            while iteration < stop:
                started = time.perf_counter()
                limits = Limits(iteration, stop, keep_every, self._work, depth)
                state, positions, stride = self.programs.advance(state, limits)
                self._pace(int(stride.work), time.perf_counter() - started)
                for first in range(0, int(stride.kept), self.programs.block):
                    self._store(Lane(warmup, chains), positions, stride, first)
                iteration = int(stride.iteration)
                self.tally.count(chains, warmup, stride)
                del positions, stride
                yield

    def _pace(self, work: int, seconds: float) -> None:
        on_time = int(work * _STRIDE_SECONDS / max(seconds, 1e-6))
        self._work = min(max(on_time, 1), 8 * self._work, 2**29)

    def _store(self, lane: Lane, positions: Any, stride: Stride, first: int) -> None:
        count = min(self.programs.block, int(stride.kept) - first)
        groups = {
            "posterior": self.programs.record(positions, first, count),
            "sample_stats": {n: stat[:, first : first + count] for n, stat in stride.stats.items()},
        }
        values = {
            array.path: groups[array.group.removeprefix(WARMUP_PREFIX)][array.label]
            for array in self.pipeline.staging.arrays[lane.warmup]
        }
        self.pipeline.put(lane, values)
