"""Effective draws for each gradient, warmup counted, beside nutpie's. Prints a line of JSON a case.

python benchmarks/efficiency.py --samplers auto,stan,nutpie-diag --models diamonds
"""

import argparse
import json
import statistics
import tempfile
import time
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.flatten_util import ravel_pytree
from numpyro.infer.util import initialize_model

import hard_posteriors
import posteriors
import tracekit
from hard_posteriors import lsat, traffic_accident_nyc
from tracekit.diagnostics.series import Batch
from tracekit.read.trace import view_of

SAMPLERS = "auto,stan,fisher,low_rank,nutpie-diag,nutpie-low_rank"


def funnel():
    scale = numpyro.sample("log_scale", dist.Normal(0, 3))
    numpyro.sample("x", dist.Normal(0, jnp.exp(scale / 2)).expand([9]))


def diamonds_reduced(R, projected, rest, rows):
    """The density of `diamonds` through a QR decomposition, for metrics that need millions."""
    b = numpyro.sample("b", dist.Normal().expand([len(R) - 1]))
    intercept = numpyro.sample("Intercept", dist.StudentT(3, 8, 10))
    sigma = numpyro.sample("sigma", dist.FoldedDistribution(dist.StudentT(3, 0, 10)))
    squares = rest + jnp.sum((projected - R @ jnp.append(b, intercept)) ** 2)
    numpyro.factor("Y", -rows * jnp.log(sigma) - squares / (2 * sigma**2))


def data_of(model):
    if model in (lsat, traffic_accident_nyc):
        return hard_posteriors.data_of(model)
    if model is not diamonds_reduced:
        return {} if model is funnel else posteriors.data_of(model)
    data = posteriors.data_of(posteriors.diamonds)
    y = data["Y"]
    Q, R = np.linalg.qr(np.column_stack([data["X"], np.ones(len(y))]))
    rest = np.sum((y - Q @ (Q.T @ y)) ** 2)
    return {"R": R, "projected": Q.T @ y, "rest": rest, "rows": len(y)}


def with_tracekit(model, data, adaptation, seed, precision):
    with tempfile.TemporaryDirectory() as folder:
        options = {"adaptation": adaptation, "precision": precision, "save_warmup": True}
        trace = tracekit.sample(
            model, f"{folder}/run.zarr", (), data, seed=seed, progress=False, **options
        )
        latents = [
            n
            for n, site in view_of(trace).manifest.fingerprint["sites"].items()
            if "contin" in site
        ]
        values = [trace.posterior[name].values.reshape(4, 1000, -1) for name in latents]
        steps = (trace[group]["n_steps"].sum() for group in ("sample_stats", "warmup_sample_stats"))
        return np.dstack(values), int(sum(steps)), int(trace.sample_stats["diverging"].sum())


def with_nutpie(model, data, adaptation, seed, precision):
    """The same density. Its ESS is of the unconstrained values, which mostly rank alike."""
    import nutpie
    from nutpie.compiled_pyfunc import from_pyfunc

    info = initialize_model(jax.random.key(0), model, model_kwargs=data)
    start, unravel = ravel_pytree(info.param_info.z)
    density = jax.jit(jax.value_and_grad(lambda x: -info.potential_fn(unravel(x))))

    def log_density(x):
        value, gradient = density(x)
        return float(value), np.asarray(gradient)

    compiled = from_pyfunc(
        start.size,
        lambda: log_density,
        lambda *_: lambda x: {"x": np.array(x)},
        [np.dtype(float)],
        [(start.size,)],
        ["x"],
    )
    options = {"chains": 4, "tune": 1000, "cores": 1, "progress_bar": False}
    trace = nutpie.sample(compiled, seed=seed, adaptation=adaptation, **options)
    steps = trace.sample_stats["n_steps"].sum() + trace.warmup_sample_stats["n_steps"].sum()
    return trace.posterior["x"].values, int(steps), int(trace.sample_stats["diverging"].sum())


def measure(model, sampler, seeds, precision):
    data = data_of(model)
    run = with_nutpie if sampler.startswith("nutpie") else with_tracekit
    rows = []
    for seed in range(seeds):
        started = time.perf_counter()
        values, gradients, divergences = run(model, data, sampler.split("-")[-1], seed, precision)
        seconds = time.perf_counter() - started
        ess = Batch(values.transpose(2, 0, 1).astype(float, order="C")).ess_bulk().min()
        rows.append((gradients / ess, ess / seconds, divergences))
    gradients, speed, divergences = zip(*rows, strict=True)
    return {
        "gradients_per_ess": round(statistics.geometric_mean(gradients), 1),
        "ess_per_second": round(statistics.median(speed), 1),
        "divergences": sum(divergences),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", default=",".join(m.__name__ for m in posteriors.MODELS))
    parser.add_argument("--samplers", default=SAMPLERS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--precision", default="float64")
    options = parser.parse_args()
    numpyro.enable_x64()
    warnings.simplefilter("ignore")
    for sampler in options.samplers.split(","):
        costs = []
        for name in options.models.split(","):
            model = globals().get(name) or getattr(posteriors, name)
            figures = measure(model, sampler, options.seeds, options.precision)
            costs.append(figures["gradients_per_ess"])
            print(json.dumps({"sampler": sampler, "model": name, **figures}), flush=True)
        overall = round(statistics.geometric_mean(costs), 1)
        print(json.dumps({"sampler": sampler, "model": "all", "gradients_per_ess": overall}))


if __name__ == "__main__":
    main()
