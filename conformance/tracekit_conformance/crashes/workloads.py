"""The short, fixed workloads whose crashes are tried, and what must be found after each crash."""

import contextlib
import ctypes
import mmap
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple, Self, cast

from tracekit import EditableSink, Manifest, Target, TargetError, TraceSink
from tracekit_conformance.driver import ModelledSink
from tracekit_conformance.harness import Harness
from tracekit_conformance.model import CHAINS, NO_TRACE, Commit, TraceModel
from tracekit_conformance.rules import explain, require
from tracekit_conformance.samples import describe_call

_GROUP = "log_likelihood"
_NOTES = {"": {"by": "the user"}}  # the attributes of an added group
_SETTLING = ("commit", "finalize", "replace_with")

Who = Literal["writer", "guest", "staged"]
"""The writer's sink, its guest's, or the sink of a trace that is to replace the writer's."""


class Call(NamedTuple):
    """One call to a sink. The method "open" makes the sink."""

    who: Who
    method: str
    arguments: tuple[Any, ...]


class Progress(ctypes.Structure):
    """How far a run has come."""

    _fields_ = (
        ("moment", ctypes.c_int),
        ("has_met_fault", ctypes.c_bool),
        ("is_still_locked", ctypes.c_bool),
    )

    @classmethod
    def shared(cls) -> Self:
        """Return one that this process shares with its later forks."""
        return cls.from_buffer(mmap.mmap(-1, mmap.PAGESIZE))


class Workload:
    """The calls that `set_up` a trace, and the `calls` after them, which are the ones to crash."""

    def __init__(self, doing: str, steps: Callable[["Workload"], None]) -> None:
        self.doing = doing
        self.set_up: list[Call] = []
        self.calls: list[Call] = []
        self.commits: list[Commit] = [NO_TRACE]
        self.who: Who = "writer"
        self.added_groups: list[str] = []
        self.model = TraceModel(self.call, compact=True)
        steps(self)
        self.call("close")
        self.allowed = self._allowed_commits()
        """For each moment, the commits that the trace may open at. Each call has two moments."""

    def call(self, method: str, *arguments: Any) -> None:
        """Add a call."""
        if self.model.committed is not self.commits[-1] and self.model.committed is not NO_TRACE:
            self.commits.append(self.model.committed)
        self.calls.append(Call(self.who, method, arguments))

    def begin(self) -> None:
        """Make all the calls so far part of the set-up, and open a new writer."""
        self.set_up, self.calls = self.calls, []
        self.call("open", True)

    def describe(self, moment: int) -> str:
        """Say what the sink was doing at a moment, as in "during `commit` ..."."""
        if moment == 0:
            return "before `open`"
        call = self.calls[(moment - 1) // 2]
        return (
            f"{'during' if moment % 2 else 'after'} {describe_call(call.method, *call.arguments)}"
        )

    def name(self, commit: int) -> str:
        """Name one of the commits."""
        if (manifest := self.commits[commit].manifest) is None:
            return "no trace"
        return f"commit {commit}, of the draws {manifest.counts['posterior']}"

    def find(self, manifest: Manifest | None) -> int | None:
        """Return which commit has this manifest, or had it before it was marked as failed."""
        if manifest is not None and manifest.status == "failed":
            manifest = replace(manifest, status="running", serial=manifest.serial - 1)
        return next((i for i, c in enumerate(self.commits) if c.manifest == manifest), None)

    def _allowed_commits(self) -> list[frozenset[int]]:
        now, staged = frozenset({0}), 0
        allowed = [now]
        for who, method, arguments in (*self.set_up, *self.calls):
            during = now
            if method in _SETTLING:
                new = staged if method == "replace_with" else self.find(arguments[0])
                assert new is not None
                if who == "staged":
                    staged = new
                else:
                    during, now = now | {new}, frozenset({new})
            elif method == "clear" and who == "writer":
                during = now = now | {0}  # It need not be durable before the next commit.
            allowed += [during, now]
        return allowed[2 * len(self.set_up) :]


def _write_stopped_run(work: Workload, *, final: bool = True) -> None:
    """Write a trace whose chains end inside a chunk, at different lengths."""
    work.call("open", True)
    work.model.create(draws=8)
    work.model.append(0, 3)
    work.model.append(1, 2)
    work.model.save_state()
    work.model.commit(final=final)
    work.call("close")


def _create(work: Workload) -> None:
    work.begin()
    work.model.create(draws=8)
    work.model.append(0, 3)
    work.model.save_state()
    work.model.commit()


def sample(work: Workload) -> None:
    """Resume a run, append into its last chunks, save checkpoints, commit and finalize."""
    _write_stopped_run(work, final=False)
    work.begin()
    work.model.resume()
    work.model.append(0, 3)
    work.model.save_state()
    work.model.commit()
    work.model.append(1, 1)
    work.model.repeat_commit()
    work.model.save_state()
    work.model.commit(final=True)


def _add_and_drop(work: Workload) -> None:
    _write_stopped_run(work)
    work.begin()
    work.model.resume()
    work.model.add_group(_GROUP)
    work.model.append(0, 3, _GROUP)
    work.model.commit()
    work.model.drop_group(_GROUP)


def _extend(work: Workload) -> None:
    _write_stopped_run(work)
    work.begin()
    work.model.resume(draws=18)
    work.model.commit()


def _rewind_and_trim(work: Workload) -> None:
    _write_stopped_run(work, final=False)
    work.begin()
    work.model.resume()
    work.model.rewind(0, 1)
    work.model.append(0, 1)  # over a draw that was committed once
    work.model.resize(3)
    work.model.append(0, 1)
    work.model.append(1, 1)
    work.model.commit(final=True)


def _start_again(work: Workload) -> None:
    _write_stopped_run(work)
    work.begin()
    work.model.create(draws=8)


def _swap(work: Workload, *, keeps_additions: bool) -> None:
    _write_stopped_run(work)
    if keeps_additions:
        work.call("open", True)
        work.model.resume()
        work.model.commit(final=True)
        work.call("store_additions", "notes", _NOTES, None, 2**20)
        work.added_groups.append("notes")
        work.model.commit(final=True)
        work.call("close")
    work.who = "staged"
    _write_stopped_run(work)
    work.who = "writer"
    work.begin()
    work.call("manifest")
    work.call("replace_with")


def _take_a_guest(work: Workload) -> None:
    _write_stopped_run(work, final=False)
    work.begin()
    work.model.resume()
    work.call("admit", "guest")
    work.who = "guest"
    work.call("open", False)
    work.call("join", "guest")
    work.model.append(0, 3)
    work.call("sync")
    work.who = "writer"
    work.model.commit()


def workloads_for(
    *, concurrent_writers: bool, swaps: bool = False, keeps_additions: bool = False
) -> list[Workload]:
    """Return the workloads that apply to a sink with these flags."""
    steps: dict[str, Callable[[Workload], None]] = {
        "creating a trace": _create,
        "starting again with `clear`": _start_again,
        "sampling": sample,
        "adding a group and dropping it": _add_and_drop,
        "taking draws back and shortening a run": _rewind_and_trim,
        "extending a run": _extend,
    }
    if concurrent_writers:
        steps["taking draws from a guest"] = _take_a_guest
    if swaps:
        steps["swapping in a new trace"] = partial(_swap, keeps_additions=keeps_additions)
    return [Workload(doing, each) for doing, each in steps.items()]


def perform(harness: Harness, calls: list[Call], progress: Progress) -> str | None:
    """Make the calls until one raises, and return its error, if any.

    The first commit after a fault is the last call, as a later one could make good what it lacks.
    """
    folder, name = os.path.split(harness.location)
    staged = replace(harness.target, location=f"{folder}/staged/{name}", replaces=harness.target)
    targets: dict[Who, Target] = {"writer": harness.target, "guest": harness.target}
    sinks: dict[Who, TraceSink] = {}
    own = {call.arguments[0].writer for call in calls if call.method in ("commit", "finalize")}
    try:
        for who, method, arguments in calls:
            progress.moment += 1
            if method == "open":
                if who == "staged":
                    os.makedirs(f"{folder}/staged")
                sinks[who] = harness.info.open(targets.get(who, staged), *arguments)
            else:
                getattr(sinks[who], method)(*([staged] if method == "replace_with" else arguments))
            progress.moment += 1
            if progress.has_met_fault and method in _SETTLING:
                break
    except Exception as error:
        with contextlib.suppress(Exception):  # This is what tracekit tries after an error.
            stored = sinks["writer"].manifest()
            if stored and stored.writer in own and stored.status == "running":
                sinks["writer"].finalize(replace(stored, status="failed", serial=stored.serial + 1))
        return explain(error)
    finally:
        for sink in sinks.values():
            with contextlib.suppress(Exception):
                sink.close()
        if progress.has_met_fault:
            try:
                harness.info.open(harness.target, True).close()
            except Exception:
                progress.is_still_locked = True
    return None


@dataclass(frozen=True)
class Inspection:
    """Which commit a trace opened at, and the first thing that went wrong with it, if anything."""

    commit: int | None = None
    problem: str = ""
    stage: Literal["opening", "reading", "resuming"] = "opening"
    is_refusal: bool = False
    """Whether the problem is a `TargetError`."""


def inspect(harness: Harness, work: Workload) -> Inspection:
    """Read the trace that a crash has left, and then carry on with it as a new writer."""
    found = Inspection()
    try:
        with harness.open_sink(writable=False) as reader:
            manifest = reader.manifest()
            if (index := work.find(manifest)) is None:
                return Inspection(problem="the trace had a manifest that was never committed")
            found = Inspection(index, stage="reading")
            commit = replace(work.commits[index], manifest=manifest)
            commit.require_values(reader)
            for group in work.added_groups:
                editable = cast(EditableSink, reader)
                is_kept = group in editable.added_groups() and editable.added_attrs(group) == _NOTES
                require(is_kept, f"the user's group {group!r} was lost")
        found = Inspection(index, stage="resuming")
        with contextlib.closing(ModelledSink(harness, seed=1, compact=True)) as model:
            _carry_on(model, commit, work)
        model.check()
    except Exception as error:
        is_refusal = isinstance(error, TargetError) or isinstance(error.__cause__, TargetError)
        return replace(found, problem=explain(error), is_refusal=is_refusal)
    return found


def _carry_on(model: TraceModel, commit: Commit, work: Workload) -> None:
    """Write into a part of each chunk that the crashed writer may have left torn."""
    if commit.manifest is None:
        model.create(draws=8)
    else:
        model.resume(commit, draws=len(work.model.values["posterior/draw"]))
    if any(each.manifest and _GROUP in each.manifest.counts for each in work.commits):
        model.add_group(_GROUP)
        model.append(0, 1, _GROUP)
    for chain in range(CHAINS):
        count = model.counts["posterior"][chain]
        model.append(chain, 2 if count == 3 else 1)  # The chunks have four draws.
    model.save_state()
    model.commit()
