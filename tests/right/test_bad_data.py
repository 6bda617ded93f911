"""Data that cannot be what the user meant are refused, with the site, the argument and the row."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpyro import handlers
from numpyro.contrib.control_flow import scan

import tracekit
from support import store_arrays

X = np.linspace(-1, 1, 20)
WITH_NAN = np.where(np.arange(20) == 7, np.nan, X)
ZEROS = np.zeros(4)


def refusal(target, model, *args, **options):
    with pytest.raises(tracekit.ModelError) as caught:
        tracekit.sample(model, target, args, warmup=0, chains=1, progress=False, **options)
    assert not target.exists()
    return str(caught.value)


def line(x, outcome=None, family=dist.Normal):
    numpyro.sample("y", family(numpyro.sample("slope", dist.Normal()) * x), obs=outcome)


def counts(mean):
    return dist.Poisson(jnp.exp(mean))


def grouped(group, y=None, lookup=lambda effect, group: effect[group], mask=True):
    effect = numpyro.sample("effect", dist.Normal().expand([3]))
    with handlers.mask(mask=mask):
        numpyro.sample("y", dist.Normal(lookup(effect, group)), obs=y)


def series(outcome):
    def step(_, observed):
        numpyro.sample("y", dist.Normal(means), obs=observed)
        return None, None

    means = numpyro.sample("means", dist.Normal().expand([3]))
    scan(step, None, outcome)


@pytest.mark.parametrize(
    ("arguments", "shapes"),
    [
        ((line, X, 2 * X[:, None]), "(20, 1), and their distribution has (20,)"),
        ((line, X[:, None], 2 * X), "(20,), and their distribution has (20, 1)"),
        ((line, X, np.zeros((20, 1))), "(20, 1), and their distribution has (20,)"),
        ((line, np.ones((3, 20)), X), "(20,), and their distribution has (3, 20)"),
        ((line, X, X[:, None], lambda m: dist.Normal(m).to_event(1)), "(20, 1), and their"),
        ((series, X), "(20, 1), and their distribution has (20, 3)"),
    ],
)
def test_an_observation_that_is_broadcast(target, arguments, shapes):
    message = refusal(target, *arguments)
    assert f"observed at 'y' have the shape {shapes}" in message
    assert "'outcome'" in message or "'x'" in message


LOOKUPS = {
    "brackets": lambda effect, group: effect[group],
    "take": jnp.take,
    "take_along_axis": lambda effect, group: jnp.take_along_axis(effect, jnp.asarray(group), 0),
    "a loop": lambda effect, group: jax.lax.map(lambda one: jnp.asarray(effect)[one], group),
    "a branch": lambda effect, group: jax.lax.cond(
        effect[0] < 9, lambda: effect[group], lambda: ZEROS
    ),
    "two axes": lambda effect, group: jnp.outer(effect, effect)[np.array([0, 1, 2, 0]), group],
    "a latent axis": lambda effect, group: jnp.outer(effect, effect)[(effect[0] > 0) * 1, group],
    "a sum": lambda effect, group: jax.ops.segment_sum(effect[0] + ZEROS, group, 3) @ effect,
    "values known in tracing": lambda effect, group: effect[np.asarray(group)],
}


@pytest.mark.parametrize("lookup", LOOKUPS)
@pytest.mark.parametrize(("index", "fault"), [(3, "is out of bounds"), (-1, "is negative")])
def test_an_index_that_is_out_of_range(target, lookup, index, fault):
    message = refusal(target, grouped, np.array([0, 1, index, index]), ZEROS, LOOKUPS[lookup])
    assert f"The index {index} from 'group', in row 2 (counting from 0), {fault}" in message
    assert "changes 'y'" in message


def test_an_index_that_the_model_shifts_or_holds(target):
    codes = np.array([1, 0, 2, 3])
    message = refusal(target, grouped, codes, ZEROS, lambda effect, group: effect[group - 1])
    assert "index -1 from 'group', in row 1" in message
    message = refusal(target, lambda: grouped(codes - 1, ZEROS))
    assert "index -1 from an array that the model holds, in row 1" in message
    message = refusal(target, lambda data: grouped(data["g"], ZEROS), {"g": codes})
    assert "index 3 from \"data['g']\", in row 3" in message


def test_an_index_in_a_log_density(target):
    density = tracekit.LogDensity(lambda x, group: -jnp.sum((x[group] - 1) ** 2), np.zeros(3))
    assert "index 3 from 'group', in row 2" in refusal(target, density, np.array([1, 2, 3]))


@settings(max_examples=12)
@given(rows=st.lists(st.tuples(st.integers(-2, 4), st.booleans()), min_size=6, max_size=6))
@pytest.mark.slow
def test_the_first_bad_index_that_is_not_masked_is_named(tmp_path_factory, rows):
    group, mask = map(np.array, zip(*rows, strict=True))
    trace = store_arrays(
        tmp_path_factory.mktemp("masks") / "run.zarr", {"effect": np.array([[[0.1, 0.5, 0.7]]])}
    )
    arguments = {"group": group, "y": np.zeros(6), "mask": mask}
    if len(bad := np.flatnonzero(((group < 0) | (group > 2)) & mask)):
        with pytest.raises(tracekit.ModelError, match=f"index {group[bad[0]]} .* row {bad[0]} "):
            tracekit.log_likelihood(trace, grouped, (), arguments)
    else:
        assert "log_likelihood" in tracekit.log_likelihood(trace, grouped, (), arguments).groups


@pytest.mark.parametrize(
    ("family", "values", "shown"),
    [
        (counts, [1, 2, 0.2, 3.3], "0.2"),
        (lambda m: dist.Bernoulli(logits=m), [0, 1, 2, 2], "2"),
        (lambda m: dist.Binomial(np.array([9, 9, 3, 9]), logits=m), [4, 4, 4, 4], "4"),
        (lambda m: dist.Categorical(logits=m[:, None] * X[:3]), [1, 2, 3, 3], "3"),
        (dist.LogNormal, [1, 2, -1.5, 3], "-1.5"),
    ],
)
@pytest.mark.parametrize("validates", [True, False])
def test_a_value_outside_the_support(target, family, values, shown, validates):
    with numpyro.validation_enabled(validates):
        message = refusal(target, line, X[:4], np.array(values), family)
    assert message.startswith(
        "The data 'outcome' observed at 'y' are outside the support of its distribution, first in "
        f"row 2 (counting from 0), which has {shown}."
    )


@pytest.mark.slow
def test_a_value_outside_a_support_that_depends_on_a_latent(target):
    message = refusal(target, line, ZEROS + 1, np.array([0.1, 0.1, -1, 0.1]), uniform_up_to)
    assert "first in row 2 (counting from 0), which has -1" in message


def uniform_up_to(mean):
    return dist.Uniform(0, 1 + jnp.exp(mean))


def test_a_nan_that_is_observed(target):
    assert "'outcome' observed at 'y' hold NaN, first in row 7" in refusal(
        target, line, X, WITH_NAN
    )


@pytest.mark.slow
def test_a_nan_that_makes_the_density_nan(target):
    assert "The data 'x' hold NaN in row 7" in refusal(target, line, WITH_NAN, X)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x > 0,
        lambda x: jnp.where(x > 0, 1.0, -1.0),
        lambda x: x.astype(int),
        lambda x: jnp.digitize(x, X[::5]),
    ],
)
def test_a_nan_that_would_pass_for_a_number(target, change):
    message = refusal(target, lambda age, y: line(change(age), y), WITH_NAN, X)
    assert "The NaN in 'age', in row 7 (counting from 0), is compared or made an integer" in message


@pytest.fixture
def fit(target):
    random = np.random.default_rng(0)
    draws = {"effect": random.normal(size=(2, 100, 3)), "slope": random.normal(size=(2, 100))}
    return store_arrays(target, draws)


@pytest.mark.parametrize(
    "analysis", [tracekit.posterior_predictive, tracekit.prior_predictive, tracekit.loo]
)
def test_every_analysis_refuses_a_bad_index(fit, analysis):
    groups = fit.groups
    with pytest.raises(tracekit.ModelError, match="index 3 from 'group', in row 1"):
        analysis(fit, grouped, (np.array([0, 3]), np.zeros(2)))
    assert fit.groups == groups


def test_a_log_likelihood_refuses_bad_observations(fit):
    with pytest.raises(tracekit.ModelError, match=r"\(20, 1\), and their distribution has \(20,\)"):
        tracekit.log_likelihood(fit, line, (X, X[:, None]))
    with pytest.raises(tracekit.ModelError, match="outside the support"):
        tracekit.log_likelihood(fit, line, (X, X, counts), group="held_out")


@pytest.mark.parametrize(
    "family",
    [counts, lambda m: dist.Bernoulli(logits=m), lambda m: dist.NegativeBinomial2(jnp.exp(m), 2)],
)
@pytest.mark.slow
def test_counts_are_not_predicted_from_a_nan(fit, family):
    message = r"'y' cannot be drawn in row 7 .* 'x' hold NaN in row 7|NaN in 'x', in row 7 .* 'y'"
    with pytest.raises(tracekit.ModelError, match=message):
        tracekit.posterior_predictive(fit, line, (WITH_NAN, None, family))
    assert "posterior_predictive" not in fit.groups


@pytest.mark.slow
def test_counts_are_not_predicted_from_a_rate_that_some_draws_make_negative(fit):
    with pytest.raises(tracekit.ModelError, match="'y' cannot be drawn in row 1"):
        tracekit.posterior_predictive(
            fit, line, (np.array([0, 1]), None, lambda m: dist.Poisson(2 + m))
        )


def test_predictions_take_placeholders_and_padding_and_keep_a_nan_as_nan(fit):
    mask = np.array([True, True, False, False])
    arguments = {"group": np.array([0, 2, -1, 9]), "y": ZEROS * np.nan, "mask": mask}
    tracekit.posterior_predictive(fit, grouped, (), arguments)
    assert np.isfinite(fit.posterior_predictive["y"]).all()
    tracekit.posterior_predictive(fit, line, (WITH_NAN,))
    assert (fit.posterior_predictive["y"].isnull() == np.isnan(WITH_NAN)).all()


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_loo_refuses_a_log_likelihood_that_is_not_finite_at_one_draw(target, value):
    terms = np.random.default_rng(0).normal(size=(2, 200, 3))
    terms[1, 150, 1] = value
    labels = {"coords": {"town": ["a", "b", "c"]}, "dims": {"y": ["town"]}}
    trace = store_arrays(
        target, {"mu": terms[..., 0]}, groups={"log_likelihood": {"y": terms}}, **labels
    )
    with pytest.raises(tracekit.InputError, match=rf"of 'y\[b\]' is {value} at one draw"):
        tracekit.loo(trace)


FRAME = pd.DataFrame({"x": X, "y": 2 * X, "group": np.arange(20) % 3}, index=np.arange(20)[::-1])


@pytest.mark.parametrize(
    ("model", "arguments"),
    [
        (line, (FRAME.x, FRAME.y)),
        (line, (FRAME.x.astype("Float64"), FRAME.y.to_xarray())),
        (lambda x, y: line(x.to_numpy(), y.values), (FRAME.x, FRAME.y)),
        (lambda x, y: line(x @ jnp.ones(1), y), (FRAME[["x"]], FRAME.y)),
        (lambda data: line(data["x"], data["y"]), (FRAME,)),
    ],
)
def test_pandas_objects_give_the_values_in_their_order(fit, model, arguments):
    tracekit.log_likelihood(fit, model, arguments)
    residuals = 2 * X - fit.posterior["slope"].values[..., None] * X
    np.testing.assert_allclose(fit.log_likelihood["y"], -(residuals**2 + np.log(2 * np.pi)) / 2)


def test_a_series_that_cannot_be_numbers_is_named(target):
    assert "with a Series, so pass numeric" in refusal(target, grouped, pd.Series([*"abca"]), ZEROS)


def pymc_refusal(target, build):
    pm = pytest.importorskip("pymc")
    with pm.Model() as model:
        changed = build(pm)
    return refusal(target, changed if isinstance(changed, pm.Model) else model)


def observed_afterwards(pm):
    pm.Normal("y", pm.Normal("mu"), shape=20)
    return pm.observe(pm.modelcontext(None), {"y": WITH_NAN})


def effects(pm, index):
    return pm.Normal("y", pm.Normal("effect", shape=3)[index], observed=ZEROS)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (
            lambda pm: pm.Poisson("y", pm.HalfNormal("mu"), observed=pm.Data("n", [1, 2.7, 0.2])),
            "'n' observed at 'y' are outside the support of its distribution, first in row 1",
        ),
        (
            lambda pm: pm.Bernoulli("y", pm.Beta("p", 1, 1), observed=[0, 1, 2]),
            "at 'y' are outside the support of its distribution, first in row 2",
        ),
        (
            lambda pm: pm.Dirichlet(
                "y", pm.HalfNormal("a", shape=2), observed=[[0.4, 0.6], [0.4, 0.7]]
            ),
            "at 'y' are outside the support of its distribution, first in row 1",
        ),
        (
            lambda pm: pm.Normal("y", pm.Normal("slope") * X, observed=X[:, None]),
            "(20, 1), and their distribution has (1, 20)",
        ),
        (
            lambda pm: pm.Normal("y", pm.Normal("mu"), shape=(20, 3), observed=X[:, None]),
            "(20, 1), and their distribution has (20, 3)",
        ),
        (observed_afterwards, "hold NaN, first in row 7 (counting from 0). PyMC imputes NaN only"),
        (
            lambda pm: pm.Normal(
                "y", pm.Normal("mu"), observed=pm.Minibatch(X, batch_size=5), total_size=20
            ),
            "uses pm.Minibatch",
        ),
        (lambda pm: effects(pm, pm.Data("g", [0, 1, 3, 2])), "index 3 from 'g', in row 2"),
        (lambda pm: effects(pm, pm.Data("g", [1, 0, 3, 2]) - 1), "index -1 from 'g', in row 1"),
        (lambda pm: effects(pm, np.array([0, 1, -1, 2])), "index -1 from an array that the model"),
    ],
)
@pytest.mark.slow
@pytest.mark.both
def test_a_pymc_model(target, build, message):
    assert message in pymc_refusal(target, build)


@pytest.mark.slow
@pytest.mark.both
def test_pymc_does_not_predict_from_a_nan_or_a_bad_index(fit):
    pm = pytest.importorskip("pymc")
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=pm.Normal("slope") * WITH_NAN, observed=X > 0)
    with pytest.raises(tracekit.ModelError, match="'y' cannot be drawn in row 7"):
        tracekit.posterior_predictive(fit, model)
    with pm.Model() as model:
        effects(pm, pm.Data("g", [0, 1, -1, 2]))
    with pytest.raises(tracekit.ModelError, match="index -1 from 'g', in row 2"):
        tracekit.posterior_predictive(fit, model)
