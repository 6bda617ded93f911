"""Keeping the checksums of what a writer appends, until a commit puts them in the table."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from tracekit.format.arrays import ArraySpec, Block, Piece, Region, split_region, whole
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
from tracekit.format.manifest import Checksums, Manifest, Page
from tracekit.format.regions import equal_runs
from tracekit.read.checked import CheckedReader

ReadBack: TypeAlias = Callable[[Chunk, Covered], np.ndarray]
"""Does what `CheckedReader.read_covered` does, also for rows that are not committed."""

_RUN_LENGTH = 128


class Uncommitted:
    """The checksums of the chunks that have rows beyond the last commit. It can be pickled.

    There may be millions, so those whose chains are level take only eight bytes each.
    """

    def __init__(self) -> None:
        self._runs: dict[tuple[str, int], np.ndarray] = {}
        """The checksum and the rows of `_RUN_LENGTH` consecutive chunks of an array."""
        self._ragged: dict[tuple[str, int], Covered] = {}

    def get(self, chunk: Chunk) -> Covered | None:
        """Return what is known of a chunk."""
        run, place = divmod(chunk.number, _RUN_LENGTH)
        if (entries := self._runs.get((chunk.array.path, run))) is not None and entries[place, 1]:
            checksum, rows = entries[place].tolist()
            return Covered(checksum, chunk.filled_to(rows))
        return self._ragged.get((chunk.array.path, chunk.number))

    def put(self, chunk: Chunk, covered: Covered | None) -> None:
        """Replace what is known of a chunk, or with None forget it."""
        path, number = chunk.array.path, chunk.number
        run, place = divmod(number, _RUN_LENGTH)
        self._ragged.pop((path, number), None)
        if covered is not None and is_level(covered.rows):
            self._run(path, run)[place] = covered.checksum, covered.rows[0]
            return
        if (entries := self._runs.get((path, run))) is not None:
            entries[place] = 0
            if not np.count_nonzero(entries):
                del self._runs[path, run]
        if covered is not None:
            self._ragged[path, number] = covered

    def update(self, guest: "Uncommitted") -> None:
        """Take over what a guest has appended."""
        for (path, run), entries in guest._runs.items():
            np.copyto(self._run(path, run), entries, where=entries[:, 1:] > 0)
        for path, number in guest._ragged:
            self._run(path, number // _RUN_LENGTH)[number % _RUN_LENGTH] = 0
        self._ragged |= guest._ragged

    def _run(self, path: str, run: int) -> np.ndarray:
        if (path, run) not in self._runs:
            self._runs[path, run] = np.zeros((_RUN_LENGTH, 2), ENTRY)
        return self._runs[path, run]


class _Step(NamedTuple):
    """A chunk's next rows, and its checksum as far as the values that are still to be added."""

    chunk: Chunk
    so_far: Covered
    rest: np.ndarray | None


class TableWriter:
    """Follows a session's appends, and makes the table for each of its commits.

    Checksums are computed from the values that were appended. Any rows that must be read back are
    checked first, so damage never gets a new checksum.
    """

    def __init__(self, trace_id: str, reader: CheckedReader, read_back: ReadBack) -> None:
        self._id, self._reader, self._read_back = trace_id, reader, read_back
        self.uncommitted = Uncommitted()

    def prepare(self, block: Block) -> Callable[[], None]:
        """Do all that needs the sink as it is before a block is appended.

        Return the function that works out the block's checksums, which needs only the block.
        """
        steps = [
            self._step(chunk, overlap(chunk.region, region), region, values)
            for array, region, values in block
            if has_entries(array)
            for chunk in chunks_in(array, region)
        ]

        def finish() -> None:
            for chunk, (checksum, rows), rest in steps:
                checksum = checksum if rest is None else extended(checksum, rest)
                self.uncommitted.put(chunk, Covered(checksum, rows))

        return finish

    def settle(self, old: Manifest, new: Manifest) -> None:
        """For a guest: make its checksums cover exactly the draws that the writer will commit."""
        for chunk, rows in _changed_chunks(old, new) if new.counts != old.counts else ():
            self.uncommitted.put(chunk, Covered(self._take_checksum(chunk, rows), rows))

    def table_for(self, new: Manifest, write: Callable[[list[Piece]], None]) -> Checksums:
        """Return the table for the next commit. Pages that change are written to spare slots."""
        old, index = self._reader.manifest, TableIndex(new.layout)
        is_moved = (index.spans, index.stored_in) != (
            self._reader.index.spans,
            self._reader.index.stored_in,
        )
        is_new = is_moved or old.checksums is None
        pages = self._moved_pages(index) if is_moved and old.checksums is not None else {}

        def page_to_change(number: int) -> np.ndarray:
            if number not in pages:
                blank = np.zeros(index.page_entries, ENTRY)
                pages[number] = blank if is_new else self._reader.page(number).copy()
            return pages[number]

        for chunk, rows in _changed_chunks(old, new):
            number, place = index.locate(chunk)
            page_to_change(number)[place] = self._take_checksum(chunk, rows)
        if index.stored_in is None:
            return page_to_change(0).tobytes()
        before = dict(enumerate(old.checksums)) if isinstance(old.checksums, tuple) else {}
        after = {} if is_new else dict(before)
        for number, entries in pages.items():
            live, checksum = before.get(number), extended(0, entries)
            if live is None or live.checksum != checksum:
                live = Page(1 - live.slot if live else 0, checksum)
                region = index.slot_region(number, live.slot)
                write([Piece(index.stored_in, region, entries.view(np.uint8))])
            after[number] = live
        return tuple(map(after.get, range(index.page_count)))

    def _held(self, chunk: Chunk) -> Covered:
        """Return the checksum of all the rows that a chunk has, committed or not."""
        return self.uncommitted.get(chunk) or self._reader.committed(chunk)

    def _step(self, chunk: Chunk, shared: Region, region: Region, values: np.ndarray) -> _Step:
        """Plan a chunk's next checksum. It gets the `shared` part of these values of a `region`."""
        part = np.asarray(values[within(shared, region) or ...], chunk.array.numpy_dtype)
        if shared == chunk.region:
            return _Step(chunk, Covered(chunk.checksum(self._id, ()), chunk.rows_at(None)), part)
        (chains, draws, *_), held = within(shared, chunk.region), self._held(chunk)
        assert chunk.has_draws, "only draws are written to a part of a chunk"
        assert shared[2:] == chunk.region[2:], "a draw fills a chunk's width"
        assert draws.start <= min(held.rows[chains]), "draws are appended without a gap"
        rows = (*held.rows[: chains.start], *[draws.stop] * len(part), *held.rows[chains.stop :])
        if not any(held.rows):
            return _Step(chunk, Covered(chunk.checksum(self._id, ()), rows), part)
        first, *later = held.rows[chains.start :]
        if first == draws.start and not any(later):  # These come last in the checksum's order.
            return _Step(chunk, Covered(held.checksum, rows), part)
        stored = self._read_back(chunk, held)
        merged = np.empty((len(rows), max(*rows, stored.shape[1]), *part.shape[2:]), part.dtype)
        merged[:, : stored.shape[1]] = stored
        merged[chains, draws] = part
        return _Step(chunk, Covered(self._checksum_of(chunk, merged, rows), rows), None)

    def _take_checksum(self, chunk: Chunk, rows: Rows) -> int:
        """Return the checksum of a chunk's first rows, and forget the chunk if it has no others.

        A commit may lag behind the appends. One that fails ends the session.
        """
        if not any(rows):
            return 0
        if (held := self._held(chunk)).rows == rows:
            self.uncommitted.put(chunk, None)
            return held.checksum
        assert all(map(int.__le__, map(int, rows), held.rows)), "only appended rows are committed"
        return self._checksum_of(chunk, self._read_back(chunk, held), rows)

    def _checksum_of(self, chunk: Chunk, values: np.ndarray, rows: Rows) -> int:
        parts = (values[within(part, chunk.region)] for part in chunk.parts(rows))
        return chunk.checksum(self._id, parts)

    def _moved_pages(self, index: TableIndex) -> dict[int, np.ndarray]:
        """Return the committed entries in the pages of a layout with other arrays or lengths."""
        old, pages = self._reader.index, dict[int, np.ndarray]()
        for path in (path for path in index.spans if path in old.spans):
            was, now = old.spans[path], index.spans[path]
            kept = slice(was.start, was.start + min(len(was), len(now)))
            for source in split_region((kept,), (old.page_entries,)):
                entries = self._reader.page(source.tile[0])[source.in_tile]
                first = now.start + source.in_region[0].start
                span = slice(first, first + len(entries) * bool(entries.any()))
                for (number,), _, in_page, in_entries in split_region(
                    (span,), (index.page_entries,)
                ):
                    page = pages.setdefault(number, np.zeros(index.page_entries, ENTRY))
                    page[in_page] = entries[in_entries]
        return pages


def last_chunks(array: ArraySpec, counts: Sequence[int]) -> Iterator[Chunk]:
    """Yield the chunks in which chains end part of the way, and which appending will rewrite."""
    for chains, count in equal_runs(range(len(counts)), counts.__getitem__):
        if count % array.chunks[1]:
            yield from chunks_in(array, (chains, slice(count - 1, count), *whole(array.shape[2:])))


def _changed_chunks(old: Manifest, new: Manifest) -> Iterator[tuple[Chunk, Rows]]:
    """Yield each chunk whose entry a commit changes, with the rows that it will cover."""
    known = {a.path for a in old.layout.arrays} if old.checksums is not None else set()
    changes: dict[tuple[str, int, bool], list[tuple[slice, slice]]] = {}
    for array in filter(has_entries, new.layout.arrays):
        counts, is_known = committed_counts(new, array), array.path in known
        if counts is None:
            regions = [] if is_known else [whole(array.shape)]
        else:
            if (key := (array.group, array.chunks[0], is_known)) not in changes:
                before = old.counts if is_known else {}
                changes[key] = list(_changed_draws(before, array, counts))
            regions = [
                (
                    chains,
                    slice(draws.start, min(draws.stop, array.shape[1])),
                    *whole(array.shape[2:]),
                )
                for chains, draws in changes[key]
            ]
        for region in regions:
            for chunk in chunks_in(array, region):
                yield chunk, chunk.rows_at(counts)


def _changed_draws(
    old: Mapping[str, Sequence[int]], array: ArraySpec, counts: Sequence[int]
) -> Iterator[tuple[slice, slice]]:
    """For the chains of each chunk, yield the draws that lie between the old and the new counts."""
    before, width = old.get(array.group, (0,) * len(counts)), array.chunks[0]
    for first in range(0, len(counts), width):
        chains = slice(first, min(first + width, len(counts)))
        pairs = set(zip(before[chains], counts[chains], strict=True))
        if ends := [count for pair in pairs if pair[0] != pair[1] for count in pair]:
            yield chains, slice(min(ends), max(ends))
