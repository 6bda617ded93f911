import dataclasses
import json
import os

import numpy as np
import pytest
import tensorstore
import xarray as xr
import zarr

import tracekit
from support import assert_holds_its_draws, draws, schema, write


def test_plain_readers_see_exactly_the_committed_draws(target):
    with tracekit.TraceWriter(target, schema()) as writer:
        writer.append(**draws(0, 0, 9))
        writer.append(**draws(1, 0, 4))
        writer.flush()
        assert xr.open_datatree(target, engine="zarr")["posterior"]["x"].shape == (2, 4, 3)
        assert xr.open_zarr(target, group="sample_stats").sizes["draw"] == 4
    unconsolidated = xr.open_zarr(target, group="sample_stats", consolidated=False)
    assert unconsolidated["lp"].values[1].tolist() == [1e6, 1e6 + 1, 1e6 + 2, 1e6 + 3]
    assert tracekit.open(target).chain_draws == (9, 4)
    assert_holds_its_draws(tracekit.open(target))


def test_arrays_are_sharded_and_checksummed_and_tensorstore_reads_them(target):
    trace = write(target, 30, 50_000)
    array = zarr.open_array(target / "posterior/x", mode="r")
    assert array.chunks[:2] == array.shards[:2]
    assert array.chunks[2] < array.shards[2]
    (sharding,) = json.loads((target / "posterior/x/zarr.json").read_text())["codecs"]
    assert {"name": "crc32c"} in sharding["configuration"]["codecs"]
    spec = {"driver": "zarr3", "kvstore": (target / "posterior/x").as_uri()}
    values = tensorstore.open(spec).result().read().result()
    np.testing.assert_array_equal(values, trace.posterior["x"])


@pytest.mark.parametrize("damage", ["missing", "empty", "truncated", "flipped"])
def test_damage_is_an_error_that_names_the_draws(target, damage):
    write(target)
    shard = target / "posterior/x/c.1.0.0"
    data = shard.read_bytes()
    shard.unlink()
    if damage != "missing":
        damaged = {"empty": b"", "truncated": data[:-9], "flipped": bytes([data[0] ^ 1]) + data[1:]}
        shard.write_bytes(damaged[damage])
    x = tracekit.open(target).posterior["x"]
    for part in (x, x[1, :, 0]):
        with pytest.raises(
            tracekit.FormatError, match="'x' of posterior, chains 1 to 1, draws 0 to"
        ):
            part.load()
    assert x[0].values[-1, 0] == 19


def test_draws_that_equal_the_fill_value_are_still_stored(target):
    variables = [
        tracekit.Variable("nan"),
        *(tracekit.Variable(n, dtype=bool) for n in ("no", "yes")),
    ]
    with tracekit.TraceWriter(target, tracekit.Schema(chains=1, draws=2, variables=variables)) as w:
        w.append(posterior={"nan": [np.nan] * 2, "no": [False] * 2, "yes": [True] * 2}, chain=0)
    posterior = w.finalize().posterior.load()
    assert posterior["nan"].isnull().all()
    assert not posterior["no"].any()
    assert posterior["yes"].all()


def test_all_that_a_commit_counts_is_synced_before_the_root_is_replaced(target, monkeypatch):
    synced, unsynced_at_commit = set(), []
    fsync, replace = os.fsync, os.replace

    def identity(stat):
        return stat.st_ino, stat.st_mtime_ns

    def spy_fsync(descriptor):
        synced.add(identity(os.fstat(descriptor)))
        fsync(descriptor)

    def spy_replace(source, destination):
        if destination == target / "zarr.json":
            inside = [*target.glob("*/**/*"), *target.glob("*/")]
            # No commit counts the tickets, or the folders that files pass through beside them.
            paths = [source, *(p for p in inside if "tracekit_guests" not in p.parts)]
            unsynced_at_commit.append([p for p in paths if identity(p.stat()) not in synced])
        replace(source, destination)

    monkeypatch.setattr(os, "fsync", spy_fsync)
    monkeypatch.setattr(os, "replace", spy_replace)
    with tracekit.TraceWriter(target, schema()) as writer:
        for start in (0, 5):
            writer.append(**draws(0, start, start + 5))
            writer.flush()
            assert {identity(target.stat()), identity(target.parent.stat())} <= synced
    assert unsynced_at_commit[1:] == [[], [], [], []]  # the first is the claim on an empty folder


def test_declaring_again_extends_arrays_and_adds_and_drops_groups(target):
    write(target, warmup=2)
    sink = tracekit.sinks()["zarr"].info.open(tracekit.Target(str(target)), True)
    manifest = sink.manifest()
    arrays = [
        dataclasses.replace(
            array,
            group=array.group.replace("warmup_sample_stats", "extra"),
            shape=tuple(
                30 if d == "draw" else n for d, n in zip(array.dims, array.shape, strict=True)
            ),
        )
        for array in manifest.layout.arrays
        if array.group != "warmup_posterior"
    ]
    sink.declare(tracekit.Layout(tuple(arrays)))
    (lp,) = (array for array in arrays if array.path == "sample_stats/lp")
    sink.append((tracekit.Piece(lp, (slice(0, 1), slice(20, 30)), np.arange(20.0, 30)[None]),))
    assert sink.read(lp, (slice(0, 1), slice(0, 30))).tolist() == [list(range(30))]
    folders = {path.name for path in target.glob("*/")}
    assert folders == {"posterior", "sample_stats", "extra", "tracekit_guests"}
    sink.close()  # "extra" was never committed
    assert {path.name for path in target.iterdir()} == {"posterior", "sample_stats", "zarr.json"}
    assert_holds_its_draws(tracekit.open(target))
