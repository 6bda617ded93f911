"""One leapfrog step on logistic, beside NumPyro's. Run it before a release, on a fresh install.

    python benchmarks/leapfrog_step.py

It takes about two minutes, and fails if a step takes over 1.25 times as long as NumPyro's.
"""

import statistics
import sys
import tempfile
import time
import warnings
from importlib.metadata import version
from unittest import mock

import jax
from numpyro.infer import MCMC, NUTS

import tracekit
import workloads
from tracekit.samplers.jax_sampler import JaxSampler

MAX_RATIO = 1.25
WARMUP, DRAWS, REPEATS = 200, 300, 3
DATA = workloads.logistic_data()


def tracekit_step(precision):
    """Return the seconds for each step after warmup, of one chain."""
    advance, seconds = JaxSampler.advance, []

    def timed(sampler, state, limits, *rest):
        started = time.perf_counter()
        result = advance(sampler, state, limits, *rest)
        seconds.append(0 if limits.warmup else time.perf_counter() - started)
        return result

    options = {"chains": 1, "warmup": WARMUP, "draws": DRAWS, "precision": precision}
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(JaxSampler, "advance", timed):
        target = f"{folder}/run.zarr"
        trace = tracekit.sample(workloads.logistic, target, (), DATA, progress=False, **options)
        return sum(seconds) / int(trace.sample_stats["n_steps"].sum())


def numpyro_step(precision):
    """The same for NumPyro, without the time that it spends compiling."""
    data, compiling = {name: array.copy() for name, array in DATA.items()}, []

    def note(event, seconds, **_):
        compiling.append(seconds * event.startswith("/jax/core/compile"))

    with jax.enable_x64(precision == "float64"):
        kernel = NUTS(workloads.logistic)
        mcmc = MCMC(kernel, num_warmup=WARMUP, num_samples=DRAWS, progress_bar=False)
        mcmc.warmup(jax.random.key(0), extra_fields=["num_steps"], **data)
        state = jax.block_until_ready(mcmc.post_warmup_state)
        jax.monitoring.register_event_duration_secs_listener(note)
        started = time.perf_counter()
        mcmc.run(state.rng_key, extra_fields=["num_steps"], **data)
        steps = jax.device_get(mcmc.get_extra_fields()["num_steps"]).sum()
        return (time.perf_counter() - started - sum(compiling)) / steps


def main():
    warnings.simplefilter("ignore", tracekit.TracekitWarning)
    print(f"JAX {version('jax')}, NumPyro {version('numpyro')}, on {jax.devices()[0].device_kind}")
    ratios = []
    for precision in ("float64", "float32"):
        pairs = [(tracekit_step(precision), numpyro_step(precision)) for _ in range(REPEATS)]
        ours, theirs = map(statistics.median, zip(*pairs, strict=True))
        ratios.append(ours / theirs)
        print(
            f"{precision}: {1e6 * ours:.0f} µs against {1e6 * theirs:.0f}, {ratios[-1]:.2f} times"
        )
    if max(ratios) > MAX_RATIO:
        sys.exit(f"A step takes over {MAX_RATIO} times as long as NumPyro's.")


if __name__ == "__main__":
    main()
