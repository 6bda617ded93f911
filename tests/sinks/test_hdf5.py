import io
import os
import re
import subprocess
import sys

import h5py
import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import tracekit
from support import assert_holds_its_draws, draws, python, schema, snapshot, write
from tracekit import Variable
from tracekit_conformance.driver import ModelledSink
from tracekit_conformance.harness import Harness
from tracekit_hdf5.paged import PagedFile


@pytest.fixture
def target(tmp_path):
    return tmp_path / "run.nc"


@pytest.fixture
def varied(target):
    """Chains of 5 and 3 draws, of every kind of value that netCDF is awkward about."""
    rng = np.random.default_rng(0)
    kinds = {"flag": bool, "half": "f2", "wave": "c8", "count": "u8", "a/b": "f8"}
    variables = [Variable(name, (2, 3), kind, ("town", "day")) for name, kind in kinds.items()]
    variables += [Variable("none", (0,)), Variable("y", value=1.5)]
    coords = {"town": ["Łódź", "東京"], "day": pd.date_range("2024-02-28", periods=3)}
    plan = tracekit.Schema(chains=2, draws=9, variables=variables, coords=coords, attrs={"a": "b"})
    with tracekit.TraceWriter(target, plan) as writer:
        for chain, size in enumerate((5, 3)):
            values = {v.name: (3 * rng.random((size, *v.shape))).astype(v.dtype) for v in variables}
            del values["y"]
            writer.append(posterior=values, chain=chain)
    return writer.finalize()


@pytest.mark.parametrize(
    "options", [{"engine": "h5netcdf"}, {"engine": "netcdf4", "auto_complex": True}]
)
def test_both_netcdf_libraries_see_the_draws_that_every_chain_has(target, varied, options):
    with xr.open_datatree(target, **options) as plain:
        assert not plain.variables
        assert set(plain.children) == {*varied.groups, "tracekit_ahead"}
        assert plain.attrs["a"] == "b"
        for group, expected in varied.to_datatree().children.items():
            xr.testing.assert_equal(plain[group].to_dataset(), expected.to_dataset())
        assert plain["posterior"]["flag"].dtype == bool
    assert varied.chain_draws == (5, 3)


def test_arviz_opens_the_file(target):
    import arviz

    write(target)
    assert arviz.from_netcdf(str(target)).posterior["x"].shape == (2, 20, 3)


def test_other_programs_read_it_while_it_is_written_and_hold_it_open(target):
    holding = f"""
import h5py, netCDF4, h5netcdf
files = [kind({str(target)!r}, "r") for kind in (h5py.File, netCDF4.Dataset, h5netcdf.File)]
print([float(file["sample_stats/lp"][0, 4]) for file in files], flush=True)
input()
"""
    with tracekit.TraceWriter(target, schema(1, 20)) as writer:
        writer.append(**draws(0, 0, 5))
        writer.flush()
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-c", holding], **pipes) as reader:
            assert reader.stdout.readline() == "[4.0, 4.0, 4.0]\n"
            writer.append(**draws(0, 5, 15))
            trace = writer.finalize()
            reader.communicate("\n")
    assert trace.draws == 15
    assert_holds_its_draws(trace)
    assert os.listdir(target.parent) == [target.name]


@pytest.mark.parametrize("every", [9, pytest.param(1, marks=pytest.mark.slow)])
def test_every_prefix_of_the_writes_opens_in_other_readers_too(tmp_path, monkeypatch, every):
    """The file is copied before, and half-way through, each write and rename that reaches it."""
    path = tmp_path / "run.nc"
    model = ModelledSink(Harness("hdf5", str(tmp_path), location=str(path)), compact=True)
    model.create()
    states, pwrite, replace = [], os.pwrite, os.replace

    def note():
        if not states or states[-1][0] != path.read_bytes():
            states.append((path.read_bytes(), sum(model.committed.manifest.counts["posterior"])))

    def torn(descriptor, data, offset):
        note()
        # The system writes a page whole or not at all, and a checksum lies within one.
        return pwrite(descriptor, data[: max(len(data) // 2, 8)], offset)

    monkeypatch.setattr(os, "pwrite", torn)
    monkeypatch.setattr(os, "replace", lambda *paths: (note(), replace(*paths), note()))

    def finalize():
        model.commit(final=True)
        model.reopen()

    steps = [
        *(lambda: model.append(0, 7), lambda: model.append(1, 3), lambda: model.append(0, 2)),
        *(lambda: model.resize(25), lambda: model.append(0, 9), lambda: model.add_group("extra")),
        *(lambda: model.resize(19), finalize, lambda: model.append(1, 16), finalize),
    ]
    for step in steps:
        step()
        model.commit()
    note()
    model.close()
    monkeypatch.undo()
    assert len(states) > 100
    for number, (content, promised) in enumerate(states[::every]):
        (crashed := tmp_path / f"{number}.h5").write_bytes(content)
        with Harness("hdf5", str(tmp_path), location=str(crashed)).open() as trace:
            assert sum(trace.chain_draws) >= promised
            for chain, count in enumerate(trace.chain_draws):
                found = trace.select_chains([chain]).posterior["x"].values[0]
                assert np.array_equal(found, model.values["posterior/x"][chain, :count])
        for reader in (h5py.File, netCDF4.Dataset):
            with reader(crashed, "r") as file:
                shown = file["posterior/x"][:]
                assert np.array_equal(shown, model.values["posterior/x"][:, : shown.shape[1]])
        crashed.unlink()


@pytest.mark.parametrize("kind", ["text", "hdf5", "folder"])
def test_what_is_not_a_trace_is_neither_read_nor_replaced(target, kind):
    if kind == "hdf5":
        xr.Dataset({"a": 1}).to_netcdf(target, engine="h5netcdf")
    else:
        (target.mkdir if kind == "folder" else lambda: target.write_text("thesis"))()
    before = snapshot(target.parent)
    for call in (lambda: write(target, overwrite=True), lambda: tracekit.open(target)):
        with pytest.raises(tracekit.TargetError, match=r"not a (tracekit )?trace"):
            call()
    assert snapshot(target.parent) == before


def test_a_file_that_is_cut_short_is_refused(target):
    write(target)
    os.truncate(target, target.stat().st_size // 2)
    with pytest.raises(tracekit.FormatError, match="cut short"):
        tracekit.open(target)


def test_compression_is_refused_with_the_reason(target):
    with pytest.raises(tracekit.InputError, match="cannot compress"):
        write(target, sink_options={"compression": "gzip"})
    assert not list(target.parent.iterdir())


def test_writing_and_reading_import_no_other_backend(target):
    code = """
        import json, sys
        from support import write
        write(sys.argv[1]).posterior.load()
        print(json.dumps(list(sys.modules)))
    """
    assert not {"zarr", "tensorstore", "jax"} & set(python(code, target))


def test_a_damaged_continuation_of_the_root_is_an_error_that_says_so(target):
    write(target)
    data = bytearray(target.read_bytes())
    for found in re.finditer(b"OCHK", bytes(data)):  # where HDF5 continues an object's header
        data[found.end()] ^= 1
    target.write_bytes(data)
    with pytest.raises(tracekit.TargetError, match="is damaged, or"):
        tracekit.TraceWriter(target, schema(), resume=True)
    assert target.read_bytes() == data


@given(
    st.lists(st.tuples(st.booleans(), st.integers(0, 700_000), st.integers(1, 600_000)), max_size=6)
)
def test_a_paged_file_reads_and_stores_what_a_plain_one_does(tmp_path_factory, steps):
    plain, path = io.BytesIO(b"old" * 20_000), tmp_path_factory.getbasetemp() / "paged"
    path.write_bytes(plain.getvalue())
    with PagedFile(path) as paged:
        for writes, position, size in steps:
            data = np.random.default_rng(size).bytes(size)
            assert paged.seek(position) == plain.seek(position)
            if writes:
                assert paged.write(data) == plain.write(data)
            elif size % 3 == 0 and position < len(plain.getvalue()):
                assert paged.truncate() == plain.truncate()
            else:
                assert paged.read(size) == plain.read(size)
        assert paged.seek(0, os.SEEK_END) == plain.seek(0, os.SEEK_END)
    assert path.read_bytes() == plain.getvalue()


@pytest.mark.parametrize("limit", [700_000, 1_500_000])
def test_a_disk_that_fills_up_amid_many_labels_is_an_error_and_no_crash(target, limit):
    code = """
        import json, resource, sys, tracekit

        labels = [f"label {i}" for i in range(60_000)]
        x = tracekit.Variable("x", (len(labels),), "bool", ["k"])
        schema = tracekit.Schema(chains=1, draws=1, variables=[x], coords={"k": labels})
        import tracekit_hdf5.sink as module
        append = module.HDF5Sink.append

        def append_to_a_full_disk(sink, block):
            resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[2]),) * 2)
            append(sink, block)

        module.HDF5Sink.append = append_to_a_full_disk
        try:
            tracekit.TraceWriter(sys.argv[1], schema)
        except tracekit.SinkError as error:
            print(json.dumps(str(error)))
    """
    assert "File too large" in python(code, target, limit)
    assert not list(target.parent.iterdir())
