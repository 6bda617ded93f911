import os

import jax
import pytest

from tracekit.models.compiling import compile_cache


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TRACEKIT_COMPILE_CACHE", str(tmp_path / "ours"))
    return tmp_path / "ours"


def compile_something():
    with compile_cache():
        return jax.jit(lambda x: 3 * x).lower(1.0).compile()(2.0)


def test_it_is_used_and_jaxs_settings_are_put_back(folder):
    before = dict(jax.config.values)
    compile_something()
    entries = list(folder.rglob("*-cache"))
    assert entries
    assert dict(jax.config.values) == before
    jax.jit(lambda x: 4 * x)(1.0)
    assert list(folder.rglob("*-cache")) == entries


def test_it_can_be_turned_off(folder, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("TRACEKIT_COMPILE_CACHE", "off")
    compile_something()
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    ("name", "value"), [("jax_enable_compilation_cache", False), ("jax_compilation_cache_dir", "x")]
)
def test_the_users_own_setting_is_left_alone(folder, name, value):
    usual = jax.config.values[name]
    jax.config.update(name, value)
    try:
        with compile_cache():
            assert jax.config.values[name] == value
    finally:
        jax.config.update(name, usual)
    assert not folder.exists()


@pytest.mark.filterwarnings("error")
def test_an_entry_that_a_kill_cut_short_is_dropped_in_silence(folder):
    compile_something()
    for entry in folder.rglob("*-cache"):
        os.truncate(entry, 20)
    assert compile_something() == 6
    assert not list(folder.rglob("*-cache"))
