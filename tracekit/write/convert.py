"""`tracekit.convert`."""

import contextlib
import dataclasses
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, cast

from tracekit.budget import parse_budget
from tracekit.errors import FormatError, InputError, SinkError, warn
from tracekit.format.arrays import STATE_GROUP, Piece, shard_pieces, whole
from tracekit.format.layout import range_pieces
from tracekit.format.manifest import Manifest
from tracekit.format.regions import committed_bytes, committed_regions, region_bytes
from tracekit.progress import byte_progress
from tracekit.protocol import EditableSink, SinkInfo, as_editable
from tracekit.read.opening import open
from tracekit.read.source import Source
from tracekit.read.trace import Trace, view_of
from tracekit.registry import choose_sink, sink_errors
from tracekit.target import Location, Target, resolve_target
from tracekit.validation import listing
from tracekit.waiting import preserve_interrupts
from tracekit.write.create import discard, start_trace
from tracekit.write.destination import Destination, check_destination, check_room, open_sink
from tracekit.write.excerpts import Excerpt, chosen_chains, sound_part
from tracekit.write.replacing import swapping_into, why_no_swap
from tracekit.write.session import WriteSession
from tracekit.write.verify import require_sound
from tracekit.write.walk import Walk, checkpoint_pieces, merge_small_shards, plan_walk


@preserve_interrupts()
def convert(
    source: Location | Trace,
    target: Location,
    sink: str | SinkInfo | None = None,
    *,
    storage_options: Mapping[str, Any] | None = None,
    sink_options: Mapping[str, Any] | None = None,
    memory_budget: int | str = "256MiB",
    overwrite: bool = False,
    progress: bool = True,
    salvage: bool = False,
) -> Trace:
    """Copy all that `source` has committed to `target`, and return the copy.

    `storage_options` go to whichever of the two is a URL. For a source that needs a sink or
    options of its own, pass `tracekit.open(...)`; for some of its chains, `select_chains` of that.

    With `overwrite`, the trace at `target` stays until the copy is whole; a warning says where
    that is not possible. With `salvage`, damage is no error: each chain is copied up to its first
    damaged draw, and a warning says what was left out.
    """
    budget = parse_budget(memory_budget)
    where = resolve_target(target, storage_options, sink_options)
    if not isinstance(source, Trace):
        remote = resolve_target(source).scheme is not None
        source = open(source, storage_options=storage_options if remote else None)
    origin = view_of(source).source
    if view_of(source).warmup_split:
        raise InputError("convert copies whole chains, not a view from split_warmup. Leave it out.")
    if where.scheme is None and origin.target.scheme is not None:
        where = dataclasses.replace(where, storage_options={})
    if _overlap(origin.target, where):
        raise InputError(f"{where} is the source, or one holds the other. Choose another target.")
    destination = Destination(choose_sink(where, sink), where, overwrite)
    with contextlib.closing(origin):
        excerpt = chosen_chains(origin, view_of(source).stored_chains)
        manifest = None if salvage else _upload(excerpt.manifest, destination)
        if manifest is None:
            manifest = _copy_safely(excerpt, destination, budget, progress, salvage=salvage)
    return Trace(Source(destination.info, where, manifest))


def _upload(manifest: Manifest, destination: Destination) -> Manifest | None:
    """The source may be the very file that the target's sink has staged, and failed to send."""
    if not destination.is_staged:
        return None
    with (
        contextlib.closing(open_sink(destination)) as sink,
        sink_errors(f"write {destination.target}", "The source is unchanged."),
    ):
        try:
            stored = sink.manifest()
        except FormatError:
            return None
        if stored is None or dataclasses.replace(stored, status=manifest.status) != manifest:
            return None
        if manifest.status == "running":
            manifest = dataclasses.replace(manifest, status="stopped")
        sink.finalize(manifest)
    return manifest


def _copy_safely(
    excerpt: Excerpt, destination: Destination, budget: int, progress: bool, *, salvage: bool
) -> Manifest:
    """Copy, and do what can be done to keep a trace that is at the destination until then."""
    replacing = check_destination(destination)
    if salvage:
        excerpt = sound_part(excerpt, budget, progress)
    walk = plan_walk(excerpt.source, excerpt.manifest.layout, budget)
    # `sample` could not resume on a cluster if its batches of chains came to share shards.
    if not (excerpt.manifest.fingerprint and any(excerpt.manifest.checkpoint)):
        walk = merge_small_shards(walk)
    if replacing:
        if (obstacle := why_no_swap(destination, walk.copy)) is None:
            with swapping_into(destination, excerpt.source.target) as beside:
                return _copy(excerpt, walk, beside, progress)
        check_room(destination, ((array, 1) for array in walk.copy.arrays), replacing=True)
        if not salvage:
            require_sound(excerpt.source, budget, progress)
        warn(
            f"The trace at {destination.target} is removed before its replacement is written, "
            f"because {obstacle}. The source was read first. If this is interrupted, convert again."
        )
    return _copy(excerpt, walk, destination, progress)


def _copy(excerpt: Excerpt, walk: Walk, destination: Destination, progress: bool) -> Manifest:
    # Nothing runs in the copy. Until its last commit it has no draws, so it never looks whole.
    manifest = excerpt.manifest
    status = "stopped" if manifest.status == "running" else manifest.status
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
    with byte_progress(
        "Converting", committed_bytes(manifest), progress, also_if_quick=True
    ) as advance:
        block_bytes = max(array.shard_bytes for array in walk.copy.arrays)
        fixed = _pieces(excerpt, walk, advance, draws=False)
        store = start_trace(destination, empty, fixed, block_bytes, "copy fewer chains at a time")
        with contextlib.closing(store.sink), contextlib.ExitStack() as undo:
            undo.callback(discard, store.sink, empty)
            with sink_errors(f"write {destination.target}", "The source is unchanged."):
                checkpoint = manifest.checkpoint if _copy_checkpoint(excerpt, store) else ()
                store.write(_pieces(excerpt, walk, advance, draws=True))
                excerpt.source.check_unchanged(*manifest.layout.groups)
                fields: dict[str, Any] = {"progress": manifest.progress, "checkpoint": checkpoint}
                if additions := _additions(excerpt, store):
                    # They must meet arrays of their final length, in a trace that is not yet whole.
                    store.commit(manifest.counts, finalize=True, **fields)
                    for addition in additions:
                        cast(EditableSink, store.sink).store_additions(*addition, walk.unit_bytes)
                store.commit(manifest.counts, finalize=True, status=status, **fields)
            undo.pop_all()
    return store.committed


def _copy_checkpoint(excerpt: Excerpt, store: WriteSession) -> bool:
    """Return False if the source's run has replaced its checkpoint since it was opened."""
    origin = excerpt.source
    try:
        if any(excerpt.manifest.checkpoint):
            store.write(checkpoint_pieces(origin))
    except FormatError:
        if not origin.has_newer_commit():
            raise
        warn(
            f"The run at {origin.target} has gone on and replaced its checkpoint, so the copy has "
            "the draws but cannot be resumed. Convert it again to get both."
        )
        return False
    return True


def _additions(excerpt: Excerpt, store: WriteSession) -> list[tuple[str, Any, Any]]:
    """List each group that other programs added to or made, with those attributes and variables."""
    origin, found = excerpt.source, []
    own = [group for group in excerpt.manifest.layout.groups if group != STATE_GROUP]
    for group in ("", *own, *origin.added_groups()):
        try:
            attrs, variables = origin.added_attrs(group), origin.added_variables(group)
        except SinkError as error:
            origin.check_unchanged()
            warn(f"{error} The copy will not have it.")
            continue
        if variables is not None:
            variables = excerpt.of_added(group, variables)
        if attrs or variables is not None or group not in ("", *own):
            found.append((group, attrs, variables))
    info = store.destination.info
    if found and as_editable(info, store.sink) is None:
        groups = listing(group or "/" for group, _, _ in found)
        warn(
            f"The sink {info.name!r} cannot hold what other programs added to "
            f"{groups}, so only the source has that. A .zarr or .nc copy would keep it."
        )
        return []
    return found


def _pieces(
    excerpt: Excerpt, walk: Walk, advance: Callable[[int], None], *, draws: bool
) -> Iterator[Piece]:
    manifest = excerpt.manifest
    for stored, unit, array in zip(
        manifest.layout.arrays, walk.units, walk.copy.arrays, strict=True
    ):
        if (array.role == "draws") != draws:
            continue
        if array.role == "range":  # the source may hold no more of it than is committed
            yield from range_pieces(array)
            advance(region_bytes(array, whole(manifest.shape_of(array))))
            continue
        for region in committed_regions(manifest, unit):
            pieces = shard_pieces(Piece(array, region, excerpt.read(stored, region)))
            if unit.shards != array.shards:  # a view would keep this unit while the next is read
                pieces = (piece._replace(values=piece.values.copy()) for piece in pieces)
            yield from pieces
            del pieces
            advance(region_bytes(array, region))


def _overlap(one: Target, other: Target) -> bool:
    a, b = (Path(str(target) if target.scheme else target.location) for target in (one, other))
    return a.is_relative_to(b) or b.is_relative_to(a)
