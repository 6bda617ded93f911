"""Trying every crash and every failure of one workload, and explaining the first that does harm."""

import errno
import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from tracekit_conformance.crashes import states
from tracekit_conformance.crashes.states import Crash, Log, Name, Operation, State
from tracekit_conformance.crashes.workloads import Inspection, Workload


class Fault(NamedTuple):
    """What is to go wrong with the operation at a position in the log."""

    position: int
    error: int | None
    """Its error number, or None for a write that is short."""
    lasts: bool = False
    """Whether every later write fails too, as on a disk that stays full."""


@dataclass(frozen=True)
class Run:
    """What happened when a workload ran."""

    log: Log
    moment: int
    """The moment at which it ended."""
    error: str | None = None
    """What the call at that moment raised."""
    death: str | None = None
    """How the process ended, if it did not return."""
    is_still_locked: bool = False
    unseen: str | None = None
    """Why the log is not all that the sink did, if it is not."""


class Site(Protocol):
    """The place where one workload runs, again and again: a folder, or a prefix in a bucket."""

    errors: tuple[int, ...]
    """The errors that an operation can be made to fail with."""
    has_atomic_writes: bool

    def run(self, fault: Fault | None = None, *, with_changes: bool = True) -> Run:
        """Run the workload from its start. The log needs its changes only `with_changes`."""

    def state(self) -> State:
        """Return what the place holds now."""

    def inspect(self, state: State) -> Inspection:
        """Make the place hold this state, and inspect the trace in it."""


class Finding(NamedTuple):
    """What a search came to."""

    tried: int = 0
    problem: str = ""
    hint: str = ""
    not_checked: str = ""


def failure_without_crash(problem: str) -> Finding:
    """Return the finding that a sink cannot run a workload even when nothing goes wrong."""
    return Finding(0, problem, "This took no crash, so start with the rules for correctness.")


class Search:
    """One workload at one site. Each different state is inspected once."""

    def __init__(self, site: Site, work: Workload) -> None:
        self._site, self._work = site, work
        self._inspections: dict[bytes, Inspection] = {}

    def find(self, method: str) -> Finding:
        """Record the workload, make sure that the record is whole, and search by this method."""
        run, doing = self._site.run(), self._work.doing
        if problem := run.error or run.death:
            when = self._work.describe(run.moment)
            return failure_without_crash(f"while {doing}, the sink failed {when}: {problem}")
        if run.unseen:
            return Finding(not_checked=run.unseen)
        search: Callable[[Run], Finding] = getattr(self, method)
        return search(run)

    def kills(self, run: Run) -> Finding:
        """Try the state after each operation."""
        tears = not self._site.has_atomic_writes
        return self._first_harm(states.kill_states(run.log, run.moment, tears=tears), self._of_kill)

    def power_cuts(self, run: Run) -> Finding:
        """Try the states in which unsynced operations are undone, unless a kill is enough."""
        if (finding := self.kills(run)).problem:
            return finding
        return self._first_harm(states.power_cut_states(run.log, run.moment), self._of_power_cut)

    def failed_writes(self, run: Run) -> Finding:
        """Fail each write, sync and rename in turn, with each error. Then fill the disk at each."""
        kinds = dict(enumerate(each.kind for each in run.log.operations))
        errors = self._site.errors
        faults = [
            Fault(i, error) for i, kind in kinds.items() if kind != "other" for error in errors
        ]
        if errno.ENOSPC in errors:
            faults += [Fault(i, errno.ENOSPC, True) for i, kind in kinds.items() if kind == "write"]
        return self._first_fault(faults)

    def short_writes(self, run: Run) -> Finding:
        """Make each write short in turn."""
        operations = enumerate(run.log.operations)
        return self._first_fault([Fault(i, None) for i, each in operations if each.can_be_short])

    def _inspect(self, state: State) -> Inspection:
        digest = hashlib.sha256()
        for path, content in sorted(state.items()):
            data = content if isinstance(content, bytes) else repr(content).encode()
            digest.update(repr((path, type(content), len(data))).encode() + data)
        if (key := digest.digest()) not in self._inspections:
            self._inspections[key] = self._site.inspect(state)
        return self._inspections[key]

    def loss(self, found: Inspection, moment: int) -> str:
        """Say what is wrong with a trace that was found after a crash at this moment, or ""."""
        work = self._work
        if found.commit is None:
            return f"the whole trace was lost: {found.problem}"
        if found.commit not in (allowed := work.allowed[moment]):
            lost = min(allowed - {0}, default=0)
            return f"{work.name(lost)}, was lost: a reader found {work.name(found.commit)}"
        if found.problem and found.stage == "reading":
            return f"the trace opened at {work.name(found.commit)}, but {found.problem}"
        return found.problem and f"a new writer could not carry on: {found.problem}"

    def _first_harm(
        self, crashes: Iterable[Crash], explain: Callable[[Crash, int, Inspection], tuple[str, str]]
    ) -> Finding:
        for crash in crashes:
            found = self._inspect(crash.state)
            for moment in crash.moments:
                if loss := self.loss(found, moment):
                    cause, hint = explain(crash, moment, found)
                    problem = f"while {self._work.doing}, {cause}, {loss}"
                    return Finding(len(self._inspections), problem, hint)
        return Finding(len(self._inspections))

    def _of_kill(self, crash: Crash, moment: int, found: Inspection) -> tuple[str, str]:
        """Return when a kill did harm, and a hint for that."""
        work, last = self._work, crash.after
        cause = f"with a kill {work.describe(moment)}"
        if last is not None and moment == last.moment:
            cause += f", {'in the middle of' if crash.is_torn else 'just after'} `{last.text}`"
        method = work.calls[(moment - 1) // 2].method
        if found.commit is not None and found.commit not in work.allowed[moment]:
            if moment % 2 == 0 and method in ("commit", "finalize"):
                return cause, f"Store the manifest before `{method}` returns."
            return cause, "Keep the old manifest until one atomic step puts the new in its place."
        if found.is_refusal:
            return cause, (
                "Know your own leftovers, a half-written manifest included, from a user's files, "
                "and take a lock that dies with its process, such as `sinkkit.WriterLock`."
            )
        if found.stage == "resuming":
            return cause, "Have a new writer discard, or write over, what is past the last commit."
        if method == "clear":
            return cause, "In `clear`, remove the manifest first, in one step."
        changes = last.changes if last else ()
        if changes and not any(isinstance(change, Name) for change in changes):
            return cause, (
                "Never change in place what a commit needs. Write a new file, fsync it, and rename "
                "it over the old one."
            )
        if found.stage == "reading" and found.commit == max(work.allowed[moment]) != min(
            work.allowed[moment]
        ):
            return cause, f"In `{method}`, store every appended value before the manifest."
        return cause, (
            f"In `{method}`, remove nothing that the last commit needs, and give a file its name "
            "only when it is whole."
        )

    def _of_power_cut(self, crash: Crash, moment: int, found: Inspection) -> tuple[str, str]:
        """Return what a power cut undid, and a hint for that."""
        assert crash.after is not None
        cut = f"a power cut {self._work.describe(moment)}"
        deadline = f"before `{crash.after.text}`"
        if moment != crash.after.moment:
            deadline = f"before `{self._work.calls[(moment - 1) // 2].method}` returns"
        if (undone := crash.undone) is None:
            hint = f"Fsync each file that you wrote, and each folder that you changed, {deadline}."
            return f"with {cut} that undid all that was not synced", hint
        if any(isinstance(change, Name) for change in undone.changes):
            hint = f"Fsync the folder that `{undone.text}` changes, {deadline}."
            return f"after `{undone.text}` with no fsync of its folder, and {cut}", hint
        hint = f"Flush and fsync the file after `{undone.text}`, {deadline}."
        if undone.text == crash.after.text and moment == crash.after.moment:
            hint = "A power cut can tear a write, so write a new file, fsync it, and rename it."
        elif found.stage == "resuming":
            hint += " Or have a new writer discard what is past the last commit."
        return f"after `{undone.text}` with no fsync of the file, and {cut}", hint

    def _first_fault(self, faults: list[Fault]) -> Finding:
        tried = 0
        for fault in faults:
            run = self._site.run(fault, with_changes=False)
            if fault.position >= len(run.log.operations):
                continue  # The sink does not do the same in every run.
            tried += 1
            failed = run.log.operations[fault.position]
            if harm := self._harm_of(fault, run):
                how = f"failed with {errno.errorcode[fault.error]}" if fault.error else "was short"
                cause = f"`{failed.text}` {how} {self._work.describe(failed.moment)}"
                cause += ", and so did each later write" if fault.lasts else ""
                return Finding(tried, f"while {self._work.doing}, {cause}. {harm[0]}", harm[1])
        return Finding(tried)

    def _harm_of(self, fault: Fault, run: Run) -> tuple[str, str] | None:
        """Return the harm that a fault has just done in a run, if any, and a hint for that."""
        if run.death:
            return f"Then {run.death}", "Raise an exception when a write fails."
        if loss := self.loss(self._inspect(self._site.state()), run.moment):
            if run.error:
                hint = "After an error, leave the last commit whole, and publish no partial file."
                return f"The sink raised, but {loss}", hint
            short = "`write` may take only some of the bytes: write the rest, or raise."
            return (
                f"The sink raised nothing, and {loss}",
                "Let the error escape." if fault.error else short,
            )
        if run.is_still_locked and not fault.lasts:  # On a full disk, opening may fail by itself.
            hint = "Release the lock in `close`, whatever has failed before."
            return "After `close`, the same process could not open a new writer", hint
        is_sync = run.log.operations[fault.position].kind == "sync"
        if is_sync and not run.error and (loss := self._loss_of_sync(fault)):
            hint = "Let the error escape. A failed fsync may drop the data, so do not retry it."
            return f"The sink raised nothing, and without those data {loss}", hint
        return None

    def _loss_of_sync(self, fault: Fault) -> str:
        """Say what is lost if the data that a failed fsync was for never reach the disk.

        A folder's fsync is let off, since some file systems refuse every one.
        """
        run = self._site.run(fault)
        unsynced: list[Operation] = []
        for each in run.log.operations[: fault.position]:
            unsynced = states.still_unsynced([*unsynced, each], each.synced)
        files = {n for each in run.log.operations[fault.position :][:1] for n in each.synced}
        files -= run.log.folders
        lost = {change for each in unsynced for change in each.changes if change.node in files}
        state = run.log.state(run.log.operations, without=lost)
        return self.loss(self._inspect(state), run.moment)
