"""The public helpers for adapters, as a third party would call them."""

import contextlib

import pytest

import tracekit
from support import python
from tracekit import sinkkit


@pytest.fixture
def folder(tmp_path):
    return tracekit.Target(str(tmp_path / "new/folder"))


def writable(target):
    return contextlib.closing(sinkkit.LocalFolder(target, True))


def test_it_is_an_attribute_of_tracekit_and_loads_no_storage_library():
    loaded = python("""
        import json, sys, tracekit
        tracekit.sinkkit.ZarrLayoutSink
        print(json.dumps(list(sys.modules)))
    """)
    assert not {"zarr", "h5py", "tensorstore", "jax"} & set(loaded)


def test_a_folder_lists_only_what_was_put_and_leaves_nothing_else(folder, tmp_path):
    with writable(folder) as files:
        files.take_over(lambda: True)
        files.put("a/b", b"0123")
        assert (files.names(), files.names("a"), files.names("missing")) == (["a"], ["b"], [])
        assert (files.get("a/b", 1, 3), files.get("a/b", -1), files.get("c")) == (b"12", b"3", None)
        files.remove("a")
    assert not list(tmp_path.iterdir())


def test_a_batch_that_fails_replaces_nothing(folder):
    with writable(folder) as files:
        files.put("a", b"old")
        with contextlib.suppress(KeyError), files.batch():
            files.put("a", b"new")
            raise KeyError
        assert (files.names(), files.get("a")) == (["a"], b"old")


@pytest.mark.parametrize(("answers", "is_taken"), [([False], False), ([True, False], True)])
def test_a_takeover_is_refused_if_the_trace_changes_before_or_during_it(folder, answers, is_taken):
    taken = []
    with pytest.raises(tracekit.TargetError, match="Another writer has replaced"):
        sinkkit.take_over(folder, lambda: taken.append(True), iter(answers).__next__)
    assert bool(taken) == is_taken


def test_a_lock_refuses_a_second_writer_until_it_is_released(folder, tmp_path):
    first = sinkkit.WriterLock(path := tmp_path / "new/run.lock", folder)
    with pytest.raises(tracekit.TargetError, match="Another writer has"):
        sinkkit.WriterLock(path, folder)
    first.release()
    sinkkit.WriterLock(path, folder).release()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("error", "attempts"), [(ConnectionError, 4), (PermissionError, 1)])
def test_retry_repeats_only_what_waiting_may_fix(monkeypatch, error, attempts):
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    calls = []

    def fail(key):
        calls.append(key)
        raise error

    with pytest.raises(error):
        sinkkit.retry(fail, key="a")
    assert calls == ["a"] * attempts
