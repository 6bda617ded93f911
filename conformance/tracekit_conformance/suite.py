"""Running the rules, from a command or from a third party's pytest."""

import contextlib
import importlib
import os
import tempfile
import unittest
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import tracekit
from tracekit_conformance.harness import Harness
from tracekit_conformance.rules import RULES, NotApplicable, RuleFailed

for _family in ("correctness", "memory", "durability", "concurrency"):
    importlib.import_module(f"tracekit_conformance.{_family}")  # each registers its rules

Options = Mapping[str, object] | None


@dataclass(frozen=True)
class Result:
    """The outcome of one rule."""

    id: str
    outcome: Literal["passed", "failed", "skipped"]
    message: str
    """What went wrong and what to change, or why the rule does not apply."""


def run(
    sink: str,
    *,
    prefix: str | None = None,
    storage_options: Options = None,
    sink_options: Options = None,
    rules: Sequence[str] | None = None,
    kills: int = 6,
) -> Iterator[Result]:
    """Test a sink, and yield each rule's result as soon as it is known.

    `sink` is a name, or "module:name" of a `SinkInfo`. `rules` are ids, or families such as
    "memory". Traces are made under `prefix`, by default in a temporary folder, and are removed.
    """
    for name in rules or ():
        if not any(name in (id, id.split(".")[0]) for id in RULES):
            choices = ", ".join(RULES)
            raise tracekit.InputError(f"No rule is named {name!r}. Choose from: {choices}.")
    with _harness(sink, prefix, storage_options, sink_options, kills) as harness:
        for id in [id for id in RULES if not rules or {id, id.split(".")[0]} & set(rules)]:
            try:
                RULES[id].apply(harness)
            except RuleFailed as failure:
                yield Result(id, "failed", str(failure))
            except NotApplicable as reason:
                yield Result(id, "skipped", str(reason))
            else:
                yield Result(id, "passed", "")


class SinkConformance:
    """The suite as pytest tests, one for each rule. Subclass it as `TestSomething` and set `sink`.

    The attributes mean what the arguments of `run` do.
    """

    sink: ClassVar[str]
    prefix: ClassVar[str | None] = None
    storage_options: ClassVar[Options] = None
    sink_options: ClassVar[Options] = None
    kills: ClassVar[int] = 6
    _measurements: ClassVar[dict[int, dict[str, float]]]

    def __init_subclass__(cls) -> None:
        cls._measurements = {}

    def pytest_generate_tests(self, metafunc: Any) -> None:
        """Have pytest call `test_rule` for each rule."""
        if "rule_id" in metafunc.fixturenames:
            metafunc.parametrize("rule_id", list(RULES))

    def test_rule(self, rule_id: str) -> None:
        """Hold the sink to one rule."""
        options = self.storage_options, self.sink_options
        with _harness(self.sink, self.prefix, *options, self.kills) as harness:
            harness.measurements = self._measurements
            try:
                RULES[rule_id].apply(harness)
            except NotApplicable as reason:
                raise unittest.SkipTest(str(reason)) from None


@contextlib.contextmanager
def _harness(
    sink: str, prefix: str | None, storage_options: Options, sink_options: Options, kills: int
) -> Iterator[Harness]:
    """Check the arguments, and make a harness at a URL or in a temporary folder."""
    if not all(isinstance(options or {}, Mapping) for options in (storage_options, sink_options)):
        raise tracekit.InputError("storage_options and sink_options must each be a dict.")
    settings = dict(storage_options or {}), dict(sink_options or {}), kills
    if prefix is not None and (scheme := tracekit.Target(prefix).scheme):
        harness = Harness(sink, prefix, *settings)
        if harness.info.stages_remote or not harness.info.reaches(scheme):
            raise tracekit.InputError(
                f"The sink {sink!r} does not write there directly. Test it in a local folder."
            )
        yield harness
        return
    if prefix is not None and not os.path.isdir(prefix):
        raise tracekit.InputError(f"There is no folder {prefix!r}. Create it, or give a URL.")
    with tempfile.TemporaryDirectory(prefix="tracekit-", dir=prefix) as folder:
        yield Harness(sink, os.path.abspath(folder), *settings)
