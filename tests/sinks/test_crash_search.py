"""The model of a crash, and what the suite says where its tracer cannot see everything."""

import json
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tracekit_conformance
from tracekit_conformance.crashes.states import (
    ROOT,
    Log,
    Name,
    Operation,
    content_changes,
    kill_states,
    power_cut_states,
)

FILE = 1
OLD, NEW = b"o" * 1024, b"n" * 1024


def replacing_a_file(*syncs):
    """Return the log of writing b.tmp and renaming it to b, with these nodes synced on the way."""
    operations = [
        Operation("open", "other", 1, (Name(ROOT, "b.tmp", FILE),)),
        Operation("write", "write", 1, tuple(content_changes(FILE, b"", NEW))),
        Operation("fsync", "sync", 1, synced=frozenset({FILE} & set(syncs))),
        Operation("rename", "rename", 1, (Name(ROOT, "b.tmp", None), Name(ROOT, "b", FILE))),
        Operation("fsync", "sync", 1, synced=frozenset({ROOT} & set(syncs))),
    ]
    return Log((Name(ROOT, "b", 2), *content_changes(2, b"", OLD)), operations)


@pytest.mark.parametrize(
    ("syncs", "at_any_time", "after_the_call"),
    [
        ((FILE, ROOT), {OLD, NEW}, {NEW}),
        ((FILE,), {OLD, NEW}, {OLD, NEW}),
        ((ROOT,), {OLD, NEW, b"", bytes(512) + NEW[512:]}, {b"", bytes(512) + NEW[512:]}),
    ],
)
def test_a_power_cut_undoes_exactly_what_was_not_synced(syncs, at_any_time, after_the_call):
    crashes = list(power_cut_states(replacing_a_file(*syncs), 2))
    assert {crash.state["b"] for crash in crashes} | {NEW} == at_any_time
    assert {crash.state["b"] for crash in crashes if 2 in crash.moments} == after_the_call


def test_a_kill_leaves_each_prefix_and_half_of_a_write():
    states = [crash.state for crash in kill_states(replacing_a_file(), 2, tears=True)]
    assert [state.get("b.tmp") for state in states] == [None, b"", NEW[:512], NEW, NEW, None, None]
    assert [state["b"] for state in states] == [OLD] * 5 + [NEW] * 2


contents = st.lists(
    st.tuples(st.sampled_from([b"\0", b"a"]), st.integers(0, 1100)), max_size=5
).map(lambda runs: b"".join(byte * count for byte, count in runs))


@given(contents, contents)
def test_the_changes_turn_one_content_into_the_other(old, new):
    log = Log((Name(ROOT, "a", FILE), *content_changes(FILE, b"", old)))
    write = Operation("write", "write", 1, tuple(content_changes(FILE, old, new)))
    assert log.state([write]) == {"a": new}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sink", "reason"),
    [("WritesThroughAMap", "with no system call"), ("KeepsItsTraceElsewhere", "do not hold")],
)
def test_what_the_tracer_cannot_see_is_not_claimed(sink, reason, tmp_path, monkeypatch):
    monkeypatch.setenv("SERVER_FOLDER", str(tmp_path))
    (result,) = tracekit_conformance.run(f"odd_sinks:{sink}", rules=["durability.power-cuts"])
    assert result.outcome == "skipped"
    assert reason in result.not_checked


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sink", "rule"),
    [
        ("odd_sinks:WritesVectorsThrough", "durability.power-cuts"),
        ("odd_sinks:WritesVectorsThrough", "durability.short-writes"),
        ("threaded_sink:INFO", "durability.short-writes"),
    ],
)
def test_a_less_common_way_to_write_raises_no_false_alarm(sink, rule):
    (result,) = tracekit_conformance.run(sink, rules=[rule])
    assert (result.outcome, result.message, result.not_checked) == ("passed", "", "")
    assert result.states > 20


WITHOUT_PTRACE = """
import errno, sys
from tracekit.cli import main
from tracekit_conformance.crashes import syscalls

sys.path[:0] = sys.argv.pop(1).split(":")
refusal = syscalls.Filter()
refusal.add("ptrace", syscalls._RETURN_ERROR | errno.EPERM)
refusal.load()
sys.exit(main(sys.argv[1:]))
"""


def without_ptrace(sink, *rules):
    """Run the command as in a container that forbids ptrace. Return its exit code and report."""
    options = ["--json", "--kills=1", *(f"--rule=durability.{rule}" for rule in rules)]
    command = [sys.executable, "-c", WITHOUT_PTRACE, ":".join(sys.path), "conformance", sink]
    done = subprocess.run([*command, *options], capture_output=True, text=True, check=False)
    return done.returncode, json.loads(done.stdout)


@pytest.mark.slow
def test_without_a_tracer_real_kills_are_used_and_no_more_is_claimed():
    code, report = without_ptrace("zarr", "kills", "power-cuts", "failed-writes")
    assert (code, report["passed"], report["failed"], report["skipped"]) == (0, 2, 0, 1)
    assert all("does not let the tracer run" in rule["not_checked"] for rule in report["rules"])
    assert "7 real kills" in report["rules"][0]["not_checked"]
    assert report["guarantees"]["kills"] == "partly shown"
    assert report["guarantees"]["power cuts"] == "not checked"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sink", "rule"), [("LockOutlivesAKill", "kills"), ("CommitSwallowsErrors", "failed-writes")]
)
def test_without_a_tracer_gross_faults_are_still_caught(sink, rule):
    code, report = without_ptrace(f"faulty_sinks:{sink}", rule)
    assert (code, report["failed"]) == (1, 1)
