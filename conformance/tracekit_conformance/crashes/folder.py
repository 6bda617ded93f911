"""Searching in a local folder. This is a child process, which uses the sink only in its forks."""

import contextlib
import errno
import gc
import importlib
import mmap
import os
import platform
import re
import resource
import shutil
import sys
import tempfile
from collections.abc import Callable, Generator
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from tracekit_conformance.crashes import syscalls, tracer
from tracekit_conformance.crashes.forks import Died, Fork
from tracekit_conformance.crashes.search import Fault, Finding, Run, Search, failure_without_crash
from tracekit_conformance.crashes.states import Log, Name, Operation, State
from tracekit_conformance.crashes.watcher import MAX_FILE_BYTES, FolderWatcher
from tracekit_conformance.crashes.workloads import (
    Inspection,
    Progress,
    Workload,
    inspect,
    perform,
    workloads_for,
)
from tracekit_conformance.harness import Harness, report

T = TypeVar("T")

_TIMEOUT = 60  # seconds for one run or one inspection, each of which should take far less than one


def search_all(harness: Harness, method: str) -> None:
    """Search each workload in a fork of its own, and report the findings in their order."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    os.mkdir(harness.location)
    if obstacle := _obstacle_to_tracing(os.path.realpath(harness.location)):
        report([Finding(not_checked=obstacle)])
        return
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # for the watcher
    workloads = workloads_for(harness.info, is_remote=False)
    _import_backend(FolderSite(harness, workloads[0], "imports"))
    gc.freeze()  # A fork would copy every page that the garbage collector looks at.

    def search(number: int) -> Finding:
        site = FolderSite(harness, workloads[number], str(number))
        return site.set_up() or Search(site, workloads[number]).find(method)

    running: dict[int, tuple[int, Fork[Finding]]] = {}
    findings: dict[int, Finding] = {}
    waiting, cores = list(range(len(workloads))), len(os.sched_getaffinity(0))
    while waiting or running:
        if waiting and len(running) < cores:
            number = waiting.pop(0)
            fork = Fork(lambda: search(number))  # noqa: B023
            running[fork.pid] = number, fork
            continue
        pid, status = os.wait()
        number, fork = running.pop(pid)
        findings[number] = fork.result(status)
        if findings[number].problem:
            waiting.clear()
    report([findings[number] for number in sorted(findings)])


class FolderSite:
    """A workload in a folder. The trace always has the same path, which its files may hold."""

    errors: tuple[int, ...] = (errno.ENOSPC, errno.EIO)
    has_atomic_writes = False

    def __init__(self, harness: Harness, work: Workload, name: str) -> None:
        self._folder = os.path.join(os.path.realpath(harness.location), name)
        self.harness = replace(harness, location=f"{self._folder}/run{harness.suffix}")
        self.work, self._start = work, dict[str, bytes | str | None]({"temporary": None})
        self._restore(self._start)
        syscalls.no_sync_filter()

    def set_up(self) -> Finding | None:
        """Write the trace that the workload starts from. Return the reason if that is of no use."""
        if error := self.in_fork(lambda: perform(self.harness, self.work.set_up, Progress())):
            return failure_without_crash(f"while writing a small trace, the sink raised {error}")
        empty, self._start = self._start, self.state()
        # This changes the trace, so only a sink whose files are all of it can be taken back.
        self.inspect(self._start)
        if self.inspect(self._start).commit not in self.work.allowed[0] or (
            self.work.set_up and self._start == empty
        ):
            return Finding(not_checked="the files at the target do not hold the whole trace")
        return None

    def run(self, fault: Fault | None = None, *, with_changes: bool = True) -> Run:
        """Run the workload under the tracer."""
        self._restore(self._start)
        progress = Progress.from_buffer(mmap.mmap(-1, mmap.PAGESIZE))  # shared with the fork
        recorder = _Recorder(self._folder, progress, fault, with_changes=with_changes)

        def traced() -> str | None:
            self._keep_temporary_files_here()
            return perform(self.harness, self.work.calls, progress)

        with contextlib.closing(recorder):
            try:
                error, death = tracer.trace(traced, self._folder, recorder.around, _TIMEOUT), None
            except Died as died:
                error, death = None, str(died)
            return Run(recorder.log, progress.moment, error, death, recorder.what_was_unseen())

    def state(self) -> State:
        """Return what the folder holds."""
        with contextlib.closing(FolderWatcher(self._folder, log := Log())):
            return log.state(())

    def inspect(self, state: State) -> Inspection:
        """Inspect a state in a process that has never seen the trace."""
        self._restore(state)
        try:
            return self.in_fork(lambda: inspect(self.harness, self.work))
        except Died as died:
            return Inspection(problem=str(died))

    def in_fork(self, function: Callable[[], T]) -> T:
        """Return the result of a function that runs in a fork, where syncs take no time."""

        def forked() -> T:
            syscalls.no_sync_filter().load()
            self._keep_temporary_files_here()
            return function()

        return Fork(forked, _TIMEOUT).result()

    def _keep_temporary_files_here(self) -> None:
        os.environ["TMPDIR"] = tempfile.tempdir = f"{self._folder}/temporary"

    def _restore(self, state: State) -> None:
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(self._folder)
        os.mkdir(self._folder)
        for name, content in state.items():
            path = f"{self._folder}/{name}"
            if content is None:
                os.mkdir(path)
            elif isinstance(content, str):
                os.symlink(content, path)
            else:
                with open(path, "wb") as file:
                    file.write(content)


class _Recorder:
    """Logs the calls that the tracer stops at, and makes one of them go wrong."""

    def __init__(
        self, folder: str, progress: Progress, fault: Fault | None, *, with_changes: bool
    ) -> None:
        self._folder, self._progress, self._fault = folder, progress, fault
        self.log = Log()
        self._watcher = FolderWatcher(folder, self.log) if with_changes else None
        self._changed_unseen: set[int] = set()

    def around(self, call: tracer.SystemCall) -> Generator[None, None, None]:
        """Log one call."""
        signature, watcher = call.signature, self._watcher
        names = ", ".join(os.path.relpath(path, self._folder) for path in call.paths)
        text, moment = f"{signature.verb}({names})", self._progress.moment
        operation = Operation(text, signature.kind, moment, can_be_short=call.size > 1)
        if signature.kind == "sync":
            call.result = 0  # No real crash is coming, so it need not wait for the disk.
        if self._fault and self._fault.position == len(self.log.operations):
            self._progress.has_met_fault = True
            if self._fault.error is None:
                call.is_short = operation.can_be_short
            elif signature.kind != "other":
                call.result = -self._fault.error
        if watcher is None:
            self.log.operations.append(operation)
            yield
            return
        self._note_unseen_changes()
        subject = [] if signature.descriptor is None else [watcher.node_of(call.file)]
        is_sync = signature.kind == "sync" or (subject and _writes_through(call))
        yield
        changes = watcher.changes(*subject) if signature.kind != "sync" else []
        if signature.kind == "rename":  # A file with content has come from somewhere else.
            self._changed_unseen |= {c.node for c in changes if not isinstance(c, Name)}
        synced = watcher.reachable if signature.verb == "sync" else subject if is_sync else ()
        logged = replace(operation, changes=tuple(changes), synced=frozenset(synced))
        self.log.operations.append(logged)

    def what_was_unseen(self) -> str | None:
        """Say why the log is not whole. A mapped file that goes at `close` is only a cache."""
        if self._watcher is None:
            return None
        self._note_unseen_changes()
        if name := self._watcher.too_large:
            return f"for a few draws, the sink makes {name} over {MAX_FILE_BYTES >> 20} MiB long"
        for node in self._changed_unseen & self._watcher.reachable.keys():
            name = self._watcher.reachable[node]
            return f"the sink changes {name} with no system call, as through `mmap` or a server"
        return None

    def close(self) -> None:
        """Close the watcher's files."""
        if self._watcher is not None:
            self._watcher.close()

    def _note_unseen_changes(self) -> None:
        """Add changes that no system call explains to the log's last operation."""
        assert self._watcher is not None
        if changes := self._watcher.changes():
            self._changed_unseen |= {change.node for change in changes}
            if operations := self.log.operations:
                last = operations[-1]
                operations[-1] = replace(last, changes=(*last.changes, *changes))


def _writes_through(call: tracer.SystemCall) -> bool:
    """Return whether a call's file was opened with O_SYNC or O_DSYNC."""
    flags = re.search(r"flags:\s*(\d+)", Path(call.file.replace("/fd/", "/fdinfo/")).read_text())
    return bool(flags and int(flags[1], 8) & os.O_DSYNC)


def _import_backend(site: FolderSite) -> None:
    """Import what the sink imports when it is used, or each fork would have to."""

    def use() -> list[str]:
        perform(site.harness, site.work.calls, Progress())
        inspect(site.harness, site.work)
        return list(sys.modules)

    with contextlib.suppress(Died):  # The search will meet that again, and report it.
        for name in site.in_fork(use):
            with contextlib.suppress(ImportError):  # Some modules are made, and not imported.
                importlib.import_module(name)


def _obstacle_to_tracing(folder: str) -> str | None:
    """Try the tracer out on a short write and a failed one, and say what keeps it from working."""
    if platform.machine() not in tracer.REGISTERS:
        return f"the tracer does not know the processor {platform.machine()}"
    try:
        syscalls.tracing_filter()
    except OSError:
        return "the tracer needs libseccomp (the package libseccomp2 on Debian and Ubuntu)"

    def write_twice() -> tuple[int, int | None]:
        descriptor = os.open(f"{folder}/probe", os.O_WRONLY | os.O_CREAT)
        written = os.writev(descriptor, [b"abcd"])
        try:
            os.write(descriptor, b"e")
        except OSError as error:
            return written, error.errno
        return written, None

    def around(call: tracer.SystemCall) -> Generator[None, None, None]:
        call.is_short, call.result = call.size == 4, -errno.EIO if call.size == 1 else None
        yield

    try:
        outcome = tracer.trace(write_twice, folder, around, _TIMEOUT)
    except (OSError, RuntimeError, Died) as error:
        return f"this system does not let the tracer run ({str(error).strip().splitlines()[-1]})"
    works = outcome == (2, errno.EIO) and Path(folder, "probe").read_bytes() == b"ab"
    return None if works else "the tracer does not work on this system"
