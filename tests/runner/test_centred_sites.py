"""Which sites of a NumPyro model have their centring learnt, and that their density is kept."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import cond, scan
from numpyro.infer.reparam import LocScaleReparam, TransformReparam

from centred_densities import assert_same_distribution, changed_sites

MASK = np.array([True, False, True])
FACTOR = np.array([[1, 0, 0], [0.5, 0.8, 0], [-0.3, 0.4, 1.2]])
FAMILIES = {
    "Normal": lambda m, s: dist.Normal(m, s),
    "StudentT": lambda m, s: dist.StudentT(2 + s, m, s),
    "Cauchy": lambda m, s: dist.Cauchy(m, s),
    "Laplace": lambda m, s: dist.Laplace(m, s),
    "Logistic": lambda m, s: dist.Logistic(m, s),
    "Gumbel": lambda m, s: dist.Gumbel(m, s),
    "LogNormal": lambda m, s: dist.LogNormal(m, s),
    "HalfNormal": lambda m, s: dist.HalfNormal(s),
    "HalfCauchy": lambda m, s: dist.HalfCauchy(s),
    "Exponential": lambda m, s: dist.Exponential(s),
    "Weibull": lambda m, s: dist.Weibull(1 + s, jnp.exp(m)),
    "Gamma": lambda m, s: dist.Gamma(3 * s, jnp.exp(m)),
    "InverseGamma": lambda m, s: dist.InverseGamma(3 * s, jnp.exp(m)),
    "ZeroSumNormal": lambda m, s: dist.ZeroSumNormal(s, (3, 4)),
    "GaussianRandomWalk": lambda m, s: dist.GaussianRandomWalk(s * np.array([1, 2]), 4),
    "MultivariateNormal": lambda m, s: dist.MultivariateNormal(m, scale_tril=s * FACTOR),
    "long MultivariateNormal": lambda m, s: dist.MultivariateNormal(m, np.eye(6) + s),
    "Beta": lambda m, s: dist.Beta(s, jnp.exp(m)),
    "BetaProportion": lambda m, s: dist.BetaProportion(0.3, s),
    "Dirichlet": lambda m, s: dist.Dirichlet(s * np.array([1, 2, 0.5, 4])),
    "truncated below": lambda m, s: dist.TruncatedNormal(m, s, low=0.5),
    "truncated above": lambda m, s: dist.TruncatedCauchy(m, s, high=m / 2),
    "truncated twice": lambda m, s: dist.TruncatedNormal(
        m, s, low=-np.ones(2), high=np.arange(2.0)
    ),
}


def parents():
    return numpyro.sample("m", dist.Normal()), numpyro.sample("s", dist.HalfNormal())


def observe(name, value):
    numpyro.sample(f"{name} seen", dist.Normal(value, 2), obs=np.ones(value.shape))


@pytest.mark.slow
@pytest.mark.parametrize("names", np.array_split(list(FAMILIES), 3), ids=lambda names: names[0])
def test_every_family_keeps_its_density(names):
    def model():
        m, s = parents()
        for name in map(str, names):
            observe(name, numpyro.sample(name, FAMILIES[name](m, s).expand([2])))

    assert_same_distribution(model, list(names))


def test_plates_events_masks_and_nesting_keep_the_density():
    def model():
        m, s = parents()
        with numpyro.plate("rows", 2, dim=-2):
            row = numpyro.sample("row", dist.Normal(m, s))
            spread = numpyro.sample("spread", dist.HalfNormal(s))
            with numpyro.plate("columns", 3), handlers.mask(mask=MASK):
                observe("cell", numpyro.sample("cell", dist.Normal(row, spread)))
        numpyro.sample("event", dist.Normal(m, s).expand([3, 2]).to_event(1).mask(MASK))
        numpyro.sample("inner mask", dist.Cauchy(m, s).expand([2, 3]).mask(MASK).to_event(2))
        vector = dist.MultivariateNormal(m, scale_tril=s * FACTOR)
        numpyro.sample("vectors", vector.expand([3]).mask(MASK))
        numpyro.sample("repeated", dist.Normal(m, s), sample_shape=(2,))
        numpyro.sample("bounded", dist.Uniform(row[0, 0], row[0, 0] + 1))

    changed = ["row", "spread", "cell", "event", "inner mask", "vectors", "repeated"]
    assert_same_distribution(model, changed)


@pytest.mark.parametrize("reverse", [False, True])
def test_sites_in_a_scan_keep_the_density(reverse):
    def model():
        m, s = parents()

        def step(previous, seen):
            spread = numpyro.sample("spread", dist.LogNormal(jnp.log(previous[0]), s))
            with numpyro.plate("series", 2):
                level = numpyro.sample("level", dist.StudentT(4, m * previous[1], spread))
                numpyro.sample("seen", dist.Normal(level, 1), obs=seen)
            return (spread, level), None

        scan(step, (s, jnp.ones(2)), np.arange(8.0).reshape(4, 2), reverse=reverse)

    assert_same_distribution(model, ["spread", "level"])


def test_sites_that_the_user_has_noncentred_keep_the_density():
    def noise(name, *shape, family=dist.Normal()):  # noqa: B008
        return numpyro.sample(name, family.expand(shape))

    def model():
        m, s = parents()
        local = numpyro.sample("local", dist.HalfCauchy(s).expand([3]))
        observe("horseshoe", FACTOR @ (noise("scaled twice", 3) * local * s))
        observe("rows", m + s * noise("indexed", 3)[np.array([0, 2, 2, 1])])
        observe("factor", m * noise("signed", 3, family=dist.StudentT(3, 1, 2))[:, None])
        observe("grid", noise("divided", 3, 2) / jnp.exp(noise("log scales", 2)) - m)
        with handlers.reparam(config={"handled": LocScaleReparam(0)}):
            observe("handled", numpyro.sample("handled", dist.Normal(m, s).expand([2])))

    noncentred = ["scaled twice", "indexed", "signed", "divided", "handled_decentered"]
    assert_same_distribution(model, ["local", *noncentred])


def test_a_handler_inside_the_model_sees_the_site_as_written():
    def model():
        m, s = parents()
        with handlers.trace() as inner:
            x = numpyro.sample("x", dist.Normal(m, s))
        numpyro.factor("twice", inner["x"]["fn"].log_prob(x))

    assert_same_distribution(model, ["x"])


@pytest.mark.slow
def test_only_priors_outside_an_enumeration_are_changed():
    pytest.importorskip("funsor")

    def model():
        m, s = parents()
        with numpyro.plate("kinds", 2):
            means = numpyro.sample("means", dist.Normal(m, s))
        with numpyro.plate("rows", 3):
            kind = numpyro.sample("kind", dist.Bernoulli(0.3), infer={"enumerate": "parallel"})
            numpyro.sample("level", dist.Normal(means[kind], s))
            numpyro.sample("tailed", dist.StudentT(2.0 + kind, m, s))

    assert_same_distribution(model, ["means"])


class Tilted(dist.Normal):
    def log_prob(self, value):
        return super().log_prob(value) + value


def test_other_sites_are_left_alone():
    def model():
        m, s = parents()
        numpyro.sample("fixed", dist.Normal(np.arange(3.0), 2))
        numpyro.sample("only its tails vary", dist.StudentT(s, 0, 1))
        numpyro.sample("another family", dist.Kumaraswamy(s, s))
        numpyro.sample("subclass", Tilted(m, s))
        numpyro.sample("imputed", dist.Normal(m, s).mask(False))
        numpyro.sample("masked logarithm", dist.HalfNormal(s).expand([3]).mask(MASK))
        with handlers.scale(scale=2.0):
            numpyro.sample("weighted", dist.Normal(m, s))
        with handlers.reparam(config={"log": TransformReparam()}):
            numpyro.sample("log", dist.LogNormal(m, s))
        scan(lambda x, _: (x + s * numpyro.sample("steps", dist.Normal()), None), m, None, length=3)
        with handlers.scale(scale=2.0):
            scan(lambda x, _: (numpyro.sample("outer", dist.Normal(x, s)), None), m, None, length=3)
        branch = lambda _: numpyro.sample("in a branch", dist.Normal(m, s))  # noqa: E731
        cond(m > 0, branch, branch, None)
        observe("by a constant", 3 * numpyro.sample("constant", dist.Normal().expand([3])))
        twice = numpyro.sample("used twice", dist.Normal().expand([3]))
        observe("sum", s * twice + twice)
        numpyro.sample("changed", dist.Normal(m, 1))

    assert changed_sites(model) == ["changed"]
