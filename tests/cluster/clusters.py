"""One run that the tests of clusters share, and ways to get at its workers."""

import contextlib
import os

import numpy as np
import numpyro
import numpyro.distributions as dist

import tracekit
from support import assert_same_bits, wait_until

Y = np.linspace(-1, 1, 40)
OPTIONS = {
    "warmup": 100,
    "chains": 3,
    "save_warmup": True,
    "precision": "float64",
    "progress": False,
}


def model(y):
    x = numpyro.sample("x", dist.Normal().expand([len(y)]))
    numpyro.deterministic("z", x[:, None] * x[:5])
    with numpyro.plate("row", len(y)):
        numpyro.sample("y", dist.Normal(x, 3), obs=y)


def two_modes():
    level = numpyro.sample("level", dist.Normal(0, 100))
    numpyro.factor("modes", -2 * (abs(level) - 10) ** 2)


def run(target, draws=600, **options):
    return tracekit.sample(model, target, (Y,), **{**OPTIONS, "draws": draws, **options})


def assert_same_run(trace, alone):
    assert (trace.status, trace.groups) == ("complete", alone.groups)
    for group in alone.groups:
        assert_same_bits(alone[group], trace[group])


def pids(client):
    wait_until(lambda: len(client.nthreads()) == 2)
    return client.run(os.getpid)


def _pace(seconds):
    import time

    from tracekit.run.loop import ChainThread

    usual = ChainThread.usual = getattr(ChainThread, "usual", ChainThread.resize_blocks)

    def slowly(thread, *_):
        thread.max_work = dict.fromkeys(thread.max_work, 400)
        time.sleep(seconds)

    ChainThread.resize_blocks = slowly if seconds else usual


@contextlib.contextmanager
def slowed(client):
    """The present workers then make some hundred draws a second, so that a test can step in."""
    pids(client)
    client.run(_pace, 0.1)
    try:
        yield
    finally:
        pids(client)
        client.run(_pace, 0)
