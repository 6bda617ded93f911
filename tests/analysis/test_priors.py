"""`prior_predictive` and `log_prior`."""

import shutil

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr
from regression import X, Y, model, run
from scipy import stats

import tracekit
from support import add_with_xarray, snapshot, spy_sink, store_arrays
from tracekit.read.views.concatenating import concat
from tracekit.trace import view_of

pytestmark = pytest.mark.filterwarnings("ignore:Draws from the prior ignore the factor")


def simple(y=None, centre=5.0):
    mu = numpyro.sample("mu", dist.Normal(centre, 2))
    numpyro.deterministic("twice", 2 * mu)
    numpyro.sample("y", dist.Normal(mu, 0.01).expand([2]), obs=y)


def stored(target, **options):
    posterior = {"mu": np.arange(8, dtype="f4").reshape(2, 4)}
    return store_arrays(target, posterior, constants={"y": np.zeros(2)}, **options)


def test_the_prior_has_its_own_draws_in_arvizs_groups(store, sink):
    trace = tracekit.prior_predictive(stored(store, sink=sink), simple, (np.zeros(2),), draws=3000)
    with xr.open_datatree(store, engine="zarr" if store.is_dir() else "h5netcdf") as plain:
        for group in ("prior", "prior_predictive"):
            xr.testing.assert_equal(plain[group].to_dataset(), trace[group])
    assert (set(trace.prior), set(trace.prior_predictive)) == ({"mu", "twice"}, {"y"})
    mu, y = trace.prior["mu"].values, trace.prior_predictive["y"].values
    assert (mu.shape, y.shape, trace.chains, trace.draws) == ((1, 3000), (1, 3000, 2), 2, 4)
    assert stats.kstest(mu[0], stats.norm(5, 2).cdf).pvalue > 0.01
    assert stats.kstest((y - mu[..., None]).ravel(), stats.norm(0, 0.01).cdf).pvalue > 0.01
    table = tracekit.summary(trace.select_chains([1]).split_warmup(2), group="prior")
    assert table["mean"]["twice"] == pytest.approx(2 * mu.mean())
    tracekit.verify(store, progress=False)


def test_the_draws_depend_on_the_seed_and_not_on_the_budget_or_the_data(target):
    def draw(*arguments, **options):
        trace = tracekit.prior_predictive(target, simple, arguments, draws=50, **options)
        return trace.prior_predictive["y"].values

    stored(target)
    first = draw(np.zeros(2))
    np.testing.assert_array_equal(draw(None, memory_budget="4MiB", var_names="y"), first)
    assert not np.isin(draw(None, seed=1), first).any()


def test_both_groups_are_replaced_in_one_commit(target, tmp_path):
    copies = []

    def copy(*_):
        copies.append(shutil.copytree(target, tmp_path / f"{len(copies)}.zarr"))

    tracekit.prior_predictive(stored(target), simple, draws=5)
    spied = tracekit.open(target, spy_sink(declare=copy, commit=copy, finalize=copy))
    tracekit.prior_predictive(spied, simple, (None, 100.0), draws=7)
    seen = []
    for trace in map(tracekit.open, copies):
        mu, y = trace.prior["mu"], trace.prior_predictive["y"]
        np.testing.assert_allclose(y[..., 0], mu, atol=0.1)
        seen.append((mu.size, bool(mu.min() > 50)))
    assert list(dict.fromkeys(seen)) == [(5, False), (7, True)]
    again = tracekit.prior_predictive(copies[seen.index((7, True))], simple, draws=9)
    assert again.prior.sizes["draw"] == again.prior_predictive.sizes["draw"] == 9


def test_the_prior_has_the_runs_labels_and_survives_extending_and_copying(fitted, target, tmp_path):
    with pytest.warns(tracekit.TracekitWarning, match="ignore the factor 'penalty'"):
        expected = tracekit.prior_predictive(fitted, model, (X, Y), draws=20).prior.load()
    assert expected["mean"]["row"].values.tolist() == fitted.posterior["row"].values.tolist()
    longer = run(target, resume=True, draws=160)
    for trace in (
        longer,
        tracekit.convert(longer.select_chains([1]), tmp_path / "copy.nc", progress=False),
    ):
        xr.testing.assert_equal(trace.prior, expected)


def test_a_stopped_run_on_any_sink_gains_a_prior_and_goes_on(store, sink):
    def write(draws, **options):
        schema = tracekit.Schema(chains=1, draws=6, variables=[tracekit.Variable("mu")])
        with tracekit.TraceWriter(store, schema, sink, **options) as writer:
            writer.append(posterior={"mu": np.ones((1, draws))})
        return writer.finalize()

    expected = tracekit.prior_predictive(write(2), simple, draws=9).prior.load()
    assert write(4, resume=True).draws == 6
    xr.testing.assert_equal(tracekit.verify(store, progress=False).prior, expected)


def test_the_log_prior_is_on_each_sites_own_scale(fitted):
    view = tracekit.log_prior(fitted.select(draws=slice(10)), model, (X, Y))
    assert set(view.log_prior) == {"line", "sigma"}
    np.testing.assert_allclose(
        view.log_prior["line"], stats.norm(0, 3).logpdf(view.posterior["line"])
    )
    np.testing.assert_allclose(
        view.log_prior["sigma"], stats.halfnorm.logpdf(view.posterior["sigma"])
    )


def test_the_log_prior_of_another_model_is_refused(fitted):
    other = numpyro.handlers.scale(model, 2)
    with pytest.raises(tracekit.ModelError, match="the density of 'line' differs"):
        tracekit.log_prior(fitted, other, (X, Y))


def test_each_of_several_joined_traces_gets_predictions_of_its_own(tmp_path):
    parts = [stored(tmp_path / name) for name in ("a.zarr", "b.nc")]
    joined = tracekit.Trace(concat(*(view_of(part).source for part in parts)))  # with equal draws
    y = (
        tracekit.posterior_predictive(joined, simple, (np.zeros(2),))
        .posterior_predictive["y"]
        .values
    )
    np.testing.assert_allclose(y[..., 0], joined.posterior["mu"], atol=0.1)
    assert (y[:2] != y[2:]).all()


def test_what_has_no_prior_to_draw_from_is_refused_and_changes_nothing(target):
    def flat():
        numpyro.sample("mu", dist.ImproperUniform(dist.constraints.real, (), ()))

    stored(target)
    add_with_xarray(target, "prior", xr.Dataset({"mu": ("draw", [1.0])}))
    before, density = snapshot(target), tracekit.LogDensity(jnp.sum, {"mu": 0.0})
    for call, given, options, message in [
        (tracekit.prior_predictive, flat, {}, "prior of 'mu' is improper"),
        (tracekit.prior_predictive, density, {}, "does not tell its prior"),
        (tracekit.log_prior, density, {}, "does not tell its prior"),
        (tracekit.prior_predictive, simple, {"draws": 0}, "draws must be"),
        (tracekit.prior_predictive, simple, {"var_names": "Mu"}, "Did you mean 'mu'"),
        (tracekit.prior_predictive, simple, {}, "Another program added 'prior'"),
    ]:
        with pytest.raises(tracekit.TracekitError, match=message):
            call(target, given, **options)
    assert snapshot(target) == before


@pytest.mark.slow
@pytest.mark.both
def test_arviz_checks_the_prior_and_its_sensitivity(fitted):
    arviz = pytest.importorskip("arviz")
    for add in (tracekit.prior_predictive, tracekit.log_prior, tracekit.log_likelihood):
        add(fitted, model, (X, Y))
    tree = fitted.select("~mean").to_datatree()
    if hasattr(arviz, "plot_ppc_dist"):
        plot = arviz.plot_ppc_dist(tree, group="prior_predictive", num_samples=5)
        assert "y" in plot.viz["predictive_dist"]
        table = arviz.psense_summary(tree)
        prior, likelihood = table["prior"].values, table["likelihood"].values
    else:
        data = arviz.from_datatree(tree)
        assert arviz.plot_ppc(data, group="prior", num_pp_samples=5).lines
        prior, likelihood = (
            arviz.psens(data, component=part)["line"].values for part in ("prior", "likelihood")
        )
    assert prior.max() < 0.05 < likelihood.min()  # The prior is weak.
