"""Each mistake is named before warmup, and leaves nothing in the way of the next attempt."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import AIES, NUTS

import tracekit
from support import snapshot, write


def good():
    with numpyro.plate("k", 3):
        x = numpyro.sample("scale", dist.HalfNormal())
    numpyro.deterministic("zeta", 2 * x)


def nan_everywhere():
    x = numpyro.sample("x", dist.Normal())
    numpyro.factor("broken", jnp.log(-1 - x**2))


def nan_constant():
    numpyro.sample("fine", dist.Normal())
    numpyro.sample("broken", dist.Normal(0, np.nan), obs=1.0)


def nan_gradient():
    numpyro.sample("fine", dist.Normal())
    x = numpyro.sample("x", dist.Normal())
    numpyro.factor("f", jnp.where(True, 0, jnp.sqrt(-1 - x**2)))


def observed(y):
    numpyro.sample("y", dist.LogNormal(numpyro.sample("mu", dist.Normal())), obs=y)


def no_latent():
    numpyro.sample("y", dist.Normal(), obs=1.0)


def discrete():
    numpyro.sample("x", dist.Normal(numpyro.sample("count", dist.Poisson(2))))


def like_its_plate():
    with numpyro.plate("school", 2):
        numpyro.sample("school", dist.Normal())


def like_a_later_plate():
    numpyro.sample("school", dist.Normal())
    with numpyro.plate("school", 2):
        numpyro.sample("x", dist.Normal())


def named_draw():
    numpyro.sample("draw", dist.Normal())


def buggy():
    return {}["missing"]


CASES = [
    (nan_everywhere, {}, "density of 'broken' is NaN.*initial_values"),
    (nan_constant, {}, "density of 'broken' is NaN"),
    (nan_gradient, {}, "gradient with respect to 'x'"),
    (observed, {"model_args": [np.array([1, np.nan])]}, "observed at 'y' hold NaN.*mask"),
    (observed, {"model_args": [np.array([1, -1.0])]}, "observed at 'y' are outside the support"),
    (observed, {}, "missing 1 required positional argument: 'y'"),
    (no_latent, {}, "no latent site.*'y'.*without obs="),
    (discrete, {}, "'count' is discrete.*enumerate.*DiscreteHMCGibbs"),
    (like_its_plate, {}, "'school' names a site and a plate"),
    (like_a_later_plate, {}, "'school' names a site and a plate"),
    (named_draw, {}, "'draw' has the name of a dimension.*var_names"),
    (buggy, {}, r"test_refusals.py, line \d+: KeyError: 'missing'"),
    ("model.py", {}, "must be a NumPyro model"),
    (AIES(good), {}, "ensemble"),
    (NUTS(good), {"target_accept": 0.9}, "'target_accept' cannot be applied to a ready kernel"),
    (NUTS(potential_fn=jnp.sum), {}, "needs initial_values"),
    (good, {"var_names": ["zeat"]}, "'zeat'.*Did you mean 'zeta'"),
    (good, {"var_names": []}, "at least one site"),
    (good, {"coords": {"k": [1, 2]}}, "'k' has 2 labels.*length 3"),
    (good, {"dims": {"zetta": ["k"]}}, "Did you mean 'zeta'"),
    (good, {"dims": {"zeta": ["a", "b"]}}, "at most one name for each axis"),
    (good, {"dims": {"zeta": ["scale"]}}, "'scale' names both a variable and a dimension"),
    (good, {"initial_values": {"sclae": 1}}, "Did you mean 'scale'"),
    (good, {"initial_values": {"scale": [1, 2]}}, r"shape \(3,\)"),
    (good, {"initial_values": {"scale": -1}}, "'scale' is outside the support"),
    (good, {"initial_values": [{"scale": 1}]}, "1 entries for 4 chains"),
    (good, {"model_args": np.ones(3)}, r"model_args=\(x,\)"),
    (good, {"draws": 0}, "draws must be"),
    (good, {"thin": 1001}, "thin must be"),
    (good, {"seed": None}, "seed must be"),
    (good, {"target_accept": 80}, "between 0 and 1"),
    (good, {"max_tree_depth": 0}, "max_tree_depth must be"),
    (good, {"chain_method": "vectorize"}, "Did you mean 'vectorized'"),
    (good, {"precision": "double"}, "precision cannot be"),
    (good, {"memory_budget": "lots"}, "memory_budget must be"),
    (good, {"commit_interval": float("nan")}, "commit_interval must be"),
    (good, {"sink_options": {"colour": 1}}, "sink_options"),
    (good, {"draws": 10**9, "chains": 2000}, "free. Make room"),
]


@pytest.mark.parametrize(("model", "options", "message"), CASES, ids=[case[2] for case in CASES])
@pytest.mark.slow
def test_a_mistake_is_named_and_leaves_no_store(tmp_path, capsys, model, options, message):
    with pytest.raises(tracekit.TracekitError, match=message):
        tracekit.sample(model, tmp_path / "runs" / "run.zarr", **options)
    assert not list(tmp_path.iterdir())
    assert "Sampling" not in capsys.readouterr().err


def test_a_refused_run_does_not_cost_the_trace_that_it_would_replace(target):
    write(target)
    before = snapshot(target)
    with pytest.raises(tracekit.TargetError, match="already holds a trace"):
        tracekit.sample(buggy, target)
    with pytest.raises(tracekit.ModelError):
        tracekit.sample(nan_everywhere, target, overwrite=True)
    assert snapshot(target) == before
