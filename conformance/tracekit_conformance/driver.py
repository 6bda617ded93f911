"""A real sink that a model drives call by call, and that is compared with it."""

import contextlib
from collections.abc import Iterator
from typing import Any

from tracekit import Manifest, TraceSink
from tracekit_conformance.harness import Harness
from tracekit_conformance.model import TraceModel
from tracekit_conformance.rules import RuleFailed, explain, require
from tracekit_conformance.samples import describe_call


class ModelledSink(TraceModel):
    """A writable sink at the harness's location, and the model of what it should hold."""

    def __init__(self, harness: Harness, seed: int = 0, *, compact: bool = False) -> None:
        super().__init__(self.call_sink, seed, compact=compact)
        self._harness, self._target, self._last_call = harness, harness.target, "`open`"
        self.sink: TraceSink = harness.info.open(self._target, True)

    def call_sink(self, method: str, *arguments: Any) -> Any:
        """Make one call that must succeed."""
        self._last_call = describe_call(method, *arguments)
        try:
            return getattr(self.sink, method)(*arguments)
        except Exception as error:
            raise RuleFailed(f"{self._last_call} raised {explain(error)}") from error

    def close(self) -> None:
        """Close the sink."""
        self.sink.close()

    def reopen(self, draws: int | None = None) -> None:
        """Close without a commit, and resume from the last one."""
        self.call("close")
        self.sink = self._harness.info.open(self._target, True)
        self.resume(draws=draws)

    def check(self) -> None:
        """Fail unless a new reader sees the last commit, and every value that it counts."""
        with contextlib.closing(self._harness.info.open(self._target, False)) as reader:
            try:
                require_manifest(reader.manifest(), self.committed.manifest, "a new reader")
                self.committed.require_values(reader)
            except RuleFailed as failure:
                raise RuleFailed(f"after {self._last_call}, {failure}") from failure


@contextlib.contextmanager
def partly_written(harness: Harness, seed: int = 0) -> Iterator[ModelledSink]:
    """Start a trace with 7 and 3 of its 10 draws committed, and close its sink afterwards."""
    with contextlib.closing(ModelledSink(harness, seed)) as model:
        model.create()
        model.append(0, 7)
        model.append(1, 3)
        model.commit()
        yield model


def require_manifest(found: Manifest | None, expected: Manifest | None, who: str) -> None:
    """Fail unless a manifest is the expected one, and say how it differs."""
    if found is None or expected is None:
        require(found is expected, f"{who} found {'no' if found is None else 'a'} manifest")
        return
    fields = [name for name, value in vars(expected).items() if getattr(found, name) != value]
    require(not fields, f"{who} found a manifest that differs from the last in {', '.join(fields)}")
