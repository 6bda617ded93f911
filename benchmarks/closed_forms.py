"""Posteriors that are known exactly, at extreme but real values, sampled with no options.

    python benchmarks/closed_forms.py

Each is known in closed form, or by a quadrature in one dimension. Where the tails are heavy, the
mean and the standard deviation are those of the logarithm.
"""

import argparse
import tempfile
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import special, stats

import tracekit
from tracekit.diagnostics.series import Batch


class Case(NamedTuple):
    make_model: Callable
    mean: float
    sd: float
    quantity: Callable = lambda x: x
    """What the mean and the sd are of, as a function of the site "x"."""


def by_quadrature(log_density, low, high, quantity=lambda x: x):
    grid = np.linspace(low, high, 20_001)
    weights = special.softmax(log_density(grid))
    assert max(weights[0], weights[-1]) < 1e-9, "the grid is too short"
    mean = weights @ quantity(grid)
    return mean, np.sqrt(weights @ (quantity(grid) - mean) ** 2)


def moments(distribution):
    return distribution.mean(), distribution.std()


def log_gamma(shape, rate):
    return special.digamma(shape) - np.log(rate), special.polygamma(1, shape) ** 0.5


def in_numpyro(prior, likelihood=None, y=None):
    """Return what makes a model of one latent site."""

    def model():
        x = numpyro.sample("x", prior())
        if likelihood:
            numpyro.sample("y", likelihood(x), obs=y)

    return lambda: model


def in_pymc(build):
    def make():
        import pymc as pm

        with pm.Model() as model:
            build(pm)
        return model

    return make


NOISE = np.random.default_rng(0).normal(size=16)
DATES, PRECISE = 2459000.3 + 0.01 * NOISE, 1e9 + 1e-3 * NOISE
BILLIONS = np.round(1e9 + 1e9**0.5 * NOISE).astype("int64")
OVERDISPERSED = np.round(1e9 * np.exp(0.3 * NOISE)).astype("int64")
SUCCESSES = np.array([20] * 27 + [19, 15, 8])
SPARSE_COUNTS = np.array([np.roll([10, 0, 0, 0, 0], i) for i in range(11)] + [[7, 3, 0, 0, 0]])


def beta_rates():
    kappa = numpyro.sample("x", dist.LogNormal(1, 1.5))
    with numpyro.plate("group", len(SUCCESSES)):
        rate = numpyro.sample("rate", dist.Beta(0.95 * kappa, 0.05 * kappa))
        numpyro.sample("y", dist.Binomial(20, rate), obs=SUCCESSES)


def beta_rates_in_pymc(pm):
    kappa = pm.LogNormal("x", 1, 1.5)
    rate = pm.Beta("rate", 0.95 * kappa, 0.05 * kappa, shape=len(SUCCESSES))
    pm.Binomial("y", 20, rate[np.arange(30)[::-1]], observed=SUCCESSES)


def of_kappa(log_kappa):
    kappa = np.exp(log_kappa)
    terms = stats.betabinom.logpmf(SUCCESSES[:, None], 20, 0.95 * kappa, 0.05 * kappa)
    return stats.norm.logpdf(log_kappa, 1, 1.5) + terms.sum(0)


def sparse_shares():
    alpha = numpyro.sample("x", dist.LogNormal(-1, 1))
    with numpyro.plate("group", len(SPARSE_COUNTS)):
        shares = numpyro.sample("shares", dist.Dirichlet(alpha * np.ones(5)))
        numpyro.sample("y", dist.Multinomial(10, shares), obs=SPARSE_COUNTS)


def sparse_shares_in_pymc(pm):
    shares = pm.Dirichlet("shares", pm.LogNormal("x", -1, 1) * np.ones(5), shape=(12, 5))
    pm.Multinomial("y", 10, shares, observed=SPARSE_COUNTS)


def of_alpha(log_alpha):
    alpha = np.exp(log_alpha)[:, None, None] * np.ones(5)
    terms = stats.dirichlet_multinomial.logpmf(SPARSE_COUNTS, alpha, 10)
    return stats.norm.logpdf(log_alpha, -1, 1) + terms.sum(1)


def unknown_noise():
    mean = numpyro.sample("x", dist.Normal(0, 1e10))
    numpyro.sample("y", dist.Normal(mean, numpyro.sample("noise", dist.HalfNormal())), obs=PRECISE)


def sd_with_unknown_noise():
    """The mean's prior is flat at this scale, so the mean integrates out."""
    squares = ((PRECISE - 1e9 - (PRECISE - 1e9).mean()) ** 2).sum()
    variance, _ = by_quadrature(
        lambda log_sd: -14 * log_sd - squares / np.exp(2 * log_sd) / 2 - np.exp(2 * log_sd) / 2,
        *(-9, -3, lambda log_sd: np.exp(2 * log_sd) / 16),
    )
    return variance**0.5


def of_overdispersed(log_mean):
    terms = stats.nbinom.logpmf(OVERDISPERSED[:, None], 10, 10 / (10 + np.exp(log_mean)))
    return stats.norm.logpdf(log_mean, 0, 30) + terms.sum(0)


def of_heavy_tailed(offset):
    return stats.t.logpdf(PRECISE[:, None] - 1e9, 4, offset, 1e-3).sum(0)


def near_one(chance):
    """Return the fields of a case about the share of the draws that are within 1e-12 of 1."""
    return *moments(stats.bernoulli(chance)), lambda x: np.atleast_3d(x)[..., 0] > 1 - 1e-12


def minus(origin):
    return lambda x: x - origin


def first(x):
    return x[..., 0]


OFFSET = (PRECISE - 1e9).mean(), 1e-3 / 4
RARE = moments(stats.beta(11, 1e13 - 9))
OF_BILLIONS = moments(stats.gamma(2 + BILLIONS.sum(), scale=1 / (16 + 1e-9)))
KAPPA = by_quadrature(of_kappa, -7, 6, np.exp)
LOG_ALPHA = by_quadrature(of_alpha, -10, 2)

CASES = {
    "Beta rates near 1: their concentration": Case(lambda: beta_rates, *KAPPA),
    "Dirichlet shares near 0: their log concentration": Case(
        lambda: sparse_shares, *LOG_ALPHA, np.log
    ),
    "binomial, 3e7 of 1e8": Case(
        in_numpyro(lambda: dist.Beta(1, 1), lambda x: dist.Binomial(10**8, x), 3 * 10**7),
        *moments(stats.beta(3e7 + 1, 7e7 + 1)),
    ),
    "binomial, 10 of 1e13": Case(
        in_numpyro(lambda: dist.Beta(1, 1), lambda x: dist.Binomial(10**13, x), 10), *RARE
    ),
    "binomial, all but 10 of 1e13": Case(
        in_numpyro(lambda: dist.Uniform(), lambda x: dist.Binomial(10**13, x), 10**13 - 10),
        *RARE,
        lambda x: 1 - x,
    ),
    "geometric, waits of 1e12": Case(
        in_numpyro(lambda: dist.Beta(1, 1), dist.Geometric, 1000 * OVERDISPERSED),
        *moments(stats.beta(17, 1.0 + 1000 * OVERDISPERSED.sum())),
    ),
    "Beta(3e12, 3)": Case(
        in_numpyro(lambda: dist.Beta(3e12, 3)), *moments(stats.beta(3, 3e12)), lambda x: 1 - x
    ),
    "Beta(0.01, 0.02)": Case(
        in_numpyro(lambda: dist.Beta(0.01, 0.02)), *moments(stats.beta(0.01, 0.02))
    ),
    "Kumaraswamy(0.5, 0.01): the share near 1": Case(
        in_numpyro(lambda: dist.Kumaraswamy(0.5, 0.01)), *near_one(0.5e-12**0.01)
    ),
    "Dirichlet(0.01, 0.01, 0.02)": Case(
        in_numpyro(lambda: dist.Dirichlet(np.array([0.01, 0.01, 0.02]))),
        *moments(stats.beta(0.01, 0.03)),
        first,
    ),
    "multinomial, counts of 1e9": Case(
        in_numpyro(
            lambda: dist.Dirichlet(np.ones(3)),
            lambda x: dist.Multinomial(3 * 10**9, x),
            np.array([10**9, 2 * 10**9, 0]),
        ),
        *moments(stats.beta(1e9 + 1, 2e9 + 2)),
        first,
    ),
    "LKJ(0.01)": Case(
        in_numpyro(lambda: dist.LKJCholesky(2, 0.01)),
        *moments(stats.beta(0.01, 0.01, -1, 2)),
        lambda x: x[..., 1, 0],
    ),
    "Poisson, counts of 1e9": Case(
        in_numpyro(lambda: dist.Gamma(2, 1e-9), dist.Poisson, BILLIONS), *OF_BILLIONS
    ),
    "Poisson, no counts, under Gamma(0.01)": Case(
        in_numpyro(lambda: dist.Gamma(0.01, 0.01), lambda x: dist.Poisson(x / 2), np.zeros(4, int)),
        *log_gamma(0.01, 2.01),
        np.log,
    ),
    "negative binomial, counts of 1e9": Case(
        in_numpyro(
            lambda: dist.Normal(0, 30),
            lambda x: dist.NegativeBinomialLogits(10, x - np.log(10)),
            OVERDISPERSED,
        ),
        *by_quadrature(of_overdispersed, 19, 23),
    ),
    "exponential, waits of 1e9": Case(
        in_numpyro(lambda: dist.Gamma(0.01, 0.01), dist.Exponential, OVERDISPERSED),
        *moments(stats.gamma(16.01, scale=1 / (0.01 + OVERDISPERSED.sum()))),
    ),
    "InverseGamma(0.01)": Case(
        in_numpyro(lambda: dist.InverseGamma(0.01, 3)), *log_gamma(0.01, 3), lambda x: -np.log(x)
    ),
    "Weibull(0.01)": Case(
        in_numpyro(lambda: dist.Weibull(1, 0.01)), *100 * np.array(log_gamma(1, 1)), np.log
    ),
    "Pareto(0.01)": Case(in_numpyro(lambda: dist.Pareto(1, 0.01)), 100, 100, np.log),
    "normal, Julian dates": Case(
        in_numpyro(lambda: dist.Normal(0, 1e7), lambda x: dist.Normal(x, 0.01), DATES),
        DATES.mean(),
        0.0025,
    ),
    "normal, 1e9 ± 1e-3": Case(
        in_numpyro(lambda: dist.Normal(0, 1e10), lambda x: dist.Normal(x, 1e-3), PRECISE),
        *OFFSET,
        minus(1e9),
    ),
    "normal, 1e9 ± 1e-3, unknown noise": Case(
        lambda: unknown_noise, OFFSET[0], sd_with_unknown_noise(), minus(1e9)
    ),
    "Student's t, 1e9 ± 1e-3": Case(
        in_numpyro(lambda: dist.Normal(1e9, 1e3), lambda x: dist.StudentT(4, x, 1e-3), PRECISE),
        *by_quadrature(of_heavy_tailed, -0.01, 0.01),
        minus(1e9),
    ),
    "normal, 3e-12 ± 1e-13": Case(
        in_numpyro(lambda: dist.Normal(), lambda x: dist.Normal(x, 1e-13), 3e-12), 3e-12, 1e-13
    ),
    "uniform on ±1e7": Case(
        in_numpyro(lambda: dist.Uniform(-1e7, 1e7), lambda x: dist.Normal(x, 0.1), 1.3), 1.3, 0.1
    ),
    "PyMC: Beta rates near 1": Case(in_pymc(beta_rates_in_pymc), *KAPPA),
    "PyMC: Dirichlet shares near 0": Case(in_pymc(sparse_shares_in_pymc), *LOG_ALPHA, np.log),
    "PyMC: binomial, all but 10 of 1e13": Case(
        in_pymc(lambda pm: pm.Binomial("y", 10**13, pm.Beta("x", 1, 1), observed=10**13 - 10)),
        *RARE,
        lambda x: 1 - x,
    ),
    "PyMC: Poisson, counts of 1e9": Case(
        in_pymc(lambda pm: pm.Poisson("y", pm.Gamma("x", 2, 1e-9), observed=BILLIONS)), *OF_BILLIONS
    ),
    "PyMC: normal, 1e9 ± 1e-3": Case(
        in_pymc(lambda pm: pm.Normal("y", pm.Normal("x", 0, 1e10), 1e-3, observed=PRECISE)),
        *OFFSET,
        minus(1e9),
    ),
    "PyMC: Kumaraswamy(0.5, 0.01): the share near 1": Case(
        in_pymc(lambda pm: pm.Kumaraswamy("x", 0.5, 0.01)), *near_one(0.5e-12**0.01)
    ),
    "PyMC: stick breaking of 0.02: the share near 1": Case(
        in_pymc(lambda pm: pm.StickBreakingWeights("x", 0.02, 20)), *near_one(1e-12**0.02)
    ),
}


class Result(NamedTuple):
    mean: float
    sd: float
    mean_error: float
    sd_error: float
    """Both errors are in Monte Carlo standard errors."""
    ess: float
    divergences: int


def measure(case, folder, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", tracekit.TracekitWarning)
        trace = tracekit.sample(case.make_model(), f"{folder}/run.zarr", progress=False, **options)
    scores = (case.quantity(trace.posterior["x"].values) - case.mean) / case.sd
    batch = Batch(scores[None])
    return Result(
        mean=case.mean + case.sd * scores.mean(),
        sd=case.sd * scores.std(),
        mean_error=scores.mean() / batch.mcse_mean()[0],
        sd_error=(scores.std() - 1) / batch.mcse_sd()[0],
        ess=batch.ess_mean()[0],
        divergences=int(trace.sample_stats["diverging"].sum()),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a part of the names of the cases to run")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    given = parser.parse_args()
    print("| posterior | mean | exact | error | sd | exact | error | ESS | divergences |")
    print("| --- " * 9 + "|")
    for name, case in CASES.items():
        for seed in given.seeds if given.only in name else ():
            with tempfile.TemporaryDirectory() as folder:
                found = measure(case, folder, seed=seed)
            digits = 3 + max(int(np.log10(abs(case.mean) / case.sd + 1)), 0)
            print(
                f"| {name} | {found.mean:.{digits}g} | {case.mean:.{digits}g} "
                f"| {found.mean_error:.1f} | {found.sd:.3g} | {case.sd:.3g} "
                f"| {found.sd_error:.1f} | {found.ess:,.0f} | {found.divergences:,} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
