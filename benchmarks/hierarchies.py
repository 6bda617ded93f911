"""Hierarchies with simulated data, written the centred way. Each is a function of no arguments.

They differ from the models of `hard_posteriors.py` in their priors, their likelihoods and in how
much the data say of each group, so that a method cannot be tuned to those alone.
"""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from school_data import school_results

GROUPS = 40


def _funnel(size, distribution):
    scale = jnp.exp(numpyro.sample("log_variance", dist.Normal(0, 3)) / 2)
    numpyro.sample("x", distribution(0, scale).expand([size - 1]))


def funnel_10():
    _funnel(10, dist.Normal)


def funnel_50():
    _funnel(50, dist.Normal)


def funnel_t_10():
    _funnel(10, lambda loc, scale: dist.StudentT(4, loc, scale))


def funnel_t_50():
    _funnel(50, lambda loc, scale: dist.StudentT(4, loc, scale))


def _group_means(errors):
    rng = np.random.default_rng(1)
    y = rng.normal(2 + rng.normal(size=GROUPS), errors)
    mu = numpyro.sample("mu", dist.Normal(0, 5))
    tau = numpyro.sample("tau", dist.HalfNormal(2))
    effect = numpyro.sample("effect", dist.Normal(mu, tau).expand([GROUPS]))
    numpyro.sample("y", dist.Normal(effect, errors), obs=y)


def strong():
    """The data pin every group down, which suits the centred form."""
    _group_means(np.full(GROUPS, 0.1))


def weak():
    """The data say little of any group, which suits the non-centred form."""
    _group_means(np.full(GROUPS, 3.0))


def mixed():
    """A few groups are pinned down and most are not, which suits neither form."""
    _group_means(np.where(np.arange(GROUPS) < 3, 0.05, 4.0))


def nested():
    """Pass rates of classes within schools, with 2 to 200 pupils in a class."""
    school, pupils, passed = school_results()
    mu = numpyro.sample("mu", dist.Normal(0, 2))
    tau = numpyro.sample("tau", dist.HalfNormal(1).expand([2]))
    schools = numpyro.sample("schools", dist.Normal(mu, tau[0]).expand([12]))
    classes = numpyro.sample("classes", dist.Normal(schools[school], tau[1]))
    numpyro.sample("passed", dist.Binomial(pupils, logits=classes), obs=passed)


def crossed():
    """Counts with an intercept and two crossed effects, of which one is nearly absent."""
    rng = np.random.default_rng(3)
    counts = rng.poisson(np.exp(2 + rng.normal(size=(30, 1)) + 0.03 * rng.normal(size=12)))
    level = numpyro.sample("level", dist.Normal(0, 5))
    tau = numpyro.sample("tau", dist.HalfNormal(1).expand([2]))
    rows = numpyro.sample("rows", dist.Normal(0, tau[0]).expand([30]))
    columns = numpyro.sample("columns", dist.Normal(0, tau[1]).expand([12]))
    numpyro.sample("counts", dist.Poisson(jnp.exp(level + rows[:, None] + columns)), obs=counts)


def outliers():
    """A Cauchy prior on effects of which a few are large, and the rest nearly zero."""
    rng = np.random.default_rng(4)
    y = rng.normal(np.where(np.arange(GROUPS) < 4, 15, 0))
    tau = numpyro.sample("tau", dist.HalfNormal(1))
    effect = numpyro.sample("effect", dist.Cauchy(0, tau).expand([GROUPS]))
    numpyro.sample("y", dist.Normal(effect, 1), obs=y)


def slopes(centred=True):
    """Correlated varying intercepts and slopes, with five observations in a group."""
    rng = np.random.default_rng(5)
    x, true = rng.normal(size=(GROUPS, 5)), rng.normal([1, 0.5], [1, 0.15], (GROUPS, 2))
    y = rng.normal(true[:, :1] + true[:, 1:] * x, 0.7)
    mu = numpyro.sample("mu", dist.Normal(0, 5).expand([2]))
    tau = numpyro.sample("tau", dist.HalfNormal(1).expand([2]))
    factor = tau[:, None] * numpyro.sample("correlation", dist.LKJCholesky(2, 2.0))
    if centred:
        b = numpyro.sample("b", dist.MultivariateNormal(mu, scale_tril=factor).expand([GROUPS]))
    else:
        noise = numpyro.sample("noise", dist.Normal().expand([GROUPS, 2]))
        b = numpyro.deterministic("b", mu + noise @ factor.T)
    sigma = numpyro.sample("sigma", dist.HalfNormal(1))
    numpyro.sample("y", dist.Normal(b[:, :1] + b[:, 1:] * x, sigma), obs=y)


def walk(centred=True):
    """A random walk of 100 small steps, seen through much noise."""
    rng = np.random.default_rng(6)
    y = rng.normal(np.cumsum(rng.normal(0, 0.1, 100)), 1)
    tau = numpyro.sample("tau", dist.HalfNormal(1))
    if centred:
        level = numpyro.sample("level", dist.GaussianRandomWalk(tau, 100))
    else:
        noise = numpyro.sample("noise", dist.Normal().expand([100]))
        level = numpyro.deterministic("level", tau * jnp.cumsum(noise))
    numpyro.sample("y", dist.Normal(level, 1), obs=y)


FUNNELS = [funnel_10, funnel_50, funnel_t_10, funnel_t_50]
MODELS = [strong, weak, mixed, nested, crossed, outliers, slopes, walk]

CENTRED_SITES = {
    **{model: ["x"] for model in FUNNELS},
    **{model: ["effect"] for model in (strong, weak, mixed, outliers)},
    nested: ["schools", "classes"],
    crossed: ["rows", "columns"],
}
"""The sites that a model's non-centred form changes. The other models take `centred=False`."""
