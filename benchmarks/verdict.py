"""How often the verdict is wrong, whether it names the culprit, and what it costs, as JSON.

python benchmarks/verdict.py false-alarms
python benchmarks/verdict.py misses
python benchmarks/verdict.py cost
python benchmarks/verdict.py limits
"""

import argparse
import json
import statistics
import tempfile
import time

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import signal

import tracekit
from correctness import sample
from planted_faults import BROKEN_RUNS
from tracekit.diagnostics.agreement import Limits
from tracekit.diagnostics.series import Batch
from workloads import logistic, logistic_data, outer, plain


def assorted():
    """Skewed, bounded and heavy-tailed parameters."""
    numpyro.sample("rate", dist.Gamma(2, 3).expand([5]))
    numpyro.sample("chance", dist.Beta(1, 8).expand([5]))
    numpyro.sample("shares", dist.Dirichlet(jnp.arange(1.0, 6)))
    numpyro.sample("heavy", dist.StudentT(4).expand([5]))
    numpyro.sample("factor", dist.LKJCholesky(3, 2))


def correlated(size):
    lags = np.abs(np.subtract.outer(np.arange(size), np.arange(size)))
    numpyro.sample("x", dist.MultivariateNormal(jnp.zeros(size), 0.9**lags))


def groups(size):
    """A non-centred hierarchy with one observation for each group."""
    y = np.random.default_rng(0).normal(1, 1.2, size)
    mu, tau = numpyro.sample("mu", dist.Normal(0, 5)), numpyro.sample("tau", dist.HalfNormal())
    offset = numpyro.sample("offset", dist.Normal().expand([size]))
    numpyro.sample("y", dist.Normal(mu + tau * offset, 1), obs=y)


REGRESSION = logistic_data(500, 10)
MANY = {"chain_method": "vectorized", "warmup": 200}
HEALTHY_RUNS = [
    (plain, {"size": 1}, {"chains": 1, "draws": 200}),
    (plain, {"size": 1}, {"chains": 4, "draws": 20_000}),
    (plain, {"size": 10}, {"chains": 2, "draws": 100, "warmup": 100}),
    (plain, {"size": 100}, {"chains": 256, "draws": 40, **MANY}),
    (plain, {"size": 1000}, {"chains": 4, "draws": 1000}),
    (plain, {"size": 1000}, {"chains": 8, "draws": 100, "adaptation": "stan", "warmup": 200}),
    (plain, {"size": 10_000}, {"chains": 4, "draws": 200, "warmup": 200}),
    (plain, {"size": 100_000}, {"chains": 2, "draws": 100, "warmup": 150}),
    (assorted, {}, {"chains": 1, "draws": 1000}),
    (assorted, {}, {"chains": 4, "draws": 1000, "precision": "float64"}),
    (assorted, {}, {"chains": 256, "draws": 100, **MANY}),
    (correlated, {"size": 20}, {"chains": 4, "draws": 500, "adaptation": "stan"}),
    (correlated, {"size": 50}, {"chains": 16, "draws": 200}),
    (correlated, {"size": 200}, {"chains": 4, "draws": 1000, "thin": 5}),
    (groups, {"size": 8}, {"chains": 4, "draws": 1000}),
    (groups, {"size": 8}, {"chains": 256, "draws": 50, "pool_adaptation": True, **MANY}),
    (groups, {"size": 300}, {"chains": 4, "draws": 1000}),
    (logistic, REGRESSION, {"chains": 2, "draws": 300, "warmup": 300}),
    (logistic, REGRESSION, {"chains": 4, "draws": 1000, "adaptation": "stan"}),
    (logistic, REGRESSION, {"chains": 64, "draws": 100, **MANY}),
]
SHORT_RUNS = [(1, 100), (1, 200), (1, 1000), (2, 100), (2, 300), (4, 100), (4, 500), (16, 100)]


def verdict_of(model, data, seed, options):
    with tempfile.TemporaryDirectory() as folder:
        return sample(model, f"{folder}/run.zarr", data, seed=seed, **options)[0].verdict


def false_alarms(repeats):
    """Divergences are counted, not inferred. So a run that has no other fault is listed apart."""
    alarms = divergent = notes = 0
    for number, (model, data, options) in enumerate(HEALTHY_RUNS):
        for seed in range(number * repeats, (number + 1) * repeats):
            findings = verdict_of(model, data, seed, options).findings
            faults = {finding.kind for finding in findings if finding.is_fault}
            alarms += bool(faults - {"divergences"})
            divergent += faults == {"divergences"}
            notes += any(not finding.is_fault for finding in findings)
            if said := [finding.message for finding in findings]:
                print(json.dumps({"model": model.__name__, "seed": seed, **options, "said": said}))
    counts = {"false_alarms": alarms, "only_divergent": divergent, "with_notes": notes}
    print(json.dumps({"runs": len(HEALTHY_RUNS) * repeats, **counts}))


def misses(repeats):
    """A run is located if the first variable that its faults name is one that was made faulty."""
    missed = located = planted = 0
    for model, options, culprits in BROKEN_RUNS:
        for seed in range(repeats):
            verdict = verdict_of(model, {}, seed, options)
            faults = [finding for finding in verdict.findings if finding.is_fault]
            first = next((name for fault in faults for name in fault.variables), None)
            missed += verdict.ok
            planted += bool(culprits)
            located += first in culprits
            kinds = [finding.kind for finding in verdict.findings]
            print(
                json.dumps({"model": model.__name__, "seed": seed, "kinds": kinds, "first": first})
            )
    counts = {"misses": missed, "with_a_culprit": planted, "located": located}
    print(json.dumps({"runs": len(BROKEN_RUNS) * repeats, **counts}))


def cost(repeats):
    """The time of a call of `sample` on outer, and of its verdict when that is repeated alone."""
    whole, verdict = [], []
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as folder:
            started = time.perf_counter()
            sample(outer, f"{folder}/run.zarr", {}, warmup=200, precision="float64")
            sampled = time.perf_counter()
            tracekit.diagnose(f"{folder}/run.zarr", progress=False)
            whole.append(sampled - started)
            verdict.append(time.perf_counter() - sampled)
    seconds = {"sample": statistics.median(whole), "verdict": statistics.median(verdict)}
    print(json.dumps({**seconds, "share": seconds["verdict"] / seconds["sample"]}))


def limits(repeats):
    """How often a run of AR(1) chains, with one effective draw in five, fails the limit for ESS."""
    random = np.random.default_rng(0)
    for chains, draws in SHORT_RUNS:
        sizes = []
        for _ in range(50 * repeats):
            noise = random.normal(size=(1000, chains, 30 + draws))
            sizes.append(Batch(signal.lfilter([1], [1, -2 / 3], noise)[..., 30:]).ess_bulk())
        sizes, rates = np.concatenate(sizes), {}
        for count in (2, 11, 1001):  # One of them is the log density.
            share = np.mean(sizes < Limits(chains, draws, draws, count).ess)
            rates[count] = round(1 - (1 - share) ** count, 4)
        print(json.dumps({"chains": chains, "draws": draws, "false_alarms_by_parameters": rates}))


def main():
    questions = {"false-alarms": false_alarms, "misses": misses, "cost": cost, "limits": limits}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", choices=questions)
    parser.add_argument("--repeats", type=int, default=5)
    given = parser.parse_args()
    questions[given.question](given.repeats)


if __name__ == "__main__":
    main()
