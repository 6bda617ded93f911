"""The API reference is true, and every link in the README and the docs leads somewhere."""

import inspect
import re
import runpy

import pytest

import tracekit
import tracekit_conformance
from support import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
REFERENCE = ROOT / "docs/api.md"


def test_the_api_reference_matches_the_code():
    expected = runpy.run_path(str(ROOT / "docs/generate_api.py"))["page_text"]()
    is_current = REFERENCE.read_text("utf-8") == expected
    assert is_current, "docs/api.md is out of date. Run `python docs/generate_api.py`."


@pytest.mark.parametrize(
    "package", [tracekit, tracekit.sinkkit, tracekit_conformance], ids=lambda p: p.__name__
)
def test_the_api_reference_has_every_public_name(package):
    pattern = rf"(?m)^### `{re.escape(package.__name__)}\.(\w+)`"
    listed = re.findall(pattern, REFERENCE.read_text("utf-8"))
    assert sorted(listed) == sorted(package.__all__), "Update SECTIONS in docs/generate_api.py."


def test_the_package_offers_no_names_beyond_its_public_ones():
    offered = {
        n for n, v in vars(tracekit).items() if not n.startswith("_") and not inspect.ismodule(v)
    }
    assert offered == set(tracekit.__all__)


def test_no_page_has_one_heading_twice():
    for page in sorted(ROOT.glob("docs/*.md")):
        assert len(anchors_of(page)) == len(re.findall(r"(?m)^#+ ", prose_of(page))), page.name


def prose_of(page):
    """Return a page without its blocks of code, in which `#` starts no heading."""
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text("utf-8"))


def anchors_of(page):
    """Return the anchors that GitHub gives to a page's headings."""
    headings = re.findall(r"(?m)^#+ (.+)", prose_of(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_relative_link_and_anchor_resolves(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)]+)\)", prose_of(page)):
        file, _, anchor = link.partition("#")
        linked = page.parent / file if file else page
        if not linked.exists() or (anchor and anchor not in anchors_of(linked)):
            broken.append(link)
    assert broken == []
