import sys

import jax.numpy as jnp
import numpy as np
import pytest

import tracekit
from support import ROOT, assert_same_bits, committed, kill_once

INITIAL = {"mean": np.zeros(2), "prior": {"scale": 0}}


def density(position, y):
    return -((position["mean"] - y) ** 2).sum() / 2 - position["prior"]["scale"] ** 2 / 8


def sample(target, fn=density, initial=INITIAL, y=(0.0, 0.0), derived=None, **options):
    model = tracekit.LogDensity(fn, initial, derived)
    options = {"chains": 2, "warmup": 140, "progress": False, **options}
    return tracekit.sample(model, target, model_kwargs={"y": np.array(y)}, **options)


@pytest.mark.slow
def test_a_pytree_is_stored_by_its_paths_with_derived_values_and_resumes(tmp_path, target):
    options = {
        "derived": lambda position, y: {"gap": position["mean"] - y},
        "dims": {"mean": ["k"]},
        "coords": {"k": ["a", "b"]},
    }
    whole = sample(tmp_path / "whole.zarr", y=(3.0, 0.0), **options)
    found = tracekit.summary(whole)
    assert list(found.index) == ["mean[a]", "mean[b]", "prior.scale", "gap[0]", "gap[1]"]
    np.testing.assert_allclose(found["mean"], [3, 0, 0, 0, 0], atol=0.2)
    np.testing.assert_allclose(found["sd"], [1, 1, 2, 1, 1], rtol=0.1)
    sample(target, y=(3.0, 0.0), draws=10, **options)
    with pytest.raises(tracekit.ResumeError, match="the data in 'y' differ"):
        sample(target, resume=True, **options)
    assert_same_bits(
        whole.posterior, sample(target, y=(3.0, 0.0), resume=True, **options).posterior
    )


def test_chains_start_at_initial_unless_told_otherwise(target):
    def two_modes(x, y):
        return -((abs(x) - 50) ** 2)

    assert (sample(target, two_modes, -50, draws=5).posterior["x"] < 0).all()
    starts = [{"x": 50}, {"x": -50}]
    trace = sample(target, two_modes, -50, draws=5, initial_values=starts, overwrite=True)
    np.testing.assert_array_equal(np.sign(trace.posterior["x"][:, -1]), [1, -1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fn": INITIAL, "initial": density}, "in that order"),
        ({"initial": {}}, "at least one array"),
        ({"initial": {"mean": "text"}}, "'mean' must be finite real numbers"),
        ({"fn": lambda position, y: position["mean"]}, r"one number, not \(2,\)"),
        ({"fn": lambda position, y: position["typo"]}, "test_log_density.py, line .*KeyError"),
        ({"fn": lambda x, y: jnp.log(x), "initial": -1.0}, "NaN or infinite"),
        ({"derived": lambda position, y: {"mean": 1}}, "'mean' names two sites"),
    ],
)
def test_a_mistake_is_named(target, options, message):
    with pytest.raises(tracekit.TracekitError, match=message):
        sample(target, **options)
    assert not target.exists()


@pytest.mark.slow
def test_the_blackjax_example_is_killed_and_resumes_bit_for_bit(tmp_path, target, monkeypatch):
    pytest.importorskip("blackjax")
    monkeypatch.syspath_prepend(ROOT / "examples")
    import blackjax_loop

    slowly = """if True:
        import sys, time, blackjax_loop as example
        block = example.next_block
        example.next_block = lambda sampler: time.sleep(0.2) or block(sampler)
        example.main(sys.argv[1])
    """
    kill_once(lambda: any(committed(target)), sys.executable, "-c", slowly, target)
    assert 0 < tracekit.open(target).draws < 2000
    resumed, unbroken = blackjax_loop.main(target), blackjax_loop.main(tmp_path / "whole.zarr")
    for group in unbroken.groups:
        assert_same_bits(unbroken[group], resumed[group])
    np.testing.assert_allclose(tracekit.summary(resumed)["sd"], [1, 2, 3, 4, 5], rtol=0.1)
