"""Models, data and settings as NumPyro's users have them."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.contrib.control_flow import scan
from numpyro.infer import init_to_median

import tracekit


def test_arrays_are_arguments_and_the_rest_is_static(sample):
    seen = []

    def model(size, columns, label, nothing=None):
        seen.append(isinstance(columns["z"], jax.core.Tracer))
        numpyro.sample(label, dist.Normal().expand([size]))
        numpyro.deterministic("order", jnp.concatenate(list(columns.values())))

    trace = sample(model, 3, {"z": np.ones(1), "a": np.zeros(1)}, model_kwargs={"label": "x"})
    assert seen[-1]
    assert trace.posterior["x"].shape == (2, 40, 3)
    assert trace.posterior["order"][0, 0].values.tolist() == [1, 0]


@pytest.mark.slow
def test_a_model_may_call_numpy_and_pandas_on_its_data(sample):
    def model(group, x, frame):
        with numpyro.plate("group", len(np.unique(group))):
            level = numpyro.sample("level", dist.Normal(0, 10))
        mean = level[group] + np.log(x)
        numpyro.sample("y", dist.Normal(mean, 0.05), obs=frame["y"].to_numpy())
        numpyro.sample("logged", dist.Normal(), obs=jnp.log(x))
        numpyro.sample("residual", dist.Normal(0, 100), obs=level)

    frame = pd.DataFrame({"y": [1.0, 5.0, 1.0]})
    trace = sample(model, np.array([0, 1, 0]), np.ones(3), frame, warmup=150)
    np.testing.assert_allclose(trace.posterior["level"].mean(["chain", "draw"]), [1, 5], atol=0.1)
    observed = {name: v.values.tolist() for name, v in trace.observed_data.items()}
    assert observed == {"y": [1, 5, 1], "logged": [0, 0, 0]}


@pytest.mark.slow
def test_scan_params_and_reparameterisation(sample):
    @numpyro.handlers.reparam(config={"drift": numpyro.infer.reparam.LocScaleReparam()})
    def model(y):
        offset = numpyro.param("offset", lambda key: jax.random.normal(key))
        drift = numpyro.sample("drift", dist.Normal(1, 2))
        numpyro.deterministic("held", offset)

        def step(level, value):
            level = level + drift + numpyro.sample("jump", dist.HalfNormal())
            numpyro.sample("y", dist.Normal(level), obs=value)
            return level, numpyro.deterministic("level", level)

        scan(step, 0.0, y)

    trace = sample(model, np.arange(4.0))
    posterior = trace.posterior.load()
    assert (posterior["jump"] > 0).all()
    expected = np.cumsum(posterior["jump"].values + posterior["drift"].values[..., None], axis=-1)
    np.testing.assert_allclose(posterior["level"], expected, atol=1e-4)
    assert len(np.unique(posterior["held"])) == 1
    assert trace.observed_data["y"].values.tolist() == [0, 1, 2, 3]


def bounded():
    top = numpyro.sample("top", dist.LogNormal())
    numpyro.sample("under", dist.Uniform(0, top).expand([2]))
    numpyro.sample("free", dist.Normal(50, 1))


@pytest.mark.parametrize("method", ["sequential", "vectorized"])
@pytest.mark.slow
def test_initial_values_are_constrained_and_may_differ_by_chain(sample, method):
    still = {"warmup": 0, "draws": 1, "step_size": 1e-6, "max_tree_depth": 1}
    starts = [{"top": 10, "under": 7}, {"top": 0.5, "under": [0.1, 0.4]}]
    trace = sample(
        bounded, initial_values=starts, init_strategy=init_to_median, chain_method=method, **still
    )
    first = trace.posterior.isel(draw=0)
    np.testing.assert_allclose(first["under"], [[7, 7], [0.1, 0.4]], rtol=1e-3)
    np.testing.assert_allclose(first["free"], 50, atol=2)


@pytest.mark.slow
def test_nuts_settings_reach_the_sampler(sample):
    def correlated():
        numpyro.sample("x", dist.MultivariateNormal(0, jnp.array([[1, 0.999], [0.999, 1]])))

    options = {"warmup": 300, "draws": 100, "chains": 1}
    dense = sample(correlated, dense_mass=True, target_accept=0.99, **options).sample_stats
    assert dense["acceptance_rate"].mean() > 0.96
    assert dense["n_steps"].mean() < 40
    fixed = sample(
        correlated,
        max_tree_depth=(2, 3),
        step_size=2**-10,
        adapt_step_size=False,
        save_warmup=True,
        **options,
    )
    for stats, steps in ((fixed.warmup_sample_stats, 3), (fixed.sample_stats, 7)):
        assert (stats["step_size"] == 2**-10).all()
        assert stats["n_steps"].max() == steps
        assert stats["reached_max_tree_depth"].mean() > 0.9


def test_dims_override_plates_and_unused_coords_are_reported(sample):
    def model():
        with numpyro.plate("i", 2):
            numpyro.sample("x", dist.Normal().expand([3]).to_event(1))
            numpyro.sample("w", dist.Normal())

    with pytest.warns(tracekit.TracekitWarning, match="'regoin'.*Did you mean 'region'"):
        trace = sample(model, dims={"x": [None, "k"], "w": "region"}, coords={"regoin": [1, 2]})
    assert [v.dims[2:] for v in trace.posterior.values()] == [("i", "k"), ("region",)]


@pytest.mark.slow
def test_var_names_spares_the_memory_of_a_huge_deterministic(sample):
    def model():
        x = numpyro.sample("x", dist.Normal().expand([4000]))
        numpyro.deterministic("huge", x[:, None] * x)

    options = {"memory_budget": "32MiB", "max_tree_depth": 2}
    with pytest.raises(tracekit.BudgetError):
        sample(model, **options)
    assert sample(model, var_names="x", **options).draws == 40


@pytest.mark.slow
def test_one_scalar_for_100_000_draws_makes_few_files(target):
    def model():
        numpyro.sample("x", dist.Normal())

    trace = tracekit.sample(model, target, draws=100_000, chains=1, progress=False)
    assert trace.posterior["x"][0, -20_000:].std() == pytest.approx(1, abs=0.05)
    assert sum(path.is_file() for path in target.rglob("*")) < 50
