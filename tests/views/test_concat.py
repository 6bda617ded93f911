"""`tracekit.concat` joins only what belongs together, and says what it leaves out."""

import collections
import functools

import numpy as np
import pytest

import tracekit
from support import add_group, snapshot, spy_sink
from tracekit.trace import view_of

pytestmark = pytest.mark.filterwarnings("error::tracekit.TracekitWarning")


def test_chains_are_numbered_from_0_and_the_data_are_kept(make):
    first, second = make(), make(chains=3)
    joined = tracekit.concat([first, view_of(second).source.target.location, make(chains=1)])
    assert joined.posterior["chain"].values.tolist() == list(range(6))
    np.testing.assert_array_equal(joined.posterior["x"][2:5], second.posterior["x"])
    assert joined.observed_data["y"].values.tolist() == [1, 2]
    assert repr(joined).count(".zarr") == 3


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"nu": np.zeros((2, 12))}, "only one of them has 'nu' in posterior"),
        (
            {"mu": np.zeros((2, 12, 2))},
            r"'mu' in posterior has the dimensions \(\) and \(mu_dim_0=2",
        ),
        ({"mu": np.zeros((2, 12), "f4")}, "'mu' is float64 in one and float32 in the other"),
        ({"labels": "acb"}, "the labels of 'k' in posterior differ"),
        ({"data": (1.0, 2.000001)}, "the data in 'y' differ"),
        ({"data": (1.0,)}, "'y' in observed_data has the dimensions"),
    ],
)
def test_a_difference_is_refused_by_name(make, other, message):
    with pytest.raises(tracekit.InputError, match=f"Traces 0 and 2 cannot be joined: .*{message}"):
        tracekit.concat([make(), make(), make(**other)])


@pytest.mark.parametrize("traces", [[], "run.zarr", 3])
def test_it_takes_a_list(traces):
    with pytest.raises(tracekit.InputError, match="takes a list"):
        tracekit.concat(traces)


def test_runs_with_one_seed_are_refused(make):
    with pytest.raises(tracekit.InputError, match=r"Chains 0 and 4 .* a seed of its own"):
        tracekit.concat([tracekit.concat([make(seed=7), make()]), make(seed=7)])


def test_joining_in_a_loop_reads_each_trace_a_few_times_and_does_not_nest(make):
    reads = collections.Counter()
    sink = spy_sink(read=lambda array, _: reads.update([array.name]))
    parts = [tracekit.open(view_of(make()).source.target.location, sink) for _ in range(30)]
    joined = functools.reduce(lambda so_far, part: tracekit.concat([so_far, part]), parts)
    assert reads["mu"] <= 2 * len(parts)
    assert len(view_of(joined).source.parents) == len(parts)
    expected = np.concatenate([part.posterior["x"] for part in parts])
    np.testing.assert_array_equal(joined.posterior["x"][::-7], expected[::-7])


def test_a_longer_run_is_shown_in_part_but_kept_whole(make, tmp_path):
    with pytest.warns(tracekit.TracekitWarning, match="only the first 12 of each chain"):
        joined = tracekit.concat([make(), longer := make(draws=20)])
    copy = tracekit.convert(joined, tmp_path / "copy.nc", progress=False)
    assert (joined.draws, copy.chain_draws) == (12, (12, 12, 20, 20))
    np.testing.assert_array_equal(copy.select_chains([2, 3]).posterior["x"], longer.posterior["x"])


def test_a_group_that_only_one_has_is_left_out_with_a_warning(make):
    add_group(first := make(), "predictions", [{"y": np.zeros(12)}] * 2)
    with pytest.warns(tracekit.TracekitWarning, match="leaves out 'predictions'"):
        joined = tracekit.concat([view_of(first).source.target.location, make()])
    assert joined.groups == ("posterior", "observed_data")


def test_no_part_is_ever_overwritten(make, tmp_path):
    joined = tracekit.concat([make(), second := make()])
    before, location = snapshot(tmp_path), view_of(second).source.target.location
    with pytest.raises(tracekit.InputError, match="is the source"):
        tracekit.convert(joined, location, overwrite=True)
    with pytest.raises(tracekit.InputError, match="a folder or a trace"):
        tracekit.export(joined, f"{location}/draws.csv")
    assert snapshot(tmp_path) == before


def test_a_warning_names_a_chain_by_its_new_number(make):
    far = np.random.default_rng(99).normal([[0], [9]], size=(2, 200))
    joined = tracekit.concat([make(draws=200), make(draws=200, mu=far)])
    with pytest.warns(tracekit.TracekitWarning, match="hain 3"):
        tracekit.summary(joined)
    assert tracekit.summary(joined.select_chains([0, 1, 2]))["r_hat"].max() < 1.02
