"""Where a trace's values come from: one commit of a store, or a view of other sources."""

import abc
import contextlib
import functools
import itertools
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

from tracekit.errors import NoTraceError, TargetError, warn
from tracekit.format.arrays import STAND_IN, STATE_GROUP, ArraySpec, Region, whole
from tracekit.format.manifest import Manifest
from tracekit.protocol import EditableSink, SinkInfo, TraceSink, as_editable
from tracekit.read.checked import CheckedReader
from tracekit.registry import sink_errors
from tracekit.supervision import open_reader
from tracekit.target import Target
from tracekit.validation import listing

Positions: TypeAlias = range | np.ndarray
"""The indexes to read along one axis."""


if TYPE_CHECKING:
    import xarray as xr


class ChainOrigin(NamedTuple):
    """The store that holds a chain, and the chain's number there."""

    store: "StoredSource"
    chain: int


class Source(abc.ABC):
    """A manifest, and the means to read the arrays that it lists. It can be pickled.

    All that reads a trace does so through this interface, and so works on any view.
    """

    manifest: Manifest
    target: Target
    """The location to name in a message. For a view, it is that of its first store."""
    is_foreign = False

    def __deepcopy__(self, memo: object) -> "Source":
        return self

    @functools.cached_property
    def groups(self) -> dict[str, str]:
        """For each group that a user sees, its name in the manifest. That may be a stand-in's."""
        listed = self.manifest.layout.groups
        hidden = (STATE_GROUP, "posterior") if self.manifest.has_only_a_prior else (STATE_GROUP,)
        return {
            name: group
            for group in listed
            if group not in hidden
            and ((name := group.removeprefix(STAND_IN)) == group or name not in listed)
        }

    @property
    def chain_numbers(self) -> Sequence[int]:
        """The numbers by which messages name the chains."""
        return range(len(self.manifest.counts["posterior"]))

    @property
    @abc.abstractmethod
    def chain_origins(self) -> Sequence[ChainOrigin]:
        """Where each chain is stored."""

    @property
    @abc.abstractmethod
    def stores(self) -> Sequence["StoredSource"]:
        """The stores that this source reads."""

    @abc.abstractmethod
    def at_commits(self, newer: Mapping[str, Manifest]) -> "Source":
        """Return the same source over newer commits of its stores, given by their manifests' id."""

    @abc.abstractmethod
    def read(self, array: ArraySpec, positions: Sequence[Positions]) -> np.ndarray:
        """Read the values at every combination of `positions`."""

    def read_region(self, array: ArraySpec, region: Region) -> np.ndarray:
        """Read a region that lies within one shard."""
        return self.read(array, [range(axis.start, axis.stop) for axis in region])

    def read_all(self, array: ArraySpec) -> np.ndarray:
        """Read the whole of a small array, such as a coordinate."""
        return self.read(array, [range(axis.stop) for axis in whole(array.shape)])

    def reading_bytes(self, array: ArraySpec) -> int:
        """Return the memory that reading takes, beyond a few chunks of tracekit's own size."""
        return 0

    def draws_cut_off(self, array: ArraySpec) -> int:
        """Return how many draws a view has cut from the start, which shifts the shards' edges."""
        return 0

    @abc.abstractmethod
    def check_unchanged(self, *groups: str) -> None:
        """Raise if the trace, or what was opened of these groups, has been replaced since."""

    def has_newer_commit(self) -> bool:
        """Return whether a stored manifest has changed since this source was opened."""
        return any(store.has_newer_commit() for store in self.stores)

    @abc.abstractmethod
    def close(self) -> None:
        """Release the stores' files until the next read."""

    @abc.abstractmethod
    def added_groups(self) -> list[str]:
        """List the groups that other programs have added."""

    @abc.abstractmethod
    def added_attrs(self, group: str) -> dict[str, dict[str, object]]:
        """Read the attributes that were added to a group, under "", and to its arrays."""

    def new_attrs(self, group: str) -> dict[str, dict[str, object]]:
        """Return `added_attrs` without those that tracekit wrote, as a change may be damage."""
        layout, found = self.manifest.layout, self.added_attrs(group)
        own = {array.name: array.attrs for array in layout.arrays if array.group == group}
        own[""] = layout.attrs
        if changed := [key for name in found for key in found[name] if key in own.get(name, ())]:
            warn(
                f"The attribute {listing(changed)} of {self.target} was changed after tracekit "
                "stored it, and the stored value is shown. Give a new value a new name."
            )
        return {
            name: {key: value for key, value in attrs.items() if key not in own.get(name, ())}
            for name, attrs in found.items()
        }

    @abc.abstractmethod
    def added_variables(self, group: str) -> "xr.Dataset | None":
        """Open the variables that were added to a group."""


def as_range(positions: np.ndarray) -> Positions:
    """Return consecutive positions as a range, which is quicker to read, and others as they are."""
    if len(positions) and (np.diff(positions) == 1).all():
        return range(int(positions[0]), int(positions[-1]) + 1)
    return positions


def among(chosen: Positions, positions: Positions) -> Positions:
    """Return `chosen[positions]`. A range is taken to continue past its end."""
    if not isinstance(chosen, range):
        return as_range(chosen[np.asarray(positions, np.intp)])
    if not isinstance(positions, range):
        return as_range(chosen.start + chosen.step * np.asarray(positions, np.intp))
    start, stop = (chosen.start + chosen.step * at for at in (positions.start, positions.stop))
    return range(start, stop, chosen.step * positions.step)


class StoredSource(Source):
    """One commit of a stored trace: its manifest, and a sink to read its arrays from.

    The sink is opened again on demand, so lazy arrays can be pickled, and outlive `close`.
    `Source` documents the methods.
    """

    reader_class = CheckedReader
    is_in_memory = False
    """Whether it is a DataTree that the user has passed, and so has no location."""

    def __init__(self, info: SinkInfo, target: Target, manifest: Manifest | None = None) -> None:
        self.info = info
        self.target = target
        self._lock = threading.RLock()
        self._sink: TraceSink | None = None
        self._reader: CheckedReader | None = None
        manifest = manifest or self._stored_manifest()
        if manifest is None:
            self.close()
            raise NoTraceError(f"There is no trace at {target}. Check the path.")
        self.manifest = manifest

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.info, self.target, self.manifest)

    @property
    def chain_origins(self) -> list[ChainOrigin]:
        return [ChainOrigin(self, chain) for chain in self.chain_numbers]

    @property
    def stores(self) -> list["StoredSource"]:
        return [self]

    def at_commits(self, newer: Mapping[str, Manifest]) -> Source:
        manifest = newer.get(self.manifest.id)
        return self if manifest is None else StoredSource(self.info, self.target, manifest)

    def close(self) -> None:
        with self._lock:
            if self._sink is not None:
                self._sink = self._reader = None
                self._release()

    def read(self, array: ArraySpec, positions: Sequence[Positions]) -> np.ndarray:
        """It holds at most one shard more than the result."""
        result = np.empty([len(axis) for axis in positions], array.numpy_dtype)
        if not result.size:
            return result
        reads = list(map(_plan_reads, positions, array.chunks, array.shards))
        with self._lock:
            self.check_unchanged(array.group)
            if all(len(axis) == 1 and axis[0].keep is None for axis in reads):  # needs no copy
                region = tuple(axis[0].stored for axis in reads)
                return np.require(self.read_region(array, region), result.dtype, ["C", "W"])
            for parts in itertools.product(*reads):
                values = self.read_region(array, tuple(part.stored for part in parts))
                for axis, part in enumerate(parts):
                    if part.keep is not None:
                        values = values.take(part.keep, axis)
                result[_outer_index([part.in_result for part in parts])] = values
        return result

    def _open_sink(self) -> TraceSink:
        if self._sink is None:
            self._sink = self._new_sink()
            self._release = weakref.finalize(self, self._sink.close)
        return self._sink

    def _new_sink(self) -> TraceSink:
        return open_reader(self.info, self.target)

    def _stored_manifest(self) -> Manifest | None:
        with sink_errors(f"open {self.target}", "Check that it is a trace and can be read."):
            return self._open_sink().manifest()

    def check_unchanged(self, *groups: str) -> None:
        stored = self._stored_manifest()
        if (stored is None or stored.id != self.manifest.id) and self.target.replaces:
            with self._lock:  # It may have taken the place that it was written for.
                self.close()
                self.target = self.target.replaces or self.target
            stored = self._stored_manifest()
        if stored is None or stored.id != self.manifest.id:
            raise TargetError(
                f"The trace at {self.target} was removed or overwritten after it was opened. "
                "Open it again, and give each run its own target to keep both."
            )
        for group in groups:
            if stored.derived.get(group) != self.manifest.derived.get(group):
                raise TargetError(
                    f"{group} in {self.target} was computed anew. Open the trace again."
                )
            for rewind in stored.rewinds[len(self.manifest.rewinds) :]:
                if group in rewind and rewind[group] < max(self.manifest.counts.get(group, [0])):
                    raise TargetError(
                        f"A writer has resumed {self.target} from an earlier state, and taken back "
                        f"the draws of {group} from {rewind[group]:,} on. Open the trace again."
                    )

    def added_groups(self) -> list[str]:
        with self._reading_additions("the trace") as sink:
            return sink.added_groups() if sink else []

    def added_attrs(self, group: str) -> dict[str, dict[str, object]]:
        with self._reading_additions(repr(group or "/")) as sink:
            return sink.added_attrs(group) if sink else {}

    def added_variables(self, group: str) -> "xr.Dataset | None":
        with self._reading_additions(repr(group or "/")) as sink:
            return sink.added_variables(group) if sink else None

    @contextlib.contextmanager
    def _reading_additions(self, what: str) -> Iterator[EditableSink | None]:
        """Yield the sink, or None if it keeps no additions or the trace has been replaced."""
        if not self.info.keeps_additions:
            yield None
            return
        doing = f"read what was added to {what} in {self.target}"
        with self._lock, sink_errors(doing, "Check it with xarray."):
            try:
                self.check_unchanged()
            except TargetError:
                yield None
            else:
                yield as_editable(self.info, self._open_sink())

    def read_region(self, array: ArraySpec, region: Region) -> np.ndarray:
        with self._lock:
            if self._reader is None:
                self._reader = self.reader_class(self._open_sink(), self.target, self.manifest)
            return self._reader.read(array, region)

    def has_newer_commit(self) -> bool:
        return self._stored_manifest() != self.manifest


class _AxisRead(NamedTuple):
    """One read along one axis: the stored span, which of it to keep, and where that goes."""

    stored: slice
    keep: np.ndarray | None
    in_result: slice | np.ndarray


def _plan_reads(positions: Positions, chunk: int, shard: int) -> list[_AxisRead]:
    """Split one axis into reads: a shard at a time for a range, else a chunk at a time."""
    if isinstance(positions, range) and positions.step == 1:
        first, stop = positions.start, positions.stop
        edges = [first, *range(first - first % shard + shard, stop, shard), stop]
        return [
            _AxisRead(slice(a, b), None, slice(a - first, b - first))
            for a, b in itertools.pairwise(edges)
        ]
    wanted = np.asarray(positions)
    order = np.argsort(wanted, kind="stable")
    reads = []
    for place in np.split(order, np.flatnonzero(np.diff(wanted[order] // chunk)) + 1):
        low, high = int(wanted[place[0]]), int(wanted[place[-1]])
        reads.append(_AxisRead(slice(low, high + 1), wanted[place] - low, place))
    return reads


def _outer_index(places: list[slice | np.ndarray]) -> tuple[slice | np.ndarray, ...]:
    """Return the index that selects every combination of these places."""
    if all(isinstance(place, slice) for place in places):
        return tuple(places)
    return np.ix_(*(np.arange(p.start, p.stop) if isinstance(p, slice) else p for p in places))
