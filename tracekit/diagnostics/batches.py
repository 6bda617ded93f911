"""Applying a function to all of a trace's series, on every core and within a budget."""

import contextlib
from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from tracekit.budget import KIB, MIB, budget_too_small, format_size
from tracekit.diagnostics.series import COPIES, Batch
from tracekit.diagnostics.slabs import slabs
from tracekit.errors import BudgetError
from tracekit.format.arrays import Region, whole
from tracekit.machine import cores
from tracekit.read.draws import Draws

T = TypeVar("T")

Box = tuple[str, Region]
"""Some of a variable's parameters."""

# A batch this small stays in a core's cache, and larger slabs are no faster.
_BATCH_BYTES = 512 * KIB
_LEAST_BATCH = 128 * KIB
_SLAB_BYTES = 8 * MIB
_SLABS = 6  # one being worked on, the next, and the sink's copies of that
_LEAST_SLAB = 512 * KIB
_BOOKKEEPING = 2 * MIB
_MAX_SMALL_BUDGET = 32 * MIB


@dataclass(frozen=True)
class BatchPlan:
    threads: int
    batch_bytes: int
    slab_bytes: int


def smallest_batch_budget(draws: int) -> int:
    """`draws` counts all chains: ranks need the whole of one parameter's series."""
    batch, slab = max(8 * draws, _LEAST_BATCH), max(8 * draws, _LEAST_SLAB)
    return COPIES * batch + _SLABS * slab + _BOOKKEEPING


def plan_batches(variables: Mapping[str, Draws], budget: int) -> BatchPlan:
    draws = max((each.chains * each.count for each in variables.values()), default=1)
    reading = max((each.reading_bytes for each in variables.values()), default=0)
    batch, slab = max(8 * draws, _LEAST_BATCH), max(8 * draws, _LEAST_SLAB)
    smallest = smallest_batch_budget(draws) + reading
    if budget < smallest:
        chunks = f", and reading a chunk takes {format_size(reading)}" if reading else ""
        raise budget_too_small(
            budget, smallest, f"one parameter has {draws:,} draws to rank{chunks}"
        )
    spare = budget - smallest
    slab = max(slab, min(slab + spare // 2 // _SLABS, _SLAB_BYTES))
    working = batch + spare // 2 // COPIES
    threads = min(working // batch, cores())
    return BatchPlan(threads, max(min(working // threads, _BATCH_BYTES), batch), slab)


def plan_small_batches(variables: Mapping[str, Draws], budget: int) -> BatchPlan:
    """Plan for thinned series. A budget that `plan_batches` refuses gets the smallest plan."""
    with contextlib.suppress(BudgetError):
        return plan_batches(variables, min(budget, _MAX_SMALL_BUDGET))
    return BatchPlan(1, _LEAST_BATCH // 4, _LEAST_SLAB // 4)


def each_batch(
    variables: Mapping[str, Draws],
    function: Callable[[Batch], T],
    plan: BatchPlan,
    boxes: Sequence[Box] | None = None,
) -> Generator[tuple[str, NDArray[np.intp], T]]:
    """For each batch in turn: its variable, its flat positions in that, and the result."""

    def apply(values: NDArray[Any]) -> T:
        with np.errstate(all="ignore"):  # constants and NaN give NaN, and that is the answer
            return function(Batch(np.ascontiguousarray(values.transpose(2, 0, 1), float)))

    pending: deque[tuple[str, NDArray[np.intp], Future[T]]] = deque()

    def collect(keep: int) -> Iterable[tuple[str, NDArray[np.intp], T]]:
        while len(pending) > keep:
            name, positions, future = pending.popleft()
            yield name, positions, future.result()

    pool = ThreadPoolExecutor(plan.threads, "tracekit-diagnostics")
    try:
        for name, region in boxes or [(n, whole(draws.shape)) for n, draws in variables.items()]:
            draws = variables[name]
            width = max(plan.batch_bytes // (8 * draws.chains * draws.count), 1)
            for positions, values in slabs(draws, region, plan.slab_bytes):
                starts = range(0, len(positions), width)
                for part in (slice(start, start + width) for start in starts):
                    pending.append((name, positions[part], pool.submit(apply, values[..., part])))
                del values
                yield from collect(len(starts))  # the next slab is read while this one is used
        yield from collect(0)
    finally:
        pool.shutdown(cancel_futures=True)
