"""What the analyses share: their executor and budget, and a pass over every parameter's draws."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from tracekit.budget import Budget
from tracekit.errors import TargetError
from tracekit.executors import executor_for
from tracekit.executors.interface import Executor, Task, TaskContext
from tracekit.format.arrays import Region, flat_positions, region_size, split_region, whole
from tracekit.format.chunks import Shape, shards_of
from tracekit.progress import byte_progress
from tracekit.read.draws import Draws
from tracekit.read.view import TraceView

if TYPE_CHECKING:
    from distributed import Client

    from tracekit.diagnostics.batches import VariableRegion
    from tracekit.diagnostics.series import Batch

T = TypeVar("T")

_TASKS_PER_WORKER = 4  # so that no worker is left with a long task while the others are idle
_MAX_PARAMETERS_PER_TASK = 100_000  # A task's results wait in its worker's memory until it ends.


@dataclass(frozen=True)
class AnalysisContext:
    """Where an analysis runs its tasks, the budget of each task, and whether to show progress."""

    executor: Executor
    budget: Budget
    progress: bool


@contextlib.contextmanager
def analysis_context(
    view: TraceView, budget: Budget, progress: bool, client: "Client | None"
) -> Iterator[AnalysisContext]:
    """Yield the context for one analysis, after checking that any workers can read the trace."""

    stores = view.source.stores

    def check_visible(_: TaskContext) -> None:
        for store in stores:
            try:
                with contextlib.closing(store):
                    store.check_unchanged()
            except TargetError as error:
                raise TargetError(
                    f"A worker cannot see the trace at {store.target}. Keep it on a file system "
                    "that every machine mounts at the same path, or in a bucket."
                ) from error

    with executor_for(client) as executor:
        if executor.is_remote:
            executor.run_on_each(lambda: check_visible)
        yield AnalysisContext(executor, budget, progress)


def map_parameters(
    variables: Mapping[str, Draws],
    function: Callable[["Batch"], T],
    context: AnalysisContext,
    label: str,
) -> Iterator[tuple[str, np.ndarray, T]]:
    """Apply a function to every parameter's draws, a batch of parameters at a time.

    For each batch, in any order, this yields the variable's name, the parameters' flat positions
    in that variable, and the result. `label` goes beside the progress bar.
    """
    from tracekit.diagnostics.batches import each_batch, plan_batches

    budget = context.budget.free
    plan_batches(variables, budget)  # Refuse a budget that is too small before any task starts.

    def of_regions(
        own: Mapping[str, Draws], regions: list["VariableRegion"], caller: TaskContext
    ) -> Iterator[tuple[str, np.ndarray, T]]:
        plan = plan_batches(own, budget)  # for the cores that this worker has
        for name, positions, result in each_batch(own, function, plan, regions):
            yield name, positions, result
            caller.advance(len(positions) * own[name].series_bytes)

    return _map_regions(variables, of_regions, context, label)


def map_moments(
    variables: Mapping[str, Draws], context: AnalysisContext, limit: float
) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Like `map_parameters`, with the results of `moments`. No series is held whole."""
    from tracekit.diagnostics.moments import moments, plan_moments

    plans = {name: plan_moments(draws, context.budget) for name, draws in variables.items()}

    def of_regions(
        own: Mapping[str, Draws], regions: list["VariableRegion"], caller: TaskContext
    ) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
        for name, within in regions:
            draws, plan = own[name], plans[name]
            for region in split_along_chunks(within, draws.shape, plan.tile, plan.parameters):
                found = moments(draws, region, plan, caller.advance, limit)
                yield name, flat_positions(region, draws.shape), found

    return _map_regions(variables, of_regions, context, "Summarising")


def _map_regions(
    variables: Mapping[str, Draws],
    function: Callable[[Mapping[str, Draws], list["VariableRegion"], TaskContext], Iterator[T]],
    context: AnalysisContext,
    label: str,
) -> Iterator[T]:
    """Share all parameters between tasks, and yield what a function yields for each task's own."""

    def make_task(regions: list["VariableRegion"]) -> Task[Iterator[T]]:
        return functools.partial(function, {name: variables[name] for name, _ in regions}, regions)

    parts = _split_into_tasks(variables, context.executor.worker_count())
    total = sum(draws.size * draws.series_bytes for draws in variables.values())
    with byte_progress(label, total, context.progress) as advance:
        for _, results in context.executor.map(parts, make_task, advance):
            yield from results


def split_along_chunks(
    region: Region, shape: Shape, chunk: Shape, max_size: int
) -> Iterator[Region]:
    """Cut a region into parts of at most `max_size` items, as whole chunks if one fits."""
    tile = chunk if math.prod(chunk) <= max_size else (1,) * len(shape)
    return (part.in_array for part in split_region(region, shards_of(shape, tile, 1, max_size)))


def _split_into_tasks(variables: Mapping[str, Draws], workers: int) -> list[list["VariableRegion"]]:
    """Return the parameters of each task. Small variables share a task, and large ones are cut."""
    per_worker = math.ceil(sum(draws.size for draws in variables.values()) / workers)
    per_task = min(math.ceil(per_worker / _TASKS_PER_WORKER), _MAX_PARAMETERS_PER_TASK)
    tasks: list[list[VariableRegion]] = []
    size = per_task
    for name, draws in variables.items():
        chunk = draws.chunks[2:]
        # A chunk that is cut is read twice, so that happens only if a worker would be idle.
        max_size = max(per_task, min(math.prod(chunk), per_worker))
        for region in split_along_chunks(whole(draws.shape), draws.shape, chunk, max_size):
            if size >= per_task:
                tasks.append([])
                size = 0
            tasks[-1].append((name, region))
            size += region_size(region)
    return tasks
