"""`tracekit convert` and `tracekit verify`."""

from typing import Annotated

import typer

import tracekit
from tracekit.cli.data import json_option
from tracekit.cli.options import (
    Budget,
    Overwrite,
    Progress,
    SinkName,
    SinkOptions,
    Source,
    StorageOptions,
)
from tracekit.read.trace import view_of


def convert(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="The trace to copy.")],
    target: Annotated[str, typer.Argument(metavar="TARGET", help="Where to put the copy.")],
    sink: SinkName = None,
    storage_options: StorageOptions = None,
    sink_options: SinkOptions = None,
    memory_budget: Budget = "256MiB",
    overwrite: Overwrite = False,
    progress: Progress = True,
    salvage: Annotated[
        bool, typer.Option("--salvage", help="Copy each chain up to its first damaged draw.")
    ] = False,
) -> None:
    """Copy a trace to another sink or place, in fixed memory."""
    trace = tracekit.convert(
        source,
        target,
        sink,
        storage_options=json_option("--storage-options", storage_options),
        sink_options=json_option("--sink-options", sink_options),
        memory_budget=memory_budget,
        overwrite=overwrite,
        progress=progress,
        salvage=salvage,
    )
    print(f"Copied {_size(trace)} to {view_of(trace).source.target}.")


def verify(
    target: Source,
    sink: SinkName = None,
    storage_options: StorageOptions = None,
    memory_budget: Budget = "256MiB",
    progress: Progress = True,
) -> None:
    """Read every committed chunk of a trace, and report any damage."""
    options = json_option("--storage-options", storage_options)
    trace = tracekit.verify(target, sink, options, memory_budget=memory_budget, progress=progress)
    print(f"No damage found in {_size(trace)}.")


def _size(trace: tracekit.Trace) -> str:
    return f"{sum(trace.chain_draws):,} draws ({trace.status})"
