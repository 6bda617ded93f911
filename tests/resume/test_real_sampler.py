"""Resuming with the real sampler. tests/loop covers the run loop itself, with a fake one."""

import threading

import numpy as np
import pytest
from resumable import run

import tracekit
from interruptions import assert_same_run, run_to_the_end, stop_at
from tracekit.format.checkpoint import load_state
from tracekit.trace import view_of


def state_of(trace, entry=1):
    return load_state(view_of(trace).source.manifest, entry, view_of(trace).source.read_region)


@pytest.mark.parametrize("adaptation", ["stan", "fisher", "low_rank"])
@pytest.mark.slow
def test_stops_inside_an_adaptation_window_and_on_its_edges_change_nothing(
    tmp_path, monkeypatch, adaptation
):
    """With 55 steps of warmup, Stan's window is steps 8 to 49. Ours swap at 10 and end at 47.

    The centring changes at 10 and at 27.
    """
    options = {"chains": 1, "save_warmup": False, "adaptation": adaptation}
    whole = run(tmp_path / "whole.zarr", **options)
    stop_at(monkeypatch, 10, 20, 27, 30, 47, 50, 55)
    trace, stops = run_to_the_end(run, tmp_path / "broken.zarr", **options)
    assert stops == 7
    assert_same_run(trace, whole)
    found, expected = state_of(trace), state_of(whole)
    assert any("inverse_mass_matrix" in name or "metric" in name for name in expected)
    np.testing.assert_equal(found, expected)


def test_a_run_that_stopped_in_warmup_resumes_under_another_budget(target, monkeypatch, unbroken):
    stop_at(monkeypatch, 30)
    assert run(target, chain_method="sequential").status == "stopped"
    assert_same_run(run_to_the_end(run, target, memory_budget="4MiB")[0], unbroken)


def test_the_keys_of_a_checkpoint_do_not_change(unbroken):
    """They are part of the format. tests/fixtures also resumes a low-rank run of format 1."""
    chain = ["i", "potential_energy", "energy", "num_steps", "accept_prob", "diverging", "rng_key"]
    chain += ["num_leaves"]
    chain += [f"{name}['{site}']" for name in ("z", "z_grad") for site in ("mu", "level")]
    adaptation = ["step_size", "troubled", *(f"averaging[{index}]" for index in range(5))]
    adaptation += ["metric.scale", "metric.rows", "metric.stretches"]
    adaptation += ["memory.count", "memory.mean", "memory.squares"]
    centring = ["potential", "scores['level']"]
    centring += [f"centrings['level'].{key}" for key in ("precision", "pull", "prior_weight")]
    centring += [f"evidence['level'].{key}" for key in ("draws", "mean", "squares")]
    chain += [f"reparameterization.{key}" for key in centring]
    expected = {f".{key}" for key in chain} | {f".adapt_state.{key}" for key in adaptation}
    assert set(state_of(unbroken)) == expected


def test_sampling_works_off_the_main_thread(tmp_path, unbroken):
    targets = [tmp_path / f"{i}.zarr" for i in range(2)]
    threads = [threading.Thread(target=run, args=(target,)) for target in targets]
    for thread in threads:
        thread.start()
    for thread, target in zip(threads, targets, strict=True):
        thread.join()
        assert_same_run(tracekit.open(target), unbroken)


def test_the_keys_of_a_runs_records_do_not_change(unbroken):
    manifest = view_of(unbroken).manifest
    assert set(manifest.run) == {
        *("draws", "warmup", "chains", "seed", "thin", "save_warmup", "adaptation", "kernel"),
        *("chain_method", "precision", "log_likelihood", "pool_adaptation", "group_size"),
        *("target_accept", "max_tree_depth", "step_size", "adapt_step_size", "adapt_mass_matrix"),
        *("dense_mass", "device", "processor", "versions", "runner_version"),
        *("max_rank", "reparameterize", "reparameterized", "joint_centring"),
        *("shortens_warmup", "seeks_peak", "max_step_halvings"),
        *("reproducible", "matmul_precision", "superchains", "precision_reason"),
    }
    counters = {"warmup", "draws", "divergences", "saturated", "step_size", "rounding"}
    counters |= {"warmup_length", "mode_gain"}
    assert set(manifest.progress) == {*counters, "time", "reason", "verdict"}
    assert set(manifest.fingerprint) == {
        *("library", "sites", "latents", "renamed", "data", "labels"),
        *("masks", "program", "landmarks", "prior_only", "kernel"),
    }
    assert manifest.fingerprint["sites"]["level"] == {"kind": "continuous", "shape": [3]}
    for probe in state_of(unbroken, entry=0):
        assert set(probe) == {"position", "environment", "terms", "values"}
        assert set(probe["position"]) == {"['mu']", "['level']"}
        assert set(probe["values"]) == {"mu", "level", "double"}
        assert set(probe["terms"]) == {"mu", "level", "y"}
