import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpyro.infer import NUTS

import tracekit
from hierarchies import funnel_10
from tracekit.models.arguments import Call
from tracekit.models.frontends import load_model
from tracekit.samplers.choices import choose_settings
from tracekit.samplers.nuts.low_rank import LowRank, estimate_low_rank
from tracekit.samplers.nuts.metric import Metric
from tracekit.samplers.nuts.warmup import _is_among, centring_updates, swaps
from tracekit.samplers.settings import Contents, Nuts, Request, Settings


def covariance(size, seed=0):
    """Scales over six orders of magnitude, and three strong correlations."""
    rng = np.random.default_rng(seed)
    directions = np.linalg.qr(rng.normal(size=(size, 3)))[0]
    root = np.eye(size) + directions * [29, 9, -0.97] @ directions.T
    root *= 10 ** rng.uniform(-3, 3, size)[:, None]
    return root @ root.T, root


def correlated(inverse_root):
    x = numpyro.sample("x", dist.ImproperUniform(dist.constraints.real, (), inverse_root.shape[:1]))
    numpyro.factor("normal", -jnp.sum(numpyro.deterministic("white", inverse_root @ x) ** 2) / 2)


def test_the_windows_swap_early_and_often_then_grow():
    assert swaps(1000) == [*range(10, 301, 10), 380, 500]
    assert swaps(10) == []
    assert centring_updates(1000) == [10, 25, 47, 80, 130, 205, 318, 500]


def metric_from(samples):
    spreads = samples.std(axis=0)
    diagonal = LowRank(
        np.sqrt(spreads[0] / spreads[1]), np.zeros((0, samples.shape[2])), np.ones(0)
    )
    return estimate_low_rank(samples, diagonal.scale, diagonal, max_rank=64)


def on_device(metric):
    return Metric(*map(jnp.asarray, metric))


def normal_samples(root, count, seed):
    white = np.random.default_rng(seed).normal(size=(count, len(root)))
    return np.stack([white @ root.T, white @ np.linalg.inv(root)], 1)


@settings(max_examples=10)
@given(st.integers(0, 999))
def test_in_float32_a_few_draws_of_a_normal_whiten_it(seed):
    _, root = covariance(12, seed)
    samples = normal_samples(root, 60, seed).astype("float32")
    metric = on_device(metric_from(samples.astype(float)))
    moves = np.stack([metric.displacement(column) for column in jnp.eye(12)], axis=1)
    assert np.linalg.cond(np.linalg.solve(root, moves)) < 2
    gradient = samples[0, 1]
    back = metric.restore_gradient(metric.whiten_gradient(gradient))
    np.testing.assert_allclose(metric.whiten_gradient(back - gradient), 0, atol=0.01)


@given(st.integers(0, 999))
def test_independent_parameters_that_are_not_normal_get_a_diagonal_metric(seed):
    """Fitted to all of these draws, dozens of directions would look stretched."""
    x = np.log(np.random.default_rng(seed).gamma(2, size=(128, 400)))
    assert metric_from(np.stack([x, np.exp(x) - 2], axis=1)).stretches.size == 0


@given(st.integers(0, 999))
def test_among_more_parameters_than_draws_a_stretched_direction_is_found(seed):
    long = np.full(400, 400**-0.5)
    metric = metric_from(normal_samples(np.eye(400) + 9 * np.outer(long, long), 128, seed))
    assert metric.stretches.size == 1
    assert np.linalg.norm(on_device(metric).displacement(long)) == pytest.approx(10, rel=0.25)


def test_directions_that_are_applied_in_blocks_all_count():
    rng = np.random.default_rng(0)
    rows, vector = np.linalg.qr(rng.normal(size=(300, 64)))[0].T, rng.normal(size=300)
    stretches = np.where(np.arange(64) < 17, 3.0, 1.0)
    found = Metric(*map(jnp.asarray, (np.ones(300), rows, stretches))).displacement(vector)
    np.testing.assert_allclose(found, vector + 2 * rows[:17].T @ rows[:17] @ vector, atol=1e-4)


@pytest.mark.parametrize("samples", [np.ones((0, 2, 4)), np.full((20, 2, 4), np.inf)])
def test_without_usable_draws_the_metric_stays_as_it_was(samples):
    before = LowRank(np.full(4, 2.0), np.eye(4)[:1], np.array([3.0]))
    assert estimate_low_rank(samples, np.ones(4), before, max_rank=4) is before


@pytest.mark.parametrize(
    ("size", "options"),
    [
        (20, {}),
        *(
            pytest.param(300, {"precision": "float64", "seed": seed}, marks=pytest.mark.slow)
            for seed in range(10)
        ),
        pytest.param(20, {"pool_adaptation": True, "chains": 8}, marks=pytest.mark.slow),
    ],
)
def test_the_default_samples_a_correlated_normal_in_short_trees(sample, size, options):
    trace = sample(correlated, np.linalg.inv(covariance(size)[1]), warmup=600, draws=500, **options)
    assert trace.settings["adaptation"] == "low_rank"
    assert trace.sample_stats["n_steps"].mean() < 32
    table = tracekit.summary(trace, "white")
    assert (abs(table["mean"]) < 4.5 * table["mcse_mean"]).all()
    # An sd that is low by chance has a low MCSE too, so it is judged on the log scale.
    assert (abs(np.log(table["sd"])) < 4.5 * table["mcse_sd"] / table["sd"]).all()
    assert table["sd"].mean() == pytest.approx(1, abs=0.25 / size**0.5)
    steps = np.unique(trace.sample_stats["step_size"])
    assert len(steps) == (1 if "pool_adaptation" in options else trace.chains)


@pytest.mark.slow
def test_a_large_model_gains_from_the_one_direction_that_its_data_pin_down(sample):
    def pinned_sum():
        x = numpyro.sample("x", dist.Normal().expand([3000]))
        numpyro.sample("total", dist.Normal(x.sum(), 0.5), obs=0.0)

    steps = {}
    for adaptation in ("auto", "fisher"):
        trace = sample(pinned_sum, warmup=400, chains=1, adaptation=adaptation, precision="float64")
        steps[adaptation] = trace.sample_stats["n_steps"].mean().item()
    assert steps["auto"] < steps["fisher"] / 3


@pytest.mark.slow
def test_on_a_funnel_the_default_is_no_worse_than_stans_warmup(sample):
    """A few stuck chains have most of the divergences, so this takes the typical chain's."""
    figures = {}
    for adaptation in ("auto", "stan"):
        trace = sample(
            funnel_10,
            chains=48,
            warmup=1000,
            draws=1000,
            adaptation=adaptation,
            reparameterize=False,
        )
        diverged = trace.sample_stats["diverging"].sum("draw")
        figures[adaptation] = np.median(diverged), trace.posterior["log_variance"].std().item()
    (divergences, spread), (theirs, their_spread) = figures.values()
    assert divergences <= theirs + 1
    assert spread >= 0.9 * their_spread


def chosen(size=3, model=None, nuts=None, **options):
    def normal():
        numpyro.sample("x", dist.Normal().expand([size]))

    given = {"draws": 9, "warmup": 1000, "chains": 4, "seed": 0, "thin": 1, "save_warmup": False}
    given |= {"adaptation": "auto", "chain_method": "auto", "precision": None, **options}
    model, contents = model(normal) if model else normal, Contents(None, {}, {}, {})
    request = Request(model, (), {}, None, Settings(**given), Nuts(**nuts or {}), contents)
    return choose_settings(load_model(model, Call((), {}), sampled=True), request).adaptation


def test_auto_goes_by_the_models_size_and_the_settings():
    assert chosen() == chosen(8192) == "low_rank"
    assert chosen(8193) == chosen(warmup=100) == "fisher"
    assert chosen(100, chains=512, chain_method="vectorized") == "fisher"
    assert chosen(model=NUTS) == chosen(nuts={"dense_mass": True}) == chosen(warmup=5) == "stan"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"adaptation": "fisher", "model": NUTS}, "With a ready kernel"),
        ({"adaptation": "low_rank", "nuts": {"dense_mass": True}}, "With 'dense_mass'"),
        ({"adaptation": "stan", "pool_adaptation": True}, "needs the adaptation"),
        ({"chain_method": "sequential", "pool_adaptation": True}, "advance together"),
        ({"adaptation": "lowrank"}, "Did you mean 'low_rank'"),
    ],
)
def test_settings_that_do_not_go_together_are_refused(options, message):
    with pytest.raises(tracekit.InputError, match=message):
        chosen(**options)


@pytest.mark.parametrize("warmup", [10, 150, 1000, 10**5])
def test_a_long_warmup_swaps_on_schedule_without_a_long_program(warmup):
    def is_due(done):
        return _is_among(done, swaps(warmup))

    assert np.flatnonzero(is_due(jnp.arange(warmup + 1))).tolist() == swaps(warmup)
    assert len(jax.make_jaxpr(is_due)(0).eqns) < 100
