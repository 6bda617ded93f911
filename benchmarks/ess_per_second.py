"""ESS a second of whole processes on the reference and hard posteriors, beside nutpie and NumPyro.

Each sampler has its defaults, 4 chains on all cores, and float64. It runs with an empty compile
cache, and then again. This prints a line of JSON for each, and fails unless tracekit is then ahead.
"""

import argparse
import json
import os
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

SAMPLERS = ("tracekit", "numpyro", "nutpie")


def numpyro_models():
    import hard_posteriors
    import posteriors

    found = {model.__name__: (model, posteriors) for model in posteriors.MODELS}
    found = {"eight_schools_noncentred": found.pop("eight_schools"), **found}
    return found | {model.__name__: (model, hard_posteriors) for model in hard_posteriors.MODELS}


def with_tracekit(name, data):
    import tracekit

    model, _ = numpyro_models()[name]
    return tracekit.sample(model, "run.zarr", (), data, overwrite=True, progress=False).posterior


def with_numpyro(name, data):
    import numpyro

    numpyro.set_host_device_count(4)
    numpyro.enable_x64()
    import jax

    jax.config.update("jax_compilation_cache_dir", "jax")
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    kernel = numpyro.infer.NUTS(numpyro_models()[name][0])
    sizes = {"num_warmup": 1000, "num_samples": 1000, "num_chains": 4}
    mcmc = numpyro.infer.MCMC(kernel, **sizes, progress_bar=False)
    mcmc.run(jax.random.key(0), **data)
    return mcmc.get_samples(group_by_chain=True)


def with_nutpie(name, data):
    import nutpie
    import pymc

    import pymc_posteriors

    with pymc.Model() as model:
        getattr(pymc_posteriors, name)(**data)
    compiled = nutpie.compile_pymc_model(model)
    return nutpie.sample(compiled, chains=4, seed=1, progress_bar=False).posterior


def run_in_this_process(sampler):
    name, data, latents = pickle.loads(Path("task.pickle").read_bytes())
    draws = globals()[f"with_{sampler}"](name, data)
    np.save("draws.npy", np.dstack([np.asarray(draws[n]).reshape(4, 1000, -1) for n in latents]))


def run_once(sampler, folder, limit):
    """Return the process's seconds and its draws, or None if it takes longer than the limit."""
    caches = {"TRACEKIT_COMPILE_CACHE": "tracekit", "NUMBA_CACHE_DIR": "numba"}
    variables = os.environ | {name: f"{folder}/{cache}" for name, cache in caches.items()}
    variables["PYTENSOR_FLAGS"] = f"base_compiledir={folder}/pytensor"
    command, started = [sys.executable, Path(__file__).absolute(), "--run", sampler], time.time()
    try:
        done = subprocess.run(
            command, cwd=folder, env=variables, capture_output=True, timeout=limit
        )
    except subprocess.TimeoutExpired:
        return None
    if done.returncode:
        sys.exit(f"{sampler} failed:\n{done.stderr.decode()[-2000:]}")
    return time.time() - started, np.load(f"{folder}/draws.npy")


def measure(name, limit):
    """Yield each sampler's figures. `apart` is the furthest that a mean is from ours, in sd."""
    from efficiency import latents_of
    from tracekit.diagnostics.series import Batch

    model, module = numpyro_models()[name]
    data, ours = module.data_of(model), None
    for sampler in SAMPLERS:
        figures = {"model": name, "sampler": sampler}
        with tempfile.TemporaryDirectory() as folder:
            task = name, data, latents_of(model, data)
            Path(folder, "task.pickle").write_bytes(pickle.dumps(task))
            for cache in ("cold", "warm"):
                if not (run := run_once(sampler, folder, limit)):
                    break
                seconds, draws = run
                batch = Batch(draws.transpose(2, 0, 1).astype(float, order="C"))
                ours = ours or batch
                figures[cache] = float(f"{batch.ess_bulk().min() / seconds:.3g}")
                figures[f"{cache}_seconds"] = round(seconds, 1)
                figures["apart"] = round(max(abs(batch.mean - ours.mean) / ours.sd), 2)
        yield figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", help="only these")
    parser.add_argument("--limit", type=int, default=600, help="the seconds that a run may take")
    parser.add_argument("--run", help=argparse.SUPPRESS)
    given, behind = parser.parse_args(), []
    if given.run:
        return run_in_this_process(given.run)
    for name in given.models.split(",") if given.models else numpyro_models():
        rates = {}
        for figures in measure(name, given.limit):
            print(json.dumps(figures), flush=True)
            rates[figures["sampler"]] = figures.get("warm", 0)
        if rates.pop("tracekit") <= max(rates.values()):
            behind.append(name)
    return f"tracekit is not ahead on {', '.join(behind)}." if behind else None


if __name__ == "__main__":
    sys.exit(main())
