"""ESS for each draw after a warm start with 100 warmup iterations, over that of a full warmup.

python benchmarks/warm_start.py

"more chains" starts from a fit to the same data, and "refit" from one to half of the rows. "cold"
has the same short warmup and no warm start. Ratios are geometric means over the seeds.
"""

import argparse
import tempfile
import warnings

import numpy as np

import hard_posteriors
import tracekit
import workloads


def cases():
    yield workloads.logistic, workloads.logistic_data(), ["x", "y"]
    radon = hard_posteriors.radon_mn
    yield radon, hard_posteriors.data_of(radon), ["county_idx", "floor_measure", "log_radon"]


def efficiency(trace):
    """Return the smallest and the median bulk ESS, and the smallest for each gradient."""
    ess = tracekit.summary(trace, progress=False)["ess_bulk"]
    return np.array(
        [ess.min(), ess.median(), ess.min() / trace.sample_stats["n_steps"].values.sum()]
    )


def compare(model, data, by_row, seed, folder):
    def run(name, data, **options):
        target, common = f"{folder}/{name}.zarr", {"precision": "float64", "progress": False}
        return tracekit.sample(model, target, (), data, seed=seed, **common, **options)

    full = run("full", data, warmup=1000)
    half = run("half", data | {name: data[name][::2] for name in by_row}, warmup=1000, draws=10)
    starts = {"more chains": full, "refit": half, "cold": None}
    return {
        name: efficiency(run(name, data, warmup=100, warm_start=start)) / efficiency(full)
        for name, start in starts.items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    warnings.simplefilter("ignore", tracekit.TracekitWarning)
    print("| model | start | smallest ESS | median ESS | smallest ESS a gradient | worst seed |")
    for model, data, by_row in cases():
        runs = []
        for seed in range(options.seeds):
            with tempfile.TemporaryDirectory() as folder:
                runs.append(compare(model, data, by_row, seed, folder))
        for name in runs[0]:
            ratios = np.array([run[name] for run in runs])
            cells = [*np.exp(np.log(ratios).mean(axis=0)), ratios[:, 0].min()]
            print(
                f"| {model.__name__} | {name} | {' | '.join(f'{c:.2f}' for c in cells)} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
