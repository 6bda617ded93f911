"""Searching in a local folder. This is a child process, which uses the sink only in its forks."""

import contextlib
import copy
import errno
import gc
import importlib
import os
import platform
import resource
import shutil
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Generator
from functools import partial
from pathlib import Path
from typing import TypeVar

from tracekit_conformance.crashes import syscalls, tracer
from tracekit_conformance.crashes.forks import Died, Fork, Server
from tracekit_conformance.crashes.openings import Openings
from tracekit_conformance.crashes.recorder import Recorder
from tracekit_conformance.crashes.search import Fault, Finding, Run, Search, failure_without_crash
from tracekit_conformance.crashes.states import Log, State
from tracekit_conformance.crashes.watcher import FolderWatcher
from tracekit_conformance.crashes.workloads import (
    Inspection,
    Progress,
    Workload,
    inspect,
    perform,
    workloads_for,
)
from tracekit_conformance.harness import Harness, find_sink, report

T = TypeVar("T")

TIMEOUT = 60  # seconds for one run or one inspection, each of which should take far less than one


def search_all(harness: Harness, method: str, flags: dict[str, bool]) -> None:
    """Search each workload in a fork of its own, and report the findings in their order."""
    workloads = workloads_for(**flags)
    if obstacle := get_ready(harness, workloads[0]):
        report([obstacle])
        return

    def search(number: int) -> Finding:
        os.nice(number)  # The first harm ends the search, so the first workloads go first.
        with contextlib.closing(FolderSite(harness, workloads[number], str(number))) as site:
            return site.set_up() or Search(site, workloads[number]).find(method)

    findings = []
    for fork in [Fork(partial(search, number)) for number in range(len(workloads))]:
        findings.append(fork.result())
        if findings[-1].problem:
            break
    report(findings)


def get_ready(harness: Harness, work: Workload) -> Finding | None:
    """Prepare this process to trace its forks, or return the finding that it cannot."""
    os.mkdir(probe := f"{os.path.realpath(harness.location)}-probe")
    if obstacle := _obstacle_to_tracing(probe):
        return Finding(not_checked=obstacle)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # for the watcher
    with contextlib.closing(FolderSite(harness, work, "imports")) as site:
        if _import_backend(site):
            harness.info = find_sink(harness.sink)
    gc.freeze()  # A fork would copy every page that the garbage collector looks at.
    return None


class FolderSite:
    """A workload in a folder. The trace always has the same path, which its files may hold."""

    errors: tuple[int, ...] = (errno.ENOSPC, errno.EIO)
    has_atomic_writes = False

    def __init__(self, harness: Harness, work: Workload, name: str) -> None:
        self._folder = f"{os.path.realpath(harness.location)}-{name}"
        suffix = "".join(Path(harness.location).suffixes)
        self.harness = copy.copy(harness)
        self.harness.location = f"{self._folder}/run{suffix}"
        self.work, self._start = work, dict[str, bytes | str | None]({"temporary": None})
        self._inspector: Server[None, Inspection] | None = None
        self._openings = Openings()
        # For the names and sizes of each sound state: the files that were read, and the result.
        self._sound: dict[object, list[tuple[dict[str, bytes], Inspection]]] = defaultdict(list)
        self._restore(self._start)

    def set_up(self) -> Finding | None:
        """Write the trace that the workload starts from. Return the reason if that is of no use."""
        if error := self.in_fork(lambda: perform(self.harness, self.work.set_up, Progress())):
            return failure_without_crash(f"while writing a small trace, the sink raised {error}")
        empty, self._start = self._start, self.state()
        # This changes the trace, so only a sink whose files are all of it can be taken back.
        self._ask_inspector()
        self._dismiss_inspector()
        if self.inspect(self._start).commit not in self.work.allowed[0] or (
            self.work.set_up and self._start == empty
        ):
            return Finding(not_checked="the files at the target do not hold the whole trace")
        return None

    def run(self, fault: Fault | None = None, *, with_changes: bool = True) -> Run:
        """Run the workload under the tracer."""
        self.restart()
        progress = Progress.shared()
        recorder = Recorder(self._folder, progress, fault, with_changes=with_changes)
        calls, error, death = self.work.calls, None, None
        with contextlib.closing(recorder):
            try:
                error = self.trace(lambda: perform(self.harness, calls, progress), recorder.around)
            except Died as died:
                death = str(died)
            unseen = recorder.what_was_unseen()
        return Run(recorder.log, progress.moment, error, death, progress.is_still_locked, unseen)

    def restart(self) -> None:
        """Put back the trace that the workload starts from."""
        self._restore(self._start)

    def trace(self, function: Callable[[], T], around: tracer.Around) -> T:
        """Return the result of a function that runs in a fork, under the tracer."""

        def traced() -> T:
            os.environ["TMPDIR"] = tempfile.tempdir = f"{self._folder}/temporary"
            return function()

        return tracer.trace(traced, self._folder, around, TIMEOUT)

    def state(self) -> State:
        """Return what the folder holds."""
        with contextlib.closing(FolderWatcher(self._folder, log := Log())):
            return log.state(())

    def inspect(self, state: State) -> Inspection:
        """Inspect a state, unless it differs from a sound one only in bytes that were not read."""
        files = {name: content for name, content in state.items() if isinstance(content, bytes)}
        outline = frozenset({**state, **{name: len(data) for name, data in files.items()}}.items())
        for read, found in self._sound[outline]:
            if all(files[name] == data for name, data in read.items()):
                return found
        is_fresh = self._inspector is None
        self._restore(state)
        with self._openings.among(self._folder, files) as opened:
            found = self._ask_inspector()
        if not found.problem:
            self._sound[outline].append(({name: files[name] for name in opened}, found))
        # What a fork finds wrong after other inspections may be their doing, so it is repeated.
        return self.inspect(state) if found.problem and not is_fresh else found

    def close(self) -> None:
        """End the fork that inspects, and stop watching."""
        self._dismiss_inspector()
        self._openings.close()

    def in_fork(self, function: Callable[[], T]) -> T:
        """Return the result of a function that runs in a fork."""

        def forked() -> T:
            self.settle_in()
            return function()

        return Fork(forked, TIMEOUT).result()

    def _ask_inspector(self) -> Inspection:
        """Have the folder inspected by a fork, which serves until it finds something wrong."""

        def inspect_here(_: None) -> Inspection:
            self.settle_in()
            return inspect(self.harness, self.work)

        self._inspector = self._inspector or Server(inspect_here, TIMEOUT)
        try:
            found = self._inspector.ask(None)
        except Died as died:
            self._inspector = None
            return Inspection(problem=str(died))
        if found.problem:
            self._dismiss_inspector()
        return found

    def _dismiss_inspector(self) -> None:
        if self._inspector is not None:
            self._inspector.close()
        self._inspector = None

    def settle_in(self) -> None:
        """In a fork: have syncs take no time, and keep temporary files where they are watched."""
        if tempfile.tempdir != (folder := f"{self._folder}/temporary"):
            os.environ["TMPDIR"] = tempfile.tempdir = folder
            syscalls.no_sync_filter().load()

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


def _import_backend(site: FolderSite) -> bool:
    """Import what the sink imports when it is used, or each fork would have to.

    A package that starts threads as it is imported, as Icechunk does, is left to the forks.
    Return whether there was none.
    """

    def use() -> list[str]:
        perform(site.harness, [*site.work.set_up, *site.work.calls], Progress())
        inspect(site.harness, site.work)
        return list(sys.modules)

    def import_all(names: list[str]) -> bool:
        """Return whether that started a thread."""
        threads = len(os.listdir("/proc/self/task"))
        for name in names:
            with contextlib.suppress(ImportError):  # Some modules are made, and not imported.
                importlib.import_module(name)
        return len(os.listdir("/proc/self/task")) > threads

    with contextlib.suppress(Died):  # The search will meet that again, and report it.
        used = [name for name in site.in_fork(use) if name not in sys.modules]
        if not site.in_fork(partial(import_all, used)):
            import_all(used)
            return True
        for package in dict.fromkeys(name.partition(".")[0] for name in used):
            modules = [name for name in used if name.partition(".")[0] == package]
            if package not in sys.modules and not site.in_fork(partial(import_all, modules)):
                import_all(modules)
    return False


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
        outcome = tracer.trace(write_twice, folder, around, TIMEOUT)
    except (OSError, RuntimeError, Died) as error:
        return f"this system does not let the tracer run ({str(error).strip().splitlines()[-1]})"
    works = outcome == (2, errno.EIO) and Path(folder, "probe").read_bytes() == b"ab"
    return None if works else "the tracer does not work on this system"
