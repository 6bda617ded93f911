"""From a kernel's position to the values of one draw: its latent and deterministic sites."""

from collections import OrderedDict
from collections.abc import Collection

import jax

from tracekit.budget import MIB
from tracekit.models.arguments import Arguments, Data, PyTree
from tracekit.models.interface import Model, Values, fixed_key
from tracekit.models.jax_private import SplitProgram
from tracekit.models.variables import nbytes, storable

_LARGE_BYTES = 1 * MIB


class DrawValues:
    """Computes the values that a run can store, and knows their shapes."""

    def __init__(self, model: Model, arguments: Arguments, position: PyTree) -> None:
        """Only the shapes of `position`, which is that of one chain, are needed."""
        self._model, self._arguments = model, arguments
        traced = jax.jit(self.at).trace(fixed_key(), position, arguments.arrays())
        program, shapes = traced.jaxpr, traced.out_info
        self.shapes = {name: shapes[name] for name in shapes if name not in self._model.hidden}
        self.generated = set(model.names("generated"))
        """The values that have random numbers of their own in each draw."""
        is_random = dict(zip(shapes, SplitProgram.of(program).is_random, strict=True))
        self.from_enumerated = {name for name in shapes if is_random[name]} - self.generated
        """The values that depend on a site that is summed out."""

    def at(self, key: jax.Array, position: PyTree, data: Data) -> Values:
        """Return the values that are arrays, in order. `key` draws any summed-out sites."""
        model = self._model
        values = model.density.values(position, self._arguments.with_arrays(data), key)
        names = list(values)
        if model.sites:
            names = model.names("continuous", "discrete", "deterministic", "generated")
            names = [
                name for name in names if name in values and model.sites[name].shape is not None
            ]
        return OrderedDict((name, storable(values[name])) for name in names)

    def log_likelihoods(self, key: jax.Array, position: PyTree, data: Data) -> Values:
        """Return the log likelihood of every observation."""
        model, values = self._model, self.at(key, position, data)
        latents = {name: values[name] for name in model.latents}
        call = self._arguments.with_arrays(data)
        if model.replayer is None:
            return {}
        return model.replayer.log_likelihoods(model.names("observed"), latents, call)

    def batches(self, names: Collection[str]) -> list[list[str]]:
        """Return the sets of values to compute for these names, each in a program of its own.

        How XLA rounds one value depends on what else its program computes. So the model alone
        decides the sets: the latents, the small deterministics, and each large deterministic.
        """
        deterministic = set(self._model.names("deterministic"))
        latents, small, large, generated = [], [], [], []
        for name, value in self.shapes.items():
            if name in self.from_enumerated:
                continue
            if name in self.generated:
                generated.append(name)
            elif name not in deterministic:
                latents.append(name)
            elif nbytes(value) <= _LARGE_BYTES:
                small.append(name)
            else:
                large.append([name])
        return [
            batch
            for batch in (latents, small, *large, generated)
            if not set(batch).isdisjoint(names)
        ]
