"""Gradients for each effective draw, warmup counted, beside nutpie's. Prints a line of JSON a case.

    python benchmarks/efficiency.py --samplers auto,stan,nutpie-diag --models diamonds
    python benchmarks/efficiency.py --samplers auto,stan,stan+noncentred --models hard

A sampler is an `adaptation`, or one of nutpie's. "+noncentred" gives it the model's non-centred
form, "+written" the form as it is written, and both turn the learnt centring off.
"+default-noncentred" leaves that on. `--models` takes names, or those of `SUITES`. By itself,
eight_schools is the centred one.
"""

import argparse
import functools
import inspect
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
from numpyro.infer.reparam import LocScaleReparam
from numpyro.infer.util import initialize_model

import hard_posteriors
import hierarchies
import posteriors
import tracekit
import untuned
from tracekit.diagnostics.series import Batch

SAMPLERS = "auto,stan,fisher,low_rank,nutpie-diag,nutpie-low_rank"
SUITES = {
    "reference": posteriors.MODELS,
    "hard": hard_posteriors.MODELS,
    "funnels": hierarchies.FUNNELS,
    "hierarchies": hierarchies.MODELS,
    "untuned": untuned.MODELS,
}


def diamonds_reduced(R, projected, rest, rows):
    """The density of `diamonds` through a QR decomposition, for metrics that need millions."""
    b = numpyro.sample("b", dist.Normal().expand([len(R) - 1]))
    intercept = numpyro.sample("Intercept", dist.StudentT(3, 8, 10))
    sigma = numpyro.sample("sigma", dist.FoldedDistribution(dist.StudentT(3, 0, 10)))
    squares = rest + jnp.sum((projected - R @ jnp.append(b, intercept)) ** 2)
    numpyro.factor("Y", -rows * jnp.log(sigma) - squares / (2 * sigma**2))


def data_of(model):
    if model in hard_posteriors.MODELS:
        return hard_posteriors.data_of(model)
    if model is not diamonds_reduced:
        return posteriors.data_of(model) if model in posteriors.MODELS else {}
    data = posteriors.data_of(posteriors.diamonds)
    y = data["Y"]
    Q, R = np.linalg.qr(np.column_stack([data["X"], np.ones(len(y))]))
    rest = np.sum((y - Q @ (Q.T @ y)) ** 2)
    return {"R": R, "projected": Q.T @ y, "rest": rest, "rows": len(y)}


def noncentred(model):
    """Return the model's non-centred form, or None if it has no other form."""
    if "centred" in inspect.signature(model).parameters:
        return functools.partial(model, centred=False)
    sites = (hard_posteriors.CENTRED_SITES | hierarchies.CENTRED_SITES).get(model)
    if not sites:
        return None
    config = {name: LocScaleReparam(0) for name in sites}
    if model in hierarchies.FUNNELS[2:]:
        config = {"x": LocScaleReparam(0, shape_params=["df"])}
    return numpyro.handlers.reparam(model, config)


def latents_of(model, data):
    """Return the names of the latent sites of a model as it is written."""
    seeded = numpyro.handlers.seed(model, 0)
    started = numpyro.handlers.substitute(seeded, substitute_fn=numpyro.infer.init_to_uniform)
    sites = numpyro.handlers.trace(started).get_trace(**data)
    return [n for n, site in sites.items() if site["type"] == "sample" and not site["is_observed"]]


def counts_of(trace, latents, parts=()):
    """Return the draws as (chain, draw, parameter), the gradients and the divergences."""
    values = np.dstack([trace.posterior[name].values.reshape(4, 1000, -1) for name in latents])
    steps = sum(
        int(each.sample_stats["n_steps"].sum() + each.warmup_sample_stats["n_steps"].sum())
        for each in parts or [trace]
    )
    return values, steps, int(trace.sample_stats["diverging"].sum())


def with_tracekit(model, data, latents, seed, **options):
    with tempfile.TemporaryDirectory() as folder:
        options |= {"save_warmup": True, "seed": seed, "progress": False}
        trace = tracekit.sample(model, f"{folder}/run.zarr", (), data, **options)
        # The chains' warmups may differ in length, and a trace shows what all of its chains have.
        return counts_of(trace, latents, [trace.select_chains([chain]) for chain in range(4)])


def with_nutpie(model, data, latents, seed, adaptation):
    """Give nutpie the same density, which it calls through Python."""
    import nutpie
    from nutpie.compiled_pyfunc import from_pyfunc

    info = initialize_model(jax.random.key(0), model, model_kwargs=data)
    start, unravel = ravel_pytree(info.param_info.z)
    density = jax.jit(jax.value_and_grad(lambda x: -info.potential_fn(unravel(x))))

    constrain = jax.jit(lambda x: info.postprocess_fn(unravel(x)))
    shapes = {name: constrain(start)[name].shape for name in latents}

    def log_density(x):
        value, gradient = density(x)
        return float(value), np.asarray(gradient)

    def expand(x):
        values = constrain(x)
        return {name: np.array(values[name]).ravel() for name in latents}

    sizes = [(int(np.prod(shape)),) for shape in shapes.values()]
    dtypes = [np.dtype(float)] * len(latents)
    compiled = from_pyfunc(
        start.size, lambda: log_density, lambda *_: expand, dtypes, sizes, latents
    )
    options = {"chains": 4, "tune": 1000, "cores": 1, "progress_bar": False}
    return counts_of(nutpie.sample(compiled, seed=seed, adaptation=adaptation, **options), latents)


def measure(model, sampler, seeds, **options):
    """Return a sampler's figures on a model, or None if the model lacks the form asked for."""
    data, (method, _, form) = data_of(model), sampler.partition("+")
    latents = latents_of(model, data)
    if form.endswith("noncentred") and (model := noncentred(model)) is None:
        return None
    if method.startswith("nutpie-"):
        run = functools.partial(with_nutpie, adaptation=method.removeprefix("nutpie-"))
    else:
        off = {"reparameterize": False} if form in ("noncentred", "written") else {}
        run = functools.partial(with_tracekit, adaptation=method, **options, **off)
    rows = []
    for seed in range(seeds):
        started = time.perf_counter()
        values, gradients, divergences = run(model, data, latents, seed)
        seconds = time.perf_counter() - started
        varying = values[..., values.std(axis=(0, 1)) > 0]  # A Cholesky factor has constants.
        ess = Batch(varying.transpose(2, 0, 1).astype(float, order="C")).ess_bulk().min()
        rows.append((gradients / ess, ess / seconds, divergences))
    gradients, speed, divergences = zip(*rows, strict=True)
    return {
        "gradients_per_ess": round(statistics.geometric_mean(gradients), 1),
        "ess_per_second": round(statistics.median(speed), 1),
        "divergences": sum(divergences),
    }


def models_named(names):
    models = [diamonds_reduced, *(model for suite in SUITES.values() for model in suite)]
    known = {model.__name__: [model] for model in models} | SUITES
    return [model for name in names.split(",") for model in known[name]]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", default="reference")
    parser.add_argument("--samplers", default=SAMPLERS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--precision", default="float64")
    parser.add_argument("--warmup", type=int, help="By default, tracekit chooses.")
    options = parser.parse_args()
    settings = {"precision": options.precision, "warmup": options.warmup}
    numpyro.enable_x64()
    warnings.simplefilter("ignore")
    for sampler in options.samplers.split(","):
        costs = []
        for model in models_named(options.models):
            if figures := measure(model, sampler, options.seeds, **settings):
                costs.append(figures["gradients_per_ess"])
                line = {"sampler": sampler, "model": model.__name__, **figures}
                print(json.dumps(line), flush=True)
        overall = round(statistics.geometric_mean(costs), 1)
        print(json.dumps({"sampler": sampler, "model": "all", "gradients_per_ess": overall}))


if __name__ == "__main__":
    main()
