"""PyMC models with discrete variables, against their exact posteriors."""

import itertools

import numpy as np
import pytest
from scipy import special, stats

import tracekit
from interruptions import assert_same_run, run_to_the_end, stop_at
from support import assert_same_bits

pytestmark = pytest.mark.slow

Y = np.array([-1.3, 0.2, 2.4, 1.9, 0.6, -0.4])


def assert_means(trace, exact):
    for name, truth in exact.items():
        found = tracekit.summary(trace, name, progress=False)
        errors = abs(found["mean"] - np.ravel(truth))
        assert (errors < 4.5 * found["mcse_mean"].fillna(0) + 2e-3).all(), (name, found, truth)
        assert not (found["ess_bulk"] < 200).any(), name


def expected(states, log_weights):
    return special.softmax(log_weights) @ np.asarray(states)


def sites_of(model):
    """Return the names of the sites that are summed out, and the colours of the others."""
    import jax

    from tracekit.models.arguments import Call
    from tracekit.models.frontends import load_model

    with jax.enable_x64(True):
        found = load_model(model, Call((), {}), sampled=True).discrete
    return [site.name for site in found._summed], {s.name: s.colours for s in found._stepped}


@pytest.mark.parametrize("name", ["change_point", pytest.param("mixture", marks=pytest.mark.both)])
def test_a_change_point_and_a_mixture_are_summed_out_and_stored(pm, target, name):
    from discrete_models import MODELS

    build, exact = MODELS[name]
    with build() as model, tracekit.pymc_sampler(target) as traces:
        result = pm.sample(random_seed=0, idata_kwargs={"log_likelihood": True})
    (site,), stepped = sites_of(model)
    assert (result.posterior[site].dtype, stepped) == ("int64", {})
    assert traces[0].verdict.ok, traces[0].verdict
    assert_means(traces[0], exact())
    theirs = pm.compute_log_likelihood(
        result.isel(draw=slice(5)), model=model, extend_inferencedata=False
    )
    for observed in theirs.data_vars:
        np.testing.assert_allclose(result.log_likelihood[observed][:, :5], theirs[observed])
    assert tracekit.posterior_predictive(traces[0], model, progress=False).posterior_predictive


def test_a_site_that_turns_a_rate_off_leaves_the_gradient_finite(pm, sample):
    seen = np.array([0, 0, 3, 1, 0, 2, 0, 0])
    with pm.Model() as model:
        present = pm.Bernoulli("present", 0.6, shape=len(seen))
        pm.Binomial("seen", 4, present * pm.Uniform("chance"), observed=seen)
    grid = np.linspace(0, 1, 2001)[1:-1]
    if_present = 0.6 * stats.binom.pmf(seen, 4, grid[:, None])
    either = if_present + 0.4 * (seen == 0)
    weights = np.log(either).sum(1)
    exact = {"chance": expected(grid, weights), "present": expected(if_present / either, weights)}
    assert sites_of(model) == (["present"], {})
    assert_means(trace := sample(model), exact)
    assert trace.verdict.ok, trace.verdict


def hidden_states(pm):
    """The neighbours of a chain of states share a term, beside a hierarchy that is centred."""
    with pm.Model() as model:
        states = pm.Bernoulli("states", 0.5, shape=len(Y))
        pm.Potential("sticky", (1.0 * pm.math.eq(states[1:], states[:-1])).sum())
        pm.Normal("y", pm.Normal("level") + 2 * states, 1, observed=Y)
        pm.Normal("effects", 0, pm.LogNormal("scale", 0, 1), shape=3)
        pm.Deterministic("count", states.sum())
    return model


@pytest.mark.parametrize("method", [pytest.param("parallel", marks=pytest.mark.both), "vectorized"])
def test_states_that_depend_on_their_neighbours_are_stepped_and_resume_exactly(
    pm, sample, monkeypatch, method
):
    model, states = hidden_states(pm), np.array([*itertools.product([0, 1], repeat=len(Y))])
    weights = stats.multivariate_normal(cov=np.eye(len(Y)) + 1).logpdf(Y - 2 * states)
    weights += (states[:, 1:] == states[:, :-1]).sum(1)
    levels = (Y - 2 * states).sum(1) / (len(Y) + 1)
    assert sites_of(model) == ([], {"states": 2})
    trace = sample(model, chain_method=method, warmup=300)
    assert_means(trace, {"states": expected(states, weights), "level": expected(levels, weights)})
    assert np.log(trace.posterior["scale"]).std() == pytest.approx(1, rel=0.08)
    assert list(trace.settings["reparameterized"]) == ["effects"]
    last = {name: each.values[0, -1] for name, each in trace.posterior.items()}
    point = {name: last[name] for name in ("states", "level", "effects")}
    density = model.compile_logp()(point | {"scale_log__": np.log(last["scale"])})
    assert trace.sample_stats["lp"][0, -1] == pytest.approx(density)

    stop_at(monkeypatch, 150, 320)
    with pytest.warns(tracekit.TracekitWarning):
        broken, stops = run_to_the_end(
            lambda name: sample(model, name, chain_method=method, warmup=300, draws=60), "broken"
        )
    assert stops >= 2
    assert_same_bits(broken.posterior, trace.posterior.isel(draw=slice(60)))


def test_switches_of_a_regression_are_stepped_one_by_one(pm, sample):
    design = np.random.default_rng(0).normal(size=(len(Y), 3))
    with pm.Model() as model:
        used = pm.Bernoulli("used", 0.5, shape=3)
        pm.Normal("y", design @ (used * pm.Normal("slopes", shape=3)), 1, observed=Y)
    states = np.array([*itertools.product([0, 1], repeat=3)])
    spreads = (np.eye(len(Y)) + design * each @ design.T for each in states)
    weights = [stats.multivariate_normal(cov=each).logpdf(Y) for each in spreads]
    assert sites_of(model) == ([], {"used": 3})
    assert_means(sample(model), {"used": expected(states, weights)})


@pytest.mark.filterwarnings("ignore:Data in")
def test_counts_without_a_bound_with_a_fixed_sum_and_with_missing_values(pm, sample):
    with pm.Model() as model:
        pm.Binomial("caught", pm.Poisson("animals", [20, 5000]), 0.3, observed=[9, 1400])
        split = pm.Multinomial("split", 10, [0.2, 0.3, 0.5])
        pm.Potential("tilt", np.log(4) * split[0])
        pm.Poisson("visits", pm.Gamma("rate", 2, 1), observed=np.ma.masked_less([3, -1, 7, -1], 0))
    exact = {"animals": [9 + 14, 1400 + 3500], "split": [5, 1.875, 3.125], "rate": 4}
    trace = sample(model, initial_values={"animals": [30, 4000]})
    assert_means(trace, exact | {"visits_unobserved": [4, 4]})
    assert trace.posterior["animals"][..., 1].std() == pytest.approx(3500**0.5, rel=0.06)
    assert (trace.posterior["split"].sum("split_dim_0") == 10).all()
    warm = sample(model, "warm", warm_start=trace, warmup=50)
    assert_means(warm, exact)


def test_a_model_with_no_continuous_variable_and_labels_that_depend_on_labels(pm, sample):
    table, means = np.array([[0.7, 0.2, 0.1], [0.1, 0.3, 0.6]]), np.array([-1.0, 0, 2])
    with pm.Model() as model:
        kind = pm.Bernoulli("kind", 0.4, shape=len(Y))
        label = pm.Categorical("label", pm.math.constant(table)[kind])
        pm.Normal("y", pm.math.constant(means)[label], 1, observed=Y)
    joint = np.array([[0.6], [0.4]]) * table * stats.norm.pdf(Y[:, None, None], means)
    joint /= joint.sum((1, 2), keepdims=True)
    assert sites_of(model) == (["kind"], {"label": 1})
    trace = sample(model)
    assert_means(trace, {"kind": joint[:, 1].sum(1), "label": joint.sum(1) @ [0, 1, 2]})
    sample(model, "parts", draws=100)
    assert_same_run(sample(model, "parts"), trace)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dense_mass": True}, "dense_mass.*no discrete variable such as 'states'"),
        ({"initial_values": {"states": 0.5}}, "whole numbers"),
    ],
)
def test_what_cannot_be_honoured_is_refused(pm, sample, options, message):
    with pytest.raises(tracekit.InputError, match=message):
        sample(hidden_states(pm), **options)
