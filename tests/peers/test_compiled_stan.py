"""Stan programs against the real CmdStan in the folder CMDSTAN, and as compiled libraries."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import tracekit
from interruptions import assert_same_run
from support import environment, python

CMDSTAN = os.environ.get("CMDSTAN")
PROGRAMS = Path(__file__).parent / "stan"
DATA = {"y": [0.3, -1, 2, 0.5, 0, 1.5], "centre": {"1": 1, "2": [10, 20]}}

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not CMDSTAN and not os.environ.get("CI"), reason="CMDSTAN is not set"),
]

EVALUATE = """
import json, sys
import jax, numpy as np, tracekit
from tracekit.models.arguments import Call
from tracekit.models.frontends import load_model

jax.config.update("jax_enable_x64", True)
model = load_model(tracekit.StanModel(*sys.argv[1:3]), Call((), {}), sampled=True)
names = model.names("continuous")
ends = np.cumsum([model.sites[name].shape[0] for name in names])

def density(flat):
    return model.density.log_density(dict(zip(names, jax.numpy.split(flat, ends))), model.call)

points = np.random.default_rng(0).uniform(-1, 1, (5, ends[-1]))
found = np.column_stack(jax.jit(jax.vmap(jax.value_and_grad(density)))(points))
print(json.dumps({"params_r": points.tolist(), "found": found.tolist()}))
"""


def make(folder, program, *endings):
    """Compile a program without optimising, and return the paths of what has been made."""
    (folder / "data.json").write_text(json.dumps(DATA))
    shutil.copy(PROGRAMS / f"{program}.stan", folder)
    made = [folder / f"{program}{ending}" for ending in endings]
    command = ["make", "-f", "makefile", "-f", PROGRAMS / "library.mk", "O=0", *made]
    subprocess.run(command, cwd=CMDSTAN, env=os.environ | {"CXXFLAGS": "-fPIC"}, check=True)
    return made


def assert_equals_cmdstan(path, executable, **options):
    folder = executable.parent
    ours = python(EVALUATE, path, folder / "data.json", **options)
    (folder / "points.json").write_text(json.dumps(ours))
    arguments = "log_prob unconstrained_params=points.json data file=data.json output sig_figs=18"
    subprocess.run([executable, *arguments.split()], cwd=folder, check=True)
    theirs = np.loadtxt(folder / "output.csv", delimiter=",", comments=("#", "lp__"))
    np.testing.assert_allclose(ours["found"], theirs, rtol=1e-12, atol=1e-12)


def test_constrained_types_an_ode_and_reduce_sum_need_no_compiler(tmp_path):
    assert_equals_cmdstan(PROGRAMS / "types.stan", *make(tmp_path, "types", ""))


def test_tuples_and_complex_numbers_run_from_a_library_without_threads(tmp_path):
    with pytest.raises(tracekit.ModelError, match=r"compile_model\('tuples.stan'"):
        tracekit.StanModel(PROGRAMS / "tuples.stan", DATA)
    executable, library = make(tmp_path, "tuples", "", ".so")
    # conda-forge's TBB needs a newer C++ library than the system's, which JAX would load first.
    newer = Path(CMDSTAN).parents[1] / "lib/libstdc++.so.6"
    variables = environment(LD_PRELOAD=str(newer) if newer.exists() else "")
    assert_equals_cmdstan(library, executable, env=variables)
    code = """
        import json, sys, warnings, tracekit
        model = tracekit.StanModel("tuples.so", "data.json")
        with warnings.catch_warnings(record=True) as caught:
            for method in ("parallel", "sequential"):
                tracekit.sample(model, f"{method}.zarr", chain_method=method, progress=False)
        try:
            tracekit.sample(tracekit.StanModel("tuples.so", {"centre": (-1, [1, 2])}), "no.zarr")
        except tracekit.ModelError as error:
            print(json.dumps([str(caught[0].message), str(error)]))
    """
    warning, error = python(code, cwd=tmp_path, env=variables)
    assert "STAN_THREADS=true" in warning
    assert re.match(r"Preparing the model failed.*it is negative.*tuples.stan', line 12", error)
    one, other = (tracekit.open(tmp_path / f"{name}.zarr") for name in ("parallel", "sequential"))
    assert_same_run(one, other)
    means = one.posterior.mean(["chain", "draw"])
    np.testing.assert_allclose(np.log(means["pair.1"]), [1.005, 2.005], atol=0.01)
    np.testing.assert_allclose(means["pair.2"], [[10, 20], [20, 40]], atol=0.01)
    np.testing.assert_allclose(means["z"], 5 + 7j, atol=0.01)
    np.testing.assert_array_equal(one.posterior["drawn.1"], one.posterior["pair.2"][..., 1, 0])
    assert one.posterior["drawn.2"].std() == pytest.approx(1, abs=0.05)
