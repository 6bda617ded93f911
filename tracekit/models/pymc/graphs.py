"""Running PyTensor graphs: as JAX functions, and with NumPy where they draw random numbers."""

import functools
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import pymc as pm
import pytensor
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.replace import graph_replace
from pytensor.graph.rewriting.basic import in2out
from pytensor.graph.traversal import ancestors, graph_inputs, io_toposort
from pytensor.tensor import TensorType
from pytensor.tensor.random.type import RandomType

from tracekit.errors import ModelError
from tracekit.models.arguments import Call, PyTree
from tracekit.models.interface import HostValues, Values, first_invalid_row, invalid_key
from tracekit.models.pymc.pymc_private import (
    WITHOUT_COMPILING,
    local_check_parameter_to_ninf_switch,
    local_remove_check_parameter,
    make_initial_point_fn,
    to_jax,
)

JaxFunction = Callable[[Values], Values]

_BEYOND_JAX = (NotImplementedError, TypeError, ValueError, IndexError)
"""How an Op that JAX lacks shows, or a derivative that it lacks, or a shape that is not fixed."""


def as_function(
    inputs: Mapping[str, Variable], outputs: Mapping[str, Variable], *, check_bounds: bool = False
) -> JaxFunction:
    """Convert a graph to a JAX function from named arrays to named arrays.

    With `check_bounds`, an invalid parameter gives a density of zero, as in PyMC's samplers.
    """
    if not outputs:
        return lambda _: {}
    wanted = list(outputs.values())
    if check_bounds:
        wanted = _rewritten(wanted, local_check_parameter_to_ninf_switch)
    with warnings.catch_warnings(), jax.ensure_compile_time_eval():  # Constants must be concrete.
        warnings.filterwarnings("ignore", "Skipping .* Op")
        function = to_jax(list(inputs.values()), wanted)

    def call(values: Values) -> Values:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Explicitly requested dtype")  # in float32
            results: PyTree = function(*(_cast(values[n], like) for n, like in inputs.items()))
        return dict(zip(outputs, results, strict=True))

    return call


def _rewritten(outputs: list[Variable], rewrite: object) -> list[Variable]:
    graph = FunctionGraph(outputs=outputs, clone=True, copy_inputs=False)
    in2out(rewrite).rewrite(graph)
    return list(graph.outputs)


class ModelFunction:
    """A function of a model's variables that JAX can trace, whichever Ops it has.

    The outputs that JAX cannot compute are *foreign*, and PyTensor computes them. Which those are
    is found at the first call.

    Args:
        inputs: Free variables or their values, by name.
        are_terms: Whether the outputs add up to a density. One is then also foreign if JAX cannot
            differentiate it, and a foreign one is summed, as its shape may vary.
    """

    def __init__(
        self,
        model: pm.Model,
        inputs: Mapping[str, Variable],
        outputs: Mapping[str, Variable],
        *,
        check_bounds: bool = False,
        are_terms: bool = False,
    ) -> None:
        self._model, self._inputs, self._outputs = model, inputs, outputs
        self._check_bounds, self._are_terms = check_bounds, are_terms
        self._in_jax: JaxFunction | None = None
        self._foreign: dict[str, Variable] = {}
        self._in_python: JaxFunction = lambda _: {}
        self._compiled_sum = functools.cache(self._compile_sum)

    def __call__(self, values: Values) -> Values:
        found = self.in_jax(values) | self._in_python(values)
        return {name: found[name] for name in self._outputs}

    def in_jax(self, values: Values) -> Values:
        """Return the outputs that are not foreign."""
        return self._split(values)(values)

    def foreign(self, values: Values) -> list[str]:
        """Return the names of the foreign outputs. Only the shapes of the values are needed."""
        self._split(values)
        return list(self._foreign)

    def foreign_sum(self, values: Values, *, is_sampled: bool) -> jax.Array:
        """Return the sum of the foreign outputs. For sampling, it is compiled with a gradient."""
        if is_sampled:
            return self._compiled_sum()(values)
        return sum(map(jnp.sum, self._in_python(values).values()), jnp.zeros(()))

    def _split(self, values: Values) -> JaxFunction:
        if self._in_jax is None:
            shapes = {
                n: jax.ShapeDtypeStruct(values[n].shape, values[n].dtype) for n in self._inputs
            }
            if (function := self._convert(self._outputs, shapes)) is None:
                own = [name for name in self._outputs if self._convert([name], shapes)]
                self._add_foreign([name for name in self._outputs if name not in own])
                function = self._convert(own, shapes)
            self._in_jax = function
        assert self._in_jax
        return self._in_jax

    def _convert(self, names: Collection[str], shapes: PyTree) -> JaxFunction | None:
        """Return the function of some outputs, or None if JAX cannot run it."""

        function: JaxFunction

        def total(values: Values) -> jax.Array:
            return sum(map(jnp.sum, function(values).values()), jnp.zeros(()))

        outputs = {name: self._outputs[name] for name in names}
        try:
            function = as_function(self._inputs, outputs, check_bounds=self._check_bounds)
            jax.eval_shape(jax.grad(total, allow_int=True) if self._are_terms else function, shapes)
        except _BEYOND_JAX:
            return None
        return function

    def _add_foreign(self, names: Sequence[str]) -> None:
        from tracekit.models.pymc.foreign import in_python  # numba is slow to import.

        checks = local_remove_check_parameter
        if self._check_bounds:
            checks = local_check_parameter_to_ninf_switch
        for name in names:
            if any(isinstance(v.type, RandomType) for v in graph_inputs([self._outputs[name]])):
                raise ModelError(
                    f"{name!r} draws random numbers of its own. Use PyMC's samplers for this "
                    "model: pm.sample(trace=tracekit.pymc_backend(target))."
                )
        graphs = [self._outputs[name] for name in names]
        graphs = [graph.sum() for graph in graphs] if self._are_terms else graphs
        used = list(graph_inputs(graphs))
        # As in JAX, a later `pm.set_data` must not reach the function.
        shared = [each for each in used if isinstance(each, SharedVariable)]
        fixed: dict[Variable, Constant] = {v: v.type.make_constant(v.get_value()) for v in shared}
        graphs = _rewritten(graph_replace(graphs, fixed), checks)
        self._foreign = dict(zip(names, graphs, strict=True))
        self._used = {name: each for name, each in self._inputs.items() if each in used}
        self._example: HostValues = {}
        for is_transformed in (True, False):
            point = make_initial_point_fn(model=self._model, return_transformed=is_transformed)
            self._example |= point(0)
        self._in_python = in_python(self._used, self._foreign, self._example)

    def _compile_sum(self) -> Callable[[Values], jax.Array]:
        from tracekit.models.pymc.foreign import CompiledDensity

        total = sum(self._foreign.values())
        return CompiledDensity(self._used or self._inputs, total, self._example)


def _cast(value: jax.Array, like: Variable) -> jax.Array:
    """Give a discrete variable its own dtype, whichever it was stored in."""
    dtype = getattr(like.type, "dtype", "")
    return value.astype(dtype) if dtype.startswith(("int", "uint", "bool")) else value


class Simulator:
    """Draws variables at given values of `latents`. JAX computes the parameters, and PyMC draws.

    PyTensor's JAX versions of its random variables are not used, because some have been wrong:
    that of `Categorical` has taken logit(p) for log(p).
    """

    def __init__(
        self, model: pm.Model, names: Sequence[str], latents: Mapping[str, Variable]
    ) -> None:
        outputs = {name: model[name] for name in names}
        inputs = {name: variable.type(name) for name, variable in latents.items()}
        known = {latents[name]: variable for name, variable in inputs.items()}
        self._names = list(outputs)
        self._outputs = graph_replace(list(outputs.values()), known, strict=False)
        self._generators = [
            v for v in graph_inputs(self._outputs) if isinstance(v.type, RandomType)
        ]
        found = _parameters_of(self._outputs, list(inputs.values()), self._generators)
        self._parameters = {f"parameter {i}": variable for i, variable in enumerate(found)}
        self._compute = ModelFunction(model, inputs, self._parameters)
        self._by_site = {
            site: [name for name, graph in self._parameters.items() if graph in needed]
            for site, output in zip(self._names, self._outputs, strict=True)
            if (needed := set(ancestors([output])))
        }
        self._discrete = [name for name in outputs if not outputs[name].dtype.startswith("float")]

    def parameters(self, latents: Values, call: Call, key: jax.Array) -> Values:
        """Return what `draw` takes, and where a discrete output would be drawn from a NaN."""
        found = self._compute(latents)
        for site in self._discrete:
            has_nan = (jnp.isnan(found[name]) for name in self._by_site[site])
            found[invalid_key(site)] = first_invalid_row(has_nan)
        return found

    def parameters_by_site(self, latents: Values, call: Call, key: jax.Array) -> PyTree:
        """Return the parameters on which each output depends."""
        found = self._compute(latents)
        return {site: [found[name] for name in names] for site, names in self._by_site.items()}

    def draw(self, parameters: HostValues, seed: np.random.SeedSequence) -> HostValues:
        """Make one draw of every output, with NumPy's and SciPy's generators."""
        values = [np.asarray(parameters[n], v.type.dtype) for n, v in self._parameters.items()]
        generators = map(np.random.default_rng, seed.spawn(len(self._generators)))
        drawn = self._function(*values, *generators)
        return {name: np.asarray(value) for name, value in zip(self._names, drawn, strict=True)}

    @functools.cached_property
    def _function(self) -> Callable[..., Sequence[np.ndarray]]:
        inputs = {old: old.type() for old in [*self._parameters.values(), *self._generators]}
        outputs = graph_replace(self._outputs, inputs, strict=False)
        return pytensor.function(  # type: ignore[no-any-return]
            list(inputs.values()), outputs, WITHOUT_COMPILING, on_unused_input="ignore"
        )


def _parameters_of(
    outputs: list[Variable], latents: list[Variable], generators: list[Variable]
) -> list[Variable]:
    """Return the last values on the way to `outputs` that the latents fix, with no randomness."""
    random, from_latents = set(generators), set(latents)
    for node in io_toposort([], outputs):
        for reached in (random, from_latents):
            if not reached.isdisjoint(node.inputs):
                reached.update(node.outputs)
    fixed = {v for v in from_latents - random if isinstance(v.type, TensorType) or v.owner is None}
    return [v for v in ancestors(outputs, blockers=fixed) if v in fixed]
