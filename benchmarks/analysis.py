"""Time and peak memory of one analysis, printed as JSON in seconds and MiB.

python benchmarks/analysis.py summary /tmp/wide.zarr --make 4,1000,6000 --arviz
"""

import argparse
import importlib
import json
import time

import numpy as np

import tracekit
from memory import Stretches


def make_trace(target, sink, chains, draws, width):
    """Autocorrelated normals, in the process of a caller who does not measure it."""
    rng, variables = np.random.default_rng(0), [tracekit.Variable("x", (width,))]
    schema = tracekit.Schema(chains=chains, draws=draws, variables=variables)
    with tracekit.TraceWriter(target, schema, sink, overwrite=True) as writer:
        x = rng.normal(size=(chains, 1, width))
        for _ in range(draws):
            x = 0.5 * x + 0.75**0.5 * rng.normal(size=x.shape)
            writer.append(posterior={"x": x})


def line(x, y):
    """Two parameters, and many observations."""
    import numpyro
    import numpyro.distributions as dist

    coefficients = numpyro.sample("x", dist.Normal().expand([2]))
    numpyro.sample("y", dist.Normal(coefficients[0] + coefficients[1] * x, 100), obs=y)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "analysis", choices=["make", "summary", "log_likelihood", "loo", "loo-model"]
    )
    parser.add_argument("target")
    parser.add_argument("--sink")
    parser.add_argument("--make", metavar="CHAINS,DRAWS,WIDTH", help="write a trace first")
    parser.add_argument("--observations", type=int, default=200_000, help="needs a width of 2")
    parser.add_argument("--budget", default="256MiB")
    parser.add_argument("--arviz", action="store_true", help="time az.summary too")
    options = parser.parse_args()
    if options.make:
        make_trace(options.target, options.sink, *map(int, options.make.split(",")))
    data = np.random.default_rng(1).normal(size=(2, options.observations))
    common = {"memory_budget": options.budget, "progress": False}
    analyses = {
        "make": lambda trace: None,
        "summary": lambda trace: tracekit.summary(trace, **common),
        "log_likelihood": lambda trace: tracekit.log_likelihood(trace, line, tuple(data), **common),
        "loo": lambda trace: tracekit.loo(trace, **common),
        "loo-model": lambda trace: tracekit.loo(trace, line, tuple(data), **common),
    }
    for module in ("xarray", "scipy.fft", "scipy.special"):  # as ArviZ's are, before its clock
        importlib.import_module(module)
    with (stretch := Stretches()):
        started = time.perf_counter()
        analyses[options.analysis](tracekit.open(options.target, options.sink))
        figures = {"seconds": time.perf_counter() - started}
    figures["peak"] = stretch.peaks[0]
    if options.arviz:
        import arviz

        started = time.perf_counter()
        arviz.summary(tracekit.open(options.target).posterior.load(), round_to="none")
        figures["arviz_seconds"] = time.perf_counter() - started
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
