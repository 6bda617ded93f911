"""PyMC models in tracekit's own runner."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import tracekit
from support import ROOT, assert_same_bits, committed, kill_once, python, snapshot
from tracekit.cli import main

pytestmark = pytest.mark.filterwarnings("ignore:.* transitions after warmup")

DAYS = pd.date_range("2026-01-01", periods=30)
X = np.linspace(-1, 1, 30)
Y = 2 * X + np.random.default_rng(0).normal(size=30) / 2
OPTIONS = {"warmup": 100, "chains": 2, "save_warmup": True, "progress": False}


def regression(pm, prior=3.0):
    with pm.Model(coords={"day": DAYS, "k": ["α", "b", "c"]}) as model:
        x = pm.Data("x", X, dims="day")
        slope, noise = pm.Normal("slope", 0, prior), pm.HalfNormal("noise")
        shares = pm.Dirichlet("shares", [2, 4, 6], dims="k")
        pm.Uniform("below", 0, noise)
        far = pm.Flat("far", initval=-50.0)  # one of two modes, too far apart to cross
        pm.Potential("modes", -((abs(far) - 50) ** 2))
        pm.Deterministic("pairs", shares[:, None] * shares, dims=("k", "k"))
        pm.Normal("y", slope * x, noise, observed=Y, shape=x.shape, dims="day")
    return model


@pytest.fixture(scope="module")
def whole(pm, tmp_path_factory):
    target = tmp_path_factory.mktemp("pymc") / "whole.zarr"
    return tracekit.sample(regression(pm), target, draws=400, log_likelihood=True, **OPTIONS)


@pytest.fixture
def trace(whole, target):
    return tracekit.convert(whole, target, progress=False)


def test_names_labels_transforms_initial_values_and_data_carry_over(whole):
    posterior = whole.posterior.load()
    assert list(posterior) == ["slope", "noise", "shares", "below", "far", "pairs"]
    assert posterior["pairs"].dims == ("chain", "draw", "k", "k_2")
    assert list(posterior["k_2"].values) == ["α", "b", "c"]
    assert posterior["slope"].dtype == "float64"
    np.testing.assert_allclose(
        posterior["shares"].mean(["chain", "draw"]), [1 / 6, 2 / 6, 0.5], 0.1
    )
    np.testing.assert_allclose(posterior["shares"].sum("k"), 1)
    assert (posterior["below"] / posterior["noise"]).mean() == pytest.approx(0.5, abs=0.05)
    assert (posterior["below"] < posterior["noise"]).all()
    assert (abs(posterior["far"] + 50) < 5).all()
    assert whole.observed_data["y"].sel(day="2026-01-02") == Y[1]
    np.testing.assert_array_equal(whole.constant_data["x"], X)
    assert whole.attrs["inference_library"] == "pymc"
    assert "pymc" in whole.settings["versions"]


def test_log_likelihood_and_loo_by_each_way_agree_with_scipy(pm, trace):
    slope, noise = (trace.posterior[name].values[..., None] for name in ("slope", "noise"))
    expected = stats.norm.logpdf(Y, slope * X, noise)
    np.testing.assert_allclose(trace.log_likelihood["y"], expected)
    tracekit.log_likelihood(trace, regression(pm), group="again")
    np.testing.assert_allclose(trace["again"]["y"], expected)
    assert trace["again"].indexes["day"].equals(DAYS)
    stored, computed = tracekit.loo(trace), tracekit.loo(trace, regression(pm))
    assert computed.elpd == pytest.approx(stored.elpd)
    plain = -special.logsumexp(-expected, (0, 1), 1 / 800).sum()
    assert stored.elpd == pytest.approx(plain, abs=0.3)


def test_predictions_follow_new_data(pm, trace):
    with regression(pm) as model:
        pm.set_data({"x": [10.0, -10.0]}, coords={"day": ["up", "down"]})
    found = tracekit.posterior_predictive(trace, model).posterior_predictive["y"]
    errors = (found.sel(day="up") - 10 * trace.posterior["slope"]) / trace.posterior["noise"]
    assert stats.kstest(errors.values.ravel(), "norm").pvalue > 0.001


def test_the_result_goes_into_pymc_and_arviz(pm, whole):
    import arviz as az

    tree = whole.split_warmup(350).to_datatree()
    data = az.from_datatree(tree) if az.__version__.startswith("0.") else tree
    drawn = pm.sample_posterior_predictive(data, regression(pm), random_seed=0, progressbar=False)
    found = drawn.posterior_predictive["y"].mean(["chain", "draw"])
    np.testing.assert_allclose(found, float(whole.posterior["slope"].mean()) * X, atol=0.2)
    assert az.summary(data, var_names=["shares"]).index[0] == "shares[α]"


@pytest.mark.slow
def test_it_resumes_bit_for_bit_and_refuses_other_data_or_priors(pm, whole, target):
    options = {"log_likelihood": True, "resume": True, **OPTIONS}
    tracekit.sample(regression(pm), target, draws=30, **options)
    before = snapshot(target)
    with regression(pm) as other:
        pm.set_data({"x": X + (X > 0.99)})
    with pytest.raises(tracekit.ResumeError, match="the data in 'x' differ"):
        tracekit.sample(other, target, draws=400, **options)
    with pytest.raises(tracekit.ResumeError, match=r"density of 'slope \(prior\)' differs"):
        tracekit.sample(regression(pm, prior=4.0), target, draws=400, **options)
    assert snapshot(target) == before
    trace = tracekit.sample(regression(pm), target, draws=400, **options)
    for group in whole.groups:
        assert_same_bits(whole[group], trace[group])


@pytest.mark.slow
def test_initial_values_are_constrained_and_may_differ_by_chain(pm, target):
    starts = [{"far": 50, "noise": 0.5}, {"far": -50, "noise": 2}]
    options = {"draws": 5, "log_likelihood": True, **OPTIONS}
    trace = tracekit.sample(regression(pm), target, initial_values=starts, **options)
    np.testing.assert_array_equal(np.sign(trace.posterior["far"].mean("draw")), [1, -1])


def random(pm):
    pm.Deterministic("noisy", pm.Normal.dist(pm.Normal("x")))


def positive(pm):
    pm.HalfNormal("scale")


def impossible(pm):
    pm.HalfNormal("y", pm.HalfNormal("scale"), observed=[-1.0])


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (random, {}, "'noisy' draws random numbers.*pymc_backend"),
        (lambda pm: None, {}, "no free variable"),
        (impossible, {}, "observed at 'y' are outside the support"),
        (positive, {"model_args": (1,)}, "pm.set_data"),
        (positive, {"initial_values": {"scale": -1}}, "'scale' is outside the support"),
        (positive, {"initial_values": {"scael": 1}}, "Did you mean 'scale'"),
        (positive, {"var_names": "scale_log__"}, "Did you mean 'scale'"),
    ],
)
def test_a_model_that_cannot_run_says_what_to_do(pm, target, build, options, message):
    with pm.Model() as model:
        build(pm)
    with pytest.raises(tracekit.TracekitError, match=message):
        tracekit.sample(model, target, chains=1, progress=False, **options)
    assert not target.exists()


@pytest.mark.slow
@pytest.mark.usefixtures("pm")
def test_eight_schools_is_killed_resumes_and_matches_its_reference(tmp_path):
    if not (folder := os.environ.get("TRACEKIT_REFERENCE_POSTERIORS")):
        pytest.skip("TRACEKIT_REFERENCE_POSTERIORS is not set")
    killed, unbroken = (str(tmp_path / f"{name}.zarr") for name in ("killed", "unbroken"))
    command = ["sample", str(ROOT / "examples/eight_schools_pymc.py")]
    flags = ["--resume", "--draws=10000", "--target-accept=0.95", "--no-progress"]
    assert main([*command, unbroken, *flags]) == 0
    child = sys.executable, "-m", "tracekit", *command, killed, *flags, "--commit-interval=0"
    kill_once(lambda: any(committed(killed)), *child)
    assert tracekit.open(killed).status == "running"
    settings = python(
        """
        import json, os, sys, jax, tracekit.cli
        tracekit.cli.main(sys.argv[1:])
        after = [jax.config.jax_enable_x64, jax.device_count(), os.environ.get("XLA_FLAGS")]
        import pytensor
        pytensor.function([x := pytensor.tensor.dscalar()], 2 * x, mode="JAX")
        print(json.dumps([*after, jax.config.jax_enable_x64]))
        """,
        *command,
        killed,
        *flags,
    )
    assert settings == [False, 1, os.environ.get("XLA_FLAGS"), True]
    for group in ("posterior", "sample_stats"):
        assert_same_bits(tracekit.open(unbroken)[group], tracekit.open(killed)[group])
    for name, truth in json.loads(Path(folder, "eight_schools.reference.json").read_text()).items():
        found = tracekit.summary(killed, name)
        errors = np.hypot(found["mcse_mean"], truth["mcse_mean"])
        assert (abs(found["mean"] - truth["mean"]) < 4.5 * errors).all(), name
        np.testing.assert_allclose(found["sd"], truth["sd"], rtol=0.1)
