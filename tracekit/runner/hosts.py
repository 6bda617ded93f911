"""Where a run's chains advance, and the usual such place: this process."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from tracekit.manifest import Status
from tracekit.runner.checkpoints import Checkpoints
from tracekit.runner.compiling import preparing
from tracekit.runner.faults import model_errors
from tracekit.runner.loop import BlockLoop
from tracekit.runner.outline import Outline
from tracekit.runner.prepare import Prepared, prepare
from tracekit.runner.settings import Request
from tracekit.runner.stopping import Stop
from tracekit.runner.tally import Tally
from tracekit.runner.until import Until
from tracekit.runner.worker import Job
from tracekit.trace.trace import Trace
from tracekit.writer.pipeline import Pipeline
from tracekit.writer.resume import Stored


@dataclass(frozen=True)
class Going:
    """What there is once the trace is open."""

    pipeline: Pipeline
    tally: Tally
    stop: Stop
    commit_interval: float
    on_progress: Callable[[], None]
    on_commit: Callable[[], None] | None


class Host(Protocol):
    def prepare(self, request: Request, stored: Stored | None) -> Outline | None:
        """None if the stored run already has all that was asked for."""

    def place(self) -> str:
        """Such as "2 threads of cpu"."""

    def begin(self, going: Going) -> None: ...

    def advance(self, draws: int) -> None:
        """Take every chain that far, committing on the way, unless told to stop."""

    def commit(self) -> None: ...

    def shortfall(self, until: Until, trace: Trace) -> str | None: ...

    def close(self, status: Status, reason: str, *, finalize: bool = True) -> None: ...


class ThisProcess:
    def __init__(self, prepared: Prepared | None = None) -> None:
        if prepared is not None:
            self.prepared = prepared

    def prepare(self, request: Request, stored: Stored | None, machines: int = 1) -> Outline | None:
        with preparing(), model_errors("Preparing the model", request.model):
            prepared = prepare(request, stored, machines)
        if prepared is None:
            return None
        self.prepared = prepared
        return prepared.outline

    def place(self) -> str:
        outline = self.prepared.outline
        count, kind = (
            (outline.devices, "devices") if outline.devices > 1 else (outline.threads, "threads")
        )
        return f"{count} {kind} of " * (count > 1) + str(outline.record["device"])

    def begin(self, going: Going) -> None:
        prepared, self._stop = self.prepared, going.stop
        self.checkpoints = Checkpoints(going.pipeline, prepared)
        job = Job(
            prepared.outline.settings,
            prepared.outline.depth_limits,
            prepared.engines,
            going.pipeline,
            self.checkpoints,
            going.tally,
            going.stop,
            going.commit_interval,
        )
        self.loop = BlockLoop(job, prepared.plan, going.on_progress, going.on_commit)

    def advance(self, draws: int) -> None:
        groups = {group.chains: group for group in self.checkpoints.groups}
        for chains in self.prepared.plan.rounds:
            self.loop.run([groups[each] for each in chains], draws)

    def commit(self) -> None:
        self.loop.commit()

    def shortfall(self, until: Until, trace: Trace) -> str | None:
        return until.shortfall(trace, self.prepared.outline.checks, self._stop.is_due)

    def close(self, status: Status, reason: str, *, finalize: bool = True) -> None:
        self.checkpoints.close(status, reason, finalize=finalize)
