"""A log likelihood from another model or other data than the fit's is refused."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import HMCECS, NUTS
from regression import OPTIONS, X, Y, model
from scipy import stats

import tracekit
from support import store_arrays


def variant(likelihood, *, has_sigma=True):
    def other(x, y=None):
        line = numpyro.sample("line", dist.Normal(0, 30).expand([2]))
        sigma = numpyro.sample("sigma", dist.HalfCauchy()) if has_sigma else 1.0
        with numpyro.plate("row", len(x)):
            numpyro.sample("y", likelihood(line[0] + line[1] * x, sigma), obs=y)

    return other


def with_data_inside(x, y):
    model(x, y + 1)


@pytest.mark.parametrize(
    "analysis", [tracekit.log_likelihood, pytest.param(tracekit.loo, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize(
    ("other", "data", "difference"),
    [
        (variant(dist.Normal, has_sigma=False), (X, Y), "it lacks the latent 'sigma'"),
        (variant(dist.Laplace), (X, Y), "the density of 'y' differs"),
        (model, (X, Y[::-1]), "the data in 'y' differ"),
        (model, (2 * X, Y), "the data in 'x' differ"),
        (with_data_inside, (X, Y), "the data observed at 'y' differ"),
    ],
    ids=["latent", "likelihood", "outcome", "covariate", "inside"],
)
def test_what_differs_from_the_fit_is_named(fitted, analysis, other, data, difference):
    with pytest.raises(tracekit.ModelError, match=difference):
        analysis(fitted, other, data)


def test_loo_also_names_what_differs_from_the_fit(fitted):
    with pytest.raises(tracekit.ModelError, match="the data in 'y' differ"):
        tracekit.loo(fitted, model, (X, Y[::-1]))


def test_the_fitted_likelihood_is_quiet_however_it_is_written(fitted):
    same = tracekit.loo(fitted, model, (X, Y))
    rewritten = tracekit.loo(fitted, variant(dist.Normal), model_kwargs={"y": Y, "x": X})
    assert rewritten.elpd == pytest.approx(same.elpd)


def test_held_out_data_in_a_named_group_are_quiet(fitted):
    trace = tracekit.log_likelihood(fitted, model, (X[:5] + 1, Y[:5]), group="held_out")
    assert trace.held_out["y"].shape == (2, 150, 5)
    lacking = variant(dist.Normal, has_sigma=False)
    with pytest.raises(tracekit.ModelError, match="lacks the latent 'sigma'"):
        tracekit.log_likelihood(fitted, lacking, (X[:5], Y[:5]), group="held_out")


def subsampled(y):
    level = numpyro.sample("level", dist.Normal())
    with numpyro.plate("row", len(y), subsample_size=10):
        numpyro.sample("y", dist.Normal(level), obs=numpyro.subsample(jnp.asarray(y), 0))


def test_a_subsampled_plate_gives_every_row(target):
    y, level = np.linspace(-1, 1, 60), np.linspace(-1, 1, 8).reshape(2, 4)
    trace = tracekit.log_likelihood(store_arrays(target, {"level": level}), subsampled, (y,))
    np.testing.assert_allclose(trace.log_likelihood["y"], stats.norm.logpdf(y, level[..., None]))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The chains have not converged")
def test_every_analysis_of_a_run_with_subsampling_has_every_row(target):
    y = np.linspace(-1, 1, 60)
    kernel = HMCECS(NUTS(subsampled), num_blocks=2)
    trace = tracekit.sample(kernel, target, (y,), log_likelihood=True, **OPTIONS)
    expected = stats.norm.logpdf(y, trace.posterior["level"].values[..., None])
    np.testing.assert_allclose(trace.log_likelihood["y"], expected)
    again = tracekit.log_likelihood(trace, subsampled, (y,), group="again")
    np.testing.assert_allclose(again["again"]["y"], expected)
    assert tracekit.loo(trace, subsampled, (y,)).n_data_points == 60
    predicted = tracekit.posterior_predictive(trace, subsampled, (y,)).posterior_predictive
    assert predicted["y"].shape == expected.shape


def test_a_log_likelihood_that_the_run_stored_for_other_sites_is_not_replaced(target):
    level = np.linspace(-1, 1, 8).reshape(2, 4)
    trace = store_arrays(target, {"level": level}, groups={"log_likelihood": {"other": level}})
    with pytest.raises(tracekit.InputError, match="The run itself stores"):
        tracekit.log_likelihood(trace, subsampled, (np.zeros(60),))
