from collections import namedtuple

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import HMC, NUTS, SA, BarkerMH, DiscreteHMCGibbs, HMCGibbs, MixedHMC
from numpyro.infer.mcmc import MCMCKernel
from resumable import model, run

import tracekit
from interruptions import assert_same_run, run_to_the_end, stop_at
from tracekit.samplers.examiner import JaxExaminer

State = namedtuple("State", ["x", "key", "extra"])


def mixture(y):
    side = numpyro.sample("side", dist.Bernoulli(0.4))
    numpyro.sample("y", dist.Normal(numpyro.sample("x", dist.Normal(side)), 1), obs=y)


def draw_mu(rng_key, gibbs_sites, hmc_sites):
    return {"mu": hmc_sites["level"].mean() + jax.random.normal(rng_key) / 3**0.5}


class Walk(MCMCKernel):
    sample_field = "x"

    def __init__(self, extra):
        self.make_extra = extra

    def init(self, rng_key, *_):
        return State(jnp.zeros(2), rng_key, self.make_extra())

    def sample(self, state, *_):
        key, step = jax.random.split(state.key)
        return State(state.x + jax.random.normal(step, (2,)), key, state.extra)


slow = pytest.mark.slow


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"model": HMC(model, trajectory_length=1)}, id="HMC", marks=slow),
        pytest.param({"model": BarkerMH(model)}, id="BarkerMH", marks=slow),
        pytest.param({"model": SA(model)}, id="SA", marks=slow),
        pytest.param({"model": HMCGibbs(HMC(model), draw_mu, ["mu"])}, id="HMCGibbs", marks=slow),
        pytest.param(
            {"model": MixedHMC(HMC(mixture, trajectory_length=1))}, id="Mixed", marks=slow
        ),
        pytest.param({"model": DiscreteHMCGibbs(NUTS(mixture))}, id="DiscreteHMCGibbs"),
        pytest.param({"model": Walk(lambda: jnp.ones(2, "bfloat16"))}, id="one's own"),
        pytest.param({"chain_method": "vectorized", "dense_mass": True}, id="vectorized"),
    ],
)
@pytest.mark.slow
def test_a_kernel_resumes_with_identical_draws(tmp_path, monkeypatch, options):
    options = {"chains": 2 if "chain_method" in options else 1, **options}
    whole = run(tmp_path / "whole.zarr", **options)
    stop_at(monkeypatch, 30)
    assert run(tmp_path / "broken.zarr", **options).status == "stopped"
    options.pop("chain_method", None)  # "auto" keeps what was chosen
    assert_same_run(run_to_the_end(run, tmp_path / "broken.zarr", **options)[0], whole)


def test_a_kernel_whose_state_is_not_arrays_is_refused_before_it_starts(target):
    with pytest.raises(tracekit.ModelError, match=r"holds a object at state\.extra"):
        run(target, Walk(object))
    assert not target.exists()


def test_an_exception_in_the_model_keeps_the_state_and_the_fixed_run_resumes(tmp_path, monkeypatch):
    calls = []

    def fragile(x):
        if calls.append(1) or len(calls) > limit:
            raise OSError("the licence server is down")
        return x

    def model(y):
        x = jax.lax.stop_gradient(numpyro.sample("x", dist.Normal()))
        numpyro.deterministic("copy", jax.pure_callback(fragile, x, x))

    limit, kernel = 100, BarkerMH(model)
    with pytest.raises(tracekit.ModelError, match="licence server"):
        run(tmp_path / "broken.zarr", kernel, chains=1)
    assert tracekit.open(tmp_path / "broken.zarr").status == "failed"
    limit, compare = 10**6, JaxExaminer.differences
    # Count from when the model has been compared with the fit.
    monkeypatch.setattr(JaxExaminer, "differences", lambda *a: (compare(*a), calls.clear())[0])
    trace = run(tmp_path / "broken.zarr", kernel, chains=1)
    assert len(calls) < 100  # warmup is not repeated
    assert_same_run(trace, run(tmp_path / "whole.zarr", kernel, chains=1))
