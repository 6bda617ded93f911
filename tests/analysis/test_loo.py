"""`tracekit.loo`."""

import pickle
import sys
import warnings
from importlib.metadata import version

import arviz
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from regression import X, Y, model

import tracekit
from support import store_arrays
from tracekit.analysis.pointwise import LogLikelihood
from tracekit.models.replay_program import ReplayProgram
from tracekit.trace import view_of

ARVIZ_1 = version("arviz") >= "1"


def arviz_loo(trace, **options):
    tree = trace.to_datatree().load()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = arviz.loo(tree if ARVIZ_1 else arviz.from_datatree(tree), pointwise=True, **options)
    return found if ARVIZ_1 else found.rename({"elpd_loo": "elpd", "p_loo": "p"})


def test_loo_from_the_model_or_the_group_equals_arviz_and_can_be_compared(fitted):
    direct = tracekit.loo(fitted, model, (X, Y))
    assert "log_likelihood" not in tracekit.open(view_of(fitted).source.target.location)
    stored = tracekit.loo(tracekit.log_likelihood(fitted, model, (X, Y)))
    theirs = arviz_loo(fitted)
    se = theirs.se * (1 if ARVIZ_1 else (30 / 29) ** 0.5)  # ArviZ 0 divides by n, not n - 1
    for ours in (direct, stored):
        expected = pytest.approx((theirs.elpd, se, theirs.p), abs=1e-8 if ARVIZ_1 else 0.01)
        assert (ours.elpd, ours.se, ours.p) == expected
        assert ours.pareto_k.sel(row="r3").shape == ()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tree = fitted.to_datatree().load()
        tree.log_likelihood["y"].values[:] -= 1
        worse = arviz.loo(tree if ARVIZ_1 else arviz.from_datatree(tree), pointwise=True)
        table = arviz.compare({"worse": worse, "direct": pickle.loads(pickle.dumps(direct))})
    assert list(table.index) == ["direct", "worse"]
    assert "elpd_loo" in str(direct)


@pytest.mark.skipif(not ARVIZ_1, reason="ArviZ 0 takes a tail of another length")
@pytest.mark.parametrize("shape", [(4, 500), (1, 30), (3, 77)])
def test_heavy_tails_in_several_passes_agree_with_arviz(target, shape):
    rng = np.random.default_rng(0)
    terms = -(rng.normal(size=(*shape, 30, 9)) ** 2) * np.linspace(0.05, 2, 9) - 500
    groups = {"log_likelihood": {"y": terms, "other": terms[..., 0, 0]}}
    trace = store_arrays(target, {"mu": rng.normal(size=shape).cumsum(axis=1)}, groups=groups)
    theirs = arviz_loo(trace, var_name="y")
    with pytest.raises(tracekit.BudgetError) as caught:
        tracekit.loo(trace, var_name="y", reff=1, memory_budget="1MiB")
    for options in ({}, {"reff": 0.02, "memory_budget": caught.value.smallest + 2**21}):
        theirs = arviz_loo(trace, var_name="y", reff=options.get("reff"))
        with pytest.warns(tracekit.TracekitWarning, match="Pareto k is above"):
            ours = tracekit.loo(trace, var_name="y", **options)
        np.testing.assert_allclose(ours.pareto_k, theirs.pareto_k, atol=1e-8)
        np.testing.assert_allclose(ours.elpd_i, theirs.elpd_i, rtol=1e-10)
    with pytest.raises(tracekit.InputError, match=r"'y', 'other'\. Choose one with var_name"):
        tracekit.loo(trace)
    assert tracekit.loo(trace, var_name="other", reff=1).n_data_points == 1


def test_a_masked_observation_counts_nothing_and_arviz_is_optional(target, monkeypatch):
    rng = np.random.default_rng(0)
    terms = rng.normal(size=(2, 200, 2)) * [0.1, 0]
    trace = store_arrays(target, {"mu": terms[..., 0]}, groups={"log_likelihood": {"y": terms}})
    for name in ("arviz", "arviz_stats.utils"):
        monkeypatch.setitem(sys.modules, name, None)
    found = tracekit.loo(trace)
    assert type(found).__name__ == "Loo"
    assert found.elpd_i.values == pytest.approx([0, 0], abs=0.02)


def test_loo_without_a_group_or_a_model_says_what_to_do(original):
    with pytest.raises(tracekit.InputError, match="Pass the model"):
        tracekit.loo(original)


def test_an_outlier_whose_tail_cannot_be_fitted_is_warned_of(target):
    mu = np.random.default_rng(0).normal(size=(2, 200))
    terms = -((np.array([0.0, 1e5]) - mu[..., None] / 9) ** 2) / 2
    trace = store_arrays(target, {"mu": mu}, groups={"log_likelihood": {"y": terms}})
    with pytest.warns(tracekit.TracekitWarning, match="for 1 of 2 observations"):
        assert tracekit.loo(trace).warning


def with_log_likelihood(target, values):
    posterior = {"x": np.random.default_rng(1).normal(size=values.shape[:2])}
    return store_arrays(target, posterior, groups={"log_likelihood": {"y": values}})


def test_zeros_are_not_taken_for_a_mask_where_the_trace_has_none(tmp_path):
    seen = np.random.default_rng(0).normal(-2, 0.1, (2, 500, 20))
    padded = np.concatenate([seen, np.zeros_like(seen)], axis=2)
    with pytest.warns(tracekit.TracekitWarning, match="20 values of 'y' is always 0"):
        assert tracekit.loo(with_log_likelihood(tmp_path / "a.zarr", padded)).n_data_points == 40


def test_with_many_observations_the_model_runs_once_and_the_result_is_the_same(target, monkeypatch):
    def normal(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal())), obs=y)

    rng, runs = np.random.default_rng(0), []
    trace = store_arrays(target, {"mu": rng.normal(0, 0.05, (2, 60))})
    y, blocks = rng.normal(size=(150, 200)), ReplayProgram.blocks
    expected = tracekit.loo(trace, normal, (y,), reff=1)
    monkeypatch.setattr(ReplayProgram, "blocks", lambda *a: runs.append(a[1]) or blocks(*a))
    monkeypatch.setattr(LogLikelihood, "_plan", lambda *_: (1, 2000))
    found = tracekit.loo(trace, normal, (y,), reff=1)
    assert runs == [range(2)]
    np.testing.assert_allclose(found.elpd_i, expected.elpd_i, rtol=1e-12)
    np.testing.assert_allclose(found.pareto_k, expected.pareto_k, rtol=1e-9)


def test_a_series_that_counts_as_one_observation_gets_a_warning(target):
    series = np.random.default_rng(0).normal(-100, 5, (2, 500))
    with pytest.warns(tracekit.TracekitWarning, match="'y' counts as one observation") as caught:
        tracekit.loo(with_log_likelihood(target, series))
    assert "robust" not in "".join(str(warning.message) for warning in caught)
