"""The memory promise for analyses, as the peak RSS of whole processes. Sizes are in MiB."""

import shutil
import subprocess
import sys

import pytest

import checks
from analysis import make_trace
from support import ROOT, environment, last_json

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="peaks are read from /proc"),
]


def peak(analysis, target, budget):
    command = [
        sys.executable,
        ROOT / "benchmarks/analysis.py",
        analysis,
        target,
        "--budget",
        budget,
    ]
    variables = environment(TRACEKIT_COMPILE_CACHE="off")  # or only the floor would compile
    return last_json(subprocess.run(command, env=variables, capture_output=True, text=True))["peak"]


def test_a_summary_of_ten_times_the_draws_takes_no_more_memory(target):
    peaks = []
    for draws in (4, 200, 2000):
        make_trace(target, None, 4, draws, 6000)
        peaks.append(peak("summary", target, "64MiB"))
    shutil.rmtree(target)
    floor, short, long = peaks
    assert long <= floor + 64
    assert long <= 1.05 * short


def test_200_000_observations_stay_within_the_budget(target):
    peaks = []
    for draws in (7, 100):  # 610 MiB of log likelihoods
        make_trace(target, None, 4, draws, 2)
        peaks.append(
            [peak(name, target, "128MiB") for name in ("loo-model", "log_likelihood", "loo")]
        )
    shutil.rmtree(target)
    for floor, run in zip(*peaks, strict=True):
        assert run <= floor + 128


def test_the_model_checks_of_a_million_observations_stay_within_the_budget(tmp_path, monkeypatch):
    monkeypatch.setenv("TRACEKIT_COMPILE_CACHE", "off")
    sizes = {"floor": 1000, "run": 10**6}  # The run has 610 MiB in each group.
    for step in checks.STEPS:
        floor, run = (checks.measure(step, tmp_path / n, sizes[n], 80)["peak"] for n in sizes)
        assert run <= floor + 256, step
