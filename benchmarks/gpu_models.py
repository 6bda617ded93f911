"""Models whose products and indexes a GPU treats differently from a CPU, each with its data."""

import numpy as np
import numpyro
import numpyro.distributions as dist

import workloads

GROUPS = 50


def regression(x, y):
    beta = numpyro.sample("beta", dist.Normal(0, 10).expand([x.shape[1]]))
    mean = numpyro.deterministic("mean", x @ beta)
    numpyro.sample("y", dist.Normal(mean, 0.1), obs=y)


def regression_data(rows=1000, columns=32):
    """The noise is so small beside the signal that ten bits cannot resolve it."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, columns))
    return {"x": x, "y": rng.normal(x @ rng.normal(scale=10, size=columns), 0.1)}


def indexed(group, y):
    scale = numpyro.sample("scale", dist.HalfNormal())
    effect = numpyro.sample("effect", dist.Normal(0, scale).expand([GROUPS]))
    numpyro.sample("y", dist.Normal(effect[group]), obs=y)


def indexed_data(rows=1000):
    rng = np.random.default_rng(0)
    group = rng.integers(GROUPS, size=rows)
    return {"group": group, "y": rng.normal(rng.normal(size=GROUPS)[group])}


MODELS = {
    "regression": (regression, regression_data()),
    "indexed": (indexed, indexed_data()),
    "irt": (workloads.irt, workloads.irt_data(persons=200, items=20)),
}
