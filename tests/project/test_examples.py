"""The examples, and the Python in the README and the docs, run as they stand."""

import re
import subprocess
import sys

import pytest

import tracekit
from support import ROOT

PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in page.read_text()
]


def run(*arguments, cwd):
    done = subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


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


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_python_on_a_page_runs(tmp_path, page):
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    assert run("-c", "\n".join([*blocks, "print('end of page')"]), cwd=tmp_path).endswith(
        "end of page\n"
    )
