"""Damage stays damage, and what is still sound can be copied out."""

import contextlib
import sqlite3

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import tracekit
from support import (
    add_group,
    assert_holds_its_draws,
    damage,
    draws,
    kill,
    schema,
    settle,
    snapshot,
    write,
)
from tracekit import FormatError, TracekitWarning, TraceWriter
from tracekit.cli import main
from tracekit.trace import view_of

NAMED = r"'x' of posterior, chains 1 to 1, draws 0 to \d+ .*salvage=True"
WIDE = 1500  # under 2 MiB, a shard then holds a few draws


def value(chain, draw, width=3):
    return draws(chain, draw, draw + 1, width)["posterior"]["x"][0, 1]


def begun(store, sink, count=5):
    writer = TraceWriter(store, schema(), sink)
    for chain in (0, 1):
        writer.append(**draws(chain, 0, count))
    writer.flush()
    return writer


def assert_still_damaged(store, sink):
    with pytest.raises(FormatError, match="'x' of posterior, chains 1 to 1, draws 0 to"):
        tracekit.verify(store, sink, progress=False)


@pytest.mark.parametrize("delete", [False, True])
@pytest.mark.parametrize("step", ["resume", "extend", "trim", "add a group"])
def test_a_stopped_trace_with_a_damaged_last_shard_is_not_changed(store, sink, step, delete):
    trace = begun(store, sink).finalize()
    assert damage(store, value(1, 2), delete=delete)
    before = snapshot(store.parent)
    with pytest.raises(FormatError, match=NAMED):  # noqa: PT012
        if step == "add a group":
            add_group(trace, "extra", [{"y": np.ones(5)}] * 2)
        else:
            length = {"resume": 20, "extend": 30, "trim": 7}[step]
            TraceWriter(store, schema(2, length), sink, resume=True)
    assert snapshot(store.parent) == before


@pytest.mark.parametrize("delete", [False, True])
@pytest.mark.parametrize("more", [0, 4])
def test_damage_during_a_run_fails_the_next_append_or_finalize(store, sink, more, delete):
    writer = begun(store, sink)
    assert damage(store, value(1, 2), delete=delete)
    with pytest.raises(FormatError, match=NAMED) as caught, writer:
        writer.append(**draws(1, 5, 5 + more))
    assert isinstance(caught.value, tracekit.SinkError)  # as any failure of a writer is
    assert_still_damaged(store, sink)


def test_a_chunk_that_was_written_past_the_commit_is_still_checked(store, sink):
    writer = TraceWriter(store, schema(2, 20, WIDE), sink, "2MiB")
    writer.append(**draws(1, 0, 2, WIDE))
    writer.flush()
    writer.append(**draws(1, 2, 20, WIDE))
    settle(writer)
    kill(writer)
    assert damage(store, value(1, 1, WIDE))
    assert_still_damaged(store, sink)


def test_damage_far_from_the_end_outlives_an_extension(store, sink):
    """Zarr leaves that shard alone. HDF5 copies every chunk, and so meets it."""
    write(store, 20, WIDE, sink=sink, memory_budget="2MiB")
    assert damage(store, value(1, 0, WIDE))
    refused = pytest.raises(FormatError, match=NAMED)
    with refused if sink == "hdf5" else contextlib.nullcontext():
        TraceWriter(store, schema(2, 30, WIDE), sink, resume=True).finalize()
    assert_still_damaged(store, sink)


def test_an_adapter_of_protocol_1_is_guarded_too(tmp_path, plain_sink):
    """By itself it would fill a missing chunk with zeros."""
    begun(store := tmp_path / "run.sqlite", plain_sink).finalize()
    writer = TraceWriter(store, schema(), plain_sink, resume=True)
    with contextlib.closing(sqlite3.connect(store)) as database, database:
        database.execute("DELETE FROM chunks WHERE path = 'posterior/x' AND tile LIKE '[1,%'")
    with pytest.raises(FormatError, match=NAMED), writer:
        writer.append(**draws(1, 5, 9))
    with pytest.raises(FormatError, match=NAMED):
        TraceWriter(store, schema(), plain_sink, resume=True)
    assert_still_damaged(store, plain_sink)


def test_sample_refuses_to_resume_over_a_missing_shard(target):
    def model():
        numpyro.sample("x", dist.Normal())

    options = {"draws": 10**6, "warmup": 10, "chains": 2, "resume": True}
    tracekit.sample(model, target, **options, commit_interval=0, callback=lambda t: t.draws > 0)
    height = view_of(tracekit.open(target)).variables("posterior")["x"].array.shards[1]
    last = (tracekit.open(target).chain_draws[1] - 1) // height
    (target / f"posterior/x/c.1.{last}").unlink()
    with pytest.raises(FormatError, match="'x' of posterior, chains 1 to 1, draws"):
        tracekit.sample(model, target, **options)
    with pytest.warns(TracekitWarning, match="cannot be resumed"):
        copy = tracekit.convert(target, target.with_stem("copy"), salvage=True, progress=False)
    assert (copy.status, copy.reason, copy.chain_draws[1]) == ("stopped", "damage", last * height)
    assert main(["watch", "--once", str(target.with_stem("copy"))]) == 0


def test_salvage_copies_each_chain_up_to_its_first_damage(store, sink, capsys):
    trace = write(store, 20, WIDE, warmup=2, sink=sink, memory_budget="2MiB")
    add_group(trace, "extra", [{"y": np.arange(20) / 7 + chain} for chain in (10, 20)])
    assert damage(store, value(1, 15, WIDE))
    assert damage(store, 10 + 3 / 7)
    before, copy = snapshot(store.parent), store.with_name("copy.nc")
    assert main(["convert", str(store), str(copy), "--salvage"]) == 0
    kept = tracekit.verify(copy, progress=False)
    assert (kept.status, kept.chain_draws[0]) == ("stopped", 20)
    assert 8 < (count := kept.draws) <= 15  # noqa: RUF018
    assert f"posterior keeps [20, {count}] of [20, 20] draws" in capsys.readouterr().err
    assert_holds_its_draws(kept, WIDE)
    assert view_of(kept).manifest.counts["extra"] == (0, count)
    assert kept["warmup_posterior"].sizes["draw"] == 2
    with TraceWriter(copy, schema(2, 20, WIDE, warmup=2), resume=True) as writer:
        writer.append(**draws(1, count, 20, WIDE))
    assert_holds_its_draws(writer.finalize(), WIDE)
    copy.unlink()
    assert snapshot(store.parent) == before


def test_salvage_leaves_out_damaged_data_labels_and_checkpoints(store, sink):
    variables = [tracekit.Variable("x", (2,), dims="k"), tracekit.Variable("y", value=[0.123])]
    variables.append(tracekit.Variable("z", value=[7.5]))
    plan = tracekit.Schema(chains=1, draws=2, variables=variables, coords={"k": [0.456, 1.0]})
    with TraceWriter(store, plan, sink) as writer:
        writer.append(posterior={"x": np.ones((2, 2))}, chain=0)
        writer.flush(state=np.array([0.789]))
    assert all(damage(store, number) for number in (0.123, 0.456, 0.789))
    with pytest.warns(
        TracekitWarning, match="'posterior/k', 'observed_data/y' are left out.*resum"
    ):
        copy = tracekit.convert(store, store.with_name("copy.zarr"), salvage=True, progress=False)
    assert (copy.status, copy.draws, list(copy.observed_data)) == ("complete", 2, ["z"])
    assert tracekit.verify(copy, progress=False).posterior["k"].values.tolist() == [0, 1]


def test_a_damaged_group_can_be_computed_again(target):
    add_group(write(target, 5), "extra", [{"y": np.full(5, 0.25)}] * 2)
    assert damage(target, 0.25)
    add_group(tracekit.open(target), "extra", [{"y": np.full(5, 0.5)}] * 2)
    assert (tracekit.verify(target, progress=False)["extra"]["y"] == 0.5).all()


@pytest.fixture
def earlier_release(monkeypatch):
    """Its writers committed draws after their last state, and did not mark their states."""
    monkeypatch.setattr("tracekit.write.writer._has_state", lambda _: False)
    monkeypatch.setattr("tracekit.write.writer._IN_STEP", "unknown")
    return monkeypatch.undo


def test_taking_draws_back_is_announced_and_fails_an_open_reader(store, sink, earlier_release):
    with TraceWriter(store, schema(1), sink) as writer:
        writer.append(**draws(0, 0, 3))
        writer.flush(state=3)
        early = tracekit.open(store, sink)
        writer.append(**draws(0, 3, 20))
    add_group(writer.finalize(), "extra", [{"y": np.ones(20)}])
    reader = tracekit.open(store, sink)
    earlier_release()
    with pytest.warns(TracekitWarning, match="has 20 draws.* saved at 3, so the 17 after"):
        writer = TraceWriter(store, schema(1, 30), sink, resume=True)
    with writer:
        writer.append(**draws(0, 103, 130))
    for read in (reader.posterior.load, lambda: tracekit.verify(reader, progress=False)):
        with pytest.raises(tracekit.TargetError, match=r"taken back the draws of \w+ from 3"):
            read()
    assert_holds_its_draws(early)
    assert tracekit.open(store, sink)["extra"].sizes["draw"] == 3


def test_damage_to_draws_that_are_taken_back_does_not_stop_the_run(store, sink, earlier_release):
    with TraceWriter(store, schema(1), sink) as writer:
        writer.flush(state=0)
        writer.append(**draws(0, 0, 5))
    earlier_release()
    with pytest.warns(TracekitWarning, match="taken back"):
        writer = TraceWriter(store, schema(1), sink, resume=True)
    damage(store, value(0, 2))
    with writer:
        writer.append(**draws(0, 0, 2))
        writer.flush(state=2)
    assert_holds_its_draws(tracekit.verify(store, sink, progress=False))
