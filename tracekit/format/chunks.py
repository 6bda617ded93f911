"""How a writer shares out its memory budget, and the shards and chunks that follow from that.

A *tile* is either a chunk or a shard. A tile's *height* is the number of draws that it holds. A
*row* is one shard's height of every variable, in all the chains that are being written.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from tracekit.budget import KIB, MIB, Budget, format_size
from tracekit.format.arrays import ArraySpec
from tracekit.format.schema import Schema, Variable

# Beyond these sizes writing is no faster, so a larger budget goes unused.
MAX_ROW_BYTES = 16 * MIB
MAX_SHARD_BYTES = 8 * MIB
MAX_CHUNK_BYTES = 512 * KIB
MIN_SHARD_BYTES = 128 * KIB

BOOKKEEPING_BYTES = 1 * MIB  # an allowance for the manifest and other small objects
_SINK_COPIES = 4  # the protocol allows a sink 3 copies of a shard; one more is for the allocator
_SHARDS_IN_BUDGET = 64  # so that the run can be resumed under an eighth of its budget
_ROWS_IN_QUEUE = 3  # one fills while another is written, and the third is for the allocator
_MAX_LOCKSTEP_ROW_SHARE = 0.9  # of the queue; the rest is for the allocator
LOCKSTEP_SHARD_GOAL = 1 / 3  # of a full shard: 341 KiB under `TraceWriter`'s default budget

Shape = tuple[int, ...]


class Tiles(NamedTuple):
    """The shapes of an array's chunks and shards."""

    chunks: Shape
    shards: Shape


@dataclasses.dataclass(frozen=True)
class WritePattern:
    """How draws reach the writer, which decides how tall and how wide a shard can be."""

    active: int
    """How many chains are part of the way through at one time."""
    lockstep: int = 1
    """How many chains always arrive together, and so can share a shard."""


@dataclasses.dataclass(frozen=True)
class WritePlan:
    """The sizes that keep a writer within its budget."""

    pattern: WritePattern
    shard_bytes: int
    """The most that a sink is handed at once."""
    row_bytes: int
    """The size to aim at for a row."""
    queue_bytes: int
    """The most that may be gathered, queued or being written."""


def draw_bytes(schema: Schema) -> int:
    """Return the size of one draw of one chain."""
    return sum(variable.nbytes for variable in schema.variables if variable.value is None)


def smallest_budget(schema: Schema, pattern: WritePattern, stored_shard: int = 0) -> int:
    """Return the smallest budget that `plan_writes` accepts."""
    return -_reserve_minimum(Budget(0), schema, pattern, stored_shard).free


def about_stored_shards(stored_shard: int) -> str:
    """Return the words that blame a resumed trace's shards for a large budget, if they are to."""
    if stored_shard <= MIN_SHARD_BYTES:
        return ""
    size = format_size(stored_shard)
    return f"the trace is in shards of {size}; convert makes them fit its own budget"


def shard_bytes_for(budget: int) -> int:
    """Return the size of a full shard in a trace that is written under this budget."""
    return max(min(budget // _SHARDS_IN_BUDGET, MAX_SHARD_BYTES), MIN_SHARD_BYTES)


def plan_writes(
    schema: Schema, budget: int, pattern: WritePattern, stored_shard: int = 0
) -> WritePlan:
    """Share a budget between the queue and the sink, or raise a `BudgetError`.

    `stored_shard` is the size of the shards that the trace already has, if it is resumed.
    """
    advice = about_stored_shards(stored_shard)
    left = _reserve_minimum(Budget(budget), schema, pattern, stored_shard).check(advice)
    shard, _ = left.grow(MIN_SHARD_BYTES, _SINK_COPIES, most=shard_bytes_for(budget))
    shard = max(shard, stored_shard)
    queue = Budget(budget).reserve(_SINK_COPIES * shard).reserve(BOOKKEEPING_BYTES).free
    row = min(queue // _ROWS_IN_QUEUE, MAX_ROW_BYTES)
    return WritePlan(pattern, shard_bytes=shard, row_bytes=row, queue_bytes=queue)


def plan_lockstep_writes(schema: Schema, budget: int, stored_shard: int = 0) -> WritePlan:
    """Plan for `TraceWriter(lockstep=True)`, whose purpose is to make few files.

    A row has at least one shard of each variable, so many variables make small shards. The row
    then grows, if need be to nearly the whole queue, and the sampler waits while it is written.
    """
    plan = plan_writes(schema, budget, WritePattern(schema.chains, schema.chains), stored_shard)
    variables = sum(variable.value is None for variable in schema.variables)
    wanted = variables * LOCKSTEP_SHARD_GOAL * plan.shard_bytes
    row = int(min(wanted, _MAX_LOCKSTEP_ROW_SHARE * plan.queue_bytes))
    return dataclasses.replace(plan, row_bytes=max(plan.row_bytes, row))


def _reserve_minimum(
    budget: Budget, schema: Schema, pattern: WritePattern, stored_shard: int
) -> Budget:
    """Set aside what a writer cannot do without."""
    draw = "one draw" if pattern.lockstep == 1 else f"one draw of {pattern.lockstep:,} chains"
    return (
        budget.reserve(pattern.lockstep * draw_bytes(schema), draw)
        .reserve(_SINK_COPIES * max(stored_shard, MIN_SHARD_BYTES), "the sink")
        .reserve(BOOKKEEPING_BYTES)
    )


def shard_heights(variables: Sequence[Variable], plan: WritePlan) -> list[int]:
    """Return how many draws a shard of each variable holds.

    For a row of a given size, heights in proportion to 1/sqrt(size) make the fewest shards.
    """
    sizes = [max(variable.nbytes, 1) for variable in variables]
    spare = max(plan.row_bytes // plan.pattern.active - sum(sizes), 0)
    scale = spare / sum(map(math.sqrt, sizes))
    return [1 + int(scale / math.sqrt(size)) for size in sizes]


def tile_draws(shape: Shape, itemsize: int, height: int, plan: WritePlan) -> Tiles:
    """Return the tiles for an array of the shape (chain, draw, ...).

    A chunk is as tall as its shard and narrow, so one scalar's series reads little else.
    """
    (chains, draws, *rest), together = shape, plan.pattern.lockstep
    # Chains that arrive together share a short shard, so that losing one costs no whole chains.
    tallest = min(_chunk_bytes(plan), plan.shard_bytes // together) // itemsize
    height = _even_part(draws, min(height, tallest))
    chunks, shards = tile_constant((*rest, together, height), itemsize, plan)
    chunk_width, shard_width = chunks[-2], shards[-2]
    if together < chains:
        # Chains that do not arrive together never share a shard, so different workers may write.
        chunk_width = _divisor(together, chunk_width)
        shard_width = chunk_width * _divisor(together // chunk_width, shard_width // chunk_width)
    return Tiles((chunk_width, chunks[-1], *chunks[:-2]), (shard_width, shards[-1], *shards[:-2]))


def tile_constant(shape: Shape, itemsize: int, plan: WritePlan) -> Tiles:
    """Return chunks and shards that span the last axes first."""
    chunks = tile_of(shape, _chunk_bytes(plan) // itemsize)
    return Tiles(chunks, shards_of(shape, chunks, itemsize, plan.shard_bytes))


def tile_of(shape: Sequence[int], max_items: int) -> Shape:
    """Return a tile of at most `max_items` items, which spans the last axes first."""
    tile: list[int] = []
    for size in reversed(shape):
        tile.insert(0, _even_part(size, max_items))
        max_items //= tile[0]
    return tuple(tile)


def shards_of(shape: Shape, chunks: Shape, itemsize: int, shard_bytes: int) -> Shape:
    """Return a tile of as many whole chunks as fit in `shard_bytes`, and at least one."""
    grid = [math.ceil(size / chunk) for size, chunk in zip(shape, chunks, strict=True)]
    per_shard = tile_of(grid, shard_bytes // (math.prod(chunks) * itemsize))
    return tuple(chunk * count for chunk, count in zip(chunks, per_shard, strict=True))


def grown(shape: Shape, tile: Shape, max_items: int, *, drawn: bool) -> Shape:
    """Return a tile of as many whole `tile`s as fit in `max_items`, and at least one.

    With `drawn` the array leads with (chain, draw). The tile then grows taller first, and takes
    in no more chains.
    """
    if not drawn:
        return shards_of(shape, tile, 1, max_items)
    *rest, height = shards_of((*shape[2:], shape[1]), (*tile[2:], tile[1]), tile[0], max_items)
    return tile[0], height, *rest


def grown_across_chains(array: ArraySpec, max_bytes: int) -> Shape:
    """Return a tile of as many of an array's shards as fit in `max_bytes`, and at least one.

    As with `lockstep=True`, it takes in all the chains before it takes in more draws.
    """

    def swapped(shape: Shape) -> Shape:
        return shape[1], shape[0], *shape[2:]

    itemsize = array.numpy_dtype.itemsize
    return swapped(shards_of(swapped(array.shape), swapped(array.shards), itemsize, max_bytes))


def tile_within(array: ArraySpec, shard_bytes: int) -> Tiles:
    """Return tiles of tracekit's own kind that never cross the edges of `array`'s present shards.

    As in `tile_draws`, those of draws span the draws first, then the chains, then the last axes.
    """
    itemsize, axes = array.numpy_dtype.itemsize, list(reversed(range(len(array.shape))))
    if array.role == "draws":
        axes = [1, 0, *axes[:-2]]

    def enlarge(start: Shape, max_bytes: int) -> Shape:
        tile = list(start)
        for axis in axes:
            most, length = max_bytes // (math.prod(tile) * itemsize), array.shape[axis]
            if array.shards[axis] >= length:
                tile[axis] *= _even_part(math.ceil(length / tile[axis]), most)
            else:
                tile[axis] *= _divisor(array.shards[axis] // tile[axis], most)
        return tuple(tile)

    chunks = enlarge((1,) * len(axes), min(MAX_CHUNK_BYTES, shard_bytes))
    return Tiles(chunks, enlarge(chunks, min(MAX_SHARD_BYTES, shard_bytes)))


def _chunk_bytes(plan: WritePlan) -> int:
    """Return the size of a full chunk."""
    return min(MAX_CHUNK_BYTES, plan.shard_bytes)


def _divisor(size: int, most: int) -> int:
    """Return the largest divisor of `size` that is at most `most`, or 1."""
    return next(n for n in range(max(min(most, size), 1), 0, -1) if size % n == 0)


def _even_part(size: int, most: int) -> int:
    """Return the length, up to `most`, that cuts `size` into the fewest, most even parts."""
    size = max(size, 1)
    return math.ceil(size / math.ceil(size / max(most, 1)))
