"""Chains that advance together share shards, in a writer and in a copy."""

import itertools
import types
import warnings

import numpy as np
import pytest
import xarray as xr

import tracekit
from support import SINKS, assert_holds_its_draws, draws, kill, python, schema, spy_sink
from tracekit import InputError, Schema, TracekitWarning, TraceWriter, Variable
from tracekit.budget import KIB, MIB, Budget
from tracekit.format.arrays import shard_count
from tracekit.format.chunks import WritePattern, plan_lockstep_writes, plan_writes
from tracekit.format.layout import lay_out
from tracekit.trace import view_of
from tracekit.write.destination import Destination
from tracekit.write.walk import merge_small_shards, plan_walk

LARGE = [(64, 20, 1000, 1000), (4, 200, 500, 10_000), (4096, 10, 10, 1000)]


def many_variables(chains, variables, values, draws):
    declared = [Variable(f"v{i}", values) for i in range(variables)]
    return Schema(chains=chains, draws=draws, variables=declared)


def planned_layout(declared, lockstep):
    if lockstep:
        return lay_out(declared, plan_lockstep_writes(declared, 64 * MIB)).layout
    return lay_out(declared, plan_writes(declared, 64 * MIB, WritePattern(declared.chains))).layout


def average_file(layout):
    """Each array also has a file of metadata."""
    files = sum(shard_count(array) + 1 for array in layout.arrays)
    return sum(array.nbytes for array in layout.arrays) / files


def shards_in(folder):
    return sum(1 for _ in folder.rglob("c.*"))


def planned_shards(trace):
    (store,) = view_of(trace).source.stores
    return sum(map(shard_count, store.manifest.layout.arrays))


def together(chains, start, stop, width=3):
    """Arguments for `append` that hold the same draws of several chains."""
    each = [draws(chain, start, stop, width) for chain in chains]
    return {
        "posterior": {"x": np.stack([one["posterior"]["x"] for one in each])},
        "sample_stats": {"lp": np.stack([one["sample_stats"]["lp"] for one in each])},
    }


@pytest.mark.parametrize("sizes", LARGE)
def test_the_average_file_is_large_with_lockstep_or_after_convert(sizes):
    apart, shared = (planned_layout(many_variables(*sizes), flag) for flag in (False, True))
    assert average_file(apart) < 32 * KIB
    assert average_file(shared) >= 256 * KIB
    source = types.SimpleNamespace(reading_bytes=lambda array: 0)
    for layout in (apart, shared):
        copy = merge_small_shards(plan_walk(source, layout, Budget(256 * MIB))).copy
        assert average_file(copy) >= 256 * KIB


@pytest.mark.parametrize(
    "sizes",
    [(64, 2, 1000, 10), (4096, 2, 10, 30), pytest.param((4, 200, 500, 34), marks=pytest.mark.slow)],
)
def test_the_files_are_as_planned_and_each_is_written_once(target, sizes):
    chains, _, values, count = sizes
    declared, written = many_variables(*sizes), []
    sink = spy_sink(append=lambda block: written.extend(piece.region for piece in block))
    block = dict.fromkeys((v.name for v in declared.variables), np.ones((chains, 2, values)))
    with TraceWriter(target, declared, sink, lockstep=True) as writer:
        for _ in range(0, count, 2):
            writer.append(posterior=block)
    planned = sum(map(shard_count, planned_layout(declared, lockstep=True).arrays))
    assert shards_in(target) == len(written) == planned


@pytest.mark.slow
def test_a_row_that_fills_the_queue_stays_within_the_budget(target):
    growth = python(
        """
        import sys, memory, numpy as np, tracekit

        variables = [tracekit.Variable(f"v{i}", 500) for i in range(200)]
        block = {variable.name: np.ones((4, 1, 500)) for variable in variables}
        peaks = []
        for draws in (1, 51):
            schema = tracekit.Schema(chains=4, draws=draws, variables=variables)
            with tracekit.TraceWriter(sys.argv[1], schema, overwrite=True, lockstep=True) as writer:
                for _ in range(draws):
                    writer.append(posterior=block)
            peaks.append(memory.peak())
        print(peaks[1] - peaks[0])
        """,
        target,
    )
    assert growth <= 64


@pytest.mark.parametrize("lockstep", [True, False])
def test_a_killed_writer_resumes_with_or_without_lockstep(store, sink, lockstep):
    declared, chains = schema(4, 30, 2000, warmup=2), range(4)
    writer = TraceWriter(store, declared, sink, "4MiB", lockstep=True)
    writer.append(**together(chains, -2, 0, 2000), warmup=True)
    writer.append(**together(chains, 0, 7, 2000))
    writer.flush(state=7)
    writer.append(**together(chains, 100, 115, 2000))
    kill(writer)
    with TraceWriter(store, declared, sink, "4MiB", resume=True, lockstep=lockstep) as writer:
        assert (writer.state, writer.chain_draws, writer.chain_warmup) == (7, (7,) * 4, (2,) * 4)
        if lockstep:
            writer.append(**together(chains, 7, 30, 2000))
        else:
            for chain in chains:
                writer.append(**draws(chain, 7, 30, 2000))
    trace = tracekit.verify(store, sink, progress=False)
    drawn = view_of(trace).manifest.sampled_arrays()
    assert (trace.status, {array.shards[0] for array in drawn}) == ("complete", {4})
    assert_holds_its_draws(trace, 2000)


def test_an_append_of_only_some_chains_is_refused(target):
    with TraceWriter(target, schema(3), lockstep=True) as writer:
        for some in (draws(0, 0, 2), {**together(range(2), 0, 2), "chain": range(2)}):
            with pytest.raises(InputError, match="each append needs all the chains"):
                writer.append(**some)
        writer.append(**together(range(3), 0, 2), chain=range(3))
    assert writer.finalize().chain_draws == (2, 2, 2)


def test_without_lockstep_an_append_may_have_a_range_of_chains(target):
    with TraceWriter(target, schema(4)) as writer:
        writer.append(**together(range(1, 3), 0, 5), chain=range(1, 3))
        writer.append(**together(range(3, 4), 0, 2), chain=range(3, 4))
        for wrong in (range(0), range(3, 5), range(0, 4, 2), range(-2, 0)):
            with pytest.raises(InputError, match="consecutive chains"):
                writer.append(**together(range(2), 5, 6), chain=wrong)
    assert writer.finalize().chain_draws == (0, 5, 5, 2)
    assert_holds_its_draws(writer.finalize())


@pytest.mark.parametrize("chains", [range(12), [7, 2, 5]])
def test_convert_merges_small_shards(tmp_path, sink, chains, monkeypatch):
    monkeypatch.setattr("tracekit.write.walk._FEW_SHARDS", 20)
    source = tmp_path / f"source{SINKS[sink]}"
    with TraceWriter(source, schema(12, 12, 1000), sink, "2MiB") as writer:
        writer.append(**together(range(12), 0, 5, 1000))
        writer.append(**draws(5, 5, 8, 1000))
    view = tracekit.open(source, sink).select_chains(list(chains))
    copy = tracekit.convert(view, tmp_path / f"copy{SINKS[sink]}", sink, progress=False)
    assert planned_shards(copy) < 10 < 100 < planned_shards(view)
    assert copy.chain_draws == view.chain_draws
    xr.testing.assert_identical(copy.to_datatree(), view.to_datatree())
    ahead = copy.select_chains([list(chains).index(5)]).posterior["x"][0]
    np.testing.assert_array_equal(ahead, draws(5, 0, 8, 1000)["posterior"]["x"])


@pytest.mark.parametrize(
    ("sizes", "lockstep", "message"),
    [
        (LARGE[2], False, r"8,192,\d+ files of about 400 B each.*pass lockstep=True.*\.nc"),
        (LARGE[1], True, r"118,\d+ files of about 26\d KiB each.*raise memory_budget"),
    ],
)
def test_very_many_files_are_warned_of_before_any_is_written(
    target, sizes, lockstep, message, monkeypatch
):
    monkeypatch.setattr(Destination, "check_room", lambda *_, **__: None)  # as on a large disk
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with pytest.raises(TracekitWarning, match=message):
            TraceWriter(target, many_variables(*sizes), lockstep=lockstep)
    assert not target.exists()


def test_only_a_sink_with_a_file_for_each_shard_is_warned_of(store, sink, monkeypatch, recwarn):
    monkeypatch.setattr("tracekit.write.destination.MANY_FILES", 5)
    with TraceWriter(store, schema(), sink) as writer:
        writer.append(**together(range(2), 0, 20))
    tracekit.convert(store, store.with_stem("copy"), sink, progress=False)
    warned = [each for each in recwarn if "files of about" in str(each.message)]
    assert len(warned) == (0 if sink == "hdf5" else 2)


def test_chunks_of_one_parameter_hold_the_right_values_however_the_draws_arrive(store, sink):
    values = np.random.default_rng(0).random((256, 70, 2, 3))
    plan = Schema(chains=256, draws=70, variables=[Variable("x", (2, 3))])
    with TraceWriter(store, plan, sink, "8MiB", lockstep=True) as writer:
        for start, stop in itertools.pairwise([0, 10, 11, 12, 42, 45, 70]):
            writer.append(posterior={"x": values[:, start:stop]})
            if stop in (11, 42):
                writer.flush()
    trace = tracekit.verify(store, sink, progress=False)
    (array,) = view_of(trace).manifest.sampled_arrays()
    assert (array.chunks[0], *array.chunks[2:]) == (256, 1, 1)
    np.testing.assert_array_equal(trace.posterior["x"], values)
