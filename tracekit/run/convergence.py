"""The check of convergence with which every complete run ends."""

from collections.abc import Callable

from tracekit.diagnostics.verdict import Verdict, judge
from tracekit.errors import TracekitError
from tracekit.models.fingerprint import sampled_sites
from tracekit.read.trace import Trace, view_of
from tracekit.run.display import Display
from tracekit.run.host import Host
from tracekit.run.stopping import Stop


def check_convergence(host: Host, trace: Trace, budget: int, stop: Stop, display: Display) -> None:
    """Say what was checked, and warn of each problem. A check that fails does not fail the run."""
    try:
        verdict = host.verdict(trace, budget, stop)
    except (TracekitError, OSError) as error:
        display.warn(f"The draws are stored, but their convergence could not be checked: {error}")
        return
    display.say(verdict.checked)
    for problem in verdict.problems:
        display.warn(problem)


def judge_run(trace: Trace, budget: int, give_up: Callable[[], bool]) -> Verdict:
    """Read some of the latents back from the sink, and judge them."""
    stored, latents = (
        list(view_of(trace).variables("posterior")),
        sampled_sites(view_of(trace).manifest),
    )
    # Where some latents are not stored, the deterministics are the best sign of them.
    names = latents if latents and set(latents) <= set(stored) else stored
    with trace:
        return judge(trace, names, budget, give_up)
