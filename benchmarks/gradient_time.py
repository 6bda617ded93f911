"""Microseconds for each gradient after warmup, on models that gain nothing from what it learns.

    python benchmarks/gradient_time.py

It uses only the public API, so that `against_commit.py` can run it on an earlier commit.
"""

import json
import tempfile
import time
import warnings

import hierarchies
import tracekit
import workloads

CASES = {
    "600 normals": (workloads.plain, {"size": 600}, 20_000),
    "strong": (hierarchies.strong, {}, 60_000),
    "logistic": (workloads.logistic, workloads.logistic_data(), 600),
}


def microseconds(model, data, draws):
    """Take the difference between a short and a long run, once both have been compiled."""
    runs = []
    for count in (100, 100, 100 + draws):
        with tempfile.TemporaryDirectory() as folder:
            options = {"chains": 1, "warmup": 300, "precision": "float64", "progress": False}
            started = time.perf_counter()
            trace = tracekit.sample(model, f"{folder}/run.zarr", (), data, draws=count, **options)
            runs.append((time.perf_counter() - started, int(trace.sample_stats["n_steps"].sum())))
    (short, few), (long, many) = runs[1:]
    return 1e6 * (long - short) / (many - few)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(json.dumps({name: microseconds(*case) for name, case in CASES.items()}))
