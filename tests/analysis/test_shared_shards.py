"""Vectorized chains share their shards. An analysis that goes chain by chain reads each once."""

import collections
import shutil
import tempfile

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tracekit
from tracekit.format.arrays import region_size
from tracekit.read import by_chain
from tracekit.read.checked import CheckedReader
from tracekit.trace import view_of

pytestmark = pytest.mark.filterwarnings("ignore")

CHAINS, DRAWS = 12, 300
RNG = np.random.default_rng(0)
VALUES = {"x": RNG.normal(size=(CHAINS, DRAWS, 9, 7)), "mu": RNG.normal(size=(CHAINS, DRAWS))}
Y = RNG.normal(size=(9, 7))
LIKELIHOOD = -((Y - VALUES["x"] - VALUES["mu"][..., None, None]) ** 2 + np.log(2 * np.pi)) / 2


def model():
    x = numpyro.sample("x", dist.Normal().expand(Y.shape))
    numpyro.sample("y", dist.Normal(x + numpyro.sample("mu", dist.Normal())), obs=Y)


def write(target, *, lockstep):
    variables = [tracekit.Variable(name, values.shape[2:]) for name, values in VALUES.items()]
    variables.append(tracekit.Variable("y", Y.shape, group="log_likelihood"))
    schema = tracekit.Schema(chains=CHAINS, draws=DRAWS, variables=variables)
    with tracekit.TraceWriter(target, schema, lockstep=lockstep, memory_budget="3MiB") as writer:
        writer.append(posterior=VALUES, log_likelihood={"y": LIKELIHOOD})
    return tracekit.open(target)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    trace = write(tmp_path_factory.mktemp("shared") / "run.zarr", lockstep=True)
    chains, draws, *_ = view_of(trace).variables("posterior")["x"].chunks
    assert chains > 4
    assert draws < DRAWS / 2
    return trace


@pytest.fixture
def times_read(monkeypatch):
    counts, read = collections.Counter(), CheckedReader._read_unchecked

    def counting(reader, array, region):
        counts[array.path] += region_size(region) / np.prod(array.shape)
        return read(reader, array, region)

    monkeypatch.setattr(CheckedReader, "_read_unchecked", counting)
    return counts


def test_the_log_likelihood_does(shared, times_read):
    tracekit.log_likelihood(shared, model, group="again", progress=False)
    assert 1 <= times_read["posterior/x"] < 1.5  # One draw is tried first.
    np.testing.assert_allclose(shared.again["y"], LIKELIHOOD, rtol=1e-12)


@pytest.mark.parametrize("of_model", [False, True])
def test_loo_does(shared, times_read, tmp_path, of_model):
    found = tracekit.loo(shared, *[model] * of_model, reff=1, progress=False)
    assert 1 <= round(times_read["posterior/x" if of_model else "log_likelihood/y"], 6) < 1.5
    expected = tracekit.loo(write(tmp_path / "apart.zarr", lockstep=False), reff=1, progress=False)
    np.testing.assert_allclose(found.elpd_i, expected.elpd_i, rtol=1e-10)


@pytest.mark.parametrize(("room", "passes"), [(CHAINS, 1), (CHAINS // 2, 2), (0, CHAINS)])
def test_export_does_if_the_disk_has_room(shared, times_read, tmp_path, monkeypatch, room, passes):
    free = 4 * room * sum(values[0].nbytes for values in VALUES.values())
    usage = shutil.disk_usage(tempfile.gettempdir())._replace(free=free)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    table = pd.read_parquet(tracekit.export(shared, tmp_path / "draws.parquet", progress=False))
    assert times_read["posterior/x"] == pytest.approx(passes)
    np.testing.assert_array_equal(table.iloc[:, 3:-1], VALUES["x"].reshape(CHAINS * DRAWS, -1))


def spans(size):
    return st.lists(st.integers(0, size), min_size=2, max_size=2, unique=True).map(sorted)


@given(
    chains=spans(CHAINS),
    draws=spans(DRAWS),
    region=st.tuples(spans(9), spans(7)),
    counts=st.lists(st.sampled_from([DRAWS, DRAWS, DRAWS, 170]), min_size=CHAINS, max_size=CHAINS),
    budget=st.sampled_from([1, 2**20, 2**28]),
)
def test_any_part_is_read_as_it_was_written(shared, chains, draws, region, counts, budget):
    variables = {"x": view_of(shared).variables("posterior")["x"]}
    region = tuple(slice(*axis) for axis in region)
    with by_chain.ChainReader(variables, range(*chains), counts, budget, region) as reader:
        for chain in range(*chains):
            expected = VALUES["x"][chain, slice(*draws), *region]
            found = reader.read(chain, range(*draws))["x"]
            np.testing.assert_array_equal(found, expected.reshape(len(expected), -1))
