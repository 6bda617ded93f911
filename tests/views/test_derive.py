"""`Trace.derive` and `Trace.select`: what they find out, what they refuse, and what they read."""

import cloudpickle
import numpy as np
import pandas as pd
import pytest
import scipy.special
import xarray as xr

import tracekit
from support import add_with_xarray, draws, schema, spy_sink, store_arrays


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda p: {"a": p.mu.mean("draw")}, "drops, mixes or reorders draws in 'a'"),
        (lambda p: {"a": p.mu.diff("draw")}, "drops, mixes or reorders draws"),
        (lambda p: {"a": p.mu.sortby("draw", ascending=False)}, "reorders draws"),
        (lambda p: {"a": p.mu - p.mu.mean("draw")}, "mixes draws in 'a'"),
        (lambda p: {"a": p.mu + 1e-3 * p.mu.mean("chain")}, "mixes chains in 'a'"),
        (lambda p: {"ok": p.mu, "a": p.x.cumsum("draw")}, "mixes draws in 'a'"),
        (lambda p: {"a": p.mu.shift(draw=1)}, "mixes draws"),
        (lambda p: {"a": p.mu.shift(draw=9, fill_value=0)}, "mixes draws"),
        (lambda p: {"a": p.mu.rolling(draw=10).mean()}, "mixes draws"),
        (lambda p: {"a": p.x / p.x.max()}, "mixes draws"),
        (lambda p: {"a": 1e-20 * (p.mu - p.mu.mean())}, "mixes draws"),
        (lambda p: {"a": p.mu > p.mu.median()}, "mixes draws"),
        (lambda p: {"a": p.x.fillna(p.x.mean())}, "as it reduces over them"),
        (lambda p: {"a": p.x.fillna(p.x.median("draw"))}, "mixes draws in 'a', as it reduces"),
        (lambda p: {"a": p.x.clip(max=p.x.quantile(0.9, "chain") + 99)}, "mixes chains"),
        (lambda p: {"a": p.mu.where(p.mu < 99, float(p.mu.max()))}, "as it reduces"),
        (lambda p: {"a": p.mu.fillna(p.mu.isel(draw=0, drop=True))}, "as it reduces"),
        (lambda p: {"a": np.maximum(p.mu, xr.dot(p.mu, p.mu) - 1e9)}, "as it reduces"),
        (lambda p: {"a": p.mu + np.random.default_rng().normal()}, "or is random"),
        (lambda p: {"a": p.mu - p.mu.isel(draw=3)}, "failed on 1 by 1 .*IndexError"),
        (lambda p: {"a": p.mu.values}, "returned ndarray for 'a'"),
        (lambda p: p.mu, "must return a dict of DataArrays.* not DataArray"),
        (lambda p: {}, "with nothing in it"),
        (lambda p: {"a": p["nu"]}, "KeyError.*nu"),
        (lambda p: {"mu": p.mu + 1}, "already has a variable or a dimension 'mu'"),
        (lambda p: {"k": p.mu}, "already has a variable or a dimension 'k'"),
        (lambda p: {"a": p.x.sel(k=["c", "b", "a"])}, "other labels of 'k'"),
        (lambda p: {"a": p.x.diff("k")}, "other labels of 'k'"),
        (lambda p: {"a": p.mu.astype(str)}, "cannot be stored"),
        ("mu + 1", "takes a function"),
    ],
)
def test_a_function_that_cannot_give_the_right_values_is_refused(make, function, message):
    with pytest.raises(tracekit.InputError, match=message):
        make().derive(function)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.fillna(x.mean("k")),
        lambda x: x.std("k") + x.quantile(0.3, "k").drop_vars("quantile") + x.argmax("k"),
        lambda x: xr.dot(x, x, dim="k") + x.weighted(abs(x)).mean("k") + x.sel(k="b", drop=True),
        lambda x: x.cumsum("k").where(x > 0, xr.zeros_like(x.isel(draw=0, drop=True))),
        lambda x: x.rolling(k=2, min_periods=1).mean() + x.sum("k", min_count=1),
        lambda x: x.groupby(xr.DataArray([0, 0, 1], dims="k", name="g")).max(),
        lambda x: xr.apply_ufunc(np.sort, x, input_core_dims=[["k"]], output_core_dims=[["rank"]]),
        lambda x: xr.apply_ufunc(np.ptp, x, input_core_dims=[["k"]], vectorize=True),
        lambda x: x.copy(data=scipy.special.softmax(x.values, axis=-1)),
        lambda x: x.stack(all=["chain", "draw"]).max("k").unstack(),
    ],
)
def test_a_reduction_within_each_draw_is_accepted(make, function):
    trace = make()
    found = trace.derive(lambda p: {"a": function(p.x)}).posterior["a"]
    np.testing.assert_allclose(found, function(trace.posterior["x"].load()).transpose(*found.dims))


def test_each_function_of_a_loop_keeps_its_meaning(make):
    script = """
def scaled(values):
    return k * values

views = []
for k in (1, 2, 3):
    views.append(trace.derive(lambda p: {"a": scaled(p.mu) + sum(k for _ in "x")}))
"""
    exec(script, names := {"trace": (trace := make())})
    views = names["views"]
    for k in (4, 5):
        views.append(trace.derive(lambda p: {"a": k * p.mu + k}))  # noqa: B023
    for k, view in enumerate([*views, *cloudpickle.loads(cloudpickle.dumps(views))]):
        factor = k % 5 + 1
        np.testing.assert_allclose(view.posterior["a"], factor * trace.posterior["mu"] + factor)


def test_in_a_chain_of_views_each_function_runs_once_for_a_block(make):
    calls, trace = [], make()
    view = trace.derive(lambda p: {"f0": p.mu, "f1": p.mu})
    for n in range(2, 20):

        def fibonacci(p):
            calls.append(n)  # noqa: B023
            return {f"f{n}": p[f"f{n - 1}"] + p[f"f{n - 2}"]}  # noqa: B023

        view = view.derive(fibonacci)
    calls.clear()
    np.testing.assert_allclose(view.posterior["f19"], 6765 * trace.posterior["mu"])
    assert max(map(calls.count, calls)) <= trace.chains
    assert tracekit.summary(view, "f19", progress=False).shape[0] == 1


def test_a_result_whose_shape_changes_later_is_refused_then(make):
    width = [2]
    view = make().derive(lambda p: {"a": p.x.rename(k="j").isel(j=slice(width[0]))})
    width[0] = 1
    with pytest.raises(tracekit.InputError, match="change from draw to draw"):
        view.posterior["a"].load()


def test_a_window_that_is_taller_than_any_block_gets_a_warning(target):
    trace = store_arrays(target, {"x": np.ones((1, 12, 2**15))})
    with pytest.warns(tracekit.TracekitWarning, match="'a' is NaN at every draw"):
        trace.derive(lambda p: {"a": p.x.shift(draw=10)})


def test_new_dimensions_keep_their_labels_in_a_copy(make, tmp_path):
    days = pd.date_range("2020-01-01", periods=2)

    def function(p):
        grid = p.x.rename(k="row") * xr.DataArray([1, 2], {"day": days})
        return {
            "a/b": grid.transpose("day", ...),
            "stacked": grid.stack(cell=["row", "day"]).rename(row="r", day="d"),
        }

    trace = make()
    view, expected = trace.derive(function), function(trace.posterior.load())
    for found in (view, tracekit.convert(view, tmp_path / "copy.nc", progress=False)):
        assert found.posterior["a/b"].dims == ("chain", "draw", "day", "row")
        xr.testing.assert_equal(
            found.posterior["a/b"], expected["a/b"].transpose("chain", "draw", ...)
        )
        assert found.posterior.indexes["cell"].equals(expected["stacked"].indexes["cell"])
    assert "a.b" in view.to_datatree()["posterior"]


def test_only_the_variables_that_the_function_uses_are_read(make, target):
    read = []
    tracekit.convert(make(), target, progress=False)
    trace = tracekit.open(target, spy_sink(read=lambda array, _: read.append(array.name)))
    view = trace.derive(lambda p: {"a": np.exp(p.mu)})
    np.testing.assert_array_equal(view.posterior["a"], np.exp(trace.posterior["mu"].values))
    assert "mu" in read
    assert "x" not in read


def test_a_function_that_changes_its_input_changes_no_later_read(make):
    def in_place(p):
        x = p.x.load()
        x *= 2
        return {"a": x}

    trace = make()
    view = trace.derive(in_place)
    for _ in range(2):
        np.testing.assert_array_equal(view.posterior["a"], 2 * trace.posterior["x"].values)


@pytest.mark.parametrize("use", ["summary", "moments", "convert", "export"])
def test_each_draw_is_computed_once_however_many_columns_it_has(target, tmp_path, use):
    computed, x = [], np.random.default_rng(0).normal(size=(2, 40, 70))

    def outer(p):
        computed.append(p.sizes["chain"] * p.sizes["draw"])
        return {"z": p.x * p.x.rename(x_dim_0="column")}

    view = store_arrays(target, {"x": x}).derive(outer)
    computed.clear()
    options = {"memory_budget": "12MiB", "progress": False}  # which holds a third of z's columns
    {
        "summary": lambda: tracekit.summary(view, **options),
        "moments": lambda: tracekit.summary(view, kind="moments", **options),
        "convert": lambda: tracekit.convert(view, tmp_path / "copy.zarr", **options),
        "export": lambda: tracekit.export(view, tmp_path / "draws.csv", **options),
    }[use]()
    assert 80 <= sum(computed) <= 82


def test_a_budget_that_the_function_does_not_fit_is_refused_first(make):
    view = make().derive(lambda p: {"a": (p.mu * xr.DataArray(np.ones(2**20), dims="i")).sum("i")})
    with pytest.raises(tracekit.BudgetError, match="too small") as refusal:
        tracekit.summary(view, memory_budget="16MiB")
    table = tracekit.summary(view, memory_budget=refusal.value.smallest)
    assert table["mean"]["a"] == pytest.approx(2**20 * table["mean"]["mu"])


def test_chains_that_ran_ahead_keep_their_derived_draws(target, tmp_path):
    with tracekit.TraceWriter(target, schema(3)) as writer:
        writer.append(**draws(1, 0, 20))
        writer.append(**draws(2, 0, 8))
    view = tracekit.open(target).derive(lambda p: {"a": p.x.isel(k=0)})
    copy = tracekit.convert(view, tmp_path / "copy.zarr", progress=False)
    assert copy.chain_draws == (0, 20, 8)
    assert copy.select_chains([1]).posterior["a"][0].values.tolist() == [1e6 + i for i in range(20)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"var_names": "Mu"}, "Did you mean 'mu'"),
        ({"var_names": ["~mu", "~x"]}, "every variable"),
        ({"draws": slice(None, None, -1)}, "runs forwards"),
        ({"draws": slice(None, None, 0)}, "runs forwards"),
        ({"draws": slice(0.5, 4)}, "whole numbers"),
        ({"draws": [1, 2]}, "must be a slice"),
        ({"draws": slice(12, None)}, "none of the 12 draws"),
    ],
)
def test_a_bad_selection_is_refused(make, options, message):
    with pytest.raises(tracekit.InputError, match=message):
        make().select(**options)


def test_what_other_programs_added_follows_a_selection(target, tmp_path):
    values = np.arange(12.0).reshape(2, 6)
    store_arrays(target, {"mu": values, "nu": values})
    added = xr.Dataset({"extra": (("chain", "draw"), -values)})
    for group in ("posterior", "predictions", "prior"):
        add_with_xarray(target, group, added)
    view = tracekit.open(target).select("~nu", slice(1, None, 2))
    for trace in (view, tracekit.convert(view, tmp_path / "copy.zarr", progress=False)):
        for group in ("posterior", "predictions"):
            np.testing.assert_array_equal(trace[group]["extra"], -values[:, 1::2])
        np.testing.assert_array_equal(trace.prior["extra"], -values)
    assert list(view.select("mu").posterior) == ["mu"]
