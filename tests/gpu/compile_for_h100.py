"""What the programs that tracekit compiles for an H100 contain. `make gpu-compile` runs this.

For each fault, a second test removes its remedy and finds the fault again.
"""

import functools
import tempfile

import jax
import numpyro
import pytest
from h100 import collecting_programs

import tracekit
from gpu_models import MODELS, indexed, indexed_data
from tracekit.models import compiling
from tracekit.samplers import programs as tracing

pytestmark = pytest.mark.filterwarnings("ignore::tracekit.TracekitWarning")

STEPS_PER_ROUND = 8
MAX_KERNELS = {"regression": 30, "indexed": 32, "irt": 64}
"""In irt, most are the model's own. Fusing the gradient's sums would save three, and be slower."""

# Warmup is long enough for the default metric and centring. "advance 2" is for the draws after it.
OPTIONS = {"chains": 64, "chain_method": "vectorized", "warmup": 150, "draws": 2, "progress": False}


def programs_of_run(model, data, stop_at=None, **options):
    with tempfile.TemporaryDirectory() as folder, collecting_programs(stop_at=stop_at) as found:
        tracekit.sample(model, f"{folder}/run.zarr", (), data, **OPTIONS | options)
    return found


@functools.cache
def all_programs(name):
    """Return the programs of a run and of its analyses. Shallow trees keep warmup short."""
    model, data = MODELS[name]
    precision = "float64" if name == "indexed" else "float32"  # Only float32 can become TF32.
    with tempfile.TemporaryDirectory() as folder:
        with collecting_programs() as found:
            options = OPTIONS | {"max_tree_depth": (1, 10), "draws": 1, "precision": precision}
            trace = tracekit.sample(model, f"{folder}/run.zarr", (), data, **options)
        for analysis in (tracekit.log_likelihood, tracekit.posterior_predictive):
            with collecting_programs(stop_at="run") as its_own:
                analysis(trace, model, model_kwargs=data, progress=False)
            found[analysis.__name__] = its_own["run"]
    assert {"_start_chains", "advance", "record", "_checksums"} < found.keys()
    return found


def for_model(name):
    """Keep a model's tests on one worker, which then compiles its programs once."""
    return pytest.mark.xdist_group(name)


EACH_MODEL = [pytest.param(name, marks=for_model(name)) for name in MODELS]


@pytest.mark.parametrize("fault", ["tf32", "atomics", "host_callbacks"])
@pytest.mark.parametrize("name", EACH_MODEL)
def test_no_program_has(name, fault):
    found = {title: getattr(program, fault)() for title, program in all_programs(name).items()}
    assert not any(found.values()), found


@pytest.mark.parametrize("name", EACH_MODEL)
def test_a_step_after_warmup_has_few_kernels_and_seldom_waits(name, record_property):
    cost = all_programs(name)["advance 2"].cost_of_leapfrog_loop()
    record_property("step", (name, cost["kernels"] / STEPS_PER_ROUND, 1 / STEPS_PER_ROUND))
    assert cost["waits"] == 1
    assert all_programs(name)["advance"].cost_of_leapfrog_loop()["waits"] / STEPS_PER_ROUND <= 1 / 4
    assert cost["kernels"] / STEPS_PER_ROUND <= MAX_KERNELS[name]


@for_model("indexed")
def test_the_gradient_of_an_index_needs_no_sort_and_little_scratch():
    found = programs_of_run(indexed, indexed_data(100_000), stop_at="advance 2", chains=256)
    for title in ("_start_chains", "advance", "advance 2"):
        assert not found[title].sorts()
        assert found[title].scratch_bytes() < 20 * 2**20


@for_model("indexed")
def test_a_run_that_need_not_be_reproducible_adds_integers_too():
    """Atomic additions of floats would make it several times slower."""
    options = {"adaptation": "stan", "reproducible": False}
    found = programs_of_run(*MODELS["indexed"], stop_at="advance", **options)
    assert not found["advance"].atomics()


@for_model("without remedies")
def test_with_xlas_own_remedy_it_needs_both(monkeypatch):
    monkeypatch.setattr(compiling, "scatter_add_in_any_order", jax.lax.scatter_add_p.bind)
    found = programs_of_run(indexed, indexed_data(100_000), stop_at="advance", chains=256)
    assert found["advance"].sorts()
    assert found["advance"].scratch_bytes() > 200 * 2**20


@for_model("regression")
def test_device_memory_does_not_depend_on_the_number_of_draws():
    few = all_programs("regression")
    many = programs_of_run(
        *MODELS["regression"], stop_at="record", draws=10**6, precision="float32"
    )
    for title in ("advance", "advance 2", "record"):
        assert many[title].device_bytes() == few[title].device_bytes()


@for_model("without remedies")
def test_numpyros_tree_waits_at_every_step_and_jaxs_sums_have_atomics(record_property, monkeypatch):
    monkeypatch.setattr(compiling, "scatter_add_in_any_order", jax.lax.scatter_add_p.bind)
    options = {"adaptation": "stan", "reproducible": False}
    program = programs_of_run(*MODELS["indexed"], stop_at="advance", **options)["advance"]
    cost = program.cost_of_leapfrog_loop()
    record_property("step", ("indexed, NumPyro's tree", cost["kernels"], cost["waits"]))
    assert cost["waits"] >= 2
    assert program.atomics()


@for_model("without remedies")
def test_with_jaxs_own_precision_a_product_rounds_to_tf32():
    with jax.default_matmul_precision("default"):
        options = {"adaptation": "stan", "reproducible": False, "precision": "float32"}
        found = programs_of_run(*MODELS["regression"], stop_at="advance", **options)
    assert found["advance"].tf32() > {"allowed"}


@for_model("without remedies")
def test_a_host_callback_is_found():
    def printing():
        jax.debug.print("{}", numpyro.sample("x", numpyro.distributions.Normal()))

    found = programs_of_run(printing, {}, stop_at="advance", chains=2, adaptation="stan")
    assert found["advance"].host_callbacks()


@for_model("without remedies")
def test_a_buffer_that_holds_all_draws_is_found(monkeypatch):
    def device_bytes(draws):
        monkeypatch.setattr(tracing, "_MAX_POSITIONS", draws)
        options = {"adaptation": "stan", "draws": draws}
        found = programs_of_run(*MODELS["regression"], stop_at="record", **options)
        return found["record"].device_bytes()

    assert device_bytes(100) < device_bytes(200)
