"""`sinkkit.ZarrStoreSink` over the stores that come with zarr-python."""

import dataclasses
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
import zarr
from zarr.storage import FsspecStore, LocalStore, MemoryStore

import tracekit
import tracekit_conformance
from tracekit import sinkkit

DICTS = {}


class MemorySink(sinkkit.ZarrStoreSink):
    def open_store(self, writable):
        return MemoryStore(DICTS.setdefault(self.target.location, {}), read_only=not writable)


class LocalSink(sinkkit.ZarrStoreSink):
    def open_store(self, writable):
        return LocalStore(self.target.location, read_only=not writable)


class FsspecSink(sinkkit.ZarrStoreSink):
    def open_store(self, writable):
        return FsspecStore.from_url(f"memory://{self.target.location}", read_only=not writable)


def info_of(sink):
    def open_with_xarray(target):
        store = sink(target, False).open_store(False)
        return xr.open_datatree(store, engine="zarr", consolidated=False)

    return tracekit.SinkInfo(
        name="store", open=sink, protocol_version=1, plain_reader=open_with_xarray
    )


MEMORY, LOCAL, FSSPEC = map(info_of, (MemorySink, LocalSink, FsspecSink))
SCHEMA = tracekit.Schema(chains=2, draws=12, variables=[tracekit.Variable("x", (20_000,))])
DRAWS = np.random.default_rng(0).random((2, 12, 20_000))


def write(location, sink, *counts, **options):
    """Write or resume a run, until its chains have these numbers of draws."""
    with tracekit.TraceWriter(location, SCHEMA, sink=sink, memory_budget="8MiB", **options) as run:
        for chain, (start, stop) in enumerate(zip(run.chain_draws, counts, strict=True)):
            run.append(posterior={"x": DRAWS[chain, start:stop]}, chain=chain)


@pytest.mark.parametrize(
    ("sink", "rules"),
    [
        ("MEMORY", "dtypes shapes coordinates independent-reader reopen trim"),
        ("LOCAL", "overwrite extend"),
        ("FSSPEC", "overwrite add-group"),
    ],
)
def test_it_meets_the_rules(sink, rules):
    ids = [f"correctness.{rule}" for rule in rules.split()]
    results = list(tracekit_conformance.run(f"{__name__}:{sink}", rules=ids))
    assert [result for result in results if result.outcome != "passed"] == []


def test_draws_that_ran_ahead_survive_a_store_that_drops_what_is_outside_the_shape(tmp_path):
    write(tmp_path / "run", LOCAL, 1, 12)
    x = zarr.open_array(tmp_path / "run/posterior/x")
    chunks = x.nchunks_initialized
    x.resize(DRAWS.shape)
    assert x.nchunks_initialized > chunks
    x.resize((2, 1, 20_000))  # this deletes the chunks outside the shape
    with tracekit.open(tmp_path / "run", LOCAL) as trace:
        np.testing.assert_array_equal(trace.select_chains([1]).posterior["x"], DRAWS[1:])
    write(tmp_path / "run", LOCAL, 12, 12, resume=True)
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "run/posterior/x")[:], DRAWS)
    assert not (tmp_path / "run/tracekit_ahead").exists()


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"")])
def test_a_missing_or_empty_chunk_is_an_error(tmp_path, damage):
    write(tmp_path, LOCAL, 12, 12)
    damage(tmp_path / "posterior/x/c/0/0/0")
    sink = LocalSink(tracekit.Target(str(tmp_path)), False)
    (array,) = sink.manifest().sampled_arrays()
    with pytest.raises(OSError, match="posterior/x/c/0/0/0"):
        sink.read(array, (slice(0, 1),) * 3)


def test_what_a_user_owns_is_left_alone(tmp_path):
    write(tmp_path / "run", LOCAL, 2, 2)
    mine = [tmp_path / name for name in ("run/notes", "run/posterior/notes", "other/notes")]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    for location in ("other", "other/notes"):
        with pytest.raises(tracekit.TargetError):
            write(tmp_path / location, LOCAL, 2, 2, overwrite=True)
    write(tmp_path / "run", LOCAL, 12, 12, overwrite=True)
    assert [path.read_text() for path in mine] == ["mine"] * 3


def test_brackets_in_a_location_are_not_a_pattern_to_fsspec(tmp_path):
    for name in ("run1", "run[1]"):
        write(tmp_path / name, FSSPEC, 2, 2)
    tracekit.remove(tmp_path / "run[1]", FSSPEC)
    assert FsspecSink(tracekit.Target(str(tmp_path / "run[1]")), False).manifest() is None
    with tracekit.open(tmp_path / "run1", FSSPEC) as trace:
        np.testing.assert_array_equal(trace.posterior["x"], DRAWS[:, :2])


def test_nothing_is_committed_after_a_failed_flush(tmp_path):
    class FailsOnce(MemorySink):
        def flush(self, store):
            self.flush = lambda store: None
            raise OSError("the disk is full")

    write(tmp_path, MEMORY, 2, 2)
    sink = FailsOnce(tracekit.Target(str(tmp_path)), True)
    committed = sink.manifest()
    for message in ("the disk is full", "an earlier flush failed"):
        with pytest.raises(OSError, match=message):
            sink.commit(dataclasses.replace(committed, status="failed"))
    assert sink.manifest() == committed
    sink.close()


def test_importing_sinkkit_does_not_load_zarr():
    code = "import sys, tracekit.sinkkit; assert 'zarr' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
