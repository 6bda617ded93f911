"""Two models of the test scores in pupils.csv, which are simulated. docs/example.md uses them."""

import numpyro
import numpyro.distributions as dist


def pooled(hours, score=None):
    """All schools are alike."""
    mean = numpyro.sample("mean", dist.Normal(50, 20))
    slope = numpyro.sample("slope", dist.Normal(0, 5))
    noise = numpyro.sample("noise", dist.HalfNormal(10))
    with numpyro.plate("pupil", len(hours)):
        numpyro.sample("score", dist.Normal(mean + slope * hours, noise), obs=score)


def by_school(school, n_school, hours, score=None):
    """Each school has a level of its own."""
    mean = numpyro.sample("mean", dist.Normal(50, 20))
    spread = numpyro.sample("spread", dist.HalfNormal(10))
    slope = numpyro.sample("slope", dist.Normal(0, 5))
    noise = numpyro.sample("noise", dist.HalfNormal(10))
    with numpyro.plate("school", n_school):
        level = numpyro.sample("level", dist.Normal(mean, spread))
    with numpyro.plate("pupil", len(hours)):
        numpyro.sample("score", dist.Normal(level[school] + slope * hours, noise), obs=score)
