"""One writer at a time, whether or not locks work."""

import contextlib
import dataclasses
import fcntl
import gc
import os
import shutil
import stat

import pytest

import tracekit
from support import (
    SINKS,
    assert_holds_its_draws,
    draws,
    python,
    schema,
    snapshot,
    spy_sink,
    write,
)
from tracekit import SinkError, TargetError, TraceWriter


def begun(store, sink, **options):
    """A writer whose draws are not those that `write` stores."""
    writer = TraceWriter(store, schema(1), sink, **options)
    writer.append(**draws(0, 100, 105))
    writer.flush()
    return writer


def assert_fails_and_harms_nothing(writer, folder, match="Another writer|moved or deleted"):
    def stored():
        return {p: b for p, b in snapshot(folder).items() if p.suffix not in (".lock", ".ticket")}

    before = stored()
    with pytest.raises(SinkError, match=match) as caught, writer:
        writer.append(**draws(0, 105, 120))
    assert "are intact" not in str(caught.value)
    assert stored() == before


@pytest.mark.parametrize("then", ["nothing", "a second writer"])
@pytest.mark.parametrize("how", ["deleted", "moved"])
def test_a_writer_whose_target_is_gone_fails_at_its_next_write(tmp_path, sink, how, then):
    store = tmp_path / "runs" / f"run{SINKS[sink]}"
    first = begun(store, sink)
    shutil.rmtree(store.parent) if how == "deleted" else store.parent.rename(tmp_path / "moved")
    if then != "nothing":
        write(store, chains=1, sink=sink)
    assert_fails_and_harms_nothing(first, tmp_path)
    if then == "nothing":
        assert not store.parent.exists()
    else:
        assert_holds_its_draws(tracekit.open(store))


def test_a_writer_whose_file_alone_is_replaced_fails(tmp_path):
    first = begun(store := tmp_path / "run.nc", "hdf5")
    write(tmp_path / "other.nc")
    (tmp_path / "other.nc").rename(store)
    assert_fails_and_harms_nothing(first, tmp_path)


def test_a_link_is_followed_once(store, sink):
    write(other := store.with_stem("other"), 7, sink=sink)
    (link := store.with_stem("latest")).symlink_to(real := store.with_name("no ending"))
    with TraceWriter(link, schema(1), None if sink == "hdf5" else sink) as writer:
        writer.append(**draws(0, 0, 5))
        writer.flush()
        link.unlink()
        link.symlink_to(other)
        writer.append(**draws(0, 5, 20))
    for trace, count in ((writer.finalize(), 20), (real, 20), (other, 7)):
        assert (trace := tracekit.verify(trace, progress=False)).draws == count  # noqa: RUF018
        assert_holds_its_draws(trace)
    assert str(link) in repr(writer.finalize())


def test_a_lock_on_a_regular_file_is_enough(store, sink, monkeypatch):
    def on_files_only(descriptor, operation, flock=fcntl.flock):
        if stat.S_ISREG(os.fstat(descriptor).st_mode):
            flock(descriptor, operation)

    monkeypatch.setattr(fcntl, "flock", on_files_only)
    with begun(store, sink), pytest.raises(TargetError, match=r"Another writer has .* open"):
        TraceWriter(store, schema(1), sink, resume=True)


def test_a_commit_by_a_writer_without_a_ticket_is_noticed(target):
    """As one of the first release makes where locks do not work."""
    first = begun(target, "zarr")
    sink = tracekit.sinks()["zarr"].info.open(tracekit.Target(str(target)), False)
    sink._take_over = lambda: None
    sink.commit(dataclasses.replace(sink.manifest(), writer=""))
    with pytest.raises(SinkError, match="Another writer"):
        first.finalize()


@pytest.mark.parametrize("option", ["resume", "overwrite"])
def test_without_locks_the_overtaken_writer_fails(store, sink, option, no_locks):
    first = TraceWriter(store, schema(1), sink)
    first.append(**draws(0, 0, 5))
    first.flush()
    with TraceWriter(store, schema(1), sink, **{option: True}) as second:
        second.append(**draws(0, second.chain_draws[0], 9))
        second.flush()
        assert_fails_and_harms_nothing(first, store.parent)
        second.append(**draws(0, 9, 20))
    assert_holds_its_draws(trace := tracekit.verify(store, sink, progress=False))
    assert (trace.status, os.listdir(store.parent)) == ("complete", [store.name])


def test_without_locks_a_writer_that_is_getting_on_is_not_disturbed(store, sink, no_locks):
    """The second has read the manifest, and is still compiling when the first commits again."""
    first = begun(store, sink)
    with contextlib.closing(
        tracekit.sinks()[sink].info.open(tracekit.Target(str(store)), True)
    ) as second:
        layout = second.manifest().layout
        first.append(**draws(0, 105, 110))
        first.flush()
        with pytest.raises(TargetError, match="Another writer"):
            second.declare(layout)
    assert first.finalize().draws == 10


@pytest.mark.parametrize("sink", ["zarr", "tensorstore"])
def test_without_locks_a_write_that_has_begun_replaces_nothing(store, sink, no_locks, monkeypatch):
    first, replace = begun(store, sink), os.replace

    def overtaken_just_before(*paths):
        monkeypatch.setattr(os, "replace", replace)
        write(store, chains=1, sink=sink, overwrite=True)
        replace(*paths)

    monkeypatch.setattr(os, "replace", overtaken_just_before)
    with pytest.raises(SinkError, match="Another writer"), first:
        first.append(**draws(0, 105, 120))
    assert_holds_its_draws(tracekit.open(store))


@pytest.mark.slow
def test_of_two_processes_without_locks_at_most_one_succeeds(store, sink):
    """Each stores its own values. Those before a takeover stay, so each says where it began."""
    outcomes = python(
        """
        import fcntl, json, os, random, sys, time, tracekit
        import tracekit_hdf5.sink, tracekit_zarr.sink, tracekit_tensorstore.sink
        from support import draws, schema

        fcntl.flock = lambda *_: None
        store, sink = sys.argv[1:]

        def job(target, number, delay):
            time.sleep(delay)
            try:
                with tracekit.TraceWriter(target, schema(1, 60), sink, resume=True) as writer:
                    first = writer.chain_draws[0]
                    for start in range(first, 60, 3):
                        writer.append(**draws(number, start, start + 3) | {"chain": 0})
                        writer.flush()
                        time.sleep(0.005)
            except tracekit.TracekitError:
                os._exit(255)
            os._exit(first)

        moments, outcomes = random.Random(0), []
        for race in range(24):
            target, children = store.replace("run.", f"{race}."), []
            for number in (0, 1):
                delay = number * moments.random() ** 3 / 8
                children.append(os.fork() or job(target, number, delay))
            outcomes.append([os.waitstatus_to_exitcode(os.waitpid(c, 0)[1]) for c in children])
        print(json.dumps(outcomes))
        """,
        store,
        sink,
    )
    assert any(255 in pair for pair in outcomes)
    for race, pair in enumerate(outcomes):
        # One that starts after the other's last commit has nothing left to write.
        winners = [(number, first) for number, first in enumerate(pair) if first < 60]
        assert len(winners) <= 1
        for number, first in winners:
            trace = tracekit.verify(store.with_stem(str(race)), sink, progress=False)
            expected = [
                (number if draw >= first else 1 - number) * 1e6 + draw for draw in range(60)
            ]
            assert trace.sample_stats["lp"].values[0].tolist() == expected
            assert trace.posterior["x"].values[0, :, 0].tolist() == expected


def test_an_adapter_of_protocol_1_is_checked_before_each_write(target, no_locks):
    """This one writes to whatever is at the path."""
    zarr = spy_sink()
    careless = dataclasses.replace(zarr, detects_takeover=False)
    first = begun(target, careless)
    first._queue.session.sink._sink._sink.files._ticket = None
    write(target, chains=1, overwrite=True)
    assert_fails_and_harms_nothing(first, target)


def test_an_adapter_that_writes_on_into_a_moved_file_does_not_report_success(tmp_path, plain_sink):
    first = begun(store := tmp_path / "runs" / "run.sqlite", plain_sink)
    store.parent.rename(tmp_path / "moved")
    write(store, sink=plain_sink)
    with pytest.raises(SinkError), first:
        first.append(**draws(0, 105, 120))
    assert_holds_its_draws(tracekit.open(store, plain_sink))


def test_a_forked_child_cannot_use_the_writer_and_does_not_harm_it(store, sink):
    messages = python(
        """
        import json, os, sys, tracekit
        from support import draws, schema

        with tracekit.TraceWriter(sys.argv[1], schema(1), sys.argv[2]) as writer:
            if (child := os.fork()) == 0:
                messages = []
                append = lambda: writer.append(**draws(0, 0, 5))
                for call in (append, writer.flush, writer.finalize):
                    try:
                        call()
                    except tracekit.InputError as error:
                        messages.append(str(error))
                print(json.dumps(messages))
                sys.exit()
            assert os.waitpid(child, 0)[1] == 0
            writer.append(**draws(0, 0, 20))
        """,
        store,
        sink,
    )
    assert ["is a fork" in message for message in messages] == [True] * 3
    assert tracekit.open(store).status == "complete"


def test_a_writer_that_is_dropped_keeps_its_draws_and_frees_the_target(store, sink):
    writer = TraceWriter(store, schema(1), sink)
    writer.append(**draws(0, 0, 5))
    gc.disable()  # it must not take a collection
    try:
        with pytest.warns(ResourceWarning, match="dropped without finalize"):
            del writer
    finally:
        gc.enable()
    with TraceWriter(store, schema(1), sink, resume=True) as writer:
        assert writer.chain_draws == (5,)
