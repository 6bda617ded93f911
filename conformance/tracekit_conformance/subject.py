"""The sink under test, and where it may write."""

import contextlib
import importlib
import json
import os
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

import tracekit


@dataclass(frozen=True)
class Setup:
    """All that another process needs to reach the same sink."""

    sink: str
    storage_options: dict[str, Any] = field(repr=False)
    sink_options: dict[str, Any]

    def info(self) -> tracekit.SinkInfo:
        module, _, name = self.sink.partition(":")
        if name:
            try:
                found = getattr(importlib.import_module(module), name)
            except (ImportError, AttributeError) as error:
                raise tracekit.SinkError(f"Cannot load {self.sink!r}: {error}.") from error
            if not isinstance(found, tracekit.SinkInfo):
                raise tracekit.SinkError(f"{self.sink!r} is not a tracekit.SinkInfo.")
            return found
        installed = tracekit.sinks()
        if (sink := installed.get(self.sink)) is None:
            raise tracekit.SinkError(
                f"No sink is named {self.sink!r}. Installed: {', '.join(installed)}."
            )
        if sink.info is None or sink.problem:
            raise tracekit.SinkError(f"The sink {self.sink!r} cannot be used: {sink.problem}")
        return sink.info


class Subject:
    def __init__(self, setup: Setup, prefix: str = "", kills: int = 0) -> None:
        self.setup, self.info, self.kills = setup, setup.info(), kills
        self._prefix = prefix
        self.remote = tracekit.Target(prefix).scheme is not None
        self._locations: list[str] = []
        self.measurements: dict[int, dict[str, float]] = {}

    def new_location(self) -> str:
        suffix = self.info.suffixes[0] if self.info.suffixes else ""
        self._locations.append(f"{self._prefix.rstrip('/')}/{uuid.uuid4().hex[:12]}{suffix}")
        return self._locations[-1]

    def target(self, location: str) -> tracekit.Target:
        return tracekit.Target(location, self.setup.storage_options, self.setup.sink_options)

    def writer(
        self, location: str, schema: tracekit.Schema, **options: Any
    ) -> tracekit.TraceWriter:
        return tracekit.TraceWriter(
            location,
            schema,
            options.pop("sink", self.info),
            storage_options=self.setup.storage_options,
            sink_options=self.setup.sink_options,
            **options,
        )

    def open(self, location: str) -> tracekit.Trace:
        return tracekit.open(location, self.info, self.setup.storage_options)

    @contextlib.contextmanager
    def probe(self, task: str, location: str, **arguments: Any) -> Iterator["Probe"]:
        """Run a function of `probes` in a process of its own, which is ended afterwards."""
        # The options may hold keys, which on a command line anyone could read.
        order = {"setup": asdict(self.setup), "task": task, "location": location, **arguments}
        with (
            tempfile.TemporaryFile("w+") as errors,
            subprocess.Popen(
                [sys.executable, "-m", "tracekit_conformance.probes"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
            ) as process,
        ):
            try:
                (probe := Probe(process, errors)).tell(json.dumps(order))
                yield probe
            finally:
                process.kill()

    def clean_up(self) -> None:
        while self._locations:
            target = self.target(self._locations.pop())
            with (
                contextlib.suppress(Exception),  # the rules report a faulty sink; this need not
                contextlib.closing(self.info.open(target, True)) as sink,
            ):
                sink.clear()


@dataclass(frozen=True)
class Probe:
    process: "subprocess.Popen[str]"
    errors: Any

    def tell(self, line: str) -> None:
        print(line, file=self.process.stdin, flush=True)

    def next(self) -> Any:
        """The next thing that it reports."""
        for report in self.reports():
            return report
        self.errors.seek(0)
        last = (self.errors.read().strip().splitlines() or ["no message"])[-1]
        raise RuntimeError(f"the writing process ended with code {self.process.wait()}: {last}")

    def reports(self) -> Iterator[Any]:
        assert self.process.stdout is not None
        for line in self.process.stdout:
            if line.startswith(REPORT):  # the sink may print too
                yield json.loads(line.removeprefix(REPORT))


REPORT = "tracekit-report "
