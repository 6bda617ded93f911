"""One measurement for gpu_check.py, which gives each a process of its own. Prints a line of JSON.

python benchmarks/gpu_cases.py tracekit '{"model": "irt", "chains": 64, "draws": 300}'
"""

import contextlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from unittest import mock

import jax

import gpu_models
import leapfrog_step
import tracekit
import workloads
from contenders import nested_in_pymc
from hard_posteriors import irt_2pl
from many_chains import run_numpyro, run_tracekit
from memory import MIB, peak, timed
from tracekit.run.checkpoints import CheckpointManager
from tracekit.run.loop import BlockLoop, ChainThread

DATA = {"y": workloads.irt_data(persons=100, items=20)["answers"].T}


def model_and_data(name, rows):
    if name == "pymc":
        return nested_in_pymc(), {}
    return (irt_2pl, DATA) if name == "irt" else (gpu_models.indexed, gpu_models.indexed_data(rows))


def device_mib():
    """Return a GPU's peak so far. The CPU keeps none, so there it is what JAX's arrays hold now."""
    if stats := jax.devices()[0].memory_stats():
        return stats["peak_bytes_in_use"] / MIB
    return sum(array.nbytes for array in jax.live_arrays()) / MIB


@contextlib.contextmanager
def watching_a_run():
    """Yield a dict, which gets the run's peaks of memory and its share of time on storage.

    That is the time spent waiting for the sink, saving states, and on the last commit.
    """
    resize, close = ChainThread.resize_blocks, timed(CheckpointManager.close, storing := [])
    found, started = {"device_mib": 0}, time.perf_counter()

    def after_block(thread, run, *rest):
        resize(thread, run, *rest)
        found.update(
            device_mib=max(found["device_mib"], device_mib()), waited=run.queue.seconds_waited
        )

    def at_the_end(*arguments, **options):
        close(*arguments, **options)
        share = (found.pop("waited") + sum(storing)) / (time.perf_counter() - started)
        found.update(storage_share=share, host_mib=peak())

    with (
        mock.patch.object(ChainThread, "resize_blocks", after_block),
        mock.patch.object(BlockLoop, "_save_states", timed(BlockLoop._save_states, storing)),
        mock.patch.object(CheckpointManager, "close", at_the_end),
    ):
        yield found


def measure_tracekit(model, rows=None, **options):
    if model == "pymc" and not importlib.util.find_spec("pymc"):
        return {"outcome": "skipped", "note": "PyMC is not installed"}
    model, data = model_and_data(model, rows)
    with watching_a_run() as watched:
        return run_tracekit(model, data, **options) | watched


def measure_wide(**options):
    """Its draws are too many to load for an ESS."""
    with tempfile.TemporaryDirectory() as folder, watching_a_run() as watched:
        tracekit.sample(workloads.wide, f"{folder}/run.zarr", progress=False, **options)
    return watched


def measure_step(name, chains):
    case = leapfrog_step.CASES[name]
    case = case._replace(draws=min(case.draws, 300))
    ours = leapfrog_step.tracekit_step(case, "float64", chains)[0]
    theirs = leapfrog_step.numpyro_step(case, "float64", chains)
    return {"note": f"{1e6 * ours:,.1f} µs against {1e6 * theirs:,.1f}"}


def measure_numpyro(model, rows=None, precision="float64", **sizes):
    jax.config.update("jax_enable_x64", precision == "float64")
    return run_numpyro(*model_and_data(model, rows), **sizes) | {"device_mib": device_mib()}


def sample(target, **options):
    options |= {"chain_method": "vectorized", "resume": True, "progress": False}
    return tracekit.sample(irt_2pl, target, (), DATA, **options)


def die_after_a_commit(folder, **sizes):
    def die(trace):
        if trace.draws:
            os.kill(os.getpid(), signal.SIGKILL)

    sample(f"{folder}/killed.zarr", commit_interval=0, callback=die, **sizes)


def kill_resume_and_compare(**sizes):
    """This process leaves the GPU alone until the one that is killed has ended."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, "die", json.dumps({"folder": folder, **sizes})]
        assert subprocess.run(command).returncode == -signal.SIGKILL
        kept = tracekit.open(f"{folder}/killed.zarr").draws
        assert kept < sizes["draws"], "The kill came after the last draw."
        resumed, unbroken = (sample(f"{folder}/{n}.zarr", **sizes) for n in ("killed", "whole"))
        for group in ("posterior", "sample_stats"):
            assert resumed[group].equals(unbroken[group]), f"The resumed run's {group} differs."
    return {"note": f"killed after {kept} draws, and bitwise identical"}


def describe_device():
    assert tracekit.sinks()["zarr"].info, "The Zarr sink cannot be loaded."
    importlib.import_module("tracekit.samplers.jax_sampler")  # A missing package shows now.
    return {"device": jax.devices()[0].device_kind, "jax": jax.__version__}


CASES = {
    "device": describe_device,
    "tracekit": measure_tracekit,
    "numpyro": measure_numpyro,
    "wide": measure_wide,
    "step": measure_step,
    "die": die_after_a_commit,
    "resume": kill_resume_and_compare,
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(json.dumps(CASES[sys.argv[1]](**json.loads(sys.argv[2])), default=float))
