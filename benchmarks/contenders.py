"""One whole run of a workload by one sampler, as its users would write it. `compare` times these.

Each leaves the draws of one variable, and the gradients that it spent after warmup, in result.npz.
"""

import sys

import numpy as np

WARMUP = {"outer": 200, "logistic": 300, "nested": 1000}
VARIABLE = {"outer": "x", "logistic": "x", "nested": "tau"}


def numpyro_model(workload):
    import hierarchies
    import workloads

    if workload == "nested":
        return hierarchies.nested, {}
    return getattr(workloads, workload), workloads.logistic_data() if workload == "logistic" else {}


def nested_in_pymc():
    import pymc as pm

    from school_data import school_results

    school, pupils, passed = school_results()
    with pm.Model() as model:
        mu, tau = pm.Normal("mu", 0, 2), pm.HalfNormal("tau", 1, shape=2)
        schools = pm.Normal("schools", mu, tau[0], shape=12)
        classes = pm.Normal("classes", schools[school], tau[1])
        pm.Binomial("passed", pupils, logit_p=classes, observed=passed)
    return model


def with_tracekit(workload, draws, variant="default"):
    import tracekit

    model, data = numpyro_model(workload)
    options = {"draws": draws, "warmup": WARMUP[workload], "progress": False}
    options |= {"latents": {"deterministics": False}, "float32": {"precision": "float32"}}.get(
        variant, {}
    )
    trace = tracekit.sample(model, "run.zarr", model_kwargs=data, **options)
    return trace.posterior[VARIABLE[workload]].values, trace.sample_stats["n_steps"].values


def with_numpyro(workload, draws, method="sequential", precision="float32"):
    import numpyro

    numpyro.enable_x64(precision == "float64")
    numpyro.set_host_device_count(4 if method == "parallel" else 1)
    import jax

    model, data = numpyro_model(workload)
    options = {"num_warmup": WARMUP[workload], "num_samples": draws, "num_chains": 4}
    kernel = numpyro.infer.NUTS(model)
    mcmc = numpyro.infer.MCMC(kernel, **options, chain_method=method, progress_bar=False)
    mcmc.run(jax.random.key(0), extra_fields=["num_steps"], **data)
    if workload == "outer":
        import arviz

        arviz.from_numpyro(mcmc).to_zarr("run.zarr")
    return mcmc.get_samples(group_by_chain=True)[VARIABLE[workload]], mcmc.get_extra_fields()[
        "num_steps"
    ]


def with_nutpie(workload, draws):
    import os

    import nutpie

    from pymc_memory import outer

    os.mkdir("run.zarr")
    options = {"draws": draws, "tune": WARMUP[workload], "chains": 4, "save_warmup": False}
    trace = nutpie.sample(
        nutpie.compile_pymc_model(outer() if workload == "outer" else nested_in_pymc()),
        zarr_store=nutpie.zarr_store.LocalStore(os.path.abspath("run.zarr")),
        progress_bar=False,
        **options,
    )
    return trace.posterior[VARIABLE[workload]].values, trace.sample_stats["n_steps"].values


def with_pymc(workload, draws):
    import pymc
    import zarr
    from pymc.backends.zarr import ZarrTrace

    from pymc_memory import outer

    store = ZarrTrace(zarr.storage.LocalStore("run.zarr"), draws_per_chunk=20)
    options = {"tune": WARMUP[workload], "chains": 4, "cores": 1, "progressbar": False}
    options |= {"nuts_sampler": "pymc", "compute_convergence_checks": False}
    trace = pymc.sample(draws, model=outer(), trace=store, **options)
    return trace.posterior[VARIABLE[workload]].values, trace.sample_stats[
        "sampler_0__tree_size"
    ].values


if __name__ == "__main__":
    (sampler, *method), workload, draws = sys.argv[1].split("-"), sys.argv[2], int(sys.argv[3])
    x, steps = globals()[f"with_{sampler}"](workload, draws, *method)
    np.savez("result.npz", x=x, gradients=np.sum(steps))
