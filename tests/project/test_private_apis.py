"""Each library's private API is used in one file, and still does what that file expects of it.

If a test fails after an upgrade, the library has changed: update the file that the test names.
Dask's tests need a cluster, so they are in tests/cluster/test_dask_private.py.
"""

import ast
import importlib
import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from numpyro.infer import NUTS, init_to_median

from support import ROOT

PRIVATE_MODULES = {
    "jax_private.py": ("jax._src", "jax.experimental", "jax.extend"),
    "numpyro_private.py": ("numpyro.infer.util", "numpyro.infer.hmc_util"),
    "pymc_private.py": (
        *("pymc.backends.arviz", "pymc.backends.base", "pymc.initial_point", "pymc.logprob"),
        *("pymc.data", "pymc.sampling", "pymc.util"),
    ),
    "xarray_private.py": ("xarray.core",),
}
SOURCES = [path for folder in ("tracekit", "plugins") for path in (ROOT / folder).rglob("*.py")]
NAMED_TUPLE_METHODS = {"_asdict", "_fields", "_make", "_replace"}


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("file", PRIVATE_MODULES)
def test_one_file_imports_a_librarys_private_modules(file):
    private = PRIVATE_MODULES[file]
    users = {p.name for p in SOURCES if any(n.startswith(private) for n in imported_by(p))}
    assert users == {file}


def test_no_other_file_uses_a_private_name_that_tracekit_did_not_define():
    # os._exit and fsspec's coroutines are public despite their names.
    used, defined = {}, {"_exit", "_find", "_rm_file", *NAMED_TUPLE_METHODS}
    for path in SOURCES:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.FunctionDef):
                defined.add(node.name)
            elif isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
                defined.add(node.target.id)
            elif isinstance(node, ast.Attribute) and re.match("_[a-z]", node.attr):
                if ast.unparse(node.value) == "self":
                    defined.add(node.attr)
                else:
                    used[node.attr] = path.name
    assert {file for name, file in used.items() if name not in defined} == {
        "jax_private.py",
        "numpyro_private.py",
        "pymc_private.py",
    }


@pytest.mark.parametrize(
    "module",
    [
        "models.jax_private",
        "models.numpyro.numpyro_private",
        "models.pymc.pymc_private",
        "read.xarray_private",
    ],
)
def test_every_name_that_a_file_takes_from_its_library_exists(module):
    if "pymc" in module:
        pytest.importorskip("pymc")
    loaded = importlib.import_module(f"tracekit.{module}")
    source = inspect.getsource(loaded)
    for owner, name in re.findall(r"\b(config|indexing|util)\.(\w+)", source):
        if owner in vars(loaded):
            assert hasattr(vars(loaded)[owner], name), f"{owner}.{name} has moved: update {module}"


def test_numpyro_private_reads_a_kernels_options():
    from tracekit.models.numpyro.numpyro_private import kernel_option

    options = {
        "potential_fn": jnp.sum,
        "init_strategy": init_to_median,
        "max_tree_depth": 7,
        "step_size": 0.25,
        "target_accept_prob": 0.9,
        "forward_mode_differentiation": True,
    }
    kernel = NUTS(**options)
    assert {name: kernel_option(kernel, name) for name in options} == options


def test_numpyro_private_tells_the_sites_that_a_scan_reports():
    from tracekit.models.numpyro.numpyro_private import is_after_scan

    def model():
        numpyro.sample("outside", dist.Normal())
        scan(lambda _, __: (None, numpyro.sample("inside", dist.Normal())), None, None, length=2)

    sites = numpyro.handlers.trace(numpyro.handlers.seed(model, 0)).get_trace()
    assert [is_after_scan(sites[name]) for name in ("outside", "inside")] == [False, True]


@pytest.mark.parametrize("reverse", [False, True])
def test_numpyro_private_tells_a_scans_direction(reverse):
    from tracekit.models.numpyro.numpyro_private import is_reversed_scan

    class Listener(numpyro.primitives.Messenger):
        def process_message(self, msg):
            found.append(is_reversed_scan(msg))

    found = []
    with Listener():
        scan(lambda _, __: (None, None), None, None, length=2, reverse=reverse)
    assert any(found) == reverse


def test_numpyro_private_knows_the_names_in_an_enumerated_scan():
    pytest.importorskip("funsor")
    from numpyro.contrib.funsor import enum, log_density

    from tracekit.models.numpyro.numpyro_private import (
        TIME_PREFIX,
        UNROLLED_PREFIX,
        enumeration_axes,
    )

    def step(before, _):
        chance = dist.Bernoulli(0.2 + 0.5 * before)
        return numpyro.sample("z", chance, infer={"enumerate": "parallel"}), None

    _, sites = log_density(enum(lambda: scan(step, 0, None, length=4), -1), (), {}, {})
    assert UNROLLED_PREFIX + "z" in sites
    axes = enumeration_axes(sites["z"]).values()
    assert "z" in axes
    assert any(name.startswith(TIME_PREFIX) for name in axes)


def test_numpyro_private_tells_a_distribution_whose_validation_was_turned_off():
    from tracekit.models.numpyro.numpyro_private import has_validation_off

    with numpyro.validation_enabled(False):
        assert not has_validation_off(dist.Poisson(1.0))
    assert has_validation_off(dist.Poisson(1.0, validate_args=False))


def test_numpyro_private_reads_a_mask():
    from tracekit.models.numpyro.numpyro_private import mask_of

    assert mask_of(dist.Normal().mask(False)) is False
    assert mask_of(dist.Normal().mask(np.array([True, False]))).tolist() == [True, False]


def test_jax_private_finds_the_results_that_depend_on_an_argument():
    from tracekit.models.jax_private import names_that_depend

    assert names_that_depend(lambda x: {"a": [1.0, x + 1], "b": [jnp.ones(2)]}, 1.0) == {"a"}


def test_jax_private_finds_the_inputs_of_each_result():
    from tracekit.models.jax_private import inputs_of_results

    traced = jax.jit(lambda a, b, c: {"ac": a * c, "b": b, "none": 1.0}).trace(1.0, 2.0, 3.0)
    assert inputs_of_results(traced) == {"ac": {0, 2}, "b": {1}, "none": set()}


def test_jax_private_names_the_functions_that_traced_an_operation():
    from tracekit.models.jax_private import calling_functions

    def double(x):
        return 2 * x

    (equation,) = jax.make_jaxpr(double)(1.0).eqns
    assert double.__code__ in calling_functions(equation)


def test_jax_private_tells_the_turns_of_a_loop_from_other_places_in_the_code():
    from tracekit.models.jax_private import call_stack

    def triple(x):
        for _ in range(2):
            x = jnp.sin(x)
        return jnp.sin(x)

    first, second, third = map(call_stack, jax.make_jaxpr(triple)(1.0).eqns)
    assert first == second != third


def test_jax_private_makes_jax_forget_an_array_that_it_has_rounded():
    from tracekit.models.jax_private import forget_converted_arrays

    dates = np.array([2459000.3])
    in_float32 = jax.make_jaxpr(lambda x: x + dates)(0.0)
    forget_converted_arrays()
    with jax.enable_x64(True):
        assert jax.jit(lambda x: x + dates)(0.0).item() == 2459000.3
    assert in_float32.consts[0].dtype == "float32"


def test_jax_private_counts_the_values_that_a_scan_computes():
    from tracekit.models.jax_private import values_computed

    def repeat(x):
        return jax.lax.scan(lambda carry, _: (jnp.sin(carry), None), x, length=50)[0]

    assert values_computed(jax.make_jaxpr(repeat)(np.ones(100)).jaxpr) == 5000


def test_jax_private_cuts_a_program_where_its_key_begins_to_matter():
    from tracekit.models.jax_private import SplitProgram

    traced = jax.make_jaxpr(lambda key, data: (key * jnp.exp(data), data + 1))(1.0, 2.0)
    split = SplitProgram.of(traced)
    assert (split.is_random, split.random_operations) == ([True, False], ["mul"])
    np.testing.assert_allclose(split.evaluate(split.computed_operands(), 1.0, 0.0), [1, 1])


def test_xla_still_has_the_option_that_jax_private_names():
    from tracekit.models.jax_private import LIBRARY_KERNELS_OPTION

    assert jax.jit(jnp.negative).lower(1.0).compile({LIBRARY_KERNELS_OPTION: ""})(1.0) == -1
