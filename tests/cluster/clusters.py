"""The runs that the tests of clusters share."""

import os

import numpy as np
import numpyro
import numpyro.distributions as dist

import tracekit
from fake_sampler import Fake, slow
from support import wait_until

Y = np.linspace(-1, 1, 40)
OPTIONS = {
    "warmup": 100,
    "chains": 3,
    "save_warmup": True,
    "precision": "float64",
    "progress": False,
}
SLOW = slow(0.003)
"""It makes a few hundred draws a second, so that a test can step in."""


def model(y):
    x = numpyro.sample("x", dist.Normal().expand([len(y)]))
    numpyro.deterministic("z", x[:, None] * x[:5])
    with numpyro.plate("row", len(y)):
        numpyro.sample("y", dist.Normal(x, 3), obs=y)


def run_model(target, draws=600, **options):
    """Sample `model` with the real sampler."""
    return tracekit.sample(model, target, (Y,), **{**OPTIONS, "draws": draws, **options})


def run(target, fake=None, draws=600, **options):
    """Sample with the fake sampler."""
    return tracekit.sample(fake or Fake(), target, **{**OPTIONS, "draws": draws, **options})


def pids(client):
    wait_until(lambda: len(client.nthreads()) == 2)
    return client.run(os.getpid)
