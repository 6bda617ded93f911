"""Which sites of a NumPyro model have their centring learnt, and that their density is kept."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import scan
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
        numpyro.sample("another family", dist.Beta(s, s))
        numpyro.sample("truncated", dist.TruncatedNormal(m, s, low=0))
        numpyro.sample("subclass", Tilted(m, s))
        numpyro.sample("imputed", dist.Normal(m, s).mask(False))
        numpyro.sample("masked logarithm", dist.HalfNormal(s).expand([3]).mask(MASK))
        with handlers.scale(scale=2.0):
            numpyro.sample("weighted", dist.Normal(m, s))
        with handlers.reparam(config={"by hand": LocScaleReparam(0), "log": TransformReparam()}):
            numpyro.sample("by hand", dist.Normal(m, s))
            numpyro.sample("log", dist.LogNormal(m, s))
        scan(lambda x, _: (numpyro.sample("steps", dist.Normal(x, s)), None), m, None, length=3)
        numpyro.sample("changed", dist.Normal(m, 1))

    assert changed_sites(model) == ["changed"]
