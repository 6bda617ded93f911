"""Applying a function to a trace's series, on every core and within a budget."""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import numpy as np

from tracekit.budget import FLOAT64_BYTES, KIB, MIB, Budget
from tracekit.diagnostics.series import BATCH_COPIES, Batch
from tracekit.diagnostics.slabs import read_slabs
from tracekit.errors import BudgetError
from tracekit.format.arrays import Region, whole
from tracekit.machine import cores
from tracekit.read.draws import Draws

T = TypeVar("T")

VariableRegion = tuple[str, Region]
"""A variable's name, and a region of its parameters."""

_MIN_BATCH_BYTES = 128 * KIB
_MAX_BATCH_BYTES = 512 * KIB  # A batch this small stays in a core's cache.
_MIN_SLAB_BYTES = 512 * KIB
_MAX_SLAB_BYTES = 8 * MIB  # Larger slabs are no faster.
_SLAB_COPIES = 6  # the slab that is being worked on, the next one, and the sink's copies of that
_OVERHEAD_BYTES = 2 * MIB  # an allowance for Python's own objects, and the batches' results
_MAX_THINNED_BUDGET = 32 * MIB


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
    half = left.reserve(reading, "reading a chunk").check().free // 2
    _, batch, slab = _smallest_plan(draws)
    all_batches = batch + half // BATCH_COPIES
    threads = min(all_batches // batch, cores())
    return BatchPlan(
        threads,
        batch_bytes=max(batch, min(all_batches // threads, _MAX_BATCH_BYTES)),
        slab_bytes=max(slab, min(slab + half // _SLAB_COPIES, _MAX_SLAB_BYTES)),
    )


def plan_thinned_batches(variables: Mapping[str, Draws], budget: Budget) -> BatchPlan:
    """Plan for series that were thinned to a bounded length. No budget is refused."""
    try:
        return plan_batches(variables, min(budget.free, _MAX_THINNED_BUDGET))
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
