"""What is replaced stays until its replacement is whole, and keeps its permissions."""

import dataclasses
import os
import stat
import threading
import types

import numpy as np
import pytest
import xarray as xr

import tracekit
from support import (
    SINKS,
    assert_holds_its_draws,
    damage,
    draws,
    python,
    python_on_small_disk,
    schema,
    snapshot,
    spy_sink,
    store_arrays,
    write,
)
from tracekit import FormatError, TraceWriter, convert
from tracekit.cli import main


@pytest.fixture
def source(tmp_path):
    write(tmp_path / "source.zarr", 9)
    return tmp_path / "source.zarr"


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_a_damaged_source_leaves_the_old_copy_as_it_was(store, sink, source):
    write(store, 4, sink=sink)
    assert damage(source, 1e6 + 8 + 1 / 3)
    before = snapshot(store.parent)
    with pytest.raises(FormatError, match="'x' of posterior"):
        convert(source, store, sink, overwrite=True, progress=False)
    assert snapshot(store.parent) == before
    assert sorted(store.parent.iterdir()) == [store, source]


@pytest.mark.parametrize("method", ["commit", "finalize", "replace_with"])
def test_ctrl_c_leaves_the_old_copy_as_it_was(target, source, method):
    def interrupt(_):
        raise KeyboardInterrupt

    write(target, 4)
    before = snapshot(target.parent)
    with pytest.raises(KeyboardInterrupt):
        convert(source, target, spy_sink(**{method: interrupt}), overwrite=True, progress=False)
    assert snapshot(target.parent) == before


@pytest.mark.slow
@pytest.mark.parametrize("sink", ["zarr", "hdf5"])
def test_a_kill_at_any_step_leaves_the_old_copy_or_the_new(store, sink, source):
    """The process is forked at each rename or removal in turn, and dies there."""
    steps = python(
        """
        import itertools, os, signal, sys, tracekit, tracekit_hdf5.sink, tracekit_zarr.sink
        from support import write

        for step in itertools.count():
            if (child := os.fork()) == 0:
                target, calls = sys.argv[1].replace("run.", f"{step}."), itertools.count()
                write(target, 4)
                for name in ("replace", "rename", "rmdir", "unlink"):
                    def dying(*paths, usual=getattr(os, name), **options):
                        if next(calls) == 2 * step:
                            os.kill(os.getpid(), signal.SIGKILL)
                        usual(*paths, **options)
                    setattr(os, name, dying)
                tracekit.convert(sys.argv[2], target, overwrite=True, progress=False)
                os._exit(0)
            if (status := os.waitpid(child, 0)[1]) != signal.SIGKILL:
                print(step if status == 0 else -1)
                break
        """,
        store,
        source,
    )
    found = []
    for target in (store.with_stem(str(step)) for step in range(steps)):
        assert_holds_its_draws(trace := tracekit.open(target))
        found.append((trace.status, trace.draws))
        convert(source, target, overwrite=True, progress=False)
    assert found == sorted(found)
    assert set(found) == {("complete", 4), ("complete", 9)}
    assert len(os.listdir(store.parent)) == steps + 2  # what the kills left has been removed


def test_a_file_system_that_cannot_exchange_folders_renames_them(target, source, monkeypatch):
    monkeypatch.setattr("tracekit.sinkkit.disk.renameat2", lambda *_: -1)
    write(target, 4)
    assert (
        convert(source, target, overwrite=True, progress=False).posterior.load().sizes["draw"] == 9
    )
    assert sorted(target.parent.iterdir()) == [target, source]


def test_a_running_trace_is_not_replaced(store, sink, source):
    with TraceWriter(store, schema(), sink), pytest.raises(tracekit.TargetError, match="Another"):
        convert(source, store, sink, overwrite=True)


def test_a_sink_that_cannot_swap_keeps_the_old_copy_too(tmp_path, source, plain_sink):
    write(store := tmp_path / "run.sqlite", 4, sink=plain_sink)
    assert convert(source, store, plain_sink, overwrite=True, progress=False).draws == 9
    assert damage(source, 1e6 + 8 + 1 / 3)
    with pytest.raises(FormatError):
        convert(source, store, plain_sink, overwrite=True, progress=False)
    assert_holds_its_draws(trace := tracekit.open(store, plain_sink))
    assert trace.draws == 9


def test_without_room_for_both_it_is_refused_until_the_old_copy_is_removed(tmp_path, sink):
    write(source := tmp_path / "source.nc", 300, 1000)
    (tmp_path / "disk").mkdir()
    said, count = python_on_small_disk(
        tmp_path / "disk",
        "size=8m",
        """
        import json, sys, tracekit
        from support import write

        write(sys.argv[2], 290, 1000, sink=sys.argv[3])
        try:
            tracekit.convert(*sys.argv[1:], overwrite=True)
        except tracekit.TargetError as error:
            assert tracekit.verify(*sys.argv[2:]).draws == 290
            tracekit.remove(*sys.argv[2:])
            print(json.dumps([str(error), tracekit.verify(tracekit.convert(*sys.argv[1:])).draws]))
        """,
        source,
        tmp_path / "disk" / f"run{SINKS[sink]}",
        sink,
    )
    assert ("tracekit.remove" in said, count) == (True, 300)


@pytest.mark.parametrize("chains", [[2, 0, 1], [1]])
def test_a_view_of_chains_is_copied_in_its_order(store, sink, chains):
    values = np.arange(12.0).reshape(3, 4)
    view = store_arrays(store.with_name("source.zarr"), {"x": values}).select_chains(chains)
    copy = convert(view, store, sink, progress=False)
    assert copy.posterior["x"].values.tolist() == values[chains].tolist()
    xr.testing.assert_identical(copy.posterior, view.posterior)


def test_permissions_outlive_an_extension_a_conversion_and_an_overwrite(store, sink, source):
    write(store, 4, sink=sink)
    store.chmod(mode := 0o600 if sink == "hdf5" else 0o700)
    with TraceWriter(store, schema(2, 9), sink, resume=True) as writer:
        writer.append(**draws(0, 4, 7))
    assert mode_of(store) == mode
    convert(source, store, sink, overwrite=True, progress=False)
    assert mode_of(store) == mode
    write(store, sink=sink, overwrite=True)
    assert mode_of(store) == mode


@pytest.mark.parametrize("name", ["table.csv", "pipe"])
def test_a_summary_is_written_through_a_pipe(source, name):
    os.mkfifo(pipe := source.with_name(name))
    lines = []
    reader = threading.Thread(target=lambda: lines.extend(pipe.read_text().splitlines()))
    reader.start()
    assert main(["summary", str(source), "-o", str(pipe)]) == 0
    reader.join()
    assert (pipe.is_fifo(), len(lines)) == (True, 4)


def test_an_output_file_keeps_its_mode_and_on_failure_its_text(source):
    (table := source.with_name("table.csv")).write_text("old")
    table.chmod(0o600)
    assert main(["summary", str(source), "-o", str(table), "--var-names", "nosuch"]) == 1
    assert table.read_text() == "old"
    assert main(["summary", str(source), "-o", str(table)]) == 0
    assert (mode_of(table), table.read_text()[:9]) == (0o600, "parameter")


def test_a_wrapper_with_only_the_first_protocols_methods_must_not_claim_more(target, source):
    info = tracekit.sinks()["zarr"].info

    def open_wrapper(*arguments):
        sink = info.open(*arguments)
        names = (name for name in vars(tracekit.TraceSink) if not name.startswith("_"))
        return types.SimpleNamespace(**{name: getattr(sink, name) for name in names})

    wrapper = dataclasses.replace(info, open=open_wrapper)
    with pytest.raises(tracekit.SinkError, match="sets swaps, but has no method 'replace_with'"):
        write(target, sink=wrapper)
    assert not target.exists()
    wrapper = dataclasses.replace(wrapper, swaps=False, keeps_additions=False)
    assert_holds_its_draws(write(target, sink=wrapper))
    copy = convert(source, target, wrapper, overwrite=True, progress=False)
    assert (copy.draws, copy.groups) == (9, ("posterior", "sample_stats"))
