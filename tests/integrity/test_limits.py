"""Input past a limit gets one line that states it, and no message holds a secret."""

import copy
import http.server
import json
import os
import re
import threading
import traceback

import h5py
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tracekit
from support import ROOT, python_on_small_disk, schema, write
from tracekit import Schema, TraceWriter, Variable
from tracekit.cli import main

MODEL = str(ROOT / "examples/eight_schools.py")


def refusal(capsys, *arguments):
    assert main(list(map(str, arguments))) == 1
    (line,) = capsys.readouterr().err.splitlines()
    return line


def test_too_many_chains_or_axes_are_refused(target, capsys):
    assert "from 1 to 1048576" in refusal(capsys, "sample", MODEL, target, "--chains=1000000000")
    with pytest.raises(tracekit.InputError, match="from 1 to 1048576"):
        schema(chains=10**9)
    with pytest.raises(tracekit.InputError, match="31 axes, and at most 30"):
        Variable("x", (1,) * 31)


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ("[" * 70 + "1" + "]" * 70, "64 levels"),
        ('{"a":' * 600 + "1" + "}" * 600, "64 levels"),
        ("[" * 10**5 + "]" * 10**5, "64 levels"),
        (f"[{'9' * 400}]", "400 digits, and the limit is 308"),
        ("-" + "9" * 5000, "5,000 digits, and the limit is 308"),
    ],
    ids=range(5),
)
def test_absurd_data_are_refused(target, capsys, text, limit):
    (data := target.with_name("data.json")).write_text(f'{{"y": {text}}}')
    assert limit in refusal(capsys, "sample", MODEL, target, "--data", data)


def test_too_few_inodes_are_refused_before_anything_is_written(tmp_path):
    message, left = python_on_small_disk(
        tmp_path,
        "size=64m,nr_inodes=60",
        """
        import json, os, sys, tracekit
        from support import write

        write(f"{sys.argv[1]}/run.nc", 200, 1500, memory_budget="2MiB")
        try:
            write(f"{sys.argv[1]}/run.zarr", 200, 1500, memory_budget="2MiB")
        except tracekit.TargetError as error:
            print(json.dumps([str(error), os.listdir(sys.argv[1])]))
        """,
        tmp_path,
    )
    assert re.match(r"The trace needs \d+ files, .* has \d+ inodes free", message)
    assert left == ["run.nc"]


@pytest.fixture(scope="module")
def sampled(tmp_path_factory):
    """A trace with every entry of a manifest, and its root document."""
    target = tmp_path_factory.mktemp("sampled") / "run.zarr"

    def model():
        numpyro.sample("y", dist.Normal(numpyro.sample("x", dist.Normal())), obs=np.ones(2))

    attrs = {"when": np.datetime64("2024-02-28"), "pair": (1, b"a")}
    tracekit.sample(model, target, warmup=50, draws=20, chains=2, attrs=attrs)
    return target, json.loads((target / "zarr.json").read_text())


ABSENT = object()
ODD_VALUES = [ABSENT, None, True, -1, 0, 3, 10**12, 10**400, 0.5, "x", "draws", [], [0], ["x"], {}]


@given(st.data())
@pytest.mark.slow
def test_an_edited_manifest_works_or_is_refused_in_one_line(sampled, data):
    target, root = sampled[0], copy.deepcopy(sampled[1])
    node = manifest = json.loads(root["attributes"]["tracekit_manifest"])
    while True:
        key = data.draw(st.sampled_from(list(node if isinstance(node, dict) else range(len(node)))))
        if (
            not isinstance(node[key], dict | list)
            or not node[key]
            or not data.draw(st.integers(0, 4))
        ):
            break
        node = node[key]
    node[key] = data.draw(st.sampled_from(ODD_VALUES))
    if node[key] is ABSENT:
        del node[key]
    root["attributes"]["tracekit_manifest"] = json.dumps(manifest)
    (target / "zarr.json").write_text(json.dumps(root))
    for command in (["info"], ["info", "--json"], ["watch", "--once"], ["summary"], ["verify"]):
        assert main([*command, str(target)]) in (0, 1)


def test_what_cannot_be_opened_is_described(tmp_path, capsys):
    write(cut := tmp_path / "cut.zarr")
    os.truncate(cut / "zarr.json", 100)
    with h5py.File(other := tmp_path / "other.h5", "w") as file:
        file["weights"] = [1, 2]
    for path, found, advice in (
        (cut, "truncated or damaged: its 100 bytes", "--salvage"),
        (other, "holds 'weights'", "ArviZ, nutpie and PyMC"),
    ):
        line = refusal(capsys, "info", path)
        assert found in line
        assert advice in line


@pytest.mark.parametrize(
    ("dtype", "exact", "changed", "shown"),
    [
        ("float32", [2**24, 2**40], [2**24 + 1], "16777217 would be stored as 16777216.0"),
        ("float32", [np.inf, np.nan, 0.1, 1e-300], [1e300], "1e+300 would be stored as inf"),
        ("float64", [-(2**63)], [2**63 - 1], "9223372036854775807 would be stored as"),
        ("float16", [2048], [70_000], "70000 would be stored as inf"),
        ("complex64", [1j], [1e300j], "would be stored as"),
    ],
)
def test_a_value_that_its_dtype_changes_is_refused(target, dtype, exact, changed, shown):
    plan = Schema(chains=1, draws=9, variables=[Variable("v", dtype=dtype)])
    with TraceWriter(target, plan) as writer:
        writer.append(posterior={"v": exact}, chain=0)
        with pytest.raises(tracekit.InputError) as caught:
            writer.append(posterior={"v": changed}, chain=0)
    assert shown in str(caught.value)
    assert writer.finalize().draws == len(exact)


@pytest.mark.slow
def test_a_finished_trace_on_a_read_only_disk_can_be_resumed(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    errors = python_on_small_disk(
        disk,
        "size=16m",
        """
        import json, subprocess, sys, numpyro, numpyro.distributions as dist, tracekit
        from support import schema, write

        def run(name, draws=5):
            model = lambda: numpyro.sample("x", dist.Normal())
            options = dict(warmup=5, draws=draws, chains=1, resume=True)
            assert tracekit.sample(model, f"{sys.argv[1]}/{name}", **options).draws == draws

        def by_hand(name, draws=5):
            with tracekit.TraceWriter(f"{sys.argv[1]}/w{name}", schema(2, draws), resume=True) as w:
                w.flush(state=1)
            assert w.finalize().draws == draws

        for name in ("run.nc", "run.zarr"):
            run(name), write(f"{sys.argv[1]}/w{name}", 5)
        subprocess.run(["mount", "-o", "remount,bind,ro", sys.argv[1]], check=True)
        errors = []
        for name in ("run.nc", "run.zarr"):
            for call in (run, by_hand):
                call(name)
                try:
                    call(name, draws=6)
                except tracekit.SinkError as error:
                    errors.append(str(error))
        print(json.dumps(errors))
        """,
        disk,
    )
    assert ["Read-only file system" in error for error in errors] == [True] * 4


@pytest.fixture(scope="module")
def refusing_server():
    class Refusing(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(403, f"No access to {self.path}")

        do_HEAD = do_PUT = do_POST = do_GET

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize(
    "url",
    [
        "s3://key:SECRET@bucket/a{ending}",
        "s3://key:SECRET/and+SECRET@bucket/a{ending}",
        "http://{server}/a{ending}?token=SECRET",
        "http://{server}/a{ending}?sig=a%2FSECRET&user=me@SECRET",
        "http://me:SECRET@{server}/a{ending}",
        "simplecache::http://me:SECRET@{server}/a{ending}",
        "nosuch://me:SECRET?SECRET@{server}/a{ending}",
    ],
)
@pytest.mark.parametrize("ending", [".zarr", ".nc"])
def test_no_message_or_chained_error_holds_a_secret(
    url, ending, refusing_server, target, monkeypatch, capsys
):
    monkeypatch.setattr("tracekit.sinkkit.remote.RETRY_PAUSES", ())
    monkeypatch.setenv("XDG_STATE_HOME", str(target.parent))
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{refusing_server}")
    url, source = url.format(server=refusing_server, ending=ending), write(target)
    sink = "hdf5" if ending == ".nc" else "zarr"
    for call in (
        tracekit.open,
        tracekit.verify,
        write,
        lambda u, sink: tracekit.convert(source, u, sink),
    ):
        with pytest.raises(tracekit.TracekitError) as caught:
            call(url, sink=sink)
        error = caught.value
        while error is not None:  # even one that a traceback would leave out
            assert "SECRET" not in f"{error} {error!r}"
            error = error.__cause__ or error.__context__
    commands = ["info", url], ["info", "one", url], ["watch", "one", url]
    assert [main(command) for command in commands] == [1, 1, 2]  # the last is a usage error
    assert "SECRET" not in "".join(capsys.readouterr())


def test_a_secret_option_that_a_backend_quotes_is_removed(target):
    def open_sink(target, writable):
        raise ValueError(f"cannot log in with {target.storage_options}")

    sink = tracekit.SinkInfo(name="talkative", open=open_sink, protocol_version=1, schemes=("db",))
    options = {"headers": {"Authorization": "hunter2"}, "region": "north"}
    with pytest.raises(tracekit.SinkError, match="north") as caught:
        write("db://runs/a", sink=sink, storage_options=options)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))
