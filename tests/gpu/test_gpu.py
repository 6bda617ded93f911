"""What only a GPU can show. `make gpu-check` runs these, each in a process of its own."""

import os

import pytest

from support import environment, python

PLATFORM = os.environ.get("TRACEKIT_GPU_PLATFORM")
pytestmark = pytest.mark.skipif(not PLATFORM, reason="`make gpu-check` runs it")

PRELUDE = """
        import json, sys, numpy as np, tracekit
        from gpu_models import MODELS

        def sample(name, target, **options):
            options |= {"warmup": 100, "chains": 64, "progress": False, "resume": True}
            options["chain_method"] = "vectorized" if sys.argv[2] == "cpu" else "auto"
            model, data = MODELS[name]
            return tracekit.sample(model, f"{sys.argv[1]}/{target}", (), data, **options)
"""


def on_the_device(code, folder, *more):
    """With no other backend to fall back on."""
    return python(PRELUDE + code, folder, PLATFORM, *more, env=environment(JAX_PLATFORMS=PLATFORM))


@pytest.mark.parametrize("precision", ["float64", "float32"])
def test_a_regression_and_its_log_likelihood_are_right(tmp_path, precision):
    """In TF32, its trees would reach their greatest depth."""
    code = """
        trace = sample("regression", "run.zarr", draws=50, precision=sys.argv[3])
        model, data = MODELS["regression"]
        x, y, beta = data["x"], data["y"], trace.posterior["beta"].values
        covariance = np.linalg.inv(x.T @ x / 0.1**2 + np.eye(x.shape[1]) / 10**2)
        scores = (beta - covariance @ x.T @ y / 0.1**2) / np.sqrt(np.diag(covariance))
        tracekit.log_likelihood(trace, model, model_kwargs=data, progress=False)
        expected = -((y - beta[0] @ x.T) / 0.1) ** 2 / 2 - np.log(0.1 * np.sqrt(2 * np.pi))
        print(json.dumps({
            "method": trace.settings["chain_method"],
            "steps": trace.sample_stats["n_steps"].mean().item(),
            "largest_error": abs(scores.mean(axis=(0, 1))).max(),
            "spread": scores.std(),
            "likelihood_error": abs(trace.log_likelihood["y"][0].values - expected).max(),
        }))
    """
    found = on_the_device(code, tmp_path, precision)
    assert found["method"] == "vectorized"
    assert found["steps"] < 30
    assert found["largest_error"] < 0.1
    assert found["spread"] == pytest.approx(1, abs=0.03)
    assert found["likelihood_error"] < 0.02


def test_an_indexed_model_gives_the_same_draws_in_one_part_or_two(tmp_path):
    """With atomic additions in its gradient, no two runs would agree."""
    code = """
        whole = sample("indexed", "whole.zarr", draws=50)
        sample("indexed", "parts.zarr", draws=20, memory_budget="1GiB")
        parts = sample("indexed", "parts.zarr", draws=50, memory_budget="128MiB")
        print(json.dumps([whole[group].equals(parts[group]) for group in whole.groups]))
    """
    assert set(on_the_device(code, tmp_path)) == {True}
