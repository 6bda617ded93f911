"""LOO by group and with refits, against the exact values of a conjugate model."""

import signal
import subprocess
import sys

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import tracekit
from support import ROOT, environment, store_arrays

QUIET = {"progress": False}
WARDS = np.repeat([4107, 12, 950, 33], 4)
Y = np.random.default_rng(0).normal(size=16)


def normal_mean(y):
    numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(0, 5)), 1), obs=y)


def wards(ward, y):
    """Each ward has a level of its own, so the others say nothing about it."""
    level = numpyro.sample("level", dist.Normal(0, 5).expand([4]))
    numpyro.sample("y", dist.Normal(level[ward], 1), obs=y)


def posterior_of_mean(y):
    variance = 1 / (1 / 25 + len(y))
    return variance * y.sum(), variance


def exact(y, is_left_out):
    mean, variance = posterior_of_mean(y[~is_left_out])
    count = is_left_out.sum()
    predictive = stats.multivariate_normal(np.full(count, mean), np.eye(count) + variance)
    return predictive.logpdf(y[is_left_out])


@pytest.fixture
def exact_draws(target):
    mean, variance = posterior_of_mean(Y)
    mu = np.random.default_rng(1).normal(mean, variance**0.5, (4, 4000))
    groups = {"log_likelihood": {"y": stats.norm.logpdf(Y, mu[..., None])}}
    return store_arrays(target, {"mu": mu}, groups=groups, constants={"y": Y})


@pytest.mark.parametrize("model", [None, normal_mean], ids=["stored", "computed"])
def test_leaving_out_a_group_gives_its_exact_density(exact_draws, model):
    arguments = (Y,) if model else ()
    result = tracekit.loo(exact_draws, model, arguments, groups=WARDS, **QUIET)
    assert result.elpd_i["group"].values.tolist() == [12, 33, 950, 4107]
    expected = [exact(Y, ward == WARDS) for ward in np.unique(WARDS)]
    np.testing.assert_allclose(result.elpd_i, expected, atol=0.04)
    assert (result.n_data_points, result.good_k) == (4, 0.5)


def test_groups_of_one_are_plain_loo_in_the_order_of_their_labels(exact_draws):
    plain = tracekit.loo(exact_draws, **QUIET)
    single = tracekit.loo(exact_draws, groups=-np.arange(16), **QUIET)
    np.testing.assert_allclose(single.elpd_i[::-1], plain.elpd_i)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": WARDS[1:]}, r"shape \(15,\)"),
        ({"groups": "ward"}, "one label for each observation"),
        ({"groups": [None, *WARDS[1:]]}, "Entry 0 of groups is missing"),
        ({"refit": True}, "pass a NumPyro or a PyMC model"),
    ],
)
def test_bad_options_are_refused(exact_draws, options, message):
    with pytest.raises(tracekit.InputError, match=message):
        tracekit.loo(exact_draws, **options, **QUIET)


def test_compare_refuses_results_for_other_groups(exact_draws):
    results = {
        name: tracekit.loo(exact_draws, groups=groups, **QUIET)
        for name, groups in {"blocks": WARDS, "dealt": np.tile(np.unique(WARDS), 4)}.items()
    }
    with pytest.raises(tracekit.InputError, match="their groups differ"):
        tracekit.compare(results)


def pymc_normal_mean(y):
    import pymc as pm

    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu", 0, 5), 1, observed=y)
    return model


@pytest.mark.slow
@pytest.mark.parametrize("library", ["numpyro", "pymc"])
def test_a_refit_gives_the_exact_density_of_an_outlier(tmp_path, capsys, library):
    y = np.append(Y[:7], 12.0)
    call = (normal_mean, (y,)) if library == "numpyro" else (pymc_normal_mean(y), ())
    trace = tracekit.sample(call[0], tmp_path / "run.zarr", call[1], **QUIET)
    with pytest.warns(tracekit.TracekitWarning, match="refit=True"):
        tracekit.loo(trace, *call, **QUIET)
    result = tracekit.loo(trace, *call, refit=True)
    assert "more fit" in capsys.readouterr().err
    expected = [exact(y, np.arange(8) == at) for at in range(8)]
    assert abs(result.elpd_i[-1] - expected[-1]) < 4 * trace["loo_refits"]["mcse"].max() < 0.6
    np.testing.assert_allclose(result.elpd_i[:-1], expected[:-1], atol=0.1)
    assert not result.warning
    assert not list(tmp_path.glob("*refit*"))


REFIT = """
import sys, numpy as np, tracekit
from test_cross_validation import Y, wards
ward = np.arange(16) // 4
tracekit.loo(sys.argv[1], wards, (ward, Y), groups=ward, refit=True)
"""


@pytest.mark.slow
def test_refits_of_groups_go_on_after_a_kill_and_are_exact(tmp_path, capsys):
    ward, target = np.arange(16) // 4, tmp_path / "run.zarr"
    tracekit.sample(wards, target, (ward, Y), **QUIET).close()
    with subprocess.Popen(
        [sys.executable, "-c", REFIT, target],
        cwd=ROOT / "tests/analysis",
        env=environment(),
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        assert "4 more fits" in next(line for line in process.stderr if "Pareto" in line)
        next(line for line in process.stderr if "Fit 3 of 4" in line)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    result = tracekit.loo(target, wards, (ward, Y), groups=ward, refit=True)
    assert "of which 2 already done" in capsys.readouterr().err
    alone = stats.multivariate_normal(np.zeros(4), np.eye(4) + 25)
    errors = tracekit.open(target)["loo_refits"]["mcse"].values
    assert (abs(result.elpd_i - alone.logpdf(Y.reshape(4, 4))) < 4 * errors).all()
    assert errors.max() < 0.1
    assert not list(tmp_path.glob("*refit*"))
