"""The block loop: advance the chains a little, hand the kept draws to the writer, repeat."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tracekit.runner.allocator import release_free_memory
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
    _work: int = 1

    def run(self, chains: range) -> None:
        """Take these chains from start to end. Nothing of them stays on the device afterwards."""
        settings = self.settings
        release_free_memory()
        state = self.programs.start(chains)
        depths = self.programs.depth_limits or (0, 0)
        for warmup, stop, depth in (
            (True, settings.warmup, depths[0]),
            (False, settings.draws, depths[1]),
        ):
            keep_every = _NEVER if warmup and not settings.save_warmup else settings.thin
            iteration = 0
            while iteration < stop:
                started = time.perf_counter()
                limits = Limits(iteration, stop, keep_every, self._work, depth)
                state, positions, stride = self.programs.advance(state, limits)
                self._pace(int(stride.work), time.perf_counter() - started)
                self._store(Lane(warmup, chains), positions, stride)
                del positions
                iteration = int(stride.iteration)
                self.tally.count(chains, warmup, stride)
                self.on_progress()

    def _pace(self, work: int, seconds: float) -> None:
        on_time = int(work * _STRIDE_SECONDS / max(seconds, 1e-6))
        self._work = min(max(on_time, 1), 8 * self._work, 2**29)

    def _store(self, lane: Lane, positions: Any, stride: Stride) -> None:
        kept = int(stride.kept)
        for first in range(0, kept, self.programs.block):
            self._store_block(
                lane, positions, stride, first, min(self.programs.block, kept - first)
            )

    def _store_block(
        self, lane: Lane, positions: Any, stride: Stride, first: int, count: int
    ) -> None:
        groups = {
            "posterior": self.programs.record(positions, first, count),
            "sample_stats": {n: stat[:, first : first + count] for n, stat in stride.stats.items()},
        }
        values = {
            array.path: groups[array.group.removeprefix(WARMUP_PREFIX)][array.label]
            for array in self.pipeline.staging.arrays[lane.warmup]
        }
        self.pipeline.put(lane, values)
