"""Deterministics on read, priors and warm starts for a PyMC model, against PyMC's own results."""

import numpy as np
import pytest
import xarray as xr
from scipy import stats

import tracekit
from tracekit.trace import view_of

pm = pytest.importorskip("pymc")
pytestmark = [pytest.mark.slow, pytest.mark.both]
OPTIONS = {"draws": 30, "warmup": 60, "chains": 1, "progress": False}


def regression():
    with pm.Model(coords={"row": list("abc"), "part": ["low", "high"]}) as model:
        x = pm.Data("x", [0.0, 1, 2], dims="row")
        slope, sigma = pm.Normal("slope", 1, 2), pm.HalfNormal("sigma")
        shares = pm.Dirichlet("shares", [2, 3], dims="part")
        mean = pm.Deterministic("mean", slope * x + shares[0], dims="row")
        y = pm.Normal("y", mean, sigma, observed=[0.2, 1.4, 2.1], dims="row")
        pm.Deterministic("scaled", (y - mean) / sigma, dims="row")
    return model


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    model, target = regression(), tmp_path_factory.mktemp("pymc") / "run.zarr"
    trace = tracekit.sample(model, target, deterministics=False, **OPTIONS)
    pm.set_data({"x": [5.0, 5, 5]}, model=model)  # as for predictions
    return trace


def test_deterministics_are_those_of_the_fitted_data(fitted):
    opened = tracekit.open(view_of(fitted).source.target.location)
    stored = opened.posterior.load()
    assert set(stored) == {"slope", "sigma", "shares"}
    mean = stored["slope"] * opened.constant_data["x"] + stored["shares"].sel(part="low", drop=True)
    expected = {"mean": mean, "scaled": (opened.observed_data["y"] - mean) / stored["sigma"]}
    for trace in (fitted, opened.with_model(model := regression())):
        for name, values in expected.items():
            xr.testing.assert_allclose(
                trace.posterior[name], values.transpose("chain", "draw", ...)
            )
    pm.set_data({"x": [5.0, 5, 5]}, model=model)
    with pytest.raises(tracekit.ModelError, match="the data in 'x' differ"):
        opened.with_model(model)


@pytest.mark.filterwarnings("error::tracekit.TracekitWarning")
def test_the_log_prior_is_scipys(fitted):
    found, draws = tracekit.log_prior(fitted, regression()).log_prior, fitted.posterior
    np.testing.assert_allclose(found["slope"], stats.norm(1, 2).logpdf(draws["slope"]))
    np.testing.assert_allclose(found["sigma"], stats.halfnorm.logpdf(draws["sigma"]))
    np.testing.assert_allclose(found["shares"], stats.beta(2, 3).logpdf(draws["shares"][..., 0]))


def test_the_prior_is_drawn_jointly(fitted):
    trace = tracekit.prior_predictive(fitted, regression(), draws=500)
    prior, y = trace.prior.load(), trace.prior_predictive["y"]
    assert set(prior) == {"slope", "sigma", "shares", "mean", "scaled"}
    assert y["row"].values.tolist() == list("abc")
    for values, expected in [
        (prior["slope"], stats.norm(1, 2)),
        (prior["shares"][..., 0], stats.beta(2, 3)),
        ((y - prior["mean"]) / prior["sigma"], stats.norm()),
    ]:
        assert stats.kstest(values.values.ravel(), expected.cdf).pvalue > 0.01


@pytest.mark.filterwarnings("error:warm_start")
def test_a_warm_start_matches_transformed_variables(fitted, target):
    trace = tracekit.sample(regression(), target, warm_start=fitted, **OPTIONS | {"warmup": 0})
    assert trace.settings["keeps_metric"]
    np.testing.assert_array_equal(trace.sample_stats["step_size"], fitted.sample_stats["step_size"])
