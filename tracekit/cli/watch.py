"""`tracekit watch`. It reads only commits, so the run never notices it."""

import contextlib
import time
from typing import Annotated

from rich.console import Console
from rich.live import Live
from typer import Option

import tracekit
from tracekit.cli.options import SinkName, StorageOptions, TraceArgument
from tracekit.errors import InputError
from tracekit.format.run_record import ChainProgress, decode_progress, run_of
from tracekit.format.verdict import as_line, headline, outcome, stored_verdict
from tracekit.progress import Status, format_duration, time_left
from tracekit.run.status import ChainTable
from tracekit.trace import open_newest, view_of
from tracekit.validation import printable


def watch(
    target: TraceArgument,
    interval: Annotated[float, Option(min=0.05, metavar="SECONDS", help="Between checks.")] = 1.0,
    once: Annotated[bool, Option("--once", help="Show the last commit, and exit.")] = False,
    sink: SinkName = None,
    storage_options: StorageOptions = None,
) -> None:
    """Follow a run from another process, until it ends or Ctrl-C."""
    console = Console()
    first: _Commit | None = None
    last: _Commit | None = None
    live = None
    with contextlib.ExitStack() as stack, contextlib.suppress(KeyboardInterrupt):
        while True:
            with open_newest(target, sink, storage_options) as trace:
                before = last
                if last is None or last.manifest != view_of(trace).manifest:
                    last = _Commit(trace)
            first = first or last
            if console.is_interactive:
                live = live or stack.enter_context(Live(console=console, auto_refresh=False))
                live.update(last.status(since=first).as_table(), refresh=True)
            elif last is not before:
                print("\n".join(last.status(since=first).as_lines()), flush=True)
            if once or trace.status != "running":
                return
            time.sleep(interval)


class _Commit:
    """What one commit of a run shows."""

    def __init__(self, trace: tracekit.Trace) -> None:
        self.manifest = view_of(trace).manifest
        self.time = self.manifest.progress.get("time", time.time())
        self.table = _chain_table(trace)
        reason = f" ({trace.reason})" if trace.reason not in (None, "draws") else ""
        self._title = printable(f"{view_of(trace).source.target}: {trace.status}{reason}")
        self._verdict = _describe_verdict(trace)

    def status(self, since: "_Commit") -> Status:
        """Return the table of chains, with the time left at the pace since an earlier commit."""
        title, start, now = self._title, since.table.fraction_done(), self.table.fraction_done()
        if self.manifest.status == "running":
            title += f", last commit {format_duration(max(time.time() - self.time, 0))} ago"
            if now > start:
                title += f", {time_left(self.time - since.time, start, now)}"
        return self.table.status(*self._verdict, title)


def _chain_table(trace: tracekit.Trace) -> ChainTable:
    """Return where each chain is: from the checkpoint if there is one, or else from the draws."""
    manifest = view_of(trace).manifest
    if manifest.has_only_a_prior:
        raise InputError("The trace is a prior check, so there is no run to watch.")
    if (run := run_of(manifest)) and manifest.checkpoint:
        return ChainTable(run.warmup, run.draws, decode_progress(manifest), run.group_size)
    planned = {array.group: array.shape[1] for array in manifest.sampled_arrays()}
    warmups = manifest.counts.get("warmup_posterior", [0] * trace.chains)
    chains = []
    for chain, (warmup, draws) in enumerate(zip(warmups, trace.chain_draws, strict=True)):
        divergences = 0
        if _has_statistic(trace, "diverging"):
            divergences = int(trace.select_chains([chain]).sample_stats["diverging"].values.sum())
        chains.append(ChainProgress(warmup, draws, divergences))
    return ChainTable(planned.get("warmup_posterior", 0), planned["posterior"], chains)


def _describe_verdict(trace: tracekit.Trace) -> list[str]:
    """Return the stored verdict or, to stay cheap, one on the sampler's statistics alone."""
    from tracekit.diagnostics.verdict import judge

    view = view_of(trace)
    if (verdict := stored_verdict(view.manifest)) is not None:
        return [printable(line) for line in (headline(verdict), *map(as_line, verdict.findings))]
    if not _has_statistic(trace, "lp"):
        return []
    verdict = judge(view, {})
    return [f"Verdict on the log density and the sampler alone: {outcome(verdict)}."]


def _has_statistic(trace: tracekit.Trace, name: str) -> bool:
    """Return whether the trace stores this sample statistic."""
    return "sample_stats" in view_of(trace).own_groups and name in trace.sample_stats
