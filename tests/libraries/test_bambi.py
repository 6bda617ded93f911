"""Bambi's own `fit`, `predict`, plots and saving, inside `tracekit.pymc_sampler`."""

import subprocess
import sys
from pathlib import Path

import arviz as az
import bambi
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from agreement import assert_agree, group_of

import tracekit
from support import ROOT, assert_same_bits, blocks_of, committed, environment, kill_once
from tracekit.integrations.bambi import with_users_intercepts
from tracekit.integrations.pymc_arguments import SampleCall

FIT = {"draws": 600, "tune": 500, "chains": 2, "cores": 1, "random_seed": 1, "progressbar": False}


def pupils():
    random = np.random.default_rng(0)
    school, age = random.integers(6, size=120), random.normal(12, 2, 120)
    score = 100 + 11 * age + 8 * random.normal(size=6)[school] + random.normal(0, 5, 120)
    route = np.digitize(age + 2 * random.logistic(size=120), [11, 13])
    columns = {"school": np.array([*"fedcba"])[school], "age": age, "score": score}
    return pd.DataFrame(columns | {"route": np.array(["walk", "bus", "cycle"])[route]})


MODELS = {
    "varying intercept": lambda: bambi.Model("score ~ age + (1 | school)", pupils()),
    "categorical": lambda: bambi.Model("route ~ age", pupils(), family="categorical"),
}


@pytest.mark.parametrize("kind", MODELS)
def test_fit_predict_and_saving_agree_with_the_stock_sampler(tmp_path, kind):
    model, stock_model = MODELS[kind](), MODELS[kind]()
    with tracekit.pymc_sampler(tmp_path / "run.zarr") as traces:
        result = model.fit(**FIT, target_accept=0.95)
    stock = stock_model.fit(**FIT, target_accept=0.95)
    assert type(result) is type(stock)
    assert traces[0].chain_draws == (600, 600)
    assert_agree(group_of(result, "posterior"), group_of(stock, "posterior"))

    np.testing.assert_allclose(traces[0].posterior["Intercept"], result.posterior["Intercept"])

    result.to_netcdf(str(tmp_path / "saved.nc"))
    loaded = az.from_netcdf(tmp_path / "saved.nc")
    assert_same_bits(group_of(result, "posterior"), group_of(loaded, "posterior"))
    new_rows = pupils()[:5].assign(age=[8.0, 10, 12, 14, 16])
    for fitted, draws in ((model, loaded), (model, result), (stock_model, stock)):
        fitted.predict(draws, kind="response", data=new_rows, random_seed=2)
    for ours in (loaded, result):
        assert_agree(*(group_of(each, "posterior_predictive") for each in (ours, stock)))
    az.plot_forest(result, var_names=["age"])


def test_the_trace_has_both_intercepts_and_serves_bambis_own_model(tmp_path):
    model = MODELS["varying intercept"]()
    with tracekit.pymc_sampler(tmp_path / "run.zarr") as traces:
        result = model.fit(**FIT, idata_kwargs={"log_likelihood": True})
    (trace,), pymc_model = traces, model.backend.model
    at_mean_age = result.posterior["Intercept"] + pupils().age.mean() * result.posterior["age"]
    np.testing.assert_allclose(trace.posterior["Intercept_centered"], at_mean_age)
    assert "mu" not in trace.posterior
    assert "Intercept_centered" not in result.posterior
    assert tracekit.loo(trace).elpd_i.shape == (120,)
    assert tracekit.loo(trace, pymc_model).elpd == pytest.approx(tracekit.loo(trace).elpd)
    predicted = tracekit.posterior_predictive(trace, pymc_model).posterior_predictive["score"]
    assert predicted.mean() == pytest.approx(pupils().score.mean(), abs=1)

    result.to_netcdf(str(tmp_path / "saved.nc"))
    copy = tracekit.convert(tmp_path / "saved.nc", tmp_path / "saved.zarr", progress=False)
    with pytest.raises(tracekit.ModelError, match="a result of Bambi's"):
        tracekit.posterior_predictive(copy, pymc_model)


def test_each_intercept_follows_its_own_columns():
    """It checks the order of the axes against Bambi's own correction, at draws from the prior."""
    data = pupils().assign(size=[*"sml"] * 40)
    for model in (
        bambi.Model("route ~ age + size", data, family="categorical"),
        bambi.Model(bambi.Formula("score ~ age + size", "sigma ~ age"), data),
    ):
        model.build()
        call = with_users_intercepts(SampleCall(model.backend.model, {}, [], []), model.backend)
        prior = pm.sample_prior_predictive(5, model=call.model, random_seed=0).prior.to_dataset()
        as_sampled = prior.drop_vars(call.renamed).rename({v: k for k, v in call.renamed.items()})
        tree = xr.DataTree.from_dict({"posterior": as_sampled})
        corrected = model.backend._clean_results(tree, True, False).posterior
        for name in call.renamed:
            np.testing.assert_allclose(prior[name], corrected[name])


def long_fit(target):
    """It has no seed, as most fits do not."""
    with tracekit.pymc_sampler(target, resume=True, commit_interval=0.1):
        return MODELS["varying intercept"]().fit(draws=20_000, tune=300, chains=2)


def test_a_fit_that_is_killed_resumes_with_the_draws_of_an_unbroken_one(tmp_path):
    target = tmp_path / "run.zarr"
    code = f"import test_bambi; test_bambi.long_fit({str(target)!r})"
    kill_once(lambda: max(committed(target)) > 0, sys.executable, "-c", code)
    killed = tracekit.open(target)
    assert killed.status == "running"
    assert 0 < sum(killed.chain_draws) < 40_000

    resumed = long_fit(target)
    with tracekit.pymc_sampler(tmp_path / "unbroken.zarr", seed=killed.settings["seed"]):
        unbroken = MODELS["varying intercept"]().fit(draws=20_000, tune=300, chains=2)
    assert tracekit.open(target).attrs["created_at"] == killed.attrs["created_at"]
    assert_same_bits(group_of(resumed, "posterior"), group_of(unbroken, "posterior"))


def test_the_page_on_bambi_and_marketing_runs(tmp_path):
    blocks = blocks_of(ROOT / "docs/other-tools.md", "python")
    code = "\n".join(block for block in blocks if "pymc_sampler(" in block)
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, env=environment(), capture_output=True
    )
    assert done.returncode == 0, done.stderr
    assert {path.name for path in Path(tmp_path).glob("*.zarr")} >= {"scores.zarr", "sales.zarr"}


def test_the_analyses_take_a_bambi_model_and_the_result_of_its_fit(tmp_path):
    model = MODELS["varying intercept"]()
    with tracekit.pymc_sampler(tmp_path / "fit.zarr") as traces:
        result = model.fit(**FIT)
    ours = tracekit.log_likelihood(result, model, progress=False).log_likelihood["score"]
    model.compute_log_likelihood(result)
    np.testing.assert_allclose(ours, group_of(result, "log_likelihood")["score"], rtol=1e-8)
    elpds = [tracekit.loo(fit, model, progress=False).elpd for fit in (result, traces[0])]
    assert elpds[0] == pytest.approx(elpds[1], abs=0.01)
    prior = tracekit.prior_predictive(tmp_path / "prior.zarr", model, draws=20, progress=False)
    assert prior["prior_predictive"]["score"].shape == (1, 20, 120)
