"""Rules for kills, power cuts, failed writes and short writes."""

import random
import time

from tracekit_conformance import samples, tasks
from tracekit_conformance.crashes import bucket
from tracekit_conformance.crashes.verdict import evidence_of, search_in_child
from tracekit_conformance.harness import Harness, NotChecked
from tracekit_conformance.rules import (
    Evidence,
    NotApplicable,
    require,
    rule,
)
from tracekit_conformance.samples import STEP, await_commit

_EXTRA_KILLS_AT_COMMITS = 6  # On a busy machine, such a kill can come too late.


@rule(
    "durability.kills",
    "In `commit`, store all appends first, and then replace the manifest in one step.",
    shows="kills",
    is_long=True,
)
def kills(harness: Harness) -> Evidence:
    """A kill after any operation, or in the middle of a write, loses no commit and leaves no lock.

    Try the state after each operation or, where they cannot be recorded, kill real writers.
    """
    try:
        return _search(harness, "kills")
    except NotChecked as reason:
        harness.use_new_location()
        count = _kill_writers(harness)
        return Evidence(
            not_checked=f"every crash point, as {reason}; {count} real kills did no harm"
        )


@rule(
    "durability.power-cuts",
    "Fsync each file, and each folder of a new name.",
    shows="power cuts",
    is_long=True,
)
def power_cuts(harness: Harness) -> Evidence:
    """A power cut loses no commit, whichever unsynced operation it undoes.

    Try the states in which what was not synced is lost.
    """
    if harness.is_remote:
        raise NotChecked("only the server can keep the writes that it has confirmed")
    return _search(harness, "power_cuts")


@rule(
    "durability.failed-writes",
    "Let write errors escape, and never harm what is committed.",
    is_long=True,
)
def failed_writes(harness: Harness) -> Evidence:
    """Whichever write, sync or rename fails, the sink raises or does the job, and loses no commit.

    Fail each operation in turn or, where that cannot be done, all those of some methods.
    """
    try:
        return _search(harness, "failed_writes")
    except NotChecked as reason:
        if harness.is_remote:
            raise
        _refuse_all_writes(harness)
        return Evidence(not_checked=f"each write in turn, as {reason}; refusing all did no harm")


@rule(
    "durability.short-writes",
    "`write` may take only some of the bytes: write the rest.",
    is_long=True,
)
def short_writes(harness: Harness) -> Evidence:
    """Whichever write takes only half of its bytes, the sink raises or does the job.

    Have each write in turn take only half of its bytes.
    """
    if harness.is_remote:
        raise NotApplicable("a server stores an object whole, or not at all")
    return _search(harness, "short_writes")


def _search(harness: Harness, method: str) -> Evidence:
    """Search every workload by this method of `Search`."""
    if harness.is_remote:
        return evidence_of(bucket.search_all(harness, method))
    names = "concurrent_writers", "swaps", "keeps_additions"
    flags = {name: getattr(harness.info, name) for name in names}
    return search_in_child(harness, "folder", "search_all", method, flags)


def _kill_writers(harness: Harness) -> int:
    """Kill writers at random moments, and just as a commit appears. Return how many.

    Each writer first clears the last one's trace, so the kill must have freed its lock.
    """
    moments, count = random.Random(0), harness.kills + _EXTRA_KILLS_AT_COMMITS
    for attempt in range(count):
        with harness.start_child(tasks.write_until_killed) as child:
            promised = child.receive()
            time.sleep(moments.random() / 4)
            # The worst moment is just as a commit appears, if it came too early.
            if attempt % 2 or attempt >= harness.kills:
                await_commit(harness, child)
            child.process.kill()
            promised = max([promised, *child.reports()])
        with harness.open() as trace:
            lost = f"a writer was killed with {promised} draws committed, and {trace.draws} open"
            require(trace.draws >= promised, lost)
            require(trace.status == "running", f"a killed run has the status {trace.status!r}")
            samples.require_draws(trace)
    return count


def _refuse_all_writes(harness: Harness) -> None:
    """Have the system refuse the writes of some of the sink's methods."""
    for during in (["append"], ["commit", "finalize"], ["append", "commit", "finalize"]):
        harness.use_new_location()
        with harness.start_child(tasks.write_while_refused, during) as child:
            raised = child.receive()
        with harness.open() as trace:
            committed = STEP if raised else 3 * STEP
            require(trace.draws >= committed, f"after refusals in {during}, it opened as {trace!r}")
            samples.require_draws(trace)
