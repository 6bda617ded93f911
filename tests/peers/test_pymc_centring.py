"""Which variables of a PyMC model have their centring learnt, and that their density is kept."""

import numpy as np
import pytest

import tracekit
from centred_densities import assert_same_distribution, changed_sites

pm = pytest.importorskip("pymc")

FACTOR = np.array([[1, 0, 0], [0.5, 0.8, 0], [-0.3, 0.4, 1.2]])
PARAMETERS = {
    "Normal": lambda m, s: {"mu": m, "tau": s},
    "StudentT": lambda m, s: {"nu": 2 + s, "mu": m, "sigma": s},
    "Cauchy": lambda m, s: {"alpha": m, "beta": s},
    "Laplace": lambda m, s: {"mu": m, "b": s},
    "Logistic": lambda m, s: {"mu": m, "s": s},
    "Gumbel": lambda m, s: {"mu": m, "beta": s},
    "LogNormal": lambda m, s: {"mu": m, "sigma": s},
    "HalfNormal": lambda m, s: {"sigma": s},
    "HalfCauchy": lambda m, s: {"beta": s},
    "HalfStudentT": lambda m, s: {"nu": 2 + s, "sigma": s},
    "Exponential": lambda m, s: {"lam": s},
    "Weibull": lambda m, s: {"alpha": 1 + s, "beta": pm.math.exp(m)},
    "Gamma": lambda m, s: {"alpha": 3 * s, "beta": pm.math.exp(m)},
    "InverseGamma": lambda m, s: {"alpha": 3 * s, "beta": pm.math.exp(m)},
    "ZeroSumNormal": lambda m, s: {"sigma": s, "n_zerosum_axes": 2},
    "MvNormal": lambda m, s: {"mu": m * np.arange(3), "chol": s * FACTOR},
    "GaussianRandomWalk": lambda m, s: {
        "mu": m * np.array([1, -1]),
        "sigma": s,
        "init_dist": pm.Normal.dist(m, 3),
    },
}


def parents():
    return pm.Normal("m"), pm.HalfNormal("s")


@pytest.mark.slow
@pytest.mark.both
@pytest.mark.parametrize("names", np.array_split(list(PARAMETERS), 3), ids=lambda names: names[0])
def test_every_family_keeps_its_density(names):
    with pm.Model() as model:
        m, s = parents()
        for name in map(str, names):
            variable = getattr(pm, name)(name, **PARAMETERS[name](m, s), shape=(2, 3))
            pm.Normal(f"{name} seen", variable, 2, observed=np.ones((2, 3)))
    assert_same_distribution(model, list(names))


def test_a_parent_that_was_added_after_its_child_is_placed_first():
    with pm.Model() as model:
        m, s = parents()
        spread = pm.HalfNormal.dist(s)
        pm.Normal("child", m, spread, shape=2)
        model.register_rv(spread, "spread")
    assert_same_distribution(model, ["spread", "child"])


def test_other_variables_are_left_alone():
    with pm.Model() as model:
        m, s = parents()
        pm.Normal("fixed", pm.Data("means", np.arange(3.0)), 2)
        pm.StudentT("only its tails vary", nu=s, mu=0, sigma=1)
        pm.Beta("another family", s, s)
        ordered = pm.distributions.transforms.ordered
        pm.Normal("ordered", m, s, shape=2, transform=ordered, initval=[0, 1])
        pm.HalfNormal("untransformed", s, default_transform=None)
        pm.GaussianRandomWalk("walk", sigma=s, init_dist=pm.Laplace.dist(0, 1), shape=3)
        pm.HalfNormal("changed", s)
    assert changed_sites(model) == ["changed"]


@pytest.mark.slow
@pytest.mark.both
def test_correlated_effects_without_data_follow_their_prior(target):
    with pm.Model() as model:
        tau, spreads = pm.LogNormal("tau", 0, 1.5), pm.LogNormal.dist(0, 0.2, shape=2)
        factor, _, sds = pm.LKJCholeskyCov("factor", n=2, eta=4, sd_dist=spreads)
        effects = pm.MvNormal("effects", np.zeros(2), chol=tau * factor, shape=(8, 2))
        white = [pm.math.log(tau)[None] / 1.5, effects[0] / sds / tau]
        pm.Deterministic("white", pm.math.concatenate(white))
    trace = tracekit.sample(model, target, chains=2, progress=False)
    assert trace.settings["reparameterized"] == ["effects"]
    table = tracekit.summary(trace, "white")
    assert (table["ess_bulk"] > 1000).all()
    assert (abs(table["mean"]) < 4.5 * table["mcse_mean"]).all()
    assert (abs(table["sd"] - 1) < 4.5 * table["mcse_sd"]).all()
