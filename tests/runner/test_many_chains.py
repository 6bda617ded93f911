"""Vectorized chains that do not wait for each other's trees, and hundreds of short ones."""

import re

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import tracekit
from interruptions import assert_same_run, run_to_the_end, stop_at
from support import assert_same_bits
from tracekit.samplers import devices, jax_sampler
from tracekit.samplers.jax_sampler import JaxSampler

pytestmark = pytest.mark.filterwarnings("ignore:.* transitions after warmup|Stopped by")

# The tests share these, and so one compiled program. Warmup learns a centring and directions.
OPTIONS = {"chains": 8, "chain_method": "vectorized", "warmup": 150, "draws": 400, "thin": 2}
SCALES = np.geomspace(0.01, 100, 20)


def hierarchy():
    scale = numpyro.sample("scale", dist.HalfCauchy())
    effect = numpyro.sample("effect", dist.Normal(0, scale).expand([4]))
    numpyro.sample("y", dist.Normal(effect.cumsum()), obs=np.array([0.5, 3.0, -2.0, 1.0]))


def run(target, **options):
    options = {"save_warmup": True, "resume": True, "progress": False, **OPTIONS, **options}
    return tracekit.sample(hierarchy, target, **options)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return run(tmp_path_factory.mktemp("many") / "run.zarr")


@pytest.mark.slow
@pytest.mark.both
def test_neither_the_budget_nor_the_blocks_nor_a_stop_changes_a_draw(
    unbroken, tmp_path, monkeypatch
):
    """The centring changes after iterations 10, 25 and 75, and the directions after 10, 20, 30."""
    small = run(tmp_path / "small.zarr", memory_budget="8MiB", commit_interval=0)
    assert_same_run(small, unbroken)
    stop_at(monkeypatch, 25, 33, 151)
    stopped, stops = run_to_the_end(run, tmp_path / "stopped.zarr", memory_budget="1GiB")
    assert stops == 3
    assert_same_run(stopped, unbroken)


@pytest.mark.slow
def test_a_chains_draws_do_not_depend_on_the_others(tmp_path):
    starts = [{"scale": 1.0}] * 8
    usual = run(tmp_path / "usual.zarr", initial_values=starts)
    changed = run(tmp_path / "changed.zarr", initial_values=[{"scale": 50.0}, *starts[1:]])
    assert not usual.posterior.sel(chain=0).equals(changed.posterior.sel(chain=0))
    assert_same_bits(*(trace.posterior.isel(chain=slice(1, None)) for trace in (usual, changed)))


@pytest.mark.slow
def test_a_block_is_as_long_as_its_busiest_chain_since_none_waits_for_a_tree(target, monkeypatch):
    advance, work = JaxSampler.advance, []

    def in_one_block(sampler, state, limits, *rest):
        state, block = advance(sampler, state, limits._replace(max_work=2**29), *rest)
        work.append(block.work)
        return state, block

    monkeypatch.setattr(JaxSampler, "advance", in_one_block)
    steps = run(target, thin=1, max_step_halvings=0).sample_stats["n_steps"].values
    rounded = 4 * np.ceil((steps + 1) / 4)  # With no halving, a tree idles for one step.
    assert work[-1] == rounded.sum(axis=1).max() < rounded.max(axis=0).sum()


@pytest.mark.slow
def test_after_running_out_of_memory_a_group_is_computed_in_parts(unbroken, target, monkeypatch):
    """The error is a ValueError, as it is from some versions of jaxlib."""
    advance, calls = devices.CompiledPrograms.advance, []

    def failing(compiled, state, limits, spare, **options):
        calls.append(compiled.size.part_size)
        if compiled.size.part_size == 8 and state.i[0] >= 150:
            raise ValueError("RESOURCE_EXHAUSTED: Out of memory")
        return advance(compiled, state, limits, spare, **options)

    monkeypatch.setattr(devices.CompiledPrograms, "advance", failing)
    with pytest.warns(tracekit.TracekitWarning, match="computing 4 of a group's 8 chains"):
        trace = run(target)
    assert (calls[-1], trace.settings["group_size"], trace.status) == (4, 8, "complete")
    first, expected = (each.posterior["effect"][:, :2] for each in (trace, unbroken))
    np.testing.assert_allclose(first, expected, atol=1e-2)


@pytest.mark.slow
def test_a_group_size_that_the_user_gave_is_kept_on_a_small_device(target, monkeypatch):
    monkeypatch.setattr(jax_sampler, "free_memory", lambda _: 1000)
    with pytest.warns(tracekit.TracekitWarning, match=r"computing \d of a group's 8 chains"):
        trace = run(target, group_size=8, adaptation="stan", draws=4, warmup=4)
    assert trace.settings["group_size"] == 8
    assert len(np.unique(trace.posterior["scale"][:, -1])) == 8


@pytest.mark.slow
def test_256_pooled_chains_need_only_50_iterations_of_warmup(target, capsys):
    def badly_scaled():
        numpyro.sample("x", dist.Normal(3 * SCALES, SCALES))

    options = {"chains": 256, "warmup": 50, "draws": 8, "pool_adaptation": True}
    trace = tracekit.sample(badly_scaled, target, **options)
    scores = trace.posterior["x"].values / SCALES - 3
    assert abs(scores.mean(axis=(0, 1))).max() < 0.1
    np.testing.assert_allclose(scores.std(axis=(0, 1)), 1, atol=0.1)
    assert trace.sample_stats["n_steps"].mean() < 10
    assert 0.7 < trace.sample_stats["acceptance_rate"].mean() < 0.95
    said = capsys.readouterr().err
    assert re.search(r"Checked nested R-hat across 16 superchains \(largest 1\.0", said)
    assert "Warning" not in said
    assert sum(path.is_file() for path in target.rglob("*")) < 60


@pytest.mark.parametrize("adaptation", ["stan", pytest.param("fisher", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_superchains_start_together_and_are_warned_of_until_they_forget_it(target, adaptation):
    def wide():
        numpyro.sample("x", dist.Normal(0, 100))

    options = {"chains": 64, "superchains": 4, "warmup": 0, "draws": 4, "step_size": 1e-4}
    options |= {"max_tree_depth": 1, "adaptation": adaptation, "chain_method": "vectorized"}
    with pytest.warns(tracekit.TracekitWarning) as caught:
        trace = tracekit.sample(wide, target, progress=False, **options)
    assert any(re.search("superchains disagree on .*'x'", str(each.message)) for each in caught)
    ends = trace.posterior["x"].values[:, -1].reshape(4, 16)
    assert np.ptp(ends, axis=1).max() < 0.01 < np.ptp(ends[:, 0])
    assert len(np.unique(ends)) > 32
    with pytest.raises(tracekit.ResumeError, match="superchains was 4 and is now 8"):
        tracekit.sample(wide, target, resume=True, **options | {"superchains": 8})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"superchains": 3}, "must split the 8 chains into equal groups"),
        ({"superchains": 1}, "superchains must be"),
        (
            {"superchains": 2, "initial_values": [{"scale": 1.0 + n} for n in range(8)]},
            "each 4 consecutive entries of initial_values must be the same",
        ),
    ],
)
def test_superchains_that_cannot_be_formed_are_refused(target, options, message):
    with pytest.raises(tracekit.InputError, match=message):
        run(target, **options)


@pytest.mark.parametrize(
    ("platform", "chosen", "used"),
    [("cpu", None, None), ("gpu", None, "highest"), ("cpu", "bfloat16", "bfloat16")],
)
@pytest.mark.slow
def test_products_have_full_precision_unless_the_user_chose_otherwise(
    target, monkeypatch, platform, chosen, used
):
    """A CPU has it anyway, and is several times slower if it is asked for it."""
    monkeypatch.setattr("tracekit.models.compiling.runs_on_cpu", lambda: platform == "cpu")
    seen = set()

    def model():
        seen.add(jax.default_matmul_precision.value)
        numpyro.sample("y", dist.Normal(numpyro.sample("x", dist.Normal())), obs=0.0)

    with jax.default_matmul_precision(chosen):
        kernel = numpyro.infer.BarkerMH(model)  # It is quick to compile.
        trace = tracekit.sample(kernel, target, warmup=0, draws=2, chains=2, progress=False)
        tracekit.log_likelihood(trace, model, progress=False)
        assert jax.default_matmul_precision.value == chosen
    assert seen == {used}
    assert trace.settings["matmul_precision"] == (chosen or "highest")
