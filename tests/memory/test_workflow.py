"""The steps that follow sampling keep their peak from 40 to 400 draws of outer."""

import shutil
import sys

import pytest

from support import environment
from workflow import measure

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="peaks are read from /proc"),
]

BUDGET = 64
STEPS = ["sample", "moments_of_concat", "export_parquet", "convert", "prior_predictive"]


def test_ten_times_the_draws_take_no_more_memory(tmp_path):
    """benchmarks/workflow.py measures the slower steps too."""

    def peak(step, draws):
        variables = environment(TRACEKIT_COMPILE_CACHE=str(tmp_path / "cache"))
        return measure(step, tmp_path / str(draws), draws, f"{BUDGET}MiB", env=variables)["peak"]

    for step in STEPS:
        if step in ("sample", "convert", "prior_predictive"):
            peak(step, 4)  # This fills the cache, since compiling has a higher peak of its own.
        floor, short, long = (peak(step, draws) for draws in (4, 40, 400))
        assert long <= floor + BUDGET, step
        assert long <= 1.05 * short, step
    shutil.rmtree(tmp_path)
