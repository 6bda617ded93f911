"""One small run of the real sampler, which the tests of resuming share to compile it once."""

import warnings

import numpy as np
import numpyro
import numpyro.distributions as dist

import tracekit

Y = np.array([0.3, 1.2, -0.8])
OPTIONS = {"draws": 60, "warmup": 55, "chains": 2, "save_warmup": True, "progress": False}


def model(y, scale=5.0):
    mu = numpyro.sample("mu", dist.Normal(0, scale))
    with numpyro.plate("town", len(y)):
        level = numpyro.sample("level", dist.Normal(mu, 1))
        numpyro.deterministic("double", 2 * level)
        numpyro.sample("y", dist.Normal(level, 0.5), obs=y)


def run(target, model=model, y=Y, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* transitions after warmup|Stopped by")
        return tracekit.sample(model, target, (y,), **{"resume": True, **OPTIONS, **options})
