"""One small run that every test of resuming shares, so that it is compiled once."""

import warnings

import numpy as np
import numpyro
import numpyro.distributions as dist

import tracekit
from support import assert_same_bits
from tracekit.run import memory
from tracekit.run.loop import ChainThread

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


def after_each_iteration(patch, action):
    """Call `action(run_context, batch)`, on one thread. `patch` is a function like setattr."""
    append_block = ChainThread.append_block

    def appending(thread, context, batch, *rest):
        block = append_block(thread, context, batch, *rest)
        action(context, batch)
        return block

    patch(memory, "cores", lambda: 1)
    patch(ChainThread, "resize_blocks", lambda *_: None)
    patch(ChainThread, "append_block", appending)


def stop_at(monkeypatch, *iterations):
    """Stop whenever a chain has made so many iterations, warmup included."""

    def action(context, batch):
        chain = batch.snapshot.progress[0]
        if chain.warmup + chain.draws in iterations:
            context.stop.request("the test")

    after_each_iteration(monkeypatch.setattr, action)


def run_to_the_end(target, **options):
    """Returns the trace, and the number of stops on the way."""
    for stops in range(100):
        if (trace := run(target, **options)).status == "complete":
            return trace, stops
    raise AssertionError("the run gets nowhere")


def assert_same_run(trace, unbroken):
    assert (trace.status, trace.groups) == ("complete", unbroken.groups)
    for group in unbroken.groups:
        assert_same_bits(unbroken[group], trace[group])
