"""`tracekit.convert`: copying a trace to another target, in any sink."""

import contextlib
import dataclasses
import os
import uuid
from collections.abc import Mapping
from pathlib import Path

from tracekit.budget import Budget
from tracekit.errors import FormatError, InputError
from tracekit.format.incoming import incoming_target
from tracekit.format.manifest import Manifest, Status
from tracekit.format.regions import committed_bytes
from tracekit.progress import byte_progress
from tracekit.protocol import SinkInfo
from tracekit.read.opening import resolve_targets
from tracekit.read.source import Source, StoredSource
from tracekit.registry import choose_sink
from tracekit.target import Location, Target, resolve_target
from tracekit.trace import Trace, TraceLike, as_trace, is_tree, open, view_of
from tracekit.waiting import preserve_interrupts
from tracekit.write.copying import Excerpt, copy_into, empty_copy
from tracekit.write.create import creating
from tracekit.write.destination import Destination
from tracekit.write.replacing import check_target
from tracekit.write.salvage import open_to_salvage, sound_part
from tracekit.write.session import WriteSession
from tracekit.write.walk import merge_small_shards, plan_walk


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
        overwrite: Replace the trace at `target`. It stays until the copy is whole.
        salvage: Copy each chain up to its first damaged draw, and warn of all that was left out.
            Without this, anything that cannot be copied is an error.
    """
    budget = Budget.parse(memory_budget)
    where = resolve_target(target, storage_options, sink_options)
    if isinstance(source, Trace) or is_tree(source):
        source = as_trace(source)
    else:
        remote = any(each.scheme for each in resolve_targets(source))
        options = storage_options if remote else None
        source = (
            open_to_salvage(source, options, budget) if salvage else open(source, None, options)
        )
    origin = view_of(source).source
    targets = [store.target for store in origin.stores]
    if where.scheme is None and any(each.scheme is not None for each in targets):
        where = dataclasses.replace(where, storage_options={})
    if any(_overlap(each, where) for each in targets):
        raise InputError(f"{where} is the source, or one lies inside the other. Choose another.")
    if any(_overlap(each, incoming_target(where)) for each in targets):
        raise InputError(
            f"The source is the unfinished replacement of {where}. To let it take that place as it "
            "is, call tracekit.remove with only='old' (tracekit remove --only old)."
        )
    destination = Destination(choose_sink(where, sink), where, overwrite)
    with contextlib.closing(origin):
        excerpt = _all_of(origin)
        manifest = None if salvage else _upload(excerpt.manifest, destination)
        if manifest is None:
            check_target(destination)
            excerpt = sound_part(excerpt, budget, progress) if salvage else excerpt
            manifest = _copy(excerpt, destination, budget, progress)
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


def _all_of(source: Source) -> Excerpt:
    """Return an excerpt of everything. If a view has changed the chains, its settings say so."""
    manifest, origins = source.manifest, source.chain_origins
    if manifest.run and origins != source.stores[0].chain_origins:
        run = {**manifest.run, "chains": len(origins), "superchains": len(origins)}
        manifest = dataclasses.replace(manifest, run=run)
    return Excerpt(source, manifest)


def _copy(excerpt: Excerpt, destination: Destination, budget: Budget, progress: bool) -> Manifest:
    """Create the copy, and return its last manifest."""
    manifest = excerpt.manifest
    walk = plan_walk(excerpt.source, manifest.layout, budget)
    # `sample` could not resume on a cluster if its batches of chains came to share shards.
    if not (manifest.fingerprint and any(manifest.checkpoint)):
        walk = merge_small_shards(walk)
    first = empty_copy(manifest, walk.copy, uuid.uuid4().hex)
    block_bytes = max(array.shard_bytes for array in walk.copy.arrays)
    remedy, total = "copy fewer chains at a time", committed_bytes(manifest)
    with (
        creating(destination, first, block_bytes, remedy, is_run=False) as session,
        byte_progress("Converting", total, progress, also_if_quick=True) as advance,
        destination.errors("write", "The source is unchanged."),
    ):
        copy_into(session, excerpt, walk, _status_of_copy(manifest), advance)
    session.close()
    return session.committed


def _status_of_copy(manifest: Manifest) -> Status:
    """Return the source's status, except that nothing runs in a copy."""
    return "stopped" if manifest.status == "running" else manifest.status


def _overlap(one: Target, other: Target) -> bool:
    """Return whether two targets are the same, or one lies inside the other."""
    a, b = _plain_path(one), _plain_path(other)
    return a.is_relative_to(b) or b.is_relative_to(a)


def _plain_path(target: Target) -> Path:
    """Return a target's location without the caches that a chained URL puts in front of it."""
    if target.scheme is None:
        return Path(target.location)
    url = str(target).rpartition("::")[2]
    scheme, _, path = url.partition("://")
    return Path(os.path.realpath(path) if scheme in ("file", "local") else url)
