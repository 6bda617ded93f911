"""What a run asks of the place in which its chains advance."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from tracekit.diagnostics.verdict import Verdict
from tracekit.manifest import Status
from tracekit.runner.display.tally import Tally
from tracekit.runner.outline import Outline
from tracekit.runner.settings import Request
from tracekit.runner.stopping import Stop
from tracekit.runner.until import Until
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

    def verdict(self, trace: Trace, budget: int, stop: Stop) -> Verdict:
        """Judge the convergence of a complete run. A signal cuts that short."""

    def close(self, status: Status, reason: str, *, finalize: bool = True) -> None: ...
