"""Claiming a target and creating a trace in it, after every check that can be made first."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tracekit.arrays import Piece
from tracekit.errors import FormatError, InputError, TargetError
from tracekit.layout.chunks import WritePlan
from tracekit.layout.groups import lay_out
from tracekit.layout.slots import with_room
from tracekit.manifest import Manifest
from tracekit.protocol import SinkInfo, TraceSink
from tracekit.registry import sink_errors
from tracekit.schema import Schema
from tracekit.sizes import format_size
from tracekit.target import Target
from tracekit.writer.store import Store

_ADVICE = "Check that the location can be written to, or choose another."


@dataclass(frozen=True)
class Destination:
    info: SinkInfo
    target: Target
    overwrite: bool
    commit_interval: float = 30.0
    resume: bool = False

    def __post_init__(self) -> None:
        if self.resume and self.overwrite:
            raise InputError(
                "resume goes on with a trace and overwrite replaces it. Choose one of them."
            )


def check_destination(destination: Destination) -> None:
    """Refuse a target that is taken or cannot be written, before time goes into compiling."""
    with contextlib.closing(open_sink(destination)) as sink:
        _holds_trace(sink, destination)


def create_trace(
    destination: Destination,
    schema: Schema,
    plan: WritePlan,
    entries: int = 1,
    state_bytes: int = 0,
    **fields: Any,
) -> Store:
    """Store all that is known before sampling, and commit it.

    Its checkpoint has `entries` states, of about `state_bytes`. `fields` go into the manifest.
    """
    blueprint = lay_out(schema, plan)
    layout = blueprint.layout
    if state_bytes:
        layout = with_room(layout, entries, state_bytes, plan.shard_bytes)
    counts = {a.group: (0,) * schema.chains for a in layout.arrays if a.role == "draws"}
    fields |= {"attrs": schema._tagged_attrs, "checkpoint": (None,) * entries}
    manifest = Manifest(uuid.uuid4().hex, "running", layout, counts, **fields)
    return start_trace(destination, manifest, blueprint.fixed_pieces(), plan.shard_bytes)


def start_trace(
    destination: Destination, manifest: Manifest, fixed: Iterable[Piece], block_bytes: int
) -> Store:
    """An open store whose first commit holds the `fixed` pieces: coordinates and constants."""
    size = sum(array.nbytes for array in manifest.layout.arrays)
    with contextlib.ExitStack() as undo:
        sink = undo.enter_context(contextlib.closing(open_sink(destination)))
        replacing = _holds_trace(sink, destination)
        with sink_errors(f"create {destination.target}", _ADVICE):
            check_space(destination.target, size, replacing)
            undo.callback(try_to_clear, sink)
            sink.clear()  # also what a run left that was killed before its first commit
            sink.declare(manifest.layout)
            store = Store(sink, manifest, block_bytes)
            store.write(fixed)
            store.commit({})
        undo.pop_all()
    return store


def open_sink(destination: Destination) -> TraceSink:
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
            "replace it with overwrite=True (--overwrite), or go on with its run with "
            "resume=True (--resume)."
        )
    return taken


def try_to_clear(sink: TraceSink) -> None:
    with contextlib.suppress(Exception):  # the error that brought us here matters more
        sink.clear()


def check_space(target: Target, needed: int, replacing: bool) -> None:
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
