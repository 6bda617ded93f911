"""Predictions for groups that the fit did not have."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import tracekit
from support import store_arrays

SHOPS = {"shop": ["b", "new", "a"]}


@pytest.fixture
def trace(target):
    mean = np.random.default_rng(0).normal(10, 3, (2, 1500))
    effect = mean[..., None] + [-5.0, 5.0]
    posterior = {"mean": mean, "effect": effect, "slope": -effect}
    dims = {"effect": ["shop"], "slope": ["shop"]}
    return store_arrays(target, posterior, {"shop": ["a", "b"]}, dims)


def shops(count):
    mean = numpyro.sample("mean", dist.Normal())
    with numpyro.plate("shop", count):
        effect = numpyro.sample("effect", dist.Normal(mean, 2))
    slope = numpyro.sample("slope", dist.Normal(-effect, 0.5).to_event(1))
    numpyro.sample("y", dist.Normal(effect + slope))


def predict(trace, model, **options):
    options = {"coords": SHOPS, "var_names": ["effect", "slope"], "progress": False, **options}
    return tracekit.posterior_predictive(trace, model, (3,), **options).posterior_predictive


def test_old_groups_keep_their_draws_and_a_new_one_is_drawn_given_the_rest(trace):
    drawn = predict(trace, shops, new_groups=True).load()
    for name in ("effect", "slope"):
        np.testing.assert_array_equal(drawn[name].sel(shop=["a", "b"]), trace.posterior[name])
    new = drawn.sel(shop="new")
    for residual, sd in ((new.effect - trace.posterior["mean"], 2), (new.slope + new.effect, 0.5)):
        assert abs(residual.mean()) < 0.08 * sd
        assert residual.std() == pytest.approx(sd, rel=0.06)


def test_a_new_label_is_refused_unless_new_groups_are_asked_for(trace):
    with (
        pytest.warns(match="no draws for 'new'"),
        pytest.raises(tracekit.ModelError, match="new_g"),
    ):
        predict(trace, shops)


@pytest.mark.parametrize(
    "prior",
    [
        lambda count: dist.ZeroSumNormal(1.0, (count,)),
        lambda count: dist.GaussianRandomWalk(1.0, count),
        lambda count: dist.ImproperUniform(dist.constraints.real, (count,), ()),
    ],
)
def test_groups_that_are_not_independent_draws_are_refused(trace, prior):
    def model(count):
        numpyro.sample("effect", prior(count))

    with pytest.raises(tracekit.ModelError, match="cannot be drawn for 'effect'"):
        predict(trace, model, new_groups=True, var_names="effect")
