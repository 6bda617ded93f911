"""Views that add variables to a group, and compute them a block of draws at a time."""

import dataclasses
import math
import uuid
from collections.abc import Collection, Mapping, Sequence
from contextvars import ContextVar
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from tracekit.budget import MIB
from tracekit.errors import InputError
from tracekit.format.arrays import Role, draw_nbytes
from tracekit.format.chunks import tile_of
from tracekit.format.layout import Naming
from tracekit.format.names import stored_names
from tracekit.format.schema import SAMPLE_DIMS, WARMUP_PREFIX, Variable
from tracekit.read.source import Positions, Source, as_range
from tracekit.read.views.arrays import Group, LazyArray, groups_of, in_memory, numbered
from tracekit.read.views.source import ViewSource

_BLOCK_BYTES = 2 * MIB
_MAX_BLOCK_DRAWS = 4096
_BLOCK_COPIES = 2  # The allocator keeps as much as was used.
_READ_AHEAD_BYTES = 1 * MIB  # for all of a formula's inputs together
_READ_AHEAD_COPIES = 4  # the draws, and the three copies that the protocol allows a sink
_LABELS_PER_CHUNK = 8192

_computed_inputs: ContextVar[dict[object, np.ndarray] | None] = ContextVar(
    "computed_inputs", default=None
)
"""While a block is computed, the variables that it has needed, so that each is computed once."""


class Block(NamedTuple):
    """Some draws of some chains of the posterior, as a formula is given them."""

    chains: np.ndarray
    draws: np.ndarray
    inputs: "Inputs"

    def read(self, name: str) -> np.ndarray:
        """Read a variable as (chain, draw, ...)."""
        return self.inputs.read(name, self.chains, self.draws)


class Output(NamedTuple):
    """A variable that a formula computes."""

    variable: Variable
    working_bytes: int
    """The memory that computing one draw takes, with its inputs and its result."""
    scratch_bytes: int = 0
    """What it takes besides, however many draws there are."""


class Formula(Protocol):
    """Computes further variables from the posterior, each draw by itself. It can be pickled."""

    @property
    def outputs(self) -> Sequence[Output]:
        """The variables that it computes."""

    @property
    def inputs(self) -> Collection[str]:
        """The variables that it is expected to read."""

    @property
    def coords(self) -> Mapping[str, object]:
        """The labels of the outputs' dimensions. Those that the posterior has are ignored."""

    def compute(self, name: str, block: Block) -> np.ndarray:
        """Return one output at a block, as (chain, draw, ...)."""


class _Strip(NamedTuple):
    """Consecutive draws of one variable."""

    chains: list[int]
    draws: range
    values: np.ndarray


class Inputs:
    """Reads a group's variables. It keeps the rest of a chunk, which the next blocks will want."""

    def __init__(self, group: Group, expected: Collection[str]) -> None:
        self._group, self._expected = group, expected
        self._share = _READ_AHEAD_BYTES // max(len(expected), 1)
        self._strips: dict[str, _Strip] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return Inputs, (self._group, self._expected)

    @property
    def arrays(self) -> list[LazyArray]:
        """The variables that are expected to be read."""
        return [self._group.arrays[name] for name in self._expected]

    @property
    def reading_bytes(self) -> int:
        """The memory that reading the stored variables takes, beyond the blocks themselves."""
        stored = [array for array in self.arrays if not array.formulas]
        ahead = sum(min(self._share, array.spec.nbytes) for array in stored)
        return _READ_AHEAD_COPIES * ahead + sum(array.reading_bytes for array in stored)

    def read(self, name: str, chains: np.ndarray, draws: np.ndarray) -> np.ndarray:
        """Read a variable as (chain, draw, ...)."""
        array, first, last = self._group.arrays[name], int(draws.min()), int(draws.max())
        rest, strip = list(map(range, array.spec.shape[2:])), self._strips.get(name)
        is_held = strip and first in strip.draws and last in strip.draws
        if not (strip and is_held and strip.chains == chains.tolist()):
            span = self._span_to_read(array, chains, first, last)
            if name not in self._expected or array.formulas or span.stop <= last + 1:
                return array.read([as_range(chains), as_range(draws), *rest])
            values = array.read([as_range(chains), span, *rest])
            self._strips[name] = strip = _Strip(chains.tolist(), span, values)
        return strip.values[:, draws - strip.draws.start]

    def _span_to_read(self, array: LazyArray, chains: np.ndarray, first: int, last: int) -> range:
        """Return the draws from `first` to the end of the chunk of `last`, as far as they fit."""
        assert self._group.counts
        height = array.spec.chunks[1]
        chunk_end = last + height - (last + array.draws_cut_off) % height
        fitting = self._share // max(len(chains) * draw_nbytes(array.spec), 1)
        committed = min(self._group.counts[chain] for chain in chains)
        return range(first, min(chunk_end, first + fitting, committed))


def block_draws(working_bytes: int) -> int:
    """Return how many draws to compute at once, if each takes so much memory."""
    return min(max(_BLOCK_BYTES // max(working_bytes, 1), 1), _MAX_BLOCK_DRAWS)


def with_formula(parent: Source, formula: Formula, where: str = "posterior") -> Source:
    """Return a view in which a group also has a formula's outputs. So has its saved warmup."""
    if not formula.outputs:
        return parent
    groups = groups_of(parent)
    for name in (where, WARMUP_PREFIX + where):
        if (group := groups.get(name)) and group.arrays.keys() >= set(formula.inputs):
            groups[name] = _with_outputs(name, group, formula)
    return ViewSource(groups, [parent], partial(with_formula, formula=formula, where=where))


def _with_outputs(name: str, group: Group, formula: Formula) -> Group:
    """Add a formula's outputs to a group, with coordinates for any new dimensions."""
    from tracekit.format.coords import encode_coord  # pandas is slow to import.

    variables = [output.variable for output in formula.outputs]
    sizes = {dim: n for each in variables for dim, n in zip(each.dims, each.shape, strict=True)}
    sizes |= {dim: group.arrays[dim].spec.shape[0] for dim in SAMPLE_DIMS}
    new_dims = {
        dim: encode_coord(dim, formula.coords[dim]) if dim in formula.coords else {}
        for dim in sizes
        if dim not in group.arrays or group.dims(dim) != (dim,)
    }
    levels = [level for dim, labels in new_dims.items() for level in labels if level != dim]
    naming = _name_arrays(name, group, [*new_dims, *levels, *(v.name for v in variables)], sizes)
    arrays = dict(group.arrays)
    for dim, labels in new_dims.items():
        tile = tile_of((sizes[dim],), _LABELS_PER_CHUNK)
        spec = naming.spec(dim, (dim,), "int64", "range", (tile, tile), {})
        arrays[dim] = numbered(spec, sizes[dim])
        for level, each in labels.items():
            spec = naming.spec(level, (dim,), each.dtype, "coordinate", (tile, tile), each.attrs)
            arrays[level] = in_memory(spec, each.values)
    inputs = Inputs(group.with_counts(), formula.inputs)
    for output in formula.outputs:
        array = _computed(output, formula, inputs, naming)
        own_levels = [
            each.spec.name
            for each in arrays.values()
            if each.spec.role == "coordinate"
            and each.spec.name != each.spec.dims[0] in array.spec.dims
        ]
        attrs = {
            **array.spec.attrs,
            **({"coordinates": " ".join(own_levels)} if own_levels else {}),
        }
        role: Role = "draws" if group.counts else "constant"
        spec = dataclasses.replace(array.spec, attrs=attrs, role=role)
        arrays[output.variable.name] = dataclasses.replace(array, spec=spec)
    return Group(arrays, group.counts)


def _name_arrays(name: str, group: Group, new: Sequence[str], sizes: Mapping[str, int]) -> Naming:
    """Choose stored names for a group's new arrays, or refuse one that the group already uses."""
    existing = {label: array.spec.name for label, array in group.arrays.items()}
    taken = {*existing, *existing.values()}
    for label in new:
        if label in taken:
            raise InputError(
                f"{name} already has a variable or a dimension {label!r}. Choose another name."
            )
        taken.add(label)
    return Naming(name, sizes, stored_names([*existing.values(), *new]) | existing)


def _computed(output: Output, formula: Formula, inputs: Inputs, naming: Naming) -> LazyArray:
    """Return one output as an array whose chunks are its blocks, so none is computed in part."""
    variable, chains, draws = output.variable, naming.sizes["chain"], naming.sizes["draw"]
    rows = block_draws(output.working_bytes)
    width = min(max((array.spec.chunks[0] for array in inputs.arrays), default=1), chains, rows)
    height = min(rows // width, draws)
    formulas: dict[str, int] = {}
    for array in (array for array in inputs.arrays if array.formulas):
        # With no larger blocks than a computed input's, each takes one block of that input.
        width, height = min(width, array.spec.chunks[0]), min(height, array.spec.chunks[1])
        formulas |= array.formulas
    tile = (width, height, *(max(size, 1) for size in variable.shape))
    dims = (*SAMPLE_DIMS, *variable.dims)
    spec = naming.spec(variable.name, dims, variable.dtype.name, "draws", (tile, tile), {})
    working = _BLOCK_COPIES * math.prod(tile[:2]) * output.working_bytes + output.scratch_bytes
    formulas[key := uuid.uuid4().hex] = working + inputs.reading_bytes
    read = partial(_read_computed, key, formula, variable, inputs, tile[:2])
    return LazyArray(spec, read, sum(formulas.values()), formulas=formulas)


def _read_computed(
    key: str,
    formula: Formula,
    variable: Variable,
    inputs: Inputs,
    tile: tuple[int, ...],
    positions: Sequence[Positions],
) -> np.ndarray:
    """Compute each block that the positions touch once, and keep the parameters asked for."""
    result = np.empty([len(axis) for axis in positions], variable.dtype)
    if not result.size:
        return result
    chains, draws = (np.asarray(axis, np.intp) for axis in positions[:2])
    for i in range(0, len(chains), tile[0]):
        for j in range(0, len(draws), tile[1]):
            place = slice(i, i + tile[0]), slice(j, j + tile[1])
            block = Block(chains[place[0]], draws[place[1]], inputs)
            values = _compute_once(key, formula, variable.name, block)
            for axis, wanted in enumerate(positions[2:], len(SAMPLE_DIMS)):
                if isinstance(wanted, range) and wanted.step == 1:
                    values = values[(*[slice(None)] * axis, slice(wanted.start, wanted.stop))]
                else:
                    values = values.take(wanted, axis)
            result[place] = values
    return result


def _compute_once(key: str, formula: Formula, name: str, block: Block) -> np.ndarray:
    """Compute an output at a block, unless another input of the same result has needed it."""
    if (known := _computed_inputs.get()) is None:
        token = _computed_inputs.set({})
        try:
            return formula.compute(name, block)
        finally:
            _computed_inputs.reset(token)
    if (place := (key, block.chains.tobytes(), block.draws.tobytes())) not in known:
        known[place] = formula.compute(name, block)
    return known[place]
