import sys

import pytest

import tracekit
from support import python, write
from tracekit.cli import main

PLUGIN = """
import dataclasses, tracekit, tracekit_zarr

@tracekit.hookimpl
def tracekit_sinks():
    return [dataclasses.replace(tracekit_zarr.tracekit_sinks()[0], {changes})]
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Put a distribution with a real entry point on the path."""
    modules = []

    def install(name, source):
        site = tmp_path / f"site-{name}"
        info = site / f"{name}-1.0.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[tracekit]\n{name} = {name}\n")
        (site / f"{name}.py").write_text(source)
        monkeypatch.syspath_prepend(site)
        modules.append(name)

    yield install
    for name in modules:
        sys.modules.pop(name, None)


def test_importing_and_listing_sinks_loads_neither_jax_nor_a_backend():
    loaded = python("""
        import json, sys, tracekit, tracekit.cli
        assert tracekit.sinks()["zarr"].problem is None and callable(tracekit.sample)
        print(json.dumps(list(sys.modules)))
    """)
    assert not {"jax", "numpyro", "zarr", "h5py", "tensorstore", "xarray", "pandas"} & set(loaded)


def test_a_plugin_is_found_by_name_and_by_ending(install, tmp_path):
    install("mine", PLUGIN.format(changes="name='mine', suffixes=('.mine',)"))
    assert write(tmp_path / "a.mine").draws == write(tmp_path / "b", sink="mine").draws == 20


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("import not_installed", "not_installed"),
        ("raise SystemExit(3)", "SystemExit"),
        ("x = 1", "needs a tracekit_sinks"),
        (PLUGIN.format(changes="name=1 / 0"), "ZeroDivisionError"),
        (PLUGIN.format(changes="name='bad', suffixes=(), protocol_version=9"), "protocol 9"),
    ],
)
def test_a_broken_plugin_takes_nothing_else_down(install, target, capsys, source, problem):
    install("bad", source)
    assert write(target).draws == 20
    with pytest.raises(tracekit.SinkError, match=problem):
        tracekit.open(target, sink="bad")
    assert main(["sinks"]) == 0
    assert problem in capsys.readouterr().out


def test_two_plugins_with_one_name_are_both_named_when_it_is_used(install, tmp_path):
    for name in ("one", "two"):
        install(name, PLUGIN.format(changes="name='twin', suffixes=('.twin',)"))
    assert write(tmp_path / "a.zarr").draws == 20
    for options in ({"sink": "twin"}, {}):
        with pytest.raises(tracekit.SinkError, match=r"both two \(two\) and one \(one\)"):
            write(tmp_path / "b.twin", **options)


@pytest.mark.parametrize(
    ("name", "sink", "message"),
    [
        ("run.zarr", "zar", "Did you mean 'zarr'"),
        ("run.txt", None, "End its name with one of .*'.zarr'"),
        ("nosuch://bucket/run.zarr", None, "Protocol not known: nosuch"),
        ("memory://bucket/run.zarr", "tensorstore", "cannot reach memory://"),
    ],
)
def test_a_sink_that_cannot_be_chosen_says_why(tmp_path, monkeypatch, name, sink, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(tracekit.SinkError, match=message):
        write(name, sink=sink)
    assert not list(tmp_path.iterdir())
