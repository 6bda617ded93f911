"""`tracekit.convert`."""

import contextlib
import dataclasses
import os
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from tracekit.arrays import Piece, shard_pieces, whole
from tracekit.errors import FormatError, InputError, warn
from tracekit.layout.groups import range_pieces
from tracekit.layout.regions import committed_bytes, committed_regions, region_bytes
from tracekit.manifest import Manifest
from tracekit.meter import meter
from tracekit.opening import open
from tracekit.protocol import SinkInfo
from tracekit.registry import choose_sink, sink_errors
from tracekit.sizes import parse_budget
from tracekit.target import Location, Target, resolve_target
from tracekit.trace.source import Source
from tracekit.trace.trace import Trace
from tracekit.transfer.walk import Walk, checkpoint_pieces, plan_walk
from tracekit.writer.create import Destination, open_sink, start_trace, try_to_clear
from tracekit.writer.store import Store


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
) -> Trace:
    """Copy all that `source` has committed to `target`, and return the copy.

    `storage_options` go to whichever of the two is a URL. For a source that needs a sink or
    options of its own, pass `tracekit.open(...)`.
    """
    budget = parse_budget(memory_budget)
    where = resolve_target(target, storage_options, sink_options)
    if not isinstance(source, Trace):
        remote = resolve_target(source).scheme is not None
        source = open(source, storage_options=storage_options if remote else None)
    origin = source._source
    if source.chain_draws != origin.manifest.counts["posterior"]:
        raise InputError("convert copies a whole trace, not a view of one. Pass the trace itself.")
    if where.scheme is None and origin.target.scheme is not None:
        where = dataclasses.replace(where, storage_options={})
    if _overlap(origin.target, where):
        raise InputError(f"{where} is the source, or one holds the other. Choose another target.")
    destination = Destination(choose_sink(where, sink), where, overwrite)
    with contextlib.closing(origin):
        return Trace(_upload(origin, destination) or _copy(origin, destination, budget, progress))


def _upload(origin: Source, destination: Destination) -> Source | None:
    """The source may be the very file that the target's sink has staged, and failed to send."""
    if not (destination.info.stages_remote and destination.target.scheme):
        return None
    manifest, advice = origin.manifest, "The source is unchanged."
    with (
        contextlib.closing(open_sink(destination)) as sink,
        sink_errors(f"write {destination.target}", advice),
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
    return Source(destination.info, destination.target, manifest)


def _copy(origin: Source, destination: Destination, budget: int, progress: bool) -> Source:
    walk = plan_walk(origin, budget)
    # Nothing runs in the copy. Until its last commit it has no draws, so it never looks whole.
    status = "stopped" if origin.manifest.status == "running" else origin.manifest.status
    done = dataclasses.replace(
        origin.manifest, id=uuid.uuid4().hex, status=status, layout=walk.copy
    )
    none = {group: (0,) * len(counts) for group, counts in done.counts.items()}
    with meter("Converting", committed_bytes(done), progress, also_if_quick=True) as advance:
        unsaved = (None,) * len(done.checkpoint)
        first = dataclasses.replace(
            done, status="running", counts=none, progress={}, checkpoint=unsaved
        )
        block_bytes = max(array.shard_bytes for array in walk.copy.arrays)
        fixed = _pieces(origin, walk, advance, draws=False)
        store = start_trace(destination, first, fixed, block_bytes)
        with contextlib.closing(store.sink) as sink:
            try:
                with sink_errors(f"write {destination.target}", "The source is unchanged."):
                    done = _copy_checkpoint(origin, store, done)
                    store.write(_pieces(origin, walk, advance, draws=True))
                    origin.check_unchanged()
                    sink.finalize(done)
            except BaseException:
                with contextlib.suppress(Exception):
                    # A whole copy whose upload failed is kept, as that error says.
                    if not any(map(any, (sink.manifest() or first).counts.values())):
                        try_to_clear(sink)
                raise
    return Source(destination.info, destination.target, done)


def _copy_checkpoint(origin: Source, store: Store, done: Manifest) -> Manifest:
    try:
        store.write(checkpoint_pieces(origin))
    except FormatError:
        if not origin.has_moved_on():
            raise
        warn(
            f"The run at {origin.target} has gone on and replaced its checkpoint, so the copy has "
            "the draws but cannot be resumed. Convert it again to get both."
        )
        return dataclasses.replace(done, checkpoint=())
    return done


def _pieces(
    origin: Source, walk: Walk, advance: Callable[[int], None], *, draws: bool
) -> Iterator[Piece]:
    manifest = origin.manifest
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
            pieces = shard_pieces(Piece(array, region, origin.read_region(stored, region)))
            if unit.shards != array.shards:  # a view would keep this unit while the next is read
                pieces = (piece._replace(values=piece.values.copy()) for piece in pieces)
            yield from pieces
            del pieces
            advance(region_bytes(array, region))


def _overlap(one: Target, other: Target) -> bool:
    a, b = (Path(str(t) if t.scheme else os.path.realpath(t.location)) for t in (one, other))
    return a.is_relative_to(b) or b.is_relative_to(a)
