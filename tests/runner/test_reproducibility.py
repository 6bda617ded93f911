import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr

import tracekit
import workloads
from support import SINKS, assert_same_bits


def model():
    """Products and sums across sites, which a compiler may fuse and so round differently."""
    x = numpyro.sample("x", dist.Uniform(-0.3, 1.7).expand([70]))
    y = numpyro.sample("y", dist.LogNormal().expand([90]))
    product = numpyro.deterministic("product", x[:, None] * y)
    numpyro.deterministic("z", jnp.sin(product + 0.1 * y) * x[:, None] + product)
    shared = jnp.tri(33, 70) @ x * y[0]
    numpyro.deterministic("shifted", shared + y[1])
    numpyro.deterministic("total", (shared * shared + shared).sum())


OPTIONS = {"draws": 150, "warmup": 30, "seed": 2**40 + 1, "precision": "float64"}


@pytest.fixture(scope="module")
def full(sample):
    return sample(model, memory_budget="1GiB", save_warmup=True, **OPTIONS)


@pytest.mark.parametrize(
    "change",
    [
        {"memory_budget": "32MiB", "progress": True, "chain_method": "sequential"},
        {"var_names": ["z", "shifted"], "commit_interval": 0},
    ],
    ids=["budget, progress, order", "var_names, commits, turns"],
)
@pytest.mark.slow
def test_what_is_stored_and_shown_does_not_change_the_draws(sample, full, change):
    trace = sample(model, **OPTIONS | change)
    assert list(trace.posterior) == change.get("var_names", list(full.posterior))
    assert "warmup_posterior" not in trace
    assert_same_bits(trace.posterior, full.posterior)
    assert_same_bits(trace.sample_stats, full.sample_stats)


@pytest.mark.slow
def test_the_smallest_budget_works_and_gives_the_same_draws(sample, full):
    with pytest.raises(tracekit.BudgetError, match=r"smallest that works is \d+MiB") as caught:
        sample(model, memory_budget="1MiB", **OPTIONS)
    assert_same_bits(
        sample(model, memory_budget=caught.value.smallest, **OPTIONS).posterior, full.posterior
    )


def test_thinning_keeps_every_nth_draw_and_chains_do_not_depend_on_their_number(sample, full):
    trace = sample(model, thin=7, save_warmup=True, chains=1, **OPTIONS)
    assert (trace.draws, trace.warmup_posterior.sizes["draw"]) == (21, 4)
    for group in ("posterior", "sample_stats", "warmup_posterior", "warmup_sample_stats"):
        assert_same_bits(trace[group], full[group].isel(chain=[0], draw=slice(6, None, 7)))


@pytest.mark.slow
def test_the_high_bits_of_a_seed_count(sample, full):
    other = sample(model, **OPTIONS | {"seed": 1})
    assert (other.posterior["x"] != full.posterior["x"]).all()


@pytest.mark.slow
def test_vectorized_chains_do_not_depend_on_the_budget_either(sample):
    options = OPTIONS | {"chain_method": "vectorised", "chains": 5}
    small, large = (sample(model, memory_budget=size, **options) for size in ("8MiB", "1GiB"))
    assert_same_bits(small.posterior, large.posterior)


@pytest.mark.slow
def test_one_seed_gives_one_trace_through_every_sink(tmp_path):
    options = {"draws": 30, "warmup": 30, "chains": 2, "save_warmup": True, "progress": False}
    options["coords"] = {"x_dim_0": pd.date_range("2024-01-01", periods=40)}
    first, *others = (
        tracekit.sample(workloads.outer, tmp_path / sink, (40,), sink=sink, **options)
        for sink in SINKS
    )
    for other in others:
        assert other.groups == first.groups
        for group in first.groups:
            xr.testing.assert_equal(other[group], first[group])
            assert_same_bits(other[group], first[group])
