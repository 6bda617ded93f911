"""The memory promise on a cluster. Sizes are in MiB."""

import shutil
import subprocess
import sys

import pytest

from support import ROOT, last_json


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="peaks are read from /proc")
def test_the_client_is_flat_over_ten_times_the_draws_and_workers_keep_to_the_budget(target):
    pytest.importorskip("distributed")
    command = [sys.executable, ROOT / "benchmarks/dask_memory.py", "outer", target]
    flags = ["--chains=2", "--draws=2,100,1000", "--commit-interval=2"]
    floor, short, long = last_json(
        subprocess.run([*command, *flags], capture_output=True, text=True)
    )
    shutil.rmtree(target)
    assert long["trace"] > 1300
    assert long["client"] <= 1.05 * short["client"]
    assert long["worker"] <= floor["worker"] + 256
