"""The verdict at the end of a run warns of chains that have not converged, and of no others.

The quick tests sample only one model, so that it is compiled once. Each kind of warning also has
a quick case in tests/analysis/test_diagnose.py, on draws that need no sampler.
"""

import re
import warnings

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints

import tracekit
from support import python, spy_sink
from tracekit.cli import main

IN_TWO_MODES = [{"level": level} for level in (10.0, 10.0, -10.0, 10.0)]
IN_ONE_MODE = [{"level": 10.0}] * 4


def two_modes():
    """The modes are mirror images, so the log density cannot tell them apart."""
    numpyro.sample("other", dist.Normal().expand([3]))
    level = numpyro.sample("level", dist.ImproperUniform(constraints.real, (), ()))
    numpyro.factor("modes", -2 * (abs(level) - 10) ** 2)
    numpyro.deterministic("twice", 2 * level)


def normals(size):
    numpyro.sample("x", dist.Normal().expand([size]))


def warnings_of(model, target, *args, **options):
    options = {"draws": 300, "warmup": 200, "progress": False, **options}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        tracekit.sample(model, target, args, **options)
    return "\n".join(str(w.message) for w in caught if w.category is tracekit.TracekitWarning)


@pytest.fixture(scope="module")
def split_run(tmp_path_factory):
    target = tmp_path_factory.mktemp("verdict") / "run.zarr"
    return target, warnings_of(two_modes, target, initial_values=IN_TWO_MODES)


def test_chains_in_separate_modes(split_run):
    messages = split_run[1]
    assert "have not converged" in messages
    assert re.search(r"disagree on 'level', with split R-hat up to 1\.\d", messages)
    assert re.search(r"In chain 2, 'level' is -(10|9\.9).* against (10|9\.9)", messages)
    assert "separate modes with the same log density" in messages


def test_the_stored_verdict_is_the_computed_one_and_stays_with_whole_copies(split_run, tmp_path):
    trace = tracekit.open(split_run[0])
    finding, note = trace.verdict.findings
    assert (note.kind, note.variables) == ("prior_only", ["other"])
    assert (finding.kind, finding.variables, finding.chains) == ("separate_modes", ["level"], [2])
    assert trace.verdict == tracekit.diagnose(trace)
    assert tracekit.diagnose(trace, deterministics=True).findings[0].variables == ["level", "twice"]
    assert "verdict not ok (separate_modes)" in repr(tracekit.convert(trace, tmp_path / "all.nc"))
    assert trace.select_chains([0, 1, 3]).verdict.ok
    part = tracekit.convert(trace.select("other"), tmp_path / "part.zarr")
    assert "; verdict" not in repr(part)
    assert part.verdict.ok


@pytest.mark.slow
def test_summary_and_report_name_the_odd_chain(split_run, capsys, tmp_path):
    with pytest.warns(tracekit.TracekitWarning, match="In chain 2, 'level'"):
        tracekit.summary(split_run[0], progress=False)
    assert main(["summary", str(split_run[0])]) == 0
    assert "In chain 2, 'level'" in " ".join(capsys.readouterr().out.split())
    page = tracekit.report(split_run[0], tmp_path / "report.html", progress=False).read_text()
    assert "In chain 2, &#39;level&#39;" in page


@pytest.mark.filterwarnings("error::tracekit.TracekitWarning")
def test_a_view_keeps_the_stored_numbers_of_its_chains(split_run):
    trace = tracekit.open(split_run[0])
    tracekit.summary(trace.select_chains([0, 1, 3]), progress=False)
    with pytest.raises(tracekit.TracekitWarning, match="In chain 2, "):
        tracekit.summary(trace.select_chains([2, 0, 3]), progress=False)


@pytest.mark.slow
def test_the_budget_and_the_sink_do_not_change_the_verdict(split_run, tmp_path):
    options = {"initial_values": IN_TWO_MODES, "memory_budget": "2MiB"}
    assert warnings_of(two_modes, tmp_path / "run.nc", **options) == split_run[1]


@pytest.mark.slow
def test_a_resumed_run_is_judged_on_all_its_draws(split_run, target):
    options = {"initial_values": IN_TWO_MODES, "resume": True}
    assert warnings_of(two_modes, target, draws=50, **options) == ""
    warnings_of(two_modes, target, draws=295, **options)
    assert warnings_of(two_modes, target, **options) == split_run[1]
    assert warnings_of(two_modes, target, **options) == split_run[1]  # with nothing left to draw


def test_deterministics_stand_in_for_latents_that_are_not_stored(target):
    messages = warnings_of(
        two_modes, target, initial_values=IN_TWO_MODES, var_names=["twice"], thin=5
    )
    assert "In chain 2, 'twice'" in messages


@pytest.mark.slow
def test_one_chain_stuck_in_a_narrow_well(target):
    def well():
        wide_and_narrow = dist.Normal(jnp.array([0.0, 30.0]), jnp.array([1.0, 1e-3]))
        mixing = dist.Categorical(logits=jnp.array([0.0, -100.0]))
        numpyro.sample("x", dist.MixtureSameFamily(mixing, wide_and_narrow))

    starts = [{"x": x} for x in (0.0, 30.0, 0.0, 0.0)]
    messages = warnings_of(
        well, target, initial_values=starts, adaptation="stan", adapt_mass_matrix=False
    )
    assert "the log density" in messages
    assert "In chain 1, " in messages
    assert "The step size of chain 1 is far from the others'" in messages


@pytest.mark.slow
def test_one_chain_that_never_moves(target):
    def steep():
        x = numpyro.sample("x", dist.Normal())
        numpyro.factor("wall", -jnp.exp(x))

    starts = [{"x": x} for x in (0.0, 0.0, 0.0, 30.0)]
    messages = warnings_of(steep, target, initial_values=starts, warmup=0, step_size=0.5)
    assert "The draws of chain 3 never change" in messages


@pytest.mark.parametrize("starts", [[0, 25, 0, 0], [25]], ids=["among four", "alone"])
@pytest.mark.slow
def test_a_drifting_chain(target, starts):
    def slow_descent():
        x = numpyro.sample("x", dist.ImproperUniform(constraints.real, (), ()))
        numpyro.factor("bowl", -jnp.where(abs(x) < 1, 5 * x**2, 4.7 + 0.3 * abs(x)))

    options = {"warmup": 0, "step_size": 0.2, "max_tree_depth": 1, "draws": 2000}
    given = [{"x": float(x)} for x in starts]
    messages = warnings_of(slow_descent, target, initial_values=given, chains=len(given), **options)
    assert re.search(rf"In chain {starts.index(25)}, .* drifts", messages)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float32", "float64"])
def test_a_sum_that_is_not_identified(target, precision):
    def only_the_sum(y):
        a, b = (numpyro.sample(n, dist.ImproperUniform(constraints.real, (), ())) for n in "ab")
        numpyro.sample("y", dist.Normal(a + b), obs=y)

    messages = warnings_of(only_the_sum, target, np.ones(20), precision=precision)
    assert re.search("disagree on .*'a'.*not identified", messages)
    assert "The data identify only the sum of 'a' and 'b'" in messages


@pytest.mark.slow
def test_low_bfmi_in_a_centred_hierarchy(target):
    def funnel():
        scale = numpyro.sample("scale", dist.LogNormal(0, 1.5))
        numpyro.sample("x", dist.Normal(0, scale).expand([100]))

    messages = warnings_of(funnel, target, reparameterize=False)
    assert "E-BFMI is below 0.3 in chains 0, 1, 2 and 3" in messages
    assert "the default settings would learn its centring" in messages


@pytest.mark.slow
def test_one_odd_chain_among_256_short_ones(target):
    options = {"chains": 256, "draws": 50, "warmup": 150, "chain_method": "vectorized"}
    starts = [{"level": 10.0}] * 256
    assert warnings_of(two_modes, target, initial_values=starts, **options) == ""
    starts[200] = {"level": -10.0}
    messages = warnings_of(two_modes, target, initial_values=starts, overwrite=True, **options)
    assert "In chain 200, 'level'" in messages


def test_a_healthy_run_says_what_was_checked(target, capsys):
    tracekit.sample(two_modes, target, draws=300, warmup=200, initial_values=IN_ONE_MODE)
    messages = capsys.readouterr().err
    assert "Checked split R-hat of the log density and 4 parameters (largest 1.0" in messages
    assert "each chain against the others, step sizes, E-BFMI and divergences." in messages
    assert "Warning" not in messages


@pytest.mark.slow
def test_a_healthy_run_of_100_000_parameters_is_quiet(target, capsys):
    options = {"draws": 100, "warmup": 150, "chains": 2, "precision": "float32"}
    tracekit.sample(normals, target, (100_000,), **options)
    messages = capsys.readouterr().err
    assert "Verdict: ok. Checked split R-hat of the log density and 100,000 parameters" in messages
    assert "Warning" not in messages


def test_a_short_run_says_so_and_does_not_warn(target, capsys):
    tracekit.sample(two_modes, target, draws=50, warmup=200, initial_values=IN_TWO_MODES)
    messages = capsys.readouterr().err
    assert "too short to judge" in messages
    assert not tracekit.open(target).verdict.ok
    assert "Warning" not in messages


def test_draws_that_cannot_be_read_back_are_kept_and_reported(target):
    def fail(array, region):
        if array.role == "draws":
            raise OSError("the disk is asleep")

    messages = warnings_of(two_modes, target, initial_values=IN_ONE_MODE, sink=spy_sink(read=fail))
    assert re.search("convergence could not be checked: .*the disk is asleep", messages)
    assert tracekit.open(target).status == "complete"


def test_a_run_and_its_verdict_load_neither_pandas_nor_xarray(target):
    """Importing them would add some 50 MiB to every run."""
    code = """
        import json, sys
        from test_verdict import IN_TWO_MODES, two_modes, warnings_of
        assert "In chain 2" in warnings_of(two_modes, sys.argv[1], initial_values=IN_TWO_MODES)
        print(json.dumps(list(sys.modules)))
    """
    assert not {"pandas", "xarray"} & set(python(code, target))
