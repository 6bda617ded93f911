"""Finding data that JAX misreads without an error, where that changes a model's result.

An index past the end of an array takes the last entry, and -1, which often stands for a missing
label, takes the same. A NaN fails every comparison, and becomes 0 as an integer. But padding under
a mask does no harm. So each such entry is given another value, to see whether the result changes.
"""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import GatherScatterMode

from tracekit.errors import ModelError
from tracekit.models.arguments import PyTree
from tracekit.models.compiling import compile_for_few_runs, compile_program
from tracekit.models.data_flow import HELD_ROWS, DataFlow
from tracekit.models.interpreter import Interpreter, Value, bind, index_operands
from tracekit.models.jax_private import JaxprEqn, calling_functions, operation_names
from tracekit.models.observations import in_row
from tracekit.models.probes import checksum
from tracekit.validation import listing

_COMPARISONS = ("eq", "lt", "le", "gt", "ge", "lt_to", "le_to")
_INDEXING = ("gather", "scatter", "dynamic_slice", "dynamic_update_slice")
_REARRANGING = ("broadcast_in_dim", "concatenate", "convert_element_type", "reshape", "squeeze")
_STATED_MODES = ("clip", "drop", "fill")
_DROP_ON_PURPOSE = ("bincount", "nonzero", "_repeat", "_unique")
"""These functions of JAX work by going past the end of an array."""


class _Entry(NamedTuple):
    """The count of suspect entries so far, and a description of one of them."""

    count: jax.Array  # type: ignore[assignment]
    operation: jax.Array
    row: jax.Array
    index: jax.Array  # type: ignore[assignment]
    size: jax.Array
    """The length of the axis that it indexes, or -1 for a NaN."""


def misread_entry(flow: DataFlow) -> ModelError | None:
    """Return the error for the first misread entry that changes a term, if there is one."""
    has_nan = any(
        jnp.issubdtype(array.dtype, jnp.floating) and np.isnan(array).any()
        for array in flow.fixed_arrays
    )
    if not has_nan and not any(n.startswith(_INDEXING) for n in operation_names(flow.program.eqns)):
        return None
    sources: list[frozenset[str]] = []

    def count(*inputs: PyTree) -> jax.Array:
        flow.run(finder := _Suspects(None, has_nan), *inputs)
        sources[:] = finder.sources
        return finder.state.count  # type: ignore[no-any-return]

    def with_changes(changed: jax.Array, *inputs: PyTree) -> tuple[_Entry, list[list[jax.Array]]]:
        terms = flow.run(changer := _Suspects(changed, has_nan), *inputs)
        sites[:] = terms
        return changer.state, [[checksum(value.array) for value in each] for each in terms.values()]

    counting, sites = jax.jit(count).trace(*flow.inputs), list[str]()
    if not sources or not (suspects := int(compile_for_few_runs(counting, 1)(*flow.inputs))):
        return None
    inputs = jax.device_put(flow.inputs)
    program = compile_program(jax.jit(with_changes).trace(np.int32(0), *inputs))
    _, unchanged = jax.device_get(program(np.int32(0), *inputs))

    def affected_sites(changed: int) -> list[str]:
        _, sums = jax.device_get(program(np.int32(changed), *inputs))
        return [
            site
            for site, before, after in zip(sites, unchanged, sums, strict=True)
            if not np.array_equal(before, after, equal_nan=True)
        ]

    if not affected_sites(suspects):
        return None
    first = bisect.bisect_left(range(suspects), True, key=lambda n: bool(affected_sites(n)))
    entry, _ = jax.device_get(program(np.int32(first), *inputs))
    return _describe(entry, sources[int(entry.operation)], affected_sites(first)[0])


def _describe(entry: _Entry, sources: frozenset[str], site: str) -> ModelError:
    names, index, size = sorted(sources - {HELD_ROWS}), int(entry.index), int(entry.size)
    where = f"{listing(names) if names else HELD_ROWS}, {in_row(int(entry.row))},"
    if size < 0:
        return ModelError(
            f"The NaN in {where} is compared or made an integer, so {site!r} takes it for an "
            "ordinary number. Fill it in, drop the row, or test for it with jnp.isnan."
        )
    if index < 0:
        return ModelError(
            f"The index {index} from {where} is negative, and changes {site!r}. pandas gives a "
            "missing label the code -1, and JAX takes that for the last entry. Drop or mask such "
            "rows. To count from the end on purpose, write `index % size`."
        )
    return ModelError(
        f"The index {index} from {where} is out of bounds for an axis of size {size}, and changes "
        f"{site!r}. Indexes start at 0, so subtract 1 from any that start at 1. A group that the "
        "fit did not have needs a site of its own. To go past the end on purpose, give a `mode`."
    )


class _Suspects(Interpreter):
    """Counts the suspect entries, and gives the first `changed` of them another value.

    Its state describes the last one that it changed. With None for `changed`, it only counts.
    """

    def __init__(self, changed: jax.Array | None, has_nan: bool) -> None:
        super().__init__(_Entry(*[jnp.zeros((), int)] * len(_Entry._fields)))
        self._changed, self._has_nan = changed, has_nan
        self.sources: list[frozenset[str]] = []
        """For each operation that could have suspects, where they would come from."""

    def apply(self, equation: JaxprEqn, operands: Sequence[Value]) -> Sequence[jax.Array]:
        arrays = [operand.array for operand in operands]
        if (places := index_operands(equation)) and not self._is_on_purpose(equation):
            for place, sizes in zip(places, _indexed_sizes(equation, arrays), strict=True):
                arrays[place] = self._checked_index(operands[place], sizes)
        results = bind(equation, arrays)
        if self._has_nan and _hides_nan(equation, operands):
            (result,) = results
            for operand in (each for each in operands if each.sources):
                is_nan = jnp.broadcast_to(jnp.isnan(operand.array), result.shape)
                if equation.primitive.name == "eq":  # It is right that a NaN is not infinite.
                    is_nan &= ~jnp.isinf(arrays[0]) & ~jnp.isinf(arrays[1])
                other = ~result if result.dtype == bool else result + 1
                result = jnp.where(self._choose(is_nan, operand.sources, 0, -1), other, result)
            return [result]
        return results

    def _checked_index(self, index: Value, sizes: np.ndarray) -> jax.Array:
        if (given := _as_given(index)) is None or not sizes.all():
            return index.array
        is_chosen = self._choose((given < 0) | (given >= sizes), index.sources, given, sizes)
        another = (jnp.clip(index.array, 0, sizes - 1) + 1) % sizes
        return jnp.where(is_chosen, another, index.array).astype(index.array.dtype)

    def _choose(
        self, is_suspect: jax.Array, sources: frozenset[str], index: PyTree, size: PyTree
    ) -> jax.Array | bool:
        """Count an operation's suspects, and return which of them are to be changed."""
        entry, shape = self.state, is_suspect.shape
        self.sources.append(sources)
        self.state = entry._replace(count=entry.count + is_suspect.sum())
        if self._changed is None or not is_suspect.size:
            return False
        numbers = entry.count + is_suspect.ravel().cumsum().reshape(shape)
        is_last = (is_suspect & (numbers == self._changed)).ravel()
        place = is_last.argmax()
        row = place // (is_last.size // shape[0]) if shape else 0
        index, size = (jnp.broadcast_to(each, shape).ravel()[place] for each in (index, size))
        row = next((self.steps[name] for name in sorted(sources) if name in self.steps), row)
        found = _Entry(self.state.count, len(self.sources) - 1, row, index, size)  # type: ignore[arg-type]
        self.state = jax.tree.map(
            lambda new, old: jnp.where(is_last.any(), new, old).astype(old.dtype), found, self.state
        )
        return jnp.logical_and(is_suspect, numbers <= self._changed)

    def _is_on_purpose(self, equation: JaxprEqn) -> bool:
        """Return whether the model, or JAX itself, has said what an index out of bounds means."""
        mode = equation.params.get("mode")
        if mode == GatherScatterMode.CLIP:
            return True
        if mode != GatherScatterMode.FILL_OR_DROP:
            return False
        # That is also the default of `take` and `segment_sum`, so only their caller can tell.
        is_in_take = self.call is not None and "take" in self.call.params.get("name", "")
        for function in calling_functions(self.call if self.call and is_in_take else equation):
            if not function.co_filename.startswith(f"{jax.__path__[0]}/"):
                return any(word in function.co_consts for word in _STATED_MODES)
            if function.co_name in _DROP_ON_PURPOSE:
                return True
        return False


def _indexed_sizes(equation: JaxprEqn, arrays: Sequence[jax.Array]) -> list[np.ndarray]:
    """Return, for each index operand, the number of valid values of each of its components."""
    name, parameters, shape = equation.primitive.name, equation.params, np.array(arrays[0].shape)
    if name.startswith("scatter"):
        return [shape[list(parameters["dimension_numbers"].scatter_dims_to_operand_dims)]]
    window = arrays[1].shape if name == "dynamic_update_slice" else parameters["slice_sizes"]
    sizes = shape - window + 1
    if name == "gather":
        return [sizes[list(parameters["dimension_numbers"].start_index_map)]]
    return list(sizes)


def _as_given(index: Value) -> jax.Array | None:
    """Return an index as it was before JAX added the size to any negative entry of the data.

    Components that depend on a latent site are 0. If all do, return None.
    """
    equation, operands = index.equation, index.operands
    if equation is not None and equation.primitive.name in _REARRANGING:
        parts = list(map(_as_given, operands))
        if all(part is None for part in parts):
            return None
        pairs = zip(parts, operands, strict=True)
        return bind(equation, [jnp.zeros_like(v.array) if p is None else p for p, v in pairs])[0]
    if index.is_latent:
        return None
    return operands[1].array if index.sources and _wraps_round(index) else index.array


def _wraps_round(index: Value) -> bool:
    """Return whether an index is JAX's `select(i < 0, i + size, i)`. A remainder looks the same."""
    if _made_by(index) != "select_n" or len(index.operands) != 3:
        return False
    _, given, wrapped = index.operands
    return _made_by(wrapped) == "add" and wrapped.operands[0] is given and _made_by(given) != "rem"


def _made_by(value: Value) -> str | None:
    return value.equation.primitive.name if value.equation else None


def _hides_nan(equation: JaxprEqn, operands: Sequence[Value]) -> bool:
    """Return whether an operation gives an ordinary result for a NaN. `x == x` tests for one."""
    if not operands or not jnp.issubdtype(operands[0].array.dtype, jnp.floating):
        return False
    if equation.primitive.name == "convert_element_type":
        return not jnp.issubdtype(equation.params["new_dtype"], jnp.inexact)
    return equation.primitive.name in _COMPARISONS and operands[0] is not operands[1]
