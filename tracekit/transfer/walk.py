"""What `convert` and `verify` share: units that fit a budget, and the checkpoint."""

import dataclasses
import math
from collections.abc import Iterator

from tracekit.arrays import Layout, Piece
from tracekit.layout.chunks import shards_of
from tracekit.layout.slots import saved_pieces
from tracekit.sizes import MIB, budget_too_small, format_size
from tracekit.trace.source import Source

_COPIES = 8  # a unit, three copies in each of two sinks, and one for the allocator
_BOOKKEEPING = 1 * MIB


def fit_layout(layout: Layout, budget: int) -> tuple[Layout, int]:
    """The layout with its shards made small enough for the budget, and their largest size."""
    chunk = max(math.prod(array.chunks) * array.numpy_dtype.itemsize for array in layout.arrays)
    unit = (budget - _BOOKKEEPING) // _COPIES
    if unit < chunk:
        why = f"the trace has chunks of {format_size(chunk)}"
        raise budget_too_small(budget, _COPIES * chunk + _BOOKKEEPING, why)
    arrays = tuple(
        dataclasses.replace(a, shards=shards_of(a.shards, a.chunks, a.numpy_dtype.itemsize, unit))
        if a.shard_bytes > unit
        else a
        for a in layout.arrays
    )
    return Layout(arrays, layout.attrs), max(array.shard_bytes for array in arrays)


def checkpoint_pieces(source: Source) -> Iterator[Piece]:
    """Raises `FormatError` for damage, and also if a writer has since reused a slot."""
    for entry in range(len(source.manifest.checkpoint)):
        yield from saved_pieces(source.manifest, entry, source.read_region)
