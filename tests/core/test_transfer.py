import json

import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import tracekit
from support import SINKS, assert_holds_its_draws, draws, schema, snapshot, spy_sink, write
from tracekit.cli import main


def damage(store, sink):
    """Flip a bit of chain 1's first draw of `x`."""
    path, offset = store / "posterior/x/c.1.0.0", 0
    if sink == "hdf5":
        with h5py.File(store) as file:
            path, offset = store, file["posterior/x"].id.get_chunk_info_by_coord((1, 0, 0))[2]
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("other", SINKS)
def test_a_copy_in_any_sink_equals_its_source(store, sink, other):
    coords = {"k": pd.MultiIndex.from_product([["é"], [1, 2, 3]], names=["letter", "number"])}
    plan = schema(2, 20, warmup=2, coords=coords, attrs={"nested": {"a": (1, None)}})
    with tracekit.TraceWriter(store, plan, sink) as writer:
        for chain, count in enumerate((9, 4)):
            writer.append(**draws(chain, -2, 0), warmup=True)
            writer.append(**draws(chain, 0, count))
    source = writer.finalize()
    copy = tracekit.convert(source, store.with_name(f"copy{SINKS[other]}"), other, progress=False)
    assert (copy.status, copy.chain_draws, copy.attrs) == ("stopped", (9, 4), source.attrs)
    xr.testing.assert_identical(copy.to_datatree(), source.to_datatree())
    assert_holds_its_draws(copy)


def test_a_running_trace_is_copied_as_of_its_last_commit(target):
    with tracekit.TraceWriter(target, schema(1)) as writer:
        writer.append(**draws(0, 0, 6))
        writer.flush()
        writer.append(**draws(0, 6, 9))
        copy = tracekit.convert(target, target.with_suffix(".nc"), progress=False)
    assert (copy.status, copy.draws) == ("stopped", 6)


def test_a_small_budget_makes_smaller_shards_and_too_small_a_one_is_refused(target):
    write(target, 30, 50_000, memory_budget="256MiB")
    with pytest.raises(tracekit.BudgetError) as caught:
        tracekit.convert(target, target.with_stem("copy"), memory_budget="1MiB")
    copy = tracekit.convert(target, target.with_stem("copy"), memory_budget=caught.value.smallest)
    assert_holds_its_draws(copy, 50_000)
    assert len(snapshot(target.with_stem("copy"))) > 2 * len(snapshot(target))


def test_convert_never_harms_its_source_or_another_trace(target):
    trace, other = write(target), target.with_stem("other")
    write(other, 3)
    (link := target.with_stem("link")).symlink_to(target)
    before = snapshot(target.parent)
    for place in (target, link, target / "inside.zarr"):
        with pytest.raises(tracekit.InputError, match="is the source"):
            tracekit.convert(target, place, overwrite=True)
    with pytest.raises(tracekit.TargetError, match="already holds"):
        tracekit.convert(target, other)
    with pytest.raises(tracekit.InputError, match="is the source"):
        tracekit.convert(trace.split_warmup(3), target, overwrite=True)
    assert snapshot(target.parent) == before


def test_an_interrupted_copy_leaves_nothing(target):
    def interrupt(_):
        raise KeyboardInterrupt

    write(target)
    with pytest.raises(KeyboardInterrupt):
        tracekit.convert(target, target.with_stem("copy"), spy_sink(finalize=interrupt))
    assert list(target.parent.iterdir()) == [target]


def test_damage_is_named_by_a_read_by_verify_and_by_convert(store, sink):
    write(store, sink=sink)
    assert tracekit.verify(store, sink, progress=False).draws == 20
    damage(store, sink)
    for call in (
        lambda: tracekit.open(store, sink).posterior["x"][1, 5].load(),
        lambda: tracekit.verify(store, sink),
        lambda: tracekit.convert(tracekit.open(store, sink), store.with_stem("copy")),
    ):
        with pytest.raises(tracekit.FormatError, match="'x' of posterior, chains 1 to 1, draws"):
            call()
    assert not store.with_stem("copy").exists()
    assert np.isfinite(tracekit.open(store, sink).posterior["x"][0]).all()


@pytest.mark.parametrize("sink", ["zarr", "tensorstore"])
def test_verify_reports_each_missing_shard(store, sink):
    write(store)
    (store / "posterior/x/c.0.0.0").unlink()
    (store / "sample_stats/lp/c.1.0").unlink()
    with pytest.raises(tracekit.FormatError, match=r"(?s)'x' of posterior.*'lp' of sample_stats"):
        tracekit.verify(store, sink)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.update(format_version=99), "format 99.*Upgrade"),
        (lambda m: m["counts"].update(posterior=[10**15] * 2), "damaged"),
        (lambda m: m["layout"]["arrays"][3].update(shards=[1, 10**9, 10**9]), "absurdly large"),
        (lambda m: m["layout"]["arrays"][3].update(name="../../x"), "not a stored name"),
    ],
)
def test_a_newer_or_absurd_manifest_is_refused(target, change, message):
    write(target)
    root = json.loads((target / "zarr.json").read_text())
    change(manifest := json.loads(root["attributes"]["tracekit_manifest"]))
    root["attributes"]["tracekit_manifest"] = json.dumps(manifest)
    (target / "zarr.json").write_text(json.dumps(root))
    for call in (tracekit.verify, lambda path: tracekit.convert(path, path.with_suffix(".nc"))):
        with pytest.raises(tracekit.FormatError, match=message):
            call(target)


def test_the_commands_show_progress_and_fail_on_damage(target, capsys):
    write(target)
    copy = target.with_suffix(".nc")
    assert main(["convert", str(target), str(copy)]) == main(["verify", str(copy)]) == 0
    out, err = capsys.readouterr()
    assert out.splitlines() == [
        f"Copied 40 draws (complete) to {copy}.",
        "No damage found in 40 draws (complete).",
    ]
    assert [line.split()[1] for line in err.splitlines()] == ["Converting:", "Verifying:"]
    damage(copy, "hdf5")
    assert main(["verify", str(copy), "--no-progress"]) == 1
    assert "fails its checksum" in capsys.readouterr().err
