"""PyTensor graphs as JAX functions, through PyMC's conversion."""

import functools
import importlib
import os
import sys
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
from pymc.logprob.utils import local_check_parameter_to_ninf_switch
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import in2out


def as_function(
    inputs: Mapping[str, Any], outputs: Mapping[str, Any], *, check_bounds: bool = False
) -> Callable[[Mapping[str, Any]], dict[str, Any]]:
    """With `check_bounds`, an invalid parameter gives a density of zero, as in PyMC's samplers."""
    if not outputs:
        return lambda _: {}
    given, wanted = list(inputs.values()), list(outputs.values())
    if check_bounds:
        graph = FunctionGraph(outputs=wanted, clone=True, copy_inputs=False)
        in2out(local_check_parameter_to_ninf_switch).rewrite(graph)
        wanted = graph.outputs
    convert = _conversion()
    with warnings.catch_warnings(), jax.ensure_compile_time_eval():  # constants must be concrete
        warnings.filterwarnings("ignore", "Skipping .* Op")
        function = convert(given, wanted)

    def call(values: Mapping[str, Any]) -> dict[str, Any]:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Explicitly requested dtype")  # in float32
            results = function(*(_as_input(values[name], like) for name, like in inputs.items()))
        return dict(zip(outputs, results, strict=True))

    return call


def _as_input(value: Any, like: Any) -> Any:
    """A flat model has only real sites, though a stored variable may be discrete."""
    dtype = getattr(like.type, "dtype", "")
    return value.astype(dtype) if dtype.startswith(("int", "uint", "bool")) else value


@functools.cache
def _conversion() -> Callable[..., Any]:
    """Importing it asks XLA for 100 CPU devices and sets JAX's precision for the whole process.

    Neither is ours to change. The second is put off until the user converts a graph, as PyTensor
    does it only once and would otherwise go on in the wrong precision.
    """
    flags, first_use = os.environ.get("XLA_FLAGS"), "pytensor.link.jax.dispatch" not in sys.modules
    usual = jax.enable_x64.get_global()
    module = importlib.import_module("pymc.sampling.jax")
    del os.environ["XLA_FLAGS"]
    os.environ.update({} if flags is None else {"XLA_FLAGS": flags})
    put_off = [jax.enable_x64.get_global()] if first_use else []
    jax.config.update("jax_enable_x64", usual)
    convert_graph, ours = module.jax_funcify.dispatch(FunctionGraph), False

    def convert_anyones(*arguments: Any, **options: Any) -> Any:
        if put_off and not ours:
            jax.config.update("jax_enable_x64", put_off.pop())
        return convert_graph(*arguments, **options)

    def convert_ours(inputs: list[Any], outputs: list[Any]) -> Any:
        nonlocal ours
        ours = True
        try:
            return module.get_jaxified_graph(inputs, outputs)
        finally:
            ours = False

    module.jax_funcify.register(FunctionGraph, convert_anyones)
    return convert_ours
