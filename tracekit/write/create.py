"""Creating a trace, after every check that can be made first."""

import contextlib
import uuid
from collections.abc import Iterator, Mapping

from tracekit.format.checkpoint import with_slots
from tracekit.format.chunks import WritePlan
from tracekit.format.layout import lay_out
from tracekit.format.manifest import Manifest
from tracekit.schema import Schema, tagged_attrs
from tracekit.write.destination import Destination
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
    with creating(destination, manifest, plan.shard_bytes, remedy) as session:
        session.write(blueprint.fixed_pieces())
        session.commit({}, checkpoint=(None,) * entries, **records)
    return session


@contextlib.contextmanager
def creating(
    destination: Destination, manifest: Manifest, block_bytes: int, remedy: str
) -> Iterator[WriteSession]:
    """Yield a session in which a new trace's arrays exist, but nothing is committed yet.

    If the block raises, the trace is removed and the session closed. Otherwise it stays open.
    """
    with contextlib.ExitStack() as undo:
        session = WriteSession(destination, destination.open(), manifest, block_bytes, is_new=True)
        undo.callback(session.close)
        replacing = destination.holds_trace(session.sink)
        with destination.errors("create"):
            destination.check_room(manifest.layout.arrays, replacing=replacing)
        destination.warn_of_many_files(manifest.layout, remedy)
        with destination.errors("create"):
            session.clear()
            undo.callback(_discard, session)
            session.declare(manifest.layout)
            yield session
        undo.pop_all()


def _discard(session: WriteSession) -> None:
    """Remove a trace that was being created, unless another writer's has taken its place."""
    with contextlib.suppress(Exception):  # The error that brought us here matters more.
        stored = session.sink.manifest() or session.committed
        # A whole copy whose upload failed is kept, as that error says.
        if stored.id == session.committed.id and stored.status == "running":
            session.clear()
