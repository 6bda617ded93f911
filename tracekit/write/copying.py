"""Copying what one trace has committed into another, a few shards at a time."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tracekit.errors import FormatError, LeftOutError, SinkError, warn
from tracekit.format.arrays import (
    STATE_GROUP,
    ArraySpec,
    Layout,
    Piece,
    Region,
    shard_pieces,
    shard_regions,
    whole,
)
from tracekit.format.layout import range_pieces
from tracekit.format.manifest import Manifest, Status
from tracekit.format.regions import committed_regions, region_bytes
from tracekit.protocol import as_editable
from tracekit.read.source import Source
from tracekit.validation import listing
from tracekit.write.session import WriteSession
from tracekit.write.walk import Walk, checkpoint_pieces

if TYPE_CHECKING:
    import xarray as xr

_HOW_TO_LEAVE_OUT = "To copy the rest without that, pass salvage=True (--salvage)."


class Added(NamedTuple):
    """What other programs added to one group."""

    attrs: Mapping[str, Mapping[str, object]]
    variables: "xr.Dataset | None"


@dataclasses.dataclass(frozen=True)
class Excerpt:
    """A manifest that describes all or part of `source`."""

    source: Source
    manifest: Manifest
    may_leave_out: bool = False
    """Whether the user has asked for a salvage, so that what cannot be copied is no error."""

    def read(self, array: ArraySpec, region: Region) -> np.ndarray:
        """Read a region of one of the excerpt's arrays."""
        # A sink reads within one shard, but another library's store reads any region.
        if self.source.is_foreign or len(list(shard_regions(array, region))) == 1:
            return self.source.read_region(array, region)
        return self.source.read(array, [range(axis.start, axis.stop) for axis in region])

    def additions(self) -> dict[str, Added]:
        """Open what other programs added to the source, by group."""
        found, groups = {}, self.manifest.layout.groups
        own = ["", *(group for group in groups if group != STATE_GROUP)]
        for group in (*own, *self.source.added_groups()):
            try:
                added = Added(self.source.added_attrs(group), self._added_variables(group))
            except SinkError as error:
                self.source.check_unchanged()
                self.leave_out(str(error))
                continue
            if added.attrs or added.variables is not None or group not in own:
                found[group] = added
        return found

    def leave_out(self, problem: str) -> None:
        """Refuse to make a copy that lacks something, unless it is a salvage."""
        if not self.may_leave_out:
            raise SinkError(f"{problem} {_HOW_TO_LEAVE_OUT}")
        warn(f"{problem} The copy will not have it.")

    def _added_variables(self, group: str) -> "xr.Dataset | None":
        variables = self.source.added_variables(group)
        if variables is not None and group in self.manifest.counts and "draw" in variables.dims:
            stored, kept = variables.sizes["draw"], min(self.manifest.counts[group])
            if stored < kept:  # These chains ran ahead of the others.
                return variables.rename_dims(draw=f"draw_{stored}")
            return variables.isel(draw=slice(kept))
        return variables


def empty_copy(manifest: Manifest, layout: Layout, trace_id: str) -> Manifest:
    """Return a copy's first manifest. Until its last commit it counts no draws."""
    return dataclasses.replace(
        manifest,
        id=trace_id,
        status="running",
        layout=layout,
        counts={group: (0,) * len(counts) for group, counts in manifest.counts.items()},
        progress={},
        checkpoint=(None,) * len(manifest.checkpoint),
        rewinds=(),
    )


def copy_into(
    session: WriteSession,
    excerpt: Excerpt,
    walk: Walk,
    status: Status,
    advance: Callable[[int], None] = lambda _: None,
) -> None:
    """Fill a trace that was created from `empty_copy`, and finish it with this status."""
    manifest, info = excerpt.manifest, session.destination.info
    additions, editable = excerpt.additions(), as_editable(info, session.sink)
    if additions and editable is None:
        excerpt.leave_out(
            f"The sink {info.name!r} cannot hold what other programs added to "
            f"{listing(group or '/' for group in additions)}, as a .zarr or .nc copy would."
        )
    session.write(_read_pieces(excerpt, walk, advance, draws=False))
    session.commit({})
    checkpoint = manifest.checkpoint if _copy_checkpoint(excerpt, session) else ()
    session.write(_read_pieces(excerpt, walk, advance, draws=True))
    excerpt.source.check_unchanged(*manifest.layout.groups)
    last = {"progress": manifest.progress, "checkpoint": checkpoint}
    if additions and editable is not None:
        # They must meet arrays of their final length.
        session.commit(manifest.counts, finalize=True, **last)
        for group, (attrs, variables) in additions.items():
            try:
                editable.store_additions(group, attrs, variables, walk.unit_bytes)
            except LeftOutError as error:
                excerpt.leave_out(str(error))
    session.finish(manifest.counts, status=status, replaces=None, **last)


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
