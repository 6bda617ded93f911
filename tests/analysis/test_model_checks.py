"""Prior and predictive checks, comparison, calibration and power scaling."""

import re
from importlib.metadata import version

import arviz
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import tracekit
from support import store_arrays
from tracekit.cli import main

QUIET = {"progress": False}
Y = np.random.default_rng(0).normal(1, 1, 40)
HOSTILE = "<script>alert(1)</script>"
ROWS = [HOSTILE, *(f"row {i}" for i in range(1, 40))]
needs_arviz_1 = pytest.mark.skipif(version("arviz") < "1", reason="ArviZ 0 has other formulas")


def normal_mean(y):
    mu = numpyro.sample("mu", dist.Normal(0, 5))
    with numpyro.plate("row", len(y)):
        numpyro.sample("y", dist.Normal(mu, 1), obs=y)


def conjugate(target, y=Y, prior_sd=5.0, noise=1.0):
    """Store exact draws of a normal mean, with every group that the checks read."""
    random, variance = np.random.default_rng(1), 1 / (prior_sd**-2 + len(y) / noise**2)
    mu = random.normal(variance * y.sum() / noise**2, variance**0.5, (4, 1000))
    groups = {
        "log_likelihood": {"y": stats.norm.logpdf(y, mu[..., None], noise)},
        "posterior_predictive": {"y": random.normal(mu[..., None], noise, (4, 1000, len(y)))},
        "log_prior": {"mu": stats.norm.logpdf(mu, 0, prior_sd)},
    }
    labels = {"row": ROWS}, {"y": ["row"]}
    return store_arrays(target, {"mu": mu}, *labels, groups=groups, constants={"y": y})


def loaded(trace):
    return trace.to_datatree().load()


@pytest.mark.parametrize(
    ("sink", "name"), [("zarr", "p.zarr"), ("tensorstore", "p.zarr"), ("hdf5", "p.nc")]
)
def test_a_prior_is_checked_at_a_location_of_its_own(tmp_path, capsys, sink, name):
    target, options = tmp_path / name, {"coords": {"row": ROWS}, "sink": sink, **QUIET}
    tracekit.prior_predictive(target, normal_mean, (Y,), draws=10, **options).close()
    tracekit.prior_predictive(target, normal_mean, (Y,), **options).close()
    copy = tracekit.convert(target, tmp_path / "copy.zarr", **QUIET)
    for trace in (tracekit.verify(target, **QUIET), copy):
        assert set(trace.groups) == {"prior", "prior_predictive", "observed_data"}
        assert trace["prior_predictive"]["y"].sel(row=HOSTILE).shape == (1, 1000)
        assert trace["prior"]["mu"].std() == pytest.approx(5, rel=0.1)
        np.testing.assert_array_equal(trace.observed_data["y"], Y)
        assert "prior" in repr(trace)
    assert list(tracekit.summary(copy, group="prior", **QUIET).index) == ["mu"]
    assert main(["info", str(target)]) == 0
    assert "prior_predictive" in capsys.readouterr().out
    assert main(["watch", str(target)]) == 1
    page = tracekit.report(copy, tmp_path / "report.html", **QUIET).read_text()
    assert "y against the prior predictive" in page
    for analysis in (tracekit.summary, tracekit.diagnose, tracekit.loo):
        with pytest.raises(tracekit.TracekitError, match="It is a prior check"):
            analysis(copy, **QUIET)


def test_a_prior_check_never_replaces_what_is_no_trace(tmp_path):
    (folder := tmp_path / "notes.zarr").mkdir()
    (folder / "notes.txt").write_text("mine")
    with pytest.raises(tracekit.TracekitError):
        tracekit.prior_predictive(folder, normal_mean, (Y,), **QUIET)
    assert [path.name for path in folder.iterdir()] == ["notes.txt"]


def test_derive_takes_a_statistic_of_each_predictive_draw(target):
    trace = tracekit.prior_predictive(conjugate(target), normal_mean, (Y,), draws=70, **QUIET)
    for group in ("posterior_predictive", "prior_predictive"):
        derived = trace.derive(lambda draw: {"largest": draw["y"].max("row")}, group=group)
        np.testing.assert_allclose(derived[group]["largest"], trace[group]["y"].max("row"))
        assert list(tracekit.summary(derived, "largest", group=group, **QUIET).index) == ["largest"]


def test_loo_pit_is_the_exact_leave_one_out_probability(target):
    found = tracekit.loo_pit(conjugate(target), **QUIET)
    variance = 1 / (1 / 25 + 39)
    expected = stats.norm.cdf(Y, variance * (Y.sum() - Y), (1 + variance) ** 0.5)
    np.testing.assert_allclose(found, expected, atol=4 * 0.5 / 4000**0.5)
    assert found["row"].values.tolist() == ROWS


@needs_arviz_1
def test_loo_pit_agrees_with_arviz(target):
    trace = conjugate(target)
    theirs = arviz.loo_pit(loaded(trace))["y"]
    np.testing.assert_allclose(tracekit.loo_pit(trace, **QUIET), theirs, atol=1e-3)


@needs_arviz_1
@pytest.mark.parametrize(("prior_sd", "diagnosis"), [(5, ""), (0.15, "prior-data conflict")])
def test_power_scaling_agrees_with_arviz(target, prior_sd, diagnosis):
    trace = conjugate(target, prior_sd=prior_sd)
    ours = tracekit.prior_sensitivity(trace, **QUIET).loc["mu"]
    for part in ("prior", "likelihood"):
        theirs = arviz.psense(loaded(trace), group=part)["mu"].item()
        assert ours[part] == pytest.approx(theirs, rel=0.02, abs=1e-4)
    assert ours["diagnosis"] == diagnosis


@needs_arviz_1
def test_compare_agrees_with_arviz(tmp_path):
    y = np.random.default_rng(2).standard_t(3, 40)
    fits = {str(sd): conjugate(tmp_path / f"{sd}.zarr", y, noise=sd) for sd in (0.9, 2.5, 6.0)}
    ours = tracekit.compare(fits, **QUIET)
    theirs = arviz.compare({name: loaded(fit) for name, fit in fits.items()}, round_to="none")
    assert list(ours.index) == list(theirs.index)
    assert 0.1 < ours["weight"].iloc[0] < 0.9
    np.testing.assert_allclose(ours["weight"], theirs["weight"], atol=0.005)
    np.testing.assert_allclose(ours[["elpd", "se", "p"]], theirs[["elpd", "se", "p"]], atol=1e-6)
    np.testing.assert_allclose(-ours["elpd_diff"], abs(theirs["elpd_diff"]), atol=1e-6)
    np.testing.assert_allclose(ours["se_diff"], theirs["dse"], rtol=0.015)  # It divides by n.


def test_the_report_has_the_checks_and_names_the_worst_row_as_text(tmp_path, target):
    trace = conjugate(target, np.append(6.0, Y[1:]), prior_sd=0.15)
    page = tracekit.report(trace, tmp_path / "report.html", **QUIET).read_text()
    assert "<script" not in page
    assert "y against the posterior predictive" in page
    assert "prior-data conflict" in page
    first_row = re.search(r"(?s)Leaving out each y.*?y\[(.*?)\]", page)[1]
    assert first_row == "&lt;script&gt;alert(1)&lt;/script&gt;"


def test_predictions_for_other_data_are_not_checked_against_the_fits(target):
    trace = tracekit.sample(normal_mean, target, (Y,), draws=100, chains=1, **QUIET)
    tracekit.log_likelihood(trace, normal_mean, (Y,), **QUIET)
    with pytest.raises(tracekit.InputError, match=r"tracekit\.posterior_predictive"):
        tracekit.loo_pit(trace, **QUIET)
    tracekit.posterior_predictive(trace, normal_mean, (Y[:5],), **QUIET)
    with pytest.raises(tracekit.InputError, match="other data than the fit's"):
        tracekit.loo_pit(trace, **QUIET)


def test_a_summary_as_a_dataset_keeps_dims_and_coords(target):
    trace, options = conjugate(target), {"group": "posterior_predictive", **QUIET}
    found, table = (
        tracekit.summary(trace, fmt="xarray", **options),
        tracekit.summary(trace, **options),
    )
    assert found["summary"].values.tolist() == list(table.columns)
    assert set(found["y"].dims) == {"summary", "row"}
    np.testing.assert_array_equal(found["y"].sel(row="row 7"), table.loc["y[row 7]"])


def test_each_analysis_takes_a_datatree(tmp_path, target):
    trace = conjugate(target)
    tree = loaded(trace)
    for analysis in (tracekit.summary, tracekit.loo_pit, tracekit.prior_sensitivity):
        assert analysis(tree, **QUIET).equals(analysis(trace, **QUIET))
    assert tracekit.diagnose(tree, **QUIET).ok
    table = tracekit.compare({"tree": tree, "trace": trace}, **QUIET)
    assert table["elpd_diff"].tolist() == [0, 0]
    assert tracekit.loo(tree, normal_mean, (Y,), **QUIET).elpd == pytest.approx(
        table["elpd"].iloc[0]
    )
    for analysis, name in ((tracekit.report, "page.html"), (tracekit.export, "draws.csv")):
        assert "mu" in analysis(tree, tmp_path / name, **QUIET).read_text()
    stored = tracekit.log_prior(tree, normal_mean, (Y,), **QUIET)
    np.testing.assert_allclose(stored["log_prior"]["mu"], trace["log_prior"]["mu"])
