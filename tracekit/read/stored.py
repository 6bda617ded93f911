"""One commit of a stored trace, read a shard at a time."""

import contextlib
import itertools
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tracekit.errors import NoTraceError, TargetError
from tracekit.format.arrays import ArraySpec, Region
from tracekit.format.manifest import Manifest
from tracekit.protocol import EditableSink, SinkInfo, TraceSink, as_editable
from tracekit.read.checked import CheckedReader
from tracekit.read.source import ChainOrigin, Positions, Source
from tracekit.registry import sink_errors
from tracekit.supervision import open_reader
from tracekit.target import Target

if TYPE_CHECKING:
    import xarray as xr


class StoredSource(Source):
    """One commit of a stored trace: its manifest, and a sink to read its arrays from.

    The sink is opened again on demand, so lazy arrays can be pickled, and outlive `close`.
    `Source` documents the methods.
    """

    reader_class = CheckedReader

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
            self._sink = open_reader(self.info, self.target)
            self._release = weakref.finalize(self, self._sink.close)
        return self._sink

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
