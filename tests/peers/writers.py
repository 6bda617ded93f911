"""Stores made by nutpie and by PyMC's ZarrTrace, of a model in which z = outer(x, x).

python writers.py LIBRARY TARGET DRAWS SIZE [the moment at which to be killed]
"""

import os
import signal
import sys

import numpy as np

WARMUP = 25


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def nutpie(target, draws, size, moment=None):
    import nutpie
    from nutpie.compiled_pyfunc import from_pyfunc

    model = from_pyfunc(
        size,
        lambda: lambda x: (-x @ x / 2, -x),
        lambda *_: lambda x: {"x": x.copy(), "z": np.outer(x, x)},
        [np.dtype(float)] * 2,
        [(size,), (size, size)],
        ["x", "z"],
        coords={"k": [f"k{i}" for i in range(size)], "l": np.arange(size)},
        dims={"x": ("k",), "z": ("k", "l")},
    )
    os.mkdir(target)
    store = nutpie.zarr_store.LocalStore(target)
    nutpie.sample(
        model, draws=draws, tune=WARMUP, chains=2, cores=2, zarr_store=store, progress_bar=False
    )


def zarrtrace(target, draws, size, moment=None):
    import pymc as pm
    import zarr
    from pymc.backends.zarr import ZarrTrace

    def watch(trace, draw):
        if moment == "sampling" and (draw.chain, draw.draw_idx) == (1, 47):
            die()

    def create_array(group, name, **options):
        if (group.path, name) == ("warmup_posterior", "z"):
            die()
        return usual(group, name, **options)

    if moment == "splitting":
        usual, zarr.Group.create_array = zarr.Group.create_array, create_array
    with pm.Model(coords={"k": [f"k{i}" for i in range(size)]}):
        x = pm.Normal("x", dims="k")
        pm.Deterministic("z", x[:, None] * x)
        trace = ZarrTrace(zarr.storage.LocalStore(target), draws_per_chunk=20)
        options = {"tune": WARMUP, "chains": 2, "cores": 1, "random_seed": 0, "callback": watch}
        options["backend"] = "jax" if size > 10 else None  # or the product is a loop in Python
        pm.sample(
            draws, trace=trace, progressbar=False, compute_convergence_checks=False, **options
        )


if __name__ == "__main__":
    library, target, draws, size, *moment = sys.argv[1:]
    globals()[library](target, int(draws), int(size), *moment)
