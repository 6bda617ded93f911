"""The tests that name odd chains, on draws whose truth is known."""

import tempfile
import warnings

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal

import tracekit
from support import store_arrays
from tracekit.diagnostics.subsample import MAX_PARAMETERS, choose_parameters

SIZES = st.sampled_from([(3, 400), (4, 1000), (16, 100), (64, 100), (256, 100)])
MARGINS = st.sampled_from([np.positive, np.exp, np.sinh, lambda x: 1e-20 * x, lambda x: 1e9 + x])


def mixing_well(seed, chains, draws, parameters):
    noise = np.random.default_rng(seed).normal(size=(chains, 20 + draws, parameters))
    return signal.lfilter([np.sqrt(1 - 0.4**2)], [1, -0.4], noise, axis=1)[:, 20:]


def said_of(values):
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        tracekit.summary(store_arrays(f"{folder}/run.zarr", {"x": values}), progress=False)
    return " ".join(str(w.message) for w in caught if w.category is tracekit.TracekitWarning)


@given(st.integers(0, 10**6), SIZES, st.sampled_from([1, 30]), MARGINS, st.data())
def test_only_a_chain_that_is_elsewhere_is_named(seed, size, parameters, margin, data):
    values = mixing_well(seed, *size, parameters)
    assert said_of(margin(values)) == ""
    chain, index = (data.draw(st.integers(0, count - 1)) for count in (size[0], parameters))
    values[chain, :, index] += data.draw(st.sampled_from([-6, 6]))
    assert f"In chain {chain}, 'x' at index [{index}] is " in said_of(margin(values))


def test_a_chain_with_the_right_mean_and_the_wrong_spread_is_named():
    values = mixing_well(0, 4, 1000, 1)
    values[2] /= 10
    assert "In chain 2, 'x' at index [0] is " in said_of(values)


@given(st.lists(st.lists(st.integers(0, 60), max_size=3).map(tuple), min_size=1, max_size=6))
def test_the_verdicts_sample_is_bounded_and_reaches_both_ends_of_every_variable(shapes):
    seen = {str(number): np.zeros(shape, int) for number, shape in enumerate(shapes)}
    for name, region in choose_parameters(seen):
        seen[name][region] += 1
    assert sum(counts.sum() for counts in seen.values()) <= MAX_PARAMETERS
    for counts in (counts for counts in seen.values() if counts.size):
        assert counts.max() == counts.flat[0] == counts.flat[-1] == 1
        assert counts.all() or counts.size > MAX_PARAMETERS // len(shapes)
