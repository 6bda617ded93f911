import contextlib
import os
import pty
import re
import subprocess
import sys
import time

import nbclient
import nbformat
import pytest

import tracekit
from fake_sampler import Fake, run, slow
from support import holds_draws, spy_sink
from tracekit import progress

SCRIPT = f"""
import sys
sys.path[:0] = {sys.path!r}
import fake_sampler, tracekit

trace = tracekit.sample(fake_sampler.Fake(), {{target!r}}, draws=50, warmup=100, chains={{chains}})
"""
OPTIONS = {"draws": 300, "warmup": 100, "chains": 2}


def test_a_log_gets_the_size_then_plain_lines_then_a_verdict(target, capsys, monkeypatch):
    monkeypatch.setattr(progress, "FIRST_LOG_GAP", 1e-4)
    # It is slowed, or the run would end before anyone looked.
    tracekit.sample(slow(0.004, diverge_every=7, max_block=5), target, **OPTIONS)
    out, err = capsys.readouterr()
    lines = err.splitlines()
    assert out == ""
    assert not re.search("[\x1b\r]", err)
    assert "The trace will take 19.3 KiB" in lines[1]
    assert re.search(r"chain 0: warmup, \d+/100 draws, 0 divergent, step size 0.5", err)
    assert re.search(r"of 19.3 KiB written, .* s left, .* s waiting on the sink", err)
    assert "Warning: 86 of 600 transitions after warmup diverged" in lines[-2]
    assert "Warning: 86 of 600" in lines[-1]
    assert "reached the maximum tree depth" in lines[-1]


@pytest.mark.parametrize(
    ("device", "times"),
    [("NVIDIA GeForce RTX 4090", 1), ("NVIDIA A10", 1), ("NVIDIA A100-SXM4-40GB", 0), ("cpu", 0)],
)
def test_a_card_that_is_slow_in_float64_is_mentioned_once(target, capsys, device, times):
    for draws in (60, 80):
        run(target, Fake(device=device), draws=draws, progress=True)
    assert capsys.readouterr().err.count("precision='float32'") == times


def test_without_progress_nothing_is_printed_but_problems_are_warnings(target, capsys):
    with pytest.warns(tracekit.TracekitWarning) as caught:
        tracekit.sample(Fake(diverge_every=7), target, progress=False, thin=300, **OPTIONS)
    assert capsys.readouterr() == ("", "")
    assert "86 of 600 transitions after warmup diverged" in str(caught[0].message)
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
    assert "Verdict: ok." in text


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
        tracekit.sample(Fake(), target, sink=spy_sink(append=fail), **OPTIONS)
    assert tracekit.open(target).status == "failed"
    assert "Ended early" in capsys.readouterr().err


def test_threads_that_wait_together_count_the_time_once(target, capsys):
    sink = spy_sink(append=lambda block: holds_draws(block) and time.sleep(0.005))
    tracekit.sample(
        Fake(25_000, max_block=5), target, draws=100, warmup=0, sink=sink, memory_budget="24MiB"
    )
    said = capsys.readouterr().err
    took, waited = re.search(r"in ([\d.]+) s, ([\d.]+) s of it waiting", said).groups()
    assert 0 < float(waited) <= float(took)
