"""`tracekit info`, `tracekit convert`, `tracekit verify` and `tracekit remove`."""

import json
import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from typer import Argument, Option

import tracekit
from tracekit.budget import format_size
from tracekit.cli import options
from tracekit.cli.options import print_table
from tracekit.errors import SinkError, warn
from tracekit.format.attrs import json_attrs
from tracekit.format.labels import CODINGS_ATTRIBUTE
from tracekit.read.source import Source
from tracekit.target import resolve_target
from tracekit.trace import Trace, view_of


def convert(
    source: Annotated[
        list[str], Argument(metavar="SOURCE", help="The trace, or the CSV files of a run of Stan.")
    ],
    target: Annotated[str, Argument(metavar="TARGET", help="Where to put the copy.")],
    sink: options.SinkName = None,
    storage_options: options.StorageOptions = None,
    sink_options: options.SinkOptions = None,
    memory_budget: options.MemoryBudget = "256MiB",
    overwrite: options.Overwrite = False,
    progress: options.Progress = True,
    salvage: Annotated[
        bool, Option("--salvage", help="Copy each chain up to its first damaged draw.")
    ] = False,
) -> None:
    """Copy a trace to another sink or place, in fixed memory."""
    trace = tracekit.convert(
        source,
        target,
        sink,
        storage_options=storage_options,
        sink_options=sink_options,
        memory_budget=memory_budget,
        overwrite=overwrite,
        progress=progress,
        salvage=salvage,
    )
    copy = view_of(trace).source.target
    print(f"Copied {sum(trace.chain_draws):,} draws ({trace.status}) to {copy}.")


def verify(
    target: options.TraceArguments,
    sink: options.SinkName = None,
    storage_options: options.StorageOptions = None,
    memory_budget: options.MemoryBudget = "256MiB",
    progress: options.Progress = True,
) -> None:
    """Read every committed chunk of a trace, and report any damage."""
    trace = tracekit.verify(
        target, sink, storage_options, memory_budget=memory_budget, progress=progress
    )
    print(f"No damage found in {sum(trace.chain_draws):,} draws ({trace.status}).")


def remove(
    target: options.TraceArgument,
    sink: options.SinkName = None,
    storage_options: options.StorageOptions = None,
    only: Annotated[
        Literal["old", "new"] | None,
        Option(help="Of a trace and its unfinished replacement, remove only this one."),
    ] = None,
) -> None:
    """Remove a trace, and any unfinished replacement of it."""
    tracekit.remove(target, sink, storage_options, only=only)
    what = {"old": "old trace at", "new": "unfinished replacement of", None: "trace at"}[only]
    print(f"Removed the {what} {resolve_target(target)}.")


def info(
    target: options.TraceArguments,
    sink: options.SinkName = None,
    storage_options: options.StorageOptions = None,
    as_json: options.AsJson = False,
) -> None:
    """Describe a trace, finished or not, without reading its draws."""
    with tracekit.open(target, sink, storage_options) as trace:
        facts = _facts(trace)
    if as_json:
        print(json.dumps(facts, indent=2, allow_nan=False))
        return
    draws = f"{trace.draws:,} of {facts['planned_draws']:,} in every chain"
    if len(set(trace.chain_draws)) > 1:
        draws += f"; by chain: {', '.join(map(str, trace.chain_draws))}"
    status: str = "running (or killed)" if trace.status == "running" else trace.status
    if trace.reason not in (None, "draws", "error"):
        status += f", {trace.reason}" if trace.status == "complete" else f", by {trace.reason}"
    if facts["resumable"] and trace.status != "complete":
        status += "; can be resumed"
    overview = [
        ("trace", facts["target"]),
        ("status", status),
        ("chains", trace.chains),
        ("draws", draws),
        ("size", format_size(facts["bytes"])),
        ("format", ", ".join(str(facts[n]) for n in ("format_version", "sink") if facts[n])),
        *([("settings", _pairs(trace.settings))] if trace.settings else []),
        ("attributes", _pairs({k: v for k, v in facts["attrs"].items() if k != CODINGS_ATTRIBUTE})),
    ]
    variables = [
        (group, name, v["dtype"], _pairs(dict(zip(v["dims"], v["shape"], strict=True))))
        for group, members in facts["groups"].items()
        for name, v in members.items()
    ]
    print_table(("", ""), overview)
    print()
    print_table(("group", "variable", "dtype", "dimensions"), variables)


def _facts(trace: Trace) -> dict[str, Any]:
    """Return what `info --json` prints."""
    view = view_of(trace)
    (source,), manifest = view.source.stores, view.manifest
    arrays = {array.path: array for array in manifest.layout.arrays}
    shown_as = {stored: group for group, stored in view.own_groups.items()}
    groups: dict[str, dict[str, object]] = {group: {} for group in trace.groups}
    size = 0
    for array in arrays.values():
        if array.role not in ("draws", "constant") or array.group not in shown_as:
            continue
        groups[shown_as[array.group]][array.label] = {
            "dtype": array.dtype,
            "dims": [arrays[f"{array.group}/{dim}"].label for dim in array.dims],
            "shape": manifest.shape_of(array),
        }
        shape = array.shape
        if array.role == "draws":
            shape = (sum(manifest.counts[array.group]), *shape[2:])
        size += math.prod(shape) * array.numpy_dtype.itemsize
    return {
        "target": str(source.target),
        "sink": source.info.name,
        "format_version": None if source.is_foreign else source.manifest.format_version,
        "status": trace.status,
        "reason": trace.reason,
        "resumable": any(manifest.checkpoint),
        "chains": trace.chains,
        "draws": trace.draws,
        "chain_draws": trace.chain_draws,
        "planned_draws": arrays["posterior/draw"].shape[0] if "posterior" in groups else 0,
        "bytes": size,
        "settings": trace.settings,
        "attrs": json_attrs(trace.attrs),
        "groups": {group: own | _added_variables(source, group) for group, own in groups.items()},
    }


def _added_variables(source: Source, group: str) -> dict[str, object]:
    """Describe the variables that other programs added to a group, or warn if that fails."""
    try:
        added = source.added_variables(group)
    except SinkError as error:
        warn(str(error))
        return {}
    return {
        str(name): {"dtype": str(v.dtype), "dims": v.dims, "shape": v.shape}
        for name, v in (() if added is None else added.items())
    }


def _pairs(items: Mapping[str, object]) -> str:
    """Format a mapping as "a=1, b=2", with the entries of "versions" among the others."""
    return ", ".join(
        _pairs(value) if key == "versions" and isinstance(value, dict) else f"{key}={value}"
        for key, value in items.items()
    )
