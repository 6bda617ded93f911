"""The sink under test, the location where it writes, and child processes that use it."""

import contextlib
import functools
import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import IO, Any, cast

import tracekit
from tracekit import sinkkit
from tracekit_conformance.stored_files import StoredFiles

REPORT_PREFIX = "tracekit-report "
"""This starts each line that a child process reports, as the sink may print too."""


class NotChecked(Exception):
    """A rule applies, but cannot be checked here, for the reason given."""


@dataclass
class Harness:
    """What a rule is given. Its fields are all that a child process needs to reach the trace."""

    sink: str
    """A sink's name, or "module:name" of a `SinkInfo`."""
    prefix: str
    """The folder or URL under which traces are made."""
    storage_options: dict[str, object] = field(default_factory=dict, repr=False)
    sink_options: dict[str, object] = field(default_factory=dict)
    kills: int = 0
    location: str = ""
    """Where the methods below write and read. Each rule starts with nothing there."""
    measurements: dict[int, dict[str, float]] = field(default_factory=dict)
    """What the memory rules have measured, by the number of draws. Several judge the same run."""

    def __post_init__(self) -> None:
        self.is_remote = tracekit.Target(self.prefix).scheme is not None

    @functools.cached_property
    def info(self) -> tracekit.SinkInfo:
        """The sink. It is loaded on first use, as a process that forks may have to do without."""
        return find_sink(self.sink)

    @property
    def suffix(self) -> str:
        """The ending of the sink's targets."""
        return self.info.suffixes[0] if self.info.suffixes else ""

    @property
    def target(self) -> tracekit.Target:
        """The current location, with its options."""
        return tracekit.Target(self.location, self.storage_options, self.sink_options)

    @property
    def files(self) -> StoredFiles:
        """The files at the current location, and beside it under names that begin alike."""
        return StoredFiles(self.location, self.storage_options)

    def secrets(self) -> list[str]:
        """Return the credentials in the prefix and among the options, the longest first."""
        options = {**self.sink_options, **self.storage_options}
        return sinkkit.secrets_of(tracekit.Target(self.prefix, options))

    def use_new_location(self) -> None:
        """Remove the trace at the current location, if any, and choose an unused one."""
        self.remove_trace()
        self.location = f"{self.prefix.rstrip('/')}/{uuid.uuid4().hex[:12]}{self.suffix}"

    @contextlib.contextmanager
    def elsewhere(self, location: str) -> Iterator["Harness"]:
        """Yield a harness for a second trace, which is removed afterwards."""
        other = replace(self, location=location)
        try:
            yield other
        finally:
            other.remove_trace()

    def remove_trace(self) -> None:
        """Clear the current location, and forget it."""
        if self.location:
            # It is for the rules to report a faulty sink, and an error here would hide theirs.
            with contextlib.suppress(Exception), self.open_sink(writable=True) as sink:
                if sink.manifest() is not None:
                    sink.clear()
            with contextlib.suppress(Exception):
                self.files.remove_all()
        self.location = ""

    def open_sink(self, *, writable: bool) -> "contextlib.closing[tracekit.TraceSink]":
        """Open the sink itself, for a `with` block."""
        return contextlib.closing(self.info.open(self.target, writable))

    @contextlib.contextmanager
    def join_as_guest(self, ticket: str) -> Iterator[tracekit.ConcurrentSink]:
        """Open the sink as the guest with this ticket."""
        with self.open_sink(writable=False) as sink:
            guest = cast(tracekit.ConcurrentSink, sink)
            guest.join(ticket)
            yield guest

    def writer(self, schema: tracekit.Schema, **options: Any) -> tracekit.TraceWriter:
        """Open a `TraceWriter`. The option `sink` replaces the sink under test by a wrapper."""
        options |= {"storage_options": self.storage_options, "sink_options": self.sink_options}
        return tracekit.TraceWriter(self.location, schema, **{"sink": self.info, **options})

    def open(self) -> tracekit.Trace:
        """Open the trace without tracekit's own checksums, which would hide the sink's faults."""

        def open_sink(target: tracekit.Target, writable: bool) -> tracekit.TraceSink:
            return cast(tracekit.TraceSink, _Unchecked(self.info.open(target, writable)))

        return tracekit.open(
            self.location, replace(self.info, open=open_sink), self.storage_options
        )

    @functools.cached_property
    def _is_shared(self) -> bool:
        """Whether another process finds a trace that this one has written."""
        schema = tracekit.Schema(chains=1, draws=1, variables=[tracekit.Variable("x")])
        with self.elsewhere(f"{self.location}-shared{self.suffix}") as other:
            other.writer(schema).finalize()
            with other.start_child(report_whether_found) as child:
                return bool(child.receive())

    @contextlib.contextmanager
    def start_child(
        self, task: Callable[..., None], *arguments: object, **variables: str
    ) -> Iterator["Child"]:
        """Run `task(harness, *arguments)` in a process of its own, and kill that afterwards.

        The `variables` are added to its environment.
        """
        if self.is_remote and task is not report_whether_found and not self._is_shared:
            raise NotChecked("the store is in one process's memory, where no other can reach it")
        with (
            tempfile.TemporaryFile("w+") as errors,
            subprocess.Popen(
                [sys.executable, "-m", "tracekit_conformance.child"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
                env={**os.environ, **variables, "PYTHONPATH": os.pathsep.join(sys.path)},
                process_group=0,  # so that its forks are killed with it
            ) as process,
        ):
            try:
                child = Child(process, errors)
                # The options may hold keys, which anyone could read on a command line.
                child.send(json.dumps([task.__module__, task.__name__, asdict(self), arguments]))
                yield child
            finally:
                with contextlib.suppress(ProcessLookupError, PermissionError):  # It has ended.
                    os.killpg(process.pid, signal.SIGKILL)


def report_whether_found(harness: Harness) -> None:
    """In a child process, report whether there is a trace."""
    with harness.open_sink(writable=False) as reader:
        report(reader.manifest() is not None)


def report(value: object) -> None:
    """In a child process, send a value to the parent."""
    print(f"\n{REPORT_PREFIX}{json.dumps(value)}", flush=True)


@dataclass(frozen=True)
class Child:
    """A child process that reads lines, and reports JSON values."""

    process: "subprocess.Popen[str]"
    errors: IO[str]

    def send(self, line: str) -> None:
        """Write a line to its standard input."""
        print(line, file=self.process.stdin, flush=True)

    def receive(self) -> Any:
        """Wait for its next report, and raise if it ends without one."""
        if (value := next(self.reports(), None)) is not None:
            return value
        self.errors.seek(0)
        last = (self.errors.read().strip().splitlines() or ["no message"])[-1]
        raise RuntimeError(f"a child process ended with code {self.process.wait()}: {last}")

    def reports(self) -> Iterator[Any]:
        """Yield its reports until it ends."""
        for line in self.process.stdout or ():
            if line.startswith(REPORT_PREFIX):
                yield json.loads(line.removeprefix(REPORT_PREFIX))


@dataclass(frozen=True)
class _Unchecked:
    """A sink whose manifest has no table of checksums, so its values are taken as they come."""

    sink: tracekit.TraceSink

    def manifest(self) -> tracekit.Manifest | None:
        stored = self.sink.manifest()
        return stored and replace(stored, checksums=None)

    def __getattr__(self, name: str) -> object:
        return getattr(self.sink, name)


def find_sink(sink: str) -> tracekit.SinkInfo:
    """Return the installed sink of this name, or the `SinkInfo` at "module:name"."""
    module, _, name = sink.partition(":")
    if name:
        try:
            found = getattr(importlib.import_module(module), name)
        except (ImportError, AttributeError) as error:
            raise tracekit.SinkError(f"Cannot load {sink!r}: {error}.") from error
        if not isinstance(found, tracekit.SinkInfo):
            raise tracekit.SinkError(f"{sink!r} is not a tracekit.SinkInfo.")
        return found
    installed = tracekit.sinks()
    if (entry := installed.get(sink)) is None:
        raise tracekit.SinkError(f"No sink is named {sink!r}. Installed: {', '.join(installed)}.")
    if entry.info is None or entry.problem:
        raise tracekit.SinkError(f"The sink {sink!r} cannot be used: {entry.problem}")
    return entry.info
