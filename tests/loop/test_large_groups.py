"""Runs of hundreds of chains, and of several devices, with a sampler that compiles nothing."""

import contextlib
import re
import warnings

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tracekit
from fake_sampler import Fake, FakeSampler, run
from tracekit.budget import MIB
from tracekit.cli import main
from tracekit.format.run_record import ChainProgress
from tracekit.run.status import MAX_ROWS, ChainTable
from tracekit.samplers.interface import Compiled


def test_a_group_of_chains_has_one_row():
    chains = [ChainProgress(100, 30, step_size=0.2 + chain / 1000) for chain in range(256)]
    chains[7] = chains[9] = ChainProgress(100, 30, divergences=2, step_size=0.3)
    table = ChainTable(100, 50, chains + [ChainProgress(40, step_size=0.5)] * 200, group_size=256)
    assert [row.line for row in table.status().rows] == [
        "chain 0-255: sampling, 30/50 draws, 4 divergent in 2 chains, step size 0.2 to 0.455",
        "chain 256-455: warmup, 40/100 draws, 0 divergent, step size 0.5",
    ]


@given(st.integers(1, 300), st.integers(1, 40), st.data())
def test_every_chain_counts_in_exactly_one_row(chains, group_size, data):
    latest = data.draw(st.integers(0, chains - 1))
    table = ChainTable(5, 5, [ChainProgress(5, 2, divergences=1)] * chains, group_size, latest)
    rows = table.status().rows
    assert len(rows) <= MAX_ROWS
    assert sum(int(re.search(r"(\d+) divergent", row.line)[1]) for row in rows) == chains


def test_healthy_superchains_of_four_draws_get_a_verdict_and_no_warning(target, capsys):
    run(target, chains=64, group_size=64, superchains=8, warmup=10, draws=4, progress=True)
    said = capsys.readouterr().err
    assert "Checked nested R-hat across 8 superchains" in said
    assert "Warning" not in said


def test_the_summary_of_short_superchains_goes_by_nested_r_hat(tmp_path, capsys):
    options = {"chains": 64, "group_size": 64, "superchains": 2, "warmup": 10, "draws": 4}
    trace = run(tmp_path / "agree.zarr", **options)
    assert tracekit.summary(trace)["r_hat"].min() > 1.1
    assert "r_hat_nested" not in tracekit.summary(trace.select_chains(range(32)))
    assert main(["summary", str(tmp_path / "agree.zarr")]) == 0
    assert "Verdict: ok." in capsys.readouterr().out
    with pytest.warns(tracekit.TracekitWarning, match="superchains disagree"):
        run(tmp_path / "apart.zarr", Fake(means=(10,) * 32 + (-10,) * 32), **options)
    assert main(["summary", str(tmp_path / "apart.zarr")]) == 0
    assert "Verdict: not ok (not_converged)." in capsys.readouterr().out


def with_needs(**changes):
    """Return a fake whose sampler has other needs of memory, and notes the devices that it uses."""

    class Large(FakeSampler):
        def compile(self, *, may_shrink):
            return Compiled(super().compile(may_shrink=may_shrink).needs._replace(**changes))

        def use_devices(self, count):
            self.fake.devices_used = count

    class Factory(Fake):
        @contextlib.contextmanager
        def prepare(self, request, machines):
            yield Large(self, request.settings)

    return Factory


def test_a_floor_that_is_larger_than_the_budget_leaves_room_for_large_shards(target):
    factory = with_needs(on_cpu=False, thread_bytes=400 * MIB, floor_bytes=400 * MIB)
    run(target, factory(size=100_000), chains=1, warmup=2, draws=10, save_warmup=False)
    assert max(path.stat().st_size for path in (target / "posterior").rglob("c.*")) > MIB


@pytest.mark.parametrize(("kind", "devices"), [("devices", 8), ("cores", 1)])
def test_a_budget_that_leaves_some_idle_is_warned_of_with_one_that_does_not(
    tmp_path, monkeypatch, capsys, kind, devices
):
    monkeypatch.setattr("tracekit.run.memory.cores", lambda: 8)
    factory = with_needs(devices=devices, on_cpu=kind == "cores", thread_bytes=20 * MIB)
    few, every = factory(), factory()
    options = {"chains": 8, "warmup": 2, "draws": 2}
    with pytest.warns(tracekit.TracekitWarning, match=rf"only \d of 8 {kind}") as caught:
        run(tmp_path / "few.zarr", few, **options)
    (enough,) = re.findall(r"memory_budget='(\w+)'", str(caught[0].message))
    with warnings.catch_warnings(action="error"):
        run(tmp_path / "all.zarr", every, memory_budget=enough, progress=True, **options)
    assert re.search("on 8 (threads|devices) of", capsys.readouterr().err)
    assert max(few.devices_used, every.devices_used) <= devices
    if kind == "devices":
        assert few.devices_used < every.devices_used == 8
