"""The verdict names the variables and the chains at fault, in draws whose faults are known."""

import html
import json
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
from tracekit.analysis.figures import untied_ranks
from tracekit.cli import main
from tracekit.diagnostics.agreement import FALSE_ALARM_RATE, Limits
from tracekit.diagnostics.series import Batch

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
    """Store a run, and return the messages of its findings."""
    stats = {name: run[name] for name in ("lp", "energy", "step_size")}
    trace = store_arrays(target, {"a": run["a"], "b": run["b"]}, groups={"sample_stats": stats})
    verdict = tracekit.diagnose(trace, memory_budget=budget)
    assert verdict == trace.verdict
    return "\n".join(finding.message for finding in verdict.findings)


def test_the_verdict_on_a_healthy_run_has_no_warning(target):
    assert verdict_on(healthy_run(), target) == ""


def test_the_verdict_names_a_stuck_chain_whatever_the_budget_and_the_sink(tmp_path):
    run = healthy_run()
    run["lp"][1] -= 100
    run["step_size"][1] /= 1000
    problems = verdict_on(run, tmp_path / "run.zarr")
    assert "In chain 1, the log density is " in problems
    assert "The step size of chain 1 is far from the others'" in problems
    assert verdict_on(run, tmp_path / "run.nc", budget=2**24) == problems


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


def diagnosed(target, posterior, **stats):
    groups = {"sample_stats": stats} if stats else {}
    return tracekit.diagnose(store_arrays(target, posterior, groups=groups))


def kinds(verdict):
    return [finding.kind for finding in verdict.findings]


@pytest.mark.filterwarnings("error::tracekit.TracekitWarning")
def test_thousands_of_sound_parameters_get_one_answer_everywhere(target, capsys):
    trace = store_arrays(target, {"x": mixing_well(0, 4, 100, 3000)})
    assert tracekit.summary(trace)["r_hat"].max() > 1.05
    tracekit.summary(trace, kind="moments")
    assert trace.verdict.ok
    assert trace.verdict.findings == []
    for command in ("diagnose", "summary"):
        assert main([command, str(target)]) == 0
        assert "Verdict: ok. Checked split R-hat of 3,000 parameters" in capsys.readouterr().out
    assert "Verdict: ok." in tracekit.report(trace, target.with_suffix(".html")).read_text()


def test_one_bad_parameter_among_thousands_is_found(target):
    values = mixing_well(0, 4, 100, 3000).reshape(4, 100, 60, 50)
    values[1, :, 31, 17] += 8
    verdict = diagnosed(target, {"x": values})
    (finding,) = verdict.findings
    assert not verdict
    assert (finding.variables, finding.indices, finding.chains) == (["x"], [[31, 17]], [1])


def test_summary_judges_a_long_run_on_the_same_thinned_draws(target):
    values = mixing_well(0, 4, 5000, 2)
    values[3, :, 1] += 1.5
    trace = store_arrays(target, {"x": values})
    with pytest.warns(tracekit.TracekitWarning) as caught:
        tracekit.summary(trace)
    assert [str(w.message) for w in caught] == [f.message for f in trace.verdict.findings]


@pytest.mark.parametrize("seed", range(5))
def test_slow_mixing_is_found_even_where_r_hat_is_lucky(target, seed):
    noise = np.random.default_rng(seed).normal(size=(4, 1500))
    slow = signal.lfilter([1], [1, -0.985], noise)[:, 500:]
    assert kinds(diagnosed(target, {"x": slow})) == ["not_converged"]


def test_moments_find_chains_with_equal_means_and_different_spreads(target):
    values = mixing_well(0, 4, 1000, 20)
    values[2, :, 7] *= 4
    with pytest.warns(tracekit.TracekitWarning, match=r"In chain 2, 'x' at index \[7\]"):
        table = tracekit.summary(store_arrays(target, {"x": values}), kind="moments")
    assert table.index[table["r_hat"] > 1.02].tolist() == ["x[7]"]


@pytest.mark.parametrize(
    ("where", "words"),
    [
        (lambda x: x < -1.5, r"at most -1\.5"),
        (lambda x: x > 1.5, r"at least 1\.5"),
        (lambda x: abs(x) < 0.1, r"within 0\.1"),
        (lambda x: abs(x) > 2, "more than 2 from"),
    ],
)
def test_divergences_are_traced_to_a_parameter_and_a_region(target, where, words):
    values = mixing_well(0, 4, 1000, 51)
    diverging = where(values[..., 20]) & (np.random.default_rng(0).random((4, 1000)) < 0.3)
    posterior = {"other": values[..., 0], "x": values[..., 1:]}
    (finding,) = diagnosed(target, posterior, diverging=diverging).findings
    assert (finding.kind, finding.variables[0], finding.indices[0]) == ("divergences", "x", [19])
    assert re.search(rf"'x' at index \[19\] is {words}", finding.message)


def test_divergences_at_random_blame_no_parameter(target):
    diverging = np.random.default_rng(0).random((4, 1000)) < 0.01
    (finding,) = diagnosed(target, {"x": mixing_well(0, 4, 1000, 50)}, diverging=diverging).findings
    assert finding.variables == []
    assert "No parameter sets them apart" in finding.message


def mixture():
    """Return two components' means, whose labels chain 1 has switched, and a log density."""
    values = mixing_well(0, 4, 400, 3)
    means = values[..., :2] + [-10, 10]
    means[1] = means[1, :, ::-1]
    return means, values[..., 2]


@pytest.mark.parametrize("as_scalars", [False, True])
def test_label_switching_is_told_from_separate_modes(tmp_path, as_scalars):
    def first_finding(name):
        posterior = {"m0": means[..., 0], "m1": means[..., 1]} if as_scalars else {"m": means}
        return diagnosed(tmp_path / f"{name}.zarr", posterior, lp=lp).findings[0]

    means, lp = mixture()
    switched = first_finding("switched")
    assert (switched.kind, switched.chains) == ("label_switching", [1])
    means[1] *= 2
    elsewhere = first_finding("elsewhere")
    assert elsewhere.kind == "separate_modes"
    assert "with the same log density" in elsewhere.message
    means, lp = mixture()
    lp[1] -= 50
    poorer = first_finding("poorer")
    assert (poorer.kind, poorer.chains, poorer.variables[-1]) == ("separate_modes", [1], "lp")
    assert re.search(r"lower by (49|50)\.\d in chain 1", poorer.message)


def test_a_sum_that_alone_is_identified_is_a_note_and_a_simplex_is_not(target):
    values = mixing_well(0, 4, 400, 4)
    share = 0.5 + values[..., 3] / 100
    posterior = {
        "a": 7 * values[..., 0],
        "other": values[..., 2],
        "b": 3 + values[..., 1] / 10 - 7 * values[..., 0],
        "shares": np.stack([share, 1 - share], -1).astype("float32"),
    }
    verdict = diagnosed(target, posterior)
    assert verdict.ok
    assert [(f.kind, f.variables) for f in verdict.findings] == [("unidentified", ["a", "b"])]
    assert tracekit.diagnose(target, ["shares", "other"]).findings == []


def test_a_sum_is_found_where_flat_priors_let_its_terms_run_away(target):
    values = mixing_well(0, 4, 400, 2)
    far = 1e10 * values[..., 0].cumsum(axis=1)
    first = diagnosed(target, {"a": far, "b": values[..., 1] / 10 - far}).findings[0]
    assert (first.kind, first.variables, first.is_fault) == ("unidentified", ["a", "b"], True)


@pytest.mark.parametrize(
    "stored",
    [np.asarray, lambda x: x.astype("float32").astype(float), lambda x: x.round(6)],
    ids=["float64", "float32", "text"],
)
def test_a_simplex_is_not_unidentified_however_it_was_rounded(target, stored):
    weights = np.exp(mixing_well(0, 4, 400, 2))
    shares = weights / weights.sum(-1, keepdims=True)
    assert diagnosed(target, {"shares": stored(shares)}).findings == []


@pytest.mark.parametrize("mean", [1, 5, 2000])
def test_an_intercept_and_the_slope_of_an_uncentred_predictor_are_identified(target, mean):
    design = np.stack([np.ones(100), np.random.default_rng(0).normal(mean, 0.2, 100)], -1)
    root = np.linalg.cholesky(np.linalg.inv(design.T @ design))
    coefficients = mixing_well(0, 4, 400, 2) @ root.T
    assert np.corrcoef(coefficients.reshape(-1, 2).T)[0, 1] < -0.97
    assert diagnosed(target, {"b": coefficients}).findings == []


@pytest.mark.parametrize(("chains", "draws"), [(1, 200), (2, 100), (4, 100)])
def test_few_short_chains_that_mix_tolerably_seldom_fail_the_limit_for_ess(chains, draws):
    noise = np.random.default_rng(0).normal(size=(10_000, chains, 30 + draws))
    sizes = Batch(signal.lfilter([1], [1, -2 / 3], noise)[..., 30:]).ess_bulk()
    limit = Limits(chains, draws, draws, parameters=2).ess
    assert 2 * np.mean(sizes < limit) < 2 * FALSE_ALARM_RATE
    assert 2 * np.mean(sizes < 1.5 * limit) > FALSE_ALARM_RATE  # It is no laxer than it must be.


def test_two_short_chains_that_never_overlap_fail_among_any_number_of_parameters():
    values = mixing_well(0, 2, 100, 50).transpose(2, 0, 1) + np.array([[0], [20]])
    assert (Batch(values).ess_bulk() < Limits(2, 100, 100, parameters=10**6).ess).all()


def test_draws_piled_on_a_bound_are_a_note_unless_the_bound_is_zero(target):
    tail = np.random.default_rng(0).exponential(size=(3, 4, 400))
    posterior = {"rate": tail[0], "capped": 5 - tail[1] / 20, "far": 1e6 + np.log(tail[2])}
    posterior["cholesky"] = 1 - tail[0, ..., None, None] * np.eye(2) / 50
    verdict = diagnosed(target, posterior)
    assert verdict.ok
    assert [(f.kind, f.variables) for f in verdict.findings] == [("boundary", ["capped"])]
    assert "'capped' at its upper end, 5" in verdict.findings[0].message


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        (mixing_well(0, 4, 10, 1), "too_short"),
        (np.ones((4, 200)), "unchecked"),
        (np.where(np.eye(4, 200), np.inf, mixing_well(0, 4, 200, 1)[..., 0]), "not_finite"),
    ],
)
def test_draws_that_cannot_be_judged_are_not_ok(target, values, kind):
    verdict = diagnosed(target, {"x": values})
    assert (verdict.ok, kinds(verdict)) == (False, [kind])


def test_the_command_exits_with_3_and_names_stay_text(target, capsys):
    name, values = "<b>\x1b[2J", mixing_well(0, 4, 200, 1)[..., 0]
    values[2] += 9
    trace = store_arrays(target, {name: values})
    assert main(["diagnose", str(target), "--json"]) == 3
    printed = json.loads(capsys.readouterr().out)
    assert printed["ok"] is False
    assert (printed["findings"][0]["variables"], printed["findings"][0]["chains"]) == ([name], [2])
    assert main(["diagnose", str(target)]) == 3
    assert "\x1b" not in capsys.readouterr().out
    assert main(["diagnose", str(target), "--chains=0,1,3"]) == 0
    for page in (trace._repr_html_(), trace.verdict._repr_html_()):
        assert html.escape("<b>") in page


def test_the_command_shows_scalars_first(target, capsys):
    effects = mixing_well(0, 4, 200, 300)
    scale = np.random.default_rng(0).normal(size=(4, 200))
    store_arrays(target, {"effect": effects, "scale": scale})
    assert main(["summary", str(target)]) == 0
    labels = [line.split()[0] for line in capsys.readouterr().out.splitlines()[1:21]]
    assert labels[0] == "scale"
    assert all(label.startswith("effect[") for label in labels[1:])


@pytest.mark.parametrize("share", [0, 0.1])
def test_tied_draws_get_flat_ranks(share):
    ranks = untied_ranks(np.random.default_rng(0).random((4, 4000)) < share)
    counts = np.array([np.histogram(chain, 20, (0.5, ranks.size + 0.5))[0] for chain in ranks])
    assert (abs(counts - 200) < 60).all()
