"""Claiming a target and creating a trace in it, after every check that can be made first."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tracekit.arrays import Piece
from tracekit.errors import FormatError, TargetError
from tracekit.layout.chunks import WritePlan
from tracekit.layout.groups import lay_out
from tracekit.manifest import Manifest
from tracekit.protocol import SinkInfo, TraceSink
from tracekit.registry import sink_errors
from tracekit.schema import Schema
from tracekit.sizes import format_size
from tracekit.target import Target
from tracekit.writer.pipeline import Pipeline, blocks

_ADVICE = "Check that the location can be written to, or choose another."


@dataclass(frozen=True)
class Destination:
    info: SinkInfo
    target: Target
    overwrite: bool
    commit_interval: float = 30.0


def check_destination(destination: Destination) -> None:
    """Refuse a target that is taken or cannot be written, before time goes into compiling."""
    with contextlib.closing(_open(destination)) as sink:
        _holds_trace(sink, destination)


def create_trace(
    destination: Destination, schema: Schema, plan: WritePlan, run: Mapping[str, Any]
) -> Pipeline:
    """Store all that is known before sampling, commit it, and start the background writer."""
    blueprint = lay_out(schema, plan)
    layout = blueprint.layout
    counts = {a.group: (0,) * schema.chains for a in layout.arrays if a.role == "draws"}
    manifest = Manifest(uuid.uuid4().hex, "running", layout, counts, schema._tagged_attrs, run)
    sink = start_trace(destination, manifest, blueprint.fixed_pieces(), plan.shard_bytes)
    return Pipeline(sink, destination.target, manifest, plan, destination.commit_interval)


def start_trace(
    destination: Destination, manifest: Manifest, fixed: Iterable[Piece], block_bytes: int
) -> TraceSink:
    """An open sink whose first commit holds the `fixed` pieces: coordinates and constants."""
    size = sum(array.nbytes for array in manifest.layout.arrays)
    with contextlib.ExitStack() as undo:
        sink = undo.enter_context(contextlib.closing(_open(destination)))
        replacing = _holds_trace(sink, destination)
        with sink_errors(f"create {destination.target}", _ADVICE):
            _check_space(destination.target, size, replacing)
            undo.callback(try_to_clear, sink)
            sink.clear()  # also what a run left that was killed before its first commit
            sink.declare(manifest.layout)
            for block in blocks(fixed, block_bytes):
                sink.append(block)
            sink.commit(manifest)
        undo.pop_all()
    return sink


def _open(destination: Destination) -> TraceSink:
    with sink_errors(f"open {destination.target} for writing", _ADVICE):
        return destination.info.open(destination.target, True)


def _holds_trace(sink: TraceSink, destination: Destination) -> bool:
    """Whether there is a trace to replace. Anything else in the way raises from the sink."""
    with sink_errors(f"open {destination.target} for writing", _ADVICE):
        try:
            taken = sink.manifest() is not None
        except FormatError:
            taken = True
    if taken and not destination.overwrite:
        raise TargetError(
            f"{destination.target} already holds a trace. Choose another target, "
            "or replace it with overwrite=True (--overwrite)."
        )
    return taken


def try_to_clear(sink: TraceSink) -> None:
    with contextlib.suppress(Exception):  # the error that brought us here matters more
        sink.clear()


def _check_space(target: Target, needed: int, replacing: bool) -> None:
    if target.scheme is not None:
        return
    path = Path(target.location)
    free = shutil.disk_usage(next(p for p in (path, *path.parents) if p.exists())).free
    if needed > free and replacing:
        inside = (Path(folder, name) for folder, _, names in os.walk(path) for name in names)
        free += sum(file.lstat().st_size for file in (path, *inside))
    if needed > free:
        raise TargetError(
            f"The trace needs {format_size(needed)}, and the disk of {target} has "
            f"{format_size(free)} free. Make room, choose another disk, or store less "
            "with var_names or thin."
        )
