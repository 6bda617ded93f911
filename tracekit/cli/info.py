"""`tracekit info`."""

import json
import math
from typing import Any

import tracekit
from tracekit.budget import format_size
from tracekit.cli.data import json_option
from tracekit.cli.options import AsJson, SinkName, Source, StorageOptions
from tracekit.cli.tables import print_table
from tracekit.errors import SinkError, warn
from tracekit.format.attrs import json_attrs
from tracekit.format.manifest import FORMAT_VERSION
from tracekit.read.trace import view_of


def info(
    target: Source,
    sink: SinkName = None,
    storage_options: StorageOptions = None,
    as_json: AsJson = False,
) -> None:
    """Describe a trace, finished or not, without reading its draws."""
    with tracekit.open(target, sink, json_option("--storage-options", storage_options)) as trace:
        facts = _facts(trace)
    if as_json:
        print(json.dumps(facts, indent=2, allow_nan=False))
        return
    draws = f"{facts['draws']:,} of {facts['planned_draws']:,} in every chain"
    if len(set(facts["chain_draws"])) > 1:
        draws += f"; by chain: {', '.join(map(str, facts['chain_draws']))}"
    status = facts["status"] + (" (or killed)" if facts["status"] == "running" else "")
    if facts["reason"] not in (None, "draws", "error"):
        status += f", {'' if facts['status'] == 'complete' else 'by '}{facts['reason']}"
    if facts["resumable"] and facts["status"] != "complete":
        status += "; can be resumed"
    print_table(
        ("", ""),
        [
            ("trace", facts["target"]),
            ("status", status),
            ("chains", facts["chains"]),
            ("draws", draws),
            ("size", format_size(facts["bytes"])),
            ("format", ", ".join(str(facts[n]) for n in ("format_version", "sink") if facts[n])),
            *([("settings", _pairs(facts["settings"]))] if facts["settings"] else []),
            ("attributes", _pairs(facts["attrs"])),
        ],
    )
    print()
    print_table(
        ("group", "variable", "dtype", "dimensions"),
        [
            (group, name, v["dtype"], _pairs(dict(zip(v["dims"], v["shape"], strict=True))))
            for group, variables in facts["groups"].items()
            for name, v in variables.items()
        ],
    )


def _facts(trace: tracekit.Trace) -> dict[str, Any]:
    source = view_of(trace).source
    manifest = source.manifest
    arrays = {array.path: array for array in manifest.layout.arrays}
    groups: dict[str, dict[str, Any]] = {group: {} for group in trace.groups}
    size = 0
    shown = {view_of(trace).parts(group)[0][0]: group for group in view_of(trace).own_groups}
    for array in arrays.values():
        if array.role not in ("draws", "constant") or array.group not in shown:
            continue
        groups[shown[array.group]][array.label] = {
            "dtype": array.dtype,
            "dims": [arrays[f"{array.group}/{dim}"].label for dim in array.dims],
            "shape": list(manifest.shape_of(array)),
        }
        shape = array.shape
        if array.role == "draws":
            shape = (sum(manifest.counts[array.group]), *shape[2:])
        size += math.prod(shape) * array.numpy_dtype.itemsize
    for group in groups:
        groups[group] |= _added_variables(trace, group)
    return {
        "target": str(source.target),
        "sink": source.info.name,
        "format_version": None if source.is_foreign else FORMAT_VERSION,
        "status": trace.status,
        "reason": trace.reason,
        "resumable": any(manifest.checkpoint),
        "chains": trace.chains,
        "draws": trace.draws,
        "chain_draws": list(trace.chain_draws),
        "planned_draws": arrays["posterior/draw"].shape[0],
        "bytes": size,
        "settings": trace.settings,
        "attrs": json_attrs(trace.attrs),
        "groups": groups,
    }


def _added_variables(trace: tracekit.Trace, group: str) -> dict[str, Any]:
    try:
        added = view_of(trace).source.added_variables(group)
    except SinkError as error:
        warn(str(error))
        return {}
    return {
        str(name): {"dtype": str(v.dtype), "dims": list(v.dims), "shape": list(v.shape)}
        for name, v in (() if added is None else added.items())
    }


def _pairs(items: dict[str, Any]) -> str:
    return ", ".join(
        _pairs(value) if key == "versions" and isinstance(value, dict) else f"{key}={value}"
        for key, value in items.items()
    )
