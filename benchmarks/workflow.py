"""The work that follows sampling, on outer: seconds, and peak memory in MiB, as JSON.

python benchmarks/workflow.py table /tmp/workflow     # every step, at 4, 100 and 1,000 draws
python benchmarks/workflow.py moments /tmp/workflow/100 --draws 100
"""

import argparse
import json
import shutil
import subprocess
import sys
import time
import warnings
from pathlib import Path

import tracekit
from memory import peak

OPTIONS = {"warmup": 200, "precision": "float64", "progress": False, "overwrite": True}


def product(posterior):
    return {"z": posterior["x"] * posterior["y"]}


class Steps:
    """Each method is one step. They share a folder, which `sample` must fill first."""

    def __init__(self, folder, draws, budget):
        self.folder, self.draws = Path(folder), draws
        self.options = {"memory_budget": budget, "progress": False}

    @property
    def outer(self):
        from workloads import outer  # Steps that need no model do not import JAX.

        return outer

    def latents(self):
        return tracekit.open(self.folder / "latents.zarr")

    def computed(self):
        return self.latents().with_model(self.outer)

    def _sample(self, name, **options):
        options = OPTIONS | self.options | options
        tracekit.sample(self.outer, self.folder / name, draws=self.draws, **options)

    def sample(self):
        self._sample("latents.zarr", deterministics=False)

    def warm_start(self):
        self._sample("more.zarr", deterministics=False, warm_start=self.latents(), warmup=100)

    def summary_with_model(self):
        return tracekit.summary(self.computed(), "z", **self.options)

    def summary_derive(self):
        return tracekit.summary(self.latents().derive(product), "z", **self.options)

    def moments(self):
        tracekit.summary(self.computed(), "z", kind="moments", **self.options)

    def moments_of_concat(self):
        halves = [self.latents().select_chains(chains) for chains in ([0, 1], [2, 3])]
        view = tracekit.concat(halves).select(draws=slice(None, None, 2)).derive(product)
        tracekit.summary(view, kind="moments", **self.options)

    def convert(self):
        tracekit.convert(self.computed(), self.folder / "copy.zarr", **self.options)
        shutil.rmtree(self.folder / "copy.zarr")

    def export_csv(self):
        tracekit.export(self.computed(), "/dev/null", **self.options)

    def export_parquet(self):
        tracekit.export(self.latents(), self.folder / "draws.parquet", **self.options)

    def log_prior(self):
        tracekit.log_prior(self.latents(), self.outer, **self.options)

    def prior_predictive(self):
        copy = tracekit.convert(self.latents(), self.folder / "prior.zarr", progress=False)
        tracekit.prior_predictive(copy, self.outer, draws=self.draws, **self.options)
        shutil.rmtree(self.folder / "prior.zarr")

    def sample_stored(self):
        self._sample("stored.zarr")

    def summary_stored(self):
        return tracekit.summary(self.folder / "stored.zarr", "z", **self.options)

    def moments_stored(self):
        tracekit.summary(self.folder / "stored.zarr", "z", kind="moments", **self.options)


STEPS = [
    name
    for name, step in vars(Steps).items()
    if callable(step) and name[0] != "_" and name not in ("latents", "computed")
]


def measure(step, folder, draws, budget="256MiB", **options):
    """Run one step in a process of its own."""
    command = [sys.executable, __file__, step, folder, "--draws", draws, "--budget", budget]
    printed = subprocess.check_output(list(map(str, command)), text=True, **options)
    return json.loads(printed.splitlines()[-1])


def table(folder, steps, budget):
    import pandas as pd

    print("| step | floor, MiB | 100 draws | 1,000 draws | seconds, 100 | seconds, 1,000 |")
    for step in steps:
        measure(step, f"{folder}/4", 4, budget)  # This fills the compile cache.
        runs = [measure(step, f"{folder}/{draws}", draws, budget) for draws in (4, 100, 1000)]
        cells = [f"{run['peak']:.0f}" for run in runs] + [f"{r['seconds']:.1f}" for r in runs[1:]]
        print(f"| {step} | {' | '.join(cells)} |", flush=True)
    for store in Path(folder, "1000").glob("*.zarr"):
        size = sum(file.stat().st_size for file in store.rglob("*") if file.is_file())
        print(f"{store.name}: {size / 2**20:.1f} MiB")
    tables = {path.stem: pd.read_pickle(path) for path in Path(folder, "1000").glob("*.pickle")}
    for name, found in tables.items() if "summary_stored" in tables else ():
        print(f"{name} equals summary_stored: {found.equals(tables['summary_stored'])}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=["table", *STEPS])
    parser.add_argument("folder")
    parser.add_argument("--draws", type=int, default=1000)
    parser.add_argument("--budget", default="256MiB")
    parser.add_argument("--steps", default=",".join(STEPS), help="for the table")
    options = parser.parse_args()
    if options.step == "table":
        table(options.folder, options.steps.split(","), options.budget)
        return
    warnings.simplefilter("ignore", tracekit.TracekitWarning)
    Path(options.folder).mkdir(parents=True, exist_ok=True)
    started = time.perf_counter()
    result = getattr(Steps(options.folder, options.draws, options.budget), options.step)()
    print(json.dumps({"seconds": time.perf_counter() - started, "peak": peak()}))
    if result is not None:
        result.to_pickle(Path(options.folder, f"{options.step}.pickle"))


if __name__ == "__main__":
    main()
