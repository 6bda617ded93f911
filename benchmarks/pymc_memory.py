"""Peak memory of a PyMC model by one route, printed as JSON in MiB. It needs a process of its own.

python benchmarks/pymc_memory.py outer backend /tmp/outer.zarr --draws 1000
"""

import argparse
import json
import time

import pymc as pm

import tracekit
from memory import MIB, paced_sink, peak


def outer(size=300):
    with pm.Model() as model:
        x, y = pm.Normal("x", shape=size), pm.Normal("y", shape=size)
        pm.Deterministic("z", x[:, None] * y)
    return model


def flood(size=1000):
    with pm.Model() as model:
        x = pm.Normal("x", shape=size)
        pm.Deterministic("sums", x[:, None] + x)
    return model


def runner(model, options):
    sizes = {"draws": options.draws, "warmup": options.warmup, "chains": options.chains}
    storing = {"sink": paced_sink(options), "memory_budget": options.budget}
    return tracekit.sample(model, options.target, **sizes, **storing, progress=False)


def backend(model, options):
    sink = paced_sink(options)
    trace = tracekit.pymc_backend(options.target, sink, options.budget, save_warmup=False)
    return trace.sample(**_for_pymc(model, options))


def zarrtrace(model, options):
    import zarr
    from pymc.backends.zarr import ZarrTrace

    trace = ZarrTrace(zarr.storage.LocalStore(options.target), draws_per_chunk=20)
    return pm.sample(**_for_pymc(model, options), trace=trace, compute_convergence_checks=False)


def _for_pymc(model, options):
    sizes = {"draws": options.draws, "tune": options.warmup, "chains": options.chains}
    return {"model": model, **sizes, "cores": options.cores, "progressbar": False}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=["outer", "flood"])
    parser.add_argument("route", choices=["runner", "backend", "zarrtrace"])
    parser.add_argument("target")
    parser.add_argument("--sink", default="zarr")
    parser.add_argument("--draws", type=int, default=1000)
    parser.add_argument("--warmup", type=int, default=200)
    parser.add_argument("--chains", type=int, default=4)
    parser.add_argument("--cores", type=int, default=1, help="PyMC's workers are not measured")
    parser.add_argument("--budget", default="256MiB")
    parser.add_argument("--throttle", type=float, default=float("inf"), metavar="MIB_PER_S")
    parser.add_argument("--discard", action="store_true", help="store no draws")
    options, started = parser.parse_args(), time.monotonic()
    trace = globals()[options.route](globals()[options.workload](), options)
    figures = {"trace": trace.posterior.nbytes / MIB, "peak": peak()}
    print(json.dumps(figures | {"seconds": time.monotonic() - started}))


if __name__ == "__main__":
    main()
