"""The trace as ArviZ and plain xarray see it."""

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import handlers
from numpyro.infer import MCMC, NUTS

import tracekit
from support import python

Y = np.arange(12.0).reshape(4, 3) / 7
DAYS = pd.date_range("2024-01-01", periods=4)
ATTRS = {"none": None, "flag": True, "nested": {"a": [1]}, "scalar": np.float32(2)}


def for_arviz(trace):
    """ArviZ 0.23, the last for Python 3.11, takes a DataTree only through a converter."""
    tree = trace.to_datatree()
    return az.from_datatree(tree) if az.__version__.startswith("0.") else tree


def model(y):
    mu = numpyro.sample("mu", dist.Normal())
    weights = numpyro.sample("weights", dist.Dirichlet(jnp.ones(5)))
    with numpyro.plate("town", 3, dim=-1):
        level = numpyro.sample("level", dist.Normal(mu))
        numpyro.deterministic("spread", level[:, None] * weights)
        numpyro.factor("penalty", -(level**2) / 10)
        with numpyro.plate("day", 4, dim=-2):
            numpyro.sample("y", dist.Normal(level), obs=y)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    target = tmp_path_factory.mktemp("arviz") / "run.zarr"
    coords = {"town": ["Łódź", "東京", "Oslo"], "day": DAYS}
    options = {"draws": 300, "warmup": 200, "chains": 2, "save_warmup": True}
    return target, tracekit.sample(model, target, (Y,), coords=coords, attrs=ATTRS, **options)


@pytest.mark.slow
@pytest.mark.both
def test_the_layout_is_that_of_from_numpyro_without_factors(stored):
    _, trace = stored
    mcmc = MCMC(NUTS(model), num_warmup=5, num_samples=5, progress_bar=False)
    fields = ("potential_energy", "energy", "num_steps", "accept_prob", "adapt_state.step_size")
    mcmc.run(jax.random.key(0), Y, extra_fields=fields)
    theirs = az.from_numpyro(mcmc)
    for group in ("posterior", "sample_stats", "observed_data"):
        expected = {
            name: v.dims for name, v in theirs[group].data_vars.items() if name != "penalty"
        }
        if group == "posterior":  # ArviZ's versions disagree on the number in this name
            expected["spread"] = (*expected["spread"][:3], "spread_dim_1")
        if group == "sample_stats":
            for name in ("reached_max_tree_depth", "reached_max_treedepth"):
                expected[name] = ("chain", "draw")  # ArviZ 0.23 has neither
        assert {name: v.dims for name, v in trace[group].data_vars.items()} == expected
    np.testing.assert_array_equal(trace.observed_data["y"], Y, strict=True)


def test_sample_stats_mean_what_arviz_means(stored):
    _, trace = stored
    stats, warmup = trace.sample_stats.load(), trace.warmup_sample_stats.load()
    np.testing.assert_array_equal(stats["tree_depth"], np.log2(stats["n_steps"]).astype(int) + 1)
    assert (stats["energy"] > -stats["lp"]).all()
    assert 0.7 < stats["acceptance_rate"].mean() < 0.99
    assert (stats["step_size"] == stats["step_size"][:, 0]).all()
    assert (warmup["step_size"][:, 0] == 1).all()
    assert stats["diverging"].dtype == stats["reached_max_tree_depth"].dtype == bool


def test_coordinates_and_attributes_arrive(stored):
    _, trace = stored
    assert trace.observed_data["y"].sel(town="東京", day="2024-01-02").item() == Y[1, 1]
    assert trace.posterior["level"].sel(town="Łódź").shape == (2, 300)
    assert {key: trace.posterior.attrs[key] for key in ATTRS} == ATTRS


@pytest.mark.slow
@pytest.mark.both
def test_arviz_summarises_and_plots_the_tree(stored):
    import matplotlib.pyplot as plt

    _, trace = stored
    tree = for_arviz(trace)
    mean = float(az.summary(tree, round_to="none").loc["level[Oslo]", "mean"])
    assert mean == pytest.approx(trace.posterior["level"].sel(town="Oslo").mean().item(), rel=1e-4)
    bfmi = az.bfmi(tree)
    bfmi = bfmi if isinstance(bfmi, np.ndarray) else bfmi["energy"].values
    assert bfmi.shape == (2,)
    assert (bfmi > 0.3).all()
    az.plot_trace(tree, var_names=["mu"], backend="matplotlib")
    lines = [line.get_ydata() for axes in plt.gcf().axes for line in axes.lines]
    assert any(np.array_equal(line, trace.posterior["mu"][1]) for line in lines)
    plt.close("all")


def test_plain_xarray_reads_the_store_without_tracekit(stored):
    target, trace = stored
    seen = python(
        """
        import json, sys, xarray
        tree = xarray.open_datatree(sys.argv[1], engine="zarr").load()
        assert not any(name.startswith("tracekit") for name in sys.modules)
        level = tree["posterior"]["level"].sel(town="東京").values.tolist()
        y = tree["observed_data"]["y"].sel(day="2024-01-04").values.tolist()
        print(json.dumps([sorted(tree.children), level, y]))
        """,
        target,
        check=False,
    )
    level = trace.posterior["level"].sel(town="東京").values.tolist()
    assert seen == [sorted(trace.groups), level, Y[3].tolist()]


@pytest.mark.slow
@pytest.mark.both
def test_awkward_site_names_come_back_exactly(sample):
    names = ["a.b", "a_b", "A_b", "θ"]

    def awkward():
        with handlers.scope(prefix="a"):
            numpyro.sample("b", dist.Normal(-10, 0.1))
        for i, name in enumerate(names):
            numpyro.sample(name, dist.Normal(10 * i, 0.1))
        with numpyro.plate("draw", 2):  # a name that the trace needs, so the default is used
            numpyro.deterministic("half", numpyro.sample("v", dist.Normal()).astype("bfloat16"))

    trace = sample(awkward, warmup=150)
    means = {name: round(v.mean().item()) for name, v in trace.posterior[["a/b", *names]].items()}
    assert means == {"a/b": -10, "a.b": 0, "a_b": 10, "A_b": 20, "θ": 30}
    assert trace.posterior["v"].dims[2:] == ("v_dim_0",)
    assert trace.posterior["half"].dtype == "float32"
    assert len(az.summary(for_arviz(trace))) == 9


@pytest.mark.skipif(not hasattr(az, "diagnose"), reason="ArviZ 1 needs Python 3.12")
@pytest.mark.slow
def test_arviz_sees_trees_at_the_maximum_depth(sample, capsys):
    trace = sample(model, Y, max_tree_depth=1)
    az.diagnose(trace.to_datatree())
    assert "80 of 80 (100.00%) transitions hit the maximum treedepth" in capsys.readouterr().out
