"""Everything runs in float64, for the call only. Where float32 is used, its rounding is checked."""

import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr
from numpyro.contrib.control_flow import scan
from numpyro.infer import NUTS, init_to_value
from scipy import stats

import tracekit
from closed_forms import DATES
from support import store_arrays
from tracekit.cli import main
from tracekit.models.numpyro.widening import poisson

SHORT = {"warmup": 150, "draws": 100, "chains": 1, "adaptation": "fisher", "progress": False}
ORDINARY = np.array([0.8, 1.9, 1.1])

pytestmark = pytest.mark.filterwarnings("error::tracekit.TracekitWarning")


def mean_of(y, noise=0.01):
    numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(0, 1e7)), noise), obs=y)


def with_a_float32_carry(y, noise=1.0, prior=None):
    def step(total, value):
        numpyro.sample("y", dist.Normal(mu, noise), obs=value)
        return total + mu, None

    mu = numpyro.sample("mu", prior or dist.Normal(0, 1e7))
    scan(step, jnp.zeros((), "float32"), y)


def test_the_callers_setting_and_programs_are_as_they_were(target):
    """JAX keeps an array's conversion for as long as a program holds it, in either precision."""
    dates, seen = DATES.copy(), []
    users_own = jax.make_jaxpr(lambda x: x + dates)(0.0)
    options = {"callback": lambda _: seen.append(jax.enable_x64.value), "deterministics": False}
    trace = tracekit.sample(lambda: mean_of(dates), target, **SHORT, **options)
    assert (trace.settings["precision"], trace.posterior["mu"].dtype) == ("float64", "float64")
    assert trace.posterior["mu"].mean() == pytest.approx(DATES.mean(), abs=0.002)
    assert set(seen) == {False} == {jax.enable_x64.value}
    assert jax.jit(lambda x: x * dates)(1.0).dtype == users_own.consts[0].dtype == "float32"


@pytest.mark.slow
@pytest.mark.both
def test_a_callback_of_the_model_gets_float64_in_every_thread(target):
    @jax.custom_jvp
    def shift(x):
        like = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return jax.pure_callback(
            lambda x: np.asarray(x + 2459000), like, x, vmap_method="sequential"
        )

    shift.defjvp(lambda x, tangent: (shift(*x), *tangent))

    def model(y):
        x = numpyro.sample("x", dist.Normal().expand([300]))
        date = numpyro.deterministic("date", shift(x[0] + 0 * (jnp.outer(x, x) @ x).sum()))
        numpyro.sample("y", dist.Normal(date, 0.01), obs=y)

    trace = tracekit.sample(model, target, (DATES,), **SHORT | {"deterministics": False})
    with ThreadPoolExecutor(1) as other_thread:
        dates = other_thread.submit(lambda: trace.posterior["date"].values).result()
    assert dates.mean() == pytest.approx(DATES.mean(), abs=0.002)
    tracekit.log_likelihood(trace, model, (DATES,), progress=False)
    expected = stats.norm.logpdf(DATES, dates[..., None], 0.01)
    np.testing.assert_allclose(trace.log_likelihood["y"], expected, atol=1e-6)


@pytest.mark.slow
@pytest.mark.both
def test_a_model_that_needs_float32_says_so_and_keeps_it(target, tmp_path):
    arguments = with_a_float32_carry, target, (ORDINARY,)
    with pytest.warns(tracekit.TracekitWarning, match="runs in float32, because .*scan"):
        trace = tracekit.sample(*arguments, **SHORT)
    assert (trace.settings["precision"], trace.posterior["mu"].dtype) == ("float32", "float32")
    trace = tracekit.sample(*arguments, **SHORT | {"draws": 400}, resume=True)
    assert trace.posterior["mu"].mean() == pytest.approx(ORDINARY.mean(), abs=0.2)
    assert np.isfinite(
        tracekit.log_likelihood(trace, arguments[0], (ORDINARY,)).log_likelihood["y"]
    ).all()
    with pytest.raises(tracekit.ModelError, match="scan"):
        tracekit.sample(arguments[0], tmp_path / "other.zarr", (ORDINARY,), precision="float64")


@pytest.mark.slow
@pytest.mark.parametrize("is_ready", [False, True])
def test_settings_that_jax_made_in_float32_are_widened(target, is_ready):
    settings = {
        "init_strategy": init_to_value(values={"mu": jnp.float32(2459000)}),
        "inverse_mass_matrix": jnp.ones(1, "float32"),
    }
    model, settings = (NUTS(mean_of, **settings), {}) if is_ready else (mean_of, settings)
    trace = tracekit.sample(model, target, (DATES,), **SHORT | settings | {"adaptation": "stan"})
    assert trace.posterior["mu"].mean() == pytest.approx(DATES.mean(), abs=0.002)


def of_many_trials(y):
    def step(total, value):
        numpyro.sample("y", dist.Binomial(10**8, chance), obs=value)
        return total + chance, None

    chance = numpyro.sample("chance", dist.Beta(1, 1))
    scan(step, jnp.zeros((), "float32"), y)


@pytest.mark.parametrize(
    "arguments",
    [
        (with_a_float32_carry, DATES, 0.01),
        (with_a_float32_carry, ORDINARY, 0.1, dist.Uniform(-1e7, 1e7)),
        (of_many_trials, np.array([30_000_000, 30_001_000])),
    ],
    ids=["dates", "a wide interval", "many trials"],
)
@pytest.mark.slow
def test_it_is_stopped_before_any_draw_if_rounding_matters(target, arguments):
    warnings.filterwarnings("ignore", "The model runs in float32")
    with pytest.raises(tracekit.ModelError, match=r"to float32 moves the log density by about"):
        tracekit.sample(arguments[0], target, arguments[1:], **SHORT)
    assert not target.exists() or tracekit.open(target).draws == 0


def test_it_is_stopped_at_the_start_if_rounding_has_ruined_the_data(target):
    def trend(times, y):
        mean_of(y - numpyro.sample("slope", dist.Normal()) * (jnp.asarray(times) - times[0]), 1.0)

    times = 1.7e9 + 3.0 * np.arange(40)
    with pytest.raises(tracekit.ModelError, match="Rounding the data 'times' to float32"):
        tracekit.sample(trend, target, (times.astype("float32"), np.zeros(40)), warmup=0)
    assert not target.exists()


@pytest.mark.slow
@pytest.mark.parametrize("rows", [16, 100_000])
@pytest.mark.parametrize("is_passed", [True, False])
def test_data_that_arrive_rounded_are_refused_where_that_matters(target, rows, is_passed):
    rounded = jnp.asarray(np.resize(DATES, rows), "float32")
    arguments = (mean_of, target, (rounded,)) if is_passed else (lambda: mean_of(rounded), target)
    subject = "the data 'y'" if is_passed else "an array that the model holds"
    with pytest.raises(tracekit.ModelError, match=f"Rounding {subject} to float32"):
        tracekit.sample(*arguments, **SHORT)


@pytest.mark.slow
def test_many_large_float32_values_are_accepted_where_it_does_not(target):
    y = np.random.default_rng(0).normal(1e4, 1, 300_000).astype("float32")
    trace = tracekit.sample(mean_of, target, (y, 1.0), **SHORT)
    assert trace.posterior["mu"].mean() == pytest.approx(y.mean(dtype=float), abs=0.002)


def test_a_log_likelihood_refuses_data_that_arrive_rounded(target):
    trace = store_arrays(target, {"mu": np.full((1, 5), DATES.mean())})
    with pytest.raises(tracekit.ModelError, match="Rounding the data 'y' to float32"):
        tracekit.log_likelihood(trace, mean_of, (DATES.astype("float32"),))


@pytest.mark.slow
def test_float32_that_was_asked_for_runs_and_its_verdict_says_if_it_was_too_coarse(
    target, tmp_path
):
    with pytest.warns(tracekit.TracekitWarning) as caught:
        trace = tracekit.sample(mean_of, target, (DATES,), precision="float32", **SHORT)
    assert trace.status == "complete"
    assert any("precision is too low" in str(warning.message) for warning in caught)
    with pytest.raises(tracekit.ModelError, match="took float32 from warm_start"):
        tracekit.sample(mean_of, tmp_path / "warm.zarr", (DATES,), warm_start=trace, **SHORT)


@pytest.mark.slow
def test_a_warm_start_takes_its_sources_precision_so_that_the_two_join(target, tmp_path):
    first = tracekit.sample(mean_of, target, (ORDINARY, 1.0), precision="float32", **SHORT)
    more = tracekit.sample(
        mean_of, tmp_path / "more.zarr", (ORDINARY, 1.0), warm_start=first, **SHORT
    )
    assert tracekit.concat([first, more]).posterior["mu"].dtype == "float32"


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_loo_of_millions_of_trials_is_scipys_whatever_the_dtypes(target, dtype):
    def model(trials, y):
        numpyro.sample("y", dist.Binomial(trials, numpyro.sample("p", dist.Beta(1, 1))), obs=y)

    random = np.random.default_rng(0)
    trials = np.full(20, 5_000_000, "int32")
    y = random.binomial(trials, 0.3).astype("int32")
    p = random.beta(1 + y.sum(), 1 + (trials - y).sum(), (2, 500)).astype(dtype)
    terms = stats.binom.logpmf(y, trials, p[..., None].astype(float))
    trace = store_arrays(target, {"p": p}, groups={"log_likelihood": {"y": terms}})
    found = tracekit.loo(trace, model, (trials, y), progress=False)
    np.testing.assert_allclose(found.elpd_i, tracekit.loo(trace).elpd_i, atol=1e-6)


def in_a_scan(distribution):
    return scan(lambda *_: (None, numpyro.sample("y", distribution)), None, None, length=1)


@pytest.mark.parametrize(
    ("draw", "reference"),
    [
        (lambda m: numpyro.sample("y", dist.Poisson(m)), stats.poisson(2.0**33)),
        (lambda m: in_a_scan(dist.Poisson(m)), stats.poisson(2.0**33)),
        (lambda m: numpyro.sample("y", dist.ZeroInflatedPoisson(0.0, m)), stats.poisson(2.0**33)),
        (
            lambda m: numpyro.sample("y", dist.NegativeBinomial2(m, 2.0**34)),
            stats.norm(2.0**33, (1.5 * 2**33) ** 0.5),
        ),
        (lambda m: numpyro.sample("y", dist.Binomial(2**35, m / 2**35)), stats.binom(2**35, 0.25)),
    ],
    ids=["Poisson", "in a scan", "zero-inflated", "negative binomial", "binomial"],
)
@pytest.mark.slow
def test_predicted_counts_past_32_bits_have_scipys_distribution(target, draw, reference):
    trace = store_arrays(target, {"mean": np.full((1, 4000), 2.0**33, "float32")})
    tracekit.posterior_predictive(trace, lambda: draw(numpyro.sample("mean", dist.HalfCauchy(1))))
    counts = trace.posterior_predictive["y"].values.ravel()
    assert stats.kstest(reference.cdf(counts), "uniform").pvalue > 1e-3
    assert (counts % 2).mean() == pytest.approx(0.5, abs=0.04)


def test_poisson_counts_are_right_on_both_sides_of_the_change_of_method():
    rates, random = np.array([3.0, 999, 1001, 1e5, 1e9]), np.random.default_rng(0)
    with jax.enable_x64(True):
        counts = np.asarray(poisson(jax.random.key(0), rates, (200_000, len(rates))))
    below, own = stats.poisson.cdf(counts - 1, rates), stats.poisson.pmf(counts, rates)
    assert (stats.kstest(below + own * random.random(counts.shape), "uniform").pvalue > 1e-3).all()


@pytest.mark.slow
def test_a_float32_fit_whose_model_makes_random_numbers_is_analysed_with_the_same_ones(target):
    def features(y):
        weights = jax.random.normal(jax.random.key(1), (3,))
        mean = numpyro.deterministic("mean", numpyro.sample("x", dist.Normal()) * weights)
        numpyro.sample("y", dist.Normal(mean), obs=y)

    trace = tracekit.sample(features, target, (ORDINARY,), precision="float32", **SHORT)
    tracekit.log_likelihood(trace, features, (ORDINARY,), progress=False)
    expected = stats.norm.logpdf(ORDINARY, trace.posterior["mean"])
    np.testing.assert_allclose(trace.log_likelihood["y"], expected, atol=1e-5)


def test_a_derived_function_that_uses_jax_keeps_float64(target):
    trace = store_arrays(target, {"date": DATES.reshape(2, 8)})

    def days(posterior):
        return {
            "days": xr.apply_ufunc(lambda x: np.asarray(jnp.add(x, -2459000)), posterior["date"])
        }

    np.testing.assert_array_equal(
        trace.derive(days).posterior["days"], DATES.reshape(2, 8) - 2459000
    )


@pytest.mark.slow
def test_the_command_imports_the_models_file_in_float64(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "m.py").write_text(
        "import jax.numpy as jnp, numpyro, numpyro.distributions as dist\n"
        f"y = jnp.array({DATES.tolist()})\n"
        "def model():\n"
        "    mu = numpyro.sample('mu', dist.Normal(0, 1e7))\n"
        "    numpyro.sample('y', dist.Normal(mu, 0.01), obs=y)\n"
    )
    assert main(["sample", f"{tmp_path}/m.py", f"{tmp_path}/run.zarr", "--no-progress"]) == 0
    found = tracekit.open(tmp_path / "run.zarr").posterior["mu"]
    assert found.mean() == pytest.approx(DATES.mean(), abs=3e-4)
    assert not jax.enable_x64.value
