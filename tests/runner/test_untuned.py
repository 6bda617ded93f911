"""Models that usually need tuning by hand are sampled well with the default settings."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import planted_faults
import tracekit
import untuned
from efficiency import measure
from tracekit.samplers.nuts import tree
from tracekit.samplers.nuts.descent import Point

pytestmark = pytest.mark.filterwarnings("ignore::tracekit.TracekitWarning")


def run(model, target, **options):
    return tracekit.sample(model, target, **{"progress": False, "save_warmup": True, **options})


def warmup_lengths(trace):
    chains = (trace.select_chains([chain]) for chain in range(trace.chains))
    return [chain.warmup_sample_stats.sizes["draw"] for chain in chains]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "form", "limit"),
    [
        (untuned.volatility, "auto", 400),
        (untuned.gaussian_process, "auto", 100),
        (untuned.truncated, "auto", 150),
        (untuned.horseshoe, "auto+default-noncentred", 100),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_the_cost_of_an_effective_draw(model, form, limit):
    found = measure(model, form, 1)
    assert found["gradients_per_ess"] < limit
    assert found["divergences"] <= 2


@pytest.mark.slow
@pytest.mark.parametrize("chain_method", ["parallel", "vectorized"])
def test_the_placeholders_of_obs_mask_cost_nothing(target, chain_method):
    seen = np.arange(6) % 3 > 0

    def model():
        mu = numpyro.sample("mu", dist.Normal())
        with numpyro.plate("row", 6):
            numpyro.sample("y", dist.Normal(mu, 1), obs=np.ones(6), obs_mask=seen)
            numpyro.sample("w", dist.Gamma(4, 2), obs=np.ones(6), obs_mask=seen)

    trace = run(model, target, chain_method=chain_method)
    assert trace.verdict.ok
    assert trace.sample_stats["n_steps"].mean() < 8
    np.testing.assert_array_equal(trace.posterior["y_unobserved"][..., seen], 0)
    np.testing.assert_allclose(trace.posterior["y"][..., 0].var(), 1 + 1 / 5, rtol=0.15)
    np.testing.assert_allclose(trace.posterior["w"][..., 0].mean(), 2, rtol=0.05)


def test_a_truncated_normal_far_outside_its_bounds_keeps_its_density(target):
    def model():
        numpyro.sample("x", dist.TruncatedNormal(-50.0, 1, low=0))

    mean = run(model, target, chains=2).posterior["x"].mean()
    np.testing.assert_allclose(mean, stats.truncnorm.mean(50, np.inf, -50), rtol=0.15)


def test_every_gradient_of_a_halved_step_is_counted():
    calls = []

    def evaluate(x):
        jax.debug.callback(lambda _: calls.append(None), x)
        return Point(x, 50 * x @ x, 100 * x)

    start, rules = Point(jnp.zeros(2), 0.0, jnp.zeros(2)), tree.Rules(jnp.array(1.0), 5, 8)
    draw = tree.transition(jax.random.key(0), evaluate, start, rules, 5)
    assert draw.gradients > 4 * draw.leaves
    jax.effects_barrier()
    assert draw.gradients == len(calls)


def stiff_tail():
    """The curvature grows a thousandfold within the upper tail."""
    x = numpyro.sample("x", dist.Normal())
    numpyro.sample("y", dist.Normal(0, jnp.exp(-1.2 * x)))


@pytest.mark.slow
@pytest.mark.parametrize("chain_method", ["parallel", "vectorized"])
def test_halving_samples_a_region_that_otherwise_diverges(tmp_path, chain_method):
    options = {"reparameterize": False, "chain_method": chain_method, "draws": 2000}
    halved = run(stiff_tail, tmp_path / "a.zarr", **options).sample_stats
    plain = run(stiff_tail, tmp_path / "b.zarr", max_step_halvings=0, **options).sample_stats
    assert plain["diverging"].sum() > 10
    assert halved["diverging"].sum() == 0
    assert (halved["n_steps"] >= 2 ** halved["tree_depth"]).any()


@pytest.mark.slow
@pytest.mark.parametrize("halvings", [0, 8])
def test_shorter_steps_are_suggested_only_if_they_were_not_tried(target, halvings):
    verdict = run(planted_faults.wall, target, max_step_halvings=halvings, draws=300).verdict
    (finding,) = (each for each in verdict.findings if each.kind == "divergences")
    assert ("target_accept" in finding.message) == (halvings == 0)


@pytest.mark.slow
def test_a_wall_does_not_shrink_the_step_without_end(target):
    trace = run(planted_faults.wall, target)
    assert not trace.sample_stats["reached_max_tree_depth"].any()
    first = trace.verdict.findings[0]
    assert (first.kind, first.variables[0]) == ("divergences", "x")


def two_modes(log_weight):
    def model():
        x = numpyro.sample("x", dist.ImproperUniform(dist.constraints.real, (), (2,)))
        left, right = (dist.Normal(at, 0.05).log_prob(x[0]) for at in (-1, 1))
        numpyro.factor("modes", jnp.logaddexp(left + log_weight, right) - x[1] ** 2 / 2)

    return model


@pytest.mark.slow
@pytest.mark.parametrize("chain_method", ["parallel", "vectorized"])
def test_chains_leave_a_mode_with_next_to_no_mass(target, chain_method):
    trace = run(two_modes(-40), target, chains=6, draws=300, chain_method=chain_method)
    assert (trace.posterior["x"][..., 0] > 0).all()
    (note,) = trace.verdict.findings
    began_there = np.flatnonzero(trace.warmup_posterior["x"][:, 100, 0] < 0).tolist()
    assert (note.kind, note.chains) == ("local_mode", began_there)
    assert trace.verdict.ok


@pytest.mark.slow
def test_a_real_second_mode_is_reported(target):
    verdict = run(two_modes(-4), target, chains=6, draws=300).verdict
    assert [finding.kind for finding in verdict.findings] == ["separate_modes"]


def test_a_chain_that_is_given_its_start_stays_in_that_mode(target):
    start = {"x": np.array([-1.0, 0])}
    trace = run(two_modes(-40), target, chains=1, draws=50, initial_values=start)
    assert (trace.posterior["x"][..., 0] < 0).all()


def test_an_open_warmup_ends_when_the_chain_has_settled(tmp_path):
    def model():
        numpyro.sample("x", dist.Normal().expand([40]))

    assert warmup_lengths(run(model, tmp_path / "a.zarr", draws=5, chains=2)) == [300, 300]
    given = run(model, tmp_path / "b.zarr", draws=5, chains=1, warmup=400)
    resumed = run(model, tmp_path / "b.zarr", draws=9, chains=1, resume=True)
    assert given.settings["warmup"] == warmup_lengths(resumed)[0] == 400


def slow_to_arrive():
    """With one leapfrog step a draw, the chain takes hundreds of iterations to get there."""
    numpyro.sample("x", dist.Laplace(np.linspace(100, 1000, 40), 1))


@pytest.mark.slow
@pytest.mark.parametrize("chain_method", ["parallel", "vectorized"])
def test_it_goes_on_while_the_log_density_drifts(target, chain_method):
    options = {"max_tree_depth": 1, "adaptation": "fisher", "chain_method": chain_method}
    assert min(warmup_lengths(run(slow_to_arrive, target, draws=5, chains=2, **options))) > 300


@pytest.mark.slow
def test_a_run_that_moves_a_chain_and_halves_steps_resumes_bit_for_bit(tmp_path):
    def model():
        two_modes(-40)()
        numpyro.sample("y", dist.Normal(0, jnp.exp(-1.2 * numpyro.sample("v", dist.Normal()))))

    options = {"chains": 3, "draws": 300, "reparameterize": False, "commit_interval": 0}
    whole, stops = run(model, tmp_path / "whole.zarr", **options), 0
    assert "local_mode" in [finding.kind for finding in whole.verdict.findings]
    for iterations in (130, 280, 2000):

        def has_come_far_enough(trace, iterations=iterations):
            return sum(warmup_lengths(trace)) >= iterations

        parts = run(
            model, tmp_path / "parts.zarr", resume=True, callback=has_come_far_enough, **options
        )
        stops += parts.status == "stopped"
    assert stops
    assert warmup_lengths(parts) == warmup_lengths(whole)
    assert parts.verdict == whole.verdict
    for group in ("posterior", "sample_stats"):
        assert getattr(parts, group).equals(getattr(whole, group))
