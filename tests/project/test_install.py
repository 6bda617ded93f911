"""The project as a user gets it: installed somewhere else, with only what it declares."""

import os
import re
import shutil
import subprocess
import sys
import zipfile

import pandas as pd
import pytest

import tracekit
from support import ROOT, blocks_of, write_adapter_files

pytestmark = pytest.mark.slow


def run(*command, cwd):
    environment = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "VIRTUAL_ENV")}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as one commit, so that what is not committed yet is tested too."""
    copy = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "-zco", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    run("git", "init", "-q", cwd=copy)
    run("git", "add", ".", cwd=copy)
    author = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    run("git", *author, "-c", "commit.gpgsign=false", "commit", "-qm", "Copy", cwd=copy)
    return copy


@pytest.fixture(scope="module")
def scripts(tmp_path_factory):
    """The bin folder of a clean environment."""
    folder = tmp_path_factory.mktemp("env")
    run(sys.executable, "-m", "venv", ".", cwd=folder)
    if uv := shutil.which("uv"):  # only what the project declares, but sooner than pip would
        needs = ("-r", ROOT / "pyproject.toml", "matplotlib")
        run(
            uv, "pip", "install", "-q", "--compile-bytecode", "--python", folder, *needs, cwd=folder
        )
    return folder / "bin"


def test_the_worked_example_runs_from_a_wheel_and_a_git_url_installs_the_same(
    repository, scripts, tmp_path
):
    pip, command = scripts / "pip", scripts / "tracekit"
    run(pip, "wheel", "-q", "--no-deps", repository, cwd=tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    packages = ["", "_zarr", "_hdf5", "_tensorstore", "_conformance"]
    assert {f"tracekit{package}/py.typed" for package in packages} <= set(names)
    assert any(name.endswith("/LICENSE") for name in names)
    script = "".join(blocks_of(ROOT / "docs/example.md", "sh"))
    shutil.copytree(ROOT / "examples/pupils", tmp_path / "examples/pupils")
    run(pip, "install", "-q", wheel, "matplotlib", cwd=tmp_path)
    printed = run("sh", "-ec", f'PATH="{scripts}:$PATH"\n{script}', cwd=tmp_path)
    assert "level[4107]" in printed
    gaps = re.findall(r"weight\s+fit.zarr .*\s+pooled.zarr .* (-\d+\.\d+) ", printed)
    assert list(map(float, gaps)) == pytest.approx([-64.3, -56.4], abs=1.5)
    assert "LOO-PIT" in (tmp_path / "report.html").read_text()
    predicted = pd.read_csv(tmp_path / "predicted.csv", index_col="pupil")["sd"]
    assert predicted["P103"] > 2 * predicted[["P101", "P102"]].max()
    run(pip, "uninstall", "-qy", "tracekit-mcmc", cwd=tmp_path)
    assert not command.exists()

    run(pip, "install", "-q", f"git+{repository.as_uri()}", cwd=tmp_path)
    installed = run(pip, "show", "--files", "tracekit-mcmc", cwd=tmp_path).split()
    assert set(names) <= set(installed)
    assert "level[4107]" in run(command, "summary", "fit.zarr", cwd=tmp_path)
    run(pip, "uninstall", "-qy", "tracekit-mcmc", cwd=tmp_path)


def test_the_stan_extra_runs_the_docs_example_with_no_compiler(repository, tmp_path):
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    python, uv = tmp_path / "env/bin/python", shutil.which("uv")
    run(python, "-m", "pip", "wheel", "-q", "--no-deps", repository, cwd=tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    pip = [uv, "pip", "install", "--python", python] if uv else [python, "-m", "pip", "install"]
    run(*pip, "-q", f"{wheel}[stan]", cwd=tmp_path)
    blocks = blocks_of(ROOT / "docs/other-tools.md", "python")
    (example,) = (block for block in blocks if "StanModel" in block)
    assert "elpd" in run("env", "PATH=", python, "-c", example, cwd=tmp_path)
    assert tracekit.open(tmp_path / "rain.zarr").verdict.ok


def test_an_installed_adapter_is_found_passes_the_suite_and_takes_a_run(
    repository, scripts, tmp_path
):
    """Follow docs/adapters.md to the letter, and then install the first release's adapter."""
    pip, command = scripts / "pip", scripts / "tracekit"
    (tmp_path / "examples").symlink_to(repository / "examples")
    write_adapter_files(tmp_path)
    run(pip, "install", "-q", repository, "pytest", cwd=tmp_path)
    script = "".join(blocks_of(ROOT / "docs/adapters.md", "sh"))
    printed = run("sh", "-ec", f'PATH="{scripts}:$PATH"\n{script}', cwd=tmp_path)
    assert "A folder with a file for each chunk" in printed
    assert "Shown: correctness, memory, kills, power cuts, concurrency.\n" in printed

    run(pip, "install", "-q", repository / "examples/sqlite_sink", cwd=tmp_path)
    assert "tracekit-sqlite" in run(command, "sinks", cwd=tmp_path)
    run(command, "sample", "examples/eight_schools.py", "schools.sqlite", cwd=tmp_path)
    for trace in ("schools.chunks", "schools.sqlite"):
        assert "No damage found in 4,000 draws" in run(command, "verify", trace, cwd=tmp_path)
    shutil.copy(repository / "examples/sqlite_sink/test_sqlite_sink.py", tmp_path)
    tests = "test_chunks.py", "test_sqlite_sink.py"
    assert "2 passed" in run(scripts / "pytest", *tests, "-k", "dtypes", cwd=tmp_path)
    run(
        pip, "uninstall", "-qy", "tracekit-mcmc", "tracekit-chunks", "tracekit-sqlite", cwd=tmp_path
    )
