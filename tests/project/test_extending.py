"""A front end, a kernel and an importer, each written as docs/architecture.md describes."""

from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import tracekit
from tracekit.models.frontends import front_end
from tracekit.models.interface import Density, Model
from tracekit.models.variables import sites_of
from tracekit.read.importers import source
from tracekit.read.importers.interface import Array, Group
from tracekit.samplers import choices, settings
from tracekit.samplers.kernel import Kernel, KernelInfo


def array_of(name, values):
    def read_into(region, out):
        out[...] = values[region]

    dims = ("chain", "draw", *(f"{name}_dim_{axis}" for axis in range(values.ndim - 2)))
    return Array(dims, values.shape, values.dtype, chunks=None, attrs={}, read_into=read_into)


@contextmanager
def open_npz(target, fs, path):
    if not path.endswith(".npz"):
        yield None
        return
    with fs.open(path, "rb") as file, np.load(file) as archive:
        arrays = {name: array_of(name, archive[name]) for name in archive}
        yield {"": Group({}), "posterior": Group({}, arrays)}


@pytest.fixture
def npz(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "FORMATS", [open_npz, *source.FORMATS])
    return tmp_path / "draws.npz"


def test_a_new_importer_serves_open_and_convert(npz, target):
    values = np.arange(60.0).reshape(2, 10, 3)
    np.savez(npz, x=values)
    assert tracekit.open(npz).posterior["x"].dims == ("chain", "draw", "x_dim_0")
    np.testing.assert_array_equal(tracekit.convert(npz, target).posterior["x"], values)


def test_draws_that_only_some_variables_have_are_not_dropped_silently(npz):
    np.savez(npz, short=np.zeros((2, 20)), long=np.zeros((3, 30)))
    with pytest.warns(tracekit.TracekitWarning, match="only 2 chains of 20 draws"):
        assert tracekit.open(npz).chain_draws == (20, 20)


@dataclass
class Gaussian:
    mean: np.ndarray


def derive(position):
    return {"total": position["x"].sum()}


class GaussianDensity(Density):
    def __init__(self, mean):
        super().__init__(sites_of({"x": mean.shape}, derive))
        self.mean = mean

    def log_density(self, position, call):
        return -((position["x"] - self.mean) ** 2).sum() / 2

    def values(self, position, call, key):
        return position | derive(position)


@front_end.register(Gaussian)
def load(model, call, *, sampled):
    density = GaussianDensity(model.mean)
    return Model(library="numpy", call=call, data={"mean": model.mean}, density=density)


class State(NamedTuple):
    z: dict
    potential_energy: jax.Array
    key: jax.Array


class Metropolis(Kernel):
    info = KernelInfo("Metropolis")

    def init(self, start, call):
        found = start.find(self.model, call)
        return State(found.position, found.potential, start.key)

    def step(self, state, call):
        key, move_key, accept_key = jax.random.split(state.key, 3)
        flat, unravel = ravel_pytree(state.z)
        moved = flat + jax.random.normal(move_key, flat.shape)
        potential = -self.model.density.log_density(unravel(moved), call)
        accepts = jnp.log(jax.random.uniform(accept_key)) < state.potential_energy - potential
        z = unravel(jnp.where(accepts, moved, flat))
        return State(z, jnp.where(accepts, potential, state.potential_energy), key)


@pytest.mark.filterwarnings("ignore::tracekit.TracekitWarning")
def test_a_new_kernel_samples_a_new_front_end_and_resumes(target, monkeypatch):
    monkeypatch.setattr(settings, "ADAPTATIONS", (*settings.ADAPTATIONS, "metropolis"))
    monkeypatch.setitem(choices.KERNELS, "metropolis", Metropolis)
    mean, options = np.array([1.0, -2]), {"adaptation": "metropolis", "progress": False}
    tracekit.sample(Gaussian(mean), target, draws=10, **options)
    posterior = tracekit.sample(
        Gaussian(mean), target, draws=4000, resume=True, **options
    ).posterior
    np.testing.assert_allclose(posterior["x"].mean(["chain", "draw"]), mean, atol=0.1)
    assert posterior["total"].std() == pytest.approx(2**0.5, rel=0.05)
    with pytest.raises(tracekit.ResumeError, match="the data in 'mean' differ"):
        tracekit.sample(Gaussian(mean + 1), target, resume=True, **options)
