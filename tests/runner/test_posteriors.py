"""Posteriors that are known in closed form."""

import arviz as az
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints
from numpyro.infer import HMC, NUTS, BarkerMH, DiscreteHMCGibbs
from scipy import stats

Y = np.array([1.2, 0.4, 2.9, 1.7, 2.2])
LONG = {"draws": 2000, "warmup": 500}


def assert_moments(draws, mean, sd):
    draws = np.asarray(draws, float)
    for values, truth in ((draws, mean), ((draws - mean) ** 2, sd**2)):
        error = values.std() / np.sqrt(az.ess(values, method="mean"))
        assert abs(values.mean() - truth) < 4.5 * error
    assert az.ess(draws) > 100


def conjugate(y):
    mu = numpyro.sample("mu", dist.Normal(0, 2))
    rate = numpyro.sample("rate", dist.Gamma(2, 1))
    numpyro.sample("y", dist.Normal(mu, 1), obs=y)
    numpyro.sample("count", dist.Poisson(rate), obs=7)


def assert_conjugate(trace):
    precision = len(Y) + 1 / 4
    assert_moments(trace.posterior["mu"], Y.sum() / precision, precision**-0.5)
    assert_moments(trace.posterior["rate"], 9 / 2, 3 / 2)


@pytest.mark.parametrize(
    ("precision", "method"), [("float32", "sequential"), ("float64", "vectorized")]
)
def test_a_conjugate_model(sample, precision, method):
    trace = sample(conjugate, Y, precision=precision, chain_method=method, chains=3, **LONG)
    assert_conjugate(trace)
    assert trace.posterior["mu"].dtype == precision
    assert (trace.settings["precision"], trace.settings["chain_method"]) == (precision, method)
    assert len(set(trace.posterior["mu"].values[:, -1])) == 3
    assert jnp.zeros(1).dtype == "float32"  # the user's own setting is back
    mu, rate = (trace.posterior[name].values.astype(float) for name in ("mu", "rate"))
    density = stats.norm(0, 2).logpdf(mu) + stats.norm(mu[..., None]).logpdf(Y).sum(-1)
    density += stats.gamma(2).logpdf(rate) + stats.poisson(rate).logpmf(7) + np.log(rate)
    np.testing.assert_allclose(trace.sample_stats["lp"], density, rtol=1e-4)


@pytest.mark.parametrize(
    "make",
    [
        lambda: NUTS(conjugate, dense_mass=True, find_heuristic_step_size=True),
        lambda: HMC(conjugate, trajectory_length=1.5),
        lambda: BarkerMH(conjugate),
    ],
    ids=["NUTS", "HMC", "BarkerMH"],
)
@pytest.mark.slow
def test_a_ready_kernel_is_sampled_and_left_untouched(sample, make):
    kernel = make()
    before = dict(vars(kernel))
    trace = sample(kernel, Y, chain_method="vectorized", draws=4000, warmup=500)
    assert_conjugate(trace)
    assert vars(kernel) == before
    assert ("tree_depth" in trace.sample_stats) == isinstance(kernel, NUTS)


def test_a_kernel_built_from_a_potential(sample):
    kernel = NUTS(potential_fn=lambda z: jnp.sum((z["a"] - 3) ** 2) / 8)
    trace = sample(kernel, initial_values={"a": [0.0, 1.0]}, **LONG)
    assert_moments(trace.posterior["a"][..., 1], 3, 2)


def test_every_draw_obeys_a_bound_that_depends_on_another_parameter(sample):
    def triangle():
        a = numpyro.sample("a", dist.ImproperUniform(constraints.unit_interval, (), ()))
        numpyro.sample("b", dist.ImproperUniform(constraints.interval(0, 1 - a), (), ()))

    posterior = sample(triangle, precision="float64", **LONG).posterior
    assert (posterior["a"] + posterior["b"] < 1).all()
    for name in "ab":
        assert_moments(posterior[name], 1 / 3, 18**-0.5)


def mixture(infer=None):
    k = numpyro.sample("k", dist.Bernoulli(0.3), infer=infer)
    scale = numpyro.sample("scale", dist.Gamma(4, 2))
    x = numpyro.sample("x", dist.Normal(k, 1))
    numpyro.deterministic("shifted", x - k)
    numpyro.deterministic("double", 2 * scale)


@pytest.mark.slow
def test_the_ways_out_for_a_discrete_latent_work(sample):
    gibbs = sample(DiscreteHMCGibbs(NUTS(mixture)), **LONG).posterior
    assert_moments(gibbs["k"], 0.3, 0.21**0.5)
    np.testing.assert_allclose(gibbs["shifted"], gibbs["x"] - gibbs["k"], atol=1e-6)
    with pytest.warns(UserWarning, match="'shifted' depends on a site that is summed out"):
        summed = sample(mixture, {"enumerate": "parallel"}, **LONG).posterior
    assert list(summed.data_vars) == ["scale", "x", "double"]
    for posterior in (gibbs, summed):
        assert_moments(posterior["x"], 0.3, 1.21**0.5)
        assert_moments(posterior["double"], 4, 2)
