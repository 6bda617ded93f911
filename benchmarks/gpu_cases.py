"""One measurement for gpu_check.py, which gives each a process of its own. Prints a line of JSON.

python benchmarks/gpu_cases.py tracekit '{"model": "irt", "chains": 64, "draws": 300}'
"""

import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import warnings
from unittest import mock

import jax

import gpu_models
import tracekit
import workloads
from contenders import nested_in_pymc
from hard_posteriors import irt_2pl
from many_chains import run_numpyro, run_tracekit
from memory import MIB, timed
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


def measure_tracekit(model, rows=None, **options):
    """Storage is the time spent waiting for the sink, saving states, and on the last commit."""
    if model == "pymc" and not importlib.util.find_spec("pymc"):
        return {"outcome": "skipped", "note": "PyMC is not installed"}
    resize, storing, waited, peaks = ChainThread.resize_blocks, [], [], []

    def after_block(thread, run, *rest):
        resize(thread, run, *rest)
        peaks.append(device_mib())
        waited.append(run.queue.seconds_waited)

    with (
        mock.patch.object(ChainThread, "resize_blocks", after_block),
        mock.patch.object(BlockLoop, "_save_states", timed(BlockLoop._save_states, storing)),
        mock.patch.object(CheckpointManager, "close", timed(CheckpointManager.close, storing)),
    ):
        found = run_tracekit(*model_and_data(model, rows), **options)
    share = (waited[-1] + sum(storing)) / found["seconds"]
    return found | {"device_mib": max(peaks), "storage_share": share}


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
    "die": die_after_a_commit,
    "resume": kill_resume_and_compare,
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(json.dumps(CASES[sys.argv[1]](**json.loads(sys.argv[2])), default=float))
