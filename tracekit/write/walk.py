"""How `convert` and `verify` go through a whole trace, in units that fit a budget."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tracekit.budget import MIB, Budget, format_size
from tracekit.format import chunks
from tracekit.format.arrays import ArraySpec, Layout, Piece, shard_count
from tracekit.format.checkpoint import saved_pieces
from tracekit.read.source import Source

_UNIT_COPIES = 8  # the unit itself, three copies in each of two sinks, and one for the allocator
_MIN_FOREIGN_UNIT_BYTES = MIB // 2
_MAX_FOREIGN_UNIT_BYTES = 8 * MIB
_MAX_UNIT_BYTES = 16 * MIB
_FEW_SHARDS = 1000  # So few are no trouble, however small they are.
_MERGED_SHARD_BYTES = 1 * MIB  # a full shard under `TraceWriter`'s default budget


class Walk(NamedTuple):
    """The units in which to read a trace, and the layout for a copy of it."""

    units: Sequence[ArraySpec]
    """The source's arrays, each with the shape to read at a time in place of its shards."""
    copy: Layout
    unit_bytes: int
    """The most to read at a time."""


def plan_walk(source: Source, layout: Layout, budget: Budget) -> Walk:
    """Choose the units in which to read these arrays of `source`, or raise a `BudgetError`."""
    reading = max(map(source.reading_bytes, layout.arrays))
    own = {array.path for array in layout.arrays if not source.reading_bytes(array)}
    chunk = max((_chunk_bytes(array) for array in layout.arrays if array.path in own), default=0)
    budget = budget.reserve(reading, "decoding a chunk").reserve(chunks.BOOKKEEPING_BYTES)
    smallest_unit = max(chunk, _MIN_FOREIGN_UNIT_BYTES if reading else 0)
    advice = f"the trace has chunks of {format_size(max(map(_chunk_bytes, layout.arrays)))}"
    budget = budget.reserve(_UNIT_COPIES * smallest_unit, "copying its values").check(advice)
    room, _ = budget.grow(smallest_unit, _UNIT_COPIES)
    units = [(_own_unit if a.path in own else _foreign_unit)(a, room) for a in layout.arrays]
    copies = tuple(unit if unit.path in own else _retiled(unit, room // 4) for unit in units)
    return Walk(units, Layout(copies, layout.attrs), min(room, _MAX_UNIT_BYTES))


def merge_small_shards(walk: Walk) -> Walk:
    """If a copy would have many shards, merge the small ones so that chains share them."""
    if sum(map(shard_count, walk.copy.arrays)) <= _FEW_SHARDS:
        return walk
    goal = min(walk.unit_bytes, _MERGED_SHARD_BYTES)
    units, copies = list(walk.units), list(walk.copy.arrays)
    for i, unit in enumerate(walk.units):
        if unit.role == "draws" and unit.shard_bytes < chunks.LOCKSTEP_SHARD_GOAL * goal:
            units[i] = dataclasses.replace(unit, shards=chunks.grown_across_chains(unit, goal))
            copies[i] = _retiled(units[i], goal)
    return Walk(units, Layout(tuple(copies), walk.copy.attrs), walk.unit_bytes)


def checkpoint_pieces(source: Source) -> Iterator[Piece]:
    """Yield the live states. Raise a `FormatError` if one is damaged, or its slot was reused."""
    for entry in range(len(source.manifest.checkpoint)):
        yield from saved_pieces(source.manifest, entry, source.read_region)


def _chunk_bytes(array: ArraySpec) -> int:
    """Return the size of one of an array's chunks."""
    return math.prod(array.chunks) * array.numpy_dtype.itemsize


def _own_unit(array: ArraySpec, room: int) -> ArraySpec:
    """Read tracekit's own array a shard at a time, or in parts of one if that does not fit."""
    if array.shard_bytes <= room:
        return array
    shards = chunks.shards_of(array.shards, array.chunks, array.numpy_dtype.itemsize, room)
    return dataclasses.replace(array, shards=shards)


def _foreign_unit(array: ArraySpec, room: int) -> ArraySpec:
    """Read a computed array, or another library's, in whole chunks: several, if they are small."""
    items = min(room, _MAX_FOREIGN_UNIT_BYTES) // array.numpy_dtype.itemsize
    shards = chunks.grown(array.shape, array.shards, items, drawn=array.role == "draws")
    return dataclasses.replace(array, shards=shards)


def _retiled(unit: ArraySpec, shard_bytes: int) -> ArraySpec:
    """Return the array with chunks and shards of tracekit's own kind, each within one unit."""
    if unit.role not in ("draws", "constant"):
        return dataclasses.replace(unit, shards=unit.chunks)
    tiles = chunks.tile_within(unit, shard_bytes)
    return dataclasses.replace(unit, chunks=tiles.chunks, shards=tiles.shards)
