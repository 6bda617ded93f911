"""This tree beside an earlier commit, in turns: the speed of sinks and gradients, and whole runs.

python benchmarks/against_commit.py 693ebf8
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import compare

ROOT = Path(__file__).absolute().parents[1]


def using(tree):
    """Have child processes import tracekit and its sinks from this tree."""
    return mock.patch.dict(os.environ, PYTHONPATH=f"{tree}{os.pathsep}{tree}/plugins")


def sink_speeds(scratch):
    command = [sys.executable, ROOT / "benchmarks/sinks.py", scratch, "--repeats=1"]
    speeds = json.loads(subprocess.check_output(command))
    return {f"{sink}, MiB/s": row["MiB/s"] for sink, row in speeds.items() if sink != "plain"}


def gradient_times(scratch):
    command = [sys.executable, ROOT / "benchmarks/gradient_time.py"]
    variables = os.environ | {"TRACEKIT_COMPILE_CACHE": f"{scratch}/compiled"}
    times = json.loads(subprocess.check_output(command, env=variables))
    return {f"{name}, µs a gradient": value for name, value in times.items()}


def whole_run(workload, scratch):
    with tempfile.TemporaryDirectory(dir=scratch) as empty_cache:
        row = compare.run_once("tracekit-cold", workload, compare.CASES[workload][0], empty_cache)
    return {f"{workload}, s": row["seconds"], f"{workload}, peak MiB": row["peak_mib"]}


MEASURES = {
    "sinks": sink_speeds,
    "gradients": gradient_times,
    "outer": partial(whole_run, "outer"),
    "logistic": partial(whole_run, "logistic"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--measures", default=",".join(MEASURES))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        archive = subprocess.check_output(["git", "archive", options.commit], cwd=ROOT)
        subprocess.run(["tar", "x"], input=archive, cwd=scratch, check=True)
        trees = {"then": scratch, "now": ROOT}
        for tree in trees.values():
            packages = [f"{tree}/tracekit", f"{tree}/plugins"]
            subprocess.run([sys.executable, "-m", "compileall", "-q", *packages], check=True)
        for measure in (MEASURES[name] for name in options.measures.split(",")):
            rows = {name: [] for name in trees}
            for repeat in range(options.repeats):
                for name in sorted(trees, reverse=repeat % 2):  # neither always goes first
                    with using(trees[name]):
                        rows[name].append(measure(scratch))
            for figure in rows["now"][0]:
                then, now = (statistics.median(r[figure] for r in rows[name]) for name in trees)
                line = {"figure": figure, "then": round(then, 1), "now": round(now, 1)}
                print(json.dumps({**line, "ratio": round(now / then, 3)}), flush=True)


if __name__ == "__main__":
    main()
