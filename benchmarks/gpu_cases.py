"""One measurement for gpu_check.py, which gives each a process of its own. Prints a line of JSON.

python benchmarks/gpu_cases.py tracekit '{"chains": 64, "warmup": 300, "draws": 300}'
"""

import json
import os
import signal
import sys
import warnings
from unittest import mock

import jax

import tracekit
import workloads
from hard_posteriors import irt_2pl
from many_chains import run_numpyro, run_tracekit
from memory import MIB, timed
from tracekit.run.checkpoints import CheckpointManager
from tracekit.run.loop import BlockLoop, ChainThread

DATA = {"y": workloads.irt_data(persons=100, items=20)["answers"].T}


def device_mib():
    """Return a GPU's peak so far. The CPU keeps none, so there it is what JAX's arrays hold now."""
    if stats := jax.devices()[0].memory_stats():
        return stats["peak_bytes_in_use"] / MIB
    return sum(array.nbytes for array in jax.live_arrays()) / MIB


def measure_tracekit(**sizes):
    """Storage is the time spent waiting for the sink, saving states, and on the last commit."""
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
        found = run_tracekit(irt_2pl, DATA, **sizes)
    share = (waited[-1] + sum(storing)) / found["seconds"]
    return found | {"device_mib": max(peaks), "storage_share": share}


def measure_numpyro(**sizes):
    return run_numpyro(irt_2pl, DATA, **sizes)


def sample(target, **options):
    options |= {"chain_method": "vectorized", "resume": True, "progress": False}
    return tracekit.sample(irt_2pl, target, (), DATA, **options)


def die_after_a_commit(folder, **sizes):
    def die(trace):
        if trace.draws:
            os.kill(os.getpid(), signal.SIGKILL)

    sample(f"{folder}/killed.zarr", commit_interval=0, callback=die, **sizes)


def resume_and_compare(folder, **sizes):
    kept = tracekit.open(f"{folder}/killed.zarr").draws
    resumed, unbroken = (sample(f"{folder}/{name}.zarr", **sizes) for name in ("killed", "whole"))
    groups = ("posterior", "sample_stats")
    return {"kept": kept, "identical": all(resumed[g].equals(unbroken[g]) for g in groups)}


def describe_device():
    return {"device": jax.devices()[0].device_kind, "jax": jax.__version__}


CASES = {
    "device": describe_device,
    "tracekit": measure_tracekit,
    "numpyro": measure_numpyro,
    "die": die_after_a_commit,
    "resume": resume_and_compare,
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(json.dumps(CASES[sys.argv[1]](**json.loads(sys.argv[2])), default=float))
