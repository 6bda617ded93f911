"""The verdict notes the latents on which no data depend, and no others."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from numpyro.distributions import constraints
from numpyro.infer import NUTS, DiscreteHMCGibbs

import tracekit
from tracekit.cli import main
from tracekit.models.arguments import Arguments, Call
from tracekit.models.frontends import load_model
from tracekit.models.probes import Prober

Y = np.array([0.3, -1.2, 0.8, 0.1])


def prior_only(function):
    model = load_model(function, Call((), {}), sampled=True)
    arguments = Arguments(model.call, "")
    return Prober(
        model, arguments, arguments.arrays(), model.sites.zero_position(), []
    ).prior_only()


def forgotten_effect(y=Y):
    mean_of_mean = numpyro.sample("mean_of_mean", dist.Normal())
    mean = numpyro.sample("mean", dist.Normal(mean_of_mean))
    centre = numpyro.sample("centre", dist.Normal())
    effect = numpyro.sample("effect", dist.Normal(centre + mean).expand([2]))
    numpyro.deterministic("twice", 2 * effect)
    numpyro.sample("y", dist.Normal(mean), obs=y)


def without_data():
    forgotten_effect(None)


def only_a_factor():
    used, _ = (numpyro.sample(name, dist.Normal()) for name in ("used", "unused"))
    numpyro.factor("pull", -(used**2))


def missing_values():
    mean = numpyro.sample("mean", dist.Normal())
    with numpyro.plate("row", len(Y)):
        numpyro.sample("y", dist.Normal(mean), obs=Y, obs_mask=Y > 0)


def used_without_a_gradient():
    """One latent only bounds another, and one is only compared."""
    low, change = (numpyro.sample(name, dist.Normal()) for name in ("low", "change"))
    high = numpyro.sample("high", dist.ImproperUniform(constraints.greater_than(low), (), ()))
    numpyro.sample("y", dist.Normal(jnp.where(np.arange(4) > change, high, 0)), obs=Y)


def random_walk():
    scale, _ = (numpyro.sample(name, dist.HalfNormal()) for name in ("scale", "unused"))

    def step(last, y):
        state = numpyro.sample("state", dist.Normal(last, scale))
        numpyro.sample("y", dist.Normal(state), obs=y)
        return state, None

    scan(step, 0.0, jnp.asarray(Y))


def summed_out():
    pytest.importorskip("funsor")
    share = numpyro.sample("share", dist.Beta(2, 2))
    with numpyro.plate("row", len(Y)):
        group = numpyro.sample("group", dist.Bernoulli(share), infer={"enumerate": "parallel"})
        numpyro.sample("y", dist.Normal(group), obs=Y)


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (without_data, []),
        (only_a_factor, ["unused"]),
        (missing_values, []),
        (used_without_a_gradient, []),
        (random_walk, ["unused"]),
        (summed_out, []),
        (tracekit.LogDensity(lambda p: -(p["a"] ** 2), {"a": 0.0, "b": 0.0}), []),
    ],
)
def test_numpyro_models_and_a_bare_density(model, expected):
    assert prior_only(model) == expected


@pytest.mark.filterwarnings("ignore:Data in y contains missing values")
def test_a_pymc_model():
    pm = pytest.importorskip("pymc")
    with pm.Model() as model:
        mean = pm.Normal("mean", 0, pm.HalfNormal("scale"))
        pm.Normal("effect", mean, pm.HalfNormal("spread"), shape=2)
        pulled = pm.Normal("pulled")
        assert prior_only(model) == []
        pm.Potential("pull", -(pulled**2))
        pm.Normal("y", mean, observed=np.where(Y > 0, Y, np.nan))
    assert prior_only(model) == ["spread", "effect"]


@pytest.mark.filterwarnings("error::tracekit.TracekitWarning")
def test_the_note_leaves_the_verdict_ok_and_stays_with_the_trace(target, capsys):
    trace = tracekit.sample(forgotten_effect, target, draws=300, warmup=300, chains=2)
    words = "Note: No data depend on 'centre' and 'effect'"
    assert words in capsys.readouterr().err
    assert trace.verdict.ok
    (note,) = trace.verdict.findings
    assert (note.kind, note.variables, note.is_fault) == ("prior_only", ["centre", "effect"], False)
    assert note.indices == [[], [0]]
    assert tracekit.diagnose(target, progress=False) == trace.verdict
    assert trace.select_chains([1]).verdict.findings == [note]
    for command in ("diagnose", "summary"):
        assert main([command, str(target)]) == 0
        assert words in capsys.readouterr().out


@pytest.mark.slow
def test_a_gibbs_kernel_whose_discrete_site_leads_to_the_data(target):
    def model():
        share, _ = (numpyro.sample(name, dist.Beta(2, 2)) for name in ("share", "unused"))
        numpyro.sample("y", dist.Normal(numpyro.sample("group", dist.Bernoulli(share))), obs=Y)

    kernel = DiscreteHMCGibbs(NUTS(model))
    trace = tracekit.sample(kernel, target, draws=20, warmup=50, chains=1, progress=False)
    assert [f.variables for f in trace.verdict.findings if f.kind == "prior_only"] == [["unused"]]
