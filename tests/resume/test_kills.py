import itertools
import json
import subprocess
import sys
from pathlib import Path

import pytest
from resumable import OPTIONS

import fake_sampler
import tracekit
from interruptions import assert_same_run
from support import SINKS, environment, last_json


def kill_until_finished(module, target, sink, options, unbroken, tmp_path):
    command = [sys.executable, Path(__file__).with_name("killing.py"), module, target, sink]
    variables = environment(MARKERS=str(tmp_path))
    done = subprocess.run(
        [*command, json.dumps(options)], env=variables, capture_output=True, text=True
    )
    lives = last_json(done)
    commits = [[c for c in life if c and c != "finalize"] for life in lives]
    for before, after in itertools.pairwise(commits[2:]):
        assert all(sum(after[0][n]) >= sum(before[-1][n]) for n in ("warmup", "draws"))
    in_warmup = [min(life[-1]["warmup"]) < OPTIONS["warmup"] for life in commits if life]
    assert len(in_warmup) >= 20
    assert 5 <= sum(in_warmup) <= len(in_warmup) - 5
    assert lives[:2] == [[], []]
    assert any("finalize" in life for life in lives)
    assert_same_run(tracekit.open(target, sink, options), unbroken)


@pytest.mark.slow
def test_a_run_killed_over_twenty_times_equals_the_unbroken_one(target, unbroken, tmp_path):
    kill_until_finished("resumable", target, "zarr", None, unbroken, tmp_path)


@pytest.mark.slow
def test_the_same_in_every_sink(store, sink, tmp_path):
    unbroken = fake_sampler.run(tmp_path / "unbroken.zarr")
    kill_until_finished("fake_sampler", store, sink, None, unbroken, tmp_path)


@pytest.mark.slow
def test_the_same_on_s3(s3, tmp_path):
    url, unbroken = f"{s3.prefix}/run{SINKS['tensorstore']}", fake_sampler.run(tmp_path / "a.zarr")
    kill_until_finished("fake_sampler", url, "tensorstore", s3.options, unbroken, tmp_path)
