"""Applying a function to a trace's series, on every core and within a budget.

They are read in *slabs*: every draw of a few parameters, from chunks that hold a few draws of many.
If the parameters that share a chunk are too many for one slab, their chunks are transposed through
a temporary file. So each chunk is read once, however long the run.
"""

import contextlib
import io
import math
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import numpy as np

from tracekit.budget import FLOAT64_BYTES, KIB, MIB, Budget
from tracekit.diagnostics.series import BATCH_COPIES, Batch
from tracekit.errors import BudgetError
from tracekit.format.arrays import Region, flat_positions, region_size, split_region, whole
from tracekit.format.chunks import shards_of
from tracekit.machine import cores
from tracekit.read.draws import Draws
from tracekit.read.scratch import open_scratch

T = TypeVar("T")

VariableRegion = tuple[str, Region]
"""A variable's name, and a region of its parameters."""

_MIN_BATCH_BYTES = 128 * KIB
_MAX_BATCH_BYTES = 1 * MIB  # With smaller ones, the threads spend longer waiting for the GIL.
_MIN_SLAB_BYTES = 512 * KIB
_MAX_SLAB_BYTES = 8 * MIB
"""Larger slabs leave holes in the heap. With smaller ones, glibc returns each batch's memory."""
_SLAB_COPIES = 6  # the slab that is being worked on, the next one, and the sink's copies of that
_OVERHEAD_BYTES = 2 * MIB  # an allowance for Python's own objects, and the batches' results
THINNED_BUDGET = Budget(11 * MIB)
"""Enough for two threads to rank thinned series. More would raise a small run's peak."""

_MAX_SCRATCH_BYTES = 4096 * MIB
_STRIP_SHARE = 4  # Transposing reads this fraction of a slab at a time, as it makes copies.

_Strip = tuple[range, range]
"""Some chains, and some of their draws."""


class BatchPlan(NamedTuple):
    """How much to read at a time (a slab), and how much to give each thread (a batch)."""

    threads: int
    batch_bytes: int
    slab_bytes: int


def smallest_batch_budget(draws: int) -> int:
    """Return the bytes needed to rank one series, which has this many draws over all chains."""
    plan = _smallest_plan(draws)
    return BATCH_COPIES * plan.batch_bytes + _SLAB_COPIES * plan.slab_bytes + _OVERHEAD_BYTES


def plan_batches(variables: Mapping[str, Draws], budget: int) -> BatchPlan:
    """Share a budget between slabs and batches, or raise `BudgetError` if it is too small."""
    draws = max((each.chains * each.count for each in variables.values()), default=1)
    reading = max((each.reading_bytes for each in variables.values()), default=0)
    left = Budget(budget).reserve(
        smallest_batch_budget(draws), f"ranking a parameter's {draws:,} draws"
    )
    left = left.reserve(reading, "reading a chunk").check()
    _, batch, slab = _smallest_plan(draws)
    all_batches, _ = left.grow(batch, BATCH_COPIES, share=1 / 2)
    slab, _ = left.grow(slab, _SLAB_COPIES, share=1 / 2, most=_MAX_SLAB_BYTES)
    threads = min(all_batches // batch, cores())
    return BatchPlan(threads, max(batch, min(all_batches // threads, _MAX_BATCH_BYTES)), slab)


def plan_thinned_batches(variables: Mapping[str, Draws], budget: Budget) -> BatchPlan:
    """Plan for series that were thinned to a bounded length. No budget is refused."""
    try:
        return plan_batches(variables, min(budget.free, THINNED_BUDGET.total))
    except BudgetError:
        return BatchPlan(1, _MIN_BATCH_BYTES // 4, _MIN_SLAB_BYTES // 4)


def _smallest_plan(draws: int) -> BatchPlan:
    """Return the plan for one thread. A batch and a slab each hold at least one whole series."""
    series = draws * FLOAT64_BYTES
    return BatchPlan(1, max(series, _MIN_BATCH_BYTES), max(series, _MIN_SLAB_BYTES))


def each_batch(
    variables: Mapping[str, Draws],
    function: Callable[[Batch], T],
    plan: BatchPlan,
    regions: Sequence[VariableRegion] | None = None,
) -> Generator[tuple[str, np.ndarray, T]]:
    """Apply a function to batches of the parameters in `regions`, or by default of all of them.

    For each batch in turn, this yields the variable's name, the parameters' flat positions in that
    variable, and the result.
    """

    def apply(values: np.ndarray) -> T:
        with np.errstate(all="ignore"):  # Constants and NaN give NaN, which is the right answer.
            return function(Batch(np.ascontiguousarray(values.transpose(2, 0, 1), float)))

    pending: deque[tuple[str, np.ndarray, Future[T]]] = deque()

    def collect(keep: int) -> Iterator[tuple[str, np.ndarray, T]]:
        while len(pending) > keep:
            name, positions, future = pending.popleft()
            yield name, positions, future.result()

    pool = ThreadPoolExecutor(plan.threads, "tracekit-diagnostics")
    try:
        for name, region in regions or [(n, whole(draws.shape)) for n, draws in variables.items()]:
            draws = variables[name]
            width = max(plan.batch_bytes // (draws.chains * draws.count * FLOAT64_BYTES), 1)
            for positions, values in read_slabs(draws, region, plan.slab_bytes):
                parts = [slice(start, start + width) for start in range(0, len(positions), width)]
                for part in parts:
                    pending.append((name, positions[part], pool.submit(apply, values[..., part])))
                del values
                yield from collect(keep=len(parts))  # The next slab is read while this one is used.
        yield from collect(keep=0)
    finally:
        pool.shutdown(cancel_futures=True)


def read_slabs(
    draws: Draws, within: Region, slab_bytes: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the flat positions of some parameters, and their values as (chain, draw, parameter)."""
    width = max(slab_bytes // draws.series_bytes, 1)
    tile = shards_of(draws.shape, draws.chunks[2:], 1, width)
    with contextlib.ExitStack() as stack:
        scratch = None
        if math.prod(tile) > width:
            scratch, room = open_scratch(stack)
            room = min(room, _MAX_SCRATCH_BYTES)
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
