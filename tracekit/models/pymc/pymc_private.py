"""Every use of PyMC's internals, so that one file has to change when they move.

tests/project/test_private_apis.py checks each of them. Importing this file imports no JAX.
"""

import contextlib
import importlib
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

import pymc.backends
import pymc.sampling.mcmc
from pymc.backends.arviz import find_constants, find_observations
from pymc.backends.base import IBaseTrace
from pymc.data import MinibatchOp
from pymc.distributions.custom import CustomSymbolicDistRV
from pymc.distributions.timeseries import AutoRegressiveRV, RandomWalkRV
from pymc.distributions.transforms import Interval as IntervalTransform
from pymc.distributions.transforms import ZeroSumTransform, _default_transform
from pymc.distributions.truncated import TruncatedRV
from pymc.initial_point import make_initial_point_fn
from pymc.logprob.basic import transformed_conditional_logp
from pymc.logprob.transforms import LogOddsTransform, LogTransform, SimplexTransform
from pymc.logprob.utils import (
    CheckParameterValue,
    local_check_parameter_to_ninf_switch,
    local_remove_check_parameter,
    replace_rvs_by_values,
)
from pymc.pytensorf import rewrite_pregrad
from pymc.util import is_transformed_name
from pytensor.compile.mode import JAX, Mode
from pytensor.graph.basic import Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.replace import graph_replace
from pytensor.scalar.math import Erfcx

__all__ = [
    "MODULES_WITH_SAMPLE",
    "WITHOUT_COMPILING",
    "AutoRegressiveRV",
    "CheckParameterValue",
    "CustomSymbolicDistRV",
    "IBaseTrace",
    "IntervalTransform",
    "LogOddsTransform",
    "LogTransform",
    "MinibatchOp",
    "RandomWalkRV",
    "SimplexTransform",
    "TruncatedRV",
    "ZarrTraceBase",
    "ZeroSumTransform",
    "distribution_parameters",
    "find_constants",
    "find_observations",
    "inner_results",
    "is_transformed_name",
    "local_check_parameter_to_ninf_switch",
    "local_remove_check_parameter",
    "make_initial_point_fn",
    "numba_function_of",
    "replace_rvs_by_values",
    "rewrite_pregrad",
    "to_jax",
    "transformed_conditional_logp",
]

ZarrTraceBase = getattr(pymc.backends, "_ZarrTraceBase", None) or pymc.backends.ZarrTrace
"""`pm.sample` leaves the draws of a backend of this class where they are. PyMC 6 has split it."""

MODULES_WITH_SAMPLE: tuple[ModuleType, ...] = (pymc, pymc.sampling, pymc.sampling.mcmc)
"""The modules through which a program can reach `pm.sample`."""

WITHOUT_COMPILING = Mode(linker="py", optimizer="fast_compile")
"""For a graph that runs seldom, or is little more than calls of NumPy."""

_CONVERTER, _DISPATCH = "pymc.sampling.jax", "pytensor.link.jax.dispatch"
_put_aside: dict[str, ModuleType] = {}


def distribution_parameters(variable: Variable) -> list[Variable]:
    """Return the graphs of a random variable's parameters, in PyTensor's form and order."""
    return list(variable.owner.op.dist_params(variable.owner))


def inner_results(operation: HasInnerGraph, inputs: Sequence[Variable]) -> list[Variable]:
    """Return the results of the graph inside an operation, given its inputs."""
    if hasattr(operation.fgraph, "bind"):  # PyTensor 3 freezes inner graphs.
        return list(operation.fgraph.bind(list(inputs)))
    given = dict(zip(operation.inner_inputs, inputs, strict=True))
    # `clone_replace` would copy the inputs too, and the model would not know the copies.
    return list(graph_replace(operation.inner_outputs, given, strict=False))


def numba_function_of(function: Any) -> Any:
    """Return what numba has made of a PyTensor function. It gives a tuple of the results."""
    return function.vm.jit_fn


def has_default_bounds(variable: Variable, transform: IntervalTransform) -> bool:
    """Return whether an interval transform is the one that PyMC gives this variable itself."""
    default = _default_transform(variable.owner.op, variable)
    if not isinstance(default, IntervalTransform):
        return False
    own, usual = (each.args_fn(*variable.owner.inputs) for each in (transform, default))
    return all(one is other for one, other in zip(own, usual, strict=True))


def to_jax(inputs: list[Variable], outputs: list[Variable]) -> Callable[..., Sequence[object]]:
    """Convert a graph to a JAX function, as PyMC does for its own JAX samplers."""
    from jax.scipy.special import erfcx

    with _settings_restored(), _converter_imported() as converter:
        # Truncated and censored normals need it, and PyTensor 2 looks for it only in TensorFlow.
        sys.modules[_DISPATCH].jax_funcify.register(Erfcx, lambda *_, **__: erfcx)
        graph = FunctionGraph(inputs, converter._replace_shared_variables(outputs), clone=True)
        # As a slice, indexes such as [2, 3] would be cut short where they pass the end.
        JAX.excluding("local_adv_idx_to_slice", "extract_diag_lift_pass").optimizer.rewrite(graph)
        function: Callable[..., Sequence[object]] = sys.modules[_DISPATCH].jax_funcify(graph)
    return function


@contextlib.contextmanager
def _settings_restored() -> Iterator[None]:
    """Undo what importing the converter does: it asks for 100 CPU devices, and sets a precision."""
    import jax

    flags, uses_x64 = os.environ.get("XLA_FLAGS"), jax.enable_x64.get_global()
    try:
        yield
    finally:
        jax.config.update("jax_enable_x64", uses_x64)
        if flags is None:
            os.environ.pop("XLA_FLAGS", None)
        else:
            os.environ["XLA_FLAGS"] = flags


@contextlib.contextmanager
def _converter_imported() -> Iterator[ModuleType]:
    """Import PyMC's converter, and leave it unimported afterwards if the user has not imported it.

    PyTensor sets JAX's precision only on its first import. If that were ours, which is undone,
    the user's own conversions would later run in float32.
    """
    if _DISPATCH in sys.modules:
        yield importlib.import_module(_CONVERTER)
        return
    sys.modules.update(_put_aside)
    try:
        yield importlib.import_module(_CONVERTER)
    finally:
        for name in [name for name in sys.modules if name.startswith((_DISPATCH, _CONVERTER))]:
            _put_aside[name] = sys.modules.pop(name)
        for name in (_DISPATCH, _CONVERTER):
            package, _, attribute = name.rpartition(".")
            getattr(sys.modules.get(package), "__dict__", {}).pop(attribute, None)
