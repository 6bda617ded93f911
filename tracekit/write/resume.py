"""Resuming a stored trace: checking that it is the same one, and changing its length."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping
from typing import Any, cast

import numpy as np

from tracekit.errors import DifferentRunError, ResumeError, SinkError, StalledError
from tracekit.format.arrays import STAND_IN, ArraySpec, Layout, Region, shard_regions, whole
from tracekit.format.checkpoint import load_state
from tracekit.format.chunks import WritePlan
from tracekit.format.incoming import incoming_target
from tracekit.format.layout import lay_out
from tracekit.format.manifest import Manifest
from tracekit.format.schema import WARMUP_PREFIX, Schema
from tracekit.protocol import TraceSink
from tracekit.read.source import StoredSource
from tracekit.supervision import open_supervised
from tracekit.validation import listing
from tracekit.write.destination import Destination
from tracekit.write.replacing import Replacement, ReplacingSession
from tracekit.write.session import WriteSession

_MAX_DIFFERENCES_SHOWN = 4


def largest_shard(manifest: Manifest) -> int:
    """Return the size in bytes of the largest shard that resuming will write."""
    written = (a for a in manifest.layout.arrays if a.role in ("draws", "state", "range"))
    return max(array.shard_bytes for array in written)


@dataclasses.dataclass(frozen=True)
class _Borrowed:
    """A writer's sink, for reading the commit that the writer has found."""

    session: WriteSession

    def manifest(self) -> Manifest:
        """Return that commit. Were the sink to read a later one, it would miss a takeover."""
        return self.session.committed

    def read(self, array: ArraySpec, region: Region) -> np.ndarray:
        """Read one region."""
        return self.session.sink.read(array, region)

    def close(self) -> None:
        """Leave the sink open."""


class ExistingTrace:
    """A stored trace whose lock this process holds. Nothing changes it before `reopen`."""

    def __init__(self, session: WriteSession) -> None:
        self.session, self.destination = session, session.destination
        self.manifest = session.committed
        self.unwritable: SinkError | None = None
        """Why the trace could be opened only for reading, if so. It is then complete."""
        self._stays_open = False

    @staticmethod
    @contextlib.contextmanager
    def find(destination: Destination, *, newest: bool = True) -> Iterator["ExistingTrace | None"]:
        """Yield the trace to resume, if that was asked for and there is one.

        With `newest`, that is an unfinished replacement if there is one. Its lock is released at
        the end of the block, unless it was reopened.
        """
        existing = _open_existing(destination, newest) if destination.resume else None
        try:
            yield existing
        finally:
            if existing and not existing._stays_open:
                existing.session.close()

    def source(self) -> StoredSource:
        """Return the trace for reading, through the writer's sink. Only that sees a staged one."""
        reader = cast(TraceSink, _Borrowed(self.session))
        info = dataclasses.replace(
            self.destination.info, open=lambda *_: reader, swaps=False, keeps_additions=False
        )
        return StoredSource(info, self.destination.target, self.manifest)

    def require_writable(self) -> None:
        """Raise the error that kept the trace from being opened for writing, if there was one."""
        if self.unwritable is not None:
            raise self.unwritable

    def require_checkpoint(self) -> None:
        """Refuse a copy that has lost its checkpoint."""
        if not self.manifest.checkpoint:
            raise ResumeError(
                f"{self.destination.target} has draws but no checkpoint, because it is a copy of "
                "part of a trace, or of one that was still running. Resume the original, or start "
                "a new run."
            )

    def refuse(self, differences: list[str], remedy: str = "") -> None:
        """Raise a `ResumeError` that lists how the stored run differs, unless the list is empty."""
        if not differences:
            return
        shown = differences[:_MAX_DIFFERENCES_SHOWN]
        if len(differences) > len(shown):
            shown.append(f"and {len(differences) - len(shown)} more")
        message = (
            f"{self.destination.target} holds a different run: {'; '.join(shown)}. Nothing was "
            "changed. Undo the difference to resume it, choose another target, or start again "
            f"by adding overwrite=True (--overwrite). {remedy}"
        )
        if (old := self.destination.target.replaces) is not None:
            message += (
                f" That run is an unfinished replacement of {old}. To resume the old one instead, "
                "first call tracekit.remove with only='new' (tracekit remove --only new)."
            )
        raise DifferentRunError(message.replace("  ", " ").rstrip(), "; ".join(shown))

    def check_schema(self, schema: Schema, plan: WritePlan) -> None:
        """Refuse other variables, shapes, dtypes, labels or constants. Attributes may differ."""
        blueprint, manifest = lay_out(schema, plan), self.manifest
        added = {
            g for g in manifest.layout.groups if g in manifest.derived or g.startswith(STAND_IN)
        }
        own = [a for a in manifest.layout.arrays if a.role != "state" and a.group not in added]
        self.refuse(_array_differences(Layout(tuple(own)), blueprint.layout))
        differences = []
        for array in own:
            if array.path in blueprint.values and not self._holds(array, blueprint.values):
                kind = "labels of" if array.role == "coordinate" else "data in"
                differences.append(f"the {kind} {array.label!r} differ")
        self.refuse(list(dict.fromkeys(differences)))

    def load(self, entry: int) -> Any:
        """Return the committed state in an entry of the checkpoint, or None."""
        return load_state(self.manifest, entry, self.session.read)

    def reopen(
        self,
        schema: Schema,
        plan: WritePlan,
        counts: Mapping[str, tuple[int, ...]],
        **changes: object,
    ) -> WriteSession:
        """Give the trace the schema's length and these counts, and commit it as running.

        `changes` are to other fields of the manifest. The caller must close the returned session.
        """
        self.require_writable()
        session, old = self.session, self.manifest
        session.block_bytes = plan.shard_bytes
        wanted = lay_out(schema, plan).layout.arrays
        lengths = {array.group: array.shape[1] for array in wanted if array.role == "draws"}
        layout = Layout(tuple(_resized(a, lengths) for a in old.layout.arrays), old.layout.attrs)
        drawn = [a for a in layout.arrays if a.role == "draws" and a.group in lengths]
        counts, rewinds = _rewound(old, counts)
        with self.destination.errors("resume"):
            session.check_room(
                drawn, lambda array: 1 - float(np.mean(old.counts[array.group])) / array.shape[1]
            )
            session.check_last_chunks({group: counts[group] for group in lengths})
            if any(max(old.counts[array.group]) > array.shape[1] for array in drawn):
                session.declare(old.layout)  # Committed draws cannot be cut before this commit.
                session.commit(counts, status="running", rewinds=rewinds)
            session.resize(layout)
            progress = {key: value for key, value in old.progress.items() if key != "reason"}
            changes |= {"layout": layout, "progress": progress, "rewinds": rewinds}
            session.commit(counts, status="running", **changes)
        return self.keep_open()

    def keep_open(self) -> WriteSession:
        """Return the session, and leave it to the caller to close."""
        self._stays_open = True
        return self.session

    def _holds(self, array: ArraySpec, values: Mapping[str, np.ndarray]) -> bool:
        """Return whether a stored constant or coordinate has the values under its path."""
        return all(
            _are_alike(array, self.session.read(array, region), values[array.path][region or ...])
            for region in shard_regions(array, whole(array.shape))
        )


def _open_existing(destination: Destination, newest: bool) -> ExistingTrace | None:
    """Open the trace for writing or, if it is complete and read-only, for reading."""
    try:
        return _open_for_writing(destination, newest)
    except SinkError as unwritable:
        if destination.target.scheme is None and not isinstance(unwritable, StalledError):
            # The first error says more.
            with contextlib.suppress(Exception), contextlib.ExitStack() as undo:
                reader = open_supervised(destination.info, destination.target, writable=False)
                undo.callback(reader.close)
                manifest = reader.manifest()
                is_alone = not os.path.exists(incoming_target(destination.target).location)
                if manifest and manifest.status == "complete" and is_alone:
                    existing = ExistingTrace(WriteSession(destination, reader, manifest))
                    existing.unwritable = unwritable
                    undo.pop_all()
                    return existing
        raise


def _open_for_writing(destination: Destination, newest: bool) -> ExistingTrace | None:
    """Lock a trace, or the run that is to replace it. If there is none, release the lock."""
    with contextlib.ExitStack() as undo:
        replacement = undo.enter_context(contextlib.closing(Replacement(destination)))
        is_incoming = replacement.settle(needs_incoming=newest) is not None and newest
        sink = replacement.sink
        if is_incoming:
            sink = undo.enter_context(contextlib.closing(replacement.open_incoming()))
        with destination.errors("open", "Check that it can be read and written."):
            manifest = sink.manifest()
        if manifest is None:
            return None
        session = (
            ReplacingSession(replacement, sink, manifest)
            if is_incoming
            else WriteSession(destination, sink, manifest)
        )
        undo.pop_all()
    return ExistingTrace(session)


def _rewound(
    old: Manifest, counts: Mapping[str, tuple[int, ...]]
) -> tuple[dict[str, tuple[int, ...]], tuple[Mapping[str, int], ...]]:
    """Return every group's counts, and the manifest's `rewinds`, after going back to `counts`.

    What was computed from draws that are taken back goes with them.
    """
    lowered, first_taken = {}, {}
    for group, before in old.counts.items():
        lowered[group] = tuple(map(min, before, counts.get(group, counts["posterior"])))
        if taken := [new for new, was in zip(lowered[group], before, strict=True) if new < was]:
            first_taken[group] = min(taken)
    return lowered, (*old.rewinds, first_taken) if first_taken else old.rewinds


def _resized(array: ArraySpec, lengths: Mapping[str, int]) -> ArraySpec:
    """Return the array with its group's number of draws in `lengths`, if that has one."""
    sizes = zip(array.dims, array.shape, strict=True)
    shape = tuple(lengths.get(array.group, n) if dim == "draw" else n for dim, n in sizes)
    return dataclasses.replace(array, shape=shape)


def _are_alike(array: ArraySpec, found: np.ndarray, given: np.ndarray) -> bool:
    """Return whether labels are equal, or data are equal to within rounding."""
    if array.role != "constant" or not found.dtype.kind == given.dtype.kind == "f":
        return bool(np.array_equal(found, given, equal_nan=array.dtype != "str"))
    # Data may come as NumPy's or as JAX's narrower copy, or be computed on other hardware.
    rounding = 8 * float(np.finfo(min(found.dtype, given.dtype)).eps)
    typical = np.abs(found[np.isfinite(found)]).sum(dtype=float) / max(found.size, 1)
    return bool(np.allclose(found, given, rounding, rounding * typical, equal_nan=True))


def _array_differences(stored: Layout, given: Layout) -> list[str]:
    """List how two layouts differ in their groups, or else their variables or dimensions."""
    was, now = ({(a.group, a.label): a for a in layout.arrays} for layout in (stored, given))
    if groups := set(stored.groups) ^ set(given.groups):
        return [f"only one of the two has {listing(sorted(groups))}"]
    variables: list[str] = []
    dimensions: list[str] = []
    for key, array in (was | now).items():
        before, after = _describe(was.get(key)), _describe(now.get(key))
        if before != after:
            found = variables if array.role in ("draws", "constant") else dimensions
            found.append(f"{array.label!r} in {array.group} was {before} and is now {after}")
    return variables or dimensions  # A difference in a variable explains those in its dimensions.


def _describe(array: ArraySpec | None) -> str:
    """Describe what must stay the same about an array. The number of draws may change."""
    if array is None:
        return "absent"
    is_warmup = array.group.startswith(WARMUP_PREFIX)
    sizes = zip(array.dims, array.shape, strict=True)
    axes = ", ".join(dim if dim == "draw" and not is_warmup else f"{dim}={n}" for dim, n in sizes)
    kind = {"range": "unlabelled", "constant": "data"}.get(array.role, array.dtype)
    return f"{kind} ({axes})"
