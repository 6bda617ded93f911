"""Models that samplers usually need tuning for, with simulated data. Each takes no arguments.

They are written the natural way. Where people often write one non-centred, `centred=False` does.
"""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import lax
from numpyro.contrib.control_flow import scan

GROUPS = 40


def _normal(name, scale, centred):
    if centred:
        return numpyro.sample(name, dist.Normal(0, scale))
    noise = numpyro.sample(f"{name}_noise", dist.Normal().expand(scale.shape))
    return numpyro.deterministic(name, scale * noise)


def _autoregression(name, length, rho, scale, centred):
    def step(previous, _):
        if centred:
            state = numpyro.sample(name, dist.Normal(rho * previous, scale))
        else:
            noise = numpyro.sample(f"{name}_noise", dist.Normal())
            state = numpyro.deterministic(name, rho * previous + scale * noise)
        return state, state

    return scan(step, 0.0, None, length=length)[1]


def faint_state(centred=True):
    """A latent AR(1) in data that are all noise."""
    rho, scale = (
        numpyro.sample("rho", dist.Uniform(-1, 1)),
        numpyro.sample("s", dist.HalfNormal(0.5)),
    )
    state = _autoregression("state", 100, rho, scale, centred)
    numpyro.sample("y", dist.Normal(state, 1), obs=np.random.default_rng(0).normal(size=100))


def volatility(centred=True):
    """Stochastic volatility over 200 days."""
    rng, true = np.random.default_rng(1), [0.0]
    for _ in range(200):
        true.append(rng.normal(0.95 * true[-1], 0.25))
    returns = rng.normal(0, np.exp((np.array(true[1:]) - 1) / 2))
    mu, rho = numpyro.sample("mu", dist.Normal(0, 5)), numpyro.sample("rho", dist.Uniform(-1, 1))
    h = _autoregression("h", 200, rho, numpyro.sample("s", dist.HalfNormal(1)), centred)
    numpyro.sample("returns", dist.Normal(0, jnp.exp((mu + h) / 2)), obs=returns)


def gaussian_process():
    """Counts whose log rate is a Gaussian process with an unknown length scale."""
    x = np.linspace(0, 10, 30)
    counts = np.random.default_rng(2).poisson(np.exp(1 + np.sin(x)))
    height = numpyro.sample("height", dist.HalfNormal(2))
    length = numpyro.sample("length", dist.InverseGamma(5, 5))
    kernel = height**2 * jnp.exp(-((x[:, None] - x) ** 2) / (2 * length**2)) + 1e-6 * np.eye(30)
    f = numpyro.sample("f", dist.MultivariateNormal(np.zeros(30), kernel))
    numpyro.sample("counts", dist.Poisson(jnp.exp(f)), obs=counts)


def truncated():
    """Positive effects that differ little, seen through much noise."""
    rng = np.random.default_rng(3)
    y = rng.normal(rng.normal(2, 0.3, GROUPS), 1)
    mu, tau = numpyro.sample("mu", dist.Normal(1, 2)), numpyro.sample("tau", dist.HalfNormal(1))
    effect = numpyro.sample("effect", dist.TruncatedNormal(mu, tau, low=0).expand([GROUPS]))
    numpyro.sample("y", dist.Normal(effect, 1), obs=y)


def rates():
    """Beta rates, with 20 trials of each."""
    rng = np.random.default_rng(4)
    successes = rng.binomial(20, rng.beta(30, 70, GROUPS))
    mean = numpyro.sample("mean", dist.Beta(1, 1))
    size = numpyro.sample("size", dist.Pareto(1, 0.5))
    rate = numpyro.sample("rate", dist.Beta(mean * size, (1 - mean) * size).expand([GROUPS]))
    numpyro.sample("successes", dist.Binomial(20, rate), obs=successes)


def shares():
    """Dirichlet shares of four parties in 15 towns, with 20 voters in each."""
    rng = np.random.default_rng(5)
    votes = rng.multinomial(20, rng.dirichlet([40, 30, 20, 10], 15))
    mean = numpyro.sample("mean", dist.Dirichlet(np.ones(4)))
    size = numpyro.sample("size", dist.LogNormal(3, 2))
    share = numpyro.sample("share", dist.Dirichlet(size * mean).expand([15]))
    numpyro.sample("votes", dist.Multinomial(20, share), obs=votes)


def horseshoe(centred=True):
    """A regression with strong data, in which 3 of 30 coefficients are not zero."""
    rng = np.random.default_rng(6)
    x = rng.normal(size=(200, 30))
    y = rng.normal(x[:, :3] @ [3, -2, 1.5], 0.5)
    tau = numpyro.sample("tau", dist.HalfCauchy(1))
    local = numpyro.sample("local", dist.HalfCauchy(1).expand([30]))
    beta, sigma = _normal("beta", tau * local, centred), numpyro.sample("sigma", dist.HalfNormal(1))
    numpyro.sample("y", dist.Normal(x @ beta, sigma), obs=y)


def hsgp(centred=True):
    """A Gaussian process in 20 basis functions, with strong data."""
    x, frequency = np.linspace(-1, 1, 200), np.pi * np.arange(1, 21) / 3
    y = np.random.default_rng(7).normal(np.sin(4 * x) + x, 0.1)
    basis = np.sin(frequency * (x[:, None] + 1.5)) / np.sqrt(1.5)
    height = numpyro.sample("height", dist.HalfNormal(2))
    length = numpyro.sample("length", dist.InverseGamma(5, 2))
    spectrum = height * jnp.sqrt(2.5 * length) * jnp.exp(-((length * frequency) ** 2) / 4)
    beta, sigma = _normal("beta", spectrum, centred), numpyro.sample("sigma", dist.HalfNormal(1))
    numpyro.sample("y", dist.Normal(basis @ beta, sigma), obs=y)


def missing():
    """A normal sample of which a fifth is missing."""
    y = np.random.default_rng(8).normal(1, 2, 50)
    mu = numpyro.sample("mu", dist.Normal(0, 5))
    sigma = numpyro.sample("sigma", dist.HalfNormal(3))
    with numpyro.plate("row", 50):
        numpyro.sample("y", dist.Normal(mu, sigma), obs=y, obs_mask=np.arange(50) % 5 > 0)


def _populations(rates, first):
    """Solve Lotka and Volterra's equations for 20 years, with four Runge-Kutta steps in each."""
    birth, eaten, death, growth = rates

    def change(logs):
        prey, predators = jnp.exp(logs)
        return jnp.stack([birth - eaten * predators, growth * prey - death]) / 4

    def step(logs, _):
        k1 = change(logs)
        k2 = change(logs + k1 / 2)
        k3 = change(logs + k2 / 2)
        return logs + (k1 + 2 * k2 + 2 * k3 + change(logs + k3)) / 6, logs

    return lax.scan(step, jnp.log(first), length=81)[1][::4]


def predators():
    """An ODE. It has poor local modes, in which the populations cycle too fast or not at all."""
    true = _populations(np.array([0.55, 0.028, 0.8, 0.024]), np.array([34.0, 6]))
    seen = true + np.random.default_rng(9).normal(0, 0.25, (21, 2))
    typical, spread = np.array([[1, 0.05, 1, 0.05], [0.5, 0.05, 0.5, 0.05]])
    rates = numpyro.sample("rates", dist.TruncatedNormal(typical, spread, low=0))
    first = numpyro.sample("first", dist.LogNormal(np.log(10), 1).expand([2]))
    sigma = numpyro.sample("sigma", dist.LogNormal(-1, 1).expand([2]))
    numpyro.sample("seen", dist.Normal(_populations(rates, first), sigma), obs=seen)


MODELS = [
    faint_state,
    volatility,
    gaussian_process,
    truncated,
    rates,
    shares,
    horseshoe,
    hsgp,
    missing,
    predators,
]
