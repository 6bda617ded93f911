"""Sampling with learnt centring: it is efficient, and users see only the model that they wrote."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import NUTS
from scipy import stats

import hierarchies
import tracekit
from efficiency import measure
from support import assert_same_bits

ERRORS, Y = np.array([0.05, 1, 5]), np.array([1.0, -1.0, 4.0])


def groups():
    tau = numpyro.sample("tau", dist.HalfNormal())
    spread = numpyro.sample("spread", dist.HalfNormal(tau))
    effect = numpyro.sample("effect", dist.Normal(0.5, spread).expand([3]))
    numpyro.deterministic("double", 2 * effect)
    numpyro.sample("y", dist.Normal(effect, ERRORS), obs=Y)


def test_values_and_lp_are_those_of_the_model_as_written(sample, capsys):
    trace = sample(groups, warmup=100, save_warmup=True, precision="float64", progress=True)
    assert trace.settings["reparameterize"] == "auto"
    assert trace.settings["reparameterized"] == ["spread", "effect"]
    assert "Warmup learnt the centring of 'spread', 'effect'." in capsys.readouterr().err
    for prefix in ("warmup_", ""):
        draws = trace[f"{prefix}posterior"]
        assert list(draws) == ["tau", "spread", "effect", "double"]
        tau, spread, effect = (draws[name].values for name in ("tau", "spread", "effect"))
        lp = (
            stats.halfnorm.logpdf(tau)
            + stats.halfnorm.logpdf(spread, 0, tau)
            + np.log(tau * spread)
        )
        lp += stats.norm.logpdf(effect, 0.5, spread[..., None]).sum(axis=-1)
        lp += stats.norm.logpdf(Y, effect, ERRORS).sum(axis=-1)
        np.testing.assert_allclose(trace[f"{prefix}sample_stats"]["lp"], lp, rtol=1e-8, atol=1e-8)
        np.testing.assert_array_equal(draws["double"], 2 * effect)


@pytest.mark.slow
def test_initial_values_are_those_of_the_model_as_written(sample):
    start = {"tau": 2.0, "spread": 0.3, "effect": [1.0, -0.5, 0.7]}
    options = {"step_size": 1e-6, "max_tree_depth": 1, "save_warmup": True}
    first = sample(groups, initial_values=start, **options).warmup_posterior.isel(chain=0, draw=0)
    for name, value in start.items():
        np.testing.assert_allclose(first[name], value, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "options"),
    [
        (groups, {"reparameterize": False}),
        (groups, {"adaptation": "stan"}),
        (groups, {"inverse_mass_matrix": np.ones(5)}),
        (NUTS(groups), {}),
    ],
)
def test_it_is_off_where_the_coordinates_must_be_the_models_own(sample, model, options):
    trace = sample(model, chains=1, **options)
    assert (trace.settings["reparameterize"], trace.settings["reparameterized"]) == (False, [])
    assert (trace.sample_stats["energy"] >= -trace.sample_stats["lp"]).all()


def test_another_value_is_refused(sample):
    with pytest.raises(tracekit.InputError, match="must be 'auto' or False, not 'yes'"):
        sample(groups, reparameterize="yes")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::tracekit.TracekitWarning")
def test_a_resumed_run_keeps_its_choice(tmp_path):
    def run(name, draws, **options):
        options |= {"warmup": 40, "chains": 1, "resume": True, "progress": False}
        return tracekit.sample(groups, tmp_path / name, draws=draws, **options)

    run("written.zarr", 10, reparameterize=False)
    whole = run("whole.zarr", 20, reparameterize=False)
    assert_same_bits(run("written.zarr", 20).posterior, whole.posterior)
    run("learnt.zarr", 10)
    with pytest.raises(tracekit.ResumeError, match=r"reparameterized was \['spread', 'effect'\]"):
        run("learnt.zarr", 20, reparameterize=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "options"),
    [
        (hierarchies.funnel_10, {}),
        (hierarchies.funnel_t_50, {}),
        (hierarchies.funnel_10, {"pool_adaptation": True}),
    ],
)
def test_a_funnel_is_cheap_and_has_the_right_marginal(sample, model, options):
    trace = sample(model, warmup=1000, draws=1000, chains=4, save_warmup=True, **options)
    table = tracekit.summary(trace)
    steps = trace.sample_stats["n_steps"].sum() + trace.warmup_sample_stats["n_steps"].sum()
    assert steps / table["ess_bulk"].min() < 100
    assert not trace.sample_stats["diverging"].any()
    row = table.loc["log_variance"]
    assert abs(row["mean"]) < 4.5 * row["mcse_mean"]
    assert abs(row["sd"] - 3) < 4.5 * row["mcse_sd"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::tracekit.TracekitWarning")
def test_it_beats_the_form_that_was_non_centred_by_hand():
    model = hierarchies.mixed
    ours, theirs = (
        measure(model, name, 1, precision="float32") for name in ("auto", "stan+noncentred")
    )
    assert ours["gradients_per_ess"] < theirs["gradients_per_ess"] / 3
