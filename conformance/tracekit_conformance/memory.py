"""Memory and backpressure. Sizes are in MiB, and peaks are those of a process of their own."""

import gc
import weakref
from typing import Any

import tracekit
from tracekit_conformance import samples
from tracekit_conformance.probes import BUDGET, MEASURED_WIDTH
from tracekit_conformance.rules import Broken, require, rule
from tracekit_conformance.subject import Subject

_FEW, _SOME, _MANY = 2, 160, 1600
_TRACE = _MANY * MEASURED_WIDTH * 8 / 2**20


def _measured(subject: Subject, draws: int) -> dict[str, float]:
    if draws not in subject.measurements:
        with subject.probe("measure", subject.new_location(), count=draws) as probe:
            subject.measurements[draws] = probe.next()
    return subject.measurements[draws]


@rule("memory.flat", "Keep nothing for each block or chunk: no cache, no list of pending writes.")
def flat(subject: Subject) -> None:
    some, many = (_measured(subject, draws)["written"] for draws in (_SOME, _MANY))
    require(
        many <= 1.05 * some, f"ten times the draws took the peak from {some:.0f} to {many:.0f} MiB"
    )


@rule("memory.no-reference", "Finish writing, or copy, before `append` returns.")
def no_reference(subject: Subject) -> None:
    kept: list[str] = []

    def around(name: str, method: Any, *arguments: Any) -> Any:
        if name != "append":
            return method(*arguments)
        block = tuple(piece._replace(values=piece.values.copy()) for piece in arguments[0])
        references = [(piece.array.path, weakref.ref(piece.values)) for piece in block]
        method(block)
        del block
        if any(reference() is not None for _, reference in references):
            gc.collect()
        kept.extend(path for path, reference in references if reference() is not None)
        return None

    sink = samples.intercepted(subject.info, around)
    with subject.writer(subject.new_location(), samples.schema(1, 6, 100), sink=sink) as writer:
        for start in (0, 3):
            writer.append(**samples.draws(0, start, start + 3, 100))
            writer.flush()
    require(not kept, f"after `append` it still held the values of {sorted(set(kept))}")


@rule("memory.lazy", "In `finalize` and `manifest`, touch only metadata.")
def lazy(subject: Subject) -> None:
    run = _measured(subject, _MANY)
    grown, read = run["opened"] - run["written"], run["read_by_opening"]
    require(
        grown <= BUDGET and read <= _TRACE / 10,
        f"finalizing, opening and splitting {_TRACE:.0f} MiB read {read:.0f} MiB, "
        f"and raised the peak by {grown:.0f} MiB",
    )


@rule("memory.series", "In `read`, load only the chunks that the region touches.")
def series(subject: Subject) -> None:
    run = _measured(subject, _MANY)
    grown = run["series"] - run["opened"]
    require(grown <= BUDGET, f"one scalar's series raised the peak by {grown:.0f} MiB")


@rule("backpressure.budget", "Do not queue: `append` must return only when the block is stored.")
def budget(subject: Subject) -> None:
    floor, peak = (_measured(subject, draws)["written"] for draws in (_FEW, _MANY))
    require(
        peak <= floor + BUDGET,
        f"a fast producer with a budget of {BUDGET} MiB took {peak - floor:.0f} MiB over the floor",
    )


@rule("backpressure.errors", "After a failed `append`, `finalize` must still take the last commit.")
def errors(subject: Subject) -> None:
    location, cause, broken = subject.new_location(), OSError("a fault, made by the suite"), False

    def around(name: str, method: Any, *arguments: Any) -> Any:
        result = method(*arguments)
        if broken and name == "append":
            raise cause
        return result

    sink = samples.intercepted(subject.info, around)
    try:
        schema = samples.schema(1, 200, MEASURED_WIDTH)
        with subject.writer(location, schema, sink=sink, memory_budget="4MiB") as writer:
            writer.append(**samples.draws(0, 0, 5, MEASURED_WIDTH))
            writer.flush()
            broken = True
            writer.append(**samples.draws(0, 5, 200, MEASURED_WIDTH))
    except tracekit.SinkError as error:
        require(error.__cause__ is cause, f"the producer got another error: {error}")
    else:
        raise Broken("the producer never heard of the error")
    with subject.open(location) as trace:
        require((trace.status, trace.draws) == ("failed", 5), f"afterwards it opened as {trace!r}")
        samples.require_draws(trace, MEASURED_WIDTH)
