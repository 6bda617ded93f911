"""`summary(kind="moments")` against NumPy, ArviZ's split R-hat, and known standard errors."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import signal

import tracekit
from support import store_arrays
from tracekit.cli import main


def moments(trace, **options):
    return tracekit.summary(trace, kind="moments", **options)


def split_r_hat(values):
    half = values.shape[1] // 2
    halves = np.concatenate([values[:, :half], values[:, -half:]])
    within = halves.var(axis=1, ddof=1).mean(axis=0)
    return np.sqrt((half - 1) / half + halves.mean(axis=1).var(axis=0, ddof=1) / within)


@settings(max_examples=15)
@given(chains=st.integers(2, 5), draws=st.integers(4, 90), lockstep=st.booleans())
def test_it_equals_the_formulas_in_memory(tmp_path_factory, chains, draws, lockstep):
    x = np.random.default_rng(draws).normal(size=(chains, draws, 700)) + np.arange(700)
    target = tmp_path_factory.mktemp("moments") / "run.zarr"
    trace = store_arrays(target, {"x": x}, lockstep=lockstep, memory_budget="2MiB")
    table = moments(trace, memory_budget="3MiB")
    assert list(table.columns) == ["mean", "sd", "mcse_mean", "r_hat"]
    np.testing.assert_allclose(table["mean"], x.mean(axis=(0, 1)), rtol=1e-12, atol=1e-14)
    np.testing.assert_allclose(table["sd"], x.std(axis=(0, 1), ddof=1), rtol=1e-11)
    np.testing.assert_allclose(table["r_hat"], split_r_hat(x), rtol=1e-11)


def test_r_hat_is_arvizs_plain_split_one(target):
    arviz = pytest.importorskip("arviz")
    x = np.random.default_rng(0).normal(size=(3, 41)) + np.linspace(0, 2, 41)
    found = moments(store_arrays(target, {"x": x}))["r_hat"]["x"]
    assert found == pytest.approx(float(arviz.rhat(x, method="split")), rel=1e-12)


def test_a_mean_of_10_000_with_an_sd_of_1_is_right_in_float32(target):
    x = (1e4 + np.random.default_rng(0).normal(size=(4, 20_000))).astype("float32")
    row = moments(store_arrays(target, {"x": x})).loc["x"]
    assert row["mean"] == pytest.approx(x.mean(dtype=float), abs=1e-9)
    assert row["sd"] == pytest.approx(x.astype(float).std(ddof=1), rel=1e-12)
    assert row["r_hat"] == pytest.approx(1, abs=1e-3)
    assert row["mcse_mean"] == pytest.approx(x.size**-0.5, rel=0.15)


@pytest.mark.parametrize("correlation", [-0.3, 0, 0.5, 0.9])
def test_the_mcse_is_that_of_an_autoregression(target, correlation):
    noise = np.random.default_rng(0).normal(size=(4, 1100, 200))
    x = signal.lfilter([1], [1, -correlation], noise, axis=1)[:, 100:]
    found = moments(store_arrays(target, {"x": x}))["mcse_mean"].mean()
    assert found == pytest.approx(4000**-0.5 / (1 - correlation), rel=0.1)


def test_constants_nan_and_few_draws_give_no_false_numbers(target):
    rng = np.random.default_rng(0)
    posterior = {
        "constant": np.full((2, 9), 0.1),
        "missing": np.where(np.arange(9) == 4, np.nan, rng.normal(size=(2, 9))),
        "flag": rng.random((2, 9)) < 0.5,
        "empty": np.zeros((2, 9, 0)),
    }
    table = moments(trace := store_arrays(target, posterior))
    np.testing.assert_array_equal(table.loc["constant"], [0.1, 0, 0, np.nan])
    assert table.loc["missing"].isna().all()
    assert table["mean"]["flag"] == pytest.approx(posterior["flag"].mean())
    assert moments(trace.select(draws=slice(3))).loc["flag"].isna().tolist() == [0, 0, 1, 1]
    assert np.isnan(moments(trace.select_chains([0]))["r_hat"]["flag"])


def test_chains_that_disagree_get_a_warning_and_a_large_mcse(target, capsys):
    rng = np.random.default_rng(0)
    posterior = {"good": rng.normal(size=(2, 400)), "bad": rng.normal([[0], [3]], size=(2, 400))}
    with pytest.warns(tracekit.TracekitWarning, match="disagree on 'bad', with split R-hat"):
        table = moments(store_arrays(target, posterior))
    assert table["mcse_mean"]["bad"] > 5 * table["mcse_mean"]["good"]
    assert main(["summary", str(target), "--kind", "moments"]) == 0
    shown = capsys.readouterr().out
    assert shown.index("bad") < shown.index("good") < shown.index("Verdict: not ok")


def test_it_works_in_a_budget_that_is_too_small_to_rank(target):
    trace = store_arrays(target, {"x": np.random.default_rng(0).normal(size=(1, 200_000))})
    with pytest.raises(tracekit.BudgetError, match="kind='moments'"):
        tracekit.summary(trace, memory_budget="4MiB")
    assert moments(trace, memory_budget="4MiB")["sd"]["x"] == pytest.approx(1, abs=0.01)
    for options, message in [
        ({"kind": "stats"}, "'all' or"),
        ({"kind": "moments", "superchains": 2}, "ranks"),
    ]:
        with pytest.raises(tracekit.InputError, match=message):
            tracekit.summary(trace, **options)
