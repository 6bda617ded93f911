"""Concurrent writers: guests that append from other processes, and guests that are given up."""

import contextlib
import dataclasses
import random
import signal
import time
from collections.abc import Iterator
from typing import Any

from tracekit_conformance import samples
from tracekit_conformance.probes import STEP, WIDTH
from tracekit_conformance.rules import Broken, NotApplicable, require, rule
from tracekit_conformance.subject import Subject

_DRAWS = 5 * STEP


@contextlib.contextmanager
def _hosting(subject: Subject) -> Iterator[tuple[Any, str]]:
    """The writer's sink, at a trace of three chains with no draws yet, and its location."""
    if not subject.info.concurrent_writers:
        raise NotApplicable("the sink does not claim concurrent_writers")
    location = subject.new_location()
    subject.writer(location, samples.schema(3, _DRAWS, WIDTH)).finalize()
    with contextlib.closing(subject.info.open(subject.target(location), True)) as sink:
        manifest = sink.manifest()
        assert manifest is not None
        sink.declare(manifest.layout)
        yield sink, location


def _require_committed(subject: Subject, sink: Any, location: str, *counts: int) -> None:
    manifest = sink.manifest()
    sink.commit(dataclasses.replace(manifest, counts=dict.fromkeys(manifest.counts, counts)))
    with subject.open(location) as trace:
        samples.require_draws(trace, WIDTH)


def _require_refused(guest: Any, what: str) -> None:
    try:
        samples.append(guest, 0, 0, STEP, WIDTH)
        guest.sync()
    except Exception:
        return
    raise Broken(f"a guest could still append after {what}")


@rule("concurrency.guests", "Let guests append without the lock, and make it durable in `sync`.")
def guests(subject: Subject) -> None:
    with _hosting(subject) as (sink, location), contextlib.ExitStack() as stack:
        probes = []
        for chain in (0, 1):
            sink.admit(ticket := f"guest{chain}")
            task = subject.probe(
                "append_as_guest", location, ticket=ticket, chain=chain, count=_DRAWS
            )
            probes.append(stack.enter_context(task))
        samples.append(sink, 2, 0, STEP, WIDTH)
        _require_committed(subject, sink, location, 0, 0, STEP)
        for probe in probes:
            probe.next()
            probe.process.kill()
        _require_committed(subject, sink, location, _DRAWS, _DRAWS, STEP)


@rule("concurrency.tickets", "In `join` and before each write, check that the ticket is there.")
def tickets(subject: Subject) -> None:
    with _hosting(subject) as (sink, location), contextlib.ExitStack() as stack:

        def joined(ticket: str) -> Any:
            guest: Any = subject.info.open(subject.target(location), False)
            stack.callback(guest.close)
            guest.join(ticket)
            return guest

        stranger = None
        with contextlib.suppress(Exception):
            stranger = joined("unknown")
        require(stranger is None, "a guest joined with a ticket that was never admitted")
        for ticket in ("revoked", "outlived"):
            sink.admit(ticket)
        revoked, outlived = joined("revoked"), joined("outlived")
        sink.revoke("revoked")
        _require_refused(revoked, "its ticket was revoked")
        samples.append(outlived, 0, 0, STEP, WIDTH)
        layout = sink.manifest().layout
        sink.close()
        with contextlib.closing(subject.info.open(subject.target(location), True)) as successor:
            successor.declare(layout)
            _require_refused(outlived, "another writer had taken over")


@rule("concurrency.fencing", "Make the check of the ticket and the write one atomic step.")
def fencing(subject: Subject) -> None:
    """A guest that writes wrong values without pause is frozen, replaced, and woken again."""
    moments = random.Random(0)
    with _hosting(subject) as (sink, location), subject.probe("haunt", location) as probe:
        for attempt in range(3 * subject.kills):
            # A store that tells versions by their content must not see the right ones twice.
            samples.append(sink, 0, 0, _DRAWS, WIDTH, error=-1)
            sink.admit(ticket := f"ghost{attempt}")
            probe.tell(ticket)
            probe.next()
            time.sleep(moments.random() / 50)
            probe.process.send_signal(signal.SIGSTOP)
            time.sleep(0.02)
            sink.revoke(ticket)
            samples.append(sink, 0, 0, _DRAWS, WIDTH)
            probe.process.send_signal(signal.SIGCONT)
            require(probe.next() == "refused", "a guest went on appending with a revoked ticket")
            _require_committed(subject, sink, location, _DRAWS, 0, 0)
