"""The parts of a trace's arrays that are committed."""

import itertools
import math
from collections.abc import Callable, Iterator

from tracekit.format.arrays import ArraySpec, Region, draw_nbytes, shard_regions, whole
from tracekit.format.manifest import Manifest


def committed_regions(manifest: Manifest, array: ArraySpec) -> Iterator[Region]:
    """Yield what is committed of `array`, in regions that cross no shard's edge.

    A shard is one region, unless chains that share it end inside it at different draws.
    """
    if array.role != "draws":
        if array.role != "state":
            yield from shard_regions(array, _fixed_extent(manifest, array))
        return
    counts, (width, height) = manifest.counts[array.group], array.shards[:2]
    for first in range(0, len(counts), width):
        sharing = counts[first : first + width]
        for start in range(0, max(sharing), height):
            ends = [min(count, start + height) for count in sharing]
            for chains, end in equal_runs(range(len(ends)), ends.__getitem__):
                lead = slice(first + chains.start, first + chains.stop), slice(start, end)
                yield from shard_regions(array, (*lead, *whole(array.shape[2:])))


def committed_bytes(manifest: Manifest) -> int:
    """Return the size of all that is committed, apart from the checkpoint."""
    total = 0
    for array in manifest.layout.arrays:
        if array.role == "draws":
            total += sum(manifest.counts[array.group]) * draw_nbytes(array)
        elif array.role != "state":
            total += region_bytes(array, _fixed_extent(manifest, array))
    return total


def region_bytes(array: ArraySpec, region: Region) -> int:
    """Return the size of a region's values."""
    return math.prod(axis.stop - axis.start for axis in region) * array.numpy_dtype.itemsize


def equal_runs(chains: range, count_of: Callable[[int], int]) -> Iterator[tuple[slice, int]]:
    """Yield each run of consecutive chains that have the same count, and that count."""
    for count, run in itertools.groupby(chains, count_of):
        members = list(run)
        yield slice(members[0], members[-1] + 1), count


def _fixed_extent(manifest: Manifest, array: ArraySpec) -> Region:
    """Return all of a constant or of labels, and of a range as much as every chain has reached."""
    return whole(manifest.shape_of(array) if array.role == "range" else array.shape)
