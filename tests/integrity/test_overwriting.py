"""With `overwrite=True`, the old trace stays until the new run is ready to take its place."""

import os
import signal
import stat
import threading
import time
from pathlib import Path

import h5py
import pytest
import xarray as xr

import fake_sampler
import tracekit
from bare_sink import EVERY_SINK
from fake_sampler import Fake
from support import (
    SINKS,
    add_with_xarray,
    assert_holds_its_draws,
    assert_same_bits,
    draws,
    kill,
    python,
    python_on_small_disk,
    schema,
    snapshot,
    spy_sink,
    write,
)
from tracekit import TracekitWarning, TraceWriter
from tracekit.cli import main
from tracekit.format.incoming import incoming_target
from tracekit.target import resolve_target
from tracekit_hdf5.remote import StagedSink

BEGUN = "This is the old trace, and a replacement has begun"
REFIT = {"resume": False, "overwrite": True}


@pytest.fixture(params=[*EVERY_SINK, *(f"{name} on S3" for name in SINKS)])
def place(request, tmp_path):
    """A target, and the options that reach it."""
    name, _, remote = request.param.partition(" on ")
    sink, ending = EVERY_SINK[name]
    if not remote:
        return tmp_path / f"run{ending}", {"sink": sink}
    s3 = request.getfixturevalue("s3")
    return f"{s3.prefix}/run{ending}", {"sink": sink, "storage_options": s3.options}


def fail_at(iteration):
    def hook(chains, done):
        if done == iteration:
            raise RuntimeError("the model failed")

    return Fake(before_iteration=hook, max_block=5)


@pytest.mark.slow
def test_a_refit_that_fails_in_warmup_keeps_the_old_trace_and_resumes(place, tmp_path):
    target, options = place
    write(target, 4, **options)
    with pytest.raises(RuntimeError, match="the model failed"):
        fake_sampler.run(target, fail_at(30), **REFIT, **options)
    with pytest.warns(TracekitWarning, match=BEGUN):
        assert_holds_its_draws(tracekit.open(target, **options))
    trace = fake_sampler.run(target, **options)
    assert_same_bits(fake_sampler.run(tmp_path / "unbroken.zarr").posterior, trace.posterior)
    assert tracekit.verify(target, **options, progress=False).draws == 60
    incoming = incoming_target(resolve_target(target)).location
    with pytest.raises(tracekit.TargetError, match="no trace"):
        tracekit.open(incoming, **options)
    assert not list(tmp_path.glob("*incoming*"))


def test_the_callback_and_watch_see_the_new_run_and_a_held_trace_follows_it(target, capsys):
    write(target, 4)
    held = []

    def callback(trace):
        held.append(trace)
        assert main(["watch", "--once", str(target)]) == 0

    fake_sampler.run(
        target, fake_sampler.slow(0.002), **REFIT, callback=callback, commit_interval=0
    )
    assert "/4 " not in capsys.readouterr().out
    early = next(trace for trace in held if trace.draws)
    final = tracekit.open(target).posterior.isel(draw=slice(early.draws))
    assert early.status == "running"
    assert_same_bits(early.posterior, final)


def test_a_refit_that_made_nothing_leaves_nothing(store, sink):
    write(store, 4, sink=sink)
    before = snapshot(store.parent)
    with pytest.raises(ZeroDivisionError), TraceWriter(store, schema(), sink, overwrite=True):
        _ = 1 / 0
    assert snapshot(store.parent) == before
    assert os.listdir(store.parent) == [store.name]


@pytest.mark.parametrize(("only", "left"), [("new", (4, 4)), ("old", (9, 0)), (None, None)])
@pytest.mark.slow
def test_remove_settles_an_unfinished_replacement(place, only, left):
    target, options = place
    write(target, 4, **options)
    with (
        pytest.warns(TracekitWarning, match="The old trace stays"),
        TraceWriter(target, schema(), overwrite=True, **options) as writer,
    ):
        writer.append(**draws(0, 0, 9))
    tracekit.remove(target, only=only, **options)
    if left:
        assert tracekit.verify(target, **options, progress=False).chain_draws == left
        with pytest.raises(tracekit.TargetError, match="no unfinished replacement"):
            tracekit.remove(target, only=only, **options)
    else:
        with pytest.raises(
            tracekit.TargetError, match=r"There is no trace at \S+ Check the path.$"
        ):
            tracekit.open(target, **options)


def test_the_command_removes_a_trace_and_nothing_else(tmp_path, target):
    write(target)
    (tmp_path / "notes.nc").write_text("mine")
    assert main(["remove", str(tmp_path / "notes.nc")]) == 1
    assert (main(["remove", str(target)]), main(["remove", str(target)])) == (0, 1)
    assert os.listdir(tmp_path) == ["notes.nc"]


def test_the_replacement_of_a_trace_that_was_deleted_by_hand_is_not_taken_for_a_new_ones(tmp_path):
    write(store := tmp_path / "run.nc", 4)
    (writer := TraceWriter(store, schema(), overwrite=True)).flush(state="refit")
    kill(writer)
    store.unlink()
    with pytest.raises(tracekit.TargetError, match="unfinished run that was to replace it"):
        tracekit.open(store)
    with pytest.warns(TracekitWarning, match="only='new'"):
        write(store, 6)
    with TraceWriter(store, schema(2, 6), resume=True) as writer:
        assert (writer.state, writer.chain_draws) == (None, (6, 6))


@pytest.mark.parametrize("sink", ["zarr", "hdf5"])
def test_the_users_own_group_outlives_an_overwrite_at_a_url(store, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    write(store, 4)
    add_with_xarray(store, "mine", mine := xr.Dataset({"a": ("n", [1.5, 2.5])}))
    write(f"local://{store}", 9, overwrite=True)
    xr.testing.assert_identical(tracekit.open(store)["mine"], mine)
    assert (tracekit.open(store).draws, os.listdir(tmp_path)) == (9, [store.name])


def test_an_overwrite_at_a_url_leaves_no_copy_if_the_sink_is_slow_to_close(tmp_path, monkeypatch):
    def close_late(sink, close=StagedSink.close):
        time.sleep(0.05)
        close(sink)

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setattr(StagedSink, "close", close_late)
    write(tmp_path / "run.nc", 4)
    write(f"local://{tmp_path}/run.nc", 9, overwrite=True)
    assert [path.name for path in tmp_path.glob("run.nc*")] == ["run.nc"]


def test_a_group_that_would_clash_at_the_end_is_refused_first(store, sink):
    write(store, 4, sink=sink)
    add_with_xarray(store, "mine", xr.Dataset({"a": 1}))
    variables = [tracekit.Variable("x"), tracekit.Variable("y", group="mine")]
    plan = tracekit.Schema(chains=1, draws=1, variables=variables)
    with pytest.raises(tracekit.TargetError, match="holds 'mine'"):
        TraceWriter(store, plan, sink, overwrite=True)


def test_hdf5_references_that_an_overwrite_would_break_keep_both_traces(tmp_path):
    write(store := tmp_path / "run.nc", 4)
    with h5py.File(store, "a") as file:
        file.create_group("mine").attrs["points_to"] = file["posterior"].ref
    with pytest.raises(tracekit.TracekitError, match="HDF5 references"):
        write(store, 9, overwrite=True)
    with pytest.warns(TracekitWarning, match=BEGUN):
        assert tracekit.open(store).draws == 4
    with h5py.File(store, "a") as file:
        del file["mine"]
    assert TraceWriter(store, schema(2, 9), resume=True).finalize().draws == 9


def test_only_those_who_may_read_the_old_trace_can_read_the_new(store, sink):
    def modes():
        return {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in paths()}

    def paths():
        files = (path for path in store.parent.rglob("*") if path.is_file() and path.stat().st_size)
        return [*store.parent.glob("*incoming"), *(p for p in files if p.name != "ticket")]

    write(store, 4, sink=sink)
    for path in (store, *store.rglob("*")):
        path.chmod(0o700 if path.is_dir() else 0o600)
    with TraceWriter(store, schema(1), sink, overwrite=True) as writer:
        writer.append(**draws(0, 0, 20))
        writer.flush()
        assert modes() == {0}
    assert modes() == {0}


@pytest.mark.parametrize(
    ("url", "beside"),
    [
        ("s3://bucket/a/run.zarr/", "s3://bucket/a/run.zarr.tracekit-incoming.zarr"),
        ("memory://run.nc", "memory://run.nc.tracekit-incoming.nc"),
        ("s3://bucket", "s3://bucket/tracekit-incoming"),
        ("cache::az://box/run?sig=a.b", "cache::az://box/run.tracekit-incoming?sig=a.b"),
    ],
)
def test_a_replacement_stays_in_its_bucket(url, beside):
    assert incoming_target(resolve_target(url)).location == beside


@pytest.mark.slow
@pytest.mark.parametrize("name", EVERY_SINK)
@pytest.mark.parametrize("caller", ["writer", "sample"])
def test_without_room_for_both_the_new_run_takes_over_with_its_first_draws(tmp_path, name, caller):
    (disk := tmp_path / "disk").mkdir()
    stages = python_on_small_disk(
        disk,
        "size=16m",
        """
        import json, sys, warnings, fake_sampler, tracekit
        from bare_sink import EVERY_SINK
        from support import assert_holds_its_draws, draws, schema, write

        (sink, ending), seen = EVERY_SINK[sys.argv[2]], []
        target, options = f"{sys.argv[1]}/run{ending}", {"sink": sink, "overwrite": True}
        write(target, 599, 1000, sink=sink, memory_budget="2MiB")

        def look(*_):
            with warnings.catch_warnings(action="ignore"), tracekit.open(target, sink) as trace:
                seen.append([trace.status, any(trace.chain_draws)])

        if sys.argv[3] == "sample":
            fake = fake_sampler.Fake(size=1000, before_iteration=lambda _, n: n % 300 or look())
            more = {"draws": 600, "save_warmup": False, "memory_budget": "4MiB", "resume": False}
            fake_sampler.run(target, fake, **options, **more)
        else:
            plan = schema(2, 600, 1000)
            with tracekit.TraceWriter(target, plan, memory_budget="2MiB", **options) as writer:
                for start in range(0, 600, 10):
                    look()
                    for chain in (0, 1):
                        writer.append(**draws(chain, start, start + 10, 1000))
                    writer.flush()
            assert_holds_its_draws(writer.finalize(), 1000)
        print(json.dumps([seen, tracekit.verify(target, sink).draws]))
        """,
        disk,
        name,
        caller,
    )
    seen, count = stages
    assert (seen[0], seen[-1], count) == (["complete", True], ["running", True], 600)
    assert all(has_draws for _, has_draws in seen)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["zarr", "hdf5", "bare"])
def test_a_kill_at_any_step_leaves_the_old_trace_or_the_new(tmp_path, name, recwarn):
    """The process is forked at each rename or removal in turn, and dies there."""
    sink, ending = EVERY_SINK[name]
    steps = python(
        """
        import sys, tracekit_hdf5.sink, tracekit_zarr.sink
        from bare_sink import EVERY_SINK
        from interruptions import kill_at_each_step
        from support import write

        sink, ending = EVERY_SINK[sys.argv[2]]
        target = lambda step: f"{sys.argv[1]}/{step}{ending}"
        before = lambda step: write(target(step), 4, sink=sink)
        refit = lambda step: write(target(step), 9, sink=sink, overwrite=True)
        print(kill_at_each_step(before, refit))
        """,
        tmp_path,
        name,
    )
    found = []
    for target in (tmp_path / f"{step}{ending}" for step in range(steps)):
        assert_holds_its_draws(trace := tracekit.open(target, sink))
        found.append((trace.status, trace.draws))
        with TraceWriter(target, schema(2, 9), sink, resume=True) as writer:
            for chain, count in enumerate(writer.chain_draws):
                writer.append(**draws(chain, count, 9))
        assert_holds_its_draws(trace := tracekit.open(target, sink))
        assert trace.draws == 9
    assert found == sorted(found)
    assert set(found) == {("complete", 4), ("complete", 9)}
    assert not list(tmp_path.glob("*incoming*"))


@pytest.mark.parametrize("ending", ["exception", "finalize", "kill"])
def test_once_a_state_is_saved_draws_are_committed_only_with_one(store, sink, ending, recwarn):
    writer = TraceWriter(store, schema(1), sink, commit_interval=0)
    writer.append(**draws(0, 0, 5))
    writer.flush(state=5)
    writer.append(**draws(0, 5, 9))
    writer.flush()
    assert "has committed nothing" in str(recwarn.pop(TracekitWarning).message)
    if ending == "kill":
        kill(writer)
    else:
        writer.__exit__(None, RuntimeError() if ending == "exception" else None, None)
    assert bool(recwarn) == (ending == "finalize")
    assert tracekit.open(store, sink).draws == 5
    with TraceWriter(store, schema(1), sink, resume=True) as writer:
        assert (writer.state, writer.chain_draws) == (5, (5,))
        writer.append(**draws(0, 5, 20))
    with pytest.raises(tracekit.ResumeError, match="cannot be extended"):
        TraceWriter(store, schema(1, 30), sink, resume=True)
    assert tracekit.open(store, sink).draws == 20


def test_ctrl_c_in_a_flush_never_parts_the_state_from_its_draws(target):
    def interrupt(block):
        if block[0].array.role == "state" and armed:
            armed.clear()
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.2)

    def flush_twice():
        with TraceWriter(target, schema(1), spy_sink(append=interrupt)) as writer:
            for count in (5, 10):
                writer.append(**draws(0, count - 5, count))
                writer.flush(state=count)
                armed.append(True)

    armed, previous = [], signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        flush_twice()
    signal.signal(signal.SIGINT, previous)
    with TraceWriter(target, schema(1), resume=True) as writer:
        assert (writer.state, writer.chain_draws) == (10, (10,))


@pytest.fixture
def failed_move(store, sink, monkeypatch):
    """An old trace with a group of the user's, and a complete run that could not take its place."""

    def full(*_):
        raise OSError("No space left on device")

    write(store, 4, sink=sink)
    add_with_xarray(store, "mine", xr.Dataset({"a": ("n", [1.0, 2.0])}))
    with monkeypatch.context() as patch:
        patch.setattr("tracekit.sinkkit.disk.swap_folders", full)
        patch.setattr("tracekit_hdf5.sink.HDF5Sink._copy_into", full)
        with pytest.raises(tracekit.SinkError, match="The new trace is kept at"):
            write(store, 9, sink=sink, overwrite=True)


def test_a_move_that_is_tried_again_takes_the_users_group_as_it_is_by_then(
    store, sink, failed_move
):
    add_with_xarray(store, "mine", mine := xr.Dataset({"a": ("n", [7.0, 8.0])}))
    trace = TraceWriter(store, schema(2, 9), sink, resume=True).finalize()
    xr.testing.assert_identical(trace["mine"], mine)
    assert (trace.draws, os.listdir(store.parent)) == (9, [store.name])


@pytest.mark.parametrize("is_damaged", [False, True])
def test_a_run_that_could_not_be_moved_can_be_given_up(store, sink, failed_move, is_damaged):
    new = Path(incoming_target(resolve_target(store)).location)
    if is_damaged:
        os.truncate(new / "zarr.json" if new.is_dir() else new, 2000)
        with pytest.raises(tracekit.FormatError, match="only='new'"):
            TraceWriter(store, schema(2, 9), sink, resume=True)
    tracekit.remove(store, sink, only="new")
    assert (tracekit.open(store, sink).draws, os.listdir(store.parent)) == (4, [store.name])


@pytest.mark.parametrize("ending", [".zarr", ".nc"])
def test_a_copy_that_would_lose_the_users_variable_at_a_url_is_refused(
    tmp_path, ending, monkeypatch
):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    for name, count in (("old", 4), ("new", 9)):
        write(path := tmp_path / f"{name}{ending}", count)
        add_with_xarray(path, "mine", xr.Dataset({name: 1}))
    url = f"local://{tmp_path}/old{ending}"
    with pytest.raises(tracekit.TargetError, match="holds 'mine/old'"):
        tracekit.convert(path, url, overwrite=True, progress=False)
    assert tracekit.open(url).draws == 4
    tracekit.remove(url)
    assert sorted(os.listdir(tmp_path)) == [f"new{ending}", f"old{ending}"]
