"""`tracekit diagnose`, `tracekit summary`, `tracekit report` and `tracekit export`."""

import contextlib
import json
import sys
from typing import Annotated

from typer import Argument, Exit, Option

import tracekit
from tracekit.analysis.output import is_stream
from tracekit.analysis.rows import formatted, scalars_first
from tracekit.analysis.summary import summarise
from tracekit.cli import options
from tracekit.cli.options import print_table
from tracekit.cli.table_files import summary_columns, table_file, write_json
from tracekit.errors import warn
from tracekit.trace import view_of
from tracekit.validation import plural, printable

NOT_OK = 3
"""The exit code of `diagnose` for a verdict that is not ok."""


def diagnose(
    target: options.TraceArguments,
    as_json: options.AsJson = False,
    var_names: options.VarNames = None,
    deterministics: Annotated[
        bool, Option("--deterministics", help="Examine every variable, not only the latents.")
    ] = False,
    chains: options.Chains = None,
    sink: options.SinkName = None,
    storage_options: options.StorageOptions = None,
    memory_budget: options.MemoryBudget = "256MiB",
    progress: options.Progress = True,
    scheduler: options.Scheduler = None,
) -> None:
    """Say whether the draws can be trusted, and where to look if not. The exit code is then 3."""
    with (
        tracekit.open(target, sink, storage_options) as trace,
        options.dask_client(scheduler) as client,
    ):
        verdict = tracekit.diagnose(
            options.chosen_chains(trace, chains),
            var_names,
            deterministics=deterministics,
            memory_budget=memory_budget,
            progress=progress,
            client=client,
        )
    print(json.dumps(verdict.to_dict(), indent=2) if as_json else verdict)
    if not verdict.ok:
        raise Exit(NOT_OK)


def summary(
    target: options.TraceArguments,
    output: options.SummaryOutput = None,
    as_json: options.AsJson = False,
    rows: Annotated[int, Option(min=0, metavar="N", help="How many rows to show.")] = 20,
    var_names: options.VarNames = None,
    chains: options.Chains = None,
    group: Annotated[str, Option(metavar="NAME", help="The group of draws.")] = "posterior",
    kind: Annotated[
        str, Option(metavar="all|moments", help="Moments take one pass, and rank nothing.")
    ] = "all",
    ci_prob: Annotated[float, Option(metavar="P", help="The interval's probability.")] = 0.89,
    ci_kind: Annotated[str, Option(metavar="eti|hdi", help="Equal tails, or shortest.")] = "eti",
    superchains: Annotated[
        int | None, Option(metavar="N", help="Add nested R-hat, over N groups of chains.")
    ] = None,
    sink: options.SinkName = None,
    storage_options: options.StorageOptions = None,
    memory_budget: options.MemoryBudget = "256MiB",
    progress: options.Progress = True,
    scheduler: options.Scheduler = None,
) -> None:
    """Show means, intervals, ESS and R-hat: the scalars, and then the worst rows."""
    from tracekit.diagnostics.verdict import calls_for_warning

    with contextlib.ExitStack() as stack:
        trace = stack.enter_context(tracekit.open(target, sink, storage_options))
        view = view_of(trace := options.chosen_chains(trace, chains))
        write_table = stack.enter_context(table_file(output, trace))
        figures, verdict = summarise(
            view,
            var_names,
            memory_budget,
            group=group,
            kind=kind,
            ci_prob=ci_prob,
            ci_kind=ci_kind,
            superchains=superchains,
            progress=progress,
            client=stack.enter_context(options.dask_client(scheduler)),
        )
        table = figures.as_frame(view.dataset(group))
        write_table(summary_columns(table))
    if as_json:
        write_json(summary_columns(table), sys.stdout)
        for finding in filter(calls_for_warning, [] if verdict is None else verdict.findings):
            warn(finding.message)
        return
    sizes = [draws.size for draws in view.real_variables(group, var_names).values()]
    shown = table.iloc[scalars_first(table, sizes, rows)]
    print_table(["", *table.columns], formatted(shown), numbers=True)
    part = f"{len(shown):,} of " if len(shown) < len(table) else ""
    size = (plural(trace[group].sizes[dim], dim) for dim in ("chain", "draw"))
    print(
        f"\n{part}{plural(len(table), 'row')}, scalars first and then the worst, from "
        f"{' of '.join(size)} ({trace.status})."
    )
    if verdict is not None:
        print(verdict)
    if output:
        print(f"Wrote all rows to {printable(output)}.")


def report(
    target: options.TraceArguments,
    output: options.ReportOutput = "report.html",
    var_names: options.VarNames = None,
    chains: options.Chains = None,
    sink: options.SinkName = None,
    storage_options: options.StorageOptions = None,
    memory_budget: options.MemoryBudget = "256MiB",
    progress: options.Progress = True,
    scheduler: options.Scheduler = None,
) -> None:
    """Write one page with a verdict, and plots of the worst parameters."""
    with (
        tracekit.open(target, sink, storage_options) as trace,
        options.dask_client(scheduler) as client,
    ):
        path = tracekit.report(
            options.chosen_chains(trace, chains),
            output,
            var_names,
            memory_budget=memory_budget,
            progress=progress,
            client=client,
        )
    print(f"Wrote {printable(path)}.")


def export(
    target: options.TraceArguments,
    output: Annotated[str, Argument(metavar="FILE", help="The table: .parquet or .csv.")],
    var_names: options.VarNames = None,
    chains: options.Chains = None,
    group: Annotated[str, Option(metavar="NAME", help="The group of draws.")] = "posterior",
    sink: options.SinkName = None,
    storage_options: options.StorageOptions = None,
    memory_budget: options.MemoryBudget = "256MiB",
    progress: options.Progress = True,
) -> None:
    """Write the draws as a table, in the layout that R's posterior package reads."""
    with tracekit.open(target, sink, storage_options) as trace:
        path = tracekit.export(
            options.chosen_chains(trace, chains),
            output,
            var_names,
            group=group,
            memory_budget=memory_budget,
            progress=progress,
        )
    if not is_stream(output):
        print(f"Wrote {printable(path)}.")
