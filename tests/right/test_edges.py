"""An exact density is the library's own away from the edge, and keeps its mass beyond that."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro.distributions import transforms
from numpyro.infer.util import constrain_fn, initialize_model
from scipy import stats

from tracekit.models import edges, priors
from tracekit.models.arguments import Call
from tracekit.models.frontends import load_model
from tracekit.models.interface import fixed_key

SMALL = 0.02
HALVES = dist.Categorical(np.array([0.3, 0.7]))
UNIT = dist.constraints.unit_interval


def stretched(scale, shape):
    affine = transforms.AffineTransform(1.0, scale, domain=UNIT)
    return dist.TransformedDistribution(dist.Beta(shape, 3 * shape), affine)


NUMPYRO = {
    "Beta": lambda shape: dist.Beta(shape, 2 * shape),
    "BetaProportion": lambda shape: dist.BetaProportion(0.3, 3 * shape),
    "Kumaraswamy": lambda shape: dist.Kumaraswamy(2 * shape, shape),
    "Gamma": lambda shape: dist.Gamma(shape, 3.0),
    "Chi2": lambda shape: dist.Chi2(2 * shape),
    "truncated Gamma": lambda shape: dist.RightTruncatedGamma(dist.Gamma(shape, 3.0), 0.5),
    "InverseGamma": lambda shape: dist.InverseGamma(shape, 3.0),
    "Weibull": lambda shape: dist.Weibull(3.0, shape),
    "LogNormal": lambda shape: dist.LogNormal(1.0, 9 / shape),
    "Dagum": lambda shape: dist.Dagum(shape, 1.5, 3.0),
    "Pareto": lambda shape: dist.Pareto(3.0, shape),
    "power law": lambda shape: dist.LowerTruncatedPowerLaw(-1 - shape, 3.0),
    "Dirichlet": lambda shape: dist.Dirichlet(jnp.array([1, 2]) * shape),
    "LKJ": lambda shape: dist.LKJ(2, shape),
    "LKJCholesky": lambda shape: dist.LKJCholesky(2, shape),
    "RelaxedBernoulli": lambda shape: dist.RelaxedBernoulli(shape, logits=1.0),
    "logit-normal": lambda shape: dist.TransformedDistribution(
        dist.Normal(1, 1 / shape), transforms.SigmoidTransform()
    ),
    "stretched Beta": lambda shape: stretched(3.0, shape),
    "mirrored Beta": lambda shape: stretched(-3.0, shape),
    "one family mixed": lambda shape: dist.Mixture(HALVES, dist.Beta(shape, jnp.array([shape, 2]))),
    "two families mixed": lambda shape: dist.Mixture(
        HALVES, [dist.Gamma(shape, 2.0), dist.Weibull(1.0, shape)]
    ),
}
PYMC = {
    "Beta": lambda pm, shape: pm.Beta("x", shape, 2 * shape),
    "Kumaraswamy": lambda pm, shape: pm.Kumaraswamy("x", 2 * shape, shape),
    "Gamma": lambda pm, shape: pm.Gamma("x", shape, 3.0),
    "ChiSquared": lambda pm, shape: pm.ChiSquared("x", 2 * shape),
    "InverseGamma": lambda pm, shape: pm.InverseGamma("x", shape, 3.0),
    "Weibull": lambda pm, shape: pm.Weibull("x", shape, 3.0),
    "LogNormal": lambda pm, shape: pm.LogNormal("x", 1, 9 / shape),
    "HalfStudentT": lambda pm, shape: pm.HalfStudentT("x", shape, 3),
    "Pareto": lambda pm, shape: pm.Pareto("x", shape, 3.0),
    "Dirichlet": lambda pm, shape: pm.Dirichlet("x", np.array([1, 2]) * shape),
    "StickBreakingWeights": lambda pm, shape: pm.StickBreakingWeights("x", shape, 1),
    "one family mixed": lambda pm, shape: pm.Mixture(
        "x", [0.3, 0.7], pm.Beta.dist(shape, [shape, 2])
    ),
    "two families mixed": lambda pm, shape: pm.Mixture(
        "x", [0.3, 0.7], [pm.Gamma.dist(shape, 2), pm.Weibull.dist(shape, 1)]
    ),
}


@pytest.fixture(autouse=True)
def in_float64():
    with jax.enable_x64(True):
        yield


def load(model):
    return load_model(model, Call((), {}), sampled=True)


def evaluate(function, *inputs):
    return jax.jit(function).lower(*inputs).compile({"xla_backend_optimization_level": 0})(*inputs)


def random_position(model):
    hint, random = model.density.start_hint({}, 0, 0), np.random.default_rng(0)
    shapes = jax.eval_shape(lambda: model.density.propose_start(fixed_key(), hint, model.call))
    return {name: random.uniform(-2, 2, like.shape) for name, like in shapes.items()}


def assert_all_close(found, expected):
    for one, other in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-9, atol=1e-9)


def assert_is_numpyros(function):
    model = load(function)

    def both(position):
        potential = initialize_model(fixed_key(), function, validate_grad=False).potential_fn
        values = constrain_fn(function, (), {}, position) if len(model.sites) == 1 else {}
        own = model.density.values(position, model.call, fixed_key())
        return (
            (
                jax.value_and_grad(model.density.log_density)(position, model.call),
                {n: own[n] for n in values},
            ),
            (jax.value_and_grad(lambda position: -potential(position))(position), values),
        )

    assert_all_close(*evaluate(both, random_position(model)))


def assert_keeps_all_its_mass(model):
    """A third of it or more lies where the value cannot be told from the edge."""
    ((name, like),) = random_position(model).items()
    grid, step = np.linspace(-3000, 3000, 24_001, retstep=True)

    def density(u):
        return model.density.log_density({name: u.reshape(like.shape)}, model.call)

    densities, slopes = evaluate(jax.vmap(jax.value_and_grad(density)), grid)
    assert np.exp(densities).sum() * step == pytest.approx(1, abs=1e-6)
    assert np.isfinite(slopes[densities > -100]).all()


@pytest.mark.parametrize("family", NUMPYRO)
def test_a_numpyro_family(family):
    assert_is_numpyros(lambda: numpyro.sample("x", NUMPYRO[family](1.7).expand([3])))
    assert_keeps_all_its_mass(load(lambda: numpyro.sample("x", NUMPYRO[family](SMALL))))


def larger_shapes():
    shapes = numpyro.sample("shapes", dist.Gamma(2, 2).expand([2, 5]).to_event(2))
    numpyro.sample("shares", dist.Dirichlet(shapes).to_event(1))
    numpyro.sample("factor", dist.LKJCholesky(4, shapes[:, 0]))
    numpyro.sample("correlations", dist.LKJ(4, shapes[0, 0]))


def masked_and_scaled():
    mask = np.array([True, False, True])
    with numpyro.plate("k", 3):
        numpyro.sample("own mask", dist.Beta(2, 3).mask(mask))
        numpyro.sample("masked shares", dist.Dirichlet(np.ones(4)).mask(mask))
        with handlers.mask(mask=mask):
            numpyro.sample("handler's mask", dist.Gamma(2, 3))
        with handlers.scale(scale=2.5), handlers.scope(prefix="a"):
            numpyro.sample("scaled", dist.Beta(2, 3).expand([2]).to_event(1))
    numpyro.sample("flat", dist.Beta(2, 3).mask(False))


def in_a_scan():
    def step(before, _):
        rate = numpyro.sample("rate", dist.Beta(1 + before, 2))
        with numpyro.plate("k", 2):
            numpyro.sample("shares", dist.Dirichlet(rate * jnp.ones(3)))
        return rate, None

    scan(step, 0.5, None, length=4)


def given_an_enumerated_site():
    with numpyro.plate("k", 3):
        kind = numpyro.sample("kind", dist.Bernoulli(0.3), infer={"enumerate": "parallel"})
        rate = numpyro.sample("rate", dist.Beta(1.0 + kind, 2))
        numpyro.sample("y", dist.Binomial(4, rate), obs=np.array([0, 1, 4]))


@pytest.mark.parametrize(
    "model", [larger_shapes, masked_and_scaled, in_a_scan, given_an_enumerated_site]
)
def test_numpyros_handlers_keep_their_meaning(model):
    assert_is_numpyros(model)


def test_a_likelihood_has_a_gradient_however_small_a_value_gets():
    def sparse():
        shares = numpyro.sample("shares", dist.Dirichlet(np.full(4, SMALL)))
        numpyro.sample("y", dist.Multinomial(3, shares), obs=np.array([3, 0, 0, 0]))
        numpyro.sample("none", dist.Poisson(numpyro.sample("rate", dist.Gamma(SMALL)) / 1e6), obs=0)

    model, position = load(sparse), {"shares": np.array([2000.0, 2000, -2000]), "rate": -2000.0}
    slopes = evaluate(lambda at: jax.grad(model.density.log_density)(at, model.call), position)
    assert_all_close(slopes, {"shares": SMALL * np.array([-3, -2, 1]), "rate": SMALL})
    values = model.density.values(jax.device_put(position), model.call, fixed_key())
    assert all(((value > 0) & (value < 1)).all() for value in values.values())


def in_pymc(build, *arguments):
    pm = pytest.importorskip("pymc")
    config = pytest.importorskip("pytensor").config
    # PyMC 5 would keep 3.0 as a float32, and round its logarithm in the terms that are compared.
    with config.change_flags(cast_policy="numpy+floatX"):
        with pm.Model() as model:
            build(pm, *arguments)
        return load(model)


def assert_is_pymcs(model):
    def own(position):
        return sum(model.inspector.terms(position, model.call).values())

    def both(position):
        exact = jax.value_and_grad(model.density.log_density)(position, model.call)
        return exact, jax.value_and_grad(own)(position)

    assert_all_close(*evaluate(both, random_position(model)))


@pytest.mark.parametrize("family", PYMC)
@pytest.mark.slow
@pytest.mark.both
def test_a_pymc_family(family):
    assert_is_pymcs(in_pymc(PYMC[family], 1.7))
    assert_keeps_all_its_mass(in_pymc(PYMC[family], SMALL))


@pytest.mark.slow
@pytest.mark.both
def test_pymcs_larger_shapes_and_other_transforms():
    def build(pm):
        shapes = pm.Gamma("shapes", 2, 2, shape=(2, 5))
        pm.Dirichlet("shares", shapes)
        pm.StickBreakingWeights("weights", shapes[:, 0], 4)
        pm.Pareto("tail", 2, shapes[0, 0])
        bounded = pm.distributions.transforms.Interval(1, 9)
        pm.Pareto("bounded", 2, 1, default_transform=bounded, initval=2)

    assert_is_pymcs(in_pymc(build))


@pytest.mark.parametrize("size", [1e7, 1e9, 1e14, 1e20])
def test_a_beta_or_a_gamma_with_large_shapes_is_its_limit(size):
    """A Beta's logit tends to a normal or, if one shape stays small, to a gamma's logarithm."""
    scores, (a, b) = np.linspace(-3, 3, 7), size * np.array([0.7, 0.3])
    width, logarithms = np.sqrt(1 / a + 1 / b), np.linspace(-3, 2, 6)
    with jax.enable_x64(True):
        both = edges.beta(jnp.asarray(np.log(a / b) + width * scores), a, b)
        one = edges.beta(jnp.asarray(logarithms - np.log(size)), 2.5, size)
        gamma = edges.gamma(jnp.asarray(np.log(size) + scores / size**0.5), size, 1.0)
    np.testing.assert_allclose(gamma - np.log(size) / 2, stats.norm.logpdf(scores), atol=2e-3)
    np.testing.assert_allclose(both + np.log(width), stats.norm.logpdf(scores), atol=2e-3)
    np.testing.assert_allclose(one, stats.loggamma.logpdf(logarithms, 2.5), atol=1e-5)


@pytest.mark.parametrize("size", [1e14, 1e35, 1e100])
@pytest.mark.parametrize("prior", [priors.beta, priors.gamma])
def test_a_centred_prior_keeps_its_shape_where_its_value_has_no_digits_for_that(prior, size):
    def density(noise, log_size):
        return prior(0.3 * jnp.exp(log_size), 0.7 * jnp.exp(log_size)).noise_density(noise)

    with jax.enable_x64(True):
        value, slopes = jax.value_and_grad(density, (0, 1))(1.5, np.log(size))
    np.testing.assert_allclose([value, *slopes], [stats.norm.logpdf(1.5), -1.5, 0], atol=1e-5)
