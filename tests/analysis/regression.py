"""A small model that the tests of derived groups and LOO share."""

import numpy as np
import numpyro
import numpyro.distributions as dist

import tracekit

X = np.linspace(-2, 2, 30)
Y = 1 + 0.7 * X + np.random.default_rng(0).normal(size=30) / 2
OPTIONS = {"draws": 150, "warmup": 100, "chains": 2, "precision": "float64", "progress": False}


def model(x, y=None):
    line = numpyro.sample("line", dist.Normal(0, 3).expand([2]))
    sigma = numpyro.sample("sigma", dist.HalfNormal())
    numpyro.factor("penalty", -0.01 * sigma)
    with numpyro.plate("row", len(x)):
        mean = numpyro.deterministic("mean", line[0] + line[1] * x)
        numpyro.sample("y", dist.Normal(mean, sigma), obs=y)


def run(target, **options):
    coords = {"row": [f"r{i}" for i in range(len(X))]}
    return tracekit.sample(model, target, (X, Y), coords=coords, **OPTIONS | options)
