"""The user's data go to the trace and nowhere else, and an output replaces nothing but its like."""

import fcntl
import os
import stat
import sys

import numpy as np
import pytest

import tracekit
from support import python, snapshot, store_arrays, write
from tracekit.cli import main
from tracekit.sinkkit import fsync_path

MODEL = """
import numpyro
import numpyro.distributions as dist

def model(patient, n_patient, ward, n_ward, y=None):
    mu = numpyro.sample("mu", dist.Normal())
    with numpyro.plate("patient", n_patient):
        own = numpyro.sample("own", dist.Normal(mu, 1))
    with numpyro.plate("ward", n_ward):
        shift = numpyro.sample("shift", dist.Normal())
    numpyro.sample("y", dist.Normal(own[patient] + shift[ward], 1), obs=y)
"""
TABLE = "patient,ward,y\nQuillon,North,0.3\nZebedee,South,1.2\nQuillon,North,0.5\n"


@pytest.fixture(scope="module")
def fit(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fit")
    (folder / "model.py").write_text(MODEL)
    (folder / "data.csv").write_text(TABLE)
    files = [folder / "model.py", folder / "run.zarr", "--data", folder / "data.csv"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", list(sys.path))
        assert main(["sample", *map(str, files), "--draws=50", "--warmup=50", "--chains=2"]) == 0
    return folder


def stored_text(folder):
    return b"".join(snapshot(folder).values())


@pytest.mark.parametrize("ending", [".zarr", ".nc"])
def test_a_selected_copy_has_only_the_labels_of_its_variables(fit, tmp_path, ending):
    view = tracekit.open(fit / "run.zarr").select(["mu", "shift"])
    copy = tracekit.convert(view, tmp_path / f"copy{ending}", progress=False)
    assert b"Quillon" in stored_text(fit / "run.zarr")
    assert b"Quillon" not in stored_text(tmp_path)
    assert copy.posterior["ward"].values.tolist() == ["North", "South"]


def test_a_copy_without_its_labels_refuses_to_code_new_data(fit, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    view = tracekit.open(fit / "run.zarr").select("~own")
    tracekit.convert(view, copy := tmp_path / "copy.zarr", progress=False)
    assert main(["predict", str(fit / "model.py"), str(copy), f"--data={fit}/data.csv"]) == 1
    assert "use the original" in " ".join(capsys.readouterr().err.split())


def test_a_selection_drops_the_labels_of_deterministics_that_were_not_stored(tmp_path):
    unstored = [tracekit.Variable("risk", 2, dims="patient")]
    coords, variables = {"patient": ["Quillon", "Zebedee"]}, [tracekit.Variable("mu")]
    plan = tracekit.Schema(chains=1, draws=2, variables=variables, unstored=unstored, coords=coords)
    with tracekit.TraceWriter(tmp_path / "run.zarr", plan) as writer:
        writer.append(posterior={"mu": [0.0, 1.0]}, chain=0)
    tracekit.convert(writer.finalize().select("mu"), tmp_path / "shared/copy.nc", progress=False)
    assert b"Quillon" not in stored_text(tmp_path / "shared")


@pytest.mark.filterwarnings("ignore::tracekit.TracekitWarning")
def test_a_report_has_only_the_labels_of_what_it_shows(fit, tmp_path):
    page = tracekit.report(fit / "run.zarr", tmp_path / "report.html", "shift").read_text()
    assert ("North" in page, "Quillon" in page) == (True, False)


def test_an_output_replaces_no_input_and_no_file_of_another_kind(fit, tmp_path, capsys):
    (tmp_path / "link.csv").symlink_to(fit / "data.csv")
    (tmp_path / "model.html").symlink_to(fit / "model.py")
    (tmp_path / "notes").write_text("mine")
    (tmp_path / "book.csv").write_bytes(b"PK\x03\x04 a workbook")
    run, before = str(fit / "run.zarr"), snapshot(fit) | snapshot(tmp_path)
    predict = ["predict", str(fit / "model.py"), run, f"--data={fit}/data.csv"]
    for command, output, reason in (
        (predict, fit / "data.csv", "one of this command's inputs"),
        (predict, tmp_path / "link.csv", "one of this command's inputs"),
        (["report", run], fit / "model.py", "another kind"),
        (["report", run], tmp_path / "model.html", "another kind"),
        (["report", run], tmp_path / "notes", "another kind"),
        (["summary", run], tmp_path / "book.csv", "another kind"),
    ):
        assert main([*command, "-o", str(output)]) == 1
        assert reason in " ".join(capsys.readouterr().err.split())
    assert snapshot(fit) | snapshot(tmp_path) == before


@pytest.mark.filterwarnings("ignore::tracekit.TracekitWarning")
def test_a_report_replaces_an_earlier_one_of_any_name(tmp_path):
    trace = store_arrays(tmp_path / "run.zarr", {"x": np.random.default_rng(0).random((2, 9))})
    (page := tmp_path / "latest").write_text("<!DOCTYPE html> an earlier report")
    assert "earlier report" not in tracekit.report(trace, page, progress=False).read_text()


def test_a_killed_export_leaves_a_private_file_that_the_next_one_removes(tmp_path, target):
    write(target)
    (table := tmp_path / "draws.csv").touch(0o600)
    code = """
        import os, sys, tracekit
        os.fsync = lambda _: (print(0, flush=True), os._exit(0))
        tracekit.export(*sys.argv[1:])
        """
    python(code, target, table)
    (left,) = tmp_path.glob("*.partial")
    assert stat.S_IMODE(left.stat().st_mode) == 0o600
    with open(busy := tmp_path / "draws.csv.1.partial", "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        tracekit.export(target, table, progress=False)
    assert list(tmp_path.glob("*.partial")) == [busy]


def test_a_killed_hdf5_run_for_a_url_is_private_and_outlives_the_cache(tmp_path):
    code = """
        import os, sys, tracekit
        from support import draws, schema

        writer = tracekit.TraceWriter(f"local://{sys.argv[1]}/run.nc", schema(1), resume=True)
        (count,) = writer.chain_draws
        writer.append(**draws(0, count, count + 5))
        writer.flush()
        print(count, flush=True)
        os._exit(0)
        """
    home = {"HOME": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    assert [python(code, tmp_path, env=home) for _ in range(2)] == [0, 5]
    (staged,) = tmp_path.glob(".local/state/tracekit/*.nc")
    assert stat.S_IMODE(staged.stat().st_mode) == 0o600
    (tmp_path / ".cache/tracekit").mkdir(parents=True)  # where the last release staged it
    staged.rename(tmp_path / ".cache/tracekit" / staged.name)
    assert python(code, tmp_path, env=home) == 10


def test_an_s3_request_has_one_checksum(s3, monkeypatch):
    from aiobotocore.httpsession import AIOHTTPSession

    sent, send = [], AIOHTTPSession.send
    monkeypatch.setattr(AIOHTTPSession, "send", lambda self, r: sent.append(r) or send(self, r))
    for ending in (".zarr", ".nc"):
        write(f"{s3.prefix}/run{ending}", storage_options=s3.options)
    headers = {name.lower() for request in sent for name in request.headers}
    assert "content-md5" in headers
    assert not [name for name in headers if "checksum-crc" in name or "trailer" in name]


def test_on_macos_a_sync_flushes_the_drive(tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda _, command: asked.append(command))
    fsync_path(tmp_path)
    assert asked == [51]


def test_on_windows_the_import_names_wsl():
    code = """
        import json, sys
        sys.platform = "win32"
        try:
            import tracekit
        except ImportError as error:
            print(json.dumps(str(error)))
        """
    assert "WSL" in python(code)
