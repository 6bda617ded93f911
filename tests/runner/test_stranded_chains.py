"""With default settings every chain reaches the posterior, from however steep a start."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import stats

import hard_posteriors
import tracekit
from correctness import errors_from, make_reference, stranded_chains
from tracekit.cli import main

needs_data = pytest.mark.skipif(
    not hard_posteriors.FOLDER, reason="TRACEKIT_HARD_POSTERIORS is not set"
)

RNG = np.random.default_rng(0)
COVARIATES = np.column_stack([np.ones(100), RNG.normal(20, 5, 100), 3 * RNG.normal(size=100)])
COEFFICIENTS = np.array([1, 0.1, 0.2])
COUNTS = RNG.poisson(np.exp(COVARIATES @ COEFFICIENTS))


def poisson_regression(covariates, counts):
    """At a random start the log density is as low as -1e30."""
    b = numpyro.sample("b", dist.Normal(0, 5).expand([3]))
    numpyro.sample("counts", dist.Poisson(jnp.exp(covariates @ b)), obs=counts)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"adaptation": "fisher", "pool_adaptation": True},
    ],
    ids=str,
)
@pytest.mark.slow
def test_a_poisson_regression_on_raw_covariates(sample, options):
    long = {"chains": 24, "warmup": 300, "draws": 100}
    trace = sample(poisson_regression, COVARIATES, COUNTS, **long, **options)
    assert stranded_chains(trace) == []
    chain_means = trace.posterior["b"].mean("draw").values
    np.testing.assert_allclose(chain_means - COEFFICIENTS, 0, atol=0.25)


@pytest.mark.slow
def test_a_narrow_posterior_far_from_the_start(sample):
    def far(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("level", dist.Normal(0, 1e4)), 0.1), obs=y)

    trace = sample(far, np.array([3000.0]), chains=32, warmup=500, draws=100)
    np.testing.assert_allclose(trace.posterior["level"].mean("draw"), 3000, atol=0.1)


@pytest.mark.slow
def test_a_pooled_chain_leaves_a_start_that_is_too_stiff_for_the_shared_step(sample):
    y = np.linspace(-1, 1, 8)

    def non_centred():
        scale = numpyro.sample("scale", dist.HalfNormal())
        offset = numpyro.sample("offset", dist.Normal().expand([len(y)]))
        numpyro.sample("y", dist.Normal(scale * offset), obs=y)

    starts = [{"scale": scale, "offset": y / scale} for scale in [12.0] * 4 + [0.5] * 124]
    options = {"chains": len(starts), "warmup": 200, "pool_adaptation": True}
    trace = sample(non_centred, initial_values=starts, **options)
    assert stranded_chains(trace) == []
    assert trace.posterior["scale"].max() < 5
    assert len(np.unique(trace.sample_stats["step_size"])) == 1


@needs_data
@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "options"),
    [
        (hard_posteriors.GLMM_Poisson, {"precision": "float32"}),
        (hard_posteriors.GLMM_Poisson, {"adaptation": "fisher", "seed": 2}),
        (hard_posteriors.GLMM_Poisson, {"pool_adaptation": True}),
        (hard_posteriors.radon_mn_noise_scales, {}),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
@pytest.mark.filterwarnings("ignore::tracekit.TracekitWarning")
def test_no_chain_is_stranded_on_real_data(sample, model, options):
    data = hard_posteriors.data_of(model)
    trace = sample(model, model_kwargs=data, chains=16, warmup=1000, draws=200, **options)
    assert stranded_chains(trace) == []


@pytest.fixture(scope="module")
def centred_schools(sample):
    model = hard_posteriors.eight_schools
    options = {"chains": 256, "warmup": 1000, "draws": 1000, "reparameterize": False}
    with pytest.warns(tracekit.TracekitWarning, match="have not converged|E-BFMI"):
        return sample(model, model_kwargs=hard_posteriors.data_of(model), **options)


@needs_data
@pytest.mark.slow
def test_a_chain_that_ends_warmup_in_a_funnels_neck_can_move(centred_schools):
    """One chain in 70 ends there with steps much shorter than their average."""
    tau = centred_schools.posterior["tau"].values[:, :100]
    assert np.flatnonzero(np.ptp(tau, axis=1) == 0).tolist() == []


@needs_data
@pytest.mark.slow
def test_no_chain_stays_in_a_funnels_neck(centred_schools):
    assert stranded_chains(centred_schools) == []


@needs_data
@pytest.mark.slow
def test_the_commands_give_the_references_means_on_real_data(target, tmp_path, capsys):
    model, data = f"{hard_posteriors.__file__}:GLMM_Poisson", "GLMM_Poisson.data.json"
    assert main(["sample", model, str(target), "--data", f"{hard_posteriors.FOLDER}/{data}"]) == 0
    assert "Warmup learnt the centring of 'noise'" in capsys.readouterr().err
    assert main(["summary", str(target), "-o", str(tmp_path / "summary.csv")]) == 0
    table = pd.read_csv(tmp_path / "summary.csv", index_col=0)
    assert errors_from(make_reference(hard_posteriors.GLMM_Poisson), table).max() < 5


@needs_data
@pytest.mark.slow
def test_without_learnt_centring_the_command_warns_of_a_funnel_in_real_data(target, capsys):
    model = f"{hard_posteriors.__file__}:GLMM_Poisson"
    data = f"{hard_posteriors.FOLDER}/GLMM_Poisson.data.json"
    assert main(["sample", model, str(target), "--data", data, "--no-reparameterize"]) == 0
    assert "E-BFMI is below 0.3" in capsys.readouterr().err


@pytest.mark.slow
def test_no_orbit_closes_on_itself_and_the_draws_have_the_right_distribution(sample):
    """Ten normals get a step near 0.87, at which seven leapfrog steps are one whole turn."""

    def normals():
        numpyro.sample("x", dist.Normal().expand([10]))

    trace = sample(normals, chains=24, warmup=1000, draws=1000, adaptation="fisher")
    assert trace.sample_stats["tree_depth"].max() <= 4
    squared_lengths = (trace.posterior["x"].values[:, ::8] ** 2).sum(axis=-1)
    assert stats.kstest(squared_lengths.ravel(), stats.chi2(10).cdf).pvalue > 0.001


@pytest.mark.slow
def test_skewed_draws_have_the_right_moments_to_a_small_monte_carlo_error(sample):
    """A tree that is not reversible shows as a small bias where steps and depths vary most."""
    shapes = np.array([0.7, 2.0, 9.0])

    def gammas():
        x = numpyro.sample("x", dist.Gamma(shapes))
        numpyro.deterministic("squared_error", (x - shapes) ** 2)

    table = tracekit.summary(sample(gammas, chains=4, warmup=500, draws=100_000))
    assert (abs(table["mean"] - np.tile(shapes, 2)) < 4 * table["mcse_mean"]).all()
