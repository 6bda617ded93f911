"""`pm.sample` inside `tracekit.pymc_sampler`. tests/libraries has Bambi and PyMC-Marketing."""

import inspect
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tracekit
from support import assert_same_bits, snapshot, spy_sink, write
from tracekit.models.arguments import Call
from tracekit.models.frontends import load_model
from tracekit.samplers.starts import check_initial_values
from tracekit.target import location_beside, resolve_target

pm = pytest.importorskip("pymc")
from tracekit.integrations.pymc_arguments import translate  # noqa: E402

SHORT = {"draws": 30, "tune": 40, "chains": 2, "progressbar": False}


@pytest.fixture(scope="module")
def model():
    with pm.Model(coords={"town": ["a", "b", "c"]}) as model:
        mu, scale = pm.Normal("mu"), pm.HalfNormal("scale")
        pm.Deterministic("twice", 2 * mu)
        pm.Normal("y", mu, scale, observed=[0.3, 1.2, 0.8], dims="town")
        pm.Normal("other", mu, observed=0.1)
    return model


def options_for(model, block=None, **arguments):
    return translate({"model": model, **arguments}, block or {}).options


def test_arguments_are_mapped_and_those_that_libraries_always_pass_are_accepted(model):
    always = {"init": "auto", "n_init": 50_000, "cores": None, "nuts_sampler": "pymc"}
    assert options_for(
        model,
        **SHORT,
        **always,
        random_seed=7,
        target_accept=0.9,
        nuts={"max_treedepth": 6},
        initvals=[{model["mu"]: 1.0}, None],
        var_names=["mu"],
        discard_tuned_samples=False,
        idata_kwargs={"log_likelihood": True, "dims": {"mu": []}, "include_transformed": False},
    ) == {
        "draws": 30,
        "warmup": 40,
        "chains": 2,
        "progress": False,
        "seed": 7,
        "target_accept": 0.9,
        "max_tree_depth": 6,
        "initial_values": [{"mu": 1.0}, {}],
        "var_names": ["mu"],
        "save_warmup": True,
        "log_likelihood": True,
        "dims": {"mu": []},
    }
    assert [options_for(model, cores=cores)["chains"] for cores in (1, 6)] == [2, 6]
    with pytest.warns(match="in place of nuts_sampler='nutpie'"):
        options_for(model, nuts_sampler="nutpie")


@pytest.mark.parametrize("kind", [np.random.default_rng, np.random.RandomState, lambda n: [n, 1]])
def test_equal_seeds_of_any_kind_give_one_seed(model, kind):
    first, again, other = (options_for(model, random_seed=kind(n))["seed"] for n in (1, 1, 2))
    assert first == again != other


@pytest.mark.filterwarnings("error")
def test_the_blocks_options_win_and_silently_only_over_a_default(model):
    assert options_for(model, {"draws": 50, "thin": 2}, draws=1000)["draws"] == 50
    with pytest.warns(match="draws=50, which is used in place of the 300"):
        options_for(model, {"draws": 50}, draws=300)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"step": object()}, "honour step.*pymc_backend"),
        ({"init": "advi"}, "init='advi'"),
        ({"return_inferencedata": False}, "return_inferencedata=False"),
        ({"callback": print}, "honour callback"),
        ({"trace": object()}, "honour trace"),
        ({"nuts": {"step_scale": 0.1}}, "step_scale in nuts"),
        ({"idata_kwargs": {"include_transformed": True}}, "include_transformed in idata_kwargs"),
        ({"idata_kwargs": {"log_likelihood": ["yy"]}}, "Did you mean 'y'"),
        ({"idata_kwargs": {"log_prior": True}, "var_names": ["mu"]}, "Add 'scale'"),
        ({"target_accept": 0.9, "nuts": {"target_accept": 0.8}}, "target_accept twice"),
        ({"tunes": 5}, "honour tunes"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(model, target, arguments, message):
    original = pm.sample
    with pytest.raises(tracekit.InputError, match=message), tracekit.pymc_sampler(target):
        pm.sample(model=model, **arguments)
    assert pm.sample is pm.sampling.sample is pm.sampling.mcmc.sample is original
    assert not target.exists()


def test_the_block_checks_its_options_and_its_target_on_entry(target):
    with pytest.raises(tracekit.InputError, match=r"not 'tune'.*'warmup'"):
        tracekit.pymc_sampler(target, tune=5).__enter__()
    with pytest.raises(tracekit.SinkError, match="No installed sink"):
        tracekit.pymc_sampler("run.txt").__enter__()


@pytest.mark.filterwarnings("ignore:Nothing in the block called")
def test_pm_sample_is_replaced_only_inside_the_block(model, target):
    original = pm.sample
    with tracekit.pymc_sampler(target):
        kept = pm.sample
        assert kept is not original
        assert inspect.signature(kept) == inspect.signature(original)
        with pytest.raises(KeyboardInterrupt), tracekit.pymc_sampler(target):
            raise KeyboardInterrupt
        assert pm.sample is kept
        with ThreadPoolExecutor() as pool, pytest.raises(tracekit.TracekitError, match="Another"):
            pool.submit(tracekit.pymc_sampler(target).__enter__).result()
    assert pm.sample is original
    with pytest.raises(ValueError, match="partial traces"):  # which is PyMC's own message
        kept(model=model, trace=[])


def test_a_block_in_which_nothing_samples_says_so(target):
    with pytest.warns(match="Nothing in the block called"), tracekit.pymc_sampler(target):
        pass


@pytest.mark.parametrize(
    ("first", "third"),
    [
        ("/a.b/run.zarr/", "/a.b/run-3.zarr"),
        ("https://host/run.nc?k=v.1", "https://host/run-3.nc?k=v.1"),
    ],
)
def test_a_later_run_is_numbered_beside_the_first(first, third):
    assert location_beside(resolve_target(first), "-3") == third


@pytest.mark.slow
@pytest.mark.both
def test_the_result_is_lazy_and_of_pymcs_type_and_a_second_run_resumes_its_own(model, target):
    reads = []
    sink = spy_sink(read=lambda array, _: reads.append(array.path))
    for_result = {"log_likelihood": ["y"], "log_prior": True}

    def block(draws):
        with tracekit.pymc_sampler(target, resume=True, sink=sink) as traces, model:
            first = pm.sample(**SHORT | {"draws": draws}, idata_kwargs=for_result)
            second = pm.sample(draws, **{k: v for k, v in SHORT.items() if k != "draws"})
        return first, second, traces

    first, second, traces = block(20)
    reads.clear()
    assert (second.posterior["twice"] == 2 * second.posterior["mu"]).all()
    assert "posterior/twice" in reads
    assert type(first) is type(pm.sample(2, tune=2, chains=1, model=model, nuts_sampler="pymc"))
    assert (list(first.log_likelihood), set(first.log_prior)) == (["y"], {"mu", "scale"})
    assert traces[0].settings["seed"] != traces[1].settings["seed"]
    assert pm.sample_posterior_predictive(first, model).posterior_predictive["y"].shape == (
        2,
        20,
        3,
    )

    shorter = [trace.posterior.compute() for trace in traces]
    block(30)
    for before, name in zip(shorter, ("run.zarr", "run-2.zarr"), strict=True):
        longer = tracekit.open(target.with_name(name))
        assert longer.draws == 30
        assert_same_bits(before, longer.posterior.isel(draw=slice(20)))


@pytest.mark.slow
def test_overwriting_passes_over_a_numbered_trace_that_is_not_the_blocks_own(model, target):
    write(unrelated := target.with_name("run-2.zarr"))
    before = snapshot(unrelated)
    for draws in (10, 20):
        with tracekit.pymc_sampler(target, overwrite=True):
            for _ in range(2):
                pm.sample(model=model, **SHORT | {"draws": draws})
    assert snapshot(unrelated) == before
    assert sorted(path.stem for path in target.parent.iterdir()) == ["run", "run-2", "run-3"]
    assert tracekit.open(target.with_name("run-3.zarr")).draws == 20


@pytest.mark.slow
def test_a_run_that_stops_before_its_draws_is_not_passed_on_as_a_fit(model, target):
    with pytest.raises(tracekit.TracekitError, match="stopped before"):  # noqa: SIM117
        with tracekit.pymc_sampler(target, max_time=0):
            pm.sample(model=model, **SHORT | {"tune": 200_000})


def test_an_initial_value_may_be_on_the_samplers_scale(model):
    loaded = load_model(model, Call((), {}), sampled=True)
    hint = loaded.density.start_hint(
        check_initial_values(loaded, {"scale_log__": -2}), seed=0, chain=0
    )
    assert hint["exact"] == {"scale_log__": pytest.approx(-2)}
    with pytest.raises(tracekit.InputError, match="both 'scale' and 'scale_log__'"):
        check_initial_values(loaded, {"scale": 1, "scale_log__": 0})
