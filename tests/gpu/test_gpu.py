"""What only a GPU can show. `make gpu-check` runs these."""

import json
import os

import numpy as np
import pytest

import tracekit
from gpu_models import MODELS
from support import environment, python

PLATFORM = os.environ.get("TRACEKIT_GPU_PLATFORM")
pytestmark = pytest.mark.skipif(not PLATFORM, reason="`make gpu-check` runs it")

PRELUDE = """
        import json, sys, numpy as np, tracekit
        from gpu_models import MODELS

        def sample(name, target, **options):
            method = "vectorized" if sys.argv[2] == "cpu" else "auto"
            options = {"warmup": 100, "chains": 64, "chain_method": method} | options
            options |= {"progress": False, "resume": True}
            model, data = MODELS[name]
            return tracekit.sample(model, f"{sys.argv[1]}/{target}", (), data, **options)
"""


def on_the_device(code, folder, *more, **variables):
    """With no other backend to fall back on. Other tests share the card."""
    variables = {"JAX_PLATFORMS": PLATFORM, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"} | variables
    return python(PRELUDE + code, folder, PLATFORM, *more, env=environment(**variables))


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


def test_a_second_process_gives_the_same_draws_without_tracing_the_sampler(tmp_path):
    code = """
        from tracekit.samplers.programs import Programs

        if sys.argv[3] == "second":
            Programs._trace_loop = lambda *_: sys.exit("The sampler was traced again.")
        trace = sample("indexed", f"{sys.argv[3]}.zarr", draws=5)
        print(json.dumps(trace.posterior["scale"].values.tolist()))
    """
    cache = {"TRACEKIT_COMPILE_CACHE": str(tmp_path / "compiled")}
    first, second = (on_the_device(code, tmp_path, name, **cache) for name in ("first", "second"))
    assert first == second


def exact_mean_and_sd_of_the_scale(group, y):
    """Given the scale, each group's mean is normal. That leaves an integral in one dimension."""
    rows, scale = np.bincount(group), np.linspace(0.01, 4, 4000)
    variance = scale[:, None] ** 2 + 1 / rows
    misfit = ((np.bincount(group, y) / rows) ** 2 / variance + np.log(variance)).sum(axis=1)
    weights = np.exp(-(misfit + scale**2) / 2)
    mean = np.average(scale, weights=weights)
    return mean, np.sqrt(np.average((scale - mean) ** 2, weights=weights))


WAYS = {
    "4 chains": {"chains": 4, "warmup": None, "draws": 1000},
    "one chain": {"chains": 1, "warmup": 200, "draws": 1000},
    "sequential": {"chains": 2, "chain_method": "sequential", "warmup": 200, "draws": 500},
    "pooled": {"chains": 512, "pool_adaptation": True, "draws": 20},
    "low rank": {"adaptation": "low_rank", "warmup": 200, "draws": 100},
    "Stan's warmup": {"adaptation": "stan", "draws": 100},
}


@pytest.mark.parametrize("way", WAYS)
def test_a_hierarchy_is_right(tmp_path, way):
    code = """
        print(json.dumps(sample("indexed", "run.zarr", **json.loads(sys.argv[3])).status))
    """
    assert on_the_device(code, tmp_path, json.dumps(WAYS[way])) == "complete"
    scale = tracekit.open(tmp_path / "run.zarr").posterior["scale"].values
    mean, sd = exact_mean_and_sd_of_the_scale(**MODELS["indexed"][1])
    assert scale.mean() == pytest.approx(mean, abs=0.15 * sd)
    assert scale.std() == pytest.approx(sd, rel=0.12)


def test_predictions_and_loo_are_right(tmp_path):
    code = """
        trace, (model, data) = sample("indexed", "run.zarr", draws=50), MODELS["indexed"]
        tracekit.posterior_predictive(trace, model, model_kwargs=data, progress=False)
        means = trace.posterior["effect"].values[..., data["group"]]
        densities = np.exp(-((data["y"] - means) ** 2) / 2) / np.sqrt(2 * np.pi)
        print(json.dumps({
            "noise": (trace.posterior_predictive["y"].values - means).std(),
            "loo": tracekit.loo(trace, model, model_kwargs=data, progress=False).elpd,
            "unsmoothed": -np.log((1 / densities).mean(axis=(0, 1))).sum(),
        }))
    """
    found = on_the_device(code, tmp_path)
    assert found["noise"] == pytest.approx(1, abs=0.005)
    assert found["loo"] == pytest.approx(found["unsmoothed"], abs=0.5)


SHORT_OF_MEMORY = """
        import warnings, jax, workloads

        def sample_and_describe(**options):
            options |= {"chains": 256, "warmup": 100, "draws": 100, "progress": False}
            target, options["memory_budget"] = f"{sys.argv[1]}/run.zarr", "1GiB"
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                trace = tracekit.sample(workloads.plain, target, (2000,), **options)
            print(json.dumps({
                "draws": trace.draws,
                "group_size": trace.settings["group_size"],
                "sd": trace.posterior["x"][:, -1].std().item(),
                "warnings": " ".join(str(each.message) for each in caught),
            }))
"""
needs_a_card = pytest.mark.skipif(PLATFORM == "cpu", reason="JAX does not limit the CPU's memory")


@needs_a_card
def test_a_group_that_does_not_fit_the_device_is_split(tmp_path):
    """The process gets a hundredth of the card, which is too little for all chains at once."""
    code = SHORT_OF_MEMORY + "        sample_and_describe()"
    found = on_the_device(code, tmp_path, XLA_PYTHON_CLIENT_MEM_FRACTION="0.01")
    assert found["draws"] == 100
    assert f"group_size={found['group_size']}" in found["warnings"]
    assert found["sd"] == pytest.approx(1, abs=0.01)


@needs_a_card
def test_a_run_outlives_a_shortage_of_device_memory(tmp_path):
    """After the first commit, other arrays fill the device."""
    code = """
        taken = []

        def fill_the_device(trace):
            stats = jax.devices()[0].memory_stats()
            free = stats["bytes_limit"] - stats["peak_bytes_in_use"] - 2**20
            if not taken:
                taken.extend(jax.numpy.zeros(2**20, "int8") for _ in range(free // 2**20 + 100))

        sample_and_describe(callback=fill_the_device, commit_interval=0)
    """
    variables = {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.03", "XLA_PYTHON_CLIENT_PREALLOCATE": "true"}
    found = on_the_device(SHORT_OF_MEMORY + code, tmp_path, **variables)
    assert (found["draws"], found["group_size"]) == (100, 256)
    assert "ran out of memory" in found["warnings"]
    assert found["sd"] == pytest.approx(1, abs=0.01)
