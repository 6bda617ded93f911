"""What is read is what was stored, on a sink with checksums of its own and on one without."""

import contextlib
import dataclasses
import json
import os
import shutil
import threading

import h5py
import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import tracekit
from bare_sink import BARE, EVERY_SINK
from support import add_group, assert_holds_its_draws, damage, draws, kill, schema, write
from tracekit import FormatError, TracekitWarning, TraceWriter
from tracekit.format.checksums import table_array
from tracekit.trace import view_of

WIDE = 1500  # under 2 MiB, a shard then holds a few draws
QUIET = {"progress": False}


@pytest.fixture
def paged(monkeypatch):
    """Even a small trace then keeps its checksums in pages."""
    monkeypatch.setattr("tracekit.format.checksums.PAGE_ENTRIES", 4)


@pytest.fixture(params=["zarr", "tensorstore", "bare"])
def folder_sink(request):
    return EVERY_SINK[request.param][0]


def salvage(source, copy):
    with pytest.warns(TracekitWarning) as caught:
        return tracekit.convert(source, copy, salvage=True, **QUIET), str(caught[-1].message)


@pytest.mark.parametrize("replacement", ["older", "neighbour", "other run"])
def test_a_whole_shard_in_the_wrong_place_is_an_error(tmp_path, target, folder_sink, replacement):
    shard = "posterior/x/c.1.0.0"
    with TraceWriter(other := tmp_path / "other.zarr", schema(), folder_sink) as writer:
        writer.append(**draws(1, 50, 70))
    with TraceWriter(target, schema(), folder_sink) as writer:
        writer.append(**draws(0, 0, 20))
        writer.append(**draws(1, 0, 5))
        writer.flush()
        shutil.copy(target / shard, tmp_path / "older")
        writer.append(**draws(1, 5, 20))
    wrong = {"neighbour": target / "posterior/x/c.0.0.0", "other run": other / shard}
    shutil.copy(wrong.get(replacement, tmp_path / "older"), target / shard)
    trace = tracekit.open(target, folder_sink)
    for read in (lambda: trace.posterior["x"][1, 0, 0].values, lambda: tracekit.verify(trace)):
        with pytest.raises(FormatError, match=r"'x' of posterior, chains 1 to 1, draws 0 to"):
            read()
    assert_holds_its_draws(trace.select_chains([0]))


def test_a_changed_label_or_attribute_in_hdf5_is_not_shown(tmp_path):
    plan = schema(coords={"k": ["Oslo", "Bergen", "Bodø"]}, attrs={"year": 2024})
    TraceWriter(store := tmp_path / "run.nc", plan).finalize()
    store.write_bytes(store.read_bytes().replace(b"Bergen", b"Bargen"))
    with h5py.File(store, "r+") as file:
        file.attrs["year"] = 2025
    with pytest.raises(FormatError, match="'k' of posterior"):
        tracekit.open(store)["posterior"]
    with pytest.warns(TracekitWarning, match="'year' .* was changed"):
        assert tracekit.open(store).attrs["year"] == 2024


def test_hdf5_keeps_its_last_commit_when_one_copy_of_the_manifest_is_damaged(tmp_path):
    write(store := tmp_path / "run.nc")
    content, counts = store.read_bytes(), b'"posterior":[20,20]'
    for at in (content.index(counts), content.rindex(counts)):
        store.write_bytes(content[:at] + content[at:].replace(counts, b'"posterior":[10,20]', 1))
        assert repr(tracekit.open(store)).count("complete, chains=2, draws=20")
    store.write_bytes(content.replace(counts, b'"posterior":[10,20]'))
    with pytest.raises(FormatError, match=r"manifest of .*run\.nc is damaged"):
        tracekit.open(store)


def test_a_chunk_written_in_lockstep_and_then_chain_by_chain_is_checked(store, sink):
    with TraceWriter(store, schema(), sink, lockstep=True) as writer:
        both = [draws(chain, 0, 4) for chain in (0, 1)]
        writer.append(
            posterior={"x": np.stack([each["posterior"]["x"] for each in both])},
            sample_stats={"lp": np.stack([each["sample_stats"]["lp"] for each in both])},
        )
    writer = TraceWriter(store, schema(), sink, resume=True)
    writer.append(**draws(1, 4, 9))
    writer.flush()
    kill(writer)
    assert_holds_its_draws(tracekit.verify(store, sink, **QUIET))
    assert damage(store, 2 + 1 / 3)
    with pytest.raises(FormatError, match="'x' of posterior"):
        tracekit.verify(store, sink, **QUIET)


@pytest.mark.parametrize("compression", [None, "zstd"])
@pytest.mark.parametrize("fault", ["cut", "emptied", "deleted", "a digit", "another run's"])
def test_a_damaged_root_is_an_error_and_is_salvaged_whole(tmp_path, target, fault, compression):
    write(target, sink_options={"compression": compression})
    write(tmp_path / "other.zarr", 7)
    text = (root := target / "zarr.json").read_text()
    faults = {"cut": text[:300], "a digit": text.replace("[20,20]", "[10,20]"), "emptied": ""}
    root.write_text(faults.get(fault, (tmp_path / "other.zarr/zarr.json").read_text()))
    if fault == "deleted":
        root.unlink()
    with pytest.raises(FormatError, match=r"zarr\.json of .*run\.zarr.*salvage=True"):
        tracekit.open(target)
    copy, _ = salvage(target, tmp_path / "copy.nc")
    assert (copy.status, copy.chain_draws) == ("complete", (20, 20))
    assert_holds_its_draws(copy)
    assert write(target, 5, overwrite=True).draws == 5


def test_an_older_root_loses_no_draw(target):
    with TraceWriter(target, schema(1)) as writer:
        older = (target / "zarr.json").read_bytes()
        writer.append(**draws(0, 0, 20))
    (target / "zarr.json").write_bytes(older)
    assert tracekit.verify(target, **QUIET).draws == 20


def test_salvage_computes_a_lost_table_again(tmp_path, target, paged, folder_sink):
    write(target, 20, WIDE, sink=folder_sink, memory_budget="2MiB")
    shutil.rmtree(target / "tracekit_state")
    with pytest.raises(FormatError, match="checksums is damaged"):
        tracekit.verify(target, folder_sink, **QUIET)
    source = tracekit.open(target, folder_sink)
    copy = tracekit.convert(source, tmp_path / "copy.nc", salvage=True, **QUIET)
    assert copy.chain_draws == (20, 20)
    assert_holds_its_draws(copy, WIDE)


def test_a_lost_shard_of_chains_in_lockstep_costs_only_the_draws_from_there_on(tmp_path, target):
    values = np.random.default_rng(0).random((512, 1000))
    plan = tracekit.Schema(chains=512, draws=1000, variables=[tracekit.Variable("x")])
    with TraceWriter(target, plan, lockstep=True) as writer:
        writer.append(posterior={"x": values})
    max((target / "posterior/x").glob("c.*")).unlink()
    copy, said = salvage(target, tmp_path / "copy.zarr")
    assert copy.chain_draws == (750,) * 512
    assert "512 chains cut to 750" in said
    np.testing.assert_array_equal(copy.posterior["x"], values[:, :750])


def test_a_reader_outlives_the_pages_of_its_commit(store, sink, paged):
    with TraceWriter(store, schema(1, 200, WIDE), sink, "2MiB") as writer:
        readers = []
        for start in range(0, 60, 3):
            writer.append(**draws(0, start, start + 3, WIDE))
            writer.flush()
            readers.append(tracekit.open(store, sink))
        for reader in readers[::4]:
            assert_holds_its_draws(tracekit.verify(reader, **QUIET), WIDE)


@pytest.mark.slow
def test_a_live_reader_never_takes_a_commit_for_damage(store, sink, paged):
    def keep_writing():
        with writer:
            for draw in range(1, 300):
                writer.append(**draws(0, draw, draw + 1, WIDE))
                writer.flush()

    writer, reads = TraceWriter(store, schema(1, 300, WIDE), sink, "2MiB"), 0
    writer.append(**draws(0, 0, 1, WIDE))
    writer.flush()
    (thread := threading.Thread(target=keep_writing)).start()
    while thread.is_alive():
        assert_holds_its_draws(tracekit.open(store, sink), WIDE)
        reads += 1
    assert reads > 3


def test_a_commit_writes_the_same_number_of_pages_however_long_the_run(target, paged):
    written = []

    class Counting(BARE.open):
        def commit(self, manifest):
            written.append(sum(array.role == "state" for array, _, _ in self.appended))
            super().commit(manifest)

    with TraceWriter(
        target, schema(1, 600, WIDE), dataclasses.replace(BARE, open=Counting), "2MiB"
    ) as writer:
        for start in range(0, 600, 5):
            writer.append(**draws(0, start, start + 5, WIDE))
            writer.flush()
    assert len(view_of(writer.finalize()).manifest.checksums) > 5
    assert 0 < max(written) <= 3


def test_the_table_follows_its_arrays_into_pages_and_to_new_places(store, sink, monkeypatch):
    monkeypatch.setattr("tracekit.format.checksums.PAGE_ENTRIES", 16)
    trace = write(store, 9, WIDE, sink=sink, memory_budget="2MiB")
    assert table_array(view_of(trace).manifest.layout) is None
    for value in (1.0, 2.0):
        add_group(tracekit.open(store, sink), "extra", [{"y": np.full(9, value)}] * 2)
    with TraceWriter(store, schema(2, 200, WIDE), sink, "2MiB", resume=True) as writer:
        for chain in (0, 1):
            writer.append(**draws(chain, 9, 200, WIDE))
    trace = tracekit.verify(store, sink, **QUIET)
    assert table_array(view_of(trace).manifest.layout)
    assert_holds_its_draws(trace, WIDE)
    assert (trace["extra"]["y"] == 2).all()
    with xr.open_datatree(store, engine="h5netcdf" if sink == "hdf5" else "zarr") as plain:
        assert plain["posterior/x"].shape == (2, 200, WIDE)


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(1, 7), st.integers(0, 7)), max_size=8))
def test_a_commit_may_lag_behind_the_appends(tmp_path_factory, steps):
    """That is how `sample` commits. This sink cannot read what is not yet committed."""
    target = tmp_path_factory.mktemp("lag") / "run.bare"
    kill(TraceWriter(target, schema(3, 60), BARE, lockstep=True))
    writer, counts = TraceWriter(target, schema(3, 60), BARE, resume=True), [0, 0, 0]
    with contextlib.ExitStack() as stack:
        stack.callback(kill, writer)
        for chain, size, lag in steps:
            writer.append(**draws(chain, first := writer.chain_draws[chain], first + size))
            counts[chain] = max(counts[chain], first + size - lag)
            writer._queue.commit(dict.fromkeys(writer._queue.buffers, counts))
            assert_holds_its_draws(trace := tracekit.open(target, BARE))
            assert list(trace.chain_draws) == counts


@pytest.mark.parametrize("engine", ["h5netcdf", "netcdf4"])
def test_plain_xarray_sees_only_the_committed_draws_of_a_killed_hdf5_run(tmp_path, engine):
    store = tmp_path / "run.nc"
    for first, stop in ((0, 0), (0, 7), (7, 12)):
        writer = TraceWriter(store, schema(), resume=True)
        for chain in (0, 1):
            writer.append(**draws(chain, first, stop))
        writer.flush()
        writer.append(**draws(0, stop, 20))
        kill(writer)
        with xr.open_datatree(store, engine=engine) as plain:
            xr.testing.assert_equal(plain["posterior"].to_dataset(), tracekit.open(store).posterior)
            assert plain["sample_stats/lp"].shape == (2, stop)


def test_a_variable_added_to_a_killed_hdf5_run_keeps_its_length(tmp_path):
    writer = TraceWriter(store := tmp_path / "run.nc", schema(1))
    writer.append(**draws(0, 0, 7))
    writer.flush()
    kill(writer)
    mine = xr.Dataset({"mine": (("chain", "draw"), np.ones((1, 7)))})
    mine.to_netcdf(store, mode="a", group="posterior", engine="h5netcdf")
    with TraceWriter(store, schema(1), resume=True) as writer:
        writer.append(**draws(0, 7, 20))
    with xr.open_dataset(store, group="posterior", engine="h5netcdf") as plain:
        assert (plain["x"].shape, plain["mine"].dims) == ((1, 20, 3), ("chain", "draw_7"))


def test_a_write_on_a_file_system_with_renames_is_atomic(tmp_path, monkeypatch):
    """SFTP is such a file system, and so is fsspec's local one."""
    url, renamed = f"local://{tmp_path}/run.zarr", []
    monkeypatch.setattr(
        shutil, "move", lambda *paths: renamed.append(paths[1]) or os.rename(*paths)
    )
    assert_holds_its_draws(write(url))
    assert {str(tmp_path / "run.zarr" / key) for key in ("zarr.json", "posterior/x/c.0.0.0")} < {
        *renamed
    }
    assert json.loads((tmp_path / "run.zarr/zarr.json").read_text())
