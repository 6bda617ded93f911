"""Running the rules, from a command or from a third party's pytest."""

import contextlib
import importlib
import os
import tempfile
import unittest
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import fsspec

import tracekit
from tracekit_conformance.harness import Harness, NotChecked, find_sink
from tracekit_conformance.report import Result
from tracekit_conformance.rules import RULES, Evidence, NotApplicable, RuleFailed, explain
from tracekit_conformance.stored_files import LocationCutShort, StoredFiles
from tracekit_conformance.watchdog import Hung, deadline

for _module in (
    *("correctness", "calls", "targets", "flags", "memory"),
    *("damage", "sharing", "crashes.rules", "concurrency"),
):
    importlib.import_module(f"tracekit_conformance.{_module}")  # each registers its rules

_BASICS = "correctness.basics"
_DEADLINE, _LONG_DEADLINE = 300, 3600  # seconds for a rule, and for one that searches or is remote

Options = Mapping[str, object] | None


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
            yield _apply(id, harness)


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
            result = _apply(rule_id, harness)
        if result.outcome == "failed":
            raise AssertionError(result.message)
        if result.outcome == "skipped":
            raise unittest.SkipTest(result.message)
        if result.not_checked:
            warnings.warn(f"Not checked: {result.not_checked}", tracekit.TracekitWarning, 1)


def _apply(id: str, harness: Harness) -> Result:
    """Hold the sink to one rule. A backend's own errors may hold credentials, which are hidden."""
    result = _judge(id, harness)
    for secret in harness.secrets():
        message, not_checked = (
            t.replace(secret, "***") for t in (result.message, result.not_checked)
        )
        result = replace(result, message=message, not_checked=not_checked)
    return result


def _judge(id: str, harness: Harness) -> Result:
    """Run a rule at a new location, and find the hint that fits if it fails."""
    rule = RULES[id]
    is_long = harness.is_remote or rule.is_long
    try:
        if rule.needs and not getattr(harness.info, rule.needs):
            raise NotApplicable(f"the sink does not set {rule.needs}")
        if harness.is_remote and harness.info.stages_remote and not rule.works_staged:
            raise NotChecked("the sink stages its trace, so test this in a local folder")
        with deadline(_LONG_DEADLINE if is_long else _DEADLINE):
            try:
                harness.use_new_location()
                evidence = rule.check(harness) or Evidence()
            finally:
                harness.remove_trace()
    except NotApplicable as reason:
        return Result(id, "skipped", f"Does not apply: {reason}.")
    except NotChecked as reason:
        return Result(id, "skipped", f"Not checked: {reason}.", not_checked=str(reason))
    except Hung as hung:
        problem, hint = f"{hung}.", "Wait for no lock: let a reader in, and refuse a second writer."
    except Exception as error:
        steps = "".join(f" {note}" for note in getattr(error, "__notes__", ()))
        problem, hint = f"{explain(error)}.{steps}", getattr(error, "hint", "") or rule.advice
        if id == _BASICS and not isinstance(error, RuleFailed):
            hint = "This error came in ordinary use. Check the prefix and the options first."
        elif id != _BASICS and _judge(_BASICS, harness).outcome == "failed":
            hint = f"Start with {_BASICS}: it fails too, and may be the cause."
    else:
        return Result(id, "passed", "", not_checked=evidence.not_checked, states=evidence.states)
    return Result(id, "failed", f"{problem} To fix it: {hint}", hint)


@contextlib.contextmanager
def _harness(
    sink: str, prefix: str | None, storage_options: Options, sink_options: Options, kills: int
) -> Iterator[Harness]:
    """Check the arguments, and make a harness at a URL or in a temporary folder."""
    if not all(isinstance(options or {}, Mapping) for options in (storage_options, sink_options)):
        raise tracekit.InputError("storage_options and sink_options must each be a dict.")
    settings = dict(storage_options or {}), dict(sink_options or {}), kills
    scheme = tracekit.Target(prefix or "").scheme
    if not find_sink(sink).reaches(scheme):
        raise tracekit.InputError(
            f"The sink {sink!r} cannot reach that URL. Test it in a local folder."
        )
    if prefix is not None and scheme:
        try:
            with contextlib.suppress(ImportError, OSError):  # The rules will report these.
                if scheme in fsspec.available_protocols():
                    StoredFiles(f"{prefix.rstrip('/')}/a-trace", settings[0])
        except LocationCutShort:
            raise tracekit.InputError(
                "A name that is added to this prefix would be no part of its path. Give a URL "
                "without '?', '#' or '::'."
            ) from None
        yield Harness(sink, prefix, *settings)
        return
    if prefix is not None and not os.path.isdir(prefix):
        raise tracekit.InputError(f"There is no folder {prefix!r}. Create it, or give a URL.")
    with tempfile.TemporaryDirectory(prefix="tracekit-", dir=prefix) as folder:
        yield Harness(sink, os.path.realpath(folder), *settings)
