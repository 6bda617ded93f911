"""`sample(deterministics=False)` and `Trace.with_model`."""

import pickle

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from numpyro.contrib.control_flow import scan

import tracekit
from support import assert_same_bits, store_arrays
from tracekit.trace import view_of

X = np.linspace(-1, 1, 4)
Y = np.array([0.1, 0.5, 1.2, 1.4])
OPTIONS = {
    "draws": 30,
    "warmup": 30,
    "chains": 2,
    "save_warmup": True,
    "precision": "float64",
    "coords": {"row": list("abcd"), "power": [1, 2]},
    "dims": {"powers": ["power"]},
    "progress": False,
}


def model(x, y, width=3, factor=1, extra=None):
    slope = numpyro.sample("slope", dist.Normal(0, width))
    sigma = numpyro.sample("sigma", dist.HalfNormal())
    numpyro.deterministic("powers", jnp.stack([sigma, factor * sigma**2]))
    with numpyro.plate("row", len(x)):
        mean = numpyro.deterministic("mean", slope * x)
        seen = numpyro.sample("y", dist.Normal(mean, sigma), obs=y)
        numpyro.deterministic("residual", seen - mean)
    if extra:
        extra(slope)


def variant(**changes):
    """Return another model, whose arguments are those of the fit."""
    return lambda x, y: model(x, y, **changes)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deterministics")
    return [
        tracekit.sample(model, folder / f"{stored}.zarr", (X, Y), deterministics=stored, **OPTIONS)
        for stored in (True, False)
    ]


@pytest.fixture
def opened(runs):
    return tracekit.open(view_of(runs[1]).source.target.location)


def test_the_trace_shows_what_a_full_run_stores(runs, opened, tmp_path):
    full, returned = runs
    assert set(opened.posterior) == {"slope", "sigma"}
    assert_same_bits(opened.posterior, full.posterior)
    reopened = opened.with_model(model, (X, Y))
    copy = tracekit.convert(returned, tmp_path / "copy.nc", progress=False)
    for trace in (returned, reopened, copy, pickle.loads(pickle.dumps(reopened))):
        for group in ("posterior", "warmup_posterior"):
            xr.testing.assert_allclose(trace[group], full[group], rtol=1e-12)
    pd.testing.assert_frame_equal(
        tracekit.summary(returned), tracekit.summary(full), check_like=True
    )


def test_it_composes_with_the_other_views(runs, opened):
    def views(trace):
        parts = [trace.select_chains([chain]) for chain in (1, 0)]
        return tracekit.concat(parts).split_warmup(3).select(draws=slice(None, None, 4))

    def twice(posterior):
        return {"twice": 2 * posterior["slope"].astype("float32")}

    found = views(opened).derive(twice).with_model(model, (X, Y))
    xr.testing.assert_allclose(found.posterior, views(runs[0]).derive(twice).posterior, rtol=1e-12)
    assert tracekit.loo(runs[1], model, (X, Y)).elpd == pytest.approx(
        tracekit.loo(runs[0], model, (X, Y)).elpd
    )


def test_asking_for_what_was_not_stored_says_how_to_get_it(opened, tmp_path):
    for ask in (
        lambda: opened.posterior["mean"],
        lambda: opened.posterior.powers,
        lambda: opened.posterior.isel(chain=0)[["slope", "mean"]],
        lambda: opened.select("mean"),
        lambda: opened.derive(lambda p: {"a": p["slope"]}).posterior["mean"],
        lambda: tracekit.summary(opened, "mean"),
        lambda: tracekit.export(opened, tmp_path / "draws.csv", "mean"),
    ):
        with pytest.raises(tracekit.TracekitError, match=r"not stored.*trace\.with_model"):
            ask()
    assert "powers" not in opened.posterior
    assert opened.posterior.get("powers") is None
    assert not hasattr(opened.posterior, "powers")
    assert opened.posterior.mean()["slope"].shape == ()
    assert repr(opened.posterior).startswith("<xarray.Dataset>")
    assert len(tracekit.summary(opened, "~mean")) == 2


@pytest.mark.parametrize(
    ("other", "arguments", "message"),
    [
        (model, (X + 1e-3, Y), "the data in 'x' differ"),
        (model, (X, Y[::-1]), "the data in 'y' differ"),
        (model, (X, None), "the site 'y' was observed"),
        (variant(width=2), (X, Y), "the density of 'slope' differs"),
        (variant(factor=1.001), (X, Y), "the value of 'powers' differs"),
        (variant(extra=lambda s: numpyro.factor("tilt", s)), (X, Y), "density of 'tilt' is new"),
        (variant(extra=lambda s: numpyro.sample("b", dist.Normal())), (X, Y), "'b' was absent"),
    ],
)
def test_another_model_or_other_data_are_refused(opened, other, arguments, message):
    with pytest.raises(tracekit.ModelError, match=f"not the model that was fitted: .*{message}"):
        opened.with_model(other, arguments)


def test_the_fitted_model_may_have_gained_a_deterministic(runs):
    view = runs[0].with_model(variant(extra=lambda s: numpyro.deterministic("new", -s)), (X, Y))
    np.testing.assert_array_equal(view.posterior["new"], -runs[0].posterior["slope"])


def test_changing_the_data_afterwards_changes_no_value(runs, opened):
    view = opened.with_model(model, (x := X.copy(), Y))
    x *= 2
    np.testing.assert_allclose(view.posterior["mean"], runs[0].posterior["mean"], rtol=1e-12)
    with pytest.raises(tracekit.ModelError, match="the data in 'x' differ"):
        pickle.loads(pickle.dumps(view)).posterior["mean"].load()


def test_a_run_is_resumed_and_gains_groups_with_its_deterministics_still_shown(
    runs, opened, target
):
    tracekit.convert(opened, target, progress=False)
    options = OPTIONS | {"resume": True, "draws": 40}
    with pytest.raises(tracekit.ResumeError, match="deterministics was False and is now True"):
        tracekit.sample(model, target, (X, Y), **options)
    longer = tracekit.sample(model, target, (X, Y), deterministics=False, **options)
    tracekit.log_likelihood(longer, model, (X, Y))
    assert longer.log_likelihood["y"].shape == longer.posterior["mean"].shape == (2, 40, 4)
    np.testing.assert_allclose(longer.posterior["mean"][:, :30], runs[0].posterior["mean"])


def test_var_names_must_keep_every_latent(target):
    with pytest.raises(tracekit.InputError, match="Add 'sigma'"):
        tracekit.sample(model, target, (X, Y), deterministics=False, var_names=["slope", "mean"])
    assert not target.exists()


@pytest.mark.slow
def test_a_log_density_computes_its_derived_values(target):
    density = tracekit.LogDensity(
        lambda p: -(p["x"] ** 2).sum() / 2,
        {"x": np.zeros(130)},
        derived=lambda p: {"outer": p["x"][:, None] * p["x"], "total": p["x"].sum()},
    )
    options = {"draws": 8, "warmup": 20, "chains": 1, "max_tree_depth": 3, "progress": False}
    trace = tracekit.sample(density, target, deterministics=False, **options)
    x = tracekit.open(target).posterior["x"].values
    for view in (trace, tracekit.open(target).with_model(density)):
        np.testing.assert_array_equal(view.posterior["outer"], x[..., None] * x[..., None, :])
        np.testing.assert_allclose(view.posterior["total"], x.sum(axis=-1), atol=1e-4)


def test_a_deterministic_inside_a_scan_is_computed(target):
    def series(y):
        slope = numpyro.sample("slope", dist.Normal())

        def step(state, observed):
            noise = numpyro.sample("noise", dist.Normal())
            state = numpyro.deterministic("state", slope * state + noise)
            return state, numpyro.sample("y", dist.Normal(state), obs=observed)

        scan(step, 0.0, y)

    trace = store_arrays(target, {"slope": np.array([[2.0]]), "noise": np.array([[[1.0, 3, 5]]])})
    assert trace.with_model(series, (Y[:3],)).posterior["state"].values.tolist() == [[[1, 5, 15]]]


def test_what_depends_on_a_summed_out_site_is_never_drawn_from_its_prior(target):
    def mixture():
        mu = numpyro.sample("mu", dist.Normal())
        side = numpyro.sample("side", dist.Bernoulli(0.5), infer={"enumerate": "parallel"})
        numpyro.deterministic("signed", mu * (2 * side - 1))
        numpyro.deterministic("size", abs(mu))

    trace = store_arrays(target, {"mu": np.array([[-1.0, 2.0]])})
    with pytest.warns(tracekit.TracekitWarning, match="'signed' depends on a site that is summed"):
        view = trace.with_model(mixture)
    assert {name: v.values.tolist() for name, v in view.posterior.items()} == {
        "mu": [[-1, 2]],
        "size": [[1, 2]],
    }


@pytest.mark.slow
@pytest.mark.parametrize(("draws", "is_mentioned"), [(1000, True), (100, False)])
def test_a_large_trace_of_deterministics_mentions_the_option(target, capsys, draws, is_mentioned):
    from workloads import outer

    tracekit.sample(outer, target, draws=draws, warmup=20, max_time=0)
    shown = " ".join("".join(capsys.readouterr()).split())
    assert (
        "With deterministics=False (--no-deterministics) it would take 18.5 MiB" in shown
    ) == is_mentioned
