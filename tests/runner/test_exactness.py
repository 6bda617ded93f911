"""The default sampler's draws have the right distribution, and these tests can tell if not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from exactness import (
    SCALES,
    calibration,
    centred,
    errors_of_halving,
    errors_of_known_targets,
    known_transforms,
    nested,
    transforms,
)
from tracekit.models import compiling
from tracekit.samplers.nuts import centring, integrator, tree
from tracekit.samplers.nuts.descent import Point

LIMIT = 4  # standard errors


def biased(errors):
    """A draw beyond the whole of its true distribution gives NaN, which counts too."""
    return [name for name, (error, mcse) in errors.items() if not abs(error) <= LIMIT * mcse]


def miscalibrated(p_values):
    return [name for name, p in p_values.items() if p < 0.001 / len(p_values)]


@pytest.fixture
def dropped_jacobian(monkeypatch):
    monkeypatch.setenv("TRACEKIT_COMPILE_CACHE", "off")
    monkeypatch.setattr(centring, "_log_jacobian", jnp.zeros_like)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float64", "float32"])
def test_known_targets_show_no_bias_of_two_percent_of_a_standard_deviation(precision):
    errors = errors_of_known_targets(40_000, precision=precision)
    assert max(mcse for _, mcse in errors.values()) < 0.02 / LIMIT
    assert biased(errors) == []


@pytest.mark.slow
@pytest.mark.parametrize(("platform", "pooled"), [("cpu", False), ("gpu", True)])
def test_nor_do_they_in_desynchronised_chains(monkeypatch, platform, pooled):
    """The programs for a GPU, which have no branches, run on the CPU here."""
    monkeypatch.setattr(compiling, "target_platform", lambda: platform)
    options = {"chains": 32, "chain_method": "vectorized", "pool_adaptation": pooled}
    errors = errors_of_known_targets(5000, **options)
    assert max(mcse for _, mcse in errors.values()) < 0.02 / LIMIT
    assert biased(errors) == []


@pytest.mark.slow
@pytest.mark.parametrize("model", [centred, nested, transforms])
def test_true_values_rank_uniformly_among_the_draws(model):
    assert miscalibrated(calibration(model, 1000)) == []


@pytest.mark.slow
@pytest.mark.usefixtures("dropped_jacobian")
def test_a_dropped_jacobian_is_caught():
    assert "mean of tau" in biased(errors_of_known_targets(2000))
    assert "tau[0]" in miscalibrated(calibration(centred, 300))


@pytest.mark.slow
def test_scans_processes_and_bounded_and_noncentred_effects_show_no_bias():
    errors = errors_of_known_targets(15_000, known_transforms)
    assert max(mcse for _, mcse in errors.values()) < 0.03 / LIMIT
    assert biased(errors) == []


@pytest.mark.slow
@pytest.mark.usefixtures("dropped_jacobian")
def test_a_dropped_jacobian_is_caught_in_each_of_them():
    found = biased(errors_of_known_targets(3000, known_transforms, chains=2))
    assert [name for name in SCALES if f"mean of {name}" not in found] == []


def test_halved_steps_keep_a_funnel_as_it_is():
    assert biased(errors_of_halving(100_000)) == []


def test_a_dropped_check_of_reversibility_is_caught(monkeypatch):
    # A step whose way back is shorter is then taken, as if the check had found nothing.
    def without_check(attempt, max_halvings, decide=integrator._decide):
        decided = decide(attempt, max_halvings)
        return decided._replace(is_refused=decided.is_refused & ~attempt.is_going_back)

    monkeypatch.setattr(integrator, "_decide", without_check)
    assert biased(errors_of_halving(100_000))


@pytest.mark.slow
def test_a_choice_within_the_tree_that_ignores_the_weights_is_caught(monkeypatch):
    monkeypatch.setenv("TRACEKIT_COMPILE_CACHE", "off")  # It goes by the files of the code.
    monkeypatch.setattr(tree, "_share_of", lambda new, old: 1 / (old.leaves + 1))
    assert biased(errors_of_known_targets(40_000))


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_a_transition_is_the_same_two_gradients_at_a_time(monkeypatch, platform):
    monkeypatch.setattr(compiling, "target_platform", lambda: platform)

    def evaluate(x):
        return Point(x, *jax.value_and_grad(lambda x: (jnp.arange(1, 4) * x**4).sum())(x))

    def both_ways(key, step_size):
        arguments = evaluate(jnp.ones(3) / 2), tree.Rules(step_size, jnp.array(6), jnp.array(2)), 6
        trajectory = jax.lax.fori_loop(
            0, 200, lambda _, so_far: tree.advance(evaluate, so_far), tree.begin(key, *arguments)
        )
        with monkeypatch.context() as patch:
            patch.setattr(compiling, "target_platform", lambda: "cpu")
            return tree.transition(key, evaluate, *arguments), trajectory.draw

    keys, step_sizes = jax.random.split(jax.random.key(0), 60), jnp.geomspace(0.003, 10, 60)
    whole, stepwise = jax.jit(jax.vmap(both_ways))(keys, step_sizes)
    assert whole.diverged.any() & whole.turned.any() & (whole.leaves == 63).any()
    assert (whole.gradients > whole.leaves).sum() > 10
    np.testing.assert_array_equal(stepwise.gradients, whole.gradients)
    np.testing.assert_allclose(stepwise.point.position, whole.point.position, atol=1e-5)
