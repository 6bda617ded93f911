"""`tracekit.report`, and the commands `report` and `watch`."""

import base64
import contextlib
import os
import pty
import re
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import pytest

import tracekit
from support import draws, environment, schema, store_arrays
from tracekit.cli import main
from tracekit.trace import view_of

HOSTILE = '<script>alert(1)</script>"$\\frac$ [red]\x1b[2J'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.images, self.text = set(), [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.images += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_report_on_a_healthy_run_is_self_contained(original, tmp_path):
    rng = np.random.default_rng(0)
    stats = {"energy": rng.normal(size=(4, 1000)), "diverging": np.zeros((4, 1000), bool)}
    posterior = {"x": rng.normal(size=(4, 1000, 2))}
    sound = store_arrays(tmp_path / "a.nc", posterior, groups={"sample_stats": stats})
    page = Page(tracekit.report(sound, tmp_path / "a.html"))
    assert "No problems found" in page.text
    assert len(page.images) == 4
    for image in page.images:
        assert base64.b64decode(image.removeprefix("data:image/png;base64,"))[1:4] == b"PNG"
    text = Page(tracekit.report(original, tmp_path / "b.html", "sigma")).text
    assert re.search(r"target_accept\s*0.8", text)


def test_the_report_names_each_problem_and_escapes_the_users_text(target, capsys):
    rng = np.random.default_rng(0)
    noise = rng.normal(size=(4, 200, 3))
    noise[0, :, 2] += 5
    posterior = {HOSTILE: noise, "lost": np.full((4, 200), np.nan), "fixed": np.full((4, 200), 0.1)}
    stats = {"energy": noise[..., 0].cumsum(axis=1), "diverging": np.eye(4, 200, dtype=bool)}
    options = {"groups": {"sample_stats": stats}, "attrs": {HOSTILE: HOSTILE}}
    store_arrays(target, posterior, {"k": ["a", "b", "<b>"]}, {HOSTILE: ["k"]}, **options)
    output = target.with_suffix(".html")
    assert main(["report", str(target), "-o", str(output)]) == 0
    page = Page(output)
    assert not {"script", "b"} & page.tags
    for words in (
        "Do not rely",
        "'lost' are NaN or infinite",
        "have not converged",
        "4 of 800",
        "BFMI is",
    ):
        assert words in page.text
    assert page.text.index(f"{HOSTILE}[<b>] R-hat 1.") < page.text.index(f"{HOSTILE}[a]")


@pytest.mark.parametrize("shape", [(1, 1), (40, 5), pytest.param((1, 50), marks=pytest.mark.slow)])
def test_a_bare_trace_of_any_size_gets_a_page(target, shape):
    trace = store_arrays(target, {"x": np.random.default_rng(0).normal(size=shape)})
    assert "Do not rely" in Page(tracekit.report(trace, target.with_suffix(".html"))).text


def test_a_report_never_replaces_its_trace(tmp_path):
    trace = store_arrays(tmp_path / "run.nc", {"x": np.zeros((1, 5))})
    with pytest.raises(tracekit.InputError, match="is a folder or a trace"):
        tracekit.report(trace, tmp_path / "run.nc")
    assert os.listdir(tmp_path) == ["run.nc"]


def test_watch_follows_a_run_in_a_terminal_until_it_ends(tmp_path):
    target, (ours, theirs), screen = tmp_path / "[red]\x1b[2J.zarr", pty.openpty(), b""
    command = [sys.executable, "-m", "tracekit", "watch", target, "--interval=0.05"]
    with tracekit.TraceWriter(target, schema()) as writer:
        writer.append(**draws(0, 0, 9))
        writer.flush()
        variables = environment(TERM="xterm", COLUMNS="200")
        with subprocess.Popen(command, stdout=theirs, env=variables) as process:
            os.close(theirs)
            while b"9/20" not in screen:
                screen += os.read(ours, 4096)
            writer.append(**draws(0, 9, 20))
            writer.append(**draws(1, 0, 20))
            writer.finalize()
            with contextlib.suppress(OSError):  # how Linux says that the other end has closed
                while data := os.read(ours, 4096):
                    screen += data
    os.close(ours)
    assert process.returncode == 0
    text = re.sub(r"\x1b\[[\d;?]*[A-Za-z]", "", screen.decode())
    assert re.search(
        r"(?s)1 +waiting.*running, last commit.*1 +done.*Verdict on the log density", text
    )
    assert r"[red]\x1b[2J.zarr: complete" in text


def test_watch_prints_plain_lines_outside_a_terminal(original, capsys):
    assert main(["watch", view_of(original).source.target.location]) == 0
    assert re.search(
        r"chain 1: done, 150/150 draws, \d+ divergent, step size", capsys.readouterr().out
    )
