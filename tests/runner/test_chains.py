"""Threads, devices, and a device's memory."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import BarkerMH

import tracekit
import workloads
from support import assert_same_bits, environment, python
from tracekit.run import memory
from tracekit.samplers import devices, jax_sampler


def model():
    workloads.outer(5)


def funnel():
    scale = numpyro.sample("scale", dist.LogNormal(0, 3))
    numpyro.sample("x", dist.Normal(0, scale).expand([9]))


@pytest.fixture(scope="module")
def alone(sample):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(memory, "cores", lambda: 1)
        return sample(model, chains=5, draws=300)


@pytest.mark.slow
def test_threads_give_the_same_draws_as_one(sample, alone, monkeypatch, capsys):
    """With 16 cores, each thread also appends on a second one."""
    monkeypatch.setattr(memory, "cores", lambda: 16)
    trace = sample(model, chains=5, draws=300, commit_interval=0.05, progress=True)
    assert "on 5 threads of cpu" in capsys.readouterr().err
    assert trace.settings["chain_method"] == "parallel"
    for group in alone.groups:
        assert_same_bits(alone[group], trace[group])


@pytest.mark.slow
@pytest.mark.parametrize("method", ["auto", "vectorized"])
def test_uneven_chains_use_every_device_and_a_resume_keeps_their_groups(sample, target, method):
    """With a kernel that is quick to compile, as that is done for each device."""
    chains = 6 if method == "auto" else 7
    flags = "--xla_force_host_platform_device_count=4"
    used = python(
        """
        import json, sys, tracekit, test_chains
        from tracekit.samplers.devices import CompiledPrograms

        used, advance = set(), CompiledPrograms.advance

        def noting(*arguments, **options):
            state, *rest = advance(*arguments, **options)
            used.add(state.potential_energy.device.id)
            return state, *rest

        CompiledPrograms.advance = noting
        options = {"chain_method": sys.argv[2], "chains": int(sys.argv[3]), "commit_interval": 0.05}
        kernel = test_chains.BarkerMH(test_chains.model)
        tracekit.sample(kernel, sys.argv[1], draws=200, warmup=40, **options)
        print(json.dumps(sorted(used)))
        """,
        target,
        method,
        chains,
        env=environment(XLA_FLAGS=flags),
    )
    assert used == [0, 1, 2, 3]
    options = {"draws": 300, "warmup": 40, "chains": chains, "resume": True, "progress": False}
    trace = tracekit.sample(BarkerMH(model), target, **options)
    assert len(np.unique(trace.posterior["x"][:, -1, 0])) == chains
    assert trace.settings["group_size"] == (1 if method == "auto" else 2)
    if method == "auto":
        assert_same_bits(sample(BarkerMH(model), chains=6, draws=300).posterior, trace.posterior)


@pytest.mark.parametrize("place", ["advance", "record"])
@pytest.mark.slow
def test_after_running_out_of_device_memory_the_run_continues_in_smaller_blocks(
    sample, alone, monkeypatch, place
):
    usual, first = getattr(devices.CompiledPrograms, place), []

    def failing(compiled, *arguments, **options):
        first.append(compiled)
        if compiled is first[0] and len(first) > 6:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return usual(compiled, *arguments, **options)

    monkeypatch.setattr(devices.CompiledPrograms, place, failing)
    with pytest.warns(tracekit.TracekitWarning, match="smaller blocks"):
        trace = sample(model, chains=5, draws=300)
    assert first[-1].block == first[0].block // 2
    np.testing.assert_allclose(trace.posterior["z"], alone.posterior["z"], atol=1e-3)


def test_running_out_of_memory_in_the_smallest_block_ends_the_run_resumably(sample, monkeypatch):
    def failing(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")

    monkeypatch.setattr(devices.CompiledPrograms, "record", failing)
    monkeypatch.setattr(jax_sampler.JaxSampler, "_shrink", lambda *_: False)
    with pytest.raises(tracekit.ModelError, match="Out of memory"):
        sample(model)


@pytest.mark.slow
def test_groups_are_as_large_as_the_devices_free_memory_allows(sample, monkeypatch):
    needs, device_bytes = [], devices.CompiledPrograms.device_bytes

    def noting(compiled):
        needs.append(device_bytes(compiled))
        return needs[-1]

    monkeypatch.setattr(devices.CompiledPrograms, "device_bytes", noting)
    monkeypatch.setattr(jax_sampler, "free_memory", lambda _: 1_400_000)
    trace = sample(model, chains=7, chain_method="vectorized", pool_adaptation=True)
    size = trace.settings["group_size"]
    assert 1 < size < 7
    assert needs[-1] < 1_400_000 < needs[0]
    steps = trace.sample_stats["step_size"][:, -1].values
    assert len(set(steps[:size])) == 1
    assert len(set(steps)) == -(-7 // size)


@pytest.mark.slow
def test_a_model_that_fails_mid_run_keeps_its_draws(target):
    calls = iter(range(62))

    def model():
        x = numpyro.sample("x", dist.Normal())
        x = jax.lax.stop_gradient(x)
        numpyro.deterministic("y", jax.pure_callback(lambda x: x + 0 * next(calls), x, x))

    with pytest.raises(
        tracekit.ModelError, match="Sampling failed: JaxRuntimeError: StopIteration"
    ):
        tracekit.sample(
            model, target, draws=50, warmup=10, chains=2, progress=False, chain_method="sequential"
        )
    trace = tracekit.open(target)
    assert (trace.status, trace.chain_draws[0]) == ("failed", 50)


@pytest.mark.slow
def test_the_warnings_count_what_the_stored_statistics_show(target):
    options = {"draws": 300, "warmup": 100, "chains": 2, "max_tree_depth": 4, "target_accept": 0.4}
    with pytest.warns(tracekit.TracekitWarning) as caught:
        trace = tracekit.sample(funnel, target, adaptation="stan", progress=False, **options)
    messages = [str(warning.message) for warning in caught]
    diverged, saturated = (each for each in messages if "transitions after warmup" in each)
    assert diverged.startswith(f"{trace.sample_stats['diverging'].sum().item()} of 600")
    assert saturated.startswith(f"{trace.sample_stats['reached_max_tree_depth'].sum().item()} of")
    assert "maximum tree depth of 4" in saturated


@pytest.mark.slow
@pytest.mark.both
@pytest.mark.parametrize("precision", ["float64", "float32"])
def test_data_that_are_sharded_over_devices_stay_so_and_give_the_posterior(target, precision):
    script = """
        import json, sys, jax, numpy as np, numpyro, numpyro.distributions as dist, tracekit
        from jax.sharding import NamedSharding, PartitionSpec
        from tracekit.samplers import devices

        def model(x, group, y):
            effect = numpyro.sample("effect", dist.Normal(0, 100).expand([2]))
            numpyro.sample("y", dist.Normal(x + effect[group]), obs=y)

        def noting(*arguments, compile_loops=devices.compile_loops, **options):
            (program,) = compile_loops(*arguments, **options)
            parts = [a.addressable_shards[0].data.shape for a in program.arrays if a.size > 1]
            assert parts == [(100,), (100,)], parts
            return [program]

        devices.compile_loops = noting
        jax.config.update("jax_enable_x64", True)
        rows = NamedSharding(jax.make_mesh((4,), ("rows",)), PartitionSpec("rows"))
        (x, noise), group = np.random.default_rng(0).normal(size=(2, 400)), np.arange(400) % 2
        y = x + 3 * group + noise
        data = jax.device_put(x, rows), group, jax.device_put(y, rows)
        options = dict(chains=2, warmup=60, precision=sys.argv[2], resume=True, progress=False)
        for draws in (20, 200):
            trace = tracekit.sample(model, sys.argv[1], data, draws=draws, **options)
        effect = trace.posterior["effect"].values
        expected = (y - x).reshape(-1, 2).mean(axis=0)
        np.testing.assert_allclose(effect.mean(axis=(0, 1)), expected, atol=0.02)
        np.testing.assert_allclose(effect.std(axis=(0, 1)), 200**-0.5, rtol=0.25)
        found = tracekit.log_likelihood(trace, model, data, progress=False).log_likelihood["y"]
        squares = (y - x - effect[..., group]) ** 2
        np.testing.assert_allclose(found, -(squares + np.log(2 * np.pi)) / 2, rtol=1e-4)
        print(json.dumps(trace.status))
    """
    variables = environment(XLA_FLAGS="--xla_force_host_platform_device_count=4")
    assert python(script, target, precision, env=variables) == "complete"
