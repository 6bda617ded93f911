"""What a run asks of the place in which its chains advance."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from tracekit.diagnostics.verdict import Verdict
from tracekit.format.manifest import Status
from tracekit.read.trace import Trace
from tracekit.run.outline import Outline
from tracekit.run.stopping import Stop
from tracekit.run.tally import Tally
from tracekit.run.until import Until
from tracekit.samplers.settings import Request
from tracekit.write.queue import WriteQueue
from tracekit.write.resume import ExistingTrace


@dataclass(frozen=True)
class Going:
    """What there is once the trace is open."""

    pipeline: WriteQueue
    tally: Tally
    stop: Stop
    commit_interval: float
    on_progress: Callable[[], None]
    on_commit: Callable[[], None] | None


class Host(Protocol):
    def prepare(self, request: Request, stored: ExistingTrace | None) -> Outline | None:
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
