import itertools

import pytest

import tracekit
from fake_sampler import Fake
from support import assert_same_bits
from tracekit.trace import view_of

UNTIL = {"until": {"ess": 350, "r_hat": 1.02}, "draws": 5000}


def run(target, fake=None, **options):
    return tracekit.sample(fake or Fake(), target, warmup=20, chains=2, progress=False, **options)


@pytest.fixture(scope="module")
def converged(tmp_path_factory):
    return run(tmp_path_factory.mktemp("until") / "run.zarr", **UNTIL)


def meets(table):
    return table[["ess_bulk", "ess_tail"]].min(axis=None) >= 350 and table["r_hat"].max() <= 1.02


def test_it_ends_at_the_first_check_that_meets_the_targets(converged, tmp_path):
    checks = [100, 150, 200, 300, 400, 600, 800]
    assert (converged.status, converged.reason) == ("complete", "converged")
    assert converged.draws in checks[1:]
    assert meets(tracekit.summary(converged))
    before = run(tmp_path / "short.zarr", draws=checks[checks.index(converged.draws) - 1])
    assert not meets(tracekit.summary(before))
    assert_same_bits(before.posterior, converged.posterior.isel(draw=slice(before.draws)))
    again = run(view_of(converged).source.target.location, resume=True, **UNTIL)
    assert view_of(again).manifest == view_of(converged).manifest


def test_the_end_depends_on_neither_the_budget_nor_interruptions(converged, tmp_path):
    options = {"memory_budget": "16MiB", "chain_method": "sequential", "resume": True, **UNTIL}
    with pytest.warns(tracekit.TracekitWarning, match="Stopped by callback"):
        first = run(tmp_path / "run.nc", callback=lambda trace: trace.draws >= 100, **options)
    assert (first.status, first.reason, first.draws) == ("stopped", "callback", 100)
    assert_same_bits(run(tmp_path / "run.nc", **options).posterior, converged.posterior)


@pytest.mark.filterwarnings("ignore:The chains have not converged")
def test_chains_in_two_modes_reach_the_cap_and_are_marked(target):
    with pytest.warns(tracekit.TracekitWarning, match="unconverged: 'x' has R-hat 1.8"):
        trace = run(target, Fake(means=(-30, 30)), until={"ess": 100}, draws=250)
    assert (trace.status, trace.reason, trace.draws) == ("complete", "unconverged", 250)


def test_a_callback_sees_each_commit_also_of_a_staged_file(s3):
    seen = []

    def callback(trace):
        seen.append((trace.status, trace.draws, trace.posterior["x"].values[..., 0].size))
        return trace.posterior  # truthy, but not True

    trace = run(f"{s3.prefix}/run.nc", storage_options=s3.options, callback=callback, **UNTIL)
    assert seen[:2] == [("running", 100, 200), ("running", 150, 300)]
    assert seen[-1] == ("complete", trace.draws, 2 * trace.draws)
    assert all(a[1] <= b[1] for a, b in itertools.pairwise(seen))


def test_an_error_in_a_callback_is_raised_as_it_is_and_costs_no_draw(target):
    with pytest.raises(ZeroDivisionError):
        run(target, callback=lambda _: 1 / 0, **UNTIL)
    assert (tracekit.open(target).status, tracekit.open(target).draws) == ("failed", 100)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"until": 400}, "must be a dict"),
        ({"until": {"ESS": 400}}, "Did you mean 'ess'"),
        ({"until": {"r_hat": 0.01}}, "above 1"),
        ({"until": {"var_names": "xx"}}, "Did you mean 'x'"),
        ({"until": {}, "draws": 10**7}, "checking for convergence"),
        ({"callback": 3}, "must be a function"),
    ],
)
def test_a_mistake_is_refused_before_warmup(target, options, message):
    with pytest.raises(tracekit.InputError, match=message):
        run(target, **options)
    assert not target.exists()
