import copy
import pickle

import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import tracekit
from support import draws, schema, spy_sink, write
from tracekit.trace import view_of

WIDTH = 20_000


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """Several shards along both the draws and the parameters."""
    target = tmp_path_factory.mktemp("trace") / "run.zarr"
    write(target, 24, WIDTH, chains=3, warmup=6, memory_budget="8MiB")
    values = np.stack([draws(chain, -6, 24, WIDTH)["posterior"]["x"] for chain in range(3)])
    return target, values


def indexers(size):
    position = st.integers(-size, size - 1)
    return st.one_of(position, st.slices(size), st.lists(position, min_size=1, max_size=5))


@given(chain=indexers(3), draw=indexers(17), k=indexers(WIDTH))
def test_lazy_indexing_equals_indexing_in_memory(stored, chain, draw, k):
    target, values = stored
    # Saved warmup and the first draws, joined: the most roundabout view that there is.
    lazy = tracekit.open(target).split_warmup(11).warmup_posterior["x"].variable
    eager = xr.Variable(lazy.dims, values[:, :17])
    picks = {"chain": chain, "draw": draw, "k": k}
    np.testing.assert_array_equal(lazy.isel(picks).values, eager.isel(picks).values, strict=True)


def test_views_read_no_draws_and_a_series_reads_little(stored):
    target, values = stored
    reads = []
    trace = tracekit.open(target, spy_sink(read=lambda array, region: reads.append(region)))
    tree = trace.split_warmup(5).select_chains([2, 0]).to_datatree()
    repr(tree)
    assert reads == []
    series = tree["posterior"]["x"].isel(k=[0, -1]).values
    np.testing.assert_array_equal(series, values[[2, 0], 11:][..., [0, -1]])
    # A checksum covers a whole chunk, so the first and the last chunk of the two chains are read.
    width = view_of(trace).variables("posterior")["x"].chunks[2]
    assert {region[0].start for region in reads} == {0, 2}
    assert {region[2].start for region in reads} == {0, (values.shape[2] - 1) // width * width}
    assert all(region[2].stop - region[2].start <= width < values.shape[2] / 2 for region in reads)


def test_split_warmup_is_a_view(target):
    trace = write(target)
    view = trace.split_warmup(3).split_warmup(4)
    assert (view.draws, trace.draws, "warmup_posterior" in trace) == (13, 20, False)
    assert view.sample_stats["lp"][0].values.tolist() == list(range(7, 20))
    assert view.warmup_sample_stats["lp"][0].values.tolist() == list(range(7))
    assert view.posterior["draw"].values.tolist() == list(range(13))
    assert trace.split_warmup(0).groups == trace.groups
    assert trace.split_warmup(20).posterior["x"].values.shape == (2, 0, 3)
    for n in (-1, 21, 1.5):
        with pytest.raises(tracekit.InputError, match="from 0 to 20"):
            trace.split_warmup(n)


def test_chains_that_ran_ahead_can_be_selected(target):
    with tracekit.TraceWriter(target, schema(3, coords={"chain": list("abc")})) as writer:
        writer.append(**draws(0, 0, 20))
        writer.append(**draws(2, 0, 8))
    trace = tracekit.open(target)
    assert (trace.draws, trace.chain_draws) == (0, (20, 0, 8))
    view = trace.select_chains([0, 2])
    assert view.posterior["chain"].values.tolist() == ["a", "c"]
    assert view.sample_stats["lp"].values[:, -1].tolist() == [7, 2e6 + 7]
    for chains in ([], [0, 0], [3]):
        with pytest.raises(tracekit.InputError):
            trace.select_chains(chains)


def test_a_missing_group_says_what_to_do(target):
    trace = write(target)
    with pytest.raises(KeyError, match="save_warmup=True"):
        trace["warmup_posterior"]
    with pytest.raises(tracekit.TracekitError, match="Did you mean 'posterior'"):
        _ = trace.posterio
    assert not hasattr(trace, "prior")


def test_lazy_data_survives_closing_copying_and_pickling(target):
    with write(target) as trace:
        posterior = trace.posterior
        expected = posterior["x"].values
    for twin in (posterior, copy.deepcopy(posterior), pickle.loads(pickle.dumps(trace)).posterior):
        np.testing.assert_array_equal(twin["x"].values, expected)
