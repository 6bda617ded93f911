"""Time and peak memory of each model check, at several numbers of observations.

Each runs in a process of its own. The smallest size gives the floor, which the libraries take.

python benchmarks/checks.py /tmp/checks --observations 1000,100000,1000000
"""

import argparse
import json
import subprocess
import sys
import time
import warnings
from pathlib import Path

import numpy as np

import tracekit
from analysis import line
from memory import Stretches

STEPS = (
    *("sample", "prior_predictive", "log_likelihood", "posterior_predictive", "log_prior"),
    *("derive", "loo by group", "loo_pit", "prior_sensitivity", "compare", "report", "refit"),
)


def run_step(step, folder, observations, draws):
    """Run one step on the fit that the earlier ones have left in a folder."""
    data, fit = tuple(np.random.default_rng(1).normal(size=(2, observations))), folder / "fit.zarr"
    data[1][0] = 1e5  # an outlier, so that there is something to refit
    rows, quiet = np.arange(observations), {"progress": False}

    def largest(draw):
        return {"largest": draw["y"].max("y_dim_0")}

    if step == "sample":
        tracekit.sample(line, fit, data, chains=2, draws=draws // 2, warmup=150, **quiet)
    elif step == "prior_predictive":
        tracekit.prior_predictive(folder / "prior.zarr", line, data, draws=draws, **quiet)
    elif step == "derive":
        derived = tracekit.open(fit).derive(largest, "posterior_predictive")
        tracekit.summary(derived, "largest", group="posterior_predictive", **quiet)
    elif step == "loo by group":
        tracekit.loo(fit, groups=rows // 100, **quiet)
    elif step == "refit":
        tracekit.loo(fit, line, data, groups=0 * rows, refit=True, **quiet)
    elif step == "compare":
        tracekit.compare({"one": fit, "other": fit}, **quiet)
    elif step == "report":
        tracekit.report(fit, folder / "report.html", **quiet)
    elif step in ("loo_pit", "prior_sensitivity"):
        getattr(tracekit, step)(fit, **quiet)
    else:
        getattr(tracekit, step)(fit, line, data, **quiet)


def measure(step, folder, observations, draws):
    """Return the seconds and the peak MiB of a step, from a new process."""
    folder.mkdir(parents=True, exist_ok=True)
    options = ["--observations", str(observations), "--draws", str(draws), "--step", step]
    command = [sys.executable, __file__, folder, *options]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--observations", default="1000,100000,1000000")
    parser.add_argument("--draws", type=int, default=200, help="of both chains together")
    parser.add_argument("--step", choices=STEPS, help="run only this one, in this process")
    options = parser.parse_args()
    sizes = [int(size) for size in options.observations.split(",")]
    if options.step:
        warnings.simplefilter("ignore", tracekit.TracekitWarning)  # There are few draws.
        with (stretch := Stretches()):
            started = time.perf_counter()
            run_step(options.step, options.folder, sizes[0], options.draws)
        print(json.dumps({"seconds": time.perf_counter() - started, "peak": stretch.peaks[0]}))
        return
    for step in STEPS:
        found = (measure(step, options.folder / str(size), size, options.draws) for size in sizes)
        cells = (f"{each['seconds']:7.1f} s {each['peak']:5.0f} MiB" for each in found)
        print(f"{step:22}", *cells, flush=True)


if __name__ == "__main__":
    main()
