"""Six posteriors of posteriordb, with data in the folder TRACEKIT_REFERENCE_POSTERIORS."""

import os

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import lax
from numpyro.distributions import constraints

FOLDER = os.environ.get("TRACEKIT_REFERENCE_POSTERIORS")


def flat(name, support=constraints.real, shape=()):
    return numpyro.sample(name, dist.ImproperUniform(support, (), shape))


def eight_schools(y, sigma, **_):
    mu = numpyro.sample("mu", dist.Normal(0, 5))
    tau = numpyro.sample("tau", dist.HalfCauchy(5))
    offset = numpyro.sample("offset", dist.Normal().expand(y.shape))
    numpyro.sample(
        "y", dist.Normal(numpyro.deterministic("theta", mu + tau * offset), sigma), obs=y
    )


def arK(y, K, T):
    alpha = numpyro.sample("alpha", dist.Normal(0, 10))
    beta = numpyro.sample("beta", dist.Normal(0, 10).expand([K]))
    sigma = numpyro.sample("sigma", dist.HalfCauchy(2.5))
    lags = jnp.stack([y[K - k : T - k] for k in range(1, K + 1)], axis=1)
    numpyro.sample("y", dist.Normal(alpha + lags @ beta, sigma), obs=y[K:])


def garch(y, sigma1, **_):
    mu = flat("mu")
    alpha0 = flat("alpha0", constraints.positive)
    alpha1 = flat("alpha1", constraints.unit_interval)
    beta1 = flat("beta1", constraints.interval(0, 1 - alpha1))

    def step(variance, value):
        return alpha0 + alpha1 * (value - mu) ** 2 + beta1 * variance, variance

    _, variances = lax.scan(step, jnp.asarray(sigma1**2, float), y)
    numpyro.sample("y", dist.Normal(mu, jnp.sqrt(variances)), obs=y)


def kidiq(kid_score, mom_iq, **_):
    beta = flat("beta", constraints.real_vector, (2,))
    sigma = numpyro.sample("sigma", dist.HalfCauchy(2.5))
    numpyro.sample("kid_score", dist.Normal(beta[0] + beta[1] * mom_iq, sigma), obs=kid_score)


def sblri(X, y, D, **_):
    beta = numpyro.sample("beta", dist.Normal(0, 10).expand([D]))
    sigma = numpyro.sample("sigma", dist.HalfNormal(10))
    numpyro.sample("y", dist.Normal(X @ beta, sigma), obs=y)


def diamonds(X, Y, **_):
    b = numpyro.sample("b", dist.Normal().expand([X.shape[1]]))
    intercept = numpyro.sample("Intercept", dist.StudentT(3, 8, 10))
    sigma = numpyro.sample("sigma", dist.FoldedDistribution(dist.StudentT(3, 0, 10)))
    numpyro.sample("Y", dist.Normal(intercept + X @ b, sigma), obs=Y)


MODELS = [eight_schools, arK, garch, kidiq, sblri, diamonds]


def data_of(model):
    from tracekit.tables.files import read_data  # A peer that is timed must not import it.

    data = read_data(f"{FOLDER}/{model.__name__}.data.json")
    if model is diamonds:
        data["X"] = data["X"][:, 1:] - data["X"][:, 1:].mean(axis=0)
    return data
