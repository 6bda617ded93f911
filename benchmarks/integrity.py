"""What the checksums cost: this checkout beside an earlier commit, in one run. Prints JSON.

python benchmarks/integrity.py /tmp/scratch --commit 693ebf8
"""

import argparse
import io
import json
import os
import shutil
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np

import tracekit

ROOT = Path(__file__).parents[1]
SINKS = ("zarr", "tensorstore", "hdf5")
CASES = {
    "large draws": {"chains": 2, "draws": 400, "sizes": [90_000], "block": 20, "commits": 4},
    "small variables": {"chains": 4, "draws": 2000, "sizes": [3] * 30, "block": 50, "commits": 8},
    "512 in lockstep": {"chains": 512, "draws": 1000, "sizes": [50, 1], "block": 10, "commits": 4},
}


def write(target, sink, chains, draws, sizes, block, commits):
    """Write a trace, and return the time that each commit took."""
    variables = [tracekit.Variable(f"x{i}", size) for i, size in enumerate(sizes)]
    schema, rng = tracekit.Schema(chains=chains, draws=draws, variables=variables), np.random
    values = {v.name: rng.default_rng(0).random((chains, block, *v.shape)) for v in variables}
    seconds = []
    with tracekit.TraceWriter(target, schema, sink, "256MiB", lockstep=chains > 4) as writer:
        for done in range(block, draws + 1, block):
            writer.append(posterior=values)
            if done % (draws // commits) == 0:
                seconds.append(timed(writer.flush))
    return seconds


def timed(function, *arguments, **options):
    started = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - started


def measure_once(folder):
    """In a process of either version: time each case on each sink."""
    found = {}
    for sink in SINKS:
        write(small := f"{folder}/first", sink, 2, 100, [1], 100, 1)  # This loads the libraries.
        tracekit.summary(tracekit.open(small, sink), progress=False)
        for name, case in CASES.items():
            target = Path(folder, name)
            found[f"write, {name}, {sink}"] = timed(write, target, sink, **case)
            trace, kind = tracekit.open(target, sink), "moments" if "large" in name else "all"
            chosen = "x1" if "lockstep" in name else None
            seconds = timed(tracekit.summary, trace, chosen, kind=kind, progress=False)
            found[f"summary, {name}, {sink}"] = seconds
            if sink == "zarr":
                found[f"files, {name}"] = sum(path.is_file() for path in target.rglob("*"))
        shutil.rmtree(folder)
        os.sync()
    return found


def commit_growth(folder):
    """Return the time of the last tenth of 2,000 commits over that of the first, for each sink."""
    growth = {}
    for sink in SINKS:
        variables = [tracekit.Variable("x", 2000)]
        schema = tracekit.Schema(chains=4, draws=20_000, variables=variables)
        block, seconds = np.ones((4, 10, 2000)), []
        with tracekit.TraceWriter(f"{folder}/{sink}", schema, sink, "2MiB") as writer:
            for _ in range(2000):
                writer.append(posterior={"x": block})
                seconds.append(timed(writer.flush))
        growth[sink] = round(
            statistics.median(seconds[-200:]) / statistics.median(seconds[:200]), 2
        )
        shutil.rmtree(folder)
    return growth


def compare(folder, commit, repeats):
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        archive = subprocess.run(
            ["git", "archive", commit], cwd=ROOT, capture_output=True, check=True
        )
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
            files.extractall(earlier := Path(scratch, "earlier"), filter="data")
        runs = {earlier: [], ROOT: []}
        for repeat in range(repeats):
            for root in sorted(runs, reverse=repeat % 2):  # Neither always goes first.
                paths = os.pathsep.join(str(root / each) for each in ("", "plugins"))
                command = [sys.executable, __file__, f"{scratch}/traces", "--once"]
                environment = os.environ | {"PYTHONPATH": paths}
                runs[root].append(json.loads(subprocess.check_output(command, env=environment)))
        ratios = {}
        for name in runs[ROOT][0]:
            before, now = (statistics.median(run[name] for run in each) for each in runs.values())
            ratios[name] = {"now": round(now, 3), "ratio": round(now / before, 2)}
        return ratios | {"late commits over early ones": commit_growth(f"{scratch}/traces")}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--commit", default="693ebf8")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--once", action="store_true", help="Time only what is imported.")
    options = parser.parse_args()
    warnings.simplefilter("ignore", tracekit.TracekitWarning)  # The draws repeat, and are no chain.
    if options.once:
        print(json.dumps(measure_once(options.folder)))
    else:
        print(json.dumps(compare(options.folder, options.commit, options.repeats)))
