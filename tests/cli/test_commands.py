"""The commands `sample`, `info` and `sinks`, and how every command reports a mistake."""

import inspect
import json
import signal
import subprocess
import sys

import numpy as np
import pytest

import tracekit
from support import ROOT, assert_same_bits, committed, draws, schema, wait_until
from tracekit.cli import main
from tracekit.cli.sample import sample

COMMAND = [sys.executable, "-m", "tracekit"]
SCHOOLS = str(ROOT / "examples/eight_schools.py")

MODELS = """
import numpyro, numpyro.distributions as dist
from neighbour import SCALE

def line(n, x, y=None):
    slope = numpyro.sample("slope", dist.Normal(0, SCALE))
    numpyro.deterministic("twice", 2 * slope)
    with numpyro.plate("point", n):
        numpyro.sample("y", dist.Normal(slope * x), obs=y)

if __name__ == "__main__":
    raise SystemExit("this must not run")
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "models.py").write_text(MODELS)
    (tmp_path / "neighbour.py").write_text("SCALE = 5")
    (tmp_path / "broken.py").write_text("x = 1\nundefined\n")
    (tmp_path / "syntax.py").write_text("def model(:\n")
    (tmp_path / "data.json").write_text('\ufeff{"n": 2,\r\n"x": [1, 2], "y": [2.1, 3.9]}')
    return tmp_path


@pytest.mark.slow
def test_the_command_gives_the_draws_of_the_function(folder):
    flags = (
        "--data data.json --draws 60 --warmup 50 --chains 2 --seed 3 --thin 2 --save-warmup "
        "--precision float64 --var-names twice --memory-budget 1.5G --target-accept 0.9 "
        '--coords {"point":["a","b"]} --attrs {"study":null} --initial-values {"slope":1}'
    )
    subprocess.run([*COMMAND, "sample", "models.py:line", "a.zarr", *flags.split()], check=True)
    sys.path.insert(0, str(folder))
    from models import line

    expected = tracekit.sample(
        line,
        "b.zarr",
        (2, np.array([1, 2]), np.array([2.1, 3.9])),
        draws=60,
        warmup=50,
        chains=2,
        seed=3,
        thin=2,
        save_warmup=True,
        precision="float64",
        target_accept=0.9,
        initial_values={"slope": 1},
    )
    trace = tracekit.open("a.zarr")
    assert (list(trace.posterior), trace.attrs["study"]) == (["twice"], None)
    assert trace.observed_data["y"].sel(point="b") == 3.9
    assert_same_bits(trace.warmup_posterior, expected.warmup_posterior)
    assert_same_bits(trace.posterior, expected.posterior)


def test_flags_mirror_the_function():
    function, command = (inspect.signature(f).parameters for f in (tracekit.sample, sample))
    python_only = {"model_args", "model_kwargs", "inverse_mass_matrix", "init_strategy", "callback"}
    flags = {name.replace("scheduler", "client"): p.default for name, p in command.items()}
    assert flags["reparameterize"] is True  # which the function takes as "auto"
    flags["reparameterize"] = "auto"
    assert {
        name: default for name, default in flags.items() if name not in ("data", "missing")
    } == {name: p.default for name, p in function.items() if name not in python_only}


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ("sample nothing.py a.zarr", 1, "no model file 'nothing.py'"),
        ("sample models.py a.zarr", 1, "defines no 'model'. Choose from: 'line'"),
        ("sample models.py:lien a.zarr", 1, "Did you mean 'line'"),
        ("sample broken.py a.zarr", 1, "at line 2: NameError"),
        ("sample syntax.py a.zarr", 1, "SyntaxError"),
        ("sample models.py:line a.zarr", 1, "needs 'n', 'x'"),
        ("sample models.py:line a.zarr --data no.json", 1, "Cannot read no.json"),
        ("sample models.py:line a.txt --data data.json", 1, "'.zarr'"),
        ("sample models.py:line a.zarr --data data.json --var-names slop", 1, "'slope'"),
        ("sample models.py:line a.zarr --data data.json --chains 0", 1, "chains must be"),
        ("sample models.py:line a.zarr --data data.json --dims [1]", 1, "dims must be a dict"),
        ("sample models.py:line a.zarr --draws many", 2, "'--draws'"),
        ("sample models.py:line a.zarr --drows 5", 2, "--draws"),
        ("sample models.py", 2, "TARGET"),
        ("smaple", 2, "sample"),
        ("info a.zarr", 1, "no trace at"),
        ("info data.json", 1, "not a trace"),
    ],
)
def test_a_mistake_gets_one_line(folder, capsys, arguments, code, message):
    assert main(arguments.split()) == code
    out, err = capsys.readouterr()
    assert (out, err.count("\n"), err[:7]) == ("", 1, "Error: ")
    assert message in err
    assert not list(folder.glob("a.*"))


def test_info_describes_an_unfinished_trace_and_escapes_the_users_text(target, capsys):
    attrs = {"note": "[red]\x1b[2J", "nan": float("nan")}
    with tracekit.TraceWriter(target, schema(attrs=attrs)) as writer:
        writer.append(**draws(0, 0, 9))
        writer.append(**draws(1, 0, 4))
        writer.flush()
        assert main(["info", str(target)]) == 0
        text = capsys.readouterr().out
        assert main(["info", str(target), "--json"]) == 0
    assert "4 of 20 in every chain; by chain: 9, 4" in text
    assert r"note=[red]\x1b[2J" in text
    facts = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert (facts["status"], facts["chains"], facts["draws"]) == ("running", 2, 4)
    assert facts["bytes"] == 13 * 4 * 8
    assert facts["groups"]["posterior"]["x"]["shape"] == [2, 4, 3]


def test_sinks_lists_zarr(capsys):
    assert main(["sinks", "--json"]) == 0
    listed = {sink["name"]: sink for sink in json.loads(capsys.readouterr().out)}
    assert (listed["zarr"]["suffixes"], listed["zarr"]["problem"]) == ([".zarr"], None)


@pytest.mark.parametrize(
    ("sent", "code", "status"),
    [
        (signal.SIGINT, 75, "stopped"),
        pytest.param(signal.SIGKILL, -9, "running", marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_an_interrupted_run_keeps_its_commits(target, sent, code, status):
    # A shell's background job would pass an ignored SIGINT on to the child.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    flags = ["--draws=100000000", "--thin=1000", "--chains=3", "--commit-interval=0.1"]
    with subprocess.Popen(
        [*COMMAND, "sample", SCHOOLS, target, *flags],
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            seen = wait_until(lambda: min(committed(target)))
            process.send_signal(sent)
            _, err = process.communicate(timeout=60)
        finally:
            process.kill()
    trace = tracekit.open(target)
    assert (process.returncode, trace.status) == (code, status)
    assert "Traceback" not in err
    assert trace.draws >= seen
    assert (trace.posterior["tau"] > 0).all()
