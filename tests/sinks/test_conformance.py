import re

import pytest
import s3fs
from faulty_sinks import FAULTS, SETTINGS
from quick_rules import EXPENSIVE_RULES, QuickConformance

import tracekit
import tracekit_conformance
from support import ROOT, SINKS, python, snapshot
from tracekit.cli import main
from tracekit_conformance import Result, guarantees
from tracekit_conformance.crashes import bucket
from tracekit_conformance.crashes.workloads import Workload, sample
from tracekit_conformance.rules import RULES


class TestZarr(QuickConformance):
    sink = "zarr"


class TestTensorStore(QuickConformance):
    sink = "tensorstore"


class TestHDF5(QuickConformance):
    sink = "hdf5"


@pytest.mark.slow
@pytest.mark.parametrize("sink", SINKS)
def test_on_s3_no_rule_fails(s3, sink, monkeypatch):
    """benchmarks/conformance.py runs every rule and workload there, which takes many minutes."""
    monkeypatch.setattr(bucket, "workloads_for", lambda **_: [Workload("sampling", sample)])
    left_out = {"correctness.state-machine", *(["durability.failed-writes"] * (sink == "zarr"))}
    rules = [id for id in RULES if id not in left_out]
    options = {"prefix": s3.prefix, "storage_options": s3.options, "kills": 2}
    results = {r.id: r for r in tracekit_conformance.run(sink, rules=rules, **options)}
    assert [result for result in results.values() if result.outcome == "failed"] == []
    assert results["correctness.additions"].outcome == "passed"
    assert (
        results["correctness.staging" if sink == "hdf5" else "durability.kills"].outcome == "passed"
    )
    if sink != "hdf5":
        unchecked = {id for id, result in results.items() if result.not_checked}
        needs_tracer = {"durability.harmless-readers", "concurrency.fencing"}
        assert unchecked == {"durability.power-cuts", "memory.lazy", *needs_tracer}
    assert s3fs.S3FileSystem(**s3.options, skip_instance_cache=True).du(s3.prefix) == 0


@pytest.mark.slow
def test_on_s3_a_manifest_that_comes_before_its_draws_is_caught(s3, monkeypatch):
    monkeypatch.setattr(bucket, "workloads_for", lambda **_: [Workload("sampling", sample)])
    options = {"prefix": s3.prefix, "storage_options": s3.options, "rules": ["durability.kills"]}
    (result,) = tracekit_conformance.run("odd_sinks:UploadsDrawsLast", **options)
    assert "just after `PUT run.zarr/zarr.json`" in result.message
    assert result.hint == "In `commit`, store every appended value before the manifest."


@pytest.mark.parametrize(
    "sink",
    [
        pytest.param(sink, marks=[pytest.mark.slow] * (rule in EXPENSIVE_RULES))
        for sink, (rule, _) in FAULTS.items()
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_a_faulty_sink_is_caught_by_the_rule_meant_for_it(sink, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    rule, finding = FAULTS[sink]
    (result,) = tracekit_conformance.run(sink, rules=[rule], **SETTINGS.get(rule, {}))
    assert result.outcome == "failed"
    assert re.search(finding, result.message, re.DOTALL), result.message
    assert result.message.endswith(f" To fix it: {result.hint}")
    assert "correctness.basics" not in result.hint


def test_every_rule_has_a_faulty_sink():
    assert {rule for rule, _ in FAULTS.values()} == set(RULES)


def test_a_sink_that_fails_the_basics_is_pointed_there():
    (result,) = tracekit_conformance.run(
        "faulty_sinks:ReadsNegatedFloats", rules=["correctness.trim"]
    )
    assert result.hint.startswith("Start with correctness.basics")


def test_the_command_prints_a_table_and_fails_when_a_rule_does(capsys):
    rules = ["--rule", "correctness.dtypes", "--rule", "correctness.trim", "--rule", "concurrency"]
    assert main(["conformance", "faulty_sinks:CannotShorten", *rules]) == 1
    first, second, third, *_, totals, last = capsys.readouterr().out.splitlines()
    assert first.split() == ["correctness.dtypes", "passed"]
    assert second.split()[:5] == ["correctness.trim", "FAILED", "`declare`", "of", "posterior,"]
    assert third.endswith("Does not apply: the sink does not set concurrent_writers.")
    assert totals == "1 passed, 1 failed, 4 skipped"
    assert last == (
        "Shown: nothing. Failed: correctness. Not checked: memory, kills, power cuts, concurrency."
    )


def test_a_guarantee_is_shown_only_by_all_of_its_rules():
    results = {id: Result(id, "passed", "") for id in RULES}
    results["correctness.swap"] = Result("correctness.swap", "skipped", "Does not apply.")
    assert set(guarantees(results.values()).values()) == {"shown"}
    del results["memory.flat"]
    results["durability.kills"] = Result("durability.kills", "passed", "", not_checked="much")
    results["durability.power-cuts"] = Result(
        "durability.power-cuts", "skipped", "", not_checked="all"
    )
    assert guarantees(results.values()) == {
        "correctness": "shown",
        "memory": "partly shown",
        "kills": "partly shown",
        "power cuts": "not checked",
        "concurrency": "shown",
    }


@pytest.mark.parametrize(
    ("sink", "options", "message"),
    [
        ("nosuch", {}, "No sink is named 'nosuch'"),
        ("nosuch:sink", {}, "Cannot load"),
        ("zarr", {"rules": ["memry"]}, "No rule is named 'memry'"),
        ("zarr", {"prefix": "no/such/folder"}, "There is no folder"),
        ("zarr", {"prefix": "memory://bucket/My::Sink"}, "no part of its path"),
        ("tensorstore", {"prefix": "memory://traces"}, "cannot reach that URL"),
    ],
)
def test_a_mistake_is_refused_before_any_rule_runs(sink, options, message):
    with pytest.raises(tracekit.TracekitError, match=message):
        next(tracekit_conformance.run(sink, **options))


def test_the_users_files_at_and_beside_the_prefix_are_left_alone(tmp_path):
    for name in ("My/a", "My-thesis/a", "My::Sink/a"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text("mine")
    (tmp_path / "link").symlink_to(tmp_path / "My::Sink")
    before, rules = snapshot(tmp_path), ["correctness.basics", "correctness.users-files"]
    for prefix in ("My::Sink", "link"):
        results = tracekit_conformance.run("zarr", prefix=str(tmp_path / prefix), rules=rules)
        assert [result.outcome for result in results] == ["passed", "passed"]
    assert snapshot(tmp_path) == before


def test_a_backends_error_shows_no_credentials():
    settings = {"prefix": "db://me:in-the-url@host/x", "storage_options": {"Token": "an-option"}}
    (result,) = tracekit_conformance.run(
        "odd_sinks:CannotConnect", rules=["correctness.trim"], **settings
    )
    assert "cannot connect to db://" in result.message
    assert "in-the-url" not in result.message
    assert "an-option" not in result.message


def test_a_sink_that_waits_for_ever_fails(monkeypatch):
    monkeypatch.setattr("tracekit_conformance.suite._DEADLINE", 1)
    (result,) = tracekit_conformance.run(
        "odd_sinks:ReaderWaitsForTheLock", rules=["correctness.trim"]
    )
    assert "still waiting (in `manifest`" in result.message


@pytest.mark.slow
def test_a_store_that_no_other_process_can_reach_is_not_failed_for_that():
    rules = ["durability.kills", "durability.live-readers", "memory.flat"]
    results = list(tracekit_conformance.run("zarr", prefix="memory://traces", rules=rules))
    assert ["one process's memory" in result.not_checked for result in results] == [True] * 3


@pytest.mark.slow
def test_the_suite_needs_neither_jax_nor_pytest():
    outcomes = python("""
        import json, sys
        sys.modules.update(jax=None, numpyro=None, pytest=None)
        import tracekit_conformance
        rules = ["correctness.shapes", "correctness.state-machine"]
        print(json.dumps([r.outcome for r in tracekit_conformance.run("hdf5", rules=rules)]))
    """)
    assert outcomes == ["passed", "passed"]


def test_the_docs_have_a_sentence_for_each_rule():
    page = (ROOT / "docs/api.md").read_text()
    assert re.findall(r"^\| `(\w+\.[\w-]+)` \| .+\. \|$", page, re.MULTILINE) == sorted(RULES)
