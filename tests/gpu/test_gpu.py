"""What only a CUDA machine can show. `make gpu-check` runs these."""

import os

import jax
import numpy as np
import pytest

import tracekit
import workloads
from support import assert_same_bits, environment, python

# With TRACEKIT_NEEDS_GPU set, a missing GPU fails the tests rather than skipping them.
pytestmark = pytest.mark.skipif(
    jax.default_backend() == "cpu" and not os.environ.get("TRACEKIT_NEEDS_GPU"),
    reason="there is no GPU",
)

OPTIONS = {"model_args": (50,), "warmup": 200, "chains": 64, "progress": False}


def test_chains_are_vectorized_right_and_resume_bit_for_bit(tmp_path):
    whole = tracekit.sample(workloads.outer, tmp_path / "whole.zarr", draws=200, **OPTIONS)
    assert whole.settings["chain_method"] == "vectorized"
    assert whole.settings["device"] != "cpu"
    table = tracekit.summary(whole, "x")
    assert (abs(table["mean"]) < 4.5 * table["mcse_mean"]).all()
    for draws, budget in ((70, "1GiB"), (200, "256MiB")):
        options = {"draws": draws, "memory_budget": budget, "resume": True, **OPTIONS}
        parts = tracekit.sample(workloads.outer, tmp_path / "parts.zarr", **options)
    assert_same_bits(whole.posterior, parts.posterior)


def test_the_device_holds_no_more_for_ten_times_the_draws(tmp_path):
    peaks = []
    for draws in (100, 1000):
        tracekit.sample(workloads.outer, tmp_path / f"{draws}.zarr", draws=draws, **OPTIONS)
        peaks.append(jax.devices()[0].memory_stats()["peak_bytes_in_use"])
    assert peaks[1] <= 1.05 * peaks[0]


def test_sampling_and_predicting_need_no_cpu_backend(target):
    code = """
        import sys, tracekit, workloads
        data = workloads.logistic_data(200, 5)
        trace = tracekit.sample(workloads.logistic, sys.argv[1], model_kwargs=data, draws=100)
        tracekit.posterior_predictive(trace, workloads.logistic, model_kwargs=data)
        print(trace.posterior_predictive["y"].mean().item())
    """
    variables = environment(JAX_PLATFORMS="cuda", XLA_PYTHON_CLIENT_PREALLOCATE="false")
    expected = np.mean(workloads.logistic_data(200, 5)["y"])
    assert python(code, target, env=variables) == pytest.approx(expected, abs=0.05)
