"""Every distribution of PyMC's, at uneven parameters, against PyMC's own draws and density."""

import numpy as np
import pytest
from scipy import stats

import tracekit
from support import store_arrays

pm = pytest.importorskip("pymc")
pytestmark = pytest.mark.filterwarnings("error::tracekit.TracekitWarning")

DRAWS = 1500
P = np.array([0.1, 0.2, 0.7])
MEAN = np.array([-1.0, 0.5, 3.0])
COV = np.array([[2.0, 0.9, -0.3], [0.9, 1.0, 0.2], [-0.3, 0.2, 0.5]])
SMALL_COV = np.array([[1.5, -0.6], [-0.6, 0.7]])
NEIGHBOURS = np.array([[0, 1, 0], [1, 0, 1], [0, 1, 0]])


def start(shape=()):
    return {"init_dist": pm.Normal.dist(1, 0.5, shape=shape), "steps": 3}


def vector_start():
    return {"init_dist": pm.MvNormal.dist(MEAN, COV), "steps": 2}


def shifted_exponential(rate, size):
    return 2 + pm.Exponential.dist(rate, size=size)


# The parameters depend on the latent `a`, which is 1, so that tracekit has to compute them.
PARAMETERS = {
    "AR": lambda a: {"rho": [0.6 * a, -0.2], "sigma": 0.7, **start(2)},
    "AsymmetricLaplace": lambda a: {"kappa": 2.5 * a, "mu": 1, "b": 0.6},
    "Bernoulli": lambda a: {"p": P * a},
    "Beta": lambda a: {"alpha": 0.7 * a, "beta": 3},
    "BetaBinomial": lambda a: {"alpha": 0.7 * a, "beta": 3, "n": 12},
    "Binomial": lambda a: {"n": 12, "p": P * a},
    "CAR": lambda a: {"mu": MEAN * a, "W": NEIGHBOURS, "alpha": 0.7, "tau": 2.5},
    "Categorical": lambda a: {"p": P * a},
    "Cauchy": lambda a: {"alpha": 2 * a, "beta": 0.3},
    "Censored": lambda a: {"dist": pm.Normal.dist(a, 2), "lower": 0, "upper": 2.5},
    "ChiSquared": lambda a: {"nu": 3.5 * a},
    "DiracDelta": lambda a: {"c": 2.5 * a},
    "Dirichlet": lambda a: {"a": 4 * P * a},
    "DirichletMultinomial": lambda a: {"n": 9, "a": 4 * P * a},
    "DiscreteUniform": lambda a: {"lower": -2, "upper": (5 * a).astype("int64")},
    "DiscreteWeibull": lambda a: {"q": 0.8 * a, "beta": 0.7},
    "EulerMaruyama": lambda a: {
        "dt": 0.3,
        "sde_fn": lambda x, rate: (-rate * x, 0.6),
        "sde_pars": [2 * a],
        **start(),
    },
    "ExGaussian": lambda a: {"mu": -a, "sigma": 0.4, "nu": 3},
    "Exponential": lambda a: {"lam": 3 * a},
    "GARCH11": lambda a: {
        "omega": 0.3 * a,
        "alpha_1": 0.5,
        "beta_1": 0.2,
        "initial_vol": 2.0,
        "steps": 3,
    },
    "Gamma": lambda a: {"alpha": 0.7 * a, "beta": 3},
    "GaussianRandomWalk": lambda a: {"mu": 0.5 * a, "sigma": 2, **start()},
    "Geometric": lambda a: {"p": P * a},
    "Gumbel": lambda a: {"mu": -a, "beta": 3},
    "HalfCauchy": lambda a: {"beta": 3 * a},
    "HalfNormal": lambda a: {"sigma": 3 * a},
    "HalfStudentT": lambda a: {"nu": 3 * a, "sigma": 0.4},
    "HurdleGamma": lambda a: {"psi": 0.8 * a, "alpha": 2.5, "beta": 3},
    "HurdleLogNormal": lambda a: {"psi": 0.8 * a, "mu": 1, "sigma": 0.4},
    "HurdleNegativeBinomial": lambda a: {"psi": 0.8 * a, "mu": 4, "alpha": 1.5},
    "HurdlePoisson": lambda a: {"psi": 0.8 * a, "mu": 2.5},
    "HyperGeometric": lambda a: {"N": 30, "k": 8, "n": (12 * a).astype("int64")},
    "Interpolated": lambda a: {"x_points": MEAN, "pdf_points": P},
    "InverseGamma": lambda a: {"alpha": 2.5 * a, "beta": 0.4},
    "KroneckerNormal": lambda a: {"mu": np.arange(6) * a, "covs": [SMALL_COV, COV], "sigma": 0.3},
    "Kumaraswamy": lambda a: {"a": 0.7 * a, "b": 3},
    "Laplace": lambda a: {"mu": -a, "b": 3},
    "LogNormal": lambda a: {"mu": -a, "sigma": 0.4},
    "Logistic": lambda a: {"mu": -a, "s": 3},
    "LogitNormal": lambda a: {"mu": -a, "sigma": 0.4},
    "MatrixNormal": lambda a: {
        "mu": np.ones((2, 1)) * MEAN * a,
        "rowcov": SMALL_COV,
        "colcov": COV,
    },
    "Mixture": lambda a: {"w": P * a, "comp_dists": pm.Poisson.dist([1, 8, 20])},
    "Moyal": lambda a: {"mu": -a, "sigma": 3},
    "Multinomial": lambda a: {"n": 9, "p": P * a},
    "MvGaussianRandomWalk": lambda a: {"mu": MEAN * a, "cov": COV, **vector_start()},
    "MvNormal": lambda a: {"mu": MEAN, "cov": COV * a},
    "MvStudentT": lambda a: {"nu": 3 * a, "mu": MEAN, "scale": COV},
    "MvStudentTRandomWalk": lambda a: {"nu": 3, "mu": MEAN * a, "scale": COV, **vector_start()},
    "NegativeBinomial": lambda a: {"mu": 4 * a, "alpha": 1.5},
    "Normal": lambda a: {"mu": MEAN * a, "sigma": P},
    "NormalMixture": lambda a: {"w": P * a, "mu": MEAN, "sigma": 0.3},
    "OrderedLogistic": lambda a: {"eta": 1.7 * a, "cutpoints": MEAN},
    "OrderedMultinomial": lambda a: {"eta": 1.7 * a, "cutpoints": MEAN, "n": 9},
    "OrderedProbit": lambda a: {"eta": 1.7 * a, "cutpoints": MEAN, "sigma": 2},
    "Pareto": lambda a: {"alpha": 2.5 * a, "m": 0.4},
    "Poisson": lambda a: {"mu": 20 * P * a},
    "RandomWalk": lambda a: {"innovation_dist": pm.Laplace.dist(a, 0.4), **start()},
    "Rice": lambda a: {"nu": 2.5 * a, "sigma": 0.7},
    "SkewNormal": lambda a: {"mu": -a, "sigma": 0.4, "alpha": 3},
    "SkewStudentT": lambda a: {"a": 2 * a, "b": 5, "mu": 1, "sigma": 0.4},
    "StickBreakingWeights": lambda a: {"alpha": 2.5 * a, "K": 3},
    "StudentT": lambda a: {"nu": 3 * a, "mu": -1, "sigma": 0.4},
    "Triangular": lambda a: {"lower": -1, "c": -0.2 * a, "upper": 4},
    "Truncated": lambda a: {"dist": pm.Gamma.dist(2.5 * a, 0.7), "lower": 1, "upper": 6},
    "TruncatedNormal": lambda a: {"mu": a, "sigma": 2, "lower": 0, "upper": 6},
    "Uniform": lambda a: {"lower": -a, "upper": 4},
    "VonMises": lambda a: {"mu": 2 * a, "kappa": 3},
    "Wald": lambda a: {"mu": 2.5 * a, "lam": 0.7, "alpha": 1},
    "Weibull": lambda a: {"alpha": 0.7 * a, "beta": 3},
    "ZeroInflatedBinomial": lambda a: {"psi": 0.8 * a, "n": 12, "p": 0.3},
    "ZeroInflatedNegativeBinomial": lambda a: {"psi": 0.8 * a, "mu": 4, "alpha": 1.5},
    "ZeroInflatedPoisson": lambda a: {"psi": 0.8 * a, "mu": 4},
    "ZeroSumNormal": lambda a: {"sigma": 2.5 * a, "shape": 3},
}
OTHERS = {
    "CustomDist": lambda a, **given: pm.CustomDist("y", 3 * a, dist=shifted_exponential, **given),
    "LKJCorr": lambda a, **given: pm.LKJCorr("y", n=3, eta=2.5, **given),
    "Wishart": lambda a, **given: pm.Wishart("y", nu=5, V=COV * a, **given),
}
ONCE_WRONG = ("Categorical", "ZeroInflatedPoisson", "NormalMixture")
CASES = [
    pytest.param(name, marks=[] if name in ONCE_WRONG else pytest.mark.slow)
    for name in [*PARAMETERS, *OTHERS]
]


def variable(name, a, **given):
    if name in OTHERS:
        return OTHERS[name](a, **given)
    return getattr(pm, name)("y", **PARAMETERS[name](a), **given)


@pytest.mark.parametrize("name", CASES)
def test_predictions_and_log_likelihood_are_pymcs_own(name, target):
    with pm.Model():
        own = variable(name, pm.Data("a", 1.0))
    expected = pm.draw(own, DRAWS, random_seed=0)
    with pm.Model() as model:
        variable(name, pm.Normal("a"), observed=expected[0])
    trace = store_arrays(target, {"a": np.ones((1, DRAWS))})

    found = tracekit.posterior_predictive(trace, model).posterior_predictive["y"].values[0]
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    both = [values.reshape(DRAWS, -1).round(9) for values in (found, expected)]
    # The sum of the components shows whether they depend on each other in the same way.
    both = [np.column_stack([values, values.sum(axis=1).round(6)]) for values in both]
    assert stats.ks_2samp(*both, method="asymp").pvalue.min() > 1e-4

    found = tracekit.log_likelihood(trace, model).log_likelihood["y"].values[0, 0]
    np.testing.assert_allclose(found, pm.logp(own, expected[0]).eval(), rtol=1e-6, atol=1e-9)
