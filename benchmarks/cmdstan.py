"""Converting 2 GB of CmdStan's CSV, beside loading it with CmdStanPy and with ArviZ 0.

python benchmarks/cmdstan.py table /tmp/folder [--arviz-python .venv3.11/bin/python]
"""

import argparse
import json
import os
import resource
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import tracekit
from memory import peak

FIXTURES = Path(__file__).parents[1] / "tests/fixtures/cmdstan"
CHAINS = 2  # as in the fixture, whose settings these files repeat
SHAPES = {"long": (10, 10), "wide": (500, 400)}
BYTES_PER_VALUE = 11.16  # of a standard normal, with CmdStan's 8 significant figures


def make_files(folder, shape, draws):
    """Write a run with two scalars and a matrix. Its rows repeat, which no parser can exploit."""
    folder.mkdir(parents=True)
    text = (FIXTURES / "chain_1.csv").read_text()
    above, _, below = text.partition("lp__")
    comments = [line for line in below.splitlines(keepends=True) if line.startswith("#")]
    names = [f"x.{i + 1}.{j + 1}" for j in range(shape[1]) for i in range(shape[0])]
    header = ",".join([("lp__" + below).partition(",log_lik")[0], *names])
    config = json.loads((FIXTURES / "chain_config.json").read_text())
    config["method"]["sample"]["num_samples"] = draws
    (folder / "chain_config.json").write_text(json.dumps(config))
    for chain in range(1, CHAINS + 1):
        values = np.random.default_rng(chain).normal(size=(500_000 // len(names), len(names) + 2))
        rows = [
            "-5.1,0.9,0.5,3,7,0,6.2," + ",".join(map("{:.8g}".format, v)) + "\n" for v in values
        ]
        with (folder / f"chain_{chain}.csv").open("w") as file:
            file.write(above.replace("num_samples = 30", f"num_samples = {draws}") + header + "\n")
            file.writelines(comments[:4])
            file.writelines(rows[draw % len(rows)] for draw in range(draws))
            file.writelines(comments[4:])


def measure(contender, folder, budget):
    """Return the seconds, without imports, and the peak MiB."""
    files = sorted(map(str, folder.glob("*.csv")))
    if contender == "cmdstanpy":
        import cmdstanpy
    elif contender == "arviz":
        import arviz
    # The peers load everything. One that needs too much should fail alone, not with the machine.
    half_of_memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 2
    resource.setrlimit(resource.RLIMIT_DATA, (half_of_memory, half_of_memory))
    started = time.perf_counter()
    if contender == "cmdstanpy":
        cmdstanpy.from_output_files([*files, folder / "chain_config.json"]).draws()
    elif contender == "arviz":
        arviz.from_cmdstan(files)
    elif contender == "summary":
        tracekit.summary(files, memory_budget=budget, progress=False)
    else:
        tracekit.convert(files, folder / "run.zarr", memory_budget=budget, progress=False)
    return {"seconds": time.perf_counter() - started, "peak": peak()}


def in_own_process(contender, folder, budget="256MiB", python=sys.executable):
    command = [python, __file__, contender, folder, "--budget", budget]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    shutil.rmtree(folder / "run.zarr", ignore_errors=True)
    return None if done.returncode else json.loads(done.stdout.splitlines()[-1])


def table(options):
    for kind, shape in SHAPES.items():
        folder = options.folder / kind
        make_files(folder, shape, 4)
        floor = in_own_process("convert", folder)["peak"]
        shutil.rmtree(folder)
        draws = round(
            options.gigabytes * 1e9 / CHAINS / BYTES_PER_VALUE / (shape[0] * shape[1] + 4)
        )
        make_files(folder, shape, draws)
        size = sum(path.stat().st_size for path in folder.glob("*.csv"))
        print(f"{kind}: {size / 1e9:.2f} GB, {draws:,} draws a chain; floor {floor:.0f} MiB")
        pythons = {
            "convert": sys.executable,
            "cmdstanpy": sys.executable,
            "arviz": options.arviz_python,
        }
        for contender, python in pythons.items():
            if python:
                found = in_own_process(contender, folder, python=python)
                outcome = found and f"{found['seconds']:.1f} s, {found['peak']:,.0f} MiB"
                print(f"  {contender}: {outcome or 'failed'}", flush=True)
        shutil.rmtree(folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["table", "convert", "summary", "cmdstanpy", "arviz"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--budget", default="256MiB")
    parser.add_argument("--gigabytes", type=float, default=2)
    parser.add_argument(
        "--arviz-python", help="an interpreter with ArviZ 0, which has from_cmdstan"
    )
    options = parser.parse_args()
    if options.what == "table":
        table(options)
    else:
        print(json.dumps(measure(options.what, options.folder, options.budget)))


if __name__ == "__main__":
    main()
