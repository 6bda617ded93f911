"""Predictions from a PyMC model whose data, labels or terms call for care."""

import numpy as np
import pytest

import tracekit

pm = pytest.importorskip("pymc")
pytestmark = pytest.mark.filterwarnings("error::tracekit.TracekitWarning")

SALES = {"a": 10.0, "b": 20.0, "c": 30.0}


def shops():
    with pm.Model(coords={"shop": list(SALES), "row": range(3)}) as model:
        shop = pm.Data("shop_of_row", np.arange(3), dims="row")
        level = pm.Normal("level", 0, 100, dims="shop")
        pm.Normal("y", level[shop], 0.1, observed=list(SALES.values()), dims="row")
    return model


def with_shops(names, rows=None):
    rows = np.arange(len(names)) if rows is None else np.array(rows)
    with shops() as model:
        model.set_dim("shop", len(names), names)
        pm.set_data({"shop_of_row": rows}, coords={"row": range(len(rows))})
    return model


@pytest.fixture(scope="module")
def fit(tmp_path_factory):
    target = tmp_path_factory.mktemp("shops") / "run.zarr"
    return tracekit.sample(shops(), target, draws=200, warmup=200, chains=2, progress=False)


def predicted(fit, model):
    return tracekit.posterior_predictive(fit, model).posterior_predictive["y"]


@pytest.mark.parametrize("names", [["c", "a", "b"], ["c", "a"], ["a", "b", "c"]], ids="".join)
def test_a_latents_draws_follow_their_labels(fit, names):
    found = predicted(fit, with_shops(names)).mean(["chain", "draw"])
    np.testing.assert_allclose(found, [SALES[name] for name in names], atol=0.1)


def test_labels_that_the_fit_did_not_have_are_refused(fit):
    with pytest.raises(tracekit.ModelError, match="'level' has no draws for 'd' of 'shop'"):
        predicted(fit, with_shops(["a", "d", "c"]))


def test_an_index_past_the_end_is_named(fit, target):
    model = with_shops(list(SALES), rows=[1, 3, 1])
    message = r"index 3 from 'shop_of_row', in row 1 .* out of bounds .* size 3"
    with pytest.raises(tracekit.ModelError, match=message):
        predicted(fit, model)
    with pytest.raises(tracekit.ModelError, match=message):
        tracekit.sample(model, target)
    for consecutive in ([1, 2, 3], [2, 3]):  # PyTensor may turn these into a slice
        with pytest.raises(tracekit.ModelError, match=r"index 3 from .* out of bounds"):
            predicted(fit, with_shops(list(SALES), rows=consecutive))


def test_a_potential_is_reported(fit):
    with shops() as model:
        pm.Potential("penalty", -model["level"].sum())
    with pytest.raises(tracekit.TracekitWarning, match="ignore the Potential 'penalty'"):
        predicted(fit, model)


def test_the_seed_alone_decides_the_draws(fit):
    def drawn(**options):
        trace = tracekit.posterior_predictive(fit, shops(), **options)
        return trace.posterior_predictive["y"].values

    first = drawn(seed=1)
    np.testing.assert_array_equal(drawn(seed=1, memory_budget="16MiB"), first)
    assert not (drawn(seed=2) == first).any()
    errors = first - fit.posterior["level"].values
    assert abs(np.corrcoef(errors[0].ravel(), errors[1].ravel())[0, 1]) < 0.15
    assert abs(np.corrcoef(errors[:, 1:].ravel(), errors[:, :-1].ravel())[0, 1]) < 0.15


def test_another_likelihood_or_other_data_are_refused(fit):
    with pm.Model(coords={"shop": list(SALES), "row": range(3)}) as other:
        level = pm.Normal("level", 0, 100, dims="shop")
        pm.Laplace("y", level, 0.1, observed=list(SALES.values()), dims="row")
    tracekit.log_likelihood(fit, shops())
    with pytest.raises(tracekit.ModelError, match="the density of 'y' differs"):
        tracekit.log_likelihood(fit, other)
    with pytest.raises(tracekit.ModelError, match="the data in 'shop_of_row' differ"):
        tracekit.log_likelihood(fit, with_shops(list(SALES), rows=[0, 0, 1]))
