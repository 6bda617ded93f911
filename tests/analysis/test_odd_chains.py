"""The checks of convergence name the chains at fault, in draws whose faults are known."""

import re
import tempfile
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import signal

import tracekit
from support import store_arrays
from tracekit.diagnostics.subsample import MAX_PARAMETERS, choose_parameters
from tracekit.diagnostics.verdict import judge
from tracekit.trace import view_of

SIZES = st.sampled_from([(3, 400), (4, 1000), (16, 100), (64, 100), (256, 100)])
MARGINS = st.sampled_from([np.positive, np.exp, np.sinh, lambda x: 1e-20 * x, lambda x: 1e9 + x])


def mixing_well(seed, chains, draws, parameters):
    noise = np.random.default_rng(seed).normal(size=(chains, 20 + draws, parameters))
    return signal.lfilter([np.sqrt(1 - 0.4**2)], [1, -0.4], noise, axis=1)[:, 20:]


def summary_warnings(values):
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        tracekit.summary(store_arrays(f"{folder}/run.zarr", {"x": values}), progress=False)
    return " ".join(str(w.message) for w in caught if w.category is tracekit.TracekitWarning)


@pytest.mark.parametrize("examples", [8, pytest.param(40, marks=pytest.mark.slow)])
def test_only_a_chain_that_is_elsewhere_is_named(examples):
    @settings(max_examples=examples)
    @given(st.integers(0, 10**6), SIZES, st.sampled_from([1, 30]), MARGINS, st.data())
    def check(seed, size, parameters, margin, data):
        values = mixing_well(seed, *size, parameters)
        assert summary_warnings(margin(values)) == ""
        chain, index = (data.draw(st.integers(0, count - 1)) for count in (size[0], parameters))
        values[chain, :, index] += data.draw(st.sampled_from([-6, 6]))
        assert f"In chain {chain}, 'x' at index [{index}] is " in summary_warnings(margin(values))

    check()


def test_a_chain_with_the_right_mean_and_the_wrong_spread_is_named():
    values = mixing_well(0, 4, 1000, 1)
    values[2] /= 10
    assert "In chain 2, 'x' at index [0] is " in summary_warnings(values)


def healthy_run():
    """Return the draws of two parameters and of the sampler's statistics, in four chains."""
    a, b, lp, energy = mixing_well(0, 4, 400, 4).transpose(2, 0, 1)
    return {"a": a, "b": b, "lp": lp, "energy": energy, "step_size": np.full((4, 400), 0.5)}


def verdict_on(run, target, budget=2**28):
    """Store a run, and return the warnings that `sample` would end with."""
    stats = {name: run[name] for name in ("lp", "energy", "step_size")}
    trace = store_arrays(target, {"a": run["a"], "b": run["b"]}, groups={"sample_stats": stats})
    return "\n".join(judge(view_of(trace), ["a", "b"], budget, lambda: False).problems)


def test_the_verdict_on_a_healthy_run_has_no_warning(target):
    assert verdict_on(healthy_run(), target) == ""


def test_the_verdict_names_a_stuck_chain_whatever_the_budget_and_the_sink(tmp_path):
    run = healthy_run()
    run["lp"][1] -= 100
    run["step_size"][1] /= 1000
    problems = verdict_on(run, tmp_path / "run.zarr")
    assert "In chain 1, the log density is " in problems
    assert "The step size of chain 1 is far from the others'" in problems
    assert verdict_on(run, tmp_path / "run.nc", budget=2**21) == problems


def test_the_verdict_names_a_chain_that_never_moves(target):
    run = healthy_run()
    for values in run.values():
        values[3] = values[3, 0]
    assert "The draws of chain 3 never change" in verdict_on(run, target)


@pytest.mark.parametrize("chains", [4, 1])
def test_the_verdict_names_a_drifting_chain(target, chains):
    run = {name: values[:chains] for name, values in healthy_run().items()}
    run["a"][-1] += np.linspace(20, 0, 400)
    assert f"In chain {chains - 1}, 'a' drifts" in verdict_on(run, target)


def test_the_verdict_names_both_parameters_of_a_sum_that_is_not_identified(target):
    run = healthy_run()
    run["a"] = run["a"].cumsum(axis=1)
    run["b"] -= run["a"]
    problems = verdict_on(run, target)
    assert re.search("disagree on .*'a'.*not identified", problems)
    assert "'b'" in problems


def test_the_verdict_warns_of_an_energy_that_moves_slowly(target):
    run = healthy_run()
    run["energy"] = run["energy"].cumsum(axis=1)
    assert "E-BFMI is below 0.3 in chains 0, 1, 2 and 3" in verdict_on(run, target)


@given(st.lists(st.lists(st.integers(0, 60), max_size=3).map(tuple), min_size=1, max_size=6))
def test_the_verdicts_sample_is_bounded_and_reaches_both_ends_of_every_variable(shapes):
    seen = {str(number): np.zeros(shape, int) for number, shape in enumerate(shapes)}
    for name, region in choose_parameters(seen):
        seen[name][region] += 1
    assert sum(counts.sum() for counts in seen.values()) <= MAX_PARAMETERS
    for counts in (counts for counts in seen.values() if counts.size):
        assert counts.max() == counts.flat[0] == counts.flat[-1] == 1
        assert counts.all() or counts.size > MAX_PARAMETERS // len(shapes)
