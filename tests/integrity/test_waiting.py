"""A store that stalls is reported, and after a request to stop it is given up."""

import _thread
import dataclasses
import json
import signal
import subprocess
import sys
import threading
import time

import numpyro
import numpyro.distributions as dist
import pytest

import tracekit
from support import (
    committed,
    draws,
    environment,
    holds_draws,
    schema,
    spy_sink,
    wait_until,
    write,
)
from tracekit import TracekitWarning, TraceWriter
from tracekit.waiting import preserve_interrupts

OPTIONS = {"warmup": 10, "draws": 10**7, "chains": 1, "commit_interval": 0.05, "progress": False}


def model():
    numpyro.sample("x", dist.Normal())


@pytest.fixture(autouse=True)
def short_limits(monkeypatch):
    limits = {"FIRST_REPORT": 0.5, "STOP_TIMEOUT": 1.0, "INTERRUPT_TIMEOUT": 0.2}
    for name, seconds in {**limits, "_POLL_INTERVAL": 0.05}.items():
        monkeypatch.setattr(f"tracekit.supervision.{name}", seconds)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def released():
    """What a stalled sink waits for. It comes when the test is over."""
    yield (event := threading.Event())
    event.set()


def test_a_stall_is_reported_while_it_lasts_and_is_waited_out(target, released, recwarn):
    def stall(block):
        if holds_draws(block) and not released.is_set():
            wait_until(lambda: recwarn.list)
            time.sleep(1.2)  # longer than a stopping run would wait
            released.set()

    assert write(target, sink=spy_sink(append=stall)).status == "complete"
    assert f"Still waiting for {target}" in str(recwarn.pop(TracekitWarning).message)


@pytest.mark.parametrize(
    ("method", "how", "raised"),
    [
        ("append", signal.SIGTERM, SystemExit),
        ("commit", signal.SIGINT, KeyboardInterrupt),
        ("commit", "max_time", tracekit.SinkError),
        ("declare", signal.SIGTERM, SystemExit),
    ],
)
@pytest.mark.slow
def test_a_stalled_store_is_given_up_after_a_request_to_stop(target, released, method, how, raised):
    def stall(_):
        if not released.is_set():
            if how != "max_time":
                signal.raise_signal(how)
            released.wait(120)

    with pytest.warns(TracekitWarning, match="Stopped by callback"):
        before = tracekit.sample(model, target, **OPTIONS, callback=lambda trace: trace.draws > 0)
    sink, limit = spy_sink(**{method: stall}), 0 if how == "max_time" else None
    with pytest.warns(TracekitWarning) as said, pytest.raises(raised) as caught:
        tracekit.sample(model, target, **OPTIONS, sink=sink, resume=True, max_time=limit)
    assert "It will be given up after 1 s" in str(said[0].message)
    assert "Its last commit is kept" in f"{caught.value} {said[-1].message}"
    assert tracekit.verify(target, progress=False).draws == before.draws


@pytest.mark.slow
def test_a_slow_store_that_is_getting_on_may_finish(target):
    def slowly(manifest):
        for _ in range(10):  # twice as long as a stall is allowed
            time.sleep(0.2)
            tracekit.note_progress()

    with pytest.warns(TracekitWarning, match="Stopped by max_time"):
        trace = tracekit.sample(
            model, target, **OPTIONS, sink=spy_sink(finalize=slowly), max_time=0
        )
    assert tracekit.open(target).status == trace.status == "stopped"


@pytest.mark.parametrize("copies", [False, True])
def test_a_large_stopped_run_is_finalized_unless_that_copies_it(target, monkeypatch, copies):
    monkeypatch.setattr("tracekit.run.run.MAX_QUICK_COPY_BYTES", 0)
    finalized = []
    flags = {"plain_readers_see_commits": False, "finalize_copies": copies}
    sink = dataclasses.replace(spy_sink(finalize=finalized.append), **flags)
    with pytest.warns(TracekitWarning, match="Stopped by callback"):
        tracekit.sample(model, target, **OPTIONS, sink=sink, callback=lambda t: t.draws > 0)
    assert (tracekit.open(target).status, bool(finalized)) == ("stopped", not copies)


@pytest.mark.filterwarnings("ignore:Still waiting")
@pytest.mark.parametrize("wait", ["create", "append", "flush", "finalize", "convert"])
def test_ctrl_c_is_raised_as_itself_from_every_wait(target, released, wait):
    def stall(block):
        if wait == "create" or holds_draws(block):
            time.sleep(0.1)
            _thread.interrupt_main()
            released.wait(120)

    def work():
        if wait == "convert":
            tracekit.convert(write(target.with_stem("source")), target, sink)
        with TraceWriter(target, schema(1, 300, 5000), sink, "2MiB") as writer:
            writer.append(**draws(0, 0, 300 if wait == "append" else 1, 5000))
            getattr(writer, wait)()

    sink = spy_sink(append=stall)
    with pytest.raises(KeyboardInterrupt):
        work()


def test_the_guard_restores_an_interrupt_that_a_lock_has_hidden():
    lock = threading.RLock()

    def interrupted_inside_a_wait():
        with lock:
            lock.release()
            raise KeyboardInterrupt

    with pytest.raises(RuntimeError):
        interrupted_inside_a_wait()
    with pytest.raises(KeyboardInterrupt):
        preserve_interrupts()(interrupted_inside_a_wait)()
    try:
        raise KeyboardInterrupt
    except KeyboardInterrupt:  # an error while cleaning up after one is still that error
        with pytest.raises(RuntimeError), preserve_interrupts():
            lock.release()


SAMPLING = """
import json, sys, numpyro, numpyro.distributions as dist, tracekit, tracekit.supervision

tracekit.supervision.FIRST_REPORT, tracekit.supervision.STOP_TIMEOUT = 1, 2
options = dict(sink=sys.argv[2], storage_options=json.loads(sys.argv[3]), commit_interval=0.5)
model = lambda: numpyro.sample("x", dist.Normal())
tracekit.sample(model, sys.argv[1], warmup=10, draws=10**6, thin=10, chains=1, **options)
"""


@pytest.mark.slow
@pytest.mark.parametrize("sink", ["zarr", "tensorstore"])
def test_sigterm_ends_a_run_whose_s3_server_has_stopped_answering(s3, relay, sink, released):
    url, options = f"{s3.prefix}/run.zarr", {"sink": sink, "storage_options": s3.options}
    command = [sys.executable, "-c", SAMPLING, url, sink, json.dumps(relay.options)]
    with subprocess.Popen(command, env=environment(), stderr=subprocess.PIPE, text=True) as process:
        try:
            seen = wait_until(lambda: min(committed(url, **options)))
            relay.refuses = lambda *_: released.wait(300)
            assert any("Still waiting for s3://" in line for line in process.stderr)
            process.terminate()
            said = process.communicate(timeout=60)[1]
        finally:
            process.kill()
            released.set()
    assert (process.returncode, "Gave up waiting" in said, "Traceback" in said) == (75, True, False)
    assert tracekit.verify(url, **options, progress=False).draws >= seen
