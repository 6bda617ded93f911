"""Every draw of a few parameters at a time, from chunks that hold a few draws of many.

Where the chunks of one box of parameters are more than a slab, they pass through a temporary
file that turns them round. So each chunk is read once, however long the run.
"""

import contextlib
import math
import shutil
import tempfile
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from tracekit.budget import MIB
from tracekit.format.arrays import Region, split_region
from tracekit.format.chunks import shards_of
from tracekit.read.draws import Draws

_MOST_SCRATCH = 4096 * MIB

Slab = tuple[NDArray[np.intp], NDArray[Any]]
"""The flat positions of some parameters, and their values as (chain, draw, parameter)."""


def slabs(draws: Draws, within: Region, slab_bytes: int) -> Iterator[Slab]:
    series = draws.series_bytes
    width = max(slab_bytes // series, 1)
    box = shards_of(draws.shape, draws.chunks[2:], 1, width)
    with contextlib.ExitStack() as stack:
        scratch = None
        if math.prod(box) > width:
            scratch, room = _open_scratch(stack)
            room = min(room // series, slab_bytes // draws.dtype.itemsize)
            box = shards_of(box, (1,) * len(box), 1, max(room, width))
        for overlap in split_region(within, box):
            region = overlap.in_array
            positions = flat_positions(region, draws.shape)
            if len(positions) <= width or scratch is None:
                yield positions, draws.read(range(draws.chains), range(draws.count), region)
                continue
            _turn_round(draws, region, len(positions), width, slab_bytes, scratch)
            scratch.seek(0)
            for first in range(0, len(positions), width):
                part = positions[first : first + width]
                values = np.empty((draws.chains, draws.count, len(part)), draws.dtype)
                scratch.readinto(values)  # type: ignore[attr-defined]
                yield part, values


def flat_positions(region: Region, shape: tuple[int, ...]) -> NDArray[np.intp]:
    positions = np.zeros((), np.intp)
    for axis, size in zip(region, shape, strict=True):
        positions = positions[..., None] * size + np.arange(axis.start, axis.stop)
    return positions.ravel()


def _open_scratch(stack: contextlib.ExitStack) -> tuple[IO[bytes] | None, int]:
    """Without one, chunks are read again for each slab."""
    try:
        file = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        return file, min(shutil.disk_usage(tempfile.gettempdir()).free // 4, _MOST_SCRATCH)
    except OSError:
        return None, 0


def _turn_round(
    draws: Draws, region: Region, size: int, width: int, slab_bytes: int, scratch: IO[bytes]
) -> None:
    """Lay the region's values out as one slab after another."""
    itemsize = draws.dtype.itemsize
    height = max(slab_bytes // 4 // (size * itemsize), draws.chunks[1])
    for chain, span in draws.strips(height):
        (strip,) = draws.read(range(chain, chain + 1), span, region)
        for first in range(0, size, width):
            part = np.ascontiguousarray(strip[:, first : first + width])
            before = first * draws.chains * draws.count
            scratch.seek((before + (chain * draws.count + span.start) * part.shape[1]) * itemsize)
            scratch.write(part.data)
        del strip, part
