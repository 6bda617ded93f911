"""`tracekit.convert`: copying a trace to another target, in any sink."""

import contextlib
import dataclasses
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from tracekit.budget import Budget
from tracekit.errors import FormatError, InputError, SinkError, warn
from tracekit.format.arrays import STATE_GROUP, Piece, shard_pieces, whole
from tracekit.format.layout import range_pieces
from tracekit.format.manifest import Manifest, Status
from tracekit.format.regions import committed_bytes, committed_regions, region_bytes
from tracekit.progress import byte_progress
from tracekit.protocol import SinkInfo, as_editable
from tracekit.read.opening import TraceLike, open, resolve_targets
from tracekit.read.stored import StoredSource
from tracekit.read.trace import Trace, view_of
from tracekit.registry import choose_sink
from tracekit.target import Location, Target, resolve_target
from tracekit.validation import listing
from tracekit.waiting import preserve_interrupts
from tracekit.write.create import creating
from tracekit.write.destination import Destination
from tracekit.write.excerpts import Excerpt, all_of, sound_part
from tracekit.write.replacing import swapping_into, why_no_swap
from tracekit.write.session import WriteSession
from tracekit.write.verify import require_sound
from tracekit.write.walk import Walk, checkpoint_pieces, merge_small_shards, plan_walk


@preserve_interrupts()
def convert(
    source: TraceLike,
    target: Location,
    sink: str | SinkInfo | None = None,
    *,
    storage_options: Mapping[str, object] | None = None,
    sink_options: Mapping[str, object] | None = None,
    memory_budget: int | str = "256MiB",
    overwrite: bool = False,
    progress: bool = True,
    salvage: bool = False,
) -> Trace:
    """Copy all that `source` has committed to `target`, and return the copy.

    For a source that needs a sink or options of its own, pass `tracekit.open(...)`. A view is
    stored as it is shown, with any variables that it computes. Such a copy cannot be resumed.

    Args:
        storage_options: These go to whichever of the source and the target is a URL.
        overwrite: Replace the trace at `target`. It stays until the copy is whole, and a warning
            says so where that is not possible.
        salvage: Copy each chain up to its first damaged draw, and warn of what was left out.
            Without this, damage is an error.
    """
    budget = Budget.parse(memory_budget)
    where = resolve_target(target, storage_options, sink_options)
    if not isinstance(source, Trace):
        remote = any(each.scheme for each in resolve_targets(source))
        source = open(source, storage_options=storage_options if remote else None)
    origin = view_of(source).source
    targets = [store.target for store in origin.stores]
    if where.scheme is None and any(each.scheme is not None for each in targets):
        where = dataclasses.replace(where, storage_options={})
    if any(_overlap(each, where) for each in targets):
        raise InputError(f"{where} is the source, or one lies inside the other. Choose another.")
    destination = Destination(choose_sink(where, sink), where, overwrite)
    with contextlib.closing(origin):
        excerpt = all_of(origin)
        manifest = None if salvage else _upload(excerpt.manifest, destination)
        if manifest is None:
            manifest = _copy_safely(excerpt, destination, budget, progress, salvage=salvage)
    return Trace(StoredSource(destination.info, where, manifest))


def _upload(manifest: Manifest, destination: Destination) -> Manifest | None:
    """If the source is the very file that the target's sink staged but failed to send, send it."""
    if not destination.is_staged:
        return None
    with (
        contextlib.closing(destination.open()) as sink,
        destination.errors("write", "The source is unchanged."),
    ):
        try:
            stored = sink.manifest()
        except FormatError:
            return None
        if stored is None or dataclasses.replace(stored, status=manifest.status) != manifest:
            return None
        session = WriteSession(destination, sink, stored)
        session.commit({}, finalize=True, status=_status_of_copy(manifest), writer=stored.writer)
    return session.committed


def _copy_safely(
    excerpt: Excerpt, destination: Destination, budget: Budget, progress: bool, *, salvage: bool
) -> Manifest:
    """Copy, and if possible keep the trace that is at the destination until the copy is whole."""
    replacing = destination.check()
    if salvage:
        excerpt = sound_part(excerpt, budget, progress)
    walk = plan_walk(excerpt.source, excerpt.manifest.layout, budget)
    # `sample` could not resume on a cluster if its batches of chains came to share shards.
    if not (excerpt.manifest.fingerprint and any(excerpt.manifest.checkpoint)):
        walk = merge_small_shards(walk)
    if replacing:
        if (obstacle := why_no_swap(destination, walk.copy)) is None:
            sources = [store.target for store in excerpt.source.stores]
            with swapping_into(destination, sources) as beside:
                return _copy(excerpt, walk, beside, progress)
        destination.check_room(walk.copy.arrays, replacing=True)
        if not salvage:
            require_sound(excerpt.source, budget, progress)
        warn(
            f"The trace at {destination.target} is removed before its replacement is written, "
            f"because {obstacle}. The source was read first. If this is interrupted, convert again."
        )
    return _copy(excerpt, walk, destination, progress)


def _copy(excerpt: Excerpt, walk: Walk, destination: Destination, progress: bool) -> Manifest:
    """Create the copy. Until its last commit it counts no draws, so it never looks whole."""
    manifest, total = excerpt.manifest, committed_bytes(excerpt.manifest)
    empty = dataclasses.replace(
        manifest,
        id=uuid.uuid4().hex,
        status="running",
        layout=walk.copy,
        counts={group: (0,) * len(counts) for group, counts in manifest.counts.items()},
        progress={},
        checkpoint=(None,) * len(manifest.checkpoint),
        rewinds=(),
    )
    block_bytes = max(array.shard_bytes for array in walk.copy.arrays)
    with (
        creating(destination, empty, block_bytes, "copy fewer chains at a time") as session,
        byte_progress("Converting", total, progress, also_if_quick=True) as advance,
        destination.errors("write", "The source is unchanged."),
    ):
        session.write(_read_pieces(excerpt, walk, advance, draws=False))
        session.commit({})
        checkpoint = manifest.checkpoint if _copy_checkpoint(excerpt, session) else ()
        session.write(_read_pieces(excerpt, walk, advance, draws=True))
        excerpt.source.check_unchanged(*manifest.layout.groups)
        last = {"finalize": True, "progress": manifest.progress, "checkpoint": checkpoint}
        _copy_additions(excerpt, walk, session, lambda: session.commit(manifest.counts, **last))
        session.commit(manifest.counts, status=_status_of_copy(manifest), **last)
    session.close()
    return session.committed


def _read_pieces(
    excerpt: Excerpt, walk: Walk, advance: Callable[[int], None], *, draws: bool
) -> Iterator[Piece]:
    """Yield the committed values of the arrays of draws, or else those of all other arrays."""
    manifest = excerpt.manifest
    arrays = zip(manifest.layout.arrays, walk.units, walk.copy.arrays, strict=True)
    for stored, unit, array in arrays:
        if (array.role == "draws") != draws:
            continue
        if array.role == "range":  # The source may hold no more of it than is committed.
            yield from range_pieces(array)
            advance(region_bytes(array, whole(manifest.shape_of(array))))
            continue
        for region in committed_regions(manifest, unit):
            pieces = shard_pieces(Piece(array, region, excerpt.read(stored, region)))
            if unit.shards != array.shards:  # A view would keep this unit while the next is read.
                pieces = (piece._replace(values=piece.values.copy()) for piece in pieces)
            yield from pieces
            del pieces
            advance(region_bytes(array, region))


def _copy_checkpoint(excerpt: Excerpt, session: WriteSession) -> bool:
    """Copy the checkpoint. Return False if the source's run has replaced it since it was opened."""
    try:
        if any(excerpt.manifest.checkpoint):
            session.write(checkpoint_pieces(excerpt.source))
    except FormatError:
        if not excerpt.source.has_newer_commit():
            raise
        warn(
            f"The run at {excerpt.source.target} has continued and replaced its checkpoint, so the "
            "copy has the draws but cannot be resumed. Convert it again to get both."
        )
        return False
    return True


def _copy_additions(
    excerpt: Excerpt, walk: Walk, session: WriteSession, cut_to_length: Callable[[], None]
) -> None:
    """Copy the groups, variables and attributes that other programs added to the source.

    They must meet arrays of their final length, so `cut_to_length` is called before the first.
    """
    origin, found = excerpt.source, {}
    own = ["", *(group for group in excerpt.manifest.layout.groups if group != STATE_GROUP)]
    for group in (*own, *origin.added_groups()):
        try:
            attrs, variables = origin.added_attrs(group), origin.added_variables(group)
        except SinkError as error:
            origin.check_unchanged()
            warn(f"{error} The copy will not have it.")
            continue
        if variables is not None:
            variables = excerpt.of_added(group, variables)
        if attrs or variables is not None or group not in own:
            found[group] = attrs, variables
    if not found:
        return
    info = session.destination.info
    if (editable := as_editable(info, session.sink)) is None:
        warn(
            f"The sink {info.name!r} cannot hold what other programs added to "
            f"{listing(group or '/' for group in found)}, so only the source has that. "
            "A .zarr or .nc copy would keep it."
        )
        return
    cut_to_length()
    for group, (attrs, variables) in found.items():
        editable.store_additions(group, attrs, variables, walk.unit_bytes)


def _status_of_copy(manifest: Manifest) -> Status:
    """Return the source's status, except that nothing runs in a copy."""
    return "stopped" if manifest.status == "running" else manifest.status


def _overlap(one: Target, other: Target) -> bool:
    """Return whether two targets are the same, or one lies inside the other."""
    a, b = (Path(str(target) if target.scheme else target.location) for target in (one, other))
    return a.is_relative_to(b) or b.is_relative_to(a)
