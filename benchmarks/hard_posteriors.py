"""Hierarchical posteriors of posteriordb, written the way people write them.

Their data are in the folder TRACEKIT_HARD_POSTERIORS. Indexes in the data start at 1.
"""

import os

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints

FOLDER = os.environ.get("TRACEKIT_HARD_POSTERIORS")


def eight_schools(J, y, sigma):
    mu = numpyro.sample("mu", dist.Normal(0, 5))
    tau = numpyro.sample("tau", dist.HalfCauchy(5))
    theta = numpyro.sample("theta", dist.Normal(mu, tau).expand([J]))
    numpyro.sample("y", dist.Normal(theta, sigma), obs=y)


def GLMM_Poisson(n, year, C):
    b = numpyro.sample("b", dist.Uniform(-10, 10).expand([4]))
    sigma = numpyro.sample("sigma", dist.Uniform(0, 5))
    noise = numpyro.sample("noise", dist.Normal(0, sigma).expand([n]))
    log_rate = b[0] + b[1] * year + b[2] * year**2 + b[3] * year**3 + noise
    numpyro.sample("C", dist.Poisson(jnp.exp(log_rate)), obs=C)


def irt_2pl(y, **_):
    items, persons = y.shape
    s1, s2, s3 = (numpyro.sample(name, dist.HalfCauchy(2)) for name in ("s1", "s2", "s3"))
    mu = numpyro.sample("mu", dist.Normal(0, 5))
    ability = numpyro.sample("ability", dist.Normal(0, s1).expand([persons]))
    slope = numpyro.sample("slope", dist.LogNormal(0, s2).expand([items]))
    hard = numpyro.sample("hard", dist.Normal(mu, s3).expand([items]))
    numpyro.sample("y", dist.Bernoulli(logits=slope[:, None] * (ability - hard[:, None])), obs=y)


def radon_mn(J, county_idx, floor_measure, log_radon, **_):
    def county_effects(name):
        mu = numpyro.sample(f"mu_{name}", dist.Normal(0, 10))
        scale = numpyro.sample(f"scale_{name}", dist.HalfNormal(1))
        return numpyro.sample(name, dist.Normal(mu, scale).expand([J]))[county_idx - 1]

    mean = county_effects("a") + floor_measure * county_effects("b")
    sigma = numpyro.sample("sigma", dist.HalfNormal(1))
    numpyro.sample("log_radon", dist.Normal(mean, sigma), obs=log_radon)


def radon_mn_noise_scales(J, county_idx, floor_measure, log_radon, **_):
    mu = numpyro.sample("mu", dist.Normal(0, 2).expand([3]))
    tau = numpyro.sample("tau", dist.HalfNormal(1).expand([2]))
    za, zs = (numpyro.sample(name, dist.Normal().expand([J])) for name in ("za", "zs"))
    mean = mu[0] + tau[0] * za[county_idx - 1] + mu[1] * floor_measure
    noise = jnp.exp(mu[2] + tau[1] * zs[county_idx - 1])
    numpyro.sample("log_radon", dist.Normal(mean, noise), obs=log_radon)


def lsat(N, T, answer, **_):
    alpha = numpyro.sample("alpha", dist.Normal(0, 100).expand([T]))
    beta = numpyro.sample("beta", dist.HalfNormal(100))
    theta = numpyro.sample("theta", dist.Normal().expand([N]))
    numpyro.sample("answer", dist.Bernoulli(logits=beta * theta[:, None] - alpha), obs=answer)


def traffic_accident_nyc(N, node1, node2, y, E, scaling_factor, **_):
    level = numpyro.sample("level", dist.Normal())
    own = numpyro.sample("own", dist.Normal().expand([N]))
    sigma = numpyro.sample("sigma", dist.HalfNormal(1))
    rho = numpyro.sample("rho", dist.Beta(0.5, 0.5))
    phi = numpyro.sample("phi", dist.ImproperUniform(constraints.real, (), (N,)))
    numpyro.factor("neighbours", -0.5 * jnp.sum((phi[node1 - 1] - phi[node2 - 1]) ** 2))
    numpyro.factor("sum_to_zero", dist.Normal(0, 0.001 * N).log_prob(phi.sum()))
    effect = jnp.sqrt(1 - rho) * own + jnp.sqrt(rho / scaling_factor) * phi
    numpyro.sample("y", dist.Poisson(E * jnp.exp(level + sigma * effect)), obs=y)


MODELS = [
    eight_schools,
    GLMM_Poisson,
    irt_2pl,
    radon_mn,
    radon_mn_noise_scales,
    lsat,
    traffic_accident_nyc,
]

CENTRED_SITES = {
    eight_schools: ["theta"],
    GLMM_Poisson: ["noise"],
    irt_2pl: ["ability", "hard"],
    radon_mn: ["a", "b"],
}
"""The sites that a model's non-centred form changes."""


def data_of(model):
    from tracekit.tables.files import read_data  # A peer that is timed must not import it.

    name = "radon_mn" if model is radon_mn_noise_scales else model.__name__
    data = read_data(f"{FOLDER}/{name}.data.json")
    if model is lsat:
        data["answer"] = np.repeat(data["response"], np.diff(data["culm"], prepend=0), axis=0)
    return data
