import os
import random
import signal
import subprocess
import sys
import time

import pytest
import xarray as xr

import tracekit
from support import ROOT, assert_holds_its_draws, committed, python, wait_until, write

ENVIRONMENT = {**os.environ, "PYTHONPATH": str(ROOT / "tests")}

ENDLESS = """
import sys, tracekit
from support import draws, schema

with tracekit.TraceWriter(sys.argv[1], schema(2, 10**5, 2000), memory_budget="4MiB") as writer:
    for start in range(0, 10**5, 7):
        for chain in (0, 1):
            writer.append(**draws(chain, start, start + 7, 2000))
        writer.flush()
        print(start + 7, flush=True)
"""


@pytest.mark.parametrize("seed", range(6))
def test_a_kill_loses_no_committed_draw(target, seed):
    command = [sys.executable, "-c", ENDLESS, target]
    with subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.PIPE) as process:
        try:
            wait_until(lambda: min(committed(target)))
            assert_holds_its_draws(tracekit.open(target), 2000)  # while it is being written
            time.sleep(random.Random(seed).random() / 2)
        finally:
            process.kill()
        promised = int((process.stdout.read().split() or [0])[-1])
    assert process.returncode == -signal.SIGKILL
    trace = tracekit.open(target)
    assert trace.status == "running"
    assert promised <= trace.draws <= promised + 7
    assert_holds_its_draws(trace, 2000)
    xr.testing.assert_equal(xr.open_zarr(target, group="posterior"), trace.posterior)
    assert write(target, overwrite=True).status == "complete"  # a dead writer holds no lock


def test_a_kill_at_any_step_of_an_overwrite_leaves_a_whole_trace_or_a_free_target(tmp_path):
    """The process is forked at each rename in turn, and dies there."""
    steps = python(
        """
        import itertools, os, signal, sys, zarr
        from support import write

        replace = os.replace

        def run(step):
            target, calls = f"{sys.argv[1]}/{step}.zarr", itertools.count()
            write(target, 4)

            def dying(*paths):
                if next(calls) == step:
                    os.kill(os.getpid(), signal.SIGKILL)
                replace(*paths)

            os.replace = dying
            write(target, 9, overwrite=True)
            os._exit(0)

        for step in itertools.count():
            if (child := os.fork()) == 0:
                run(step)
            status = os.waitpid(child, 0)[1]
            if status != signal.SIGKILL:
                print(step if status == 0 else -1)
                break
        """,
        tmp_path,
        env=ENVIRONMENT,
    )
    outcomes = set()
    for step in range(steps + 1):
        target = tmp_path / f"{step}.zarr"
        try:
            trace = tracekit.open(target)
        except tracekit.TargetError:
            outcomes.add("free")
            trace = write(target, 3, 3)
        else:
            outcomes.add((trace.status, trace.draws))
        assert_holds_its_draws(trace)
    assert outcomes == {("complete", 4), "free", ("running", 0), ("complete", 9)}


def test_a_write_that_the_system_refuses_keeps_the_last_commit(target):
    message = python(
        """
        import json, resource, sys, tracekit
        from support import draws, schema

        try:
            with tracekit.TraceWriter(sys.argv[1], schema(1, 100, 2000)) as writer:
                writer.append(**draws(0, 0, 10, 2000))
                writer.flush()
                resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
                writer.append(**draws(0, 10, 100, 2000))
        except tracekit.SinkError as error:
            print(json.dumps(str(error)))
        """,
        target,
        env=ENVIRONMENT,
    )
    assert "File too large" in message
    trace = tracekit.open(target)
    assert (trace.status, trace.draws) == ("failed", 10)
    assert_holds_its_draws(trace, 2000)
    assert not list(target.rglob("*.partial"))
