"""A PyMC model that needs a compound step. As a script, it samples on two processes."""

import json
import sys

import numpy as np
import pymc as pm

import tracekit


def model():
    with pm.Model(coords={"k": ["a", "b"]}) as model:
        x, scale = pm.Normal("x", dims="k"), pm.HalfNormal("scale")
        count, other = pm.Poisson("count", 3), pm.Poisson("other", 1)
        pm.Deterministic("sum", x + count + other, dims="k")
        pm.Deterministic("picked", x[count % 2])
        pm.Normal("y", x + pm.Data("shift", 1.0), scale + 1, observed=np.ones(2), dims="k")
    return model


def options(**changes):
    given = {"draws": 20, "tune": 15, "chains": 2, "cores": 1, "random_seed": 1}
    return given | {"model": model(), "progressbar": False, "nuts_sampler": "pymc", **changes}


if __name__ == "__main__":
    backend = tracekit.pymc_backend(sys.argv[1], commit_interval=0.1)
    result = pm.sample(**options(**json.loads(sys.argv[2]), cores=2), trace=backend)
    print(json.dumps(dict(result.posterior.sizes)))
