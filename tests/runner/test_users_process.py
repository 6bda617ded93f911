"""tracekit leaves the globals and the settings of JAX, NumPyro and PyMC as it found them."""

import pytest

from support import python

SCRIPT = """
import json, os, sys, jax, numpy as np, numpyro, numpyro.distributions as dist, tracekit

target, library = sys.argv[1:]
if library == "pymc":
    import pymc as pm, pytensor

    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu"), observed=np.zeros(3))
else:
    def model():
        if not while_tracing:
            while_tracing.append(functions())
        numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal())), obs=np.zeros(3))

def functions():
    found = {}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in ("jax", "numpyro", "pymc", "pytensor"):
            for key, value in vars(module).items():
                members = vars(value) if isinstance(value, type) else {}
                found |= {f"{name}.{key}.{k}": v for k, v in members.items() if callable(v)}
                found |= {f"{name}.{key}": value} if callable(value) else {}
    return found

def settings():
    return {
        **jax.config.values,
        **{name: os.environ.get(name) for name in ("XLA_FLAGS", "JAX_ENABLE_X64")},
        "validation": dist.distribution._VALIDATION_ENABLED,
        "handlers": list(numpyro.primitives._PYRO_STACK),
        "floatX": pytensor.config.floatX if library == "pymc" else None,
    }

def changed(before, after):
    return [name for name in before if name in after and before[name] is not after[name]]

while_tracing, while_running = [], []
functions_before, settings_before = functions(), settings()
trace = tracekit.sample(
    model, target, draws=20, warmup=20, chains=1, precision="float64", progress=False,
    callback=lambda _: while_running.append(functions()),
)
tracekit.posterior_predictive(trace, model, progress=False)
moments, settings_after = [*while_tracing, *while_running, functions()], settings()
print(json.dumps({
    "functions": [name for moment in moments for name in changed(functions_before, moment)],
    "settings": [name for name in settings_before if settings_before[name] != settings_after[name]],
    "devices": jax.device_count(),
    "was_watched": len(moments) > 1 and len(functions_before) > 1000,
}))
"""


@pytest.mark.slow
@pytest.mark.parametrize("library", ["numpyro", "pymc"])
def test_no_global_is_replaced_and_no_setting_is_changed(target, library):
    pytest.importorskip(library)
    found = python(SCRIPT, target, library)
    assert found == {"functions": [], "settings": [], "devices": 1, "was_watched": True}
