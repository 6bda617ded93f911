"""Starting up on eight schools, beside NumPyro. Both have 4 chains, their defaults and float64.

It times a whole process with a warm compile cache, and a run of an edited model in a process that
has run it before. It fails if either misses its target against NumPyro's default.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

REPEATS = 3
TARGETS = {"whole process": 0.2, "edited model": 1.5}
SAMPLERS = ("tracekit", "numpyro", "numpyro-parallel")


def eight_schools(prior_scale):
    import numpy as np
    import numpyro
    import numpyro.distributions as dist

    def model(y, sigma):
        mu = numpyro.sample("mu", dist.Normal(0, prior_scale))
        tau = numpyro.sample("tau", dist.HalfCauchy(5))
        theta = numpyro.sample("theta", dist.Normal(mu, tau).expand([8]))
        numpyro.sample("y", dist.Normal(theta, sigma), obs=y)

    y, sigma = [28, 8, -3, 7, -1, 1, 18, 12], [15, 10, 16, 11, 9, 11, 10, 18]
    return model, (np.array(y, float), np.array(sigma, float))


def fit(sampler, prior_scale):
    model, data = eight_schools(prior_scale)
    if sampler == "tracekit":
        import tracekit

        with tempfile.TemporaryDirectory() as folder:
            tracekit.sample(model, f"{folder}/run.zarr", data, progress=False)
        return
    import jax
    import numpyro

    numpyro.enable_x64()
    if sampler == "numpyro-parallel":  # By default it finds one device, and runs chains in turn.
        numpyro.set_host_device_count(4)
    sizes = {"num_warmup": 1000, "num_samples": 1000, "num_chains": 4}
    mcmc = numpyro.infer.MCMC(numpyro.infer.NUTS(model), **sizes, progress_bar=False)
    mcmc.run(jax.random.key(0), *data)
    jax.block_until_ready(mcmc.get_samples())


def in_a_process(sampler, cache, *prior_scales):
    """Return the seconds of the whole process, and those of its last fit."""
    command, started = [sys.executable, __file__, sampler, *prior_scales], time.perf_counter()
    variables = os.environ | {"TRACEKIT_COMPILE_CACHE": cache}
    last = subprocess.run(command, env=variables, capture_output=True, check=True).stdout
    return time.perf_counter() - started, float(last)


def main():
    runs = {what: {sampler: [] for sampler in SAMPLERS} for what in TARGETS}
    for _ in range(REPEATS):
        for sampler in SAMPLERS:
            with tempfile.TemporaryDirectory() as cache:
                runs["edited model"][sampler].append(in_a_process(sampler, cache, "5", "6")[1])
                runs["whole process"][sampler].append(in_a_process(sampler, cache, "5")[0])
    missed = []
    for what, target in TARGETS.items():
        seconds = {name: round(statistics.median(each), 2) for name, each in runs[what].items()}
        ratio = round(seconds["tracekit"] / seconds["numpyro"], 2)
        print(json.dumps({"timed": what, **seconds, "ratio": ratio}))
        if ratio > target:
            missed.append(what)
    if missed:
        sys.exit(f"These missed their target: {', '.join(missed)}.")


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    else:
        for scale in sys.argv[2:]:
            started = time.perf_counter()
            fit(sys.argv[1], float(scale))
        print(time.perf_counter() - started)
