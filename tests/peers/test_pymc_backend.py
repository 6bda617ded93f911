"""PyMC's own samplers, writing through tracekit."""

import inspect
import json
import signal
import subprocess
import sys

import numpy as np
import pytest
import xarray as xr
from scipy import stats

import tracekit
from support import assert_same_bits, committed, kill_once, last_json, spy_sink

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(scope="module")
def mixed():
    pytest.importorskip("pymc")
    import mixed

    return mixed


@pytest.fixture(scope="module")
def in_memory(mixed):
    return mixed.pm.sample(**mixed.options(), discard_tuned_samples=False)


def dataset(group):
    return group.to_dataset() if isinstance(group, xr.DataTree) else group


def test_the_backend_stores_what_pymc_keeps_in_memory(mixed, in_memory, tmp_path):
    trace = tracekit.pymc_backend(tmp_path / "run.nc").sample(**mixed.options())
    assert (trace.status, trace.draws) == ("complete", 20)
    for group in ("posterior", "warmup_posterior", "observed_data"):
        xr.testing.assert_equal(trace[group], dataset(in_memory[group]))
    assert trace.constant_data["shift"] == 1
    for group in ("sample_stats", "warmup_sample_stats"):
        names = ["lp", "diverging", "tree_depth", "n_steps", "acceptance_rate", "accepted"]
        assert_same_bits(dataset(in_memory[group])[names], trace[group])
    assert trace.sample_stats["accepted"].shape == (2, 20, 2)
    assert "reached_max_tree_depth" in trace.sample_stats
    found = tracekit.log_likelihood(trace, mixed.model()).log_likelihood["y"]
    x, scale = (trace.posterior[name].values for name in ("x", "scale"))
    np.testing.assert_allclose(found, stats.norm.logpdf(1, x + 1, scale[..., None] + 1))


def test_pm_sample_returns_its_usual_type_without_reading_a_draw(mixed, in_memory, target):
    read = set()
    sink = spy_sink(read=lambda array, region: read.add(array.role))
    backend = tracekit.pymc_backend(target, sink, save_warmup=False)
    options = mixed.options(var_names=["sum", "scale"], compute_convergence_checks=False)
    result = mixed.pm.sample(**options, trace=backend)
    assert "draws" not in read
    assert type(result) is type(in_memory)
    assert set(result.posterior.data_vars) == {"sum", "scale"}
    assert_same_bits(result.posterior, in_memory.posterior)
    assert "warmup_posterior" not in tracekit.open(target).groups
    with pytest.raises(tracekit.InputError, match="one run"):
        mixed.pm.sample(**options, trace=backend)
    with pytest.raises(tracekit.TargetError, match="already holds a trace"):
        tracekit.pymc_backend(target)


@pytest.mark.parametrize("given", [{"nuts_sampler": "numpyro"}, {"idata_kwargs": {"dims": {}}}])
def test_what_would_bypass_the_trace_is_refused(mixed, target, given):
    with pytest.raises(tracekit.InputError, match=r"tracekit\.(sample|log_likelihood)"):
        tracekit.pymc_backend(target).sample(**mixed.options(**given))


def test_an_error_keeps_the_draws_and_frees_the_target(mixed, in_memory, target):
    def fail(trace, draw):
        if draw.draw_idx == 19:
            raise OverflowError

    backend = tracekit.pymc_backend(target)
    with pytest.raises(OverflowError):
        mixed.pm.sample(**mixed.options(callback=fail), trace=backend)
    trace = tracekit.open(target)
    assert (trace.status, trace.chain_draws) == ("failed", (5, 0))
    np.testing.assert_array_equal(
        trace.select_chains([0]).posterior["x"][0], in_memory.posterior["x"][0, :5]
    )
    tracekit.pymc_backend(target, overwrite=True)


def test_an_interrupt_keeps_the_draws_and_returns_the_longest_chains(mixed, in_memory, target):
    def interrupt(trace, draw):
        if (draw.chain, draw.draw_idx) == (1, 19):
            raise KeyboardInterrupt

    with pytest.warns(tracekit.TracekitWarning, match=r"its chains have \(20, 5\) draws"):
        trace = tracekit.pymc_backend(target).sample(**mixed.options(callback=interrupt))
    assert (trace.status, trace.chain_draws) == ("stopped", (20,))
    np.testing.assert_array_equal(trace.posterior["x"][0], in_memory.posterior["x"][0])


@pytest.mark.parametrize(
    "member", ["init_trace", "straces", "split_warmup_groups", "_sampling_state", "tuning_steps"]
)
def test_pymc_still_drives_a_zarrtrace_through_the_members_that_the_backend_has(mixed, member):
    source = inspect.getsource(mixed.pm.sampling.mcmc) + inspect.getsource(mixed.pm.backends)
    assert f".{member}" in source, "Update tracekit/integrations/pymc_trace.py."


@pytest.mark.slow
def test_several_processes_give_the_same_draws(mixed, in_memory, target):
    command = [sys.executable, mixed.__file__, target, "{}"]
    assert last_json(subprocess.run(command, capture_output=True, text=True))["draw"] == 20
    assert_same_bits(dataset(in_memory.posterior), tracekit.open(target).posterior)


@pytest.mark.slow
def test_ctrl_c_leaves_every_variable_with_the_same_draws(mixed, target):
    command = sys.executable, mixed.__file__, target, json.dumps({"draws": 10**5, "chains": 3})
    printed = kill_once(lambda: min(committed(target)[:2]) > 100, *command, number=signal.SIGINT)
    trace = tracekit.verify(target, progress=False)
    assert (trace.status, trace.chain_draws[2]) == ("stopped", 0)
    sizes = json.loads(printed)
    assert sizes["chain"] * sizes["draw"] >= 2 * min(trace.chain_draws[:2])
    for chain in (0, 1):
        own = trace.select_chains([chain])
        values = own.posterior.load()
        xr.testing.assert_allclose(values["sum"], values["x"] + values["count"] + values["other"])
        assert (own.sample_stats["n_steps"] > 0).all()
