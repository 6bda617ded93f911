"""The block loop: advance some chains a little, hand the kept draws to the writer, repeat.

The chains run on threads of their own. The caller's thread stays free to take signals, show
progress and commit, however long one transition takes.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from tracekit.machine import release_free_memory
from tracekit.models.faults import model_errors
from tracekit.run.checkpoints import Group
from tracekit.run.memory import MemoryPlan
from tracekit.run.worker import SHORTEST_STRIDE, Job, Worker


@dataclass
class BlockLoop:
    job: Job
    plan: MemoryPlan
    on_progress: Callable[[], None]
    on_commit: Callable[[], None] | None
    """None for a loop that is not the one to commit."""
    _last_commit: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        self._workers = [Worker(self.job, d, self.plan.overlap) for d in self.plan.workers]

    def run(self, groups: list[Group], draws: int) -> None:
        """Take these groups of chains to `draws`, in turns, so that each commit advances all.

        Nothing of them stays on a device afterwards.
        """
        stop = self.job.stop
        waiting = deque(group for group in groups if group.moment.tallies[0].draws < draws)
        if not waiting or stop.reason:
            return
        release_free_memory()
        turn = self.job.commit_interval * len(self._workers) / len(waiting)
        errors: list[BaseException] = []

        def work(worker: Worker, first: Group, ended: threading.Event) -> None:
            try:
                worker.take_turns(first, waiting, draws, turn)
            except BaseException as error:
                errors.append(error)
                stop.request("error")
            finally:
                ended.set()

        starts = [(w, waiting.popleft(), threading.Event()) for w in self._workers[: len(waiting)]]
        for start in starts:
            threading.Thread(target=work, args=start, name="tracekit-chains", daemon=True).start()
        try:
            for _, _, ended in starts:
                self._attend(ended)
        except BaseException:
            stop.request("error")
            for _, _, ended in starts if not stop.forced else ():
                ended.wait()
            raise
        if errors:
            with model_errors("Sampling"):
                raise errors[0]
        for group in groups:
            self.job.checkpoints.put_away(group)

    def commit(self) -> None:
        started = time.monotonic()
        if self.on_commit and self.job.checkpoints.commit():
            self._last_commit = started
            self.on_commit()

    def _attend(self, ended: threading.Event) -> None:
        finished = False
        while not finished:
            due = self._last_commit + (self.job.commit_interval if self.on_commit else math.inf)
            finished = ended.wait(min(max(due - time.monotonic(), SHORTEST_STRIDE), 0.1))
            self.on_progress()
            if not self.job.stop.is_due() and time.monotonic() >= due:
                self.commit()
