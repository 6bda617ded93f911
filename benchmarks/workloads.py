"""Models that strain a sampler's memory, each in its own way."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist


def outer(size=300):
    """Few parameters and a large deterministic: 0.7 MB a draw in float64."""
    x = numpyro.sample("x", dist.Normal().expand([size]))
    y = numpyro.sample("y", dist.Normal().expand([size]))
    numpyro.deterministic("z", x[:, None] * y)


def flood(size=1000):
    """Cheap draws of 8 MB each, which outrun any store."""
    x = numpyro.sample("x", dist.Normal().expand([size]))
    numpyro.deterministic("sums", x[:, None] + x)


def wide(groups=330, members=1000):
    """330,000 latents in a hierarchy."""
    scale = numpyro.sample("scale", dist.HalfNormal())
    with numpyro.plate("group", groups, dim=-2):
        centre = numpyro.sample("centre", dist.Normal(0, scale))
        with numpyro.plate("member", members, dim=-1):
            numpyro.sample("effect", dist.Normal(centre, 1))


def irt(answers, answered, traits=3):
    """Multidimensional item response, with correlated abilities and missing answers."""
    persons, items = answers.shape
    factor = numpyro.sample("factor", dist.LKJCholesky(traits, 2.0))
    with numpyro.plate("item", items):
        loading = numpyro.sample("loading", dist.LogNormal(0, 0.5).expand([traits]).to_event(1))
        difficulty = numpyro.sample("difficulty", dist.Normal())
    with numpyro.plate("person", persons):
        ability = numpyro.sample(
            "ability", dist.MultivariateNormal(jnp.zeros(traits), scale_tril=factor)
        )
    logits = ability @ loading.T - difficulty
    numpyro.sample("answers", dist.Bernoulli(logits=logits).mask(answered), obs=answers)


def irt_data(persons=4000, items=40):
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(persons, 1)) - rng.normal(size=items)
    return {
        "answers": (rng.logistic(size=logits.shape) < logits).astype("int8"),
        "answered": rng.random(logits.shape) < 0.8,
    }


def plain(size=20_000):
    """Many dimensions and nothing else, to show what warmup keeps."""
    numpyro.sample("x", dist.Normal().expand([size]))


def thousand():
    """`plain` at a size for a thousand chains."""
    plain(1000)


def small():
    """`outer` at 3 kB a draw, for runs of many batches."""
    outer(20)


def logistic(x, y):
    """Hierarchical logistic regression: its time goes into gradients."""
    scale = numpyro.sample("scale", dist.HalfNormal())
    raw = numpyro.sample("x", dist.Normal().expand([x.shape[1]]))
    intercept = numpyro.sample("intercept", dist.Normal())
    numpyro.sample("y", dist.Bernoulli(logits=intercept + x @ (scale * raw)), obs=y)


def logistic_data(rows=5000, columns=100):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, columns))
    logits = x @ rng.normal(scale=0.3, size=columns)
    return {"x": x, "y": (rng.logistic(size=rows) < logits).astype("int8")}
