"""The eight schools as a PyMC model.

tracekit sample examples/eight_schools_pymc.py schools.zarr
"""

import pymc as pm

with pm.Model(coords={"school": list("ABCDEFGH")}) as model:
    sigma = pm.Data("sigma", [15.0, 10, 16, 11, 9, 11, 10, 18], dims="school")
    mu = pm.Normal("mu", 0, 5)
    tau = pm.HalfCauchy("tau", 5)
    offset = pm.Normal("offset", dims="school")
    theta = pm.Deterministic("theta", mu + tau * offset, dims="school")
    pm.Normal("y", theta, sigma, observed=[28.0, 8, -3, 7, -1, 1, 18, 12], dims="school")
