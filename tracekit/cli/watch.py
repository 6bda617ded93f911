"""`tracekit watch`. It reads only commits, so the run never notices it."""

import contextlib
import time
from typing import Annotated

from rich.console import Console
from rich.live import Live
from typer import Option

import tracekit
from tracekit.cli.data import json_option
from tracekit.cli.options import SinkName, Source, StorageOptions
from tracekit.read.trace import view_of
from tracekit.run.display import chain_rows, chain_table
from tracekit.run.tally import ChainTally, Standing, duration, from_progress
from tracekit.validation import printable


def watch(
    target: Source,
    interval: Annotated[float, Option(min=0.05, metavar="SECONDS", help="Between looks.")] = 1.0,
    once: Annotated[bool, Option("--once", help="Show the last commit, and leave.")] = False,
    sink: SinkName = None,
    storage_options: StorageOptions = None,
) -> None:
    """Follow a run from another process, until it ends or Ctrl-C."""
    options, console = json_option("--storage-options", storage_options), Console()
    view, live = _View(), None
    with contextlib.ExitStack() as stack, contextlib.suppress(KeyboardInterrupt):
        while True:
            with tracekit.open(target, sink, options) as trace:
                changed = view.look_at(trace)
            if console.is_interactive:
                live = live or stack.enter_context(Live(console=console, auto_refresh=False))
                live.update(chain_table(view.standing, *view.lines()), refresh=True)
            elif changed:
                for line in (*chain_rows(view.standing), *view.lines()):
                    print(f"{time.strftime('%H:%M:%S')} {line}", flush=True)
            if once or trace.status != "running":
                return
            time.sleep(interval)


class _View:
    def __init__(self) -> None:
        self.standing = Standing(0, 1, [])
        self._manifest: tracekit.Manifest | None = None
        self._first: tuple[float, float] | None = None

    def look_at(self, trace: tracekit.Trace) -> bool:
        """Returns whether there was a new commit."""
        manifest = view_of(trace).manifest
        if manifest == self._manifest:
            return False
        self._manifest, self._time = manifest, manifest.progress.get("time", time.time())
        self.standing = _standing(trace)
        self._first = self._first or (self._time, self.standing.done())
        reason = f" ({trace.reason})" if trace.reason not in (None, "draws") else ""
        self._title = printable(f"{view_of(trace).source.target}: {trace.status}{reason}")
        self._mixing = _mixing(trace)
        return True

    def lines(self) -> list[str]:
        assert self._manifest is not None
        assert self._first is not None
        title, done = self._title, self.standing.done()
        if self._manifest.status == "running":
            title += f", last commit {duration(max(time.time() - self._time, 0))} ago"
            if (gained := done - self._first[1]) > 0:
                title += f", {duration((self._time - self._first[0]) * (1 - done) / gained)} left"
        return [*self._mixing, title]


def _standing(trace: tracekit.Trace) -> Standing:
    manifest = view_of(trace).manifest
    if manifest.fingerprint and manifest.checkpoint:
        chains = from_progress(manifest.progress, trace.chains)
        return Standing(manifest.run["warmup"], manifest.run["draws"], chains)
    planned = {array.group: array.shape[1] for array in manifest.sampled_arrays()}
    warmups = manifest.counts.get("warmup_posterior", [0] * trace.chains)
    stats = trace.sample_stats if "sample_stats" in view_of(trace).own_groups else {}
    chains = []
    for chain, (warmup, draws) in enumerate(zip(warmups, trace.chain_draws, strict=True)):
        own = trace.select_chains([chain])
        count = own.sample_stats["diverging"].values.sum() if "diverging" in stats else 0
        chains.append(ChainTally(warmup, draws, int(count)))
    return Standing(planned.get("warmup_posterior", 0), planned["posterior"], chains)


def _mixing(trace: tracekit.Trace) -> list[str]:
    """The log density's, as one cheap sign of how the whole is doing."""
    if (
        trace.draws < 4
        or "sample_stats" not in view_of(trace).own_groups
        or "lp" not in trace.sample_stats
    ):
        return []
    with contextlib.suppress(tracekit.BudgetError):
        table = tracekit.summary(trace, "lp", group="sample_stats", progress=False)
        r_hat = f"R-hat {table['r_hat'].max():.3f}, " if trace.chains > 1 else ""
        return [f"log density: {r_hat}bulk ESS {table['ess_bulk'].min():,.0f}"]
    return []
