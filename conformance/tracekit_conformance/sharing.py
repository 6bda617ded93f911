"""Rules for other processes at the same target: readers, a second writer, and a takeover."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

import tracekit
from tracekit_conformance import samples, tasks
from tracekit_conformance.crashes.verdict import search_in_child
from tracekit_conformance.driver import ModelledSink, partly_written
from tracekit_conformance.harness import Harness
from tracekit_conformance.rules import Evidence, NotApplicable, RuleFailed, explain, require, rule
from tracekit_conformance.samples import STEP, await_commit


@rule(
    "durability.live-readers",
    "Let readers in without a lock, and show them only whole commits.",
    shows="concurrency",
)
def live_readers(harness: Harness) -> None:
    """Readers that keep opening the trace, or hold it, see whole commits and do no harm.

    Open a trace again and again while it is being written, and hold it open too.
    """
    with harness.start_child(tasks.write_until_killed) as child:
        child.receive()
        with harness.open() as held:
            seen = held.draws
            for _ in range(10):
                await_commit(harness, child)
                with harness.open() as trace:
                    require(trace.draws > seen, f"a reader went from {seen} to {trace.draws} draws")
                    samples.require_draws(trace, last=2 * STEP)
                    seen = trace.draws
            samples.require_draws(held)
        require(child.process.poll() is None, "the writer died while it was being read")


@rule("durability.harmless-readers", "Change nothing in a reader.", shows="concurrency")
def harmless_readers(harness: Harness) -> Evidence:
    """A reader that comes before any of a writer's operations does it no harm.

    Have a reader come and go before each of a writer's operations.
    """
    return search_in_child(harness, "pauses", "read_between_operations")


@rule(
    "durability.one-writer",
    "Take a lock that dies with its process, or else raise TargetError.",
    shows="concurrency",
)
def one_writer(harness: Harness) -> None:
    """A second writer, in any process, is refused, and the first goes on unharmed.

    Start a second writer between two commits of the first, which must then finish unharmed.

    The first waits meanwhile. If it kept committing, the two might notice each other by chance.
    """
    if harness.is_remote:
        raise NotApplicable("object stores have no locks")
    with harness.start_child(tasks.write_with_a_pause) as child:
        require((first := child.receive()) == "paused", f"the first writer failed: {first}")
        _require_refused(harness, "a second writer")
        child.send("go on")
        error_of_first = child.receive()
    require(not error_of_first, f"a second writer was refused too late: {error_of_first}")
    samples.require_trace(harness, "complete", 2 * STEP)
    harness.use_new_location()
    with partly_written(harness) as model:
        hint = "Lock with `flock`. A lock from `lockf` or `fcntl` keeps out only other processes."
        _require_refused(harness, "a second writer in the same process", hint)
        model.append(0, 2)
        model.commit()
        model.check()


def _require_refused(harness: Harness, who: str, hint: str = "") -> None:
    try:
        with harness.writer(samples.schema(1, STEP), overwrite=True) as writer:
            writer.append(**samples.draws(0, 0, STEP))
    except tracekit.TargetError:
        return
    except tracekit.SinkError as error:
        raise RuleFailed(f"{who} did not get a TargetError, but: {error}") from error
    raise RuleFailed(f"{who} was not refused, and replaced the first one's trace", hint)


@contextlib.contextmanager
def _replaced_writer(harness: Harness) -> Iterator[ModelledSink]:
    """Yield a writer whose target another has taken. Afterwards, check the other's trace."""
    path = Path(harness.location)
    with partly_written(harness) as first:
        if not harness.is_remote:
            for each in list(path.parent.glob(f"{path.name}*")):  # a lock may lie beside it
                each.rename(each.with_name(f"moved-{each.name}"))
        try:
            second = ModelledSink(harness, seed=1)
        except tracekit.TargetError:
            raise NotApplicable("the sink's lock keeps a second writer out even then") from None
        with contextlib.closing(second):
            second.create()
            second.append(0, 10)
            second.append(1, 10)
            second.commit()
        first.call = lambda method, *arguments: getattr(first.sink, method)(*arguments)
        yield first
    second.check()


@rule(
    "durability.replaced",
    "In a writer's `manifest` too, read what is at the place that you write to.",
    shows="concurrency",
)
def replaced(harness: Harness) -> None:
    """A writer that has been replaced either sees so in `manifest`, or harms nothing.

    Have a writer that was replaced go on for as long as its manifest seems to be its own.
    """
    with _replaced_writer(harness) as first, contextlib.suppress(Exception):
        if first.sink.manifest() == first.committed.manifest:
            first.append(0, 3)
            first.commit()


@rule(
    "durability.takeover",
    "Check for a new writer before each write, and raise TargetError.",
    shows="concurrency",
    needs="detects_takeover",
)
def takeover(harness: Harness) -> None:
    """Each write of a writer that has been replaced raises `TargetError`, and harms nothing.

    Move a trace away while it is being written, and have another writer take its place.
    """
    with _replaced_writer(harness) as first:
        writes: dict[str, Callable[[], object]] = {
            "append": lambda: first.append(0, 3),
            "commit": first.commit,
            "finalize": lambda: first.commit(final=True),
            "clear": lambda: first.call("clear"),
        }
        for method, write in writes.items():
            try:
                write()
            except tracekit.TargetError:
                pass
            except Exception as error:
                raise RuleFailed(f"after a takeover, `{method}` raised {explain(error)}") from error
            else:
                raise RuleFailed(f"`{method}` succeeded after another writer had taken over")
        with contextlib.suppress(tracekit.TargetError):  # One that changes nothing need not raise.
            first.call("declare", tracekit.Layout(()))
