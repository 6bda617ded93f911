"""Third parties' adapters: those in docs/adapters.md, and one written for the first release."""

import importlib
import runpy
import sys

import pytest
from quick_rules import QuickConformance

import tracekit
import tracekit_conformance
from support import ROOT, assert_holds_its_draws, snapshot, write, write_adapter_files

RELEASED_ADAPTER = ROOT / "examples/sqlite_sink/tracekit_sqlite.py"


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


class TestTheFirstReleasesAdapter(QuickConformance):
    sink = "released_adapter:INFO"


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
