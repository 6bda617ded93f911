"""The memory promise for PyMC models, by both routes. Sizes are in MiB."""

import os
import shutil
import subprocess
import sys

import pytest

from support import ROOT, last_json

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="peaks are read from /proc"),
]


@pytest.mark.parametrize("route", ["runner", "backend"])
@pytest.mark.parametrize(("workload", "draws"), [("outer", 100), ("flood", 10)])
def test_ten_times_the_draws_take_no_more_memory(target, route, workload, draws):
    pytest.importorskip("pymc")
    command = [sys.executable, ROOT / "benchmarks/pymc_memory.py", workload, route, target]
    command += ["--chains=1", "--warmup=30"]
    compiled = os.environ | {"PYTENSOR_FLAGS": ""}

    def measure(count):
        done = subprocess.run(
            [*command, f"--draws={count}"], env=compiled, capture_output=True, text=True
        )
        shutil.rmtree(target, ignore_errors=True)
        return last_json(done)

    # Only the first may have to compile, which peaks above sampling; it is then measured again.
    short, long = measure(draws), measure(10 * draws)
    if long["peak"] < 0.95 * short["peak"]:
        short = measure(draws)
    assert long["trace"] > 680
    assert long["peak"] == pytest.approx(short["peak"], rel=0.05)
