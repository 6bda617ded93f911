import os
import shutil

import pytest

import tracekit
from fake_sampler import Fake, run
from interruptions import assert_same_run, run_to_the_end, stop_at
from support import holds_draws, snapshot, spy_sink
from tracekit.trace import view_of


def test_a_run_resumes_after_a_move_a_conversion_and_under_other_budgets(
    tmp_path, monkeypatch, unbroken
):
    stop_at(monkeypatch, 30, 80)
    first = run(tmp_path / "a.zarr", memory_budget="1GiB")
    assert (first.status, first.reason, first.draws) == ("stopped", "the test", 0)
    os.rename(tmp_path / "a.zarr", tmp_path / "b.zarr")
    assert run(tmp_path / "b.zarr", sink="tensorstore", memory_budget="4MiB").chain_draws == (25, 0)
    tracekit.convert(tmp_path / "b.zarr", tmp_path / "c.nc", progress=False)
    assert_same_run(run_to_the_end(run, tmp_path / "c.nc", chain_method="sequential")[0], unbroken)


def test_a_finished_run_is_extended_and_then_left_alone(store, sink, unbroken):
    sizes = set()
    for draws in (25, 60):
        trace = run(store, sink=sink, draws=draws)
        sizes |= {
            a.shape for a in view_of(trace).source.manifest.layout.arrays if a.role == "state"
        }
    assert_same_run(trace, unbroken)
    assert (trace.settings["draws"], len(sizes)) == (60, 1)
    before = snapshot(store.parent)
    assert_same_run(run(store, sink=sink), unbroken)
    assert snapshot(store.parent) == before
    with tracekit.sinks()[sink].info.plain_reader(tracekit.Target(str(store))) as plain:
        assert {name for name, group in plain.children.items() if group} == set(trace.groups)
        assert plain["posterior"]["draw"].values.tolist() == list(range(60))


@pytest.mark.slow
def test_ten_extensions_equal_one_long_run(tmp_path):
    """With a thinning that divides none of the batches."""
    for draws in range(1000, 12_000, 1000):
        trace = run(tmp_path / "batches.zarr", draws=draws, thin=7)
    assert_same_run(trace, run(tmp_path / "long.zarr", draws=11_000, thin=7))


def test_asking_for_fewer_draws_never_drops_any(target, monkeypatch, unbroken):
    stop_at(monkeypatch, 80)
    assert run(target, draws=1000).chain_draws == (25, 0)
    with pytest.raises(tracekit.ResumeError, match="already has 25 draws"):
        run(target, draws=10)
    assert_same_run(run_to_the_end(run, target)[0], unbroken)
    with pytest.warns(tracekit.TracekitWarning, match="more than draws=10"):
        assert run(target, draws=10).draws == 60


@pytest.mark.parametrize("sink", ["zarr", "tensorstore"])
def test_a_truncated_shard_past_the_commit_is_replaced_unread(store, sink, monkeypatch, unbroken):
    stop_at(monkeypatch, 80)
    run(store, sink=sink)
    (store / "posterior/x/c.1.0.0").write_bytes(b"torn")
    live = view_of(tracekit.open(store)).source.manifest.checkpoint[1].slot
    (store / f"tracekit_state/slots/c.{3 - live}").write_bytes(b"torn")
    assert_same_run(run_to_the_end(run, store, sink=sink)[0], unbroken)


def test_a_damaged_checkpoint_is_refused_and_the_draws_still_open(target, unbroken):
    shutil.copytree(view_of(unbroken).source.target.location, target)
    for shard in target.glob("tracekit_state/slots/c.*"):
        shard.write_bytes(b"?" + shard.read_bytes()[1:])
    for call in (lambda: run(target, draws=70), lambda: tracekit.verify(target, progress=False)):
        with pytest.raises(tracekit.FormatError, match="the checkpoint"):
            call()
    assert_same_run(tracekit.open(target), unbroken)


def test_a_full_disk_ends_the_run_with_its_cause_and_it_resumes(target, monkeypatch, unbroken):
    def full(block):
        if holds_draws(block):
            raise OSError(28, "No space left on device")

    stop_at(monkeypatch, 80)
    run(target)
    with pytest.raises(tracekit.SinkError, match=r"No space left.*resume=True"):
        run(target, sink=spy_sink(append=full))
    assert (tracekit.open(target).status, tracekit.open(target).chain_draws) == ("failed", (25, 0))
    assert_same_run(run_to_the_end(run, target)[0], unbroken)


@pytest.mark.parametrize("name", ["run.zarr", "run.nc"])
@pytest.mark.slow
def test_a_run_resumes_once_a_lost_s3_server_is_back(s3, relay, monkeypatch, unbroken, name):
    def lose(method, path):
        lost.extend([path] if method == "PUT" and ("/x/c." in path or ".nc" in path) else [])
        return any(not path.endswith(".partial") for path in lost)

    url, lost, relay.refuses = f"{s3.prefix}/{name}", [], lose
    with pytest.raises(tracekit.SinkError):
        run(url, storage_options=relay.options)
    relay.refuses = lambda *_: False
    assert run(url, storage_options=relay.options).status == "complete"
    assert_same_run(tracekit.open(url, storage_options=s3.options), unbroken)


def test_max_time_stops_cleanly_and_says_how_to_resume(target):
    with pytest.warns(tracekit.TracekitWarning, match="Stopped by max_time.*resume=True"):
        trace = tracekit.sample(
            Fake(), target, draws=10**8, warmup=55, thin=100, max_time=0.3, progress=False
        )
    assert (trace.status, trace.reason) == ("stopped", "max_time")
    assert sum(view_of(trace).source.manifest.progress["warmup"]) > 0
