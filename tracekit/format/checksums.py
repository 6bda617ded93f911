"""The checksum of each chunk, and the table in which a trace keeps them.

A checksum covers a chunk's committed values, its array, its position and the trace's id. A table
that fits one page is part of the manifest. A longer one is an array of bytes in which each page has
two slots, and the manifest holds each page's live slot and checksum.
"""

import dataclasses
import functools
import itertools
import json
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import google_crc32c
import numpy as np

from tracekit.format.arrays import STATE_GROUP, ArraySpec, Layout, Region, whole
from tracekit.format.manifest import Manifest
from tracekit.format.regions import equal_runs

ENTRY = np.dtype("<u4")
PAGE_ENTRIES = 4096
TABLE_PATH = f"{STATE_GROUP}/checksums"
_MIN_ROW_BYTES = 2**14  # A shorter row is quicker to copy than to pass on by itself.

Rows: TypeAlias = tuple[int, ...]
"""How many draws a chunk holds of each of its chains. For any other array, (1,) or (0,)."""


class Covered(NamedTuple):
    """A checksum, and the rows of its chunk that it covers."""

    checksum: int
    rows: Rows


class Chunk(NamedTuple):
    """One chunk of an array."""

    array: ArraySpec
    tile: tuple[int, ...]
    region: Region
    """All of it that lies within the array."""
    number: int
    """Its place among its array's entries. Draws come first, so that a run can be extended."""

    @property
    def has_draws(self) -> bool:
        """Whether it leads with (chain, draw), and so can be partly filled."""
        return self.array.dims[:2] == ("chain", "draw")

    def filled_to(self, rows: int) -> Rows:
        """Return the same number of rows for each of its chains."""
        return (rows,) * (self.region[0].stop - self.region[0].start if self.has_draws else 1)

    def rows_at(self, counts: Sequence[int] | None) -> Rows:
        """Return its rows when the trace's chains have these counts. None stands for all rows."""
        if not self.has_draws:
            return (1,)
        first, height = self.region[1].start, self.region[1].stop - self.region[1].start
        if counts is None:
            return self.filled_to(height)
        if is_level(own := counts[self.region[0]]):
            return self.filled_to(min(max(own[0] - first, 0), height))
        return tuple(min(max(count - first, 0), height) for count in own)

    def parts(self, rows: Rows) -> list[Region]:
        """Return the regions that hold these rows, in order: one for each run of level chains."""
        if not self.has_draws:
            return [self.region] * rows[0]
        chain, draw = self.region[0].start, self.region[1].start
        everything = [(slice(0, len(rows)), rows[0])]
        return [
            (slice(chain + run.start, chain + run.stop), slice(draw, draw + n), *self.region[2:])
            for run, n in (
                everything if is_level(rows) else equal_runs(range(len(rows)), rows.__getitem__)
            )
            if n
        ]

    def checksum(self, trace_id: str, parts: Iterable[np.ndarray]) -> int:
        """Return the checksum of the values in its `parts`."""
        place = f"{trace_id} {self.array.path} {','.join(map(str, self.tile))} "
        return functools.reduce(extended, parts, int(google_crc32c.value(place.encode())))


def is_level(counts: Sequence[int]) -> bool:
    """Return whether all these chains have the same count."""
    return counts.count(counts[0]) == len(counts)


def chunks_in(array: ArraySpec, region: Region) -> Iterator[Chunk]:
    """Yield the chunks that a region touches, in C order."""
    grid, stride = [-(-size // n) for size, n in zip(array.shape, array.chunks, strict=True)], 1
    order, axes = list(range(len(grid))), list[list[tuple[int, slice, int]]]()
    if array.role == "draws":
        order[:2] = 1, 0
    strides = dict.fromkeys(order, 1)
    for axis in reversed(order):
        strides[axis], stride = stride, stride * grid[axis]
    for axis, (span, n, size) in enumerate(zip(region, array.chunks, array.shape, strict=True)):
        tiles = range(span.start // n, -(-span.stop // n)) if span.start < span.stop else ()
        axes.append(
            [(at, slice(at * n, min(at * n + n, size)), at * strides[axis]) for at in tiles]
        )
    for position in itertools.product(*axes):
        tile, spans, numbers = zip(*position, strict=True) if position else ((), (), ())
        yield Chunk(array, tile, spans, sum(numbers))


def overlap(one: Region, other: Region) -> Region:
    """Return what two regions have in common."""
    pairs = zip(one, other, strict=True)
    return tuple([slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs])


def within(inner: Region, outer: Region) -> Region:
    """Return where one region lies among the values of another."""
    pairs = zip(inner, outer, strict=True)
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in pairs)


def extended(checksum: int, values: np.ndarray) -> int:
    """Continue a CRC-32C over more values: little-endian numbers in C order, or labels as JSON."""
    if values.dtype == object:
        text = json.dumps(values.tolist(), separators=(",", ":"))
        return int(google_crc32c.extend(checksum, text.encode()))
    if values.dtype.byteorder == ">" or sys.byteorder == "big":
        values = values.astype(values.dtype.newbyteorder("<"))
    if not values.flags.c_contiguous:
        if values.ndim > 1 and values.nbytes >= len(values) * _MIN_ROW_BYTES:
            return functools.reduce(extended, values, checksum)
        values = values.copy()
    return int(google_crc32c.extend(checksum, values.reshape(-1).view(np.uint8)))


def has_entries(array: ArraySpec) -> bool:
    """Return whether an array's chunks are in the table.

    The values of a range are known, and the manifest itself holds the checksums of state.
    """
    return array.role not in ("range", "state")


def chunk_count(array: ArraySpec) -> int:
    """Return how many chunks the whole array has."""
    return math.prod(-(-size // n) for size, n in zip(array.shape, array.chunks, strict=True))


def committed_counts(manifest: Manifest, array: ArraySpec) -> Sequence[int] | None:
    """Return each chain's committed draws, or None for an array that is committed whole."""
    return manifest.counts[array.group] if array.role == "draws" else None


class TableIndex:
    """Where the entries of a layout's arrays are, and the pages that hold them."""

    def __init__(self, layout: Layout) -> None:
        self.arrays = {array.path: array for array in layout.arrays if has_entries(array)}
        edges = list(itertools.accumulate(map(chunk_count, self.arrays.values()), initial=0))
        self.spans = dict(zip(self.arrays, map(range, edges, edges[1:]), strict=True))
        """The entries of each array, by its path."""
        self.size = edges[-1]
        self.stored_in = table_array(layout)
        """The array of pages, or None if the table is in the manifest."""
        self.page_entries = max(self.size, 1)
        if self.stored_in is not None:
            self.page_entries = self.stored_in.shards[0] // ENTRY.itemsize
        self.page_count = -(-self.size // self.page_entries)

    def locate(self, chunk: Chunk) -> tuple[int, int]:
        """Return the page that has a chunk's entry, and its place there."""
        return divmod(self.spans[chunk.array.path].start + chunk.number, self.page_entries)

    def chunks_of_page(self, page: int) -> Iterator[Chunk]:
        """Yield the chunks that have their entries in one page."""
        for path, span in self.spans.items():
            if span.start // self.page_entries <= page <= (span.stop - 1) // self.page_entries:
                chunks = chunks_in(self.arrays[path], whole(self.arrays[path].shape))
                yield from (chunk for chunk in chunks if self.locate(chunk)[0] == page)

    def slot_region(self, page: int, slot: int) -> Region:
        """Return where one of a page's two slots is in `stored_in`."""
        size = self.page_entries * ENTRY.itemsize
        return (slice((2 * page + slot) * size, (2 * page + slot + 1) * size),)


def table_array(layout: Layout) -> ArraySpec | None:
    """Return the array that holds the table's pages, if there is one."""
    return next((array for array in layout.arrays if array.path == TABLE_PATH), None)


def room_for_table(layout: Layout, present: ArraySpec | None) -> ArraySpec | None:
    """Return the array of pages that a layout needs, if any. It is never shorter than `present`."""
    size = TableIndex(layout).size
    if present is None and size <= PAGE_ENTRIES:
        return None
    page_bytes = present.shards[0] if present else PAGE_ENTRIES * ENTRY.itemsize
    length = 2 * math.ceil(size * ENTRY.itemsize / page_bytes) * page_bytes
    name = TABLE_PATH.partition("/")[2]
    return ArraySpec(
        group=STATE_GROUP,
        name=name,
        dims=(name,),
        shape=(max(length, present.shape[0] if present else 0),),
        dtype="uint8",
        chunks=(page_bytes,),
        shards=(page_bytes,),
        role="state",
        label=name,
    )


def with_table(layout: Layout, table: ArraySpec | None) -> Layout:
    """Return a layout with this array of pages, or with none, in place of its own."""
    if table == table_array(layout):
        return layout
    others = tuple(array for array in layout.arrays if array.path != TABLE_PATH)
    return dataclasses.replace(layout, arrays=(*others, table) if table else others)
