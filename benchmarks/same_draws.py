"""Check that a change leaves the draws of some seeded runs bitwise identical.

    python benchmarks/same_draws.py record FOLDER    # before the change
    python benchmarks/same_draws.py compare FOLDER   # after it

`compare` repeats each run, and also resumes a recorded copy that has only half of its draws.
Names of runs may follow the folder.
"""

import argparse
import shutil
import sys
import tempfile
import warnings
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import NUTS, DiscreteHMCGibbs

import tracekit

DRAWS = 60
EFFECTS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
ERRORS = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])


def schools(errors, effects):
    mean = numpyro.sample("mean", dist.Normal(0, 5))
    scale = numpyro.sample("scale", dist.HalfCauchy(5))
    with numpyro.plate("school", len(errors)):
        offset = numpyro.sample("offset", dist.Normal())
        theta = numpyro.deterministic("theta", mean + scale * offset)
        numpyro.sample("effect", dist.Normal(theta, errors), obs=effects)


def mixture():
    side = numpyro.sample("side", dist.Bernoulli(0.4))
    numpyro.sample("x", dist.Normal(side, 1))


def pymc_schools():
    import pymc as pm

    with pm.Model(coords={"school": list("ABCDEFGH")}) as model:
        mean, scale = pm.Normal("mean", 0, 5), pm.HalfCauchy("scale", 5)
        offset = pm.Normal("offset", dims="school")
        theta = pm.Deterministic("theta", mean + scale * offset, dims="school")
        pm.Normal("effect", theta, pm.Data("errors", ERRORS), observed=EFFECTS, dims="school")
    return model


def log_density():
    return tracekit.LogDensity(
        lambda at, scale: -((at["b"] / scale) ** 2).sum() / 2 - (at["a"] - at["b"][0]) ** 2,
        {"b": np.ones(3), "a": 0.5},
        lambda at, scale: {"total": at["b"].sum()},
    )


def runs():
    """Return, by name, a function that makes the model and the options for `sample`."""
    data = {"model_args": (ERRORS, EFFECTS)}
    scales = {"model_args": (np.array([1.0, 2, 3]),)}
    pooled = {"chain_method": "vectorized", "pool_adaptation": True, "chains": 4}
    return {
        "low_rank": (lambda: schools, {**data, "log_likelihood": True, "save_warmup": True}),
        "pooled": (lambda: schools, {**data, **pooled, "adaptation": "fisher", "thin": 2}),
        "stan": (lambda: schools, {**data, "adaptation": "stan", "initial_values": {"scale": 2}}),
        "gibbs": (lambda: DiscreteHMCGibbs(NUTS(mixture)), {}),
        "potential": (
            lambda: NUTS(potential_fn=lambda at: jnp.sum(at["x"] ** 2)),
            {"initial_values": {"x": np.ones(2)}},
        ),
        "log_density": (log_density, {**scales, "adaptation": "fisher"}),
        "log_density_stan": (log_density, {**scales, "adaptation": "stan", "dense_mass": True}),
        "pymc": (pymc_schools, {"log_likelihood": True, "adaptation": "fisher"}),
    }


def sample(name, target, draws):
    make_model, options = runs()[name]
    options = {"chains": 2, "warmup": 150, "seed": 7, "progress": False, **options}
    return tracekit.sample(
        model := make_model(), target, draws=draws, resume=True, **options
    ), model


def sample_and_predict(name, target):
    trace, model = sample(name, target, DRAWS)
    if name in ("low_rank", "pymc"):
        arguments = runs()[name][1].get("model_args", ())
        tracekit.posterior_predictive(trace, model, arguments, seed=3, progress=False)
    return trace


def contents(trace):
    return {
        f"{group}/{name}": (values.dims, values.dtype, values.values.tobytes())
        for group in trace.groups
        for name, values in trace[group].variables.items()
        if values.dtype != object
    }


def compare(name, folder):
    """Print which arrays differ from the recorded ones, and return whether none does."""
    recorded, is_same = contents(tracekit.open(folder / f"{name}.zarr")), True
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copytree(folder / f"{name}-half.zarr", Path(scratch, "resumed.zarr"))
        for kind in ("repeated", "resumed"):
            found = contents(sample_and_predict(name, Path(scratch, f"{kind}.zarr")))
            changed = [path for path in recorded | found if recorded.get(path) != found.get(path)]
            print(f"{name}, {kind}: {', '.join(changed) or 'nothing'} differs", flush=True)
            is_same &= not changed
    return is_same


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["record", "compare"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=list(runs()))
    given = parser.parse_args()
    warnings.simplefilter("ignore", tracekit.TracekitWarning)  # the runs are too short to converge
    if given.action == "compare":
        sys.exit(not all([compare(name, given.folder) for name in given.names]))  # noqa: C419
    for name in given.names:
        sample_and_predict(name, given.folder / f"{name}.zarr")
        sample(name, given.folder / f"{name}-half.zarr", DRAWS // 2)


if __name__ == "__main__":
    main()
