"""`log_likelihood` and `posterior_predictive`, which add a group to a stored trace."""

import contextlib
import dataclasses
import itertools
import shutil

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr
from numpyro.contrib.control_flow import scan
from regression import X, Y, model, run

import tracekit
from support import SINKS, assert_same_bits, snapshot, store_arrays
from tracekit.trace import view_of


@pytest.fixture(params=["zarr", "hdf5", pytest.param("tensorstore", marks=pytest.mark.slow)])
def sink(request):
    """Every sink. The quick tests take one for each file format."""
    return request.param


def numpyro_log_likelihood(trace):
    with jax.enable_x64():
        latents = {name: trace.posterior[name].values for name in ("line", "sigma")}
        return numpyro.infer.log_likelihood(model, latents, X, Y, batch_ndims=2)["y"]


def assert_log_likelihood_is_numpyros(trace):
    """A log density near zero is a difference of terms near one, and keeps their rounding."""
    expected, rounding = numpyro_log_likelihood(trace), np.finfo(float).eps
    np.testing.assert_allclose(trace.log_likelihood["y"], expected, rtol=1e-12, atol=rounding)


@pytest.mark.slow
def test_the_log_likelihood_is_numpyros_on_every_sink(original, tmp_path, sink):
    copy = tmp_path / f"a{SINKS[sink]}"
    trace = tracekit.convert(original, copy, sink, progress=False)
    assert tracekit.log_likelihood(trace, model, (X, Y)) is trace
    assert list(trace.log_likelihood) == ["y"]
    assert_log_likelihood_is_numpyros(trace)
    assert trace.log_likelihood["y"].sel(row="r3").shape == (2, 150)
    assert_same_bits(original.posterior, trace.posterior)
    with view_of(trace).source.info.plain_reader(view_of(trace).source.target) as plain:
        xr.testing.assert_equal(plain["log_likelihood"].to_dataset(), trace.log_likelihood)
    assert tracekit.verify(copy, progress=False).status == "complete"


def test_a_log_likelihood_stored_by_sample_changes_no_draw_and_grows_on_resume(original, target):
    run(target, draws=60, log_likelihood=True)
    trace = run(target, log_likelihood=True, resume=True)
    assert_same_bits(original.posterior, trace.posterior)
    assert_log_likelihood_is_numpyros(trace)
    assert trace.log_likelihood["y"].dims == ("chain", "draw", "row")
    with pytest.raises(tracekit.ModelError, match="the data in 'y' differ"):
        tracekit.log_likelihood(trace, model, (X, Y + 1))
    tracekit.log_likelihood(trace, model, (X, Y + 1), group="held_out")
    assert trace.held_out["y"].mean() < trace.log_likelihood["y"].mean()


def test_a_run_with_an_added_group_is_extended_and_loo_notices(fitted, target):
    tracekit.log_likelihood(fitted, model, (X, Y))
    trace = run(target, draws=200, resume=True)
    assert (trace.draws, trace.log_likelihood.sizes["draw"]) == (200, 150)
    with pytest.raises(tracekit.InputError, match="150 draws of 'y' and the posterior 200"):
        tracekit.loo(trace)


def test_predictions_are_fresh_draws_and_do_not_depend_on_the_budget(fitted):
    def predict(*args, **options):
        trace = tracekit.posterior_predictive(fitted, model, args, **options)
        return trace.posterior_predictive["y"].load()

    first = predict(X, Y)
    noise = (first - fitted.posterior["mean"]) / fitted.posterior["sigma"]
    assert (noise.mean(), noise.std()) == pytest.approx((0, 1), abs=0.04)
    assert len(np.unique(noise)) == noise.size
    with pytest.raises(tracekit.BudgetError) as caught:
        predict(X, memory_budget="1MiB")
    xr.testing.assert_identical(predict(X, memory_budget=caught.value.smallest), first)
    assert not (predict(X, Y, seed=1) == first).any()


def test_new_data_get_their_own_shape_labels_and_group(fitted):
    options = {"group": "predictions", "var_names": ["y", "mean"], "coords": {"row": ["a", "b"]}}
    new = tracekit.posterior_predictive(fitted, model, (np.array([0.0, 9]),), **options).predictions
    np.testing.assert_allclose(new["mean"].sel(row="a"), fitted.posterior["line"][..., 0])
    other = tracekit.posterior_predictive(fitted, model, (X + 1,)).posterior_predictive
    assert other["row"].values.tolist() == list(range(30))
    assert fitted.groups[-2:] == ("predictions", "posterior_predictive")
    assert view_of(fitted).coords({"row": 2}) == {}


def test_data_without_a_plate_are_predicted_in_their_shape_for_uneven_chains(store, sink):
    def plain(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal()), 1e-3), obs=y)

    variables = [tracekit.Variable("mu", dtype="float32")]
    with tracekit.TraceWriter(
        store, tracekit.Schema(chains=2, draws=9, variables=variables), sink
    ) as w:
        w.append(posterior={"mu": np.arange(5)}, chain=0)
        w.append(posterior={"mu": np.arange(3)}, chain=1)
    trace = tracekit.posterior_predictive(w.finalize(), plain, (np.zeros(4),))
    assert (trace.status, trace.posterior_predictive["y"].shape) == ("stopped", (2, 3, 4))
    ahead = trace.select_chains([0]).posterior_predictive["y"][0]
    np.testing.assert_allclose(ahead, np.tile(np.arange(5), (4, 1)).T, atol=0.01)


def test_at_every_step_of_a_replacement_the_old_group_or_the_new_is_whole(store, sink):
    """The store is copied, as a kill would leave it, before each call that could change it."""

    def shifted(by):
        numpyro.sample("y", dist.Delta(numpyro.sample("mu", dist.Normal()) + by))

    def shifts(trace):
        return set(np.unique(trace.posterior_predictive["y"] - trace.posterior["mu"]))

    info, copies = tracekit.sinks()[sink].info, (store.with_stem(str(i)) for i in itertools.count())
    store_arrays(store, {"mu": np.arange(8.0).reshape(2, 4)}, sink=sink)
    taken = []

    class Copying:
        def __init__(self, *arguments):
            self.sink = info.open(*arguments)

        def __getattr__(self, name):
            if name in ("declare", "append", "commit", "finalize"):
                taken.append(copy := next(copies))
                (shutil.copytree if store.is_dir() else shutil.copy)(store, copy)
            return getattr(self.sink, name)

    spied = dataclasses.replace(info, open=Copying)
    tracekit.posterior_predictive(tracekit.open(store, spied), shifted, (1.0,))
    for copy in taken:
        assert tracekit.open(copy).groups == ("posterior",)
        with info.plain_reader(tracekit.Target(str(copy))) as plain:
            assert list(plain.children) == ["posterior"]
    taken.clear()
    before = tracekit.open(store)
    after = tracekit.posterior_predictive(tracekit.open(store, spied), shifted, (2.0,))
    seen = [shifts(tracekit.verify(copy, progress=False)) for copy in taken]
    assert [key for key, _ in itertools.groupby(seen)] == [{1}, {2}]
    assert view_of(after).manifest.layout.groups == ("posterior", "posterior_predictive")
    with pytest.raises(tracekit.TargetError, match="computed anew"):
        shifts(before)
    again = tracekit.posterior_predictive(taken[seen.index({2})], shifted, (3.0,))
    assert (shifts(again), len(view_of(again).manifest.layout.groups)) == ({3}, 2)


def test_an_error_in_the_model_leaves_the_store_as_it_was(store, sink):
    def failing(y):
        mu = numpyro.sample("mu", dist.Normal())
        mu = jax.pure_callback(lambda mu: [mu][int(mu) // 6], mu, mu)
        numpyro.sample("y", dist.Normal(mu), obs=y)

    trace = store_arrays(store, {"mu": np.arange(8, dtype="f4").reshape(2, 4)}, sink=sink)
    before = snapshot(store.parent)
    with pytest.raises(tracekit.ModelError, match="IndexError"):
        tracekit.log_likelihood(trace, failing, (0.0,))
    assert snapshot(store.parent) == before


@pytest.mark.parametrize("name", ["run.zarr", pytest.param("run.nc", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_a_group_is_added_on_s3(original, s3, name):
    url = f"{s3.prefix}/{name}"
    trace = tracekit.convert(original, url, storage_options=s3.options, progress=False)
    tracekit.log_likelihood(trace, model, (X, Y))
    trace = tracekit.open(url, storage_options=s3.options)
    assert_log_likelihood_is_numpyros(trace)


def test_mistakes_are_named_and_change_nothing(fitted, target):
    before = snapshot(target)
    for call, args, options, message in [
        (tracekit.log_likelihood, (X,), {}, "no draws of 'y'. Give the model its data"),
        (tracekit.log_likelihood, (X, Y), {"var_names": "Y"}, "Did you mean 'y'"),
        (tracekit.log_likelihood, (X, Y[:3]), {}, "regression.py, line|broadcast"),
        (tracekit.posterior_predictive, (X,), {"group": "log_likelihood"}, "cannot replace"),
        (tracekit.posterior_predictive, (X,), {"group": "observed_data"}, "the run's own"),
    ]:
        with pytest.raises(tracekit.TracekitError, match=message):
            call(fitted, model, args, **options)
    writing = view_of(fitted).source.info.open(view_of(fitted).source.target, True)
    with contextlib.closing(writing), pytest.raises(tracekit.TargetError, match="Another writer"):
        tracekit.log_likelihood(fitted, model, (X, Y))
    assert snapshot(target) == before


def test_a_latent_that_was_not_stored_is_never_taken_from_its_prior(target):
    with pytest.raises(tracekit.ModelError, match="no draws of 'sigma'"):
        tracekit.posterior_predictive(run(target, var_names=["line"]), model, (X,))


def test_predicting_a_series_from_its_observed_past_comes_with_a_warning(target):
    def walk(y):
        step = numpyro.sample("step", dist.HalfNormal())

        def one(last, observed):
            return numpyro.sample("y", dist.Normal(last, step), obs=observed), None

        scan(one, 0.0, y, length=3)

    trace = store_arrays(target, {"step": np.full((1, 5), 0.01, "f4")})
    with pytest.warns(tracekit.TracekitWarning, match="one step ahead"):
        tracekit.posterior_predictive(trace, walk, (np.array([5.0, 9, 1]),))
    assert trace.posterior_predictive["y"][0, 0].values == pytest.approx([0, 5, 9], abs=0.1)
    tracekit.posterior_predictive(trace, walk, (None,))
    assert trace.posterior_predictive["y"][0, 0].values == pytest.approx([0, 0, 0], abs=0.1)
