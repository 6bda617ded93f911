"""Coaching effects in eight schools (Rubin, 1981).

Run it as a script, or with `tracekit sample examples/eight_schools.py schools.zarr`.
"""

import numpy as np
import numpyro
import numpyro.distributions as dist

import tracekit

EFFECTS = np.array([28.0, 8.0, -3.0, 7.0, -1.0, 1.0, 18.0, 12.0])
ERRORS = np.array([15.0, 10.0, 16.0, 11.0, 9.0, 11.0, 10.0, 18.0])


def model(y=EFFECTS, sigma=ERRORS):
    mu = numpyro.sample("mu", dist.Normal(0, 5))
    tau = numpyro.sample("tau", dist.HalfCauchy(5))
    with numpyro.plate("school", len(sigma)):
        offset = numpyro.sample("offset", dist.Normal())
        theta = numpyro.deterministic("theta", mu + tau * offset)
        numpyro.sample("y", dist.Normal(theta, sigma), obs=y)


if __name__ == "__main__":
    coords = {"school": list("ABCDEFGH")}
    trace = tracekit.sample(model, "eight_schools.zarr", coords=coords, overwrite=True)
    print(trace.posterior["theta"].mean(["chain", "draw"]).to_series().round(1))
