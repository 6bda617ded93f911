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
    "Beta": lambda m, s: {"alpha": s, "beta": pm.math.exp(m)},
    "Dirichlet": lambda m, s: {"a": s * np.array([1, 2, 0.5])},
    "TruncatedNormal": lambda m, s: {"mu": m, "sigma": s, "lower": -1, "upper": np.arange(3)},
    "AR": lambda m, s: {
        "rho": pm.math.stack([s, m, 0.3]),
        "sigma": s,
        "constant": True,
        "init_dist": pm.Normal.dist(m, 3),
    },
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
    found = changed_sites(model)
    assert sorted(found) == sorted(names)
    assert_same_distribution(model, found)


@pytest.mark.slow
@pytest.mark.both
@pytest.mark.filterwarnings("ignore:Scan return signature")
def test_scans_one_sided_truncations_and_noncentred_variables_keep_the_density():
    import pytensor
    from pymc.pytensorf import collect_default_updates

    def series(step, first, **options):
        def with_updates(*inputs):
            return (state := step(*inputs)), collect_default_updates([state])

        return pytensor.scan(with_updates, outputs_info=[first], strict=True, **options)[0]

    def shifted(m, s, size):
        def step(drift, x, m, s):
            return m * x + drift + pm.Normal.dist(0, s)

        return series(step, m, sequences=[np.arange(4.0)], non_sequences=[m, s])

    def two_lags(s, size):
        def step(older, newer, s):
            return pm.Laplace.dist(newer - older / 2, s * pm.math.exp(newer / 4))

        first = {"initial": pytensor.tensor.arange(2.0, dtype="float64"), "taps": [-2, -1]}
        return series(step, first, non_sequences=[s], n_steps=3)

    with pm.Model() as model:
        m, s = parents()
        variables = [
            pm.TruncatedNormal("above", m, s, lower=0, shape=2),
            pm.Truncated("below", pm.Logistic.dist(m, s), upper=1, shape=2),
            pm.CustomDist("two lags", s, dist=two_lags),
            pm.CustomDist("shifted", m, s, dist=shifted, shape=4),
            m + s * pm.Normal("noise", shape=3)[[0, 2, 2]],
        ]
        pm.Normal("seen", pm.math.concatenate(variables), 2, observed=np.ones(14))
    names = changed_sites(model)
    assert set(names) == {"above", "below", "two lags", "shifted", "noise"}
    assert_same_distribution(model, names)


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
        pm.Kumaraswamy("another family", s, s)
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
