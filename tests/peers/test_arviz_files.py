"""Files that ArviZ and xarray wrote."""

import json
import pickle
import shutil

import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import tracekit
from support import snapshot
from tracekit.cli import main

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")


@pytest.fixture(scope="module")
def data():
    import arviz as az

    rng = np.random.default_rng(0)
    groups = {
        "posterior": {"x": rng.normal(size=(2, 30, 3, 2)), "n": rng.integers(9, size=(2, 30))},
        "sample_stats": {"diverging": rng.random((2, 30)) < 0.1, "model_logp": np.ones((2, 30))},
        "log_likelihood": {"y": rng.normal(size=(2, 30, 3))},
        "prior": {"x": rng.normal(size=(1, 7, 3, 2))},
        "observed_data": {"y": np.arange(3)},
    }
    labels = {
        "coords": {"k": ["a", "β", "c"], "day": pd.date_range("2026", periods=2)},
        "dims": {"x": ["k", "day"], "y": ["k"]},
    }
    return (
        az.from_dict(**groups, **labels) if az.__version__ < "1" else az.from_dict(groups, **labels)
    )


def as_tree(data):
    return data if isinstance(data, xr.DataTree) else data.to_datatree()


@pytest.fixture(params=["netcdf", "zarr 3", "zarr 2", "zip"])
def file(request, data, tmp_path):
    if request.param == "netcdf":
        (tmp_path / "theirs").mkdir()
        data.to_netcdf(str(path := tmp_path / "theirs/arviz.nc"))
        return path
    path = tmp_path / "theirs/arviz.zarr"
    as_tree(data).to_zarr(path, zarr_format=2 if request.param == "zarr 2" else 3)
    return (
        shutil.make_archive(path.with_suffix(""), "zip", path) if request.param == "zip" else path
    )


def test_a_file_opens_and_converts_with_every_group_and_label(data, file, tmp_path):
    before = snapshot(tmp_path / "theirs")
    trace = tracekit.open(file)
    assert (trace.status, trace.chains, trace.draws) == ("complete", 2, 30)
    copies = [
        tracekit.convert(file, tmp_path / name, progress=False) for name in ("a.nc", "b.zarr")
    ]
    trees = [each.to_datatree() for each in (trace, *copies)]
    for tree in (
        *trees,
        xr.open_datatree(tmp_path / "a.nc"),
        xr.open_datatree(tmp_path / "b.zarr"),
    ):
        for group, node in as_tree(data).children.items():
            expected = node.to_dataset()
            expected = expected.rename(model_logp="lp") if group == "sample_stats" else expected
            xr.testing.assert_equal(tree[group].to_dataset(), expected)
        assert tree["sample_stats"]["diverging"].dtype == bool
    pd.testing.assert_frame_equal(tracekit.summary(file), tracekit.summary(copies[0]))
    xr.testing.assert_equal(pickle.loads(pickle.dumps(trace.posterior)), trace.posterior)
    assert trace.select_chains([1]).split_warmup(10).prior.sizes["draw"] == 7
    assert snapshot(tmp_path / "theirs") == before


def test_the_commands_read_a_file_and_nothing_writes_to_it(data, tmp_path, capsys):
    data.to_netcdf(file := str(tmp_path / "arviz.nc"))
    assert main(["info", file, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["groups"]["prior"]["x"]["shape"] == [1, 7, 3, 2]
    for command in (["verify"], ["summary"], ["report", "-o", str(tmp_path / "report.html")]):
        assert main([*command, file]) == 0
    assert "x[β, 2026-01-01" in (tmp_path / "report.html").read_text()
    before = snapshot(tmp_path)
    with pytest.raises(tracekit.TargetError, match="Make a copy with"):
        tracekit.log_likelihood(file, lambda: None)
    with pytest.raises(tracekit.TargetError, match="not a tracekit trace"):
        tracekit.sample(lambda: None, file, overwrite=True)
    assert snapshot(tmp_path) == before


def test_files_open_on_s3(data, s3, tmp_path):
    import s3fs

    data.to_netcdf(str(tmp_path / "arviz.nc"))
    as_tree(data).to_zarr(tmp_path / "arviz.zarr")
    for name in ("arviz.nc", "arviz.zarr"):
        s3fs.S3FileSystem(**s3.options).put(str(tmp_path / name), f"{s3.prefix}/{name}", True)
        trace = tracekit.open(f"{s3.prefix}/{name}", storage_options=s3.options)
        xr.testing.assert_equal(trace.posterior["x"], data.posterior["x"])


@settings(max_examples=20)
@given(
    shape=st.tuples(st.integers(1, 3), st.integers(1, 12), st.integers(1, 9), st.integers(1, 9)),
    chunks=st.tuples(st.integers(1, 3), st.integers(2, 13), st.integers(2, 9), st.integers(2, 9)),
    order=st.permutations(range(4)),
    room=st.integers(64, 2000),
)
def test_any_chunks_and_order_of_axes_convert(tmp_path_factory, shape, chunks, order, room):
    folder, dims = tmp_path_factory.mktemp("chunks"), np.array(["chain", "draw", "i", "j"])
    values = np.arange(np.prod(shape), dtype=float).reshape(shape)
    zarr.open_group(folder / "theirs").create_group("posterior").create_array(
        "x",
        data=values.transpose(order),
        chunks=tuple(chunks[axis] for axis in order),
        dimension_names=dims[order].tolist(),
    )
    with pytest.MonkeyPatch.context() as patch:  # so that these small arrays are cut as large are
        patch.setattr("tracekit.read.importers.decoding.UNIT_BYTES", room)
        patch.setattr("tracekit.write.walk._MAX_UNIT_BYTES", 2 * room)
        patch.setattr("tracekit.format.chunks.MAX_CHUNK_BYTES", room)
        patch.setattr("tracekit.format.chunks.MAX_SHARD_BYTES", 3 * room)
        copy = tracekit.convert(folder / "theirs", folder / "copy.nc", progress=False)
    np.testing.assert_array_equal(copy.posterior["x"].transpose(*dims), values)


def test_what_a_trace_cannot_hold_is_left_out_with_a_warning_and_no_pickle_is_run(tmp_path):
    draws = ("chain", "draw"), np.ones((2, 3))
    posterior = xr.Dataset({"x": draws, "trap": draws, "word": ("chain", ["a", "b"])})
    posterior.to_zarr(store := tmp_path / "odd.zarr", group="posterior", zarr_format=2)
    document = json.loads((store / "posterior/trap/.zarray").read_text())
    document |= {"compressor": {"id": "pickle", "protocol": 5}}
    (store / "posterior/trap/.zarray").write_text(json.dumps(document))
    with pytest.warns(tracekit.TracekitWarning, match="'posterior/trap', 'posterior/word' cannot"):
        assert list(tracekit.open(store).posterior) == ["x"]


def test_a_file_with_no_draws_or_too_large_chunks_is_refused(tmp_path):
    xr.Dataset({"x": ("sample", np.ones(3))}).to_netcdf(tmp_path / "flat.nc", group="posterior")
    with pytest.raises(
        tracekit.TargetError, match="no variable with the dimensions chain and draw"
    ):
        tracekit.open(tmp_path / "flat.nc")
    shape, dims = (1, 100, 10**6), ("chain", "draw", "k")
    group = zarr.open_group(store := tmp_path / "huge.zarr").create_group("posterior")
    group.create_array("x", shape=shape, chunks=shape, dtype=float, dimension_names=dims)
    for call in (tracekit.summary, lambda source: tracekit.convert(source, tmp_path / "copy.zarr")):
        with pytest.raises(tracekit.BudgetError, match="chunk") as refusal:
            call(store)
        assert refusal.value.smallest > 8 * 10**8


@pytest.mark.parametrize("name", ["padded.nc", "padded.zarr"])
def test_padding_fill_values_and_groups_with_other_draws(tmp_path, name, capsys):
    dims, draws = ("chain", "draw"), {"draw": np.arange(8)}
    lp = np.where(np.arange(8) < [[8], [0], [6]], 1.0, np.nan)
    x = np.arange(24.0).reshape(3, 8) * lp
    x[0, 0] = np.nan
    tree = xr.DataTree.from_dict(
        {
            "posterior": xr.Dataset({"x": (dims, x)}, draws),
            "sample_stats": xr.Dataset({"lp": (dims, lp)}, draws),
            "log_prior": xr.Dataset({"x": (dims, lp)}, draws),
            "predictions": xr.Dataset({"y": (dims, x[:, ::4])}, {"draw": [0, 4]}),
        }
    )
    save = tree.to_netcdf if name.endswith(".nc") else tree.to_zarr
    save(file := str(tmp_path / name), encoding={"/posterior": {"x": {"_FillValue": -9999.0}}})
    with pytest.warns(tracekit.TracekitWarning, match="claims 8 draws a chain but holds 0 to 8"):
        trace = tracekit.open(file).select_chains([0, 2])
    np.testing.assert_array_equal(trace.posterior["x"], x[[0, 2], :6])
    assert trace.split_warmup(2).log_prior.sizes["draw"] == 4
    assert list(trace.predictions["draw"]) == [0, 4]
    assert main(["summary", file]) == 1
    assert "--chains" in capsys.readouterr().err
    assert main(["summary", file, "--chains", "0,2"]) == 0
    assert "2 chains of 6 draws" in capsys.readouterr().out


def test_an_older_file_keeps_its_log_likelihood_in_the_sample_stats(tmp_path):
    rng = np.random.default_rng(0)
    posterior = xr.Dataset({"x": (("chain", "draw"), rng.normal(size=(2, 300)))})
    values = xr.DataArray(
        rng.normal(-1, 0.1, (2, 300, 3)), {"k": list("abc")}, ("chain", "draw", "k")
    )
    for name, group, variable in [
        ("old.nc", "sample_stats", "log_likelihood"),
        ("new.nc", "log_likelihood", "y"),
    ]:
        groups = {"posterior": posterior, group: values.to_dataset(name=variable)}
        xr.DataTree.from_dict(groups).to_netcdf(tmp_path / name, engine="h5netcdf")
    old, new = tracekit.loo(tmp_path / "old.nc"), tracekit.loo(tmp_path / "new.nc")
    xr.testing.assert_equal(old.elpd_i, new.elpd_i)
    copy = tracekit.convert(tmp_path / "old.nc", tmp_path / "copy.zarr")
    assert tracekit.loo(copy).elpd == pytest.approx(new.elpd)


@pytest.mark.parametrize("statistics", [200, 7], ids=["with statistics", "of other draws"])
def test_the_summary_of_a_file_names_its_odd_chain(tmp_path, statistics):
    rng, dims = np.random.default_rng(0), ("chain", "draw")
    groups = {
        "posterior": xr.Dataset({"x": (dims, rng.normal([[0], [5], [0]], size=(3, 200)))}),
        "sample_stats": xr.Dataset({"lp": (dims, rng.normal(size=(3, statistics)))}),
    }
    xr.DataTree.from_dict(groups).to_netcdf(tmp_path / "theirs.nc", engine="h5netcdf")
    with pytest.warns(tracekit.TracekitWarning) as caught:
        tracekit.summary(tmp_path / "theirs.nc")
    assert "In chain 1, 'x' is " in str(caught[-1].message)
