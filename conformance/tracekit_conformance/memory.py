"""Rules for memory and backpressure. Sizes are in MiB, and peaks are those of a child process."""

import contextlib
import gc
import os
import threading
import weakref
from collections.abc import Callable

import numpy as np

import tracekit
from tracekit_conformance import samples, tasks
from tracekit_conformance.driver import ModelledSink
from tracekit_conformance.harness import Harness
from tracekit_conformance.rules import Evidence, RuleFailed, require, rule
from tracekit_conformance.tasks import BUDGET_MIB, MEASURED_WIDTH, SHARD_MIB

_FEW, _SOME, _MANY = 2, 160, 1600  # draws
_SLACK_MIB = 8  # for what the allocator and the backend keep besides
_ROUNDS, _STEPS_IN_ROUND = 4, 5
_TRACE_MIB = _MANY * MEASURED_WIDTH * 8 / 2**20


def _measured(harness: Harness, draws: int) -> dict[str, float]:
    """Return what `tasks.measure` reports for this many draws. It is run only once for each."""
    if draws not in harness.measurements:
        harness.use_new_location()
        with harness.start_child(tasks.measure, draws) as child:
            harness.measurements[draws] = child.receive()
    return harness.measurements[draws]


@rule("memory.flat", "Keep nothing for each block or chunk: no cache, no list of pending writes.")
def flat(harness: Harness) -> None:
    """Ten times the draws adds under 5% to the peak.

    Compare the peaks of a short run and a long one.
    """
    some, many = (_measured(harness, draws)["written"] for draws in (_SOME, _MANY))
    problem = f"ten times the draws took the peak from {some:.0f} to {many:.0f} MiB"
    require(many <= 1.05 * some, problem)


@rule("memory.append", "In `append`, hold at most three copies of the shards that it touches.")
def append(harness: Harness) -> None:
    """`append` takes at most three times the size of the shard.

    Measure several appends to each of two large shards.
    """
    # Otherwise glibc keeps freed blocks, more in one run than in the next.
    with harness.start_child(tasks.measure_append, MALLOC_MMAP_THRESHOLD_="65536") as child:
        grown = child.receive()
    problem = f"appending to a shard of {SHARD_MIB} MiB raised the peak by {grown:.0f} MiB"
    require(grown <= 3 * SHARD_MIB + _SLACK_MIB, problem)


@rule("memory.descriptors", "Close each file when you are done with it, and the rest in `close`.")
def descriptors(harness: Harness) -> None:
    """No file or thread is left open by a commit, a read, or a sink that was closed.

    Count open files and threads over many commits, and over many sinks that were closed.
    """
    closed = []  # They are kept, as the garbage collector must not be what closes their files.

    def commit() -> None:
        model.append(0, 4)
        model.commit()
        closed.append(reader := harness.info.open(harness.target, False))
        reader.manifest()
        for array, region in model.draw_regions(0, 0, 1):
            for sink in (model.sink, reader):
                sink.read(array, region)
        reader.close()

    def reopen() -> None:
        closed.append(model.sink)
        model.reopen()

    with contextlib.closing(ModelledSink(harness, compact=True)) as model:
        model.create(draws=4 * _ROUNDS * _STEPS_IN_ROUND)
        for doing, step in (("commit, with a reader", commit), ("writer that is closed", reopen)):
            counts = [(len(os.listdir("/dev/fd")), threading.active_count())]
            for _ in range(_ROUNDS):
                for _ in range(_STEPS_IN_ROUND):
                    step()
                counts.append((len(os.listdir("/dev/fd")), threading.active_count()))
            # A pool grows for a while, but only a leak grows in every round.
            for kind, growth in zip(("file", "thread"), np.diff(counts, axis=0).T, strict=True):
                is_leak = min(growth) >= _STEPS_IN_ROUND - 1
                require(not is_leak, f"another {kind} stays open for each {doing}")


@rule("memory.no-reference", "Finish writing, or copy, before `append` returns.")
def no_reference(harness: Harness) -> None:
    """No reference to a block is left when `append` returns.

    Hand the sink copies of each block, and see whether they are freed.
    """
    kept: set[str] = set()

    def around(name: str, method: Callable[..., object], *arguments: tracekit.Block) -> object:
        if name != "append":
            return method(*arguments)
        block = tuple(piece._replace(values=piece.values.copy()) for piece in arguments[0])
        references = [(piece.array.path, weakref.ref(piece.values)) for piece in block]
        method(block)
        del block
        if any(reference() is not None for _, reference in references):
            gc.collect()
        kept.update(path for path, reference in references if reference() is not None)
        return None

    sink = samples.intercept(harness.info, around)
    with harness.writer(samples.schema(1, 6), sink=sink) as writer:
        for start in (0, 3):
            writer.append(**samples.draws(0, start, start + 3))
            writer.flush()
    require(not kept, f"after `append` it still held the values of {sorted(kept)}")


@rule("memory.lazy", "In `finalize` and `manifest`, touch only metadata.")
def lazy(harness: Harness) -> Evidence:
    """Finalizing, opening and splitting off warmup read no draws.

    Measure what finalizing, opening and splitting off warmup read and keep.
    """
    run = _measured(harness, _MANY)
    grown, read = run["opened"] - run["written"], run["read_by_opening"]
    require(
        grown <= BUDGET_MIB and read <= _TRACE_MIB / 10,
        f"finalizing, opening and splitting {_TRACE_MIB:.0f} MiB read {read:.0f} MiB, "
        f"and raised the peak by {grown:.0f} MiB",
    )
    if harness.is_remote or not os.path.exists("/proc/self/io"):
        return Evidence(not_checked="the bytes read, which only Linux counts, and only for files")
    return Evidence()


@rule("memory.series", "In `read`, load only the chunks that the region touches.")
def series(harness: Harness) -> None:
    """One scalar's series does not load its array.

    Measure the reading of one scalar's draws.
    """
    run = _measured(harness, _MANY)
    grown = run["series"] - run["opened"]
    require(grown <= BUDGET_MIB, f"one scalar's series raised the peak by {grown:.0f} MiB")


@rule("backpressure.budget", "Do not queue: `append` must return only when the block is stored.")
def budget(harness: Harness) -> None:
    """A producer at full speed stays within the floor plus the budget.

    Compare the peak of a producer at full speed with the floor.
    """
    over = _measured(harness, _MANY)["written"] - _measured(harness, _FEW)["written"]
    problem = f"a run with a budget of {BUDGET_MIB} MiB took {over:.0f} MiB over the floor"
    require(over <= BUDGET_MIB, problem)


@rule(
    "backpressure.errors",
    "After a failed `append`, `finalize` must still take the last commit.",
    shows="correctness",
)
def errors(harness: Harness) -> None:
    """A failed `append` reaches the producer, and the last commit survives it.

    Make `append` raise after it has stored its block.
    """
    cause, is_broken = OSError("a fault, made by the suite"), False

    def around(name: str, method: Callable[..., object], *arguments: object) -> object:
        result = method(*arguments)
        if is_broken and name == "append":
            raise cause
        return result

    schema, sink = samples.schema(1, 200, MEASURED_WIDTH), samples.intercept(harness.info, around)
    try:
        with harness.writer(schema, sink=sink, memory_budget="4MiB") as writer:
            writer.append(**samples.draws(0, 0, 5, MEASURED_WIDTH))
            writer.flush()
            is_broken = True
            writer.append(**samples.draws(0, 5, 200, MEASURED_WIDTH))
    except tracekit.SinkError as error:
        require(error.__cause__ is cause, f"the producer got another error: {error}")
    else:
        raise RuleFailed("the error never reached the producer")
    samples.require_trace(harness, "failed", 5, width=MEASURED_WIDTH)
