"""Whether default settings sample the hard posteriors correctly, or warn. Prints lines of JSON.

python benchmarks/correctness.py stranded
python benchmarks/correctness.py orbits
python benchmarks/correctness.py agreement --references FOLDER
"""

import argparse
import itertools
import json
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from numpyro import handlers
from numpyro.infer.reparam import LocScaleReparam

import hard_posteriors
import tracekit
import workloads
from hard_posteriors import CENTRED_SITES, MODELS, data_of

STRANDED_BELOW = 1000
"""Within one of these posteriors, the log density ranges over a few hundred at most."""
MIN_SHARE_OF_MOVES = 0.02


def sample(model, target, data, **options):
    """Return the trace, and the warnings that came with it."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trace = tracekit.sample(model, target, (), data, progress=False, **options)
    return trace, [str(w.message) for w in caught if w.category is tracekit.TracekitWarning]


def stranded_chains(trace):
    """Return the chains that hardly move, or whose log density is far below the best chain's."""
    log_density = trace.sample_stats["lp"].values
    medians, moves = np.median(log_density, axis=1), (np.diff(log_density) != 0).mean(axis=1)
    is_sound = (medians > medians.max() - STRANDED_BELOW) & (moves > MIN_SHARE_OF_MOVES)
    return np.flatnonzero(~is_sound).tolist()


def make_reference(model, draws=5000):
    """Summarise long chains of NumPyro's own NUTS, with short steps, on the non-centred form."""
    config = {site: LocScaleReparam(0) for site in CENTRED_SITES.get(model, ())}
    options = {"adaptation": "stan", "target_accept": 0.99, "precision": "float64", "seed": 1000}
    with tempfile.TemporaryDirectory() as folder:
        non_centred = handlers.reparam(model, config)
        trace, _ = sample(non_centred, f"{folder}/run.zarr", data_of(model), draws=draws, **options)
        return tracekit.summary(trace, progress=False)


def errors_from(reference, table):
    """Return each mean's distance from the reference's, in combined Monte Carlo errors."""
    reference = reference.loc[table.index]
    combined = np.hypot(table["mcse_mean"], reference["mcse_mean"])
    return abs(table["mean"] - reference["mean"]) / combined


def stored_reference(model, folder):
    path = Path(folder, f"{model.__name__}.csv")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        make_reference(model).to_csv(path)
    return pd.read_csv(path, index_col=0)


def measure(model, question, references, **options):
    with tempfile.TemporaryDirectory() as folder:
        chains = 16 if question == "stranded" else 4
        trace, said = sample(model, f"{folder}/run.zarr", data_of(model), chains=chains, **options)
        if question == "stranded":
            medians = np.median(trace.sample_stats["lp"], axis=1)
            return {"stranded": stranded_chains(trace), "lp_range": round(float(np.ptp(medians)))}
        with warnings.catch_warnings(action="ignore"):  # it repeats what `sample` said
            table = tracekit.summary(trace, progress=False)
    reference = stored_reference(model, references)
    return {
        "largest_error": round(errors_from(reference, table).max(), 1),
        "largest_r_hat": round(table["r_hat"].max(), 3),
        "reference_r_hat": round(reference["r_hat"].max(), 3),
        "warnings": said,
    }


def most_steps(size):
    """Return the most steps a draw that any of 48 chains averages on independent normals."""
    with tempfile.TemporaryDirectory() as folder:
        trace, _ = sample(workloads.plain, f"{folder}/run.zarr", {"size": size}, chains=48)
        return trace.sample_stats["n_steps"].mean("draw").max().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", choices=["stranded", "agreement", "orbits"])
    parser.add_argument("--models", default=",".join(model.__name__ for model in MODELS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--references", default=".references", help="where they are kept")
    given = parser.parse_args()
    if given.question == "orbits":
        print(json.dumps({size: most_steps(size) for size in range(2, 21)}))
        return
    cases = given.models.split(","), ("float32", "float64"), range(given.seeds)
    for name, precision, seed in itertools.product(*cases):
        model, options = getattr(hard_posteriors, name), {"precision": precision, "seed": seed}
        figures = measure(model, given.question, given.references, **options)
        print(json.dumps({"model": name, **options, **figures}), flush=True)


if __name__ == "__main__":
    main()
