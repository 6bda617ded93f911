"""Creating a trace, after every check that can be made first."""

import contextlib
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import replace

from tracekit.errors import warn
from tracekit.format.checkpoint import with_slots
from tracekit.format.chunks import WritePlan
from tracekit.format.layout import lay_out
from tracekit.format.manifest import Manifest, Replaces
from tracekit.format.schema import Schema, tagged_attrs
from tracekit.write.destination import Destination
from tracekit.write.replacing import Replacement, ReplacingSession
from tracekit.write.session import WriteSession


def create_trace(
    destination: Destination,
    schema: Schema,
    plan: WritePlan,
    remedy: str,
    *,
    entries: int = 1,
    entry_bytes: int = 0,
    **records: Mapping[str, object],
) -> WriteSession:
    """Store and commit all that is known before sampling, and return the open session.

    The checkpoint has `entries` states of about `entry_bytes` each. `records` are the manifest's
    `run` and `fingerprint`. `remedy` says how to get fewer files, in case there are too many.
    """
    blueprint = lay_out(schema, plan)
    layout = blueprint.layout
    if entry_bytes:
        layout = with_slots(layout, entries, entry_bytes, plan.shard_bytes)
    counts = {a.group: (0,) * schema.chains for a in layout.arrays if a.role == "draws"}
    manifest = Manifest(uuid.uuid4().hex, "running", layout, counts, tagged_attrs(schema))
    with creating(destination, manifest, plan.shard_bytes, remedy, is_run=True) as session:
        session.write(blueprint.fixed_pieces())
        session.commit({}, checkpoint=(None,) * entries, **records)
    return session


@contextlib.contextmanager
def creating(
    destination: Destination, manifest: Manifest, block_bytes: int, remedy: str, *, is_run: bool
) -> Iterator[WriteSession]:
    """Yield a session in which a new trace's arrays exist, but nothing is committed yet.

    If the destination holds a trace, the new one begins beside it. With `is_run` it can be resumed
    there. If the block raises, it is removed and the session closed. Otherwise that stays open.
    """
    manifest, replacement = replace(manifest, replaces=None), Replacement(destination)
    with contextlib.ExitStack() as undo:
        undo.callback(replacement.close)
        unfinished = replacement.settle()
        if destination.holds_trace(replacement.sink) or (unfinished and destination.overwrite):
            replacement.require_free(manifest.layout)
            if is_run:
                manifest = replace(manifest, replaces=Replaces(replacement.old_id(), is_due=False))
            sink, old = replacement.open_incoming(), destination.target
            session: WriteSession = ReplacingSession(
                replacement, sink, manifest, block_bytes, is_new=True
            )
        else:
            if unfinished:
                warn(
                    f"The unfinished run that was to replace an earlier {destination.target} stays "
                    f"at {replacement.incoming.target}. To remove it, call tracekit.remove with "
                    "only='new' (tracekit remove --only new)."
                )
            sink, old = replacement.sink, None
            session = WriteSession(destination, sink, manifest, block_bytes, is_new=True)
        undo.callback(session.close)
        with destination.errors("create"):
            session.check_room(manifest.layout.arrays)
        destination.warn_of_many_files(manifest.layout, remedy)
        with destination.errors("create"), session.creating(permissions_of=old):
            if old is not None:
                replacement.shut_out_old_writer()
            yield session
        undo.pop_all()
