"""The parts of a trace's arrays that are committed."""

import itertools
import math
from collections.abc import Iterator

from tracekit.format.arrays import ArraySpec, Region, shard_regions, whole
from tracekit.format.manifest import Manifest


def committed_regions(manifest: Manifest, array: ArraySpec) -> Iterator[Region]:
    """What is committed of `array`, a shard at a time."""
    for region in _extents(manifest, array):
        yield from shard_regions(array, region)


def committed_bytes(manifest: Manifest) -> int:
    arrays = manifest.layout.arrays
    return sum(region_bytes(a, region) for a in arrays for region in _extents(manifest, a))


def region_bytes(array: ArraySpec, region: Region) -> int:
    return math.prod(axis.stop - axis.start for axis in region) * array.numpy_dtype.itemsize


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
