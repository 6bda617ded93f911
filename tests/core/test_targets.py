import os

import pytest
import zarr

import tracekit
from support import assert_holds_its_draws, schema, snapshot, spy_sink, write
from tracekit import TargetError, TraceWriter


def test_an_existing_trace_is_refused_untouched(target):
    write(target)
    before = snapshot(target)
    with pytest.raises(TargetError, match="overwrite=True"):
        write(target)
    assert snapshot(target) == before


def test_overwrite_replaces_the_trace_and_leaves_other_files(target):
    old = write(target, warmup=2)
    (target / "notes.txt").write_text("mine")
    write(target / "inner.zarr")
    new = write(target, 5, 7, overwrite=True)
    assert_holds_its_draws(new, 7)
    assert not (target / "warmup_posterior").exists()
    assert (target / "notes.txt").read_text() == "mine"
    assert tracekit.open(target / "inner.zarr").draws == 20
    with pytest.raises(TargetError, match="overwritten after it was opened"):
        old.posterior["x"].load()


@pytest.mark.parametrize("kind", ["file", "folder", "zarr", "garbage"])
def test_overwrite_never_removes_what_is_not_a_trace(target, kind):
    if kind == "file":
        target.write_text("thesis")
    elif kind == "zarr":
        zarr.open_group(target, mode="w").create_array("a", shape=(2,), dtype="f8")
    else:
        target.mkdir()
        (target / ("zarr.json" if kind == "garbage" else "thesis.tex")).write_text("thesis")
    before = snapshot(target.parent)
    for call in (lambda: write(target, overwrite=True), lambda: tracekit.open(target)):
        with pytest.raises(TargetError, match=r"not a (tracekit )?trace"):
            call()
    assert snapshot(target.parent) == before


def test_empty_folders_missing_parents_and_file_urls_work(tmp_path):
    (tmp_path / "empty.zarr").mkdir()
    for place in (tmp_path / "empty.zarr", f"{tmp_path}/a/b c/RUN.ZARR/"):
        assert write(place).draws == 20
    assert tracekit.open((tmp_path / "a/b c/RUN.ZARR").as_uri()).draws == 20


def test_a_trace_survives_a_move_and_a_change_of_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("run.zarr")
    os.rename("run.zarr", "moved")
    trace = tracekit.open("moved")
    monkeypatch.chdir("/")
    assert_holds_its_draws(trace)


@pytest.mark.parametrize("name", ["nothing.zarr", "nothing"])
def test_opening_a_missing_trace_creates_nothing(tmp_path, name):
    with pytest.raises(TargetError, match="no trace at"):
        tracekit.open(tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_a_location_that_cannot_be_written_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(tracekit.SinkError, match="can be written"):
        write(tmp_path / "file" / "run.zarr")


def test_too_little_disk_is_refused_before_the_old_trace_goes(target):
    write(target)
    with pytest.raises(TargetError, match=r"needs .* TiB.* free"):
        TraceWriter(target, schema(4, 10**9, 10**5), overwrite=True)
    assert_holds_its_draws(tracekit.open(target))


def test_a_failed_creation_leaves_nothing(tmp_path):
    def fail(_):
        raise OSError("quota")

    with pytest.raises(tracekit.SinkError, match="quota"):
        write(tmp_path / "new" / "run.zarr", sink=spy_sink(commit=fail))
    assert not list(tmp_path.iterdir())


def test_a_second_writer_is_refused(target):
    with TraceWriter(target, schema()), pytest.raises(TargetError, match="Another writer"):
        write(target, overwrite=True)


def test_credentials_stay_out_of_messages():
    with pytest.raises(tracekit.SinkError) as caught:
        write("nosuch://name:hunter2@127.0.0.1/run?token=hunter2")
    assert "127.0.0.1/run" in str(caught.value)
    assert "hunter2" not in str(caught.value)
    assert "hunter2" not in repr(tracekit.Target("/a", {"secret": "hunter2"}))
