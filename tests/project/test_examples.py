"""The examples, and the code in the README and the docs, run as they stand."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import tracekit
from support import ROOT, blocks_of, environment

# api.md has only signatures, and test_install.py runs adapters.md and example.md. The other two
# pages have tests of their own below.
ELSEWHERE = {"api.md", "adapters.md", "example.md", "long-runs.md", "sinks.md"}
PAGES = [
    p for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if p.name not in ELSEWHERE
]


def run(*arguments, cwd):
    done = subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_eight_schools_runs_as_a_script(tmp_path):
    run(ROOT / "examples/eight_schools.py", cwd=tmp_path)
    posterior = tracekit.open(tmp_path / "eight_schools.zarr").posterior
    assert posterior["theta"].sel(school="A").mean() == pytest.approx(6.2, abs=0.6)


@pytest.mark.slow
def test_the_demo_stores_several_times_its_peak_memory(tmp_path):
    # Through a small process, as a child's peak starts from its parent's.
    launch = "import subprocess, sys; subprocess.run([sys.executable, sys.argv[1]], check=True)"
    printed = run("-c", launch, ROOT / "examples/demo.py", cwd=tmp_path)
    size, peak = (int(n.replace(",", "")) for n in re.findall(r"([\d,]+) MiB", printed))
    assert size > 4 * peak
    assert not list(tmp_path.iterdir())


def execute(page):
    names = {"__name__": "__main__"}
    # tests/libraries runs these.
    blocks = [block for block in blocks_of(page, "python") if "pymc_sampler(" not in block]
    exec(compile("\n".join(blocks), str(page), "exec"), names)
    assert "tracekit" in names


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if blocks_of(p, "python")], ids=lambda p: p.name)
def test_the_python_on_a_page_runs(tmp_path, monkeypatch, page):
    monkeypatch.chdir(tmp_path)
    execute(page)


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if blocks_of(p, "sh")], ids=lambda p: p.name)
def test_the_commands_on_a_page_run(tmp_path, page):
    """Other tests install the project and run the demo."""
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    script = re.sub(r"(?m)^(pip|make) .*", "", "".join(blocks_of(page, "sh")))
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    done = subprocess.run(
        ["sh", "-ec", script], cwd=tmp_path, env=environment(PATH=path), capture_output=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout or done.stderr


def test_the_page_on_sinks_runs_with_its_profile_on_our_server(s3, tmp_path, monkeypatch):
    options = s3.options
    (config := tmp_path / "config").write_text(
        f"[profile lab]\nendpoint_url = {options['endpoint_url']}\nregion = us-east-1\n"
        f"aws_access_key_id = {options['key']}\naws_secret_access_key = {options['secret']}\n"
    )
    monkeypatch.setenv("AWS_CONFIG_FILE", str(config))
    monkeypatch.setenv("AWS_ENDPOINT_URL", options["endpoint_url"])
    monkeypatch.chdir(tmp_path)
    execute(ROOT / "docs/sinks.md")
    assert tracekit.open("s3://traces/run.zarr", storage_options=options).draws == 100


@pytest.mark.slow
def test_the_page_on_clusters_runs_where_sbatch_starts_one_job_on_loopback(tmp_path, monkeypatch):
    dask = pytest.importorskip("dask")
    pytest.importorskip("dask_jobqueue")
    start = 'grep -q gpus=1 "$1" || exit 1\nif mkdir taken; then\n  cp "$1" job.sh\n'
    start += "  setsid bash job.sh >log 2>&1 &\n  echo $! >pid\nfi\necho Submitted batch job 1"
    for name, text in {"sbatch": start, "scancel": ""}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.chdir(tmp_path)
    loopback = {
        "scheduler-options": {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"},
        "worker-extra-args": ["--host=127.0.0.1", "--dashboard-address=127.0.0.1:0"],
    }
    try:
        with dask.config.set({f"jobqueue.slurm.{name}": v for name, v in loopback.items()}):
            execute(ROOT / "docs/long-runs.md")
    finally:
        with contextlib.suppress(OSError):
            os.killpg(int((tmp_path / "pid").read_text()), signal.SIGKILL)
    assert tracekit.open(tmp_path / "run.zarr").chain_draws == (1000,) * 8
