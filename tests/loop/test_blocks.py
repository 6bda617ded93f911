"""The block loop with a sampler that is not JAX's: its draws, its records and its recoveries."""

import contextlib
import dataclasses

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tracekit
from fake_sampler import Fake, FakeBlock, FakeSampler, run
from interruptions import assert_same_run, run_to_the_end, stop_at
from support import assert_same_bits, python
from tracekit.run import memory
from tracekit.samplers.interface import BatchTooLarge, RepeatBlock
from tracekit.trace import view_of


def series(chain, iterations):
    """The fake's draws, made without the loop."""
    values = [np.zeros(3)]
    for iteration in range(iterations):
        noise = np.random.default_rng((0, chain, iteration)).normal(size=3)
        values.append(0.5 * values[-1] + 0.75**0.5 * noise)
    return np.array(values[1:])


def test_a_whole_run_imports_no_jax(target):
    code = """
        import json, sys, fake_sampler
        trace = fake_sampler.run(sys.argv[1], until={"ess": 1, "r_hat": 2}, progress=True)
        print(json.dumps([trace.reason, sorted({"jax", "numpyro"} & set(sys.modules))]))
    """
    assert python(code, target) == ["converged", []]


@settings(max_examples=12)
@given(
    chains=st.integers(1, 5),
    group_size=st.integers(1, 3),
    warmup=st.integers(0, 12),
    draws=st.integers(4, 20),
    thin=st.integers(1, 4),
    stops=st.sets(st.integers(1, 30), max_size=2),
)
def test_every_kept_iteration_is_stored_once_in_its_place(
    tmp_path_factory, chains, group_size, warmup, draws, thin, stops
):
    target = tmp_path_factory.mktemp("blocks") / "run.zarr"
    options = {"chains": chains, "group_size": group_size, "warmup": warmup, "draws": draws}
    with pytest.MonkeyPatch.context() as patch:
        if stops:
            stop_at(patch, *stops)
        trace, _ = run_to_the_end(run, target, thin=thin, **options)
    expected = np.array([series(chain, warmup + draws) for chain in range(chains)])
    np.testing.assert_array_equal(trace.posterior["x"], expected[:, warmup + thin - 1 :: thin])
    if warmup >= thin:
        kept = expected[:, thin - 1 : warmup : thin]
        np.testing.assert_array_equal(trace.warmup_posterior["x"], kept)


@pytest.mark.parametrize(("cores", "threads"), [(3, 3), (16, 5)])
@pytest.mark.slow
def test_threads_give_the_same_draws_as_one(tmp_path, monkeypatch, capsys, cores, threads):
    """With 16 cores, each also appends on a second thread."""
    alone = run(tmp_path / "alone.zarr", chains=5, chain_method="sequential")
    monkeypatch.setattr(memory, "cores", lambda: cores)
    trace = run(tmp_path / "run.zarr", chains=5, commit_interval=0, progress=True)
    assert f"on {threads} threads of cpu" in capsys.readouterr().err
    assert_same_run(trace, alone)


@pytest.mark.parametrize("cores", [1, 16])
def test_a_block_that_fails_half_appended_is_repeated_without_doubling_a_draw(
    target, monkeypatch, unbroken, cores
):
    usual, failed = FakeBlock.draws, []

    def failing(block, chains, skip):
        for index, part in enumerate(usual(block, chains, skip)):
            if index == 1 and len(failed) < 5:
                failed.append(block)
                raise RepeatBlock
            yield part

    monkeypatch.setattr(memory, "cores", lambda: cores)
    monkeypatch.setattr(FakeBlock, "draws", failing)
    assert_same_run(run(target), unbroken)
    assert len(failed) >= 5


def test_a_batch_that_does_not_fit_the_device_is_made_smaller(target, unbroken):
    class SmallDevice(FakeSampler):
        def compile(self, *, may_shrink):
            if self.settings.batch_size > 2:
                raise BatchTooLarge(self.settings.batch_size // 2)
            return super().compile(may_shrink=may_shrink)

    class Factory(Fake):
        @contextlib.contextmanager
        def prepare(self, request, machines):
            yield SmallDevice(self, request.settings)

    with pytest.warns(tracekit.TracekitWarning, match="do not fit the device") as caught:
        trace = run(target, Factory(), chains=9, group_size=9)
    assert "pass group_size=2" in str(caught[-1].message)
    assert trace.settings["group_size"] == 2
    assert_same_bits(unbroken.posterior, trace.select_chains([0, 1]).posterior)


def test_a_sampler_that_fails_keeps_the_blocks_before_it_and_resumes(target, unbroken):
    def fail(chains, iteration):
        if (chains.start, iteration) == (1, 70):
            raise OSError("the licence server is down")

    with pytest.raises(OSError, match="licence server"):
        run(target, Fake(before_iteration=fail, max_block=1), chain_method="sequential")
    assert (tracekit.open(target).status, tracekit.open(target).chain_draws) == ("failed", (60, 15))
    assert_same_run(run(target), unbroken)


def test_a_resume_is_refused_if_the_probes_differ(target):
    run(target, draws=10)
    with pytest.raises(tracekit.ResumeError, match="the correlation differs"):
        run(target, dataclasses.replace(Fake(), correlation=0.9))


def test_the_stored_keys_of_a_run_do_not_change(target):
    """They are part of the format."""
    trace = run(target, Fake(diverge_every=2**20), until={"ess": 2, "r_hat": 3})
    manifest = view_of(trace).manifest
    assert manifest.run == {
        "draws": 60,
        "warmup": 55,
        "chains": 2,
        "seed": 0,
        "thin": 1,
        "save_warmup": True,
        "adaptation": "stan",
        "chain_method": "parallel",
        "precision": "float64",
        "precision_reason": "default",
        "log_likelihood": False,
        "max_rank": 64,
        "reparameterize": "auto",
        "reparameterized": [],
        "joint_centring": True,
        "shortens_warmup": False,
        "seeks_peak": False,
        "pool_adaptation": False,
        "group_size": 1,
        "reproducible": True,
        "superchains": 2,
        "until": {"ess_bulk": 2, "ess_tail": 2, "r_hat": 3, "var_names": None},
        "kernel": "AR(1)",
        "device": "cpu",
        "processor": "any",
        "versions": {"numpy": np.__version__},
    }
    assert manifest.progress == {
        "warmup": [55, 55],
        "warmup_length": [None, None],
        "mode_gain": [0.0, 0.0],
        "draws": [60, 60],
        "divergences": [0, 0],
        "saturated": [0, 0],
        "step_size": [0.5, 0.5],
        "rounding": [0, 0],
        "reason": "converged",
        "time": manifest.progress["time"],
        "verdict": {
            "ok": False,
            "checked": "Checked divergences.",
            "findings": [
                {
                    "kind": "too_short",
                    "message": manifest.progress["verdict"]["findings"][0]["message"],
                    "variables": [],
                    "indices": [],
                    "chains": [],
                    "is_fault": True,
                }
            ],
        },
    }
