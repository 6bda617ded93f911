"""Running PyTensor graphs: as JAX functions, and with NumPy where they draw random numbers."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import pytensor
from pytensor.compile.mode import Mode
from pytensor.graph.basic import Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.replace import graph_replace
from pytensor.graph.rewriting.basic import in2out
from pytensor.graph.traversal import ancestors, graph_inputs, io_toposort
from pytensor.tensor import TensorType
from pytensor.tensor.random.type import RandomType

from tracekit.models.arguments import Call, PyTree
from tracekit.models.interface import HostValues, Values, first_invalid_row, invalid_key
from tracekit.models.pymc.pymc_private import local_check_parameter_to_ninf_switch, to_jax

JaxFunction = Callable[[Values], Values]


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
        graph = FunctionGraph(outputs=wanted, clone=True, copy_inputs=False)
        in2out(local_check_parameter_to_ninf_switch).rewrite(graph)
        wanted = graph.outputs
    with warnings.catch_warnings(), jax.ensure_compile_time_eval():  # Constants must be concrete.
        warnings.filterwarnings("ignore", "Skipping .* Op")
        function = to_jax(list(inputs.values()), wanted)

    def call(values: Values) -> Values:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Explicitly requested dtype")  # in float32
            results: PyTree = function(*(_cast(values[n], like) for n, like in inputs.items()))
        return dict(zip(outputs, results, strict=True))

    return call


def _cast(value: jax.Array, like: Variable) -> jax.Array:
    """Give a discrete variable its own dtype, since a position holds only floats."""
    dtype = getattr(like.type, "dtype", "")
    return value.astype(dtype) if dtype.startswith(("int", "uint", "bool")) else value


class Simulator:
    """Draws `outputs` at given values of `latents`. JAX computes the parameters, and PyMC draws.

    PyTensor's JAX versions of its random variables are not used, because some have been wrong:
    that of `Categorical` has taken logit(p) for log(p).
    """

    def __init__(self, outputs: Mapping[str, Variable], latents: Mapping[str, Variable]) -> None:
        inputs = {name: variable.type(name) for name, variable in latents.items()}
        known = {latents[name]: variable for name, variable in inputs.items()}
        self._names = list(outputs)
        self._outputs = graph_replace(list(outputs.values()), known, strict=False)
        self._generators = [
            v for v in graph_inputs(self._outputs) if isinstance(v.type, RandomType)
        ]
        found = _parameters_of(self._outputs, list(inputs.values()), self._generators)
        self._parameters = {f"parameter {i}": variable for i, variable in enumerate(found)}
        self._compute = as_function(inputs, self._parameters)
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
        # What is left is little more than calls of NumPy, which no compiler would speed up.
        mode = Mode(linker="py", optimizer="fast_compile")
        return pytensor.function(  # type: ignore[no-any-return]
            list(inputs.values()), outputs, mode, on_unused_input="ignore"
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
