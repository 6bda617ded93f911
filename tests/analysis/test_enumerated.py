"""Log likelihoods and predictions with discrete sites summed out, against sums over every case."""

import itertools

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from scipy.special import logsumexp
from scipy.stats import norm

import tracekit
from support import store_arrays

pytest.importorskip("funsor")
SUMMED = {"enumerate": "parallel"}  # NumPyro writes to this, so each site takes a copy.
QUIET = {"progress": False}
Y = np.array([-0.3, 2.4, 1.1, 60.0])
TABLE = np.array([[0.1, 1.9, 0.8], [-0.4, 2.2, 1.5]])
STAY = jnp.array([[0.9, 0.1], [0.2, 0.8]])


def gap():
    return numpyro.sample("gap", dist.Normal(2, 1))


def mixture(y=None):
    size = gap()
    with numpyro.plate("row", 4):
        z = numpyro.sample("z", dist.Bernoulli(0.3), infer=dict(SUMMED))
        numpyro.sample("y", dist.Normal(size * z), obs=y)


def change_point(y=None):
    size, z = gap(), numpyro.sample("z", dist.Categorical(jnp.ones(3) / 3), infer=dict(SUMMED))
    with numpyro.plate("row", 4):
        numpyro.sample("y", dist.Normal(size * (jnp.arange(4) > z)), obs=y)


def classes(y=None):
    size = gap()
    with numpyro.plate("person", 3):
        z = numpyro.sample("z", dist.Bernoulli(0.3), infer=dict(SUMMED))
        with numpyro.plate("item", 2):
            numpyro.sample("y", dist.Normal(size * z), obs=y)


def two_levels(y=None):
    size, kind = gap(), numpyro.sample("kind", dist.Bernoulli(0.5), infer=dict(SUMMED))
    with numpyro.plate("row", 4):
        z = numpyro.sample("z", dist.Bernoulli(0.1 + 0.7 * kind), infer=dict(SUMMED))
        numpyro.sample("y", dist.Normal(size * z), obs=y)


def hidden_markov(y=None):
    size = gap()

    def step(state, y):
        state = numpyro.sample("z", dist.Categorical(STAY[state]), infer=dict(SUMMED))
        numpyro.sample("y", dist.Normal(size * state), obs=y)
        return state, None

    scan(step, 0, y, length=4)


def cases(model):
    """Yield the log prior of each value of the discrete sites, that value, and y's mean in gaps."""
    if model is change_point:
        yield from ((-np.log(3), (z,), np.arange(4) > z) for z in range(3))
        return
    for z in map(np.array, itertools.product([0, 1], repeat=3 if model is classes else 4)):
        prior = np.where(z, 0.3, 0.7).prod()
        if model is two_levels:
            prior = (np.where(z, 0.1, 0.9).prod() + np.where(z, 0.8, 0.2).prod()) / 2
        if model is hidden_markov:
            prior = np.asarray(STAY)[[0, *z[:-1]], z].prod()
        yield np.log(prior), tuple(z), z


def joint(model, y, size):
    """Return the log prior of each case, and the log likelihood of each observation in it."""
    priors, _, means = zip(*cases(model), strict=True)
    return np.array(priors), np.array([norm.logpdf(y, size * mean).ravel() for mean in means])


DATA = {mixture: Y, change_point: Y, classes: TABLE, two_levels: Y, hidden_markov: Y}
each_model = pytest.mark.parametrize("model", DATA, ids=lambda model: model.__name__)


@each_model
def test_the_log_likelihood_is_of_each_observation_given_the_others(target, model):
    sizes, y = np.array([[0.5, 2.0, 58.0]]), DATA[model]
    trace = tracekit.log_likelihood(store_arrays(target, {"gap": sizes}), model, (y,), **QUIET)
    for size, found in zip(sizes[0], trace.log_likelihood["y"].values[0], strict=True):
        priors, terms = joint(model, y, size)
        total = (priors + terms.sum(1))[:, None]
        expected = logsumexp(total) - logsumexp(total - terms, axis=0)
        np.testing.assert_allclose(found, expected.reshape(y.shape), rtol=1e-6, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("model", [mixture, change_point, classes, two_levels])
def test_sites_are_drawn_from_their_joint_distribution_given_the_data(target, model):
    y = np.minimum(DATA[model], 1.5)
    trace = store_arrays(target, {"gap": np.full((1, 4000), 1.5)})
    tracekit.posterior_predictive(trace, model, (y,), infer_discrete=True, **QUIET)
    drawn = trace.posterior_predictive["z"].values.reshape(4000, -1)
    priors, terms = joint(model, y, 1.5)
    exact = np.exp(priors + terms.sum(1) - logsumexp(priors + terms.sum(1)))
    found = [(drawn == z).all(axis=1).mean() for _, z, _ in cases(model)]
    assert (np.abs(found - exact) <= 4.5 * np.sqrt(exact / 4000) + 1 / 4000).all()


def test_predictions_keep_a_shared_site_as_learnt_and_draw_an_observations_own_afresh(target):
    trace, y = store_arrays(target, {"gap": np.full((1, 2000), 9.0)}), np.array([0.0, 0, 9, 9])

    def means(model, *data):
        tracekit.posterior_predictive(trace, model, data, **QUIET)
        return trace.posterior_predictive["y"].mean(["chain", "draw"]).values

    np.testing.assert_allclose(means(change_point, y), y, atol=0.1)
    np.testing.assert_allclose(means(mixture, y), 0.3 * 9, atol=0.4)
    with pytest.warns(tracekit.TracekitWarning, match="'z' is summed out.*from its prior"):
        np.testing.assert_allclose(means(change_point), [0, 3, 6, 9], atol=0.4)
    with pytest.raises(tracekit.ModelError, match="given the observations"):
        tracekit.posterior_predictive(trace, mixture, infer_discrete=True)
    with pytest.raises(tracekit.ModelError, match="'z', is in a scan"):
        tracekit.posterior_predictive(trace, hidden_markov, (y,), infer_discrete=True)


def test_impossible_and_masked_observations_are_exact(target):
    def inflated(y):
        rate = jnp.exp(gap())
        with numpyro.plate("row", 3):
            z = numpyro.sample("z", dist.Bernoulli(0.3), infer=dict(SUMMED))
            numpyro.factor("only_zeros", jnp.where((z == 0) & (y > 0), -jnp.inf, 0.0))
            counts = dist.Poisson(jnp.where(z, rate, 1e-300)).mask(np.array([True, True, False]))
            numpyro.sample("y", counts, obs=y)

    trace = store_arrays(target, {"gap": np.zeros((1, 2))})
    tracekit.log_likelihood(trace, inflated, (np.array([0, 2, 1]),), **QUIET)
    found = trace.log_likelihood["y"].values[0, 0]
    np.testing.assert_allclose(found, [np.log(0.7 + 0.3 / np.e), -1 - np.log(2), 0], rtol=1e-6)


def test_only_a_prior_that_depends_on_a_summed_site_is_refused(target):
    def model():
        z = numpyro.sample("z", dist.Bernoulli(0.3), infer=dict(SUMMED))
        numpyro.sample("x", dist.Normal(gap() * z))

    trace = store_arrays(target, {"gap": np.ones((1, 2)), "x": np.ones((1, 2))})
    with pytest.raises(tracekit.ModelError, match="prior of 'x' depends"):
        tracekit.log_prior(trace, model, **QUIET)
    tracekit.log_prior(trace, model, var_names="gap", **QUIET)
    np.testing.assert_allclose(trace.log_prior["gap"], norm.logpdf(1, 2))


@pytest.mark.slow
@pytest.mark.both
def test_loo_of_a_fit_equals_that_of_the_mixture_written_as_one_distribution(target, tmp_path):
    def by_hand(y):
        parts = dist.Normal(gap() * jnp.arange(2))
        with numpyro.plate("row", 4):
            weights = dist.Categorical(jnp.array([0.7, 0.3]))
            numpyro.sample("y", dist.MixtureSameFamily(weights, parts), obs=y)

    y, options = np.minimum(Y, 1.5), {"draws": 300, "warmup": 200, "log_likelihood": True}
    trace = tracekit.sample(mixture, target, (y,), **options, **QUIET)
    plain = store_arrays(tmp_path / "plain.zarr", {"gap": trace.posterior["gap"].values})
    expected = tracekit.loo(plain, by_hand, (y,), **QUIET).elpd_i
    for result in (tracekit.loo(trace, **QUIET), tracekit.loo(trace, mixture, (y,), **QUIET)):
        np.testing.assert_allclose(result.elpd_i, expected, rtol=1e-4)
