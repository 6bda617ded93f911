import os
import uuid

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax._src import compilation_cache
from jax.scipy import special, stats
from scipy.stats import norm

import tracekit
from tracekit.models.cache import compile_cache
from tracekit.models.hoisting import hoist
from tracekit.models.jax_private import cache_writes
from tracekit.samplers.jax_sampler import JaxSampler
from tracekit.samplers.nuts.kernel import FisherNUTS


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TRACEKIT_COMPILE_CACHE", str(tmp_path / "ours"))
    return tmp_path / "ours"


def compile_something():
    with compile_cache(), cache_writes(True):
        return jax.jit(lambda x: 3 * x).lower(1.0).compile()(2.0)


def test_it_is_used_and_jaxs_settings_are_put_back(folder):
    before = dict(jax.config.values)
    compile_something()
    entries = list(folder.rglob("*-cache"))
    assert entries
    assert dict(jax.config.values) == before
    jax.jit(lambda x: 4 * x)(1.0)
    assert list(folder.rglob("*-cache")) == entries


def test_it_can_be_turned_off(folder, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("TRACEKIT_COMPILE_CACHE", "off")
    compile_something()
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    ("name", "value"), [("jax_enable_compilation_cache", False), ("jax_compilation_cache_dir", "x")]
)
def test_the_users_own_setting_is_left_alone(folder, name, value):
    usual = jax.config.values[name]
    jax.config.update(name, value)
    try:
        with compile_cache():
            assert jax.config.values[name] == value
    finally:
        jax.config.update(name, usual)
    assert not folder.exists()


@pytest.mark.filterwarnings("error")
def test_an_entry_that_a_kill_cut_short_is_dropped_in_silence(folder):
    compile_something()
    for entry in folder.rglob("*-cache"):
        os.truncate(entry, 20)
    assert compile_something() == 6
    assert not list(folder.rglob("*-cache"))


SECRET = np.array([1.2345678901, -7.6543210987, 3.1415092653, 9.8765012345])


def cached_bytes(folder):
    """Return the contents of all the entries, which JAX compresses."""
    entries = [path.read_bytes() for path in folder.rglob("*-cache")]
    return b"".join(map(compilation_cache.decompress_executable, entries))


def closing_over(y):
    @jax.jit
    def shifted(mu):
        return mu + y[::-1]

    def model():
        mu = numpyro.sample("mu", dist.Normal())
        total, _ = jax.lax.scan(lambda sum_, _: (sum_ + shifted(mu), None), jnp.zeros(4), length=2)
        numpyro.deterministic("total", jax.lax.cond(mu > 0, lambda: shifted(mu), lambda: total))
        numpyro.sample("y", dist.Normal(total - 2 * y[::-1] - mu, 10), obs=y)

    return model


def in_pymc(y):
    import pymc as pm

    with pm.Model() as model:
        mu = pm.Normal("mu")
        pm.Deterministic("total", mu + pm.Data("x", y[::-1]))
        pm.Normal("y", mu, 10, observed=y)
    return model


OPTIONS = {"chains": 2, "warmup": 100, "draws": 300, "progress": False}


@pytest.mark.slow
@pytest.mark.both
@pytest.mark.filterwarnings("ignore::tracekit.TracekitWarning")
@pytest.mark.parametrize("make", [closing_over, in_pymc])
def test_data_stay_out_of_it_and_a_refit_compiles_nothing(folder, tmp_path, make):
    entries = []
    for shift in (0, 50):
        y = SECRET + shift
        trace = tracekit.sample(make(y), tmp_path / f"{shift}.zarr", **OPTIONS)
        tracekit.log_likelihood(trace, make(y), progress=False)
        mu = trace.posterior["mu"].values
        assert mu.mean() == pytest.approx(y.sum() / 104, abs=0.3)
        np.testing.assert_allclose(trace.log_likelihood["y"], norm.logpdf(y, mu[..., None], 10))
        entries.append(set(folder.rglob("*-cache")))
    assert any("advance" in entry.name for entry in entries[0])
    assert entries[1] == entries[0]
    assert not [value for value in SECRET if value.tobytes() in cached_bytes(folder)]


def test_that_search_finds_data_which_are_compiled_in(folder):
    with compile_cache(), cache_writes(True), jax.enable_x64(True):
        jax.jit(lambda x: x * SECRET).lower(1.0).compile()
    assert SECRET[0].tobytes() in cached_bytes(folder)


@pytest.mark.parametrize("as_argument", [False, True])
def test_a_model_whose_data_are_single_numbers_is_not_cached(folder, check_only, as_argument):
    def model(scale):
        numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal()), scale), obs=y)

    y, scale = (SECRET, 1.234) if as_argument else (1.234, 2)
    check_only(model, scale)
    assert not list(folder.rglob("*-cache"))


def test_the_entries_of_earlier_releases_are_removed(folder):
    for name in ("0123456789ab/jit_advance-1-cache", "mine/jit_advance-1-cache"):
        (folder / name).parent.mkdir(parents=True)
        (folder / name).write_text("data")
    compile_something()
    assert not (folder / "0123456789ab").exists()
    assert (folder / "mine/jit_advance-1-cache").exists()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::tracekit.TracekitWarning")
def test_data_that_a_python_loop_goes_through_stay_out_of_it(folder, target):
    def model():
        slope = numpyro.sample("slope", dist.Normal())
        numpyro.sample("y", dist.Normal(jnp.stack([slope * x for x in SECRET])), obs=np.ones(4))

    tracekit.sample(model, target, **OPTIONS)
    assert not [value for value in SECRET if value.tobytes() in cached_bytes(folder)]


@pytest.mark.parametrize(
    ("function", "is_cached"),
    [
        (lambda x: special.betaln(x, x) + special.log_ndtr(x) + special.ndtri(x), True),
        (lambda x: special.ndtri(x * jnp.ones(3)).sum(), True),
        (lambda x: sum(special.ndtri(y * x * jnp.ones(3)).sum() for y in SECRET), False),
        (lambda x: x * sum(special.ndtri(y) for y in SECRET), False),
        (lambda x: sum(stats.norm.logpdf(y, x) for y in SECRET), False),
        (lambda x: sum(special.xlogy(y, x) for y in SECRET), False),
    ],
)
def test_a_loop_over_data_is_told_from_a_series_in_jax(function, is_cached):
    assert hoist(jax.jit(jax.value_and_grad(function)).trace(0.5)).is_free_of_data == is_cached


@pytest.mark.parametrize("levels", [0, 1, 2])
def test_a_loop_whose_rows_end_at_different_times_gives_the_same_without_its_data(levels):
    @jax.jit
    def add(total):
        return total + np.abs(SECRET)

    def count(limit):
        def step(carry):
            return add(carry[0]), jax.random.split(carry[1])[0]

        first = jnp.zeros(4), jax.random.key(0)
        total, key = jax.lax.while_loop(lambda carry: carry[0].sum() < limit, step, first)
        return total, jax.random.key_data(key)

    limits = np.linspace(200, 0, 3**levels).reshape((3,) * levels)
    for _ in range(levels):
        count = jax.vmap(count)
    program, arrays, is_free_of_data = hoist(jax.jit(count).trace(limits))
    assert is_free_of_data
    assert len(arrays) == 1
    for found, expected in zip(
        program.lower().compile()(arrays, limits), count(limits), strict=True
    ):
        np.testing.assert_array_equal(found, expected)


@pytest.fixture
def traced_steps(folder, monkeypatch):
    """A list that grows whenever the sampler's step is traced."""
    traced, step = [], FisherNUTS.step
    monkeypatch.setattr(FisherNUTS, "step", lambda *given: traced.append(1) or step(*given))
    return traced


def hierarchy_of(first, second, *, scale=1.0, absolute=jnp.abs):
    def model():
        spread = numpyro.sample("spread", dist.HalfNormal(scale))
        mu = numpyro.sample("mu", dist.Normal(0, absolute(spread)).expand([4]))
        numpyro.sample("first", dist.Normal(mu), obs=first)
        numpyro.sample("second", dist.Normal(mu, 3), obs=second)

    return model


def draws_of(model, folder, **options):
    target = folder.parent / f"{uuid.uuid4().hex}.zarr"
    options = {"chains": 1, "warmup": 40, "draws": 20, "progress": False} | options
    return tracekit.sample(model, target, **options).posterior["mu"].values


@pytest.mark.slow
@pytest.mark.both
@pytest.mark.filterwarnings("ignore::tracekit.TracekitWarning")
def test_a_refit_traces_no_step_and_draws_what_it_would_without_the_cache(
    folder, traced_steps, monkeypatch
):
    draws_of(hierarchy_of(SECRET, 2 * SECRET), folder)
    other, options = hierarchy_of(SECRET + 1, -SECRET), {"seed": 3, "draws": 30, "chains": 2}
    recalled = draws_of(other, folder, **options)
    assert len(traced_steps) == 1
    for entry in folder.rglob("advance-*"):
        os.truncate(entry, 100)
    np.testing.assert_array_equal(draws_of(other, folder, **options), recalled)
    monkeypatch.setenv("TRACEKIT_COMPILE_CACHE", "off")
    np.testing.assert_array_equal(draws_of(other, folder, **options), recalled)
    assert len(traced_steps) == 3


def test_whatever_changes_the_step_changes_where_it_is_cached(folder, tmp_path, monkeypatch):
    class Found(BaseException):
        pass

    def stop(sampler, **_):
        raise Found(sampler._programs._advance[0].origin.compiled_here())

    def digest(model, **options):
        with pytest.raises(Found) as found:
            draws_of(model, folder, **options)
        return found.value.args[0]

    @jax.custom_jvp
    def with_other_gradient(x):
        return jnp.abs(x)

    monkeypatch.setattr(JaxSampler, "compile", stop)
    usual, data = hierarchy_of(SECRET, -SECRET), (SECRET, -SECRET)
    with_other_gradient.defjvps(lambda change, *_: change)
    digests = [digest(usual), digest(hierarchy_of(*data, absolute=with_other_gradient))]
    with_other_gradient.defjvps(lambda change, *_: 2 * change)
    digests.append(digest(hierarchy_of(*data, absolute=with_other_gradient)))
    digests += [digest(hierarchy_of(*data, scale=2.0)), digest(hierarchy_of(SECRET, +SECRET))]
    changes = {"target_accept": 0.9, "max_tree_depth": 5, "max_step_halvings": 0, "warmup": 41}
    digests += [digest(usual, **{name: value}) for name, value in changes.items()]
    assert len(set(digests)) == len(digests)
    assert digest(hierarchy_of(SECRET + 1, 2 * SECRET), seed=1, thin=2) == digests[0]
