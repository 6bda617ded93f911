"""The committed regions of a trace, in units that fit a budget, with progress."""

import contextlib
import dataclasses
import itertools
import math
import sys
import time
from collections.abc import Callable, Iterator

from tracekit.arrays import ArraySpec, Layout, Piece, Region, shard_regions, whole
from tracekit.layout.chunks import shards_of
from tracekit.layout.slots import saved_pieces
from tracekit.manifest import Manifest
from tracekit.sizes import MIB, budget_too_small, format_size
from tracekit.trace.source import Source

_COPIES = 8  # a unit, three copies in each of two sinks, and one for the allocator
_BOOKKEEPING = 1 * MIB


def fit_layout(layout: Layout, budget: int) -> tuple[Layout, int]:
    """The layout with its shards made small enough for the budget, and their largest size."""
    chunk = max(_size(array, array.chunks) for array in layout.arrays)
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


def committed_regions(manifest: Manifest, array: ArraySpec) -> Iterator[Region]:
    """What is committed of `array`, a shard at a time."""
    for region in _extents(manifest, array):
        yield from shard_regions(array, region)


def checkpoint_pieces(source: Source) -> Iterator[Piece]:
    """Raises `FormatError` for damage, and also if a writer has since reused a slot."""
    for entry in range(len(source.manifest.checkpoint)):
        yield from saved_pieces(source.manifest, entry, source.read_region)


def committed_bytes(manifest: Manifest) -> int:
    arrays = manifest.layout.arrays
    return sum(region_bytes(a, region) for a in arrays for region in _extents(manifest, a))


def region_bytes(array: ArraySpec, region: Region) -> int:
    return _size(array, tuple(axis.stop - axis.start for axis in region))


@contextlib.contextmanager
def byte_progress(doing: str, total: int, shown: bool) -> Iterator[Callable[[int], None]]:
    """A function to call with the bytes just done: a bar in a terminal, else occasional lines."""
    if shown and sys.stderr.isatty():
        from rich import progress
        from rich.console import Console

        columns = (*progress.Progress.get_default_columns(), progress.DownloadColumn(True))
        with progress.Progress(*columns, console=Console(stderr=True)) as bar:
            task = bar.add_task(doing, total=total)
            yield lambda size: bar.advance(task, size)
        return
    done, due = 0, time.monotonic() + 5

    def advance(size: int) -> None:
        nonlocal done, due
        done += size
        if shown and (time.monotonic() >= due or (size and done == total)):
            due = time.monotonic() + 30
            print(f"{doing}: {format_size(done)} of {format_size(total)}", file=sys.stderr)

    yield advance


def _extents(manifest: Manifest, array: ArraySpec) -> Iterator[Region]:
    """The whole of a constant; for draws, each run of chains that have come equally far."""
    if array.role == "state":
        return
    if array.role != "draws":
        yield whole(manifest.shape_of(array) if array.role == "range" else array.shape)
        return
    first = 0
    for count, chains in itertools.groupby(manifest.counts[array.group]):
        last = first + len(list(chains))
        yield (slice(first, last), slice(0, count), *whole(array.shape[2:]))
        first = last


def _size(array: ArraySpec, shape: tuple[int, ...]) -> int:
    return math.prod(shape) * array.numpy_dtype.itemsize
