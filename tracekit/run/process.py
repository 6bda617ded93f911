"""The usual host: this process."""

from tracekit.diagnostics.verdict import Verdict
from tracekit.format.manifest import Status
from tracekit.models.compiling import preparing
from tracekit.models.faults import model_errors
from tracekit.read.trace import Trace
from tracekit.run.checkpoints import Checkpoints
from tracekit.run.convergence import judge_run
from tracekit.run.host import Going
from tracekit.run.loop import BlockLoop
from tracekit.run.outline import Outline
from tracekit.run.prepare import Prepared, prepare
from tracekit.run.stopping import Stop
from tracekit.run.until import Until
from tracekit.run.worker import Job
from tracekit.samplers.settings import Request
from tracekit.write.resume import ExistingTrace


class ThisProcess:
    def __init__(self, prepared: Prepared | None = None) -> None:
        if prepared is not None:
            self.prepared = prepared

    def prepare(
        self, request: Request, stored: ExistingTrace | None, machines: int = 1
    ) -> Outline | None:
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

    def verdict(self, trace: Trace, budget: int, stop: Stop) -> Verdict:
        return judge_run(trace, budget, stop.was_signalled)

    def close(self, status: Status, reason: str, *, finalize: bool = True) -> None:
        self.checkpoints.close(status, reason, finalize=finalize)
