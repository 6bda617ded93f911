"""Reading from a sink, so that what is returned is what was committed. Every read passes here."""

import contextlib
import math
from collections.abc import Iterator

import numpy as np

from tracekit.errors import DAMAGE_ADVICE, DamageError, FormatError, TargetError, TracekitError
from tracekit.format.arrays import ArraySpec, Region, region_shape, region_size
from tracekit.format.checksums import (
    ENTRY,
    Chunk,
    Covered,
    Rows,
    TableIndex,
    chunks_in,
    committed_counts,
    extended,
    has_entries,
    is_level,
    overlap,
    within,
)
from tracekit.format.manifest import Manifest, Page
from tracekit.protocol import TraceSink, checked_by_tracekit
from tracekit.target import Target
from tracekit.validation import describe
from tracekit.waiting import preserve_interrupts

_MAX_CACHED_PAGES = 16
_SPARE_CHUNKS = 2  # One read may take this much more than was asked for.


class CheckedReader:
    """Reads committed values, and raises `DamageError` unless they match their checksums.

    A writer reuses the slots of the table's pages, so an old commit's table may be gone. The reader
    then moves on to the latest commit, which covers the same values and more.
    """

    def __init__(self, sink: TraceSink, target: Target, manifest: Manifest) -> None:
        self._sink, self._target = sink, target
        self._pages: dict[tuple[int, Page], np.ndarray] = {}
        self.move_to(manifest)

    def move_to(self, manifest: Manifest) -> None:
        """Check against this commit from now on."""
        self.manifest, self.index = manifest, TableIndex(manifest.layout)

    def read(self, array: ArraySpec, region: Region) -> np.ndarray:
        """Read a committed region within one shard."""
        with naming_damage(self._target, array, region):
            if self.manifest.checksums is not None and has_entries(array):
                with checked_by_tracekit():
                    return self._read_chunks(array, region)
            values = self._read_unchecked(array, region)
            if array.role == "range" and not np.array_equal(values, np.r_[region]):
                raise OSError("its values are not 0, 1, 2 and so on")
            return values

    def committed(self, chunk: Chunk) -> Covered:
        """Return the checksum of a chunk's committed rows. Without a table, it is computed."""
        with naming_damage(self._target, chunk.array, chunk.region):
            while True:
                if chunk.array.path not in self.index.arrays:
                    return Covered(0, chunk.filled_to(0))
                rows = chunk.rows_at(committed_counts(self.manifest, chunk.array))
                if not any(rows):
                    return Covered(0, rows)
                if self.manifest.checksums is None:
                    values = self._read_parts(chunk, rows)
                    return Covered(chunk.checksum(self.manifest.id, values), rows)
                with contextlib.suppress(_Outdated):
                    return Covered(self._entry(chunk), rows)

    def read_covered(self, chunk: Chunk, covered: Covered) -> np.ndarray:
        """Return a chunk's values up to its longest chain. Only the covered rows mean anything."""
        with naming_damage(self._target, chunk.array, chunk.region):
            return self._read_covered(chunk, covered)

    def page(self, number: int) -> np.ndarray:
        """Return the entries of one page of the table."""
        table = self.manifest.checksums
        assert table is not None
        if isinstance(table, bytes):
            return np.frombuffer(table, ENTRY)
        if (page := table[number]) is None:
            return np.zeros(self.index.page_entries, ENTRY)
        entries = self._pages.pop((number, page), None)
        self._pages[number, page] = entries = (
            self._load(number, page) if entries is None else entries
        )
        if len(self._pages) > _MAX_CACHED_PAGES:
            del self._pages[next(iter(self._pages))]
        return entries

    def _load(self, number: int, page: Page) -> np.ndarray:
        try:
            entries = self._read_slot(number, page.slot)
            if extended(0, entries) != page.checksum:
                raise OSError("it is not the one that was committed")
        except Exception as error:
            if not _may_be_damage(error):
                raise
            raise OSError(
                f"page {number} of the trace's checksums is damaged ({describe(error)})"
            ) from error
        return entries

    def _read_slot(self, number: int, slot: int) -> np.ndarray:
        assert self.index.stored_in is not None
        data = self._read_unchecked(self.index.stored_in, self.index.slot_region(number, slot))
        return np.ascontiguousarray(data).view(ENTRY)

    def _entry(self, chunk: Chunk) -> int:
        """Look a chunk up, or move to a later commit and raise `_Outdated`."""
        number, place = self.index.locate(chunk)
        try:
            return int(self.page(number)[place])
        except OSError:
            latest, table = self._latest(), self.manifest.checksums
            assert table is not None
            if (latest.checksums or table)[number : number + 1] == table[number : number + 1]:
                raise
        self.move_to(latest)
        raise _Outdated

    def _latest(self) -> Manifest:
        """Return the stored manifest if it is a later commit of this trace, or else our own."""
        stored = self._sink.manifest()
        if stored and stored.id == self.manifest.id and stored.serial > self.manifest.serial:
            return stored
        return self.manifest

    def _read_chunks(self, array: ArraySpec, region: Region) -> np.ndarray:
        has_failed = False
        while True:
            if (present := self.index.arrays.get(array.path)) is None:
                raise TargetError(f"{self._target} has changed since it was opened. Open it again.")
            try:
                return self._read_at_commit(present, region)
            except _Outdated:
                continue
            except OSError:
                # A writer may have replaced the shard meanwhile, or taken its later rows back.
                if (latest := self._latest()).rewinds != self.manifest.rewinds:
                    self.move_to(latest)
                elif has_failed:
                    raise
                has_failed = True

    def _read_at_commit(self, array: ArraySpec, region: Region) -> np.ndarray:
        """Read whole chunks: all at once if that takes little more memory, or else one by one."""
        counts, chunks = committed_counts(self.manifest, array), list(chunks_in(array, region))
        if not chunks:
            return np.empty(region_shape(region), array.numpy_dtype)
        if counts is not None and region[1].stop > min(counts[region[0]]):
            raise OSError("the trace no longer has these draws")
        covered = [Covered(self._entry(chunk), chunk.rows_at(counts)) for chunk in chunks]
        corners = zip(chunks[0].region, chunks[-1].region, strict=True)
        around = tuple(slice(first.start, last.stop) for first, last in corners)
        is_box = counts is None or is_level(counts[around[0]])
        if counts is not None:
            draws = slice(around[1].start, min(around[1].stop, counts[around[0].start]))
            around = (around[0], draws, *around[2:])
        is_small = region_size(around) <= region_size(region) + _SPARE_CHUNKS * math.prod(
            array.chunks
        )
        if is_box and (is_small or self._target.scheme):  # At a URL, requests cost more.
            values = self._read_unchecked(array, around)
            for chunk, (checksum, rows) in zip(chunks, covered, strict=True):
                parts = [values[within(part, around) or ...] for part in chunk.parts(rows)]
                self._require(chunk, parts, checksum)
            return values if around == region else values[within(region, around)].copy()
        result = np.empty(region_shape(region), array.numpy_dtype)
        for chunk, expected in zip(chunks, covered, strict=True):
            shared = overlap(chunk.region, region)
            values = self._read_covered(chunk, expected)
            result[within(shared, region)] = values[within(shared, chunk.region)]
        return result

    def _read_covered(self, chunk: Chunk, covered: Covered) -> np.ndarray:
        parts = self._read_parts(chunk, covered.rows)
        self._require(chunk, parts, covered.checksum)
        if parts and is_level(covered.rows):
            return parts[0]
        shape = len(covered.rows), max(covered.rows), *region_shape(chunk.region[2:])
        values = np.empty(shape, chunk.array.numpy_dtype)
        for region, part in zip(chunk.parts(covered.rows), parts, strict=True):
            values[within(region, chunk.region)] = part
        return values

    def _read_parts(self, chunk: Chunk, rows: Rows) -> list[np.ndarray]:
        return [self._read_unchecked(chunk.array, part) for part in chunk.parts(rows)]

    def _require(self, chunk: Chunk, parts: list[np.ndarray], checksum: int) -> None:
        if chunk.checksum(self.manifest.id, parts) != checksum:
            raise OSError("a chunk fails its checksum, so it is not the one that was stored there")

    def _read_unchecked(self, array: ArraySpec, region: Region) -> np.ndarray:
        values = np.asarray(self._sink.read(array, region), array.numpy_dtype)
        if values.shape != region_shape(region):
            raise OSError(f"the sink returned the shape {values.shape}")
        return values


class SalvagingReader(CheckedReader):
    """A reader that computes a damaged page of the table again, from the chunks that it covers."""

    def _load(self, number: int, page: Page) -> np.ndarray:
        with contextlib.suppress(OSError):
            return super()._load(number, page)
        entries = np.zeros(self.index.page_entries, ENTRY)
        with contextlib.suppress(DamageError):
            for chunk in self.index.chunks_of_page(number):
                rows = chunk.rows_at(committed_counts(self.manifest, chunk.array))
                with naming_damage(self._target, chunk.array, chunk.region):
                    if parts := self._read_parts(chunk, rows):
                        entries[self.index.locate(chunk)[1]] = chunk.checksum(
                            self.manifest.id, parts
                        )
            if extended(0, entries) == page.checksum:
                return entries
        # A chunk is damaged too. An entry is bound to its position, so those that are left serve.
        for slot in (page.slot, 1 - page.slot):
            with contextlib.suppress(DamageError), naming_damage(self._target):
                return self._read_slot(number, slot)
        return np.zeros(self.index.page_entries, ENTRY)


class _Outdated(Exception):
    """The reader has moved to a later commit, and must start the read again."""


@contextlib.contextmanager
def naming_damage(
    target: Target, array: ArraySpec | None = None, region: Region = ()
) -> Iterator[None]:
    """Turn a failed read into an error that names the chains and draws, or else the checksums."""
    try:
        with preserve_interrupts():
            yield
    except Exception as error:
        if not _may_be_damage(error):
            raise
        what = "the checksums"
        if array is not None:
            what = (
                "the checkpoint" if array.role == "state" else f"{array.label!r} of {array.group}"
            )
            for dim, span in zip(array.dims, region, strict=True):
                what += f", {dim}s {span.start} to {span.stop - 1}" * (dim in ("chain", "draw"))
        raise DamageError(
            f"Could not read {what} in {target}: {describe(error)}. {DAMAGE_ADVICE}"
        ) from error


def _may_be_damage(error: Exception) -> bool:
    """Return False for those of tracekit's errors that already name another cause."""
    return isinstance(error, FormatError) or not isinstance(error, TracekitError)
