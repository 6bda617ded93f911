"""`tracekit summary` and `tracekit report`."""

import contextlib
import csv
import json
import math
import sys
from pathlib import Path
from typing import Annotated, Any, TextIO

from typer import Option

import tracekit
from tracekit.analysis import findings
from tracekit.analysis.output import is_stream, output_file
from tracekit.analysis.summary import summarise
from tracekit.cli.data import json_option
from tracekit.cli.options import (
    AsJson,
    Budget,
    Chains,
    Progress,
    SinkName,
    Source,
    StorageOptions,
    VarNames,
    chosen_chains,
    split_names,
)
from tracekit.cli.scheduler import Scheduler, client_of
from tracekit.cli.tables import print_table
from tracekit.errors import InputError, warn
from tracekit.read.trace import view_of
from tracekit.validation import plural, printable


def summary(
    target: Source,
    output: Annotated[
        str | None,
        Option("--output", "-o", metavar="FILE", help="Write all rows, as .csv or .json."),
    ] = None,
    as_json: AsJson = False,
    rows: Annotated[int, Option(min=0, metavar="N", help="How many of the worst to show.")] = 20,
    var_names: VarNames = None,
    chains: Chains = None,
    group: Annotated[str, Option(metavar="NAME", help="The group of draws.")] = "posterior",
    ci_prob: Annotated[float, Option(metavar="P", help="The interval's probability.")] = 0.89,
    ci_kind: Annotated[str, Option(metavar="eti|hdi", help="Equal tails, or shortest.")] = "eti",
    superchains: Annotated[
        int | None, Option(metavar="N", help="Add nested R-hat, over N groups of chains.")
    ] = None,
    sink: SinkName = None,
    storage_options: StorageOptions = None,
    memory_budget: Budget = "256MiB",
    progress: Progress = True,
    scheduler: Scheduler = None,
) -> None:
    """Show means, intervals, ESS and R-hat, the worst rows first."""
    write = {".csv": _write_csv, ".json": _write_json}.get(Path(output or "").suffix.lower())
    if output is not None and write is None and is_stream(output):
        write = _write_csv
    if output is not None and write is None:
        raise InputError(f"The output file must end in .csv or .json, not {output!r}.")
    with contextlib.ExitStack() as stack:
        options = json_option("--storage-options", storage_options)
        trace = chosen_chains(stack.enter_context(tracekit.open(target, sink, options)), chains)
        file = stack.enter_context(output_file(output, trace))[1] if output else None
        table, odd_chains = summarise(
            trace,
            split_names(var_names),
            memory_budget,
            group=group,
            ci_prob=ci_prob,
            ci_kind=ci_kind,
            superchains=superchains,
            progress=progress,
            client=stack.enter_context(client_of(scheduler)),
        )
        if write and file:
            write(table, file)
    if as_json:
        _write_json(table, sys.stdout)
        for line in odd_chains:
            warn(line)
        return
    worst = table.iloc[findings.worst_first(table)[:rows]]
    print_table(["", *table.columns], findings.formatted(worst), numbers=True)
    part = f"The worst {len(worst):,} of " if len(worst) < len(table) else "Worst first: "
    draws = (
        f"{plural(trace.chains, 'chain')} of {plural(view_of(trace).common_draws(group), 'draw')}"
    )
    print(f"\n{part}{len(table):,} rows, from {draws} ({trace.status}).")
    for line in findings.convergence_problems(table) + odd_chains:
        print(line)
    if output:
        print(f"Wrote all rows to {printable(output)}.")


def report(
    target: Source,
    output: Annotated[
        str, Option("--output", "-o", metavar="FILE", help="The page to write.")
    ] = "report.html",
    var_names: VarNames = None,
    chains: Chains = None,
    sink: SinkName = None,
    storage_options: StorageOptions = None,
    memory_budget: Budget = "256MiB",
    progress: Progress = True,
    scheduler: Scheduler = None,
) -> None:
    """Write one page with a verdict, and plots of the worst parameters."""
    options, names = json_option("--storage-options", storage_options), split_names(var_names)
    with tracekit.open(target, sink, options) as trace, client_of(scheduler) as client:
        path = tracekit.report(
            chosen_chains(trace, chains),
            output,
            names,
            memory_budget=memory_budget,
            progress=progress,
            client=client,
        )
    print(f"Wrote {printable(path)}.")


def _write_csv(table: Any, file: TextIO) -> None:
    writer = csv.writer(file)
    writer.writerow(["parameter", *table.columns])
    for label, values in zip(table.index, table.to_numpy(), strict=True):
        formula = label.lstrip().startswith(("=", "+", "-", "@")) or label.startswith(("\t", "\r"))
        cells = ["" if math.isnan(value) else value for value in values.tolist()]
        writer.writerow(["'" * formula + label, *cells])  # a spreadsheet would run a formula


def _write_json(table: Any, file: TextIO) -> None:
    """A list of rows, written one at a time. What is not finite is null."""
    file.write("[")
    for i, (label, values) in enumerate(zip(table.index, table.to_numpy(), strict=True)):
        cells = [value if math.isfinite(value) else None for value in values.tolist()]
        row = {"parameter": label, **dict(zip(table.columns, cells, strict=True))}
        file.write(f"{',' if i else ''}\n{json.dumps(row)}")
    file.write("\n]\n")
