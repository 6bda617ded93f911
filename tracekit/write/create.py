"""Creating a trace, after every check that can be made first."""

import contextlib
import uuid
from collections.abc import Iterable
from typing import Any

from tracekit.format.arrays import Piece
from tracekit.format.checkpoint import with_slots
from tracekit.format.chunks import WritePlan
from tracekit.format.layout import lay_out
from tracekit.format.manifest import Manifest
from tracekit.protocol import TraceSink
from tracekit.registry import sink_errors
from tracekit.schema import Schema, tagged_attrs
from tracekit.write.destination import (
    UNWRITABLE_ADVICE,
    Destination,
    check_room,
    holds_trace,
    open_sink,
    warn_of_many_files,
)
from tracekit.write.session import WriteSession


def create_trace(
    destination: Destination,
    schema: Schema,
    plan: WritePlan,
    remedy: str,
    entries: int = 1,
    state_bytes: int = 0,
    **fields: Any,
) -> WriteSession:
    """Store all that is known before sampling, and commit it.

    Its checkpoint has `entries` states, of about `state_bytes`. `fields` go into the manifest.
    """
    blueprint = lay_out(schema, plan)
    layout = blueprint.layout
    if state_bytes:
        layout = with_slots(layout, entries, state_bytes, plan.shard_bytes)
    counts = {a.group: (0,) * schema.chains for a in layout.arrays if a.role == "draws"}
    fields |= {"attrs": tagged_attrs(schema), "checkpoint": (None,) * entries}
    manifest = Manifest(uuid.uuid4().hex, "running", layout, counts, **fields)
    return start_trace(destination, manifest, blueprint.fixed_pieces(), plan.shard_bytes, remedy)


def start_trace(
    destination: Destination,
    manifest: Manifest,
    fixed: Iterable[Piece],
    block_bytes: int,
    remedy: str,
) -> WriteSession:
    """An open store whose first commit holds the `fixed` pieces: coordinates and constants."""
    with contextlib.ExitStack() as undo:
        sink = undo.enter_context(contextlib.closing(open_sink(destination)))
        replacing = holds_trace(sink, destination)
        warn_of_many_files(destination, manifest.layout, remedy)
        with sink_errors(f"create {destination.target}", UNWRITABLE_ADVICE):
            check_room(destination, ((a, 1) for a in manifest.layout.arrays), replacing=replacing)
            sink.clear()  # also what a run left that was killed before its first commit
            undo.callback(discard, sink, manifest)
            store = WriteSession(destination, sink, manifest, block_bytes, is_new=True)
            store.declare(manifest.layout)
            store.write(fixed)
            store.commit({})
        undo.pop_all()
    return store


def discard(sink: TraceSink, manifest: Manifest) -> None:
    """Remove a trace that was being created, unless another writer's has taken its place."""
    with contextlib.suppress(Exception):  # the error that brought us here matters more
        stored = sink.manifest() or manifest
        # A whole copy whose upload failed is kept, as that error says.
        if stored.id == manifest.id and stored.status == "running":
            sink.clear()
