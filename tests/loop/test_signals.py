import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys

import pytest

import tracekit
from fake_sampler import run
from interruptions import after_each_iteration, assert_same_run
from support import ROOT, committed, environment, spy_sink, wait_until

SIGNALS = {signal.SIGINT: KeyboardInterrupt, signal.SIGTERM: SystemExit, signal.SIGUSR1: SystemExit}


@pytest.fixture(autouse=True)
def usual_handlers():
    """A shell's background job would ignore SIGINT, and pass that on."""
    before = {number: signal.getsignal(number) for number in SIGNALS}
    signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


@contextlib.contextmanager
def started(*arguments):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [sys.executable, *arguments]
    with subprocess.Popen(command, env=environment(), **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize("number", SIGNALS)
def test_a_signal_mid_commit_stops_the_run_and_then_reaches_the_users_handler(
    target, monkeypatch, unbroken, number
):
    heard = []

    def handler(*_):
        heard.append(tracekit.open(target).status)

    def during(manifest):
        if manifest.progress:
            os.kill(os.getpid(), number)

    signal.signal(number, handler)
    with monkeypatch.context() as patch:
        after_each_iteration(
            patch.setattr, lambda context, _: wait_until(lambda: context.stop.reason)
        )
        with pytest.raises(SIGNALS[number]):
            run(target, sink=spy_sink(commit=during), commit_interval=0)
    assert heard == ["stopped"]
    assert signal.getsignal(number) is handler
    assert_same_run(run(target), unbroken)


SLOW_MODEL = """
import sys, time, tracekit, fake_sampler

def pause(*_):
    print("transition", flush=True)
    time.sleep(float(sys.argv[2]))

fake = fake_sampler.Fake(before_iteration=pause)
tracekit.sample(fake, sys.argv[1], warmup=0, chains=1, resume=True)
print("carried on")
"""

SLOW_JAX_MODEL = """
import sys, time, jax, numpyro, numpyro.distributions as dist, tracekit

def pause(x):
    print("transition", flush=True)
    time.sleep(float(sys.argv[2]))

class Slow(numpyro.infer.BarkerMH):
    def sample(self, state, *arguments):
        jax.debug.callback(pause, state.i)
        return super().sample(state, *arguments)

kernel = Slow(lambda: numpyro.sample("x", dist.Normal()))
tracekit.sample(kernel, sys.argv[1], warmup=0, chains=1, resume=True)
print("carried on")
"""

with_each_sampler = pytest.mark.parametrize(
    "script",
    [
        pytest.param(SLOW_MODEL, id="fake"),
        pytest.param(SLOW_JAX_MODEL, id="JAX", marks=pytest.mark.slow),
    ],
)


@with_each_sampler
def test_sigterm_in_a_slow_transition_commits_it_and_ends_the_script(target, script):
    with started("-c", script, target, "0.5") as process:
        for _ in range(2):
            assert process.stdout.readline() == "transition\n"
        process.terminate()
        out, err = process.communicate(timeout=30)
    assert process.returncode == 75
    assert "carried on" not in out
    assert "Stopped by SIGTERM" in err
    assert "resume=True" in err
    assert "Traceback" not in err
    trace = tracekit.open(target)
    assert (trace.status, trace.draws) == ("stopped", 2 + out.count("transition"))


@with_each_sampler
def test_a_second_ctrl_c_does_not_wait_for_the_transition(target, script):
    with started("-c", script, target, "600") as process:
        assert process.stdout.readline() == "transition\n"

        def interrupt():
            process.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                return process.wait(0.5)

        assert interrupt() is None
        assert wait_until(interrupt, 30) in (-signal.SIGINT, 130)
    assert tracekit.verify(target, progress=False).draws == 0


@pytest.mark.slow
def test_the_command_exits_with_75_until_the_run_is_finished(target):
    command = ["-m", "tracekit", "sample", ROOT / "examples/eight_schools.py", target, "--resume"]
    command += ["--thin=100", "--chains=1", "--commit-interval=0.1"]
    with started(*command, "--draws=100000000") as process:
        seen = wait_until(lambda: min(committed(target)))
        process.send_signal(signal.SIGUSR1)
        assert process.wait(30) == 75
    with started(*command, "--draws=100000000", "--max-time=0.2") as process:
        assert process.wait(120) == 75
    draws = tracekit.open(target).draws
    assert draws > seen
    with started(*command, f"--draws={100 * (draws + 2)}") as process:
        assert process.wait(120) == 0
    assert tracekit.open(target).draws == draws + 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "asked"), [(signal.SIGUSR1, "requeue 7\n"), (signal.SIGTERM, "")]
)
def test_the_slurm_script_of_the_docs_is_queued_again_unless_cancelled(tmp_path, number, asked):
    (script,) = re.findall(
        r"```bash\n(.*?)```", (ROOT / "docs/long-runs.md").read_text(), re.DOTALL
    )
    shutil.copy(ROOT / "examples/eight_schools.py", tmp_path / "model.py")
    (tmp_path / "scontrol").write_text('#!/bin/sh\necho "$@" > asked\n')
    (tmp_path / "asked").touch()
    (tmp_path / "scontrol").chmod(0o755)
    path = os.pathsep.join([str(tmp_path), os.path.dirname(sys.executable), os.environ["PATH"]])
    flags = ["--thin=100", "--chains=1", "--commit-interval=0.1", "--draws=100000000"]
    options = {"cwd": tmp_path, "env": environment(PATH=path, SLURM_JOB_ID="7")}
    with subprocess.Popen(["bash", "-c", script, "job", *flags], **options) as job:
        try:
            wait_until(lambda: min(committed(tmp_path / "run.zarr")))
        finally:
            job.send_signal(number)
        assert job.wait(30) == 75
    assert (tmp_path / "asked").read_text() == asked
