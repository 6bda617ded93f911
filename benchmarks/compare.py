"""tracekit beside NumPyro, nutpie and PyMC's ZarrTrace: whole processes, run in turn.

python benchmarks/compare.py --repeats 3 --chart docs/memory.svg
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

OUTER_IN_NUMPYRO = "numpyro-sequential-float64"  # so that all store the same trace
CASES = {
    "outer": (
        1000,
        [
            "tracekit-cold",
            "tracekit",
            "tracekit-latents-cold",
            "tracekit-latents",
            "nutpie",
            OUTER_IN_NUMPYRO,
            "pymc",
        ],
    ),
    "logistic": (
        500,
        [
            "tracekit-cold",
            "tracekit",
            "tracekit-float32-cold",
            "tracekit-float32",
            *(f"numpyro-{m}" for m in ("sequential", "parallel", "vectorized")),
        ],
    ),
    "nested": (1000, ["tracekit-cold", "tracekit", "nutpie", "numpyro-parallel"]),
}
RUN_ONCE = (OUTER_IN_NUMPYRO, "pymc")  # on outer each takes a minute, and gigabytes
CHART_DRAWS = (100, 400)
NAMES = {
    "tracekit-cold": "tracekit",
    "nutpie": "nutpie",
    OUTER_IN_NUMPYRO: "NumPyro",
    "pymc": "PyMC ZarrTrace",
}


def run_once(contender, workload, draws, cache):
    """Cold is with an empty compile cache, which that run then fills for the warm one."""
    with tempfile.TemporaryDirectory() as folder:
        script = Path(__file__).absolute().with_name("contenders.py")
        name = contender.removesuffix("-cold")
        command = [sys.executable, script, name, workload, str(draws)]
        variables = os.environ | {"TRACEKIT_COMPILE_CACHE": f"{cache}/{name}"}
        os.sync()
        with open(f"{folder}/log", "w+") as log:
            started = time.perf_counter()
            child = subprocess.Popen(command, cwd=folder, env=variables, stdout=log, stderr=log)
            _, status, usage = os.wait4(child.pid, 0)
            seconds, child.returncode = time.perf_counter() - started, status
        if status:
            sys.exit(f"{contender} failed:\n{Path(log.name).read_text()[-2000:]}")
        # In a process of its own: a child's peak would start from this one's.
        ess = subprocess.check_output([sys.executable, __file__, "--ess", f"{folder}/result.npz"])
        gradients = np.load(f"{folder}/result.npz")["gradients"]
    return {
        "seconds": seconds,
        "peak_mib": usage.ru_maxrss / 1024,
        "ess_per_second": float(ess) / seconds,
        "ess_per_gradient": float(ess) / gradients,
    }


def measure(workload, draws, contenders, repeats):
    runs = {contender: [] for contender in contenders}
    for repeat in range(repeats):
        with tempfile.TemporaryDirectory() as cache:
            for contender in (c for c in contenders if not repeat or c not in RUN_ONCE):
                runs[contender].append(run_once(contender, workload, draws, cache))
    medians = {}
    for contender, rows in runs.items():
        medians[contender] = {
            k: float(f"{statistics.median(r[k] for r in rows):.4g}") for k in rows[0]
        }
        line = {"workload": workload, "draws": draws, "sampler": contender, **medians[contender]}
        print(json.dumps(line), flush=True)
    return medians


def draw_chart(peaks, path):
    """`peaks` maps each number of draws to each contender's figures."""
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure((6.4, 3.2), layout="constrained")
    axes = figure.subplots()
    for contender, name in NAMES.items():
        values = [row[contender]["peak_mib"] / 1024 for row in peaks.values()]
        ours = name == "tracekit"
        axes.plot(list(peaks), values, "o-", lw=2.5 if ours else 1.2, ms=4, label=name)
    axes.set(xlabel="draws in each of 4 chains, at 0.7 MB a draw", ylabel="peak memory, GiB")
    axes.set(xlim=(0, None), ylim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", default=",".join(CASES))
    parser.add_argument("--samplers", help="only these")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--chart", metavar="FILE", help="also draw memory against draws")
    parser.add_argument("--ess", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.ess:
        from tracekit.diagnostics.series import Batch

        x = np.load(options.ess)["x"].transpose(2, 0, 1).astype(float, order="C")
        print(Batch(x).ess_bulk().min())
        return
    for workload in options.workloads.split(","):
        draws, contenders = CASES[workload]
        chosen = [c for c in contenders if c in (options.samplers or c).split(",")]
        figures = measure(workload, draws, chosen, options.repeats)
        if options.chart and workload == "outer":
            peaks = {n: measure(workload, n, list(NAMES), 1) for n in CHART_DRAWS}
            draw_chart(peaks | {draws: figures}, options.chart)


if __name__ == "__main__":
    main()
