"""Valid models in the styles of NumPyro's and PyMC's examples, and neighbours of refused ones."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.experimental.ode import odeint
from numpyro import deterministic, factor, handlers, plate, sample
from numpyro.contrib.control_flow import cond, scan
from numpyro.contrib.hsgp.approximation import hsgp_squared_exponential
from numpyro.infer.reparam import LocScaleReparam
from numpyro.ops.indexing import Vindex

RANDOM = np.random.default_rng(0)
ROWS = 12
X, Y = RANDOM.normal(size=(2, ROWS))
MATRIX = RANDOM.normal(size=(ROWS, 3))
GROUP, COUNTS, FLAGS = np.arange(ROWS) % 3, RANDOM.poisson(3, ROWS), (Y > 0).astype(int)
IS_REAL = np.arange(ROWS) < 9
PADDED, WITH_NAN = np.where(IS_REAL, GROUP, -1), np.where(IS_REAL, X, np.nan)

NUMPYRO, PYMC = {}, {}


def with_data(*data):
    def register(model):
        NUMPYRO[model.__name__] = model, data
        return model

    return register


def normal(name, *shape):
    return sample(name, dist.Normal().expand(shape).to_event(len(shape)))


def positive(name, *shape):
    return sample(name, dist.HalfNormal().expand(shape).to_event(len(shape)))


@with_data(X, Y)
def regression(x, y):
    sample("y", dist.Normal(normal("a") + normal("b") * x, positive("sigma")), obs=y)


@with_data(MATRIX, Y[:, None])
def network_with_a_column_as_its_output(x, y):
    output = jnp.tanh(x @ normal("w1", 3, 4)) @ normal("w2", 4, 1)
    with plate("row", len(x)):
        sample("y", dist.Normal(output, 1).to_event(1), obs=y)


@with_data(GROUP, X, Y)
def reparameterised_hierarchy(county, floor, y):
    mean, spread = normal("mean"), positive("spread")
    with (
        plate("county", len(np.unique(county))),
        handlers.reparam(config={"level": LocScaleReparam(0)}),
    ):
        level = sample("level", dist.Normal(mean, spread))
    sample("y", dist.Normal(level[county] + floor), obs=y)


@with_data(COUNTS + 9, COUNTS)
def batting_averages(at_bats, hits):
    mean, kappa = sample("mean", dist.Uniform()), sample("kappa", dist.Pareto(1, 1.5))
    with plate("player", len(hits)):
        chance = sample("chance", dist.Beta(mean * kappa, (1 - mean) * kappa))
        sample("hits", dist.Binomial(at_bats, chance), obs=hits)


@with_data(MATRIX, FLAGS)
def horseshoe(x, y):
    beta = deterministic("beta", normal("raw", 3) * sample("local", dist.HalfCauchy(jnp.ones(3))))
    sample("y", dist.Bernoulli(logits=jnp.einsum("ij,j", x, beta)), obs=y)


@with_data(X, Y)
def gaussian_process(x, y):
    kernel = jnp.exp(-(((x[:, None] - x) / positive("length")) ** 2)) + jnp.eye(len(x))
    sample("y", dist.MultivariateNormal(jnp.zeros(len(x)), kernel), obs=y)


@with_data(X, Y)
def approximate_gaussian_process(x, y):
    mean = hsgp_squared_exponential(x, positive("height"), positive("length"), ell=4.0, m=5)
    sample("y", dist.Normal(mean), obs=y)


@with_data(Y)
def stochastic_volatility(returns):
    log_scale = sample("s", dist.GaussianRandomWalk(positive("step"), len(returns)))
    sample("r", dist.StudentT(2 + positive("df"), 0, jnp.exp(log_scale)), obs=returns)


@with_data(Y)
def autoregression_in_a_scan(y):
    def step(carry, _):
        value = sample("y", dist.Normal(weights[0] * carry[0] + weights[1] * carry[1]))
        return (value, carry[0]), None

    weights = normal("weights", 2)
    with handlers.condition(data={"y": jnp.asarray(y[2:])}):
        scan(step, (y[1], y[0]), jnp.arange(len(y) - 2))


@with_data(Y)
def seasonal_smoothing(y):
    def step(carry, t):
        level, seasons = carry
        value = sample("y", dist.Normal(level + seasons[0]), obs=jnp.asarray(y)[t])
        return (level + rate * (value - level), jnp.roll(seasons, -1)), None

    rate = sample("rate", dist.Beta(2, 2))
    scan(step, (y[0], normal("seasons", 4)), jnp.arange(1, len(y)))


@with_data(Y)
def mixture(y):
    weights, means = sample("weights", dist.Dirichlet(jnp.ones(2) / 2)), normal("means", 2)
    with plate("row", len(y)):
        sample(
            "y",
            dist.Normal(
                means[sample("z", dist.Categorical(weights), infer={"enumerate": "parallel"})]
            ),
            obs=y,
        )


@with_data(GROUP)
def hidden_markov(words):
    def step(state, word):
        state = sample("state", dist.Categorical(moves[state]), infer={"enumerate": "parallel"})
        sample("word", dist.Categorical(emissions[state]), obs=word)
        return state, None

    moves = sample("moves", dist.Dirichlet(jnp.ones((2, 2))).to_event(1))
    emissions = sample("emissions", dist.Dirichlet(jnp.ones((2, 3))).to_event(1))
    scan(step, 0, words)


@with_data(np.array([0, 1, 1]), FLAGS.reshape(4, 3))
def annotators(annotator, answers):
    confusion = sample("confusion", dist.Dirichlet(jnp.ones((2, 2, 2))).to_event(2))
    with plate("item", 4, dim=-2):
        truth = sample("truth", dist.Categorical(jnp.ones(2) / 2), infer={"enumerate": "parallel"})
        with plate("position", 3):
            sample("y", dist.Categorical(Vindex(confusion)[annotator, truth, :]), obs=answers)


@with_data(X, GROUP)
def ordinal(x, y):
    cuts = sample("cuts", dist.ImproperUniform(dist.constraints.ordered_vector, (), (2,)))
    sample("y", dist.OrderedLogistic(normal("b") * x, cuts), obs=y)


@with_data(COUNTS)
def zero_inflated(y):
    sample("y", dist.ZeroInflatedPoisson(sample("gate", dist.Beta(1, 1)), positive("rate")), obs=y)


@with_data(np.exp(MATRIX[:, :2]))
def predators_and_prey(y):
    def change(z, _, rates):
        return z * (rates[0] - rates[1] * z[::-1])

    path = odeint(
        change, 1 + positive("first", 2), jnp.arange(12.0) / 12, positive("rates", 2), mxstep=100
    )
    sample("y", dist.LogNormal(jnp.log(path)), obs=y)


@with_data(GROUP, X, Y)
def correlated_slopes(group, x, y):
    root = positive("scales", 2)[:, None] * sample("root", dist.LKJCholesky(2, 2.0))
    with plate("group", 3):
        effects = sample("effects", dist.MultivariateNormal(scale_tril=root))
    sample("y", dist.Normal(effects[group, 0] + effects[group, 1] * x), obs=y)


@with_data(WITH_NAN, FLAGS)
def imputed_predictor(age, survived):
    (missing,) = np.nonzero(np.isnan(age))
    age = jnp.asarray(age).at[missing].set(sample("imputed", dist.Normal().expand([3]).mask(False)))
    sample("age", dist.Normal(normal("mean")), obs=age)
    sample("survived", dist.Bernoulli(logits=age * (age > 0)), obs=survived)


@with_data(WITH_NAN, Y)
def nan_replaced_by_the_model(x, y):
    sample("y", dist.Normal(jnp.where(jnp.isnan(x), normal("absent"), x > 0)), obs=y)
    sample("again", dist.Normal(normal("b") * jnp.nan_to_num(x)), obs=y)


@with_data(WITH_NAN)
def nan_under_a_mask(y):
    sample("y", dist.Normal(normal("mean")).expand([ROWS]).mask(y == y), obs=y)


@with_data(X, IS_REAL)
def partly_observed(y, is_known):
    mean = normal("mean")
    with plate("row", ROWS):
        sample("y", dist.Normal(mean), obs=y, obs_mask=is_known)


@with_data(PADDED, np.where(IS_REAL, COUNTS, -1), IS_REAL)
def masked_padding(group, y, is_real):
    rate = deterministic(
        "rate", positive("rates", 3)[group] * positive("again", 3)[group + 9 * ~is_real]
    )
    with handlers.mask(mask=is_real):
        sample("y", dist.Poisson(rate), obs=y)


@with_data(PADDED, Y)
def padding_under_a_where(group, y):
    sample("y", dist.Normal(jnp.where(group >= 0, normal("effect", 3)[group], 0)), obs=y)


@with_data(GROUP, Y)
def counting_from_the_end(group, y):
    x = normal("x", ROWS)
    ends = x[-1] + x[np.array([0, -1])].sum() + x[np.arange(ROWS) - 1] + x[jnp.arange(ROWS) - 2]
    sample("y", dist.Normal(ends + x[(group - 1) % 3]), obs=y)


@with_data(GROUP + 1, PADDED, Y)
def stated_modes(late, padded, y):
    effect = normal("effect", 3)
    mean = effect.at[late].get(mode="clip") + effect.at[late].get(mode="fill", fill_value=0)
    mean += jnp.take(effect, late, mode="fill", fill_value=0) + jnp.take(
        effect, padded, mode="clip"
    )
    sample("y", dist.Normal(mean + jax.ops.segment_sum(mean, padded, 3, mode="drop")[0]), obs=y)


@with_data(np.array([5, 7, 0]), X, GROUP, Y)
def jaxs_own_indexing(sizes, x, group, y):
    effect = normal("effect", 3)
    mean = jnp.repeat(effect, sizes, total_repeat_length=ROWS) + jnp.interp(
        x, jnp.arange(3.0), effect
    )
    mean += jnp.bincount(group, mean, length=2)[0] + effect[jnp.unique(group, size=4)].sum()
    sample("y", dist.Normal(mean + effect[jnp.nonzero(sizes, size=1)[0]]), obs=y)


@with_data(1.5)
def one_observation_for_many(y):
    sample("y", dist.Normal(normal("means", 3)), obs=y)


@with_data(np.array([0, 1, 2]), np.array([1, 2, 3]))
def soft_constraints(left, right):
    effect = normal("effect", 4)
    sample("sum", dist.Normal(effect.sum(), 0.01), obs=0)
    sample("neighbours", dist.Normal(effect[left] - effect[right]), obs=0.0)
    sample("pairs", dist.Normal(effect[:, None] - effect), obs=np.zeros(4))
    sample("apart", dist.Normal(effect), obs=effect[:, None])


@with_data(Y[:, None], GROUP[:, None] == np.arange(3))
def a_column_that_a_mask_counts_once(y, is_own):
    sample("y", dist.Normal(normal("means", 3)).mask(is_own), obs=y)


@with_data(np.exp(Y) / 9)
def supports_that_depend_on_latents(y):
    sample("below", dist.Uniform(0, positive("top")), obs=y)
    sample("above", dist.Pareto(sample("bottom", dist.Uniform(0, 2 * y.min())), 2), obs=y)


@with_data(COUNTS + 0.5, jax.nn.sigmoid(Y))
def quasi_likelihoods(y, share):
    sample("y", dist.Poisson(positive("rate"), validate_args=False).expand([ROWS]), obs=y)
    sample("share", dist.Bernoulli(logits=normal("logit"), validate_args=False), obs=share)


@with_data(np.exp(Y), IS_REAL)
def censored(time, has_ended):
    lifetime = dist.Weibull(positive("scale"), 1 + positive("shape"))
    sample("time", dist.RightCensoredDistribution(lifetime, ~has_ended), obs=time)
    factor("late", jnp.where(has_ended, 0, -time / lifetime.scale))


@with_data(Y)
def branching(y):
    scale = cond(normal("x") > 0, lambda _: 1.0, lambda _: 2.0, None)
    sample("y", dist.Normal(0, scale), obs=y)


@with_data(jnp.asarray(X, "float32"), jnp.asarray(COUNTS, "int32"))
def arrays_that_jax_made_in_float32(x, y):
    sample("y", dist.NegativeBinomial2(jnp.exp(normal("b") * x), positive("k")), obs=y)


def in_pymc(build):
    PYMC[build.__name__] = build
    return build


@in_pymc
def labelled_hierarchy(pm):
    pm.modelcontext(None).add_coords({"county": [*"abc"], "row": range(ROWS)})
    level = pm.Normal("level", pm.Normal("mean"), pm.Exponential("spread", 1), dims="county")
    pm.Normal("y", level[pm.Data("county_of", GROUP, dims="row")], observed=Y, dims="row")


@in_pymc
def rugby(pm):
    attack = pm.ZeroSumNormal("attack", shape=3)
    pm.Poisson("points", pm.math.exp(attack[GROUP] - attack[GROUP[::-1]]), observed=COUNTS)


@in_pymc
def whole_floats_as_counts(pm):
    pm.NegativeBinomial("y", pm.Gamma("mean", 2, 1), 2, observed=pm.Data("n", COUNTS * 1.0))


@in_pymc
def imputation(pm):
    x = pm.Normal("x", pm.Normal("mean"), observed=WITH_NAN)
    pm.Bernoulli("y", logit_p=x * (x > 0), observed=FLAGS)


@in_pymc
def mixture_of_normals(pm):
    pm.NormalMixture("y", pm.Dirichlet("w", np.ones(2)), pm.Normal("means", shape=2), observed=Y)


@in_pymc
def ordered_answers(pm):
    ordered = pm.distributions.transforms.ordered
    cuts = pm.Normal("cuts", [-1, 1], transform=ordered)
    pm.OrderedLogistic("y", pm.Normal("b") * X, cuts, observed=GROUP)


@in_pymc
def covariance(pm):
    root, *_ = pm.LKJCholeskyCov("root", n=3, eta=2, sd_dist=pm.Exponential.dist(1))
    pm.MvNormal("y", np.zeros(3), chol=root, observed=MATRIX)


@in_pymc
def marginal_gaussian_process(pm):
    process = pm.gp.Marginal(cov_func=pm.gp.cov.ExpQuad(1, pm.Gamma("length", 2, 1)))
    process.marginal_likelihood("y", X[:, None], Y, sigma=pm.HalfNormal("noise"))


@in_pymc
def autoregression(pm):
    pm.AR("y", pm.Normal("rho", shape=2), init_dist=pm.Normal.dist(), observed=Y)


@in_pymc
def censoring(pm):
    pm.Censored("y", pm.Normal.dist(pm.Normal("mean")), -1, 1, observed=Y.clip(-1, 1))


@in_pymc
def a_vague_mean_with_truncation(pm):
    pm.TruncatedNormal("y", pm.LogNormal("mean", 0, 50), 1, lower=-9, observed=Y)


@in_pymc
def shares_and_columns(pm):
    shares = np.exp(MATRIX) / np.exp(MATRIX).sum(1, keepdims=True)
    pm.Dirichlet("shares", pm.HalfNormal("a", shape=3), observed=shares)
    pm.Normal("column", pm.Normal("b") * X[:, None], observed=Y[:, None])


@in_pymc
def from_the_end_and_padding(pm):
    x = pm.Normal("x", shape=ROWS)
    padded = pm.math.where(PADDED >= 0, x[PADDED], 0)
    pm.Normal("y", x[-1] + x[[0, -1]].sum() + x[np.arange(ROWS) - 1] + padded, observed=Y)


@in_pymc
def constraints_and_bounds(pm):
    effect = pm.Normal("effect", shape=3)
    pm.Normal("sum", effect.sum(), 0.01, observed=0)
    pm.Potential("pull", -(effect**2).sum())
    pm.Uniform("y", 0, pm.Pareto("top", 2, 0.5), observed=np.exp(Y) / 9)
