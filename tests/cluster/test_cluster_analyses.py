"""The analyses give the same results on a cluster, whose client never reads the draws."""

import json
import pickle

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from clusters import Y, model
from numpyro.infer import BarkerMH

import tracekit
from support import assert_same_bits, spy_sink, store_arrays
from tracekit.cli import main
from tracekit.trace import view_of


def draws_of_x(target, **options):
    rng = np.random.default_rng(0)
    values = {"x": rng.normal(size=(3, 120, 40)) / 9, "wide": rng.normal(size=(3, 120, 30, 50))}
    return store_arrays(
        target, {**values, "one": values["x"][..., 0]}, memory_budget="4MiB", **options
    )


@pytest.fixture(params=["disk", "S3"])
def trace(request, target):
    """A trace whose `roles` lists the kinds of array that this process reads or writes."""
    s3 = request.getfixturevalue("s3") if request.param == "S3" else None
    target, options = (f"{s3.prefix}/run.zarr", s3.options) if s3 else (target, None)
    draws_of_x(target, storage_options=options)
    roles = set()
    sink = spy_sink(
        append=lambda block: roles.update(piece.array.role for piece in block),
        read=lambda array, region: roles.add(array.role),
    )
    trace = tracekit.open(target, sink, options)
    trace.roles = roles
    return trace


def test_the_summary_is_the_same_as_on_one_machine(client, trace):
    view = trace.select_chains([2, 0]).split_warmup(7)
    found = tracekit.summary(view, client=client, superchains=2)
    assert "draws" not in trace.roles
    pd.testing.assert_frame_equal(found, tracekit.summary(view, superchains=2), check_exact=True)


@pytest.mark.parametrize(
    "trace", ["disk", pytest.param("S3", marks=pytest.mark.slow)], indirect=True
)
@pytest.mark.slow
def test_added_groups_and_loo_are_the_same_as_on_one_machine(client, trace, tmp_path):
    alone = draws_of_x(tmp_path / "alone.zarr")
    with jax.enable_x64():
        wide = jax.numpy.asarray(Y)
    for each, options in ((alone, {}), (trace, {"client": client})):
        tracekit.log_likelihood(each, model, (wide,), **options)
        for seed in (1, 2):  # the second replaces the first
            tracekit.posterior_predictive(each, model, (Y,), seed=seed, **options)
    found = [tracekit.loo(trace, *call, client=client) for call in ((), (model, (Y,)))]
    assert "draws" not in trace.roles
    for group in ("log_likelihood", "posterior_predictive"):
        assert_same_bits(alone[group], trace[group])
    for result in found:
        np.testing.assert_allclose(result.pareto_k, tracekit.loo(alone).pareto_k)
        assert result.elpd == pytest.approx(tracekit.loo(alone).elpd, rel=1e-12)


def test_hdf5_is_read_by_the_commands_but_not_written(client, tmp_path, capsys):
    trace = draws_of_x(file := str(tmp_path / "run.nc"))
    (scheduler := tmp_path / "scheduler.json").write_text(
        json.dumps({"address": client.scheduler.address})
    )
    assert main(["summary", file, "--json", "--var-names=one", f"--scheduler={scheduler}"]) == 0
    (row,) = json.loads(capsys.readouterr().out)
    assert row["ess_bulk"] == tracekit.summary(trace, "one")["ess_bulk"].item()
    with pytest.raises(tracekit.SinkError, match="one writer at a time"):
        tracekit.log_likelihood(trace, model, (Y,), client=client)


def test_chunks_give_dask_arrays_along_the_stored_shards(target):
    pytest.importorskip("dask")
    trace = draws_of_x(target)
    (stored,) = (array for array in view_of(trace).manifest.layout.arrays if array.name == "wide")
    height, view = stored.shards[1], trace.split_warmup(5)
    wide = view.to_datatree(chunks={})["posterior"]["wide"]
    assert height < 60
    assert wide.chunks[0] == (1, 1, 1)
    assert wide.chunks[1][:2] == (height - 5, height)
    assert wide.chunks[2][0] == stored.shards[2]
    xr.testing.assert_equal(pickle.loads(pickle.dumps(wide)).compute(), view.posterior["wide"])
    other = (
        trace.split_warmup(5).select_chains([2, 1, 0]).to_datatree(chunks={})["posterior"]["wide"]
    )
    assert (wide.data - other.data).any().compute()
    assert view.to_datatree({"draw": -1})["posterior"]["wide"].chunks[1] == (115,)
    assert view.to_datatree("auto")["posterior"]["wide"].data.npartitions < wide.data.npartitions
    with pytest.raises(tracekit.InputError, match="Did you mean 'draw'"):
        trace.to_datatree({"draws": 10})


def test_a_cluster_computes_with_a_traces_dask_arrays(client, target):
    trace = draws_of_x(target)
    mean = trace.to_datatree({})["posterior"]["wide"].mean(["chain", "draw"])
    np.testing.assert_allclose(
        client.compute(mean.data).result(), trace.posterior["wide"].mean(["chain", "draw"])
    )


@pytest.mark.slow
def test_workers_multiply_at_the_precision_that_the_client_chose(client, target):
    def model():
        assert jax.default_matmul_precision.value == "bfloat16"
        numpyro.sample("y", dist.Normal(numpyro.sample("x", dist.Normal())), obs=0.0)

    options = {"client": client, "progress": False}
    with jax.default_matmul_precision("bfloat16"):
        trace = tracekit.sample(BarkerMH(model), target, warmup=0, draws=2, chains=2, **options)
        tracekit.log_likelihood(trace, model, **options)
    assert trace.settings["matmul_precision"] == "bfloat16"
    assert trace.log_likelihood["y"].shape == (2, 2)


@pytest.mark.slow
@pytest.mark.parametrize("trace", ["disk"], indirect=True)
def test_workers_compute_a_views_variables(client, trace):
    def with_total():
        x = numpyro.sample("x", dist.Normal().expand([40]))
        numpyro.deterministic("total", x.sum())

    view = tracekit.concat([trace.select_chains([chain]) for chain in (2, 0)]).select("x")
    view = view.with_model(with_total).derive(lambda p: {"share": p["x"] / p["total"]})
    for kind in ("all", "moments"):
        trace.roles.clear()
        found = tracekit.summary(view, kind=kind, client=client)
        assert "draws" not in trace.roles
        pd.testing.assert_frame_equal(found, tracekit.summary(view, kind=kind))
    share = view.to_datatree(chunks={})["posterior"]["share"]
    np.testing.assert_allclose(client.compute(share.data).result().sum(axis=-1), 1)
