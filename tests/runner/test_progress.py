import contextlib
import os
import pty
import re
import subprocess
import sys
import time

import jax
import nbclient
import nbformat
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import tracekit
from support import holds_draws, spy_sink
from tracekit import progress
from tracekit.run.loop import ChainThread

SCRIPT = """
import numpyro, numpyro.distributions as dist, tracekit

def model():
    numpyro.sample("x", dist.Normal())

trace = tracekit.sample(model, {target!r}, draws=50, warmup=100, chains={chains})
"""


def funnel():
    scale = numpyro.sample("scale", dist.LogNormal(0, 3))
    numpyro.sample("x", dist.Normal(0, scale).expand([9]))


ROUGH = {"draws": 300, "warmup": 100, "chains": 2, "max_tree_depth": 4, "target_accept": 0.4}
ROUGH["adaptation"] = "stan"


def test_a_log_gets_the_size_then_plain_lines_then_a_verdict(target, capsys, monkeypatch):
    monkeypatch.setattr(progress, "FIRST_LOG_GAP", 1e-4)
    pace = ChainThread.resize_blocks  # slowly, or the run would end before anyone looked
    monkeypatch.setattr(
        ChainThread, "resize_blocks", lambda *given: (pace(*given), time.sleep(0.15))
    )
    stats = tracekit.sample(funnel, target, **ROUGH).sample_stats
    out, err = capsys.readouterr()
    lines = err.splitlines()
    assert out == ""
    assert not re.search("[\x1b\r]", err)
    assert "The trace will take 39.3 KiB" in lines[1]
    assert re.search(r"chain 0: warmup, \d+/100 draws, 0 divergent, step size \d", err)
    assert re.search(r"of 39.3 KiB written, .* s left, .* s waiting on the sink", err)
    assert f"Warning: {stats['diverging'].sum().item()} of 600 transitions" in lines[-2]
    assert f"Warning: {stats['reached_max_tree_depth'].sum().item()} of 600" in lines[-1]
    assert "maximum tree depth of 4" in lines[-1]


def test_without_progress_nothing_is_printed_but_problems_are_warnings(target, capsys):
    with pytest.warns(tracekit.TracekitWarning) as caught:
        tracekit.sample(funnel, target, progress=False, thin=300, **ROUGH)
    assert capsys.readouterr() == ("", "")
    assert "of 600 transitions after warmup diverged" in str(caught[0].message)
    assert caught[0].filename == __file__


def test_a_terminal_gets_a_live_table_in_which_text_stays_text(tmp_path):
    script = SCRIPT.format(target=f"{tmp_path}/[bold]\x1b]0;x\x07.zarr", chains=20)
    ours, theirs = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "100"}
    screen = b""
    with subprocess.Popen([sys.executable, "-c", script], stderr=theirs, env=environment) as child:
        os.close(theirs)
        with contextlib.suppress(OSError):  # how Linux says that the other end has closed
            while data := os.read(ours, 4096):
                screen += data
    os.close(ours)
    assert child.returncode == 0, screen
    text = re.sub(r"\x1b\[[\d;?]*[A-Za-z]", "", screen.decode())
    assert r"[bold]\x1b]0;x\x07.zarr" in text
    assert re.search(r"chain +phase +draws +divergences +step size", text)
    assert re.search(r"19 +done +━+ +50/50 +0 +\d", text)
    assert re.search(r"\+13 others +done", text)
    assert "No divergences" in text


def test_a_notebook_gets_one_output_that_is_updated(target):
    cell = nbformat.v4.new_code_cell(SCRIPT.format(target=str(target), chains=2))
    nbclient.execute(nbformat.v4.new_notebook(cells=[cell]), kernel_name="python3")
    (table,) = (out.data["text/html"] for out in cell.outputs if out.output_type == "display_data")
    assert table.count("<td>50/50</td>") == 2
    assert "Stored 2 chains of 50 draws" in "".join(out.get("text", "") for out in cell.outputs)


def test_a_failing_sink_ends_the_run_with_its_cause(target, capsys):
    def fail(block):
        if holds_draws(block):
            raise OSError("the disk is gone")

    with pytest.raises(tracekit.SinkError, match="the disk is gone"):
        tracekit.sample(funnel, target, sink=spy_sink(append=fail), **ROUGH)
    assert tracekit.open(target).status == "failed"
    assert "Ended early" in capsys.readouterr().err


def test_a_model_that_fails_mid_run_keeps_its_draws(target):
    calls = iter(range(62))

    def model():
        x = numpyro.sample("x", dist.Normal())
        x = jax.lax.stop_gradient(x)
        numpyro.deterministic("y", jax.pure_callback(lambda x: x + 0 * next(calls), x, x))

    with pytest.raises(
        tracekit.ModelError, match="Sampling failed: JaxRuntimeError: StopIteration"
    ):
        tracekit.sample(
            model, target, draws=50, warmup=10, chains=2, progress=False, chain_method="sequential"
        )
    trace = tracekit.open(target)
    assert (trace.status, trace.chain_draws[0]) == ("failed", 50)


def test_threads_that_wait_together_count_the_time_once(target, capsys):
    def wide_draws():
        numpyro.deterministic("copies", numpyro.sample("x", dist.Normal()) + np.zeros(50_000))

    sink = spy_sink(append=lambda block: holds_draws(block) and time.sleep(0.005))
    tracekit.sample(wide_draws, target, draws=200, warmup=20, sink=sink, memory_budget="24MiB")
    said = capsys.readouterr().err
    took, waited = re.search(r"in ([\d.]+) s, ([\d.]+) s of it waiting", said).groups()
    assert 0 < float(waited) <= float(took)
