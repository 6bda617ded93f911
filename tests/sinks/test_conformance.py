import json
import re

import pytest
from quick_rules import QuickConformance

import tracekit
import tracekit_conformance
from support import ROOT, python
from tracekit.cli import main
from tracekit_conformance.rules import RULES


class TestZarr(QuickConformance):
    sink = "zarr"


class TestTensorStore(QuickConformance):
    sink = "tensorstore"


class TestHDF5(QuickConformance):
    sink = "hdf5"


@pytest.mark.slow
def test_zarr_passes_with_the_default_number_of_kills():
    results = tracekit_conformance.run("zarr", rules=["durability.kills", "concurrency.fencing"])
    assert [(result.outcome, result.message) for result in results] == [("passed", "")] * 2


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.slow
@pytest.mark.parametrize("sink", ["zarr", "tensorstore"])
def test_on_s3_only_what_needs_a_local_disk_is_skipped(s3, sink, capsys):
    options = ["--prefix", s3.prefix, "--storage-options", json.dumps(s3.options)]
    code = main(["conformance", sink, "--json", "--kills=2", *options])
    rules = json.loads(capsys.readouterr().out)["rules"]
    assert [rule for rule in rules if rule["outcome"] == "failed"] == []
    skipped = {rule["id"] for rule in rules if rule["outcome"] == "skipped" and rule["message"]}
    assert skipped == {"durability.failed-writes", "durability.one-writer"}
    assert (code, len(rules)) == (0, len(RULES))


@pytest.mark.parametrize(
    ("fault", "rule", "finding"),
    [
        slow("UnboundedQueue", "backpressure.budget", "over the floor"),
        slow("CachesSomeOfEachBlock", "memory.flat", "ten times the draws"),
        slow("FinalizeLoadsEverything", "memory.lazy", "raised the peak"),
        slow("ReadLoadsTheArray", "memory.series", "raised the peak"),
        ("KeepsAReference", "memory.no-reference", "still held"),
        ("DropsTheLastBlock", "correctness.uneven-blocks", "other values|missing"),
        ("NarrowsDtypes", "correctness.dtypes", "'float64' came back with other values"),
        ("AssumesOneChainInAPiece", "correctness.shared-shards", "fails its checksum"),
        ("DeclareWipes", "correctness.extend", "missing"),
        slow("CommitsBeforeItsData", "durability.kills", "other values|missing"),
        ("SwallowsErrors", "durability.failed-writes", "other values|missing"),
        ("TakesNoLock", "durability.one-writer", "second writer"),
        ("ClearsWhatItRefuses", "durability.one-writer", "second writer was refused too late"),
        ("FillsInWhatIsMissing", "durability.damage", "after damage.*other values"),
        ("AppendsToWhateverIsAtThePath", "durability.takeover", "other values"),
        ("DropsWhatGuestsAppend", "concurrency.guests", "missing"),
        ("ForgetsToRevoke", "concurrency.tickets", "could still append"),
        slow("ChecksTheTicketAndThenWrites", "concurrency.fencing", "other values"),
    ],
)
def test_a_faulty_sink_is_caught_by_the_rule_meant_for_it(fault, rule, finding):
    (result,) = tracekit_conformance.run(f"faulty_sinks:{fault}", rules=[rule])
    assert result.outcome == "failed"
    assert re.search(finding, result.message), result.message
    assert result.message.endswith(RULES[rule].advice)


def test_the_command_prints_a_table_and_fails_when_a_rule_does(capsys):
    rules = ["--rule", "correctness.dtypes", "--rule", "correctness.extend"]
    assert main(["conformance", "faulty_sinks:DeclareWipes", *rules]) == 1
    first, second, totals = capsys.readouterr().out.splitlines()
    assert first.split() == ["correctness.dtypes", "passed"]
    assert second.split()[:2] == ["correctness.extend", "FAILED"]
    assert totals == "1 passed, 1 failed, 0 skipped"


@pytest.mark.parametrize(
    ("sink", "options", "message"),
    [
        ("nosuch", {}, "No sink is named 'nosuch'"),
        ("nosuch:sink", {}, "Cannot load"),
        ("zarr", {"rules": ["memry"]}, "No rule is named 'memry'"),
        ("zarr", {"prefix": "no/such/folder"}, "There is no folder"),
        ("hdf5", {"prefix": "memory://traces"}, "does not write there directly"),
    ],
)
def test_a_mistake_is_refused_before_any_rule_runs(sink, options, message):
    with pytest.raises(tracekit.TracekitError, match=message):
        next(tracekit_conformance.run(sink, **options))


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
    page = (ROOT / "docs/conformance.md").read_text()
    assert re.findall(r"^\| `(\w+\.[\w-]+)` \| .+\. \|$", page, re.MULTILINE) == list(RULES)
