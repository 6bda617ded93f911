"""A traced model whose arrays are known by the names that the user gave them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from tracekit.models.arguments import Arguments, Call, Data, PyTree
from tracekit.models.interface import HostValues, Model, Values, fixed_key
from tracekit.models.interpreter import Interpreter, Value, index_operands
from tracekit.models.jax_private import JaxprEqn, plain_program
from tracekit.models.passing import with_most_passed

Terms: TypeAlias = Callable[[Values, Call, jax.Array], Mapping[str, PyTree]]
"""Takes latent values, the call and a key, and returns by site what the data must not spoil."""

HELD_ROWS = "an array that the model holds"
"""The source of an array that is no argument, but has a row for each observation."""

_ROWS_COMPARED = 4096


class DataFlow:
    """Some terms of a model, traced once so that any `Interpreter` can run them."""

    def __init__(self, model: Model, arguments: Arguments, terms: Terms, latents: PyTree) -> None:
        def run(latents: Values, key: jax.Array, data: Data) -> Mapping[str, PyTree]:
            found = terms(latents, arguments.with_arrays(data), key)
            # JAX would sort a dict.
            return {(place, name): found[name] for place, name in enumerate(found)}  # type: ignore[misc]

        self._latents, self._passed = latents, arguments.arrays()
        traced = jax.jit(run).trace(*self.inputs)
        self.program, self._results = plain_program(traced), jax.tree.structure(traced.out_info)
        self.arrays = named_arrays(model.data)
        shapes = (model.sites[name].shape or () for name in model.names("observed"))
        self._row_counts = {size for shape in shapes for size in (*shape, int(np.prod(shape)))}
        self._given = {id(array): (name, array) for name, array in _given_arrays(model.data)}
        self._constant_sources = list(map(self._sources_of, self.program.consts))
        self._passed_sources = list(map(self._sources_of, self._passed))

    @property
    def inputs(self) -> tuple[PyTree, jax.Array, Data]:
        """What `run` takes after the interpreter."""
        return self._latents, fixed_key(), self._passed

    @property
    def fixed_arrays(self) -> list[PyTree]:
        """The arrays that are passed to the program, and those that it holds."""
        return [*self._passed, *self.program.consts]

    def run(
        self, interpreter: Interpreter, latents: Values, key: jax.Array, data: Data
    ) -> dict[str, list[Value]]:
        """Return the values of each site's terms."""
        inputs = [Value(leaf, is_latent=True) for leaf in jax.tree.leaves((latents, key))]
        pairs = zip(data, self._passed_sources, strict=True)
        inputs += [Value(jnp.asarray(array), sources=sources) for array, sources in pairs]
        constants = [
            Value(constant, sources=sources)
            for constant, sources in zip(self.program.consts, self._constant_sources, strict=True)
        ]
        results = interpreter.run_with(self.program.jaxpr, constants, inputs)
        by_site = jax.tree.unflatten(self._results, results)
        return {name: jax.tree.leaves(values) for (_, name), values in by_site.items()}

    def _sources_of(self, array: PyTree) -> frozenset[str]:
        if not isinstance(array.dtype, np.dtype) or not array.ndim or array.dtype == bool:
            return frozenset()
        if id(array) in self._given:
            return frozenset([self._given[id(array)][0]])
        array = np.asarray(array)
        if names := [name for name, own in self.arrays.items() if _follows_from(array, own)]:
            shared = [name for name in names if np.may_share_memory(array, self.arrays[name])]
            return frozenset((shared or names)[:1])
        has_rows = len(array) in self._row_counts and not _counts_up(array)
        return frozenset([HELD_ROWS] if has_rows else [])


class LabelUses(NamedTuple):
    """What a model does with the arguments that hold the codes of labels."""

    quantities: set[str]
    """Those whose codes enter its arithmetic."""
    sharing_an_array: list[set[str]]
    """For each array that is indexed, the arguments that index it."""


def label_uses(model: Model) -> LabelUses:
    """Trace a model's density, and follow its arguments through it."""
    flow = with_most_passed(
        model, lambda way: DataFlow(model, way, model.inspector.random_terms, {})
    )
    watcher, quantities = _IndexWatcher(), set[str]()

    def follow(*inputs: PyTree) -> None:
        for values in flow.run(watcher, *inputs).values():
            quantities.update(*(value.sources for value in values))

    jax.eval_shape(follow, *flow.inputs)
    return LabelUses(quantities, list(watcher.indexes.values()))


class _IndexWatcher(Interpreter):
    """Notes which arguments look up entries of each array."""

    def __init__(self) -> None:
        super().__init__()
        self.indexes: dict[tuple[Value, tuple[int, ...]], set[str]] = {}

    def apply(self, equation: JaxprEqn, operands: Sequence[Value]) -> Sequence[jax.Array]:
        if (places := index_operands(equation)) and not equation.primitive.name.startswith(
            "scatter"
        ):
            numbers = equation.params.get("dimension_numbers")
            axes = (
                [numbers.start_index_map] if numbers else [(axis,) for axis in range(len(places))]
            )
            for place, own in zip(places, axes, strict=True):
                if len(own) == 1 and len(sources := operands[place].sources) == 1:
                    self.indexes.setdefault((operands[0], own), set()).update(sources)
        return super().apply(equation, operands)


def named_arrays(data: Mapping[str, object]) -> HostValues:
    """Return the numeric arrays among a model's data, under names such as "y" and "data['y']"."""
    found = ((name, np.asarray(array)) for name, array in _given_arrays(data))
    return {name: array for name, array in found if array.dtype.kind in "biuf" and array.ndim}


def _given_arrays(data: Mapping[str, object]) -> Iterator[tuple[str, PyTree]]:
    for name, value in data.items():
        yield from _arrays_in(name, value)


def _arrays_in(name: str, value: PyTree) -> Iterator[tuple[str, PyTree]]:
    if isinstance(value, Mapping) or hasattr(value, "columns"):
        for key in value if isinstance(value, Mapping) else value.columns:
            yield from _arrays_in(f"{name}[{key!r}]", value[key])
    elif isinstance(value, list | tuple) and not all(map(np.isscalar, value)):
        for place, item in enumerate(value):
            yield from _arrays_in(f"{name}[{place}]", item)
    elif isinstance(getattr(value, "dtype", None), np.dtype) or isinstance(value, list | tuple):
        yield name, value


def _follows_from(array: np.ndarray, data: np.ndarray) -> bool:
    """Return whether an array is these data, or integer data that NumPy has shifted or scaled."""
    if array.size != data.size or not data.size or array.dtype.kind not in "iuf":
        return False
    step = max(data.size // _ROWS_COMPARED, 1)
    found, given = (each.flat[::step].astype(float) for each in (array, data))
    if data.dtype.kind != "f" and len(np.unique(given)) > 2 and np.isfinite(found).all():
        low, high = given.argmin(), given.argmax()
        slope = (found[high] - found[low]) / (given[high] - given[low])
        return bool(slope) and np.allclose(found, found[low] + slope * (given - given[low]))
    return bool(np.allclose(found, given, rtol=np.finfo("float32").eps, equal_nan=True))


def _counts_up(array: np.ndarray) -> bool:
    """Return whether an array changes in equal steps, as `np.arange(n) - 1` in a model does."""
    if array.dtype.kind not in "iu":
        return False
    steps = np.diff(array, axis=0)
    return bool((steps == steps[:1]).all() and steps.all())
