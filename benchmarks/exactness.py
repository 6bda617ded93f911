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
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.contrib.control_flow import scan
from scipy import integrate, stats

import tracekit
from tracekit.diagnostics.series import Batch
from tracekit.models.arguments import Call
from tracekit.models.frontends import load_model
from tracekit.models.interface import seed_words
from tracekit.samplers.choices import choose_settings, make_kernel
from tracekit.samplers.nuts import tree
from tracekit.samplers.nuts.descent import Point
from tracekit.samplers.settings import Contents, Nuts, Request, Settings
from tracekit.samplers.starts import Starts
from tracekit.samplers.states import when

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


TIMES = np.arange(len(ERRORS))
DECAY = np.tril(0.8 ** (TIMES[:, None] - TIMES))
"""The Cholesky factor of an AR(1) series that starts at 0."""
SMOOTH = np.exp(-((TIMES[:, None] - TIMES) ** 2) / 8) + 1e-6 * np.eye(len(TIMES))
SUCCESSES, VOTES = np.array([2, 5, 9]), np.array([[5, 3, 2], [1, 1, 8]])
SCALES = ("of states", "of process", "of noncentred", "of rates", "of shares", "of positive")


def _each_transform():
    """Sample an effect of each further kind, and yield the distribution of its data."""
    scale = {name: numpyro.sample(name, dist.LogNormal(0, 0.7)) for name in SCALES}

    def step(previous, _):
        state = numpyro.sample("states", dist.Normal(0.8 * previous, scale["of states"]))
        return state, state

    yield dist.Normal(scan(step, 0.0, None, length=len(TIMES))[1], ERRORS)
    process = dist.MultivariateNormal(0, scale["of process"] ** 2 * SMOOTH)
    yield dist.Normal(numpyro.sample("process", process), ERRORS)
    noise = numpyro.sample("noncentred", dist.Normal().expand([len(ERRORS)]))
    yield dist.Normal(scale["of noncentred"] * noise, ERRORS)
    rates = dist.Beta(2 * scale["of rates"], 3 * scale["of rates"]).expand([3])
    yield dist.Binomial(10, numpyro.sample("rates", rates))
    shares = dist.Dirichlet(scale["of shares"] * np.array([3, 2, 2])).expand([2])
    yield dist.Multinomial(10, numpyro.sample("shares", shares))
    positive = dist.TruncatedNormal(0.5, scale["of positive"], low=0).expand([len(ERRORS)])
    yield dist.Normal(numpyro.sample("positive", positive), ERRORS)


def known_transforms():
    """Six independent hierarchies, each with one scale whose marginal likelihood is known."""
    data = OBSERVED, OBSERVED, OBSERVED, SUCCESSES, VOTES, OBSERVED
    for name, distribution, seen in zip(SCALES, _each_transform(), data, strict=True):
        numpyro.sample(f"y {name}", distribution, obs=seen)


def scores_of_transforms(draws):
    """Return functions of the draws of `known_transforms` that are exactly standard normal."""
    grid = np.linspace(-5, 5, 2001)

    def normal(covariance):
        return lambda s: stats.multivariate_normal.pdf(
            OBSERVED, cov=s**2 * covariance + np.diag(ERRORS**2)
        )

    def given_scale(s):
        variance = 1 / (s**-2 + ERRORS**-2)
        return variance * (0.5 / s**2 + OBSERVED / ERRORS**2), np.sqrt(variance)

    def positive(s):
        mean, sd = given_scale(s)
        kept = stats.norm.cdf(mean / sd) / stats.norm.cdf(0.5 / s)
        return (stats.norm.pdf(OBSERVED, 0.5, np.hypot(s, ERRORS)) * kept).prod()

    likelihoods = [
        normal(DECAY @ DECAY.T),
        normal(SMOOTH),
        normal(np.eye(len(ERRORS))),
        lambda s: stats.betabinom.pmf(SUCCESSES, 10, 2 * s, 3 * s).prod(),
        lambda s: stats.dirichlet_multinomial.pmf(VOTES, s * np.array([3, 2, 2]), 10).prod(),
        positive,
    ]
    chances = {}
    for name, likelihood in zip(SCALES, likelihoods, strict=True):
        density = stats.norm.pdf(grid, 0, 0.7) * [likelihood(s) for s in np.exp(grid)]
        cdf = integrate.cumulative_trapezoid(density, initial=0)
        chances[name] = np.interp(np.log(draws[name]), grid, cdf / cdf[-1])
    size, (mean, sd) = draws["of rates"], given_scale(draws["of positive"][..., None])
    chances["rates"] = stats.beta.cdf(draws["rates"][..., 0], 2 * size + 2, 3 * size + 8)
    size = draws["of shares"]
    chances["shares"] = stats.beta.cdf(draws["shares"][..., 0, 1], 2 * size + 3, 5 * size + 7)
    chances["positive"] = stats.truncnorm.cdf(draws["positive"], -mean / sd, np.inf, mean, sd)[
        ..., 1
    ]
    return {name: stats.norm.ppf(chance) for name, chance in chances.items()}


def errors_of_halving(chains):
    """Start chains at exact draws of a funnel, with a step that is far too long for its neck.

    Return the error of the scale's mean and sd after a few transitions, with its standard error.
    """

    def potential(x):
        return x[0] ** 2 / 2 + 1.5 * x[0] + (x[1] * jnp.exp(-1.5 * x[0])) ** 2 / 2

    def evaluate(x):
        return Point(x, *jax.value_and_grad(potential)(x))

    def run(key):
        rules = tree.Rules(step_size=jnp.array(1.0), depth_limit=4, max_halvings=8)
        first, *keys = jax.random.split(key, 11)
        log_scale, noise = jax.random.normal(first, (2,))
        start = evaluate(jnp.stack([log_scale, jnp.exp(1.5 * log_scale) * noise]))

        def step(point, key):
            return tree.transition(key, evaluate, point, rules, 4).point, None

        return jax.lax.scan(step, start, jnp.stack(keys))[0].position[0]

    with jax.enable_x64(True):
        score = np.asarray(jax.lax.map(run, jax.random.split(jax.random.key(0), chains)))
    moments = {"mean": score, "sd": (score**2 - 1) / 2}
    return {name: (each.mean(), each.std() / np.sqrt(chains)) for name, each in moments.items()}


def errors_of_known_targets(draws, model=known_targets, **options):
    """Return the error of each score's mean and sd, with its Monte Carlo standard error."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore", tracekit.TracekitWarning)
        options = {"draws": draws, "precision": "float64", "progress": False, **options}
        with tracekit.sample(model, f"{folder}/run.zarr", **options) as trace:
            values = {name: array.values for name, array in trace.posterior.items()}
    scores = (normal_scores if model is known_targets else scores_of_transforms)(values)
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


def transforms(y=None):
    """The hierarchies of `known_transforms`, whose data are passed together."""
    for index, distribution in enumerate(_each_transform()):
        numpyro.sample(f"y{index}", distribution, obs=None if y is None else y[index])


def calibration(model, fits):
    """Return, for each scalar, the p-value of its true values' ranks being uniform.

    Each fit is one chain with its own warmup. They all run in one compiled loop over the default
    kernel, since thousands of calls of `sample` would spend their time tracing the model.
    """
    truth = numpyro.infer.Predictive(model, num_samples=fits)(jax.random.key(1))
    observed = [truth.pop(name) for name in sorted(truth) if name.startswith("y")]

    def data_of(fit):
        own = [each[fit] for each in observed]
        return own if len(own) > 1 else own[0]

    settings = Settings(RANKS, WARMUP, 1, 0, 1, False, "fisher", "sequential", None)
    request = Request(model, (data_of(0),), {}, None, settings, Nuts(), Contents(None, {}, {}, {}))
    loaded = load_model(model, Call(request.args, {}), sampled=True)
    request = replace(request, settings=choose_settings(loaded, request))
    kernel, starts = make_kernel(loaded, request), Starts(loaded, request)

    def fit(chain):
        call = Call((data_of(chain),), {})
        first = kernel.init(starts.of_chain(seed_words(0), chain, {}, None), call)
        length = WARMUP + (RANKS - 1) * THINNING

        def iterate(state, _):
            adapt = partial(kernel.adapt, state, call=call)
            return when(kernel.is_in_warmup(state), adapt, kernel.step(state, call)), state.z

        _, path = jax.lax.scan(iterate, first, length=length)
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
    checks = {
        "known targets": lambda: errors_of_known_targets(options.draws),
        "known transforms": lambda: errors_of_known_targets(options.draws, known_transforms),
        "step halving": lambda: errors_of_halving(10 * options.draws),
    }
    for check, measure in checks.items():
        errors, standard_errors = np.transpose(list(measure().values()))
        line = {
            "check": check,
            "largest_error": abs(errors).max(),
            "largest_standard_error": standard_errors.max(),
            "largest_ratio": abs(errors / standard_errors).max(),
        }
        print(json.dumps(line), flush=True)
    for model in (centred, nested, transforms):
        p_values = calibration(model, options.fits).values()
        print(json.dumps({"check": model.__name__, "tests": len(p_values), "min_p": min(p_values)}))


if __name__ == "__main__":
    main()
