"""Vectorized chains beside NumPyro's, on whatever device JAX has. Prints a line of JSON a run.

The share and the rate of useful gradients refer to the draws after warmup. A gradient is useful if
it belongs to a chain's tree. The ceiling on their share is the chains' mean work over the largest.
`seconds` is the whole run, compiling included.
"""

import argparse
import json
import os
import tempfile
import time
import warnings
from functools import partial
from unittest import mock

import jax
import numpy as np
from numpyro.infer import MCMC, NUTS

import hard_posteriors
import tracekit
from tracekit.diagnostics.series import Batch
from tracekit.samplers.jax_sampler import JaxSampler


def least_ess(draws):
    """Return the least bulk ESS of any parameter. Each array leads with (chain, draw)."""
    rows = (np.moveaxis(np.reshape(x, (*x.shape[:2], -1)), 2, 0) for x in draws.values())
    return min(Batch(np.array(each, float, order="C")).ess_bulk().min() for each in rows)


def figures(draws, steps, *, gradients, sampling_seconds, seconds):
    """Summarise a run, in which each chain computed so many `gradients` after warmup."""
    each, ess = steps.sum(axis=1), least_ess(draws)
    return {
        "useful_share": each.mean() / gradients,
        "ceiling": each.mean() / each.max(),
        "useful_per_second": each.sum() / sampling_seconds,
        "seconds": seconds,
        "ess": ess,
        "ess_per_second": ess / seconds,
    }


def run_tracekit(model, data, **options):
    """Sampling is timed from the first block after warmup to the end of the last."""
    advance, times, work = JaxSampler.advance, [], []

    def noting(sampler, state, limits, *rest):
        started = time.perf_counter()
        state, block = advance(sampler, state, limits, *rest)
        if not limits.warmup:
            times.extend([started, time.perf_counter()])
            work.append(block.work)
        return state, block

    options = {"chain_method": "vectorized", "progress": False, **options}
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(JaxSampler, "advance", noting):
        started = time.perf_counter()
        with tracekit.sample(model, f"{folder}/run.zarr", (), data, **options) as trace:
            seconds = {"seconds": time.perf_counter() - started}
            seconds["sampling_seconds"] = times[-1] - times[0]
            draws = {name: array.values for name, array in trace.posterior.items()}
            steps = trace.sample_stats["n_steps"].values
    return figures(draws, steps, gradients=sum(work), **seconds)


def run_numpyro(model, data, chains, warmup, draws):
    """Warmup and sampling are two calls. What the second spends on compiling is not counted."""
    sizes = {"num_chains": chains, "num_warmup": warmup, "num_samples": draws}
    mcmc = MCMC(NUTS(model), chain_method="vectorized", progress_bar=False, **sizes)
    compiling, started = [], time.perf_counter()
    mcmc.warmup(jax.random.key(0), extra_fields=["num_steps"], **data)
    jax.block_until_ready(mcmc.post_warmup_state)
    warmed_up = time.perf_counter()

    def note(event, seconds, **_):
        compiling.append(seconds * event.startswith("/jax/core/compile"))

    jax.monitoring.register_event_duration_secs_listener(note)
    mcmc.run(mcmc.post_warmup_state.rng_key, extra_fields=["num_steps"], **data)
    values = jax.device_get(mcmc.get_samples(group_by_chain=True))
    steps = np.asarray(mcmc.get_extra_fields(group_by_chain=True)["num_steps"])
    ended = time.perf_counter() - sum(compiling)
    seconds = {"sampling_seconds": ended - warmed_up, "seconds": ended - started}
    return figures(values, steps, gradients=steps.max(axis=0).sum(), **seconds)


in_float32 = partial(run_tracekit, precision="float32")  # as NumPyro is
SAMPLERS = {
    "tracekit": in_float32,
    "tracekit-centred": partial(in_float32, reparameterize=False),
    "tracekit-centred-pooled": partial(in_float32, reparameterize=False, pool_adaptation=True),
    "numpyro": run_numpyro,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", default="irt_2pl,radon_mn")
    parser.add_argument("--samplers", default=",".join(SAMPLERS))
    for name, default in {"chains": 64, "warmup": 1000, "draws": 1000}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    given = parser.parse_args()
    sizes = {"chains": given.chains, "warmup": given.warmup, "draws": given.draws}
    os.environ["TRACEKIT_COMPILE_CACHE"] = "off"
    warnings.simplefilter("ignore")
    for model in (getattr(hard_posteriors, name) for name in given.models.split(",")):
        for sampler in given.samplers.split(","):
            found = SAMPLERS[sampler](model, hard_posteriors.data_of(model), **sizes)
            rounded = {name: float(f"{value:.4g}") for name, value in found.items()}
            print(json.dumps({"model": model.__name__, "sampler": sampler, **rounded}), flush=True)


if __name__ == "__main__":
    main()
