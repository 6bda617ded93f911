"""Durability: kills, writes that the system refuses, and other processes."""

import random
import time

import tracekit
from tracekit_conformance import samples
from tracekit_conformance.probes import STEP, WIDTH
from tracekit_conformance.rules import Broken, NotApplicable, require, require_same, rule
from tracekit_conformance.subject import Subject

_PATIENCE = 120


@rule("durability.kills", "In `commit`, make all appends durable first, then swap the manifest.")
def kills(subject: Subject) -> None:
    moments = random.Random(0)
    location = subject.new_location()  # each run overwrites the last, whose lock must not block it
    for attempt in range(subject.kills):
        with subject.probe("write_until_killed", location) as probe:
            promised = probe.next()
            time.sleep(moments.random() / 4)
            if attempt % 2:  # just as a commit appears: the worst moment, if it came too early
                _await_commit(subject, location)
            probe.process.kill()
            promised = max([promised, *probe.reports()])
        with subject.open(location) as trace:
            require(trace.draws >= promised, f"{promised} draws were committed; {trace.draws} open")
            require(trace.status == "running", f"a killed run has the status {trace.status!r}")
            samples.require_draws(trace, WIDTH)


@rule("durability.failed-writes", "Let write errors escape, and never harm what is committed.")
def failed_writes(subject: Subject) -> None:
    if subject.remote:
        raise NotApplicable("the system cannot be made to refuse writes to a remote target")
    for during in (["append"], ["commit"], ["append", "commit", "finalize"]):
        location = subject.new_location()
        with subject.probe("write_while_refused", location, during=during) as probe:
            heard = probe.next()
        require(heard or len(during) == 1, "every write was refused, but no error was raised")
        with subject.open(location) as trace:
            least = STEP if heard else 3 * STEP
            require(trace.draws >= least, f"after refusals in {during}, it opened as {trace!r}")
            samples.require_draws(trace, WIDTH)


@rule("durability.live-readers", "Let readers in without a lock, and show them only whole commits.")
def live_readers(subject: Subject) -> None:
    location, reader = subject.new_location(), subject.info.plain_reader
    with subject.probe("write_until_killed", location) as probe:
        probe.next()
        with subject.open(location) as held:
            seen = held.draws
            for _ in range(10):
                _await_commit(subject, location)
                with subject.open(location) as trace:
                    require(trace.draws > seen, f"a reader went from {seen} to {trace.draws} draws")
                    samples.require_draws(trace, WIDTH, last=2 * STEP)
                    seen = trace.draws
            samples.require_draws(held, WIDTH)
        if reader and subject.info.plain_readers_see_commits:
            with reader(subject.target(location)) as tree:
                lp = tree["sample_stats"]["lp"][1].values
            expected = samples.draws(1, 0, len(lp), WIDTH)["sample_stats"]["lp"]
            require_same(lp, expected, "to the plain reader, 'lp'")
        require(probe.process.poll() is None, "the writer died while it was being read")


@rule("durability.one-writer", "Take a lock that dies with its process, or else raise TargetError.")
def one_writer(subject: Subject) -> None:
    if subject.remote:
        raise NotApplicable("object stores have no locks")
    location = subject.new_location()
    with subject.probe("write_until_killed", location) as probe:
        probe.next()
        try:
            subject.writer(location, samples.schema(1, 1, 1), overwrite=True).finalize()
        except tracekit.TargetError:
            _await_commit(subject, location)
        except tracekit.SinkError as error:
            raise Broken(f"a second writer was not refused with TargetError: {error}") from error
        else:
            raise Broken("a second writer replaced a trace that was being written")


def _await_commit(subject: Subject, location: str) -> None:
    reader = subject.info.open(subject.target(location), False)
    try:
        first, deadline = reader.manifest(), time.monotonic() + _PATIENCE
        while reader.manifest() == first:
            require(time.monotonic() < deadline, f"a reader saw no new commit for {_PATIENCE} s")
    finally:
        reader.close()
