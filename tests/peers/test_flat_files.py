"""Flat netCDF files, and the file of emcee's HDF5 backend."""

import pickle

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import tracekit

FORMATS = ["NETCDF4", "NETCDF3_CLASSIC", "NETCDF3_64BIT"]


@pytest.fixture
def flat():
    random = np.random.default_rng(0)
    variables = {
        "x": (("draw", "town", "chain"), random.normal(size=(30, 3, 2))),
        "n": (("draw", "chain"), random.integers(9, size=(30, 2), dtype="int32")),
        "on": (("draw", "chain", "day"), random.random((30, 2, 2)) < 0.5),
        "area": ("town", [1.5, 2, 3]),
        "scale": 2.5,
    }
    coords = {"town": ["Oslo", "Tromsø", "A"], "day": pd.date_range("2026", periods=2)}
    return xr.Dataset(variables, coords, {"title": "towns"})


@pytest.mark.parametrize("unlimited", [[], ["draw"]])
@pytest.mark.parametrize("kind", FORMATS)
def test_a_flat_file_is_a_posterior_and_its_data(flat, tmp_path, target, kind, unlimited):
    flat.to_netcdf(tmp_path / "flat.nc", format=kind, engine="netcdf4", unlimited_dims=unlimited)
    opened = pickle.loads(pickle.dumps(tracekit.open(tmp_path / "flat.nc")))
    for trace in (opened, tracekit.convert(opened, target, progress=False)):
        expected = flat[["x", "n", "on"]].transpose("chain", "draw", ...)
        xr.testing.assert_equal(trace.posterior.drop_vars(["chain", "draw"]), expected)
        xr.testing.assert_equal(trace.constant_data, flat[["area", "scale"]])
        assert trace.attrs["title"] == "towns"
    assert "x[Tromsø]" in tracekit.summary(opened, progress=False).index


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        (lambda flat: flat.rename(draw="sample"), "NETCDF4", "with a chain and a draw"),
        (lambda flat: flat.rename(draw="sample"), "NETCDF3_CLASSIC", "dimensions chain and draw"),
        (lambda flat: flat, "NETCDF3_64BIT_DATA", "CDF-5"),
    ],
)
def test_other_netcdf_files_are_refused(flat, tmp_path, change, kind, message):
    change(flat).to_netcdf(tmp_path / "flat.nc", format=kind, engine="netcdf4")
    with pytest.raises(tracekit.TargetError, match=message):
        tracekit.open(tmp_path / "flat.nc")


@pytest.mark.parametrize("kind", FORMATS[:2])
def test_a_file_that_is_cut_short_is_an_error(flat, tmp_path, kind):
    flat.to_netcdf(path := tmp_path / "flat.nc", format=kind, engine="netcdf4")
    path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(tracekit.TracekitError, match=r"flat\.nc"):
        tracekit.open(path).posterior.load()


def run_emcee(path, steps, name="mcmc", **options):
    """Plan 20 steps, and stop after `steps`, as a kill would."""
    emcee = pytest.importorskip("emcee")
    backend = emcee.backends.HDFBackend(path, name)

    def density(x):
        return (-(x @ x), x.sum(), 2 * x) if options else (-(x @ x), x.sum())

    sampler = emcee.EnsembleSampler(6, 3, density, backend=backend, **options)
    states = sampler.sample(np.random.default_rng(0).normal(size=(6, 3)), iterations=20)
    for _ in range(steps):
        next(states)
    return backend


@pytest.mark.parametrize(("steps", "status"), [(20, "complete"), (13, "running")])
def test_emcees_walkers_are_chains_with_only_the_steps_taken(tmp_path, target, steps, status):
    backend = run_emcee(tmp_path / "emcee.h5", steps)
    with pytest.warns(match="walkers are shown as chains, but are not independent"):
        opened = tracekit.open(tmp_path / "emcee.h5")
    assert (opened.status, opened.chain_draws) == (status, (steps,) * 6)
    for trace in (opened, tracekit.convert(opened, target, progress=False)):
        np.testing.assert_array_equal(trace.posterior["x"], backend.get_chain().swapaxes(0, 1))
        np.testing.assert_array_equal(trace.sample_stats["lp"], backend.get_log_prob().T)
        np.testing.assert_array_equal(trace.blobs["blobs"], backend.get_blobs().T)


@pytest.mark.filterwarnings("ignore:emcee wrote")
def test_emcees_named_blobs_and_named_runs(tmp_path):
    blobs = [("total", float), ("twice", float, (3,))]
    run_emcee(path := tmp_path / "emcee.hdf5", 20, "first", blobs_dtype=blobs)
    with tracekit.open(path) as trace:
        np.testing.assert_allclose(trace.blobs["twice"][..., 1:], 2 * trace.posterior["x"][..., 1:])
        np.testing.assert_allclose(trace.blobs["total"], trace.posterior["x"].sum("x_dim_0"))
    run_emcee(path, 20, "second")
    with pytest.raises(tracekit.TargetError, match="'first', 'second', and none is 'mcmc'"):
        tracekit.open(path)
