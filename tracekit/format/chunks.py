"""How a memory budget is shared out, and the shards and chunks that follow from it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tracekit.budget import KIB, MIB, budget_too_small, format_size
from tracekit.format.arrays import ArraySpec
from tracekit.schema import Schema, Variable

# Beyond these sizes writing is no faster, so a larger budget goes unused.
_LARGEST_ROW = 16 * MIB
_LARGEST_SHARD = 8 * MIB
_LARGEST_CHUNK = 512 * KIB
_SMALLEST_SHARD = 128 * KIB

_SINK_COPIES = 4  # the protocol allows a sink 3 copies of a shard; one more is for the allocator
_BOOKKEEPING = 1 * MIB

Shape = tuple[int, ...]
Tiles = tuple[Shape, Shape]
"""Chunks, and shards."""


@dataclass(frozen=True)
class WritePattern:
    """How draws reach the writer, which decides how tall a shard can be."""

    active: int
    """How many chains are part of the way through at one time."""
    lockstep: int = 1
    """How many chains always arrive together, and so can share a shard."""


@dataclass(frozen=True)
class WritePlan:
    arrival: WritePattern
    shard_bytes: int
    """The most that a sink is handed at once."""
    row_bytes: int
    """The size to aim at for a row: one shard's height of every variable, in all active chains."""
    queue_bytes: int
    """The most that may be gathered, queued or being written."""


def draw_bytes(schema: Schema) -> int:
    """One draw of one chain."""
    return sum(variable.nbytes for variable in schema.variables if variable.value is None)


def smallest_budget(schema: Schema, arrival: WritePattern, stored_shard: int = 0) -> int:
    """`stored_shard` is the size of the shards that the trace already has, if it is resumed."""
    shard = max(stored_shard, _SMALLEST_SHARD)
    return arrival.lockstep * draw_bytes(schema) + _SINK_COPIES * shard + _BOOKKEEPING


def about_stored_shards(stored_shard: int) -> str:
    if stored_shard <= _SMALLEST_SHARD:
        return ""
    return f", in shards of {format_size(stored_shard)} (convert makes them fit its own budget)"


def plan_writes(
    schema: Schema, budget: int, arrival: WritePattern, stored_shard: int = 0
) -> WritePlan:
    smallest = smallest_budget(schema, arrival, stored_shard)
    if budget < smallest:
        why = f"one draw takes {format_size(draw_bytes(schema))}"
        raise budget_too_small(budget, smallest, why + about_stored_shards(stored_shard))
    affordable = _SMALLEST_SHARD + (budget - smallest) // _SINK_COPIES
    # A small part, so that the run can be resumed under an eighth of this budget.
    shard = max(min(budget // 64, _LARGEST_SHARD, affordable), _SMALLEST_SHARD, stored_shard)
    queue = budget - _SINK_COPIES * shard - _BOOKKEEPING
    # One row fills while another is written; the last third is for the allocator.
    return WritePlan(arrival, shard, min(queue // 3, _LARGEST_ROW), queue)


def shard_heights(variables: Sequence[Variable], plan: WritePlan) -> list[int]:
    """How many draws a shard of each variable holds.

    For a row of a given size, heights in proportion to 1/sqrt(size) make the fewest shards.
    """
    sizes = [max(variable.nbytes, 1) for variable in variables]
    spare = max(plan.row_bytes // plan.arrival.active - sum(sizes), 0)
    scale = spare / sum(map(math.sqrt, sizes))
    return [1 + int(scale / math.sqrt(size)) for size in sizes]


def tile_draws(variable: Variable, draws: int, height: int, plan: WritePlan) -> Tiles:
    """Chunks and shards for (chain, draw, ...).

    A chunk is as tall as its shard and narrow, so one scalar's series reads little else.
    """
    itemsize = variable.dtype.itemsize
    height = _even_part(draws, min(height, _chunk_bytes(plan) // itemsize))
    chunks, shards = tile_constant((*variable.shape, plan.arrival.lockstep, height), itemsize, plan)
    # Chains that do not arrive together never share a shard, so they may be written from apart.
    chunk = _divisor(plan.arrival.lockstep, chunks[-2])
    shard = chunk * _divisor(plan.arrival.lockstep // chunk, shards[-2] // chunk)
    return (chunk, chunks[-1], *chunks[:-2]), (shard, shards[-1], *shards[:-2])


def tile_constant(shape: Shape, itemsize: int, plan: WritePlan) -> Tiles:
    """Chunks and shards that span the last axes first."""
    chunks = tile_of(shape, _chunk_bytes(plan) // itemsize)
    return chunks, shards_of(shape, chunks, itemsize, plan.shard_bytes)


def shards_of(shape: Shape, chunks: Shape, itemsize: int, shard_bytes: int) -> Shape:
    """As many whole chunks as fit, and at least one."""
    grid = [math.ceil(size / chunk) for size, chunk in zip(shape, chunks, strict=True)]
    per_shard = tile_of(grid, shard_bytes // (math.prod(chunks) * itemsize))
    return tuple(chunk * count for chunk, count in zip(chunks, per_shard, strict=True))


def grown(shape: Shape, tile: Shape, room: int, *, drawn: bool) -> Shape:
    """As many whole tiles as `room` items hold, and at least one. Draws grow taller first."""
    if not drawn:
        return shards_of(shape, tile, 1, room)
    *rest, height = shards_of((*shape[2:], shape[1]), (*tile[2:], tile[1]), tile[0], room)
    return tile[0], height, *rest


def tile_within(array: ArraySpec, shard_bytes: int) -> Tiles:
    """Chunks and shards of our own kind that never cross the edges of `array`'s present shards."""
    itemsize, drawn = array.numpy_dtype.itemsize, array.role == "draws"
    axes = list(reversed(range(len(array.shape))))
    axes = [1, *axes[:-2]] if drawn else axes
    tiles = [[1] * len(array.shape)]
    for size in (min(_LARGEST_CHUNK, shard_bytes), min(_LARGEST_SHARD, shard_bytes)):
        tile = list(tiles[-1])
        for axis in axes:
            room, length = size // (math.prod(tile) * itemsize), array.shape[axis]
            if array.shards[axis] >= length:
                tile[axis] *= _even_part(math.ceil(length / tile[axis]), room)
            else:
                tile[axis] *= _divisor(array.shards[axis] // tile[axis], room)
        tiles.append(tile)
    return tuple(tiles[1]), tuple(tiles[2])


def _chunk_bytes(plan: WritePlan) -> int:
    return min(_LARGEST_CHUNK, plan.shard_bytes)


def tile_of(shape: Sequence[int], room: int) -> Shape:
    """One of at most `room` items, which spans the last axes first."""
    tile: list[int] = []
    for size in reversed(shape):
        tile.insert(0, _even_part(size, room))
        room //= tile[0]
    return tuple(tile)


def _divisor(size: int, most: int) -> int:
    return next(n for n in range(max(min(most, size), 1), 0, -1) if not size % n)


def _even_part(size: int, most: int) -> int:
    """The length, up to `most`, that cuts `size` into the fewest parts with the least padding."""
    size = max(size, 1)
    return math.ceil(size / math.ceil(size / max(most, 1)))
