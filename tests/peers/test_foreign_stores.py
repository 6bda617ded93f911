"""Stores that real nutpie and ZarrTrace wrote, finished and killed."""

import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
import writers
import xarray as xr
import zarr

import tracekit
from support import kill_once, python, snapshot

STATS = {"lp", "tree_depth", "n_steps", "acceptance_rate", "diverging", "reached_max_tree_depth"}


def command(*arguments):
    return [sys.executable, writers.__file__, *map(str, arguments)]


def raw(store, path):
    return zarr.open_array(store, path=path, mode="r")


def assert_real(trace):
    """Every draw that is shown is whole, and belongs with its statistics."""
    for chain in range(trace.chains):
        for prefix in ("", "warmup_"):
            own = trace.select_chains([chain])
            x, z = (own[prefix + "posterior"][name].values[0] for name in "xz")
            np.testing.assert_allclose(z, x[:, :, None] * x[:, None], equal_nan=False)
            offsets = own[prefix + "sample_stats"]["lp"].values[0] + (x**2).sum(axis=1) / 2
            assert (x != 0).all()
            assert np.ptp(offsets) < 1e-9
    assert set(trace.sample_stats) >= STATS
    assert trace.posterior["x"].indexes["k"][1] == "k1"


def assert_converts(trace, copy):
    converted = tracekit.convert(trace, copy, progress=False)
    assert (converted.chain_draws, converted.groups) == (trace.chain_draws, trace.groups)
    for chain in range(trace.chains):
        for group in trace.groups:
            xr.testing.assert_identical(
                *(t.select_chains([chain])[group] for t in (trace, converted))
            )


def test_a_finished_nutpie_store(target, tmp_path, recwarn):
    pytest.importorskip("nutpie")
    writers.nutpie(str(target), 50, 3)
    before, _ = snapshot(target), recwarn.clear()
    trace = tracekit.open(target)
    assert not [each for each in recwarn if each.category is tracekit.TracekitWarning]
    assert (trace.status, trace.draws) == ("complete", 50)
    np.testing.assert_array_equal(trace.posterior["z"], raw(target, "posterior/z"))
    assert_real(trace)
    assert_converts(trace, tmp_path / "copy.nc")
    assert snapshot(target) == before

    shutil.rmtree(target / "posterior/z/c/1/3")  # as if killed while the last chunks were queued
    shutil.rmtree(target / "sample_stats/divergence_draw", ignore_errors=True)
    with pytest.warns(tracekit.TracekitWarning, match="claims 50 draws a chain but holds 48 to 50"):
        assert_real(tracekit.open(target))
    zarr.open_array(target, path="posterior/z")[1, 40] = np.nan  # then a NaN chunk is no surprise
    assert tracekit.open(target).status == "complete"


@pytest.mark.slow
def test_a_killed_nutpie_store_shows_only_its_real_draws(target, tmp_path):
    pytest.importorskip("nutpie")
    far_enough = [target / f"posterior/z/c/{chain}/12" for chain in (0, 1)]
    kill_once(lambda: all(p.exists() for p in far_enough), *command("nutpie", target, 10**6, 3))
    with pytest.warns(tracekit.TracekitWarning, match="nutpie wrote .* claims 1,000,000 draws"):
        trace = tracekit.open(target)
    assert trace.status == "running"
    assert trace.draws >= 8 * 16
    np.testing.assert_array_equal(
        trace.posterior["z"], raw(target, "posterior/z")[:, : trace.draws]
    )
    assert_real(trace)
    assert_converts(trace, tmp_path / "copy.zarr")
    assert np.isfinite(tracekit.summary(trace)).all(axis=None)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    if pytest.importorskip("pymc").__version__.startswith("5."):
        pytest.skip("PyMC 5's ZarrTrace cannot be used with zarr 3")
    writers.zarrtrace(store := str(tmp_path_factory.mktemp("zarrtrace") / "whole.zarr"), 50, 3)
    return store


def test_a_finished_zarrtrace(finished, tmp_path):
    trace = tracekit.open(finished)
    assert (trace.status, trace.draws, trace.warmup_posterior.sizes["draw"]) == ("complete", 50, 25)
    np.testing.assert_array_equal(trace.posterior["z"], raw(finished, "posterior/z"))
    assert_real(trace)
    assert_converts(trace, tmp_path / "copy.zarr")


@pytest.mark.parametrize(
    ("moment", "draws"),
    [("sampling", (50, 15)), pytest.param("splitting", (50, 50), marks=pytest.mark.slow)],
)
def test_a_killed_zarrtrace_has_its_warmup_split_off(finished, target, tmp_path, moment, draws):
    done = subprocess.run(command("zarrtrace", target, 50, 3, moment), capture_output=True)
    assert done.returncode == -signal.SIGKILL, done.stderr
    before = snapshot(target)
    with pytest.warns(tracekit.TracekitWarning, match="first 25 draws are warmup"):
        trace = tracekit.open(target)
    assert trace.chain_draws == draws
    for path in ("posterior/x", "posterior/z", "warmup_posterior/z"):
        found = trace[path.split("/")[0]][path[-1]]
        np.testing.assert_array_equal(found, raw(finished, path)[:, : found.sizes["draw"]])
    assert_real(trace)
    assert_converts(trace, tmp_path / "copy.nc")
    assert snapshot(target) == before


@pytest.mark.slow
@pytest.mark.parametrize("library", ["nutpie", "zarrtrace", "netcdf"])
def test_convert_and_summary_stay_within_the_budget(finished, tmp_path, library):
    """The store holds 134 MiB. A tiny one is read first, to set the floor."""
    # With no ending every sink would be imported and tried, which the floor does not include.
    store = str(tmp_path / ("large.nc" if library == "netcdf" else "large.zarr"))
    if library == "netcdf":
        x = np.random.default_rng(0).normal(size=(2, 390, 150, 150))
        posterior = xr.Dataset({"z": (("chain", "draw", "i", "j"), x)})
        posterior.to_netcdf(store, group="posterior", engine="h5netcdf")
    else:
        getattr(writers, library)(store, 390, 150)
    floor, peak = python(
        """
        import json, sys, h5netcdf, memory, tracekit
        copy, *sources = sys.argv[1:]
        peaks = []
        for source in sources:
            tracekit.convert(source, copy, memory_budget="48MiB", overwrite=True)
            tracekit.summary(source, memory_budget="48MiB")
            peaks.append(memory.peak())
        print(json.dumps(peaks))
        """,
        tmp_path / "copy.zarr",
        finished,
        store,
    )
    ours, theirs = (
        tracekit.open(t).posterior["z"][:, :, -1] for t in (tmp_path / "copy.zarr", store)
    )
    xr.testing.assert_equal(ours, theirs)
    shutil.rmtree(tmp_path)
    assert peak <= floor + 48
