"""Runs whose draws are wrong, for verdict.py. Each model also has parameters that are sound."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints

NOISE = np.random.default_rng(0).normal(size=200)
FLAT = dist.ImproperUniform(constraints.real, (), ())


def bystanders(size=20):
    numpyro.sample("level", dist.Normal())
    numpyro.sample("sound", dist.Normal().expand([size]))


def funnel():
    bystanders()
    log_scale = numpyro.sample("log_scale", dist.Normal(0, 3))
    numpyro.sample("x", dist.Normal(0, jnp.exp(log_scale / 2)).expand([9]))


def weak_hierarchy():
    bystanders()
    mu, tau = numpyro.sample("mu", dist.Normal(0, 5)), numpyro.sample("tau", dist.HalfCauchy(5))
    theta = numpyro.sample("theta", dist.Normal(mu, tau).expand([8]))
    numpyro.sample("y", dist.Normal(theta, 12), obs=10 * NOISE[:8])


def wall():
    bystanders()
    x = numpyro.sample("x", dist.Normal())
    numpyro.factor("wall", jnp.where(x > 1.5, -jnp.inf, 0))


def root_of_a_negative():
    bystanders()
    variance = numpyro.sample("variance", dist.Normal(0.5, 1))
    numpyro.factor("root", -jnp.sqrt(variance))


def stiff_tail():
    bystanders()
    x = numpyro.sample("x", dist.Normal().expand([30]))
    numpyro.factor("spring", -1e5 * jnp.maximum(x[17] - 1, 0) ** 2)


def mixture():
    bystanders()
    means = numpyro.sample("means", dist.Normal(0, 10).expand([2]))
    both = dist.MixtureSameFamily(dist.Categorical(jnp.ones(2) / 2), dist.Normal(means, 1))
    numpyro.sample("y", both, obs=NOISE + np.resize([-4, 4], 200))


def sign_flip(size=20):
    bystanders(size)
    root = numpyro.sample("root", dist.Normal(0, 10))
    numpyro.sample("square", dist.Normal(root**2, 1), obs=25.0)


def sign_flip_among_100_000():
    bystanders(1)
    x = numpyro.sample("x", dist.Normal().expand([100_000]))
    numpyro.sample("square", dist.Normal(x[54_321] ** 2, 0.5), obs=9.0)


def frequency():
    bystanders()
    times, rate = np.linspace(0, 10, 200), numpyro.sample("rate", dist.Uniform(0, 10))
    numpyro.sample("y", dist.Normal(jnp.sin(rate * times), 0.5), obs=np.sin(2 * times) + NOISE / 2)


def only_the_sum():
    bystanders()
    a, b = numpyro.sample("a", FLAT), numpyro.sample("b", FLAT)
    numpyro.sample("y", dist.Normal(a + b), obs=NOISE)


def separation():
    bystanders()
    slope = numpyro.sample("slope", FLAT)
    numpyro.sample("y", dist.Bernoulli(logits=slope * NOISE), obs=1 * (NOISE > 0))


def unused_flat_prior():
    bystanders()
    numpyro.sample("unused", FLAT)


def wide_beside_narrow():
    bystanders()
    numpyro.sample("wide", dist.Normal(0, 100))


def far_start():
    numpyro.sample("x", dist.Laplace(0, 3))


def timestamp():
    bystanders()
    start = numpyro.sample("start", dist.Normal(1.7e9, 1e3))
    numpyro.sample("y", dist.Normal(start, 100), obs=1.7e9 + 100 * NOISE)


def starts(name, *values):
    return {"initial_values": [{name: np.asarray(value, float)} for value in values]}


ONE_ELEMENT = 3.0 * (np.arange(100_000) == 54_321)
UNTUNED = {"adaptation": "stan", "adapt_mass_matrix": False}
MANY = {"chains": 256, "draws": 50, "warmup": 150, "chain_method": "vectorized"}
BROKEN_RUNS = [
    (funnel, {"reparameterize": False}, ["log_scale"]),
    (weak_hierarchy, {"adaptation": "stan"}, ["tau"]),
    (wall, {}, ["x"]),
    (root_of_a_negative, {}, ["variance"]),
    (stiff_tail, {"max_step_halvings": 0}, ["x"]),
    (mixture, starts("means", [-4, 4], [4, -4], [-4, 4], [-4, 4]), ["means"]),
    (sign_flip, starts("root", 5, -5, 5, -5), ["root"]),
    (sign_flip, {**starts("root", *[5] * 255, -5), **MANY}, ["root"]),
    (
        sign_flip_among_100_000,
        {**starts("x", ONE_ELEMENT, -ONE_ELEMENT), "chains": 2, "draws": 100, "warmup": 150},
        ["x"],
    ),
    (frequency, starts("rate", 2, 2, 7, 2), ["rate"]),
    (only_the_sum, {"warmup": 300, "draws": 300}, ["a", "b"]),
    (separation, {"warmup": 300, "draws": 300}, ["slope"]),
    (unused_flat_prior, {}, ["unused"]),
    (wide_beside_narrow, {**UNTUNED, "max_tree_depth": 3}, ["wide"]),
    (far_start, {**starts("x", 200), "chains": 1, "warmup": 0, "max_tree_depth": 1}, ["x"]),
    (timestamp, {"precision": "float32", "warmup": 300, "draws": 300}, []),
]
"""Each model with its options, and the variables that are at fault if any are in particular."""
