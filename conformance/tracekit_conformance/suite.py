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
from tracekit_conformance.rules import RULES, Broken, NotApplicable, Rule
from tracekit_conformance.subject import Setup, Subject

for _family in ("values", "structure", "memory", "durability", "integrity", "concurrency"):
    importlib.import_module(f"tracekit_conformance.{_family}")  # each registers its rules


@dataclass(frozen=True)
class Result:
    id: str
    outcome: Literal["passed", "failed", "skipped"]
    message: str
    """What went wrong and what to change, or why the rule does not apply."""


def run(
    sink: str,
    *,
    prefix: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    sink_options: Mapping[str, Any] | None = None,
    rules: Sequence[str] | None = None,
    kills: int = 6,
) -> Iterator[Result]:
    """Each rule's result as it comes. `sink` is a name, or "module:name" of a `SinkInfo`.

    `rules` are ids, or families such as "memory". Traces are made under `prefix`, and removed.
    """
    chosen = [r for r in RULES.values() if not rules or {r.id, r.id.split(".")[0]} & set(rules)]
    for name in rules or ():
        if not any(name in (rule.id, rule.id.split(".")[0]) for rule in chosen):
            raise tracekit.InputError(
                f"No rule is named {name!r}. Choose from: {', '.join(RULES)}."
            )
    with _subject(sink, prefix, storage_options, sink_options, kills) as subject:
        for rule in chosen:
            try:
                _apply(rule, subject)
            except Broken as failure:
                yield Result(rule.id, "failed", str(failure))
            except NotApplicable as reason:
                yield Result(rule.id, "skipped", str(reason))
            else:
                yield Result(rule.id, "passed", "")


class SinkConformance:
    """Subclass this as `TestSomething` and set `sink`: pytest then has one test for each rule."""

    sink: ClassVar[str]
    prefix: ClassVar[str | None] = None
    storage_options: ClassVar[Mapping[str, Any] | None] = None
    sink_options: ClassVar[Mapping[str, Any] | None] = None
    kills: ClassVar[int] = 6
    _measurements: ClassVar[dict[int, dict[str, float]]]

    def __init_subclass__(cls) -> None:
        cls._measurements = {}  # several rules judge the same runs

    def pytest_generate_tests(self, metafunc: Any) -> None:
        if "rule_id" in metafunc.fixturenames:
            metafunc.parametrize("rule_id", list(RULES))

    def test_rule(self, rule_id: str) -> None:
        options = self.storage_options, self.sink_options
        with _subject(self.sink, self.prefix, *options, self.kills) as subject:
            subject.measurements = self._measurements
            try:
                _apply(RULES[rule_id], subject)
            except NotApplicable as reason:
                raise unittest.SkipTest(str(reason)) from None


@contextlib.contextmanager
def _subject(
    sink: str, prefix: str | None, storage_options: Any, sink_options: Any, kills: int
) -> Iterator[Subject]:
    if not all(isinstance(options or {}, Mapping) for options in (storage_options, sink_options)):
        raise tracekit.InputError("storage_options and sink_options must each be a dict.")
    setup = Setup(sink, dict(storage_options or {}), dict(sink_options or {}))
    if prefix is not None and tracekit.Target(prefix).scheme:
        subject = Subject(setup, prefix, kills)
        if subject.info.stages_remote or not subject.info.reaches(tracekit.Target(prefix).scheme):
            raise tracekit.InputError(
                f"The sink {sink!r} does not write there directly. Test it in a local folder."
            )
        yield subject
        return
    if prefix is not None and not os.path.isdir(prefix):
        raise tracekit.InputError(f"There is no folder {prefix!r}. Create it, or give a URL.")
    with tempfile.TemporaryDirectory(prefix="tracekit-", dir=prefix) as folder:
        yield Subject(setup, os.path.abspath(folder), kills)


def _apply(rule: Rule, subject: Subject) -> None:
    try:
        rule.check(subject)
    except NotApplicable:
        raise
    except Exception as error:
        problem = str(error) if isinstance(error, Broken) else f"{type(error).__name__}: {error}"
        steps = "".join(f" {note}" for note in getattr(error, "__notes__", ()))
        raise Broken(f"{problem.rstrip('.')}.{steps} To mend it: {rule.advice}") from error
    finally:
        subject.clean_up()
