"""Effective draws of Stan programs for each CPU second, beside the CmdStan in the folder CMDSTAN.

Each has its defaults and 4 chains on all cores. `rate` counts warmup, sampling and storing, and no
compiling. `cold` is the seconds from the program's text to its draws, with empty caches, and `warm`
is those of the next run. This prints a line of JSON for each, and fails below twice CmdStan's rate.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import tracekit
from tracekit.run.loop import BlockLoop

PROGRAMS = Path(__file__).absolute().parent / "stan"
SEEDS = range(1, 4)


def data_of(name):
    kind = "HARD" if name == "radon_mn" else "REFERENCE"
    return f"{os.environ[f'TRACEKIT_{kind}_POSTERIORS']}/{name}.data.json"


def least_ess(trace):
    return tracekit.summary(trace, progress=False)["ess_bulk"].min()


def run_in_this_process(name, seed):
    """Sample, and print the CPU seconds that all threads took from warmup to the last draw."""
    advance = BlockLoop.advance

    def timed(*arguments):
        started = time.process_time()
        advance(*arguments)
        arguments[1].commit()
        print(time.process_time() - started)

    BlockLoop.advance = timed
    model = tracekit.StanModel(PROGRAMS / f"{name}.stan", data_of(name))
    tracekit.sample(model, f"{seed}.zarr", seed=int(seed), progress=False)


def with_tracekit(name, folder):
    """Yield the wall seconds, the CPU seconds and the ESS of each seed's run."""
    variables = os.environ | {"TRACEKIT_COMPILE_CACHE": f"{folder}/cache"}
    for seed in SEEDS:
        command = [sys.executable, Path(__file__).absolute(), "--run", name, str(seed)]
        started = time.time()
        seconds = float(subprocess.check_output(command, cwd=folder, env=variables))
        yield time.time() - started, seconds, least_ess(f"{folder}/{seed}.zarr")


def with_cmdstan(name, folder):
    import cmdstanpy

    started = time.time()
    model = cmdstanpy.CmdStanModel(stan_file=shutil.copy(PROGRAMS / f"{name}.stan", folder))
    for seed in SEEDS:
        before = sum(os.times()[2:4])
        output = f"{folder}/{seed}"
        model.sample(data_of(name), chains=4, seed=seed, show_progress=False, output_dir=output)
        seconds = time.time() - started, sum(os.times()[2:4]) - before
        yield *seconds, least_ess(f"{output}/*.csv")
        started = time.time()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", default="kidiq,arK,radon_mn,diamonds")
    parser.add_argument("--run", nargs=2, help=argparse.SUPPRESS)
    given, behind = parser.parse_args(), []
    if given.run:
        return run_in_this_process(*given.run)
    for name in given.models.split(","):
        rates = {}
        for sampler, runs in {"tracekit": with_tracekit, "cmdstan": with_cmdstan}.items():
            with tempfile.TemporaryDirectory() as folder:
                wall, cpu, ess = np.transpose(list(runs(name, folder)))
            rates[sampler] = np.median(ess / cpu)
            figures = {
                "rate": rates[sampler],
                "cold": wall[0],
                "warm": wall[1],
                "ess": np.median(ess),
            }
            rounded = {key: round(value, 1) for key, value in figures.items()}
            print(json.dumps({"model": name, "sampler": sampler} | rounded), flush=True)
        behind += [name] if rates["tracekit"] < 2 * rates["cmdstan"] else []
    return f"tracekit is not twice as fast on {', '.join(behind)}." if behind else None


if __name__ == "__main__":
    sys.exit(main())
