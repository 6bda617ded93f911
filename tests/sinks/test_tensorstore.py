"""The two sinks that share one Zarr layout."""

import contextlib
import json

import pytest
import xarray as xr

import tracekit
from support import assert_holds_its_draws, python, snapshot, write
from tracekit_conformance.driver import ModelledSink
from tracekit_conformance.harness import Harness

PAIRS = [("zarr", "tensorstore"), ("tensorstore", "zarr")]


def test_it_writes_and_reads_without_zarr_python(target):
    code = """
        import json, sys
        sys.modules["zarr"] = None
        import tracekit
        from support import draws, schema

        plan = schema(1, 4, coords={"k": ["a", "é", ""]})
        with tracekit.TraceWriter(sys.argv[1], plan, "tensorstore") as writer:
            writer.append(**draws(0, 0, 4))
        print(json.dumps(writer.finalize().posterior["x"].sel(k="a").values.tolist()))
    """
    assert python(code, target) == [[0, 1, 2, 3]]
    assert xr.open_zarr(target, group="posterior")["k"].values.tolist() == ["a", "é", ""]


@pytest.mark.parametrize("options", [{}, {"compression": "zstd"}])
@pytest.mark.parametrize(("first", "second"), PAIRS)
def test_either_continues_the_others_store(tmp_path, first, second, options):
    harness = Harness(first, str(tmp_path), sink_options=options)
    harness.use_new_location()
    with contextlib.closing(ModelledSink(harness)) as model:
        model.create()
        for name in (second, first, second):
            model.append(0, 5)
            model.append(1, 3)
            harness.info = tracekit.sinks()[name].info
            model.commit(final=True)
            model.check()
            model.reopen(model.draws + 7)
        assert model.counts == {"posterior": [15, 9]}


@pytest.mark.parametrize("compression", ["zstd", "gzip"])
@pytest.mark.parametrize(("first", "second"), PAIRS)
def test_compression_shrinks_a_store_that_any_reader_opens(tmp_path, first, second, compression):
    sizes = []
    for options in ({}, {"compression": compression, "level": 5}):
        target = tmp_path / f"{len(options)}.zarr"
        write(target, 100, 512, sink=first, sink_options=options)
        sizes.append(sum(map(len, snapshot(target).values())))
    assert sizes[1] < 0.7 * sizes[0]
    assert compression in json.dumps(json.loads((target / "posterior/x/zarr.json").read_text()))
    trace = tracekit.open(target, second)
    assert_holds_its_draws(trace, 512)
    xr.testing.assert_equal(xr.open_zarr(target, group="posterior"), trace.posterior)


@pytest.mark.parametrize(
    "options", [{"compression": "lzma"}, {"level": 3}, {"compression": "gzip", "level": 12}, {1: 2}]
)
def test_bad_options_are_refused(target, options):
    with pytest.raises(tracekit.InputError, match="compression"):
        write(target, sink_options=options)
    assert not target.exists()


@pytest.mark.parametrize(("first", "second"), PAIRS)
def test_each_respects_the_others_lock(target, first, second):
    writing = tracekit.sinks()[first].info.open(tracekit.Target(str(target)), True)
    with contextlib.closing(writing), pytest.raises(tracekit.TargetError, match="Another writer"):
        write(target, sink=second, overwrite=True)
