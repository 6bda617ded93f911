"""Every use of a trace with a model refuses a change that matters, and no harmless rewrite."""

import shutil
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tracekit
from support import snapshot, store_arrays
from tracekit.models import comparison
from tracekit.trace import view_of

pytestmark = pytest.mark.filterwarnings("ignore:.*(converged|diverge|Pareto)")

X = np.linspace(-1, 1, 12)
Y = 1 + 2 * X + np.sin(40 * X) / 2
IS_SEEN = np.arange(12) != 3
OPTIONS = {"draws": 400, "warmup": 100, "chains": 2, "adaptation": "stan", "progress": False}
STORED = ["slope", "sigma", "noise", "tiny", "is_steep"]
CONSTANTS = {"width": 3.0, "rate": 1.0, "level": 1.0, "factor": 1e-20, "limit": 2.0, "cut": 2.0}


def make_model(*, slope_name="slope", tail=np.inf, tidy=(), extra=False, **changes):
    """`tail` moves the mean for slopes above it. Each name in `tidy` rewrites one formula."""
    c = CONSTANTS | changes

    def model(x, y=None):
        if "prior" in tidy:
            slope = numpyro.sample(
                slope_name, dist.Normal(0 * c["width"], (c["width"] ** 2) ** 0.5)
            )
            sigma = numpyro.sample("sigma", dist.Gamma(1.0, c["rate"]))
        else:
            slope = numpyro.sample(slope_name, dist.Normal(0, c["width"]))
            sigma = numpyro.sample("sigma", dist.Exponential(c["rate"]))
        tiny = slope / (1 / c["factor"]) if "value" in tidy else c["factor"] * slope
        numpyro.deterministic("tiny", tiny)
        numpyro.deterministic(
            "is_steep", slope - c["limit"] > 0 if "value" in tidy else slope > c["limit"]
        )
        numpyro.deterministic("beyond", jnp.where(slope > c["cut"], 1.0, 0.0))
        if extra:
            numpyro.deterministic("twice", 2 * slope)
        mean = (3 * c["level"] + x * slope * 3) / 3 if "mean" in tidy else c["level"] + slope * x
        with numpyro.plate("row", len(x)):
            noise = numpyro.sample("noise", dist.Normal(0, 0.1))
            with numpyro.handlers.mask(mask=IS_SEEN):
                shift = jnp.where(slope > tail, 0.5, 0)
                numpyro.sample("y", dist.Normal(mean + noise + shift, sigma), obs=y)
        numpyro.sample(
            "certain", dist.Bernoulli(logits=800 + 0 * slope).expand([2]), obs=np.ones(2)
        )

    return model


def run(target, model, y=Y, **options):
    stored = {"var_names": STORED, "deterministics": False, "log_likelihood": True}
    return tracekit.sample(model, target, (X, y), **OPTIONS | stored | options)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    run(target := tmp_path_factory.mktemp("fit") / "run.zarr", make_model())
    return tracekit.open(target)


@pytest.fixture
def fitted(original, target):
    shutil.copytree(view_of(original).source.target.location, target)
    return tracekit.open(target)


def slope_at(trace, share):
    return float(trace.posterior["slope"].load().quantile(share))


def test_the_same_program_is_accepted_without_running_it(original, monkeypatch):
    monkeypatch.setattr(comparison, "_by_evaluating", None)
    assert "beyond" in original.with_model(make_model(), (X, Y)).posterior


@pytest.mark.slow
@settings(max_examples=8)
@given(data=st.data())
def test_a_change_at_3_percent_of_the_draws_is_refused_and_a_rewrite_is_not(original, data):
    tidy = data.draw(st.sets(st.sampled_from(["prior", "mean", "value"])))
    extra, what = data.draw(st.booleans()), data.draw(st.sampled_from([*CONSTANTS, "tail", "y"]))
    changes, y = {}, Y
    if what == "y":
        y = Y + 1e-3 * (np.arange(12) == data.draw(st.sampled_from(np.flatnonzero(IS_SEEN))))
    elif what == "tail":
        changes[what] = slope_at(original, 0.97)
    elif what in ("limit", "cut"):
        below = float((original.posterior["slope"] <= CONSTANTS[what]).mean())
        changes[what] = slope_at(original, below + data.draw(st.sampled_from([-0.03, 0.03])))
    else:
        changes[what] = CONSTANTS[what] * data.draw(st.sampled_from([0.1, 1.001, 10]))
    with pytest.raises(tracekit.ModelError, match="not the model that was fitted"):
        original.with_model(make_model(tidy=tidy, extra=extra, **changes), (X, y))
    original.with_model(make_model(tidy=tidy, extra=extra), (X, Y.astype(">f8").astype(float)))


def test_a_change_in_a_tail_is_refused_by_every_use_and_nothing_is_changed(fitted, target):
    other, before = make_model(tail=slope_at(fitted, 0.995)), snapshot(target)
    for use in (tracekit.log_likelihood, tracekit.posterior_predictive):
        with pytest.raises(tracekit.ModelError, match=r"the log density differs at \d+ of"):
            use(fitted, other, (X, Y))
    with pytest.raises(tracekit.ResumeError, match=r"the log density differs at \d+ of"):
        run(target, other, resume=True, draws=410)
    assert snapshot(target) == before


@pytest.mark.parametrize(("constant", "name"), [("limit", "is_steep"), ("cut", "beyond")])
def test_a_threshold_that_has_moved_is_refused_whether_it_was_stored_or_not(
    original, constant, name
):
    with pytest.raises(tracekit.ModelError, match=f"the value of '{name}' differs"):
        original.with_model(make_model(**{constant: 2.01}), (X, Y))


@pytest.mark.slow
def test_a_rewritten_model_resumes_and_joins_but_another_prior_does_not(fitted, target, tmp_path):
    tidied = make_model(tidy={"prior", "mean", "value"})
    assert run(target, tidied, resume=True, draws=410).draws == 410
    first = tracekit.open(target)
    same = run(tmp_path / "same.zarr", tidied, seed=1, draws=410)
    assert tracekit.concat([first, same.select(STORED)]).chains == 4
    other = run(tmp_path / "other.zarr", make_model(width=3.1), seed=1, draws=410)
    with pytest.raises(tracekit.InputError, match="the density of 'slope' differs"):
        tracekit.concat([first, other.select(STORED)])


def test_another_prior_does_not_change_the_likelihood(original):
    found = tracekit.loo(original, make_model(width=30.0), (X, Y), var_name="y", reff=1)
    assert found.elpd == pytest.approx(tracekit.loo(original, var_name="y", reff=1).elpd)


def test_a_mask_is_stored_and_a_certain_observation_still_counts(original, target):
    masked, certain = (tracekit.loo(original, var_name=name, reff=1) for name in ("y", "certain"))
    assert (masked.n_data_points, masked.elpd_i.attrs["masked"].tolist()) == (11, [3])
    seen = original.log_likelihood["y"].values[..., IS_SEEN]
    groups = {"log_likelihood": {"y": seen}}
    plain = tracekit.loo(store_arrays(target, {"x": seen[..., 0]}, groups=groups), reff=1)
    assert masked.elpd_i.size == 12
    assert (masked.elpd, masked.se, masked.p) == pytest.approx((plain.elpd, plain.se, plain.p))
    assert (certain.elpd, certain.n_data_points) == (0, 2)
    unmasked = SimpleNamespace(elpd=masked.elpd, elpd_i=masked.elpd_i.drop_attrs())
    with pytest.raises(tracekit.InputError, match="they mask different ones"):
        tracekit.compare({"masked": masked, "unmasked": unmasked})


def test_a_renamed_latent_is_not_drawn_from_its_prior_unless_that_is_asked_for(fitted):
    renamed = make_model(slope_name="b")
    with pytest.raises(tracekit.ModelError, match="lacks the latent 'slope', and has 'b'"):
        tracekit.posterior_predictive(fitted, renamed, (X,), group="predictions")
    found = tracekit.posterior_predictive(fitted, renamed, (X,), var_names=["b"], group="drawn")
    assert found.drawn["b"].std() == pytest.approx(3, rel=0.1)


def test_new_rows_do_not_get_the_latents_of_the_old_ones(fitted):
    def predicted_noise(**options):
        options |= {"var_names": ["noise"], "group": "predictions"}
        return tracekit.posterior_predictive(fitted, make_model(), (X + 5,), **options).predictions

    with pytest.raises(tracekit.ModelError, match="'noise' has a value for each row of the fit"):
        predicted_noise()
    stored = fitted.posterior["noise"].values
    assert (predicted_noise(coords={"row": range(12)})["noise"].values == stored).all()
    new = predicted_noise(coords={"row": range(12, 24)}, new_groups=True)
    assert (new["noise"].values != stored).all()


@pytest.mark.slow
@pytest.mark.both
def test_a_pymc_model_is_compared_at_stored_draws_through_its_transforms(target):
    pm = pytest.importorskip("pymc")

    def build(tail=np.inf, *, tidy=False):
        with pm.Model() as model:
            scale, correlation = pm.HalfNormal("scale"), pm.LKJCorr("correlation", n=2, eta=2)
            share = pm.Uniform("share", 0, 1 + scale)
            mean = correlation.sum() + (share * 3 / 3 if tidy else share)
            pm.Normal("y", mean + pm.math.switch(scale > tail, 1, 0), scale, observed=Y)
        return model

    trace = tracekit.sample(build(), target, **OPTIONS | {"draws": 100})
    for same in (build(), build(tail=1e6, tidy=True)):
        assert tracekit.loo(trace, same, reff=1).n_data_points == len(Y)
    with pytest.raises(tracekit.ModelError, match="the log density differs"):
        tracekit.loo(trace, build(float(trace.posterior["scale"].load().quantile(0.98))), reff=1)
