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
from tracekit.models.frontends import load_model
from tracekit.models.interface import Call
from tracekit.samplers.adaptation.metric import estimate_low_rank, initial_metric
from tracekit.samplers.adaptation.warmup import swaps
from tracekit.samplers.choices import choose_settings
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


@settings(max_examples=10)
@given(st.integers(0, 999))
def test_in_float32_a_few_draws_of_a_normal_whiten_it(seed):
    _, root = covariance(12, seed)
    white = np.random.default_rng(seed).normal(size=(60, 12))
    samples = jnp.asarray(np.stack([white @ root.T, white @ np.linalg.inv(root)], 1), "float32")
    metric = estimate_low_rank(samples, jnp.ones(60, bool), initial_metric(samples[0, 1], 12))
    moves = np.stack([metric.displacement(column) for column in jnp.eye(12)], axis=1)
    assert np.linalg.cond(np.linalg.solve(root, moves)) < 2
    gradient = samples[0, 1]
    back = metric.restore_gradient(metric.whiten_gradient(gradient))
    np.testing.assert_allclose(metric.whiten_gradient(back - gradient), 0, atol=0.01)


def test_draws_that_never_moved_leave_the_metric_as_it_was():
    before = initial_metric(jnp.arange(4.0), 4)
    for counted in (True, False):
        after = estimate_low_rank(jnp.ones((20, 2, 4)), jnp.full(20, counted), before)
        np.testing.assert_array_equal(
            after.displacement(jnp.ones(4)), before.displacement(jnp.ones(4))
        )


@pytest.mark.parametrize(
    ("size", "options"),
    [
        (20, {}),
        pytest.param(300, {"precision": "float64", "chains": 3}, marks=pytest.mark.slow),
        pytest.param(20, {"pool_adaptation": True, "chains": 8}, marks=pytest.mark.slow),
    ],
)
def test_the_default_samples_a_correlated_normal_in_short_trees(sample, size, options):
    trace = sample(
        correlated,
        np.linalg.inv(covariance(size)[1]),
        warmup=600 if size < 300 else 1000,
        draws=500,
        **options,
    )
    assert trace.settings["adaptation"] == "low_rank"
    steps = trace.sample_stats["n_steps"]
    # With more parameters than draws kept, rounding decides whether the odd chain needs more.
    assert (steps.mean() if size < 300 else steps.mean("draw").median()) < 32
    table = tracekit.summary(trace, "white")
    assert (abs(table["mean"]) < 4.5 * table["mcse_mean"]).all()
    assert (abs(table["sd"] - 1) < 4.5 * table["mcse_sd"]).all()
    steps = np.unique(trace.sample_stats["step_size"])
    assert len(steps) == (1 if "pool_adaptation" in options else trace.chains)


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
    assert chosen() == chosen(500) == "low_rank"
    assert chosen(501) == chosen(warmup=100) == "fisher"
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
