import functools
import inspect
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import resumable
from numpyro.infer import init_to_median
from resumable import Y, model, run

import tracekit
from interruptions import assert_same_run
from support import python, schema, snapshot, write
from tracekit.models.identity import digest
from tracekit.trace import view_of


@pytest.fixture
def finished(target, unbroken):
    shutil.copytree(view_of(unbroken).source.target.location, target)
    return target


def as_jax_array(values):
    with jax.enable_x64(True):
        return jnp.asarray(values)


def edited(old, new):
    source = inspect.getsource(model)
    assert old in source
    exec(source.replace(old, new), namespace := dict(vars(resumable)))
    return {"model": namespace["model"]}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"chains": 3}, "chains was 2 and is now 3"),
        ({"seed": 1, "warmup": 9, "thin": 2}, "warmup was 55.*seed was 0.*thin was 1"),
        ({"precision": "float32"}, "run: precision was float64 and is now float32. Nothing"),
        ({"chain_method": "vectorized"}, "chain_method was sequential"),
        ({"adaptation": "stan"}, "adaptation was fisher and is now stan"),
        ({"target_accept": 0.9}, "target_accept was 0.8 and is now 0.9"),
        ({"init_strategy": init_to_median}, "init_strategy was init_to_uniform"),
        ({"initial_values": {"mu": 1.0}}, "initial_values differs"),
        ({"y": Y + np.array([0, 1e-6, 0])}, "the data in 'y' differ"),
        ({"y": Y[:2]}, r"'level' was continuous of shape \(3,\)"),
        ({"var_names": ["mu", "level"]}, r"'double' in posterior was float64 .* is now absent"),
        ({"coords": {"town": ["a", "b", "c"]}}, "'town' in posterior was unlabelled"),
        (edited("scale=5.0", "scale=5.01"), "run: the density of 'mu' differs"),
        (edited("2 * level", "3 * level"), "run: the value of 'double' differs"),
        (edited("obs=y", "obs=y + 1"), "the data in 'y' differ"),
        (edited("obs=y)", "obs=y); numpyro.factor('f', -(mu**2))"), "the density of 'f' is new"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_different_run_is_refused_by_name_and_no_byte_changes(finished, change, message):
    before = snapshot(finished)
    with pytest.raises(tracekit.ResumeError, match=message):
        run(finished, **{"draws": 70} | change)
    assert snapshot(finished) == before


@pytest.mark.parametrize(
    "change",
    [
        edited("    mu =", "    # the grand mean\n    mu ="),
        {"attrs": {"job": 2}, "chain_method": "sequential"},
        {"model": functools.partial(model, scale=5), "y": as_jax_array(Y)},
    ],
    ids=["a comment", "an attribute, and one thread", "a partial and a JAX array"],
)
def test_the_same_run_is_not_refused(finished, unbroken, change):
    assert_same_run(run(finished, **change), unbroken)


@pytest.mark.slow
def test_one_value_among_many_that_the_model_closes_over_is_noticed(target):
    x = np.random.default_rng(0).normal(size=200_000)

    def regression(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("b", dist.Normal()) * x), obs=y)

    options = {"model": regression, "y": x[::-1].copy(), "chains": 1, "warmup": 5}
    run(target, draws=2, max_tree_depth=2, **options)
    x = np.where(np.arange(len(x)) == 1234, x + 0.5, x)
    with pytest.raises(tracekit.ResumeError, match="the density of 'y' differs"):
        run(target, draws=4, max_tree_depth=2, **options)


def test_data_in_tables_and_dicts_counts_and_paths_do_not():
    def data(x=1.0, path="/a"):
        return {"path": path, "table": pd.DataFrame({"x": [x, 2], "name": ["a", "b"]})}

    assert digest(data()) == digest(data(path="/b")) != digest(data(x=1.5))


def test_on_another_device_or_version_it_goes_on_with_a_warning(finished, monkeypatch):
    monkeypatch.setattr("tracekit.models.probes.processor", lambda: "Z80")
    monkeypatch.setattr("tracekit.models.probes.version", lambda _: "9.9")
    for change, message in (
        (edited("scale=5.0", "scale=6.0"), "the density of 'mu' differs"),
        (edited("obs=y", "obs=y + 1e-4"), "the data in 'y' differ"),
    ):
        with pytest.raises(tracekit.ResumeError, match=message):
            run(finished, draws=70, **change)
    with pytest.warns(tracekit.TracekitWarning, match=r"libraries .* is now Z80, .* is now 9\.9"):
        assert run(finished, draws=70).draws == 70


def test_a_new_process_with_another_hash_seed_resumes(finished):
    code = "import resumable, sys; print(resumable.run(sys.argv[1], draws=70).draws)"
    assert (
        python(
            code, finished, under=("env", "PYTHONHASHSEED=7", "PYTHONWARNINGS=error::UserWarning")
        )
        == 70
    )


def test_sample_and_a_writer_do_not_resume_each_others_traces(finished):
    with pytest.raises(tracekit.ResumeError, match=r"made by tracekit\.sample"):
        tracekit.TraceWriter(finished, schema(), resume=True)
    write(finished, overwrite=True)
    with pytest.raises(tracekit.ResumeError, match="written through TraceWriter"):
        run(finished)
