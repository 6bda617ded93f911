import importlib.util

import pytest

from support import ROOT


@pytest.fixture(scope="session")
def plain_sink():
    """The example adapter, which is written for protocol 1 and sets none of the optional flags."""
    path = ROOT / "examples/sqlite_sink/tracekit_sqlite.py"
    spec = importlib.util.spec_from_file_location("tracekit_sqlite", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.tracekit_sinks()[0]


@pytest.fixture
def no_locks(monkeypatch):
    """As on a shared file system whose locks do not leave the machine."""
    monkeypatch.setattr("fcntl.flock", lambda *_: None)
