"""The model sees the user's arrays as they are, in either precision."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from scipy import stats

import tracekit
from support import store_arrays
from workloads import irt, irt_data, logistic, logistic_data

pytestmark = pytest.mark.filterwarnings("error::tracekit.TracekitWarning")

NOISE = np.random.default_rng(0).normal(size=40)
REVENUE = (5e9 + 1e8 * NOISE).astype("int64")
TIMES = 1.7e9 + 3.0 * np.arange(40)
LEVELS = 0.05 * (TIMES - TIMES[0]) + 0.1 * NOISE
LONG = {"warmup": 200, "draws": 200, "precision": "float32"}


def billions(revenue):
    numpyro.sample(
        "y", dist.Normal(numpyro.sample("mu", dist.Normal(0, 10)), 0.1), obs=revenue / 1e9
    )


def trend(t, y):
    slope = numpyro.sample("slope", dist.Normal())
    numpyro.sample("y", dist.Normal(slope * (t - t[0]), 0.1), obs=y)


def test_large_integers_do_not_wrap(sample):
    trace = sample(billions, REVENUE, **LONG)
    assert trace.posterior["mu"].mean() == pytest.approx(REVENUE.mean() / 1e9, abs=0.01)


@pytest.mark.slow
@pytest.mark.both
def test_timestamps_keep_their_differences_in_sampling_and_in_every_analysis(sample):
    trace = sample(trend, TIMES, LEVELS, log_likelihood=True, **LONG)
    assert trace.posterior["slope"].mean() == pytest.approx(0.05, abs=0.001)
    means = trace.posterior["slope"].values[..., None] * (TIMES - TIMES[0])
    expected = stats.norm.logpdf(LEVELS, means, 0.1)
    np.testing.assert_allclose(trace.log_likelihood["y"], expected, atol=1e-3)
    tracekit.log_likelihood(trace, trend, (TIMES, LEVELS), group="again")
    np.testing.assert_allclose(trace.again["y"], expected, atol=1e-3)
    from_the_model = tracekit.loo(trace, trend, (TIMES, LEVELS))
    assert from_the_model.elpd == pytest.approx(tracekit.loo(trace).elpd, abs=0.01)
    predicted = tracekit.posterior_predictive(trace, trend, (TIMES, None)).posterior_predictive
    assert (predicted["y"] - means).std() == pytest.approx(0.1, abs=0.005)


@pytest.mark.slow
def test_a_log_density_sees_its_data_unchanged_too(sample):
    def log_density(slope, data):
        return -jnp.sum((data["y"] - slope * (data["t"] - data["t"][0])) ** 2) / 0.02

    trace = sample(tracekit.LogDensity(log_density, 0.0), {"t": TIMES, "y": LEVELS}, **LONG)
    assert trace.posterior["x"].mean() == pytest.approx(0.05, abs=0.001)


def inside_a_scan(x):
    return scan(lambda carry, _: (carry, x[1] - x[0]), 0.0, None, length=2)[1]


ARITHMETIC = {
    "a square that overflows 32 bits": (np.array([50_000, 70_000]), lambda x: x**2 / 1e9),
    "a cast": (np.array([5 * 10**9, 7]), lambda x: x.astype(float)),
    "unsigned": (np.array([2**40, 2**41], "uint64"), lambda x: x // 2**38),
    "a sum of small integers": (np.full(10**5, 30_000, "int16"), lambda x: x.sum() / 1e9),
    "one scalar": (TIMES, lambda x: x[1] - x[0]),
    "a comparison": (TIMES, lambda x: x > TIMES[20]),
    "beyond float32": (np.array([1e60, 3e60]), lambda x: x / x.max()),
    "one small column beside large ones": (
        np.column_stack([1e6 * NOISE, 1e6 * NOISE[::-1], 1e6 + NOISE]),
        lambda x: x - x.mean(axis=0),
    ),
    "one value among many": (np.append(np.arange(10.0**4), 2**24 + 1), lambda x: x % 2),
    "inside a scan": (TIMES, inside_a_scan),
}


@pytest.mark.parametrize("case", ARITHMETIC)
@pytest.mark.slow
@pytest.mark.both
def test_the_models_own_arithmetic_is_numpys(target, case):
    data, arithmetic = ARITHMETIC[case]

    def model(x):
        numpyro.deterministic("y", numpyro.sample("one", dist.Normal()) * arithmetic(x))

    trace = store_arrays(target, {"one": np.ones((1, 1), "float32")})
    in_float32 = trace.with_model(model, (data,)).posterior["y"]
    np.testing.assert_allclose(in_float32[0, 0], arithmetic(data), rtol=1e-5)
    tracekit.posterior_predictive(trace, model, (data,), var_names="y")
    np.testing.assert_allclose(trace.posterior_predictive["y"][0, 0], arithmetic(data), rtol=1e-5)


def harmless(group, x, counts):
    effect = numpyro.sample("effect", dist.Normal().expand([3]))
    log_rate = effect[group - 1] + effect[0] * (x - x.mean()) / x.std() + effect[1] * x**2
    numpyro.sample("counts", dist.Poisson(jnp.exp(log_rate)), obs=counts)


@pytest.mark.parametrize(
    ("model", "data"),
    [
        (harmless, {"group": np.arange(40) % 3 + 1, "x": NOISE, "counts": np.arange(40)}),
        (logistic, logistic_data(30, 3)),
        (irt, irt_data(5, 4)),
    ],
)
def test_arrays_stay_out_of_the_program_where_that_changes_nothing(check_only, model, data):
    passed = []

    def spy(**given):
        passed.append(all(isinstance(array, jax.core.Tracer) for array in given.values()))
        model(**given)

    check_only(spy, model_kwargs=data)
    assert passed[-1]


def test_in_float32_integers_that_the_model_itself_lets_wrap_are_refused(target):
    def unscaled(revenue):
        numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal()), 1e9), obs=revenue)

    with pytest.raises(tracekit.ModelError, match=r"do not fit int32.*precision='float64'"):
        tracekit.sample(unscaled, target, (REVENUE,), precision="float32")


@pytest.mark.slow
def test_a_samplers_own_indexing_is_not_taken_for_the_models(target):
    def model(trials):
        chance = numpyro.sample("chance", dist.Uniform())
        kind = numpyro.sample("kind", dist.Categorical(jnp.ones(2) / 2))
        numpyro.sample("y", dist.Binomial(jnp.asarray(trials)[kind], chance))

    trace = store_arrays(target, {"chance": np.full((1, 50), 0.5, "float32")})
    tracekit.posterior_predictive(trace, model, (np.array([1000, 1000]),))
    assert trace.posterior_predictive["y"].mean() == pytest.approx(500, abs=10)


@pytest.mark.slow
@pytest.mark.both
def test_jaxs_own_writes_past_the_end_are_not_taken_for_the_models(sample):
    def model(counts):
        numpyro.sample("factor", dist.LKJCholesky(3))
        x = numpyro.sample("x", dist.Normal().expand([3]))
        lower = jnp.zeros((3, 3)).at[jnp.tril_indices(3, -1)].set(x)
        numpyro.factor("pull", lower.sum() + jnp.repeat(x, counts, total_repeat_length=3).sum())

    assert sample(model, np.array([1, 2, 0])).status == "complete"
