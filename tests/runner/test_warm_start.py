"""`sample(warm_start=...)`: what it takes from another trace, and what it says that it cannot."""

import shutil

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import NUTS

import tracekit
from interruptions import stop_at
from support import assert_same_bits, store_arrays
from tracekit.run.warm_start import _read
from tracekit.trace import view_of

Y = np.array([2.8, 0.8, -0.3, 0.7, -0.1, 0.1])
COVARIANCE = 1e4 * np.array([[1, 0.9999], [0.9999, 1]])
OPTIONS = {"draws": 200, "warmup": 40, "chains": 2, "precision": "float64", "progress": False}

pytestmark = pytest.mark.slow


def model(y):
    """A hierarchy, and a pair that is far away and needs a low-rank metric."""
    numpyro.sample("pair", dist.MultivariateNormal(np.full(2, 1e4), COVARIANCE))
    tau = numpyro.sample("tau", dist.LogNormal(0, 0.5))
    theta = numpyro.sample("theta", dist.Normal(0, tau).expand([len(y)]))
    numpyro.sample("y", dist.Normal(theta, 1), obs=y)


def run(target, y=Y, sampled=model, **options):
    return tracekit.sample(sampled, target, (y,), **OPTIONS | options)


def learnt(trace):
    return [chain.learnt for chain in _read(trace, trace.chains).chains]


def assert_samples_well(trace):
    row = tracekit.summary(trace).loc["pair[0]"]
    assert abs(row["mean"] - 1e4) < 5 * row["mcse_mean"]
    assert row["sd"] == pytest.approx(100, rel=0.2)
    assert row["ess_bulk"] > trace.chains * trace.draws / 4
    assert trace.sample_stats["n_steps"].mean() < 16


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    return run(tmp_path_factory.mktemp("warm") / "first.zarr", warmup=400)


@pytest.fixture(scope="module")
def more(first, tmp_path_factory):
    return run(tmp_path_factory.mktemp("warm") / "more.zarr", warm_start=first, chains=3)


def test_more_chains_keep_the_metric_and_the_centring(first, more):
    assert (more.settings["keeps_metric"], more.settings["adaptation"]) == (True, "low_rank")
    for old, new in zip([*learnt(first), learnt(first)[0]], learnt(more), strict=True):
        np.testing.assert_equal((new.low_rank, new.centrings), (old.low_rank, old.centrings))
        assert old.step_size / 2 < new.step_size <= old.step_size * (1 + 1e-12)
    assert_samples_well(more)
    assert_samples_well(joined := tracekit.concat([first, more]))
    # With one seed, the chains must still share no random numbers.
    pair = joined.posterior["pair"].values[..., 0]
    assert np.abs(np.corrcoef(pair) - np.eye(5)).max() < 0.35


def test_a_view_chooses_the_chains_and_no_warmup_keeps_their_step_sizes(first, more, target):
    view = tracekit.concat([first, more]).select_chains([4, 1])
    trace = run(target, warm_start=view, warmup=0, chain_method="vectorized")
    steps = trace.sample_stats["step_size"].values
    np.testing.assert_array_equal(steps, view.sample_stats["step_size"])
    assert_samples_well(trace)
    assert [chain.step_size for chain in learnt(trace)] == steps[:, 0].tolist()


def test_a_refit_adapts_to_the_new_data(first, target):
    trace = run(target, 3 * Y, warm_start=view_of(first).source.target.location, warmup=100)
    assert trace.settings["keeps_metric"] is False
    assert_samples_well(trace)
    assert trace.posterior["theta"][..., 0].mean() > 5
    with pytest.raises(tracekit.InputError, match="the data in 'y' differ"):
        tracekit.concat([first, trace])


def test_sites_that_do_not_match_are_named(first, target):
    def other(y):
        numpyro.sample("pair", dist.MultivariateNormal(np.full(2, 1e4), COVARIANCE))
        numpyro.sample("theta", dist.Normal().expand([3]))
        numpyro.sample("new", dist.Normal())

    with pytest.warns(tracekit.TracekitWarning) as caught:
        trace = run(target, sampled=other, warm_start=first, warmup=5, draws=5, adaptation="stan")
    said = " ".join(str(warning.message) for warning in caught)
    assert "'theta' had the shape (6,), and now has (3,); 'new' is not in that trace" in said
    assert "has 'tau', which this model does not" in said
    assert abs(trace.posterior["pair"] - 1e4).max() < 500


@pytest.mark.filterwarnings("ignore:Stopped by")
def test_a_stopped_run_resumes_to_the_same_draws(first, more, target, monkeypatch):
    options = {"chains": 3, "chain_method": "sequential", "resume": True}
    with monkeypatch.context() as patch:
        stop_at(patch, 7)
        run(target, warm_start=first, **options)
    assert [chain.warmup for chain in _read(tracekit.open(target), 3).chains] == [0]  # unfinished
    with pytest.raises(tracekit.ResumeError, match="which some of its chains still need"):
        run(target, **options)
    run(target, warm_start=first, draws=50, **options)
    assert_same_bits(run(target, warm_start="gone.zarr", **options).posterior, more.posterior)


def test_resuming_with_more_chains_points_to_warm_start(first, target):
    shutil.copytree(view_of(first).source.target.location, target)
    with pytest.raises(
        tracekit.ResumeError, match=r"chains was 2 and is now 3.*warm_start=.*concat"
    ):
        run(target, warmup=400, chains=3, resume=True)
    with pytest.raises(tracekit.ResumeError, match="started without warm_start"):
        run(target, warmup=400, warm_start=first, resume=True)


def far(y):
    numpyro.sample("scale", dist.LogNormal(np.log([1e-6, 1e6]), np.array([1e-3, 1])))


@pytest.mark.parametrize("sampled", [far, NUTS(far)], ids=["model", "ready kernel"])
def test_a_trace_without_a_state_gives_its_last_draws(target, tmp_path, sampled):
    draws = np.array([[[1.0, 1.0], [1e-6, 1e6]]])
    other = store_arrays(tmp_path / "other.nc", {"scale": draws})
    with pytest.warns(tracekit.TracekitWarning, match="gives only positions"):
        trace = run(target, sampled=sampled, warm_start=other, warmup=0, draws=1)
    np.testing.assert_allclose(trace.posterior["scale"][:, 0], draws[[0, 0], -1], rtol=0.5)


def test_numpyros_own_warmup_gives_and_takes_a_metric(tmp_path):
    trace = run(tmp_path / "0.zarr", sampled=far, adaptation="stan", warmup=300)
    scales = learnt(trace)[0].scales["scale"]
    assert scales[1] > 100 * scales[0]
    steps = trace.sample_stats["n_steps"].mean()  # about 10, and hundreds with no metric
    for adaptation in ("fisher", "stan"):
        target = tmp_path / f"{adaptation}.zarr"
        trace = run(target, sampled=far, adaptation=adaptation, warm_start=trace)
        np.testing.assert_allclose(learnt(trace)[0].scales["scale"], scales)
        assert trace.sample_stats["n_steps"].mean() < 1.5 * steps


def test_a_trace_with_nothing_to_match_is_refused_first(first, target):
    with pytest.raises(tracekit.InputError, match="none of the model's latent sites"):
        run(target, sampled=far, warm_start=first)
    with pytest.raises(tracekit.TargetError, match="no trace at"):
        run(target, warm_start=target.with_name("absent.zarr"))
    assert not target.exists()
