"""The memory promise for a Stan program. Sizes are in MiB."""

import shutil
import sys

import pytest

from support import python

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="peaks are read from /proc"),
]

PROGRAM = """
parameters { real mu; }
model { mu ~ std_normal(); }
generated quantities { array[1000000] real many = normal_rng(rep_vector(mu, 1000000), 1); }
"""
MEASURE = """
import json, sys, tracekit
from memory import Stretches
from tracekit.run.loop import BlockLoop

advance, stretches = BlockLoop.advance, Stretches()

def measured(*arguments):
    with stretches:
        advance(*arguments)

BlockLoop.advance = measured
options = {"chains": 2, "warmup": 50, "draws": int(sys.argv[1]), "progress": False}
trace = tracekit.sample(tracekit.StanModel("many.stan"), "run.zarr", **options)
last = trace.posterior.isel(chain=-1, draw=-1)
assert abs(last["many"].mean() - last["mu"]) < 0.01
print(json.dumps({"sampling": max(stretches.peaks), "before": stretches.overall}))
"""


def test_a_million_generated_quantities_take_no_more_memory_with_ten_times_the_draws(tmp_path):
    (tmp_path / "many.stan").write_text(PROGRAM)

    def measure(draws):
        shutil.rmtree(tmp_path / "run.zarr", ignore_errors=True)
        return python(MEASURE, draws, cwd=tmp_path)

    _, short, long = map(measure, (2, 20, 200))  # The first compiles. The last stores 3 GB.
    print(short, long)
    assert long == pytest.approx(short, rel=0.05)
