"""What `convert` and `verify` share: units that fit a budget, and the checkpoint."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tracekit.budget import MIB, budget_too_small, format_size
from tracekit.format.arrays import ArraySpec, Layout, Piece, shard_count
from tracekit.format.checkpoint import saved_pieces
from tracekit.format.chunks import grown, grown_across_chains, shards_of, tile_within
from tracekit.read.source import Source

_COPIES = 8  # a unit, three copies in each of two sinks, and one for the allocator
_BOOKKEEPING = 1 * MIB
_LEAST_UNIT, _LARGEST_UNIT = MIB // 2, 16 * MIB
_FEW_SHARDS = 1000
_MERGED_SHARD_BYTES = 1 * MIB  # a full shard under `TraceWriter`'s default budget


class Walk(NamedTuple):
    """The source's arrays, with shards of the size to read; and as a copy should store them."""

    units: Sequence[ArraySpec]
    copy: Layout
    unit_bytes: int
    """The most to read at a time."""


def plan_walk(source: Source, layout: Layout, budget: int) -> Walk:
    """Choose the units in which to read these arrays of `source`, and to copy them."""
    reading = max(map(source.reading_bytes, layout.arrays))
    chunk = max(math.prod(array.chunks) * array.numpy_dtype.itemsize for array in layout.arrays)
    least = _LEAST_UNIT if reading else chunk
    room = (budget - reading - _BOOKKEEPING) // _COPIES
    if room < least:
        why = f"the trace has chunks of {format_size(chunk)}"
        raise budget_too_small(budget, reading + _COPIES * least + _BOOKKEEPING, why)
    units = tuple((_larger if reading else _smaller)(array, room) for array in layout.arrays)
    copies = tuple(_retiled(array, room) for array in units) if reading else units
    return Walk(units, Layout(copies, layout.attrs), min(room, _LARGEST_UNIT))


def merge_small_shards(walk: Walk) -> Walk:
    """If a copy would have many shards, merge the small ones so that chains share them."""
    if sum(map(shard_count, walk.copy.arrays)) <= _FEW_SHARDS:
        return walk
    goal = min(walk.unit_bytes, _MERGED_SHARD_BYTES)
    units, copies = list(walk.units), list(walk.copy.arrays)
    for i, unit in enumerate(walk.units):
        if unit.role == "draws" and unit.shard_bytes < goal / 3:
            units[i] = dataclasses.replace(unit, shards=grown_across_chains(unit, goal))
            chunks, shards = tile_within(units[i], goal)
            copies[i] = dataclasses.replace(unit, chunks=chunks, shards=shards)
    return Walk(units, Layout(tuple(copies), walk.copy.attrs), walk.unit_bytes)


def _smaller(array: ArraySpec, room: int) -> ArraySpec:
    if array.shard_bytes <= room:
        return array
    shards = shards_of(array.shards, array.chunks, array.numpy_dtype.itemsize, room)
    return dataclasses.replace(array, shards=shards)


def _larger(array: ArraySpec, room: int) -> ArraySpec:
    """Another library's chunks may hold few draws. However large they are, each is read once."""
    items = min(room, _LARGEST_UNIT) // array.numpy_dtype.itemsize
    shards = grown(array.shape, array.shards, items, drawn=array.role == "draws")
    return dataclasses.replace(array, shards=shards)


def _retiled(array: ArraySpec, room: int) -> ArraySpec:
    if array.role not in ("draws", "constant"):
        return dataclasses.replace(array, shards=array.chunks)
    chunks, shards = tile_within(array, room // 4)
    return dataclasses.replace(array, chunks=chunks, shards=shards)


def checkpoint_pieces(source: Source) -> Iterator[Piece]:
    """Raises `FormatError` for damage, and also if a writer has since reused a slot."""
    for entry in range(len(source.manifest.checkpoint)):
        yield from saved_pieces(source.manifest, entry, source.read_region)
