"""Any composition of views equals what xarray gives in memory, on each kind of store."""

import pickle

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import tracekit
from support import SINKS, store_arrays
from tracekit.read.views.concatenating import concat
from tracekit.trace import view_of

CHAINS, DRAWS, WARMUP = 3, 14, 3
FUNCTIONS = {
    "scaled": lambda p: {"scaled": p["x"] * p["mu"] + p["draw"]},
    "total": lambda p: {"total": p["x"].sum("k"), "is_positive": p["mu"] > 0},
    "pairs": lambda p: {"pairs": p["x"].rename(k="other") * p["x"].isel(k=[0], drop=True).sum("k")},
}


def groups_in_memory():
    rng = np.random.default_rng(0)

    def posterior(draws):
        variables = {
            "mu": (("chain", "draw"), rng.normal(size=(CHAINS, draws))),
            "x": (("chain", "draw", "k"), rng.normal(size=(CHAINS, draws, 4)).astype("f4")),
        }
        return xr.Dataset(variables, {"chain": range(CHAINS), "draw": range(draws), "k": [*"abcd"]})

    return {
        "posterior": posterior(DRAWS),
        "warmup_posterior": posterior(WARMUP),
        "sample_stats": posterior(DRAWS)[["mu"]].rename(mu="lp"),
        "warmup_sample_stats": posterior(WARMUP)[["mu"]].rename(mu="lp"),
    }


@pytest.fixture(scope="module", params=[*SINKS, "another library"])
def stored(request, tmp_path_factory):
    groups, folder = groups_in_memory(), tmp_path_factory.mktemp("views")
    if request.param not in SINKS:
        encoding = {"/posterior": {"x": {"chunksizes": (2, 5, 3)}}}
        xr.DataTree.from_dict(groups).to_netcdf(
            folder / "a.nc", engine="h5netcdf", encoding=encoding
        )
        return tracekit.open(folder / "a.nc")
    variables = [
        tracekit.Variable("mu"),
        tracekit.Variable("x", 4, "f4", "k"),
        tracekit.Variable("lp", group="sample_stats"),
    ]
    schema = tracekit.Schema(
        chains=CHAINS, draws=DRAWS, warmup=WARMUP, variables=variables, coords={"k": [*"abcd"]}
    )
    with tracekit.TraceWriter(folder / f"a{SINKS[request.param]}", schema, request.param) as writer:
        for prefix in ("warmup_", ""):
            values = {
                group: {name: array.values for name, array in groups[prefix + group].items()}
                for group in ("posterior", "sample_stats")
            }
            writer.append(**values, warmup=bool(prefix))
    return writer.finalize()


def renumbered(dataset, dim):
    return dataset.assign_coords({dim: range(dataset.sizes[dim])})


def change(data, view, groups):
    """Draw one operation, and apply it to a view and to the same groups in memory."""
    posterior, after_warmup = groups["posterior"], ("posterior", "sample_stats")
    posteriors = ("posterior", "warmup_posterior")
    step = data.draw(st.sampled_from(["chains", "draws", "split", "names", "derive", "concat"]))
    if step == "chains":
        chains = data.draw(st.lists(st.integers(0, view.chains - 1), min_size=1, unique=True))
        return view.select_chains(chains), {n: g.isel(chain=chains) for n, g in groups.items()}
    if step == "draws":
        draws = data.draw(st.slices(view.draws))
        if (draws.step or 1) > 0 and range(view.draws)[draws]:
            cut = {n: renumbered(groups[n].isel(draw=draws), "draw") for n in after_warmup}
            return view.select(draws=draws), groups | cut
    if step == "split":
        count, changed = data.draw(st.integers(0, view.draws - 1)), {}
        for name in after_warmup:
            warmup = [groups[f"warmup_{name}"], groups[name].isel(draw=slice(count))]
            changed[f"warmup_{name}"] = renumbered(xr.concat(warmup, "draw"), "draw")
            changed[name] = renumbered(groups[name].isel(draw=slice(count, None)), "draw")
        return view.split_warmup(count), changed
    if step == "names":
        names = data.draw(st.lists(st.sampled_from(list(posterior)), min_size=1, unique=True))
        return view.select(names), groups | {name: groups[name][names] for name in posteriors}
    if step == "derive" and {"x", "mu"} <= set(posterior):
        function = FUNCTIONS[data.draw(st.sampled_from(list(FUNCTIONS)))]
        if not function(posterior).keys() & set(posterior):
            derived = {name: groups[name].assign(function(groups[name])) for name in posteriors}
            return view.derive(function), groups | derived
    if step == "concat":
        sources = (view_of(each).source for each in (view, view.select_chains([view.chains - 1])))
        joined = tracekit.Trace(concat(*sources))  # The public one refuses a chain twice.
        return joined, {
            name: renumbered(xr.concat([group, group.isel(chain=[-1])], "chain"), "chain")
            for name, group in groups.items()
        }
    return view, groups


def compose(data, stored):
    view, groups = stored, groups_in_memory()
    for _ in range(data.draw(st.integers(1, 5))):
        view, groups = change(data, view, groups)
    return view, groups


def assert_shows(trace, groups):
    assert set(trace.groups) == set(groups)
    for name, expected in groups.items():
        expected = expected.transpose("chain", "draw", ...)
        assert {v: trace[name][v].dtype for v in trace[name]} == dict(expected.dtypes)
        xr.testing.assert_allclose(trace[name], expected, rtol=1e-6)


@settings(max_examples=25)
@given(data=st.data())
def test_a_view_shows_what_xarray_computes(stored, data):
    view, groups = compose(data, stored)
    assert_shows(view, groups)
    assert (view.chains, view.draws) == groups["sample_stats"]["lp"].shape
    part = {"chain": [-1, 0], "draw": slice(None, None, -2)}
    found, expected = view.to_datatree()["posterior"].to_dataset(), groups["posterior"]
    xr.testing.assert_allclose(found.isel(part), expected.isel(part), check_dim_order=False)


@settings(max_examples=6)
@given(data=st.data())
def test_a_view_is_summarised_copied_and_exported_like_a_store(stored, tmp_path_factory, data):
    (view, groups), folder = compose(data, stored), tmp_path_factory.mktemp("copies")
    name = data.draw(st.sampled_from(["copy.zarr", "copy.nc"]))
    assert_shows(copy := tracekit.convert(view, folder / name, progress=False), groups)
    tracekit.verify(folder / name, progress=False)
    draws = groups["posterior"].transpose("chain", "draw", ...).astype(float)
    columns = np.hstack(
        [each.values.reshape(view.chains * view.draws, -1) for each in draws.values()]
    )
    for kind in ("all", "moments"):
        table = tracekit.summary(view, kind=kind)
        pd.testing.assert_frame_equal(table, tracekit.summary(copy, kind=kind))
        np.testing.assert_allclose(table["mean"], columns.mean(axis=0), rtol=1e-6, atol=1e-7)
    exported = pd.read_parquet(tracekit.export(view, folder / "draws.parquet"))
    np.testing.assert_allclose(exported.iloc[:, 3:].astype(float), columns, rtol=1e-6)


def test_the_summary_of_a_view_is_arvizs(stored):
    arviz = pytest.importorskip("arviz")
    view = stored.select_chains([2, 0]).derive(FUNCTIONS["scaled"]).select("~x", slice(2, None))
    posterior = groups_in_memory()["posterior"].isel(chain=[2, 0])
    posterior = posterior.assign(FUNCTIONS["scaled"](posterior)).isel(draw=slice(2, None))
    expected = arviz.summary(posterior[["mu", "scaled"]], round_to="none")
    columns = ["mean", "sd", "ess_bulk", "r_hat", "mcse_mean"]
    found = tracekit.summary(view)
    assert list(found.index) == list(expected.index)
    np.testing.assert_allclose(found[columns], expected[columns], rtol=1e-6)


def doubled(posterior):
    return {"doubled": 2 * posterior["mu"]}


def test_a_view_can_be_pickled_and_outlives_closing(stored):
    view = tracekit.concat([stored.select_chains([c]) for c in (1, 0)]).derive(doubled)
    view.close()
    for twin in (view, pickle.loads(pickle.dumps(view))):
        np.testing.assert_array_equal(twin.posterior["doubled"], 2 * stored.posterior["mu"][[1, 0]])


def test_chains_that_share_chunks_are_computed_together(target):
    values, sizes = np.arange(400.0).reshape(40, 10), []
    trace = store_arrays(target, {"mu": values}, lockstep=True)
    view = trace.derive(lambda p: sizes.append(p.sizes["chain"]) or doubled(p))
    sizes.clear()
    np.testing.assert_array_equal(view.posterior["doubled"], 2 * values)
    assert set(sizes) == {40}


def test_an_edit_of_lazy_values_holds_or_raises(stored):
    tree, expected = stored.to_datatree(), groups_in_memory()["posterior"]["x"]
    for lazy in (tree.posterior["x"], tree.posterior["x"][0].T, stored.posterior["x"]):
        with pytest.raises(ValueError, match="read-only"):
            lazy.values[:] = 7
    tree.posterior["x"][0] = 7
    tree.posterior["x"].values[1] = 8
    tree.load().posterior["mu"].values[:] = 9
    assert tree.posterior["x"][:2, 0, 0].values.tolist() == [7, 8]
    assert (tree.posterior["mu"] == 9).all()
    xr.testing.assert_equal(stored.to_datatree().posterior["x"], expected)
