"""One pass over every series of some variables, with progress: here, or on a cluster's workers."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tracekit.errors import TargetError
from tracekit.executors.dask import DaskExecutor
from tracekit.executors.remote import DaskTaskContext
from tracekit.format.arrays import Region, split_region, whole
from tracekit.format.chunks import Shape, shards_of
from tracekit.progress import byte_progress
from tracekit.read.draws import Draws
from tracekit.read.trace import Trace, view_of

if TYPE_CHECKING:
    from tracekit.diagnostics.batches import Box
    from tracekit.diagnostics.series import Batch

_MOST_PARAMETERS = 100_000  # in one errand, whose results wait in its worker's memory


@dataclass(frozen=True)
class AnalysisContext:
    """What an analysis has to work with."""

    budget: int
    progress: bool
    crew: DaskExecutor | None


@contextlib.contextmanager
def means_for(trace: Trace, budget: int, progress: bool, client: Any) -> Iterator[AnalysisContext]:
    if client is None:
        yield AnalysisContext(budget, progress, None)
        return
    with DaskExecutor(client) as crew:
        crew.run_on_each(lambda: functools.partial(_look_at, trace))
        yield AnalysisContext(budget, progress, crew)


def each_series(
    variables: Mapping[str, Draws],
    function: Callable[["Batch"], Any],
    means: AnalysisContext,
    doing: str,
) -> Iterator[tuple[str, Any, Any]]:
    """For each batch, in any order: its variable, its flat positions in that, and the result."""
    from tracekit.diagnostics.batches import each_batch, plan_batches

    plan = plan_batches(variables, means.budget)
    total = sum(draws.size * draws.series_bytes for draws in variables.values())
    with byte_progress(doing, total, means.progress) as advance:
        if means.crew is None:
            for name, positions, found in each_batch(variables, function, plan):
                yield name, positions, found
                advance(len(positions) * variables[name].series_bytes)
            return

        def work_for(boxes: list["Box"]) -> Callable[[DaskTaskContext], Any]:
            own = {name: variables[name] for name, _ in boxes}
            return functools.partial(_measure, own, boxes, function, means.budget)

        parts = _parts(variables, max(len(means.crew.workers()), 1))
        for _, batches in means.crew.map(parts, work_for, advance):
            yield from batches


def boxes_of(shape: Shape, chunk: Shape, share: int) -> Iterator[Region]:
    """Of at most `share` items: whole chunks, unless one is more than that."""
    tile = chunk if math.prod(chunk) <= share else (1,) * len(shape)
    return (part.in_array for part in split_region(whole(shape), shards_of(shape, tile, 1, share)))


def _parts(variables: Mapping[str, Draws], workers: int) -> list[list["Box"]]:
    """Several for each worker where the chunks allow, so that none is left with a long one."""
    total = sum(draws.size for draws in variables.values())
    share = min(math.ceil(total / workers / 4), _MOST_PARAMETERS)
    parts: list[list[Box]] = []
    size = share
    for name, draws in variables.items():
        chunk = draws.chunks[2:]
        own = max(share, min(math.prod(chunk), math.ceil(total / workers)))
        for region in boxes_of(draws.shape, chunk, own):
            if size >= share:
                parts, size = [*parts, []], 0
            parts[-1].append((name, region))
            size += math.prod(axis.stop - axis.start for axis in region)
    return parts


def _measure(
    variables: Mapping[str, Draws],
    boxes: list["Box"],
    function: Any,
    budget: int,
    link: DaskTaskContext,
) -> list[tuple[str, Any, Any]]:
    from tracekit.diagnostics.batches import each_batch, plan_batches

    batches = []
    for batch in each_batch(variables, function, plan_batches(variables, budget), boxes):
        batches.append(batch)
        link.advance(len(batch[1]) * variables[batch[0]].series_bytes)
    return batches


def _look_at(trace: Trace, link: DaskTaskContext) -> None:
    try:
        with trace:
            view_of(trace).source.check_unchanged()
    except TargetError as error:
        raise TargetError(
            f"A worker cannot see the trace at {view_of(trace).source.target}. Keep it on a "
            "file system that every machine mounts at the same path, or in a bucket."
        ) from error
