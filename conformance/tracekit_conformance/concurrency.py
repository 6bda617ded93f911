"""Rules for concurrent writers: guests that append from other processes, and revoked guests."""

import contextlib
import dataclasses
import random
import signal
import time
from collections.abc import Iterator
from typing import cast

from tracekit import ConcurrentSink
from tracekit_conformance import samples, tasks
from tracekit_conformance.crashes.verdict import search_in_child
from tracekit_conformance.harness import Harness, NotChecked
from tracekit_conformance.rules import Evidence, RuleFailed, require, rule
from tracekit_conformance.samples import STEP

_FLAG = "concurrent_writers"
_DRAWS = 5 * STEP


@contextlib.contextmanager
def _writer_sink(harness: Harness) -> Iterator[ConcurrentSink]:
    """Open the writer's sink, at a trace of three chains that has no draws yet."""
    harness.writer(samples.schema(3, _DRAWS)).finalize()
    with harness.open_sink(writable=True) as sink:
        sink.declare(samples.manifest_of(sink).layout)
        yield cast(ConcurrentSink, sink)


def _commit_and_check(harness: Harness, sink: ConcurrentSink, *counts: int) -> None:
    """Commit this many draws of each chain, and fail unless they read back."""
    manifest = samples.manifest_of(sink)
    sink.commit(dataclasses.replace(manifest, counts=dict.fromkeys(manifest.counts, counts)))
    samples.require_trace(harness, manifest.status, *counts)


def _can_join(harness: Harness, ticket: str) -> bool:
    """Return whether a guest can join. A sink may refuse with any exception."""
    with contextlib.suppress(Exception), harness.join_as_guest(ticket):
        return True
    return False


def _require_refused(guest: ConcurrentSink, what: str) -> None:
    """Fail if a guest can still append."""
    try:
        samples.append(guest, 0, 0, STEP)
        guest.sync()
    except Exception:  # a sink may refuse with any exception
        return
    raise RuleFailed(f"a guest could still append after {what}")


@rule("concurrency.guests", "Let guests append without the lock, and fsync in `sync`.", needs=_FLAG)
def guests(harness: Harness) -> None:
    """The writer can commit what guests in other processes have appended and synced.

    Commit what two guests have appended and synced, after they are killed.
    """
    with _writer_sink(harness) as sink, contextlib.ExitStack() as stack:
        children = []
        for chain in (0, 1):
            sink.admit(ticket := f"guest{chain}")
            child = harness.start_child(tasks.append_as_guest, ticket, chain, _DRAWS)
            children.append(stack.enter_context(child))
        samples.append(sink, 2, 0, STEP)
        _commit_and_check(harness, sink, 0, 0, STEP)
        for guest in children:
            guest.receive()
            guest.process.kill()
        _commit_and_check(harness, sink, _DRAWS, _DRAWS, STEP)


@rule("concurrency.early-guests", "Keep tickets apart from the trace's own files.", needs=_FLAG)
def early_guests(harness: Harness) -> None:
    """A guest can join before there is a trace, and the writer's first `clear` revokes it.

    Admit a guest before there is a trace. The writer's first `clear` must then revoke it.
    """
    with harness.open_sink(writable=True) as sink, contextlib.ExitStack() as stack:
        cast(ConcurrentSink, sink).admit("early")
        stack.enter_context(harness.join_as_guest("early"))
        require(sink.manifest() is None, "a target with only a ticket has a manifest")
        sink.clear()
        hint = "Remove every earlier ticket in a writer's first `declare` or `clear`."
        require(not _can_join(harness, "early"), "a ticket outlived the first `clear`", hint)


@rule("concurrency.tickets", "Check the ticket in `join`, and before each write.", needs=_FLAG)
def tickets(harness: Harness) -> None:
    """A guest cannot join with an unknown ticket, nor append with a revoked or outdated one.

    Try an unknown ticket, a revoked one, and one from before another writer took over.
    """
    with _writer_sink(harness) as sink, contextlib.ExitStack() as stack:
        require(not _can_join(harness, "unknown"), "a guest joined with a ticket never admitted")
        sink.admit("revoked")
        sink.admit("outlived")
        revoked = stack.enter_context(harness.join_as_guest("revoked"))
        outlived = stack.enter_context(harness.join_as_guest("outlived"))
        sink.revoke("revoked")
        _require_refused(revoked, "its ticket was revoked")
        samples.append(outlived, 0, 0, STEP)
        layout = samples.manifest_of(sink).layout
        sink.close()
        with harness.open_sink(writable=True) as successor:
            successor.declare(layout)
            _require_refused(outlived, "another writer had taken over")


@rule(
    "concurrency.fencing",
    "Check the ticket and write in one atomic step.",
    needs=_FLAG,
    is_long=True,
)
def fencing(harness: Harness) -> Evidence:
    """A guest that is paused before any of its operations, revoked and woken replaces nothing.

    Freeze a guest that is writing wrong values, revoke it, write the right ones, and wake it.
    """
    try:
        return search_in_child(harness, "pauses", "revoke_between_operations")
    except NotChecked as reason:
        harness.use_new_location()
        _freeze_at_random(harness)
        return Evidence(not_checked=f"every moment, as {reason}; random ones did no harm")


def _freeze_at_random(harness: Harness) -> None:
    moments = random.Random(0)
    with _writer_sink(harness) as sink, harness.start_child(tasks.append_until_revoked) as guest:
        for attempt in range(3 * harness.kills):
            # A store that tells versions by their content must not see the right ones twice.
            samples.append(sink, 0, 0, _DRAWS, error=-1)
            sink.admit(ticket := f"frozen{attempt}")
            guest.send(ticket)
            guest.receive()
            time.sleep(moments.random() / 50)
            guest.process.send_signal(signal.SIGSTOP)
            time.sleep(0.02)
            sink.revoke(ticket)
            samples.append(sink, 0, 0, _DRAWS)
            guest.process.send_signal(signal.SIGCONT)
            require(guest.receive() == "refused", "a guest kept appending with a revoked ticket")
            _commit_and_check(harness, sink, _DRAWS, 0, 0)
