"""PyMC models with discrete variables, and their exact posteriors. Run it to compare with PyMC.

Each sampler has its defaults and 4 chains, and runs twice in a new process. The second run counts,
so both have their caches. This prints a line of JSON for each, and fails unless tracekit is ahead.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time

import numpy as np
import pymc as pm
from scipy import special, stats

YEARS = np.arange(1851, 1962)
COUNTS = np.random.default_rng(0).poisson(np.where(YEARS < 1890, 3.0, 1.0))
LABELLED = np.random.default_rng(1).normal(np.repeat([-1.2, 1.2], [80, 120]))
CENTRES, SHARES = np.array([-2.0, 2.0]), np.array([0.4, 0.6])


def change_point():
    with pm.Model() as model:
        year = pm.DiscreteUniform("year", YEARS[0], YEARS[-1])
        rates = pm.Exponential("rates", 1, shape=2)
        pm.Poisson("counts", pm.math.switch(year >= YEARS, rates[0], rates[1]), observed=COUNTS)
    return model


def exact_change_point():
    """Return the posterior means. Given the year, each rate has a Gamma distribution."""
    is_early = YEARS[:, None] >= YEARS
    shapes = 1 + np.stack([is_early @ COUNTS, ~is_early @ COUNTS])
    rates = 1 + np.stack([is_early.sum(1), (~is_early).sum(1)])
    chances = special.softmax((special.gammaln(shapes) - shapes * np.log(rates)).sum(0))
    return {"year": chances @ YEARS, "rates": shapes / rates @ chances}


def mixture():
    with pm.Model() as model:
        means = pm.Normal("means", CENTRES, 0.5)
        labels = pm.Categorical("labels", SHARES, shape=len(LABELLED))
        pm.Normal("y", means[labels], 1, observed=LABELLED)
    return model


def exact_mixture():
    """Return the posterior means, by quadrature over the two components' means."""
    grid = np.dstack(np.meshgrid(*(centre + np.linspace(-2, 2, 101) for centre in CENTRES)))
    parts = SHARES * stats.norm.pdf(LABELLED[:, None], grid[..., None, :])
    log_prior = stats.norm.logpdf(grid, CENTRES, 0.5).sum(-1)
    chances = special.softmax(log_prior + np.log(parts.sum(-1)).sum(-1))
    means = {"means": grid, "labels": parts[..., 1] / parts.sum(-1)}
    return {name: np.tensordot(chances, values, 2) for name, values in means.items()}


MODELS = {"change_point": (change_point, exact_change_point), "mixture": (mixture, exact_mixture)}


def run_in_this_process(name, sampler):
    """Print the seconds from building the model to its draws, the least ESS and the worst error."""
    import tracekit
    from tracekit.diagnostics.series import Batch

    build, exact = MODELS[name]
    started = time.time()
    with build() as model, tempfile.TemporaryDirectory() as folder:
        if sampler == "pymc":
            options = {"progressbar": False, "compute_convergence_checks": False}
            draws = pm.sample(chains=4, cores=2, random_seed=0, **options).posterior
        else:
            draws = tracekit.sample(model, f"{folder}/run.zarr", progress=False).posterior.load()
        seconds = time.time() - started
    means = exact()
    values = np.dstack([draws[each].values.reshape(4, 1000, -1) for each in means])
    varies = values.std(axis=(0, 1)) > 0.1  # A label that is nearly certain has no ESS.
    batch = Batch(values.transpose(2, 0, 1)[varies].astype(float, order="C"))
    ess, errors = batch.ess_bulk(), abs(batch.mean - np.hstack(list(means.values()))[varies])
    figures = {"seconds": seconds, "ess": ess.min(), "rate": ess.min() / seconds}
    figures["errors"] = (errors / batch.sd * ess**0.5).max()
    rounded = {key: round(value, 1) for key, value in figures.items()}
    print(json.dumps({"model": name, "sampler": sampler} | rounded))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", nargs=2, help=argparse.SUPPRESS)
    if run := parser.parse_args().run:
        return run_in_this_process(*run)
    behind = []
    for name in MODELS:
        rates = {}
        for sampler in ("tracekit", "pymc"):
            for _ in range(2):
                line = subprocess.check_output([sys.executable, __file__, "--run", name, sampler])
            print(line.decode(), end="", flush=True)
            rates[sampler] = json.loads(line)["rate"]
        behind += [name] if rates["tracekit"] < rates["pymc"] else []
    return f"tracekit is behind on {', '.join(behind)}." if behind else None


if __name__ == "__main__":
    sys.exit(main())
