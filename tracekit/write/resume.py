"""Going on with a stored trace: checking that it is the same one, and changing its length."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tracekit.errors import ResumeError, SinkError, StalledError, TracekitError
from tracekit.format.arrays import ArraySpec, Layout, Piece, shard_pieces, whole
from tracekit.format.checkpoint import load_state
from tracekit.format.chunks import WritePlan
from tracekit.format.layout import Blueprint, lay_out, range_pieces
from tracekit.format.manifest import Manifest
from tracekit.protocol import TraceSink
from tracekit.read.source import read_region
from tracekit.registry import sink_errors
from tracekit.schema import WARMUP_PREFIX, Schema
from tracekit.supervision import open_supervised
from tracekit.validation import listing
from tracekit.write.destination import Destination, check_room, open_sink
from tracekit.write.session import WriteSession

_MOST_DIFFERENCES = 4


def largest_shard(manifest: Manifest) -> int:
    """Of those that going on will write."""
    written = (a for a in manifest.layout.arrays if a.role in ("draws", "state", "range"))
    return max(array.shard_bytes for array in written)


class ExistingTrace:
    """A trace whose lock we hold. Nothing changes it before `reopen`."""

    def __init__(
        self,
        destination: Destination,
        sink: TraceSink,
        manifest: Manifest,
        unwritable: SinkError | None = None,
    ) -> None:
        self.destination, self.sink, self.manifest = destination, sink, manifest
        self.unwritable = unwritable
        """Why the trace could be opened only for reading, if so. It is then complete."""
        self._reopened = False

    @classmethod
    @contextlib.contextmanager
    def find(cls, destination: Destination) -> Iterator["ExistingTrace | None"]:
        """The trace to resume, if that was asked for and there is one.

        Its lock is released at the end, unless it was reopened.
        """
        stored = _open_stored(destination) if destination.resume else None
        try:
            yield stored
        finally:
            if stored is not None and not stored._reopened:
                stored.sink.close()

    def require_writable(self) -> None:
        """Raise the error that kept the trace from being opened for writing, if there was one."""
        if self.unwritable is not None:
            raise self.unwritable

    @property
    def shard_bytes(self) -> int:
        return largest_shard(self.manifest)

    def refuse(self, differences: list[str]) -> None:
        if not differences:
            return
        shown = "; ".join(differences[:_MOST_DIFFERENCES])
        more = len(differences) - _MOST_DIFFERENCES
        raise ResumeError(
            f"{self.destination.target} holds a different run: {shown}"
            f"{f'; and {more} more' if more > 0 else ''}. Nothing was changed. Undo the "
            "difference to resume it, choose another target, or start again with overwrite=True "
            "(--overwrite) in place of resume."
        )

    def check_schema(self, schema: Schema, plan: WritePlan) -> None:
        """Refuse other variables, shapes, dtypes, labels or constants. Attributes may differ."""
        blueprint = lay_out(schema, plan)
        sampled = {array.group for array in self.manifest.sampled_arrays()}
        added = self.manifest.counts.keys() - sampled
        own = [a for a in self.manifest.layout.arrays if a.role != "state" and a.group not in added]
        self.refuse(_other_arrays(Layout(tuple(own)), blueprint.layout))
        self.refuse(list(dict.fromkeys(self._other_values(blueprint))))

    def require_checkpoint(self) -> None:
        if not self.manifest.checkpoint:
            raise ResumeError(
                f"{self.destination.target} has draws but no checkpoint, as it was copied in "
                "part or while its run went on. Resume the original, or start a new run."
            )

    def load(self, entry: int) -> Any:
        return load_state(self.manifest, entry, self._read)

    def reopen(
        self,
        schema: Schema,
        plan: WritePlan,
        counts: Mapping[str, tuple[int, ...]],
        **changes: Any,
    ) -> WriteSession:
        """Give the trace the schema's length and these counts, and commit it as running."""
        self.require_writable()
        target, old = self.destination.target, self.manifest
        lengths = {
            a.group: a.shape[1] for a in lay_out(schema, plan).layout.arrays if a.role == "draws"
        }
        arrays = tuple(_resized(array, lengths) for array in old.layout.arrays)
        layout = dataclasses.replace(old.layout, arrays=arrays)
        counts, rewinds = _rewound(old, counts)
        with sink_errors(f"resume {target}", "Check that it can be written to."):
            drawn = (a for a in arrays if a.role == "draws" and a.group in lengths)
            left = ((a, 1 - float(np.mean(old.counts[a.group])) / a.shape[1]) for a in drawn)
            check_room(self.destination, left)
            store = WriteSession(self.destination, self.sink, old, plan.shard_bytes)
            store.check_last_shards({group: counts[group] for group in lengths})
            if any(a.role == "draws" and max(old.counts[a.group]) > a.shape[1] for a in arrays):
                store.declare(old.layout)  # committed draws cannot be cut before this commit
                store.commit(counts, status="running", rewinds=rewinds)
            store.declare(layout)
            for array in arrays:
                if array.dims == ("draw",) and array.group in lengths:
                    store.write(range_pieces(array, min(store.committed.counts[array.group])))
            progress = {key: value for key, value in old.progress.items() if key != "reason"}
            changes |= {"layout": layout, "progress": progress, "rewinds": rewinds}
            store.commit(counts, status="running", **changes)
        self._reopened = True
        return store

    def hand_over(self, plan: WritePlan) -> WriteSession:
        """Return the trace unchanged, as a store that its caller must close."""
        self._reopened = True
        return WriteSession(self.destination, self.sink, self.manifest, plan.shard_bytes)

    def _read(self, array: ArraySpec, region: Any) -> Any:
        return read_region(self.sink, self.destination.target, array, region)

    def _other_values(self, blueprint: Blueprint) -> Iterator[str]:
        for array in (a for a in self.manifest.layout.arrays if a.path in blueprint.values):
            given = Piece(array, whole(array.shape), blueprint.values[array.path])
            for _, region, values in shard_pieces(given):
                if not _alike(array, self._read(array, region), values):
                    kind = "labels of" if array.role == "coordinate" else "data in"
                    yield f"the {kind} {array.label!r} differ"


def _open_stored(destination: Destination) -> ExistingTrace | None:
    """Open the trace for writing or, if it is complete and read-only, for reading."""
    try:
        return _find_in_sink(destination, open_sink(destination))
    except SinkError as unwritable:
        if destination.target.scheme is None and not isinstance(unwritable, StalledError):
            with contextlib.suppress(TracekitError, OSError):  # the first error says more
                reader = open_supervised(destination.info, destination.target, writable=False)
                if stored := _find_in_sink(destination, reader):
                    if stored.manifest.status == "complete":
                        return ExistingTrace(destination, reader, stored.manifest, unwritable)
                    reader.close()
        raise


def _find_in_sink(destination: Destination, sink: TraceSink) -> ExistingTrace | None:
    """Return the trace that an open sink holds. If it holds none, close the sink."""
    manifest = None
    try:
        with sink_errors(f"open {destination.target}", "Check that it can be read and written."):
            manifest = sink.manifest()
    finally:
        if manifest is None:
            sink.close()
    return None if manifest is None else ExistingTrace(destination, sink, manifest)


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


def _alike(array: ArraySpec, found: Any, given: Any) -> bool:
    if array.role != "constant" or not found.dtype.kind == given.dtype.kind == "f":
        return bool(np.array_equal(found, given, equal_nan=array.dtype != "str"))
    # Data may come as NumPy's or as JAX's narrower copy, or be computed on other hardware.
    rounding = 8 * float(np.finfo(min(found.dtype, given.dtype)).eps)
    typical = np.abs(found[np.isfinite(found)]).sum(dtype=float) / max(found.size, 1)
    return bool(np.allclose(found, given, rounding, rounding * typical, equal_nan=True))


def _other_arrays(stored: Layout, given: Layout) -> list[str]:
    was, now = ({(a.group, a.label): a for a in layout.arrays} for layout in (stored, given))
    if groups := {group for group, _ in was} ^ {group for group, _ in now}:
        return [f"only one of the two has {listing(sorted(groups))}"]
    differences = []
    # Variables first: a difference in one explains those in its dimensions.
    for roles in (("draws", "constant"), ("coordinate", "range")):
        for key, array in (was | now).items():
            if array.role in roles and _outline(was.get(key)) != _outline(now.get(key)):
                differences.append(
                    f"{key[1]!r} in {key[0]} was {_outline(was.get(key))} "
                    f"and is now {_outline(now.get(key))}"
                )
        if differences:
            break
    return differences


def _outline(array: ArraySpec | None) -> str:
    if array is None:
        return "absent"
    fixed = array.group.startswith(WARMUP_PREFIX)
    sizes = zip(array.dims, array.shape, strict=True)
    axes = ", ".join(dim if dim == "draw" and not fixed else f"{dim}={n}" for dim, n in sizes)
    kind = {"range": "unlabelled", "constant": "data"}.get(array.role, array.dtype)
    return f"{kind} ({axes})"


def _resized(array: ArraySpec, lengths: Mapping[str, int]) -> ArraySpec:
    sizes = zip(array.dims, array.shape, strict=True)
    shape = tuple(lengths.get(array.group, n) if dim == "draw" else n for dim, n in sizes)
    return dataclasses.replace(array, shape=shape)
