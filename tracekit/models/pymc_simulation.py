"""Predictions from a PyMC model: JAX computes the distributions' parameters, and PyMC draws.

PyTensor's JAX versions of its random variables are not all right: that of `Categorical` has taken
logit(p) for log(p). So none of them is used.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pytensor
from numpy.typing import NDArray
from pytensor.compile.mode import Mode
from pytensor.graph.basic import Variable
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors, graph_inputs, io_toposort
from pytensor.tensor import TensorType
from pytensor.tensor.random.type import RandomType

from tracekit.models.pymc_graphs import as_function


class Simulator:
    """Draws `outputs` at given values of the variables in `latents`. Both are by name."""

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
        self.parameters = as_function(inputs, self._parameters)
        """A JAX function from the latents' values to what `draw` takes."""
        self._function: Any = None

    def draw(
        self, parameters: Mapping[str, NDArray[Any]], seed: np.random.SeedSequence
    ) -> dict[str, NDArray[Any]]:
        """Make one draw of every output, with NumPy's and SciPy's generators."""
        self._function = self._function or self._compile()
        values = [np.asarray(parameters[n], v.type.dtype) for n, v in self._parameters.items()]
        generators = map(np.random.default_rng, seed.spawn(len(self._generators)))
        drawn = self._function(*values, *generators)
        return {name: np.asarray(value) for name, value in zip(self._names, drawn, strict=True)}

    def _compile(self) -> Any:
        inputs = {old: old.type() for old in [*self._parameters.values(), *self._generators]}
        outputs = graph_replace(self._outputs, inputs, strict=False)
        # What is left is little more than calls of NumPy, which no compiler would speed up.
        mode = Mode(linker="py", optimizer="fast_compile")
        return pytensor.function(list(inputs.values()), outputs, mode, on_unused_input="ignore")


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
