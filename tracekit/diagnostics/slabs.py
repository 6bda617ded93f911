"""Reading slabs: every draw of a few parameters, from chunks that hold a few draws of many.

If the parameters that share a chunk are too many for one slab, their chunks are transposed through
a temporary file. So each chunk is read once, however long the run.
"""

import contextlib
import io
import math
import shutil
import tempfile
from collections.abc import Iterator

import numpy as np

from tracekit.budget import MIB
from tracekit.format.arrays import Region, flat_positions, region_size, split_region
from tracekit.format.chunks import shards_of
from tracekit.read.draws import Draws

_MAX_SCRATCH_BYTES = 4096 * MIB
_SCRATCH_SHARE = 4  # The temporary file takes at most this fraction of the free disk space.
_STRIP_SHARE = 4  # Transposing reads this fraction of a slab at a time, as it makes copies.

_Strip = tuple[range, range]
"""Some chains, and some of their draws."""


def read_slabs(
    draws: Draws, within: Region, slab_bytes: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the flat positions of some parameters, and their values as (chain, draw, parameter)."""
    width = max(slab_bytes // draws.series_bytes, 1)
    tile = shards_of(draws.shape, draws.chunks[2:], 1, width)
    with contextlib.ExitStack() as stack:
        scratch = None
        if math.prod(tile) > width:
            scratch, room = _open_scratch(stack)
            max_size = min(room // draws.series_bytes, slab_bytes // draws.dtype.itemsize)
            tile = shards_of(tile, (1,) * len(tile), 1, max(max_size, width))
        for region in (overlap.in_array for overlap in split_region(within, tile)):
            positions = flat_positions(region, draws.shape)
            if len(positions) <= width or scratch is None:
                yield positions, draws.read(range(draws.chains), range(draws.count), region)
                continue
            strips = _strips(draws, len(positions), slab_bytes)
            _transpose_into(scratch, draws, region, strips, width)
            scratch.seek(0)
            for first in range(0, len(positions), width):
                part = positions[first : first + width]
                values = np.empty((draws.chains, draws.count, len(part)), draws.dtype)
                for chains, span in strips:
                    place = values[chains.start : chains.stop, span.start : span.stop]
                    stored = np.frombuffer(scratch.read(place.nbytes), draws.dtype)
                    place[...] = stored.reshape(place.shape)
                yield part, values


def _open_scratch(stack: contextlib.ExitStack) -> tuple[io.BufferedRandom | None, int]:
    """Return a temporary file and how large it may grow. Without one, chunks are read again."""
    try:
        file = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        free = shutil.disk_usage(tempfile.gettempdir()).free
    except OSError:
        return None, 0
    return file, min(free // _SCRATCH_SHARE, _MAX_SCRATCH_BYTES)


def _strips(draws: Draws, size: int, slab_bytes: int) -> list[_Strip]:
    """Cover all draws of `size` parameters. Chains that share their chunks are read together."""
    chains, together = range(draws.chains), min(draws.chunks[0], draws.chains)
    height = slab_bytes // _STRIP_SHARE // (together * size * draws.dtype.itemsize)
    spans = draws.spans(max(height, draws.chunks[1]))
    return [(chains[at : at + together], span) for at in chains[::together] for span in spans]


def _transpose_into(
    scratch: io.BufferedRandom, draws: Draws, region: Region, strips: list[_Strip], width: int
) -> None:
    """Write a region as slabs of `width` parameters. Each holds one strip after another."""
    rows = 0
    for chains, span in strips:
        strip = draws.read(chains, span, region)
        for first in range(0, region_size(region), width):
            part = np.ascontiguousarray(strip[..., first : first + width])
            scratch.seek(first * draws.series_bytes + rows * part.shape[2] * part.itemsize)
            scratch.write(part.data)
        rows += len(chains) * len(span)
        del strip, part
