"""The block loop: advance some chains a little, hand the kept draws to the writer, repeat.

The chains run on a thread of their own. The caller's thread stays free to take signals, show
progress and commit, however long one transition takes.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax

from tracekit.runner.checkpoints import Checkpoints, Group, Moment
from tracekit.runner.compiling import release_free_memory
from tracekit.runner.faults import model_errors
from tracekit.runner.programs import Limits, Programs, Stride
from tracekit.runner.settings import MOST_ITERATIONS, Settings
from tracekit.runner.stopping import Stop
from tracekit.runner.tally import Tally
from tracekit.schema import WARMUP_PREFIX
from tracekit.writer.pipeline import Pipeline
from tracekit.writer.staging import Lane

_STRIDE_SECONDS = 0.2  # short enough for prompt signals and commits, long enough to cost nothing
_SHORTEST_STRIDE = 0.01
_NEVER = MOST_ITERATIONS + 1


@dataclass
class BlockLoop:
    programs: Programs
    pipeline: Pipeline
    checkpoints: Checkpoints
    settings: Settings
    tally: Tally
    stop: Stop
    on_progress: Callable[[], None]
    on_commit: Callable[[], None]
    commit_interval: float
    _draws: int = 0
    _last_commit: float = field(default_factory=time.monotonic)
    _work: dict[bool, int] = field(default_factory=lambda: {True: 1, False: 1})
    """The gradients that fit a stride, in warmup and after it."""

    def run(self, groups: list[Group], draws: int) -> None:
        """Take these groups of chains to `draws`, in turns, so that each commit advances all.

        Nothing of them stays on the device afterwards.
        """
        self._draws = draws
        waiting = deque(group for group in groups if not self._finished(group))
        if not waiting or self.stop.reason:
            return
        release_free_memory()
        turn, x64 = self.commit_interval / len(waiting), jax.config.jax_enable_x64
        errors: list[BaseException] = []
        ended = threading.Event()

        def work() -> None:
            try:
                with jax.enable_x64(x64), jax.default_device(self.programs.device):
                    self._take_turns(waiting, turn)
            except BaseException as error:
                errors.append(error)
            finally:
                ended.set()

        threading.Thread(target=work, name="tracekit-chains", daemon=True).start()
        try:
            self._attend(ended)
        except BaseException:
            self.stop.request("error")
            if not self.stop.forced:
                ended.wait()
            raise
        if errors:
            with model_errors("Sampling"):
                raise errors.pop()
        for group in groups:
            self.checkpoints.put_away(group)

    def commit(self) -> None:
        started = time.monotonic()
        if self.checkpoints.commit():
            self._last_commit = started
            self.on_commit()

    def _attend(self, ended: threading.Event) -> None:
        finished = False
        while not finished:
            due = self._last_commit + self.commit_interval
            finished = ended.wait(min(max(due - time.monotonic(), _SHORTEST_STRIDE), 0.1))
            self.on_progress()
            self.stop.check_clock()
            if time.monotonic() >= due and not self.stop.reason:
                self.commit()

    def _take_turns(self, waiting: deque[Group], turn: float) -> None:
        while waiting and not self.stop.reason:
            group, turn_ends = waiting.popleft(), time.monotonic() + turn
            while not self._finished(group) and not self.stop.reason:
                self._stride(group)
                if waiting and time.monotonic() >= turn_ends:
                    waiting.append(group)
                    break
            self.pipeline.seal()

    def _finished(self, group: Group) -> bool:
        return group.moment.tallies[0].draws >= self._draws

    def _stride(self, group: Group) -> None:
        settings, chains, tallies = self.settings, group.chains, group.moment.tallies
        warmup = tallies[0].warmup < settings.warmup
        limits = Limits(
            first=tallies[0].warmup if warmup else tallies[0].draws,
            stop=settings.warmup if warmup else self._draws,
            keep_every=_NEVER if warmup and not settings.save_warmup else settings.thin,
            work=self._work[warmup],
            tree_depth=(self.programs.depth_limits or (0, 0))[not warmup],
        )
        state = self.checkpoints.state_of(group)
        started = time.perf_counter()
        state, positions, stride = self.programs.advance(state, limits)
        for first in range(0, int(stride.kept), self.programs.block):
            self._store(Lane(warmup, chains), positions, stride, first)
        self._pace(warmup, int(stride.work), time.perf_counter() - started)
        tallies = tuple(tally.after(stride, i, warmup) for i, tally in enumerate(tallies))
        group.moment = Moment(state, tallies)
        self.tally.chains[chains.start : chains.stop], self.tally.active = tallies, chains

    def _pace(self, warmup: bool, work: int, seconds: float) -> None:
        """`seconds` include storing, so a slow sink makes strides short too."""
        wanted = min(max(self.commit_interval / 2, _SHORTEST_STRIDE), _STRIDE_SECONDS)
        on_time = int(work * wanted / max(seconds, 1e-6))
        self._work[warmup] = min(max(on_time, 1), 8 * self._work[warmup], 2**29)

    def _store(self, lane: Lane, positions: Any, stride: Stride, first: int) -> None:
        count = min(self.programs.block, int(stride.kept) - first)
        groups = {
            **self.programs.record(positions, first, count),
            "sample_stats": {n: stat[:, first : first + count] for n, stat in stride.stats.items()},
        }
        values = {
            array.path: groups[array.group.removeprefix(WARMUP_PREFIX)][array.label]
            for array in self.pipeline.staging.arrays[lane.warmup]
        }
        self.pipeline.put(lane, values)
