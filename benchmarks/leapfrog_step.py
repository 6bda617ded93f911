"""One leapfrog step of one chain, beside NumPyro's and beside what the memory allows.

It times the draws after warmup, and fails if a step misses its target.
"""

import argparse
import statistics
import sys
import tempfile
import time
import warnings
from functools import partial
from importlib.metadata import version
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np
from numpyro.infer import NUTS

import tracekit
import workloads
from tracekit.samplers.jax_sampler import JaxSampler


class Case(NamedTuple):
    model: object
    data: dict
    warmup: int
    draws: int
    depth: int
    target: float
    """The most time that a step may take, as a multiple of NumPyro's."""


def normals(size, *rest):
    return Case(partial(workloads.plain, size), {}, *rest)


# Large models get short trees, or a run would take an hour.
CASES = {
    "10": normals(10, 200, 20_000, 10, 1.1),
    "100": normals(100, 200, 10_000, 10, 1.1),
    "1000": normals(1000, 200, 2000, 10, 1.1),
    "10000": normals(10_000, 100, 200, 10, 1.1),
    "200000": normals(200_000, 20, 60, 6, 0.9),
    "wide": Case(workloads.wide, {}, 20, 60, 6, 0.9),
    "1000000": normals(1_000_000, 20, 20, 6, 0.9),
    "logistic": Case(workloads.logistic, workloads.logistic_data(), 200, 300, 10, 1.1),
}


def tracekit_step(case, precision, chains=1, **options):
    """Return the seconds for each step after warmup, and the number of parameters."""
    advance, seconds = JaxSampler.advance, []

    def timed(sampler, state, limits, *rest):
        started = time.perf_counter()
        result = advance(sampler, state, limits, *rest)
        seconds.append(0 if limits.warmup else time.perf_counter() - started)
        return result

    options |= {"warmup": case.warmup, "draws": case.draws, "max_tree_depth": case.depth}
    options |= {"chains": chains, "precision": precision}
    options |= {"memory_budget": "2GiB", "progress": False}
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(JaxSampler, "advance", timed):
        trace = tracekit.sample(case.model, f"{folder}/run.zarr", (), case.data, **options)
        size = sum(values[0, 0].size for values in trace.posterior.values())
        return sum(seconds) / int(trace.sample_stats["n_steps"].sum()), size


def numpyro_step(case, precision, chains=1):
    """Return NumPyro's seconds for each step, in one compiled loop that keeps the positions."""
    with jax.enable_x64(precision == "float64"):
        data = {name: jax.numpy.asarray(array) for name, array in case.data.items()}
        kernel = NUTS(case.model, max_tree_depth=case.depth)
        keys = jax.random.split(jax.random.key(0), chains) if chains > 1 else jax.random.key(0)
        state = kernel.init(keys, case.warmup, None, (), data)

        def run(state, data, length):
            def iterate(state, _):
                state = kernel.sample(state, (), data)
                return state, (state.z, state.num_steps)

            return jax.lax.scan(iterate, state, length=length)

        state = jax.jit(run, static_argnums=2)(state, data, case.warmup)[0]
        sample = jax.jit(run, static_argnums=2).lower(state, data, case.draws).compile()
        jax.block_until_ready(state)
        started = time.perf_counter()
        steps = int(sample(state, data)[1][1].sum())
        return (time.perf_counter() - started) / steps


def one_pass(size, precision):
    """Return the seconds that one core takes to read or write a vector, among 16 of them."""
    vectors = np.ones((16, size), precision)
    repeats = max(10**7 // vectors.size, 3)
    started = time.perf_counter()
    for _ in range(repeats):
        np.copyto(vectors[:8], vectors[8:])
    return (time.perf_counter() - started) / repeats / len(vectors)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", default=",".join(CASES))
    parser.add_argument("--precisions", default="float64,float32")
    parser.add_argument("--repeats", type=int, default=3)
    given, missed = parser.parse_args(), []
    warnings.simplefilter("ignore", tracekit.TracekitWarning)
    print(f"JAX {version('jax')}, NumPyro {version('numpyro')}, on {jax.devices()[0].device_kind}")
    for name in given.cases.split(","):
        for precision in given.precisions.split(","):
            case = CASES[name]
            runs = [
                (*tracekit_step(case, precision), numpyro_step(case, precision))
                for _ in range(given.repeats)
            ]
            ours, size, theirs = map(statistics.median, zip(*runs, strict=True))
            passes = ours / one_pass(int(size), precision)
            print(
                f"{name}, {precision}: {1e6 * ours:,.2f} µs against {1e6 * theirs:,.2f}, "
                f"{ours / theirs:.2f} times, or as long as {passes:.0f} passes over a vector",
                flush=True,
            )
            if ours / theirs > case.target:
                missed.append(f"{name} in {precision}")
    if missed:
        sys.exit(f"These missed their target: {', '.join(missed)}.")


if __name__ == "__main__":
    main()
