"""Whether the default sampler's draws have the right distribution. Prints a line of JSON a check.

    python benchmarks/exactness.py --draws 100000 --fits 4000

One check samples targets whose marginals are known. The other is simulation-based calibration
(Talts et al., 2018): fit data that were simulated from the prior, and see whether the true values
rank uniformly among the draws.
"""

import argparse
import json
import tempfile
import warnings
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import integrate, stats

import tracekit
from tracekit.diagnostics.series import Batch
from tracekit.models.arguments import Call
from tracekit.models.frontends import load_model
from tracekit.models.interface import seed_words
from tracekit.samplers.choices import choose_settings, make_kernel
from tracekit.samplers.settings import Contents, Nuts, Request, Settings
from tracekit.samplers.starts import Starts

ERRORS = np.array([0.2, 0.5, 1, 2, 4])
"""The standard errors of five groups' observations, which go from strong to weak."""
OBSERVED = np.array([0.4, -0.3, 1.5, -1, 3])
WARMUP, RANKS, THINNING = 150, 20, 5


def known_targets():
    """Independent parts: a funnel, correlated normals, a skewed and a heavy-tailed variable, and
    a hierarchy with data."""
    log_variance = numpyro.sample("log_variance", dist.Normal(0, 3))
    numpyro.sample("funnel", dist.Normal(0, jnp.exp(log_variance / 2)).expand([3]))
    first = numpyro.sample("first", dist.Normal(100, 0.01))
    numpyro.sample("second", dist.Normal(3 * first, 0.04))
    numpyro.sample("skewed", dist.Gamma(2, 3))
    precision = numpyro.sample("precision", dist.Gamma(2.5, 2.5))
    numpyro.sample("heavy", dist.Normal(0, precision**-0.5))
    tau = numpyro.sample("tau", dist.LogNormal(0, 1))
    effects = numpyro.sample("effects", dist.Normal(0, tau).expand([len(ERRORS)]))
    numpyro.sample("y", dist.Normal(effects, ERRORS), obs=OBSERVED)


def normal_scores(draws):
    """Return functions of the draws of `known_targets` that are exactly standard normal."""
    grid = np.linspace(-8, 6, 20_001)  # of log(tau), with the effects integrated out
    spreads = np.sqrt(np.exp(2 * grid[:, None]) + ERRORS**2)
    density = stats.norm.pdf(grid) * stats.norm.pdf(OBSERVED, 0, spreads).prod(axis=1)
    cdf = integrate.cumulative_trapezoid(density, initial=0)
    variances = 1 / (draws["tau"][..., None] ** -2 + ERRORS**-2)
    effects = (draws["effects"] - variances * OBSERVED / ERRORS**2) / np.sqrt(variances)
    return {
        "log_variance": draws["log_variance"] / 3,
        "funnel": draws["funnel"][..., 0] * np.exp(-draws["log_variance"] / 2),
        "first": (draws["first"] - 100) / 0.01,
        "second": (draws["second"] - 300) / 0.05,
        "skewed": stats.norm.ppf(stats.gamma.cdf(draws["skewed"], 2, scale=1 / 3)),
        "heavy": stats.norm.ppf(stats.t.cdf(draws["heavy"], 5)),
        "tau": stats.norm.ppf(np.interp(np.log(draws["tau"]), grid, cdf / cdf[-1])),
        **{f"effects[{group}]": effects[..., group] for group in range(len(ERRORS))},
    }


def errors_of_known_targets(draws, **options):
    """Return the error of each score's mean and sd, with its Monte Carlo standard error."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore", tracekit.TracekitWarning)
        options = {"draws": draws, "precision": "float64", "progress": False, **options}
        with tracekit.sample(known_targets, f"{folder}/run.zarr", **options) as trace:
            scores = normal_scores({name: array.values for name, array in trace.posterior.items()})
    errors = {}
    for name, score in scores.items():
        for moment, series in {"mean": score, "sd": (score**2 - 1) / 2}.items():
            ess = Batch(series[None]).ess_mean()[0]
            errors[f"{moment} of {name}"] = series.mean(), series.std() / np.sqrt(ess)
    return errors


def centred(y=None):
    mu, tau = numpyro.sample("mu", dist.Normal()), numpyro.sample("tau", dist.HalfNormal())
    effects = numpyro.sample("effects", dist.Normal(mu, tau).expand([len(ERRORS)]))
    numpyro.sample("y", dist.Normal(effects, ERRORS), obs=y)


def nested(y=None):
    tau = numpyro.sample("tau", dist.HalfNormal())
    schools = numpyro.sample("schools", dist.StudentT(5, 0, tau).expand([3]))
    spread = numpyro.sample("spread", dist.HalfNormal(tau))
    classes = numpyro.sample("classes", dist.Normal(schools, spread).expand([2, 3]))
    numpyro.sample("y", dist.Binomial(np.array([[3], [40]]), logits=classes), obs=y)


def calibration(model, fits):
    """Return, for each scalar, the p-value of its true values' ranks being uniform.

    Each fit is one chain with its own warmup. They all run in one compiled loop over the default
    kernel, since thousands of calls of `sample` would spend their time tracing the model.
    """
    truth = numpyro.infer.Predictive(model, num_samples=fits)(jax.random.key(1))
    data = truth.pop("y")
    settings = Settings(RANKS, WARMUP, 1, 0, 1, False, "fisher", "sequential", None)
    request = Request(model, (data[0],), {}, None, settings, Nuts(), Contents(None, {}, {}, {}))
    loaded = load_model(model, Call(request.args, {}), sampled=True)
    request = replace(request, settings=choose_settings(loaded, request))
    kernel, starts = make_kernel(loaded, request), Starts(loaded, request)

    def fit(chain):
        call = Call((data[chain],), {})
        first = kernel.init(starts.of_chain(seed_words(0), chain, {}, None), call)
        length = WARMUP + (RANKS - 1) * THINNING
        _, path = jax.lax.scan(lambda s, _: (kernel.step(s, call), s.z), first, length=length)
        kept = jax.tree.map(lambda series: series[WARMUP::THINNING], path)
        return jax.vmap(lambda at: loaded.density.values(at, call, jax.random.key(0)))(kept)

    draws, p_values = jax.lax.map(fit, jnp.arange(fits)), {}
    for name, true in truth.items():
        ranks = np.asarray((draws[name] < true[:, None]).sum(axis=1)).reshape(fits, -1)
        for index, column in enumerate(ranks.T):
            counts = np.bincount(column, minlength=RANKS)
            p_values[f"{name}[{index}]"] = stats.chisquare(counts).pvalue
    return p_values


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=100_000)
    parser.add_argument("--fits", type=int, default=4000)
    options = parser.parse_args()
    errors, standard_errors = np.transpose(list(errors_of_known_targets(options.draws).values()))
    line = {
        "check": "known targets",
        "largest_error": abs(errors).max(),
        "largest_standard_error": standard_errors.max(),
        "largest_ratio": abs(errors / standard_errors).max(),
    }
    print(json.dumps(line), flush=True)
    for model in (centred, nested):
        p_values = calibration(model, options.fits).values()
        print(json.dumps({"check": model.__name__, "tests": len(p_values), "min_p": min(p_values)}))


if __name__ == "__main__":
    main()
