"""Third parties' adapters: those in docs/adapters.md, and sound ones of other designs."""

import importlib
import runpy
import sys
from pathlib import Path

import pytest
from quick_rules import CRASH_RULES, EXPENSIVE_RULES, QuickConformance

import tracekit
import tracekit_conformance
from support import ROOT, assert_holds_its_draws, snapshot, write, write_adapter_files

RELEASED_ADAPTER = ROOT / "examples/sqlite_sink/tracekit_sqlite.py"

needs_icechunk = pytest.mark.skipif(sys.version_info < (3, 12), reason="Icechunk 2 needs 3.12")


@pytest.fixture(scope="module", autouse=True)
def importable_adapters(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    write_adapter_files(folder)
    source = RELEASED_ADAPTER.read_text()
    (folder / "released_adapter.py").write_text(f"{source}\n(INFO,) = tracekit_sinks()\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        yield
    for file in folder.glob("*.py"):
        sys.modules.pop(file.stem, None)


class TestTheAdapterInTheDocs(QuickConformance):
    sink = "tracekit_shared:INFO"  # the page's sink, with the methods for clusters
    left_out = CRASH_RULES  # tests/project/test_install.py runs every rule on the page's sink.


class TestTheFirstReleasesAdapter(QuickConformance):
    sink = "released_adapter:INFO"


class TestAnAppendOnlyFile(QuickConformance):
    sink = "log_sink:INFO"


@needs_icechunk
@pytest.mark.slow
class TestIcechunk(QuickConformance):
    """benchmarks/conformance.py runs the rules that are left out, which take minutes."""

    sink = "icechunk_sink:INFO"
    left_out = EXPENSIVE_RULES - {"durability.power-cuts"}
    may_go_unchecked = ("durability.bad-manifest",)  # Icechunk compresses it.


@needs_icechunk
@pytest.mark.slow
def test_the_icechunk_sink_in_the_docs_is_short_and_is_told_that_it_never_syncs(monkeypatch):
    monkeypatch.setenv("ICECHUNK_NO_LOGS", "1")
    rules = ["correctness.reopen", "correctness.chain-speeds", "durability.power-cuts"]
    *others, power_cuts = tracekit_conformance.run("tracekit_icechunk:INFO", rules=rules)
    assert [result.outcome for result in others] == ["passed", "passed"]
    assert "no fsync" in power_cuts.message
    source = Path(sys.modules["tracekit_icechunk"].__file__).read_text()
    assert len([line for line in source.splitlines() if line]) < 30


def test_the_first_releases_adapter_uses_nothing_that_came_later():
    assert "sinkkit" not in RELEASED_ADAPTER.read_text()
    (info,) = runpy.run_path(str(RELEASED_ADAPTER))["tracekit_sinks"]()
    assert not any(value is True for value in vars(info).values())


def test_the_adapter_in_the_docs_replaces_only_its_own_files(tmp_path):
    options = {"sink": importlib.import_module("tracekit_chunks").INFO, "overwrite": True}
    write(target := tmp_path / "run.chunks", 9, **options)
    (target / "notes.txt").write_text("mine")
    assert_holds_its_draws(write(target, 4, 5, **options), 5)
    assert (target / "notes.txt").read_text() == "mine"
    before = snapshot(tmp_path)
    with pytest.raises(tracekit.TargetError, match="not a trace"):
        write(tmp_path, **options)
    assert snapshot(tmp_path) == before


def test_the_object_store_in_the_docs_holds_a_zarr_trace():
    rules = [f"correctness.{name}" for name in ("shapes", "names", "overwrite", "reopen", "trim")]
    results = tracekit_conformance.run("tracekit_dict:INFO", prefix="dict://bucket", rules=rules)
    assert [(result.outcome, result.message) for result in results] == [("passed", "")] * len(rules)
