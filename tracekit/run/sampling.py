"""From the first transition to the verdict, and each way in which a run can end."""

import functools

from tracekit.budget import MIB
from tracekit.errors import FormatError, StalledError, TargetError
from tracekit.read.trace import Trace
from tracekit.run.convergence import check_convergence
from tracekit.run.display import Display
from tracekit.run.host import Going, Host
from tracekit.run.outline import Outline
from tracekit.run.stopping import Stop
from tracekit.run.tally import Tally
from tracekit.run.until import check_points
from tracekit.samplers.settings import Request
from tracekit.write.destination import Destination
from tracekit.write.queue import WriteQueue
from tracekit.write.view import running_trace
from tracekit.write.writer import noted_on

_QUICK_TO_COPY = 256 * MIB


class Sampling:
    def __init__(
        self,
        request: Request,
        destination: Destination,
        outline: Outline,
        pipeline: WriteQueue,
        stop: Stop,
        display: Display,
    ) -> None:
        self._request, self._destination, self._outline = request, destination, outline
        self._pipeline, self._stop, self._display = pipeline, stop, display
        self._tally = Tally(outline.settings, pipeline)
        self._shortfall: str | None = None

    def run(self, host: Host) -> None:
        tally, interval = self._tally, self._destination.commit_interval
        show = functools.partial(self._display.update, tally)
        host.begin(Going(self._pipeline, tally, self._stop, interval, show, self._call_back))
        try:
            with self._display.following(tally):
                self._stop.start_sampling()
                if reason := self._advance(host):
                    host.close("complete", reason)
                else:
                    quick = _finalizes_quickly(self._destination, tally)
                    host.close("stopped", str(self._stop.reason), finalize=quick)
        except BaseException as error:
            if not self._stop.forced:
                with noted_on(error):
                    host.close("failed" if isinstance(error, Exception) else "stopped", "error")
                if _can_be_resumed_after(error):
                    self._display.say(tally.outcome())
            raise
        self._give_verdict(host)
        self._call_back()

    def _advance(self, host: Host) -> str | None:
        """Why the run is complete; None if it was stopped."""
        settings, until = self._outline.settings, self._request.until
        done = max(chain.draws for chain in self._tally.chains)
        for draws in (
            check_points(done, settings.draws, settings.thin) if until else [settings.draws]
        ):
            host.advance(draws)
            if any(chain.draws < draws for chain in self._tally.chains):
                return None
            if until is None:
                return "draws"
            host.commit()
            with self._so_far() as trace:
                self._shortfall = host.shortfall(until, trace)
            if self._shortfall is None:
                return "converged"
            if self._stop.reason:
                return None
        return "unconverged"

    def _so_far(self) -> Trace:
        return running_trace(self._pipeline, self._destination)

    def _call_back(self) -> None:
        if self._request.callback is not None:
            try:
                answer = self._request.callback(self._so_far())
            except StopIteration:
                answer = True
            # Not just any truthy value: a callback may return what it drew or logged.
            single = (
                getattr(answer, "shape", None) == () and getattr(answer, "dtype", None) == "bool"
            )
            if answer is True or (single and answer):
                self._stop.request("callback")

    def _give_verdict(self, host: Host) -> None:
        display, limits = self._display, self._outline.depth_limits
        self._stop.advice = outcome = self._tally.outcome()
        if self._pipeline.store.committed.status == "stopped":
            display.warn(outcome)
            return
        display.say(outcome)
        problems = self._tally.problems(limits and limits[1])
        if not problems and limits:
            display.say("No divergences, and no tree reached the maximum depth.")
        check_convergence(host, self._so_far(), self._request.budget, self._stop, display)
        if self._shortfall:
            problems.append(
                f"The run reached its cap of draws unconverged: {self._shortfall}. Resume it with "
                "more draws, or look at tracekit.summary for chains that disagree."
            )
        elif self._request.until:
            display.say("Every parameter meets the targets for ESS and R-hat.")
        for line in problems:
            display.warn(line)


def _can_be_resumed_after(error: BaseException) -> bool:
    """Return False for a store that is stalled, damaged or taken over by another writer."""
    is_taken_over = isinstance(error.__cause__, TargetError)
    return not is_taken_over and not isinstance(error, StalledError | FormatError)


def _finalizes_quickly(destination: Destination, tally: Tally) -> bool:
    """Some sinks copy a trace to cut it short, and a scheduler's stop leaves no time for that.

    An upload is worth trying all the same.
    """
    copies = destination.info.finalize_copies and not destination.is_staged
    return not copies or tally.written <= _QUICK_TO_COPY
