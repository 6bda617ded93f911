"""What users add to a trace with other programs is theirs."""

import pickle
import shutil

import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr

import tracekit
from support import (
    SINKS,
    add_group,
    add_with_xarray,
    assert_holds_its_draws,
    damage,
    draws,
    kill,
    python,
    schema,
    store_arrays,
    write,
)
from tracekit import TracekitWarning, TraceWriter, convert
from tracekit.cli import main

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:zarr")

PRIOR = xr.Dataset(
    {
        "x": (("chain", "draw", "town"), np.arange(10.0).reshape(1, 5, 2), {"units": "kg"}),
        "flag": ("day", [True, False, True]),
        "mayor": ("town", np.array(["Ada", "Zoë"], object)),
    },
    {
        "town": np.array(["Łódź", "東京"], object),
        "day": pd.date_range("2024-02-28", periods=3),
        "area": ("town", [293.0, 2194.0]),
    },
    {"seed": 3, "note": "drawn by hand"},
)
EMPTY = xr.Dataset(attrs={"only": "attributes"})


def plainly(store):
    engine = "h5netcdf" if store.suffix == ".nc" else "zarr"
    with xr.open_datatree(store, engine=engine) as tree:
        return tree.load()


def annotate(store):
    add_with_xarray(store, "prior", PRIOR)
    add_with_xarray(store, "notes/inner", EMPTY)
    for group in (None, "posterior"):  # in Zarr, this replaces all the attributes that were there
        add_with_xarray(store, group, xr.Dataset(attrs={f"about {group}": "mine"}))
    if store.suffix == ".nc":
        with h5py.File(store, "r+") as file:
            file["posterior/x"].attrs["units"] = "m"
    else:
        zarr.open_array(store / "posterior/x").attrs["units"] = "m"


def assert_annotated(store, sink=None, *, plain=True):
    trace = tracekit.verify(store, sink, progress=False)
    assert_holds_its_draws(trace)
    assert trace.groups[-3:] in (
        ("notes", "notes/inner", "prior"),
        ("prior", "notes", "notes/inner"),
    )
    xr.testing.assert_identical(trace.prior, PRIOR)
    for tree in (trace.to_datatree(), *([plainly(store)] if plain else [])):
        xr.testing.assert_identical(tree["prior"].to_dataset(), PRIOR)
        xr.testing.assert_identical(tree["notes/inner"].to_dataset(), EMPTY)
        assert tree.attrs["about None"] == tree["posterior"].attrs["about posterior"] == "mine"
        assert tree["posterior/x"].attrs["units"] == "m"


def test_additions_are_shown_and_outlive_an_extension_and_new_groups(store, sink):
    write(store, 4, sink=sink)
    annotate(store)
    assert_annotated(store, sink, plain=False)
    writer = TraceWriter(store, schema(), sink, resume=True)
    writer.append(**draws(0, 4, 9))
    writer.flush()
    kill(writer)
    assert_annotated(store, sink)
    with TraceWriter(store, schema(), sink, resume=True) as writer:
        writer.append(**draws(1, 4, 9))
    assert_annotated(store, sink)
    for _ in range(2):
        add_group(tracekit.open(store, sink), "extra", [{"y": np.ones(9)}] * 2)
        assert_annotated(store, sink)
    assert tracekit.open(store, sink).draws == 9


@pytest.mark.parametrize("other", SINKS)
@pytest.mark.slow
def test_additions_outlive_a_conversion_and_its_refresh(store, sink, other):
    with TraceWriter(store, schema(), sink) as writer:
        for chain in (0, 1):
            writer.append(**draws(chain, 0, 4))
    annotate(store)
    for _ in range(2):
        convert(store, copy := store.with_name(f"copy{SINKS[other]}"), other, overwrite=True)
        assert_annotated(copy, other)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*removed before its replacement")
def test_additions_outlive_a_trip_through_s3(s3, store, sink):
    write(store, 4, sink=sink)
    annotate(store)
    url, options = f"{s3.prefix}/run{store.suffix}", {"storage_options": s3.options}
    for _ in range(2):
        convert(store, url, sink, overwrite=True, **options)
    TraceWriter(url, schema(), sink, resume=True, **options).finalize()
    convert(tracekit.open(url, sink, s3.options), back := store.with_stem("back"))
    assert_annotated(back)


def test_the_netcdf_library_can_add_to_a_file_and_read_it_after_an_extension(tmp_path):
    write(store := tmp_path / "run.nc", 4)
    add_with_xarray(store, "prior", PRIOR, engine="netcdf4")
    TraceWriter(store, schema(), resume=True).finalize()
    with xr.open_datatree(store, engine="netcdf4") as tree:
        xr.testing.assert_identical(tree["prior"].to_dataset(), PRIOR)
        assert tree["posterior/x"].shape == (2, 4, 3)
    xr.testing.assert_identical(tracekit.open(store).prior, PRIOR)


def test_a_variable_added_to_the_posterior_follows_views_and_keeps_its_length(store, sink):
    write(store, 4, sink=sink)
    z = np.arange(8.0).reshape(2, 4)
    add_with_xarray(store, "posterior", xr.Dataset({"z": (("chain", "draw"), z)}))
    add_with_xarray(store, "log_likelihood", xr.Dataset({"z": (("chain", "draw"), z)}))
    view = tracekit.open(store, sink).select_chains([1])
    copy = convert(view, store.with_name("copy.nc"), progress=False)
    for trace in (view, copy):
        for group in ("posterior", "log_likelihood"):
            assert trace.split_warmup(1)[group]["z"].values.tolist() == [[5, 6, 7]]
    with TraceWriter(store, schema(2, 6), sink, resume=True) as writer:
        for chain in (0, 1):
            writer.append(**draws(chain, 4, 6))
    for found in (writer.finalize().posterior["z"], plainly(store)["posterior/z"]):
        assert (found.dims, found.values.tolist()) == (("chain", "draw_4"), z.tolist())


def test_an_added_group_is_lazy_and_is_listed_but_not_replaced_or_analysed(store, sink, capsys):
    write(store, 4, sink=sink)
    add_with_xarray(store, "log_likelihood", PRIOR)
    trace = tracekit.open(store, sink)
    sent = pickle.loads(pickle.dumps(trace["log_likelihood"]))
    chunked = trace.to_datatree(chunks={})["log_likelihood"].to_dataset()
    trace.close()
    for lazy in (sent, chunked):
        assert not lazy["x"].variable._in_memory
        xr.testing.assert_identical(lazy.load(), PRIOR)
    assert main(["info", str(store)]) == 0
    assert "mayor" in capsys.readouterr().out
    with pytest.raises(tracekit.InputError, match="Another program added 'log_likelihood'"):
        add_group(trace, "log_likelihood", [{"y": np.ones(4)}] * 2)
    with pytest.raises(tracekit.TracekitError, match="Another program added 'log_likelihood'"):
        tracekit.summary(trace, group="log_likelihood")


@pytest.mark.parametrize("how", ["write", "convert"])
def test_overwriting_takes_arvizs_groups_and_keeps_all_other_data(store, sink, how):
    add_group(write(store, 4, sink=sink), "extra", [{"y": np.ones(4)}] * 2)
    for group in ("prior", "mine"):
        add_with_xarray(store, group, PRIOR)
    if sink != "hdf5":
        (store / "notes.txt").write_text("mine")
        zarr.create_array(store / "bare", data=np.arange(3))
        write(store / "inner.zarr")
    if how == "write":
        write(store, 9, sink=sink, overwrite=True)
    else:
        convert(write(store.with_stem("source"), 9), store, sink, overwrite=True, progress=False)
    trace = tracekit.verify(store, sink, progress=False)
    assert (trace.draws, trace.groups) == (9, ("posterior", "sample_stats", "mine"))
    for tree in (trace.to_datatree(), plainly(store)):
        xr.testing.assert_identical(tree["mine"].to_dataset(inherit=False), PRIOR)
    if sink != "hdf5":
        assert (store / "notes.txt").read_text() == "mine"
        assert zarr.open_group(store)["bare"][:].tolist() == [0, 1, 2]
        assert tracekit.open(store / "inner.zarr").draws == 20


def test_a_new_traces_group_does_not_replace_one_of_the_users(store, sink):
    write(store, sink=sink)
    add_with_xarray(store, "mine", PRIOR)
    variables = [tracekit.Variable("x"), tracekit.Variable("y", group="mine")]
    plan = tracekit.Schema(chains=1, draws=1, variables=variables)
    with pytest.raises(tracekit.TargetError, match="holds 'mine'"):
        TraceWriter(store, plan, sink, overwrite=True)
    engine = {"engine": "h5netcdf"} if sink == "hdf5" else {"engine": "zarr", "consolidated": False}
    xr.testing.assert_identical(xr.load_dataset(store, group="mine", **engine), PRIOR)


def test_a_group_that_a_kill_left_unfinished_is_told_from_a_copy_of_the_users(target):
    write(target, 4)
    for name in ("extra", "copy"):
        shutil.copytree(target / "posterior", target / name)
    (target / "extra/x/c.1.0.0").unlink()
    assert tracekit.open(target).groups == ("posterior", "sample_stats", "copy")
    add_group(tracekit.open(target), "extra", [{"y": np.ones(4)}] * 2)
    assert list(tracekit.open(target)["extra"]) == ["y"]


def test_a_new_group_does_not_replace_a_folder_of_other_files(target):
    write(target, 4)
    (target / "extra").mkdir()
    (target / "extra/mine.csv").write_text("mine")
    with pytest.raises(tracekit.TargetError, match="holds 'extra'"):
        add_group(tracekit.open(target), "extra", [{"y": np.ones(4)}] * 2)
    assert (target / "extra/mine.csv").read_text() == "mine"


def test_a_conversion_does_not_replace_another_group_of_the_same_name(store, sink):
    for path, name in ((store, "precious"), (source := store.with_stem("source"), "other")):
        write(path, sink=sink)
        add_with_xarray(path, "notes", xr.Dataset({name: 1.5}))
    with pytest.raises(tracekit.TargetError, match="holds 'notes/precious'"):
        convert(source, store, sink, overwrite=True, progress=False)
    assert tracekit.open(store)["notes"]["precious"] == 1.5


def test_a_tree_that_is_written_back_with_more_in_it_is_still_sound(store, sink):
    stats = {"diverging": np.zeros((1, 4), bool), "count": np.zeros((1, 4), int)}
    store_arrays(store, {"x": np.ones((1, 4))}, groups={"sample_stats": stats}, sink=sink)
    tree = plainly(store)
    tree["posterior/twice"], tree["prior"] = 2 * tree["posterior/x"], PRIOR
    if sink == "hdf5":
        for group in tree.children:
            add_with_xarray(store, group, tree[group].to_dataset())
    else:
        tree.to_zarr(store, mode="a")
    other = store.with_name("copy.zarr" if sink == "hdf5" else "copy.nc")
    convert(tracekit.verify(store, sink, progress=False), other, progress=False)
    xr.testing.assert_equal(plainly(other), tree)


def test_attributes_that_were_read_before_an_extension_do_not_undo_it(target):
    write(target, 4)
    attrs = plainly(target).attrs
    with TraceWriter(target, schema(2, 9), resume=True) as writer:
        for chain in (0, 1):
            writer.append(**draws(chain, 4, 9))
    add_with_xarray(target, None, xr.Dataset(attrs={**attrs, "note": "mine"}))
    assert (tracekit.open(target).draws, tracekit.open(target).attrs["note"]) == (9, "mine")


def test_odd_additions_neither_hide_the_draws_nor_each_other(target):
    write(target, 4)
    zarr.create_array(target / "posterior/w", data=np.arange(7.0), dimension_names=["k"])
    notes = xr.Dataset({"t": ("n", [1, 2], {"units": "days since start"})})
    add_with_xarray(target, "notes", notes)
    for trace in (tracekit.open(target), convert(target, target.with_suffix(".nc"))):
        assert_holds_its_draws(trace)
        assert trace.posterior["w"].dims == ("k_7",)
        xr.testing.assert_identical(trace["notes"], notes)


def test_what_h5py_links_stays_linked(tmp_path):
    write(store := tmp_path / "run.nc", 4)
    with h5py.File(store, "r+") as file:
        file["tracekit_notes/a"] = [1, 2]
        file["tracekit_notes/b"] = file["tracekit_notes/a"]
        file["tracekit_notes/c"] = h5py.SoftLink("/posterior/x")
    TraceWriter(store, schema(), resume=True).finalize()
    with h5py.File(store) as file:
        assert file["tracekit_notes/b"] == file["tracekit_notes/a"]
        assert file["tracekit_notes/c"].shape == (2, 4, 3)


def test_an_added_variable_is_cut_with_the_draws_that_are_salvaged(tmp_path):
    write(store := tmp_path / "run.nc", 20, 1500, memory_budget="2MiB")
    add_with_xarray(store, "posterior", xr.Dataset({"z": (("chain", "draw"), np.ones((2, 20)))}))
    assert damage(store, 1e6 + 15 + 1 / 1500)
    with pytest.warns(TracekitWarning, match="is damaged"):
        copy = convert(store, tmp_path / "copy.nc", salvage=True, progress=False)
    assert copy.posterior["z"].shape == (2, copy.draws) != (2, 20)


def test_attributes_that_netcdf_cannot_hold_become_json(target):
    write(target)
    attrs = {"nested": {"a": None}, "yes": True, "sizes": [1, 2], "missing": float("nan")}
    zarr.open_group(target, use_consolidated=False).attrs.update(attrs)
    TraceWriter(target, schema(2, 30), resume=True).finalize()
    np.testing.assert_equal({key: tracekit.open(target).attrs[key] for key in attrs}, attrs)
    found = convert(target, target.with_suffix(".nc"), progress=False).attrs
    expected = attrs | {"nested": '{"a": null}', "yes": "true"}
    np.testing.assert_equal({key: found[key] for key in attrs}, expected)


def test_a_sink_that_cannot_hold_additions_is_refused_unless_it_is_a_salvage(target, plain_sink):
    write(target)
    add_with_xarray(target, "prior", PRIOR)
    problem, copy = "cannot hold what other programs added to 'prior'", target.with_suffix(".db")
    with pytest.raises(tracekit.SinkError, match=f"{problem}.*salvage=True"):
        convert(target, copy, plain_sink, progress=False)
    with pytest.warns(TracekitWarning, match=problem):
        assert convert(target, copy, plain_sink, salvage=True, progress=False).draws == 20


@pytest.mark.slow
@pytest.mark.parametrize(("first", "second"), [(".zarr", ".nc"), (".nc", ".zarr")])
def test_a_large_added_group_is_converted_within_the_budget(tmp_path, first, second):
    peaks = []
    for count in (2, 200):  # 1.5 and 150 MiB
        write(store := tmp_path / f"{count}{first}")
        values = np.arange(count * 1e5).reshape(count, -1)
        dataset = xr.Dataset({"y": (("draw", "row"), values), "big": (("draw", "row"), values > 9)})
        dataset["y"].encoding = {"chunks" if first == ".zarr" else "chunksizes": (1, 10**5)}
        add_with_xarray(store, "prior", dataset)
        code = """
            import sys, tracekit
            tracekit.convert(*sys.argv[1:], memory_budget="32MiB")
            print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
        """
        peaks.append(python(code, store, copy := store.with_suffix(second)) / 1024)
        xr.testing.assert_identical(tracekit.open(copy).prior, dataset)
    assert peaks[1] < peaks[0] + 32


def test_a_trace_never_shows_the_attributes_of_one_that_replaced_it(store, sink):
    with TraceWriter(store, schema(attrs={"run": 1}), sink):
        pass
    old = tracekit.open(store, sink)
    with TraceWriter(store, schema(1, attrs={"run": 2}), sink, overwrite=True) as writer:
        writer.append(**draws(0, 0, 20))
    add_with_xarray(store, "prior", PRIOR)
    assert (old.attrs["run"], old.groups) == (1, ("posterior", "sample_stats"))
