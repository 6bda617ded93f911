"""Stopping a run at chosen iterations, and comparing it with one that was never stopped."""

import functools
import itertools
import os
import signal

from support import assert_same_bits
from tracekit.run import memory
from tracekit.run.loop import ChainThread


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


def run_to_the_end(run, target, **options):
    """Call `run` until the trace is complete. Return it, and the number of stops on the way."""
    for stops in range(100):
        if (trace := run(target, **options)).status == "complete":
            return trace, stops
    raise AssertionError("the run gets nowhere")


def assert_same_run(trace, unbroken):
    assert (trace.status, trace.groups) == ("complete", unbroken.groups)
    for group in unbroken.groups:
        assert_same_bits(unbroken[group], trace[group])


def is_draft(file):
    """Return whether this is the descriptor of a file that no reader sees before it is renamed."""
    return isinstance(file, int) and os.readlink(f"/proc/self/fd/{file}").endswith(".partial")


def kill_at_each_step(prepare, act):
    """Run `act(step)` in a fork that dies at its step-th change to a file. Return how many died.

    `prepare(step)` comes first. The calling process must have started no thread.
    """
    step = 0
    while True:
        if (child := os.fork()) == 0:
            prepare(step)
            die_at_change(step)
            act(step)
            os._exit(0)
        if (status := os.waitpid(child, 0)[1]) != signal.SIGKILL:
            assert status == 0
            return step
        step += 1


def die_at_change(step):
    calls = itertools.count()

    def dying(usual, file, *rest, **options):
        if not is_draft(file) and next(calls) == step:
            os.kill(os.getpid(), signal.SIGKILL)
        return usual(file, *rest, **options)

    for name in ("replace", "rename", "rmdir", "unlink", "pwrite"):
        setattr(os, name, functools.partial(dying, getattr(os, name)))
