"""How a schema becomes stored arrays: draws, constants, and a coordinate for every dimension.

This is also where warmup gets groups of its own, such as `warmup_posterior`.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import version

import numpy as np

from tracekit.format.arrays import (
    ArraySpec,
    Attributes,
    Layout,
    Piece,
    Role,
    shard_pieces,
    shard_regions,
    whole,
)
from tracekit.format.attrs import plain_attrs
from tracekit.format.chunks import Shape, WritePlan, shard_heights, tile_constant, tile_draws
from tracekit.format.names import stored_names
from tracekit.format.schema import (
    SAMPLE_DIMS,
    WARMUP_PREFIX,
    Schema,
    Variable,
    dim_labels,
    dim_sizes,
    tagged_attrs,
)

_TEXT_BYTES = 64  # a guess at one label's size, only to choose chunks


@dataclass(frozen=True)
class Blueprint:
    """A layout, and the values of its constants and labels by their paths."""

    layout: Layout
    values: Mapping[str, np.ndarray]

    def fixed_pieces(self) -> Iterator[Piece]:
        """Yield the constants and coordinates a shard at a time, as a range can be very long."""
        for array in self.layout.arrays:
            if array.role == "range":
                yield from range_pieces(array)
            elif array.path in self.values:
                yield from shard_pieces(Piece(array, whole(array.shape), self.values[array.path]))


@dataclass(frozen=True)
class Naming:
    """One group's sizes of dimensions and its stored names, both by the user's names."""

    group: str
    sizes: Mapping[str, int]
    stored: Mapping[str, str]

    def spec(
        self,
        label: str,
        dims: tuple[str, ...],
        dtype: str,
        role: Role,
        tiles: tuple[Shape, Shape],
        attrs: Attributes,
    ) -> ArraySpec:
        """Describe the array that the user calls `label`. `tiles` are its chunks and shards."""
        name = self.stored[label]
        renamed = {} if name == label else plain_attrs({"long_name": label})
        return ArraySpec(
            group=self.group,
            name=name,
            dims=tuple(self.stored[dim] for dim in dims),
            shape=tuple(self.sizes[dim] for dim in dims),
            dtype=dtype,
            chunks=tiles[0],
            shards=tiles[1],
            role=role,
            label=label,
            attrs={**attrs, **renamed},
        )


def range_pieces(array: ArraySpec, start: int = 0) -> Iterator[Piece]:
    """Yield the coordinate 0, 1, 2... in whole shards, from the shard that holds `start`."""
    start -= start % array.shards[0]
    for (span,) in shard_regions(array, (slice(start, array.shape[0]),)):
        yield Piece(array, (span,), np.arange(span.start, span.stop, dtype="int64"))


def lay_out(schema: Schema, plan: WritePlan) -> Blueprint:
    """Return the arrays that store a schema, with tiles that suit the plan."""
    sampled = [variable for variable in schema.variables if variable.value is None]
    heights = dict(zip(sampled, shard_heights(sampled, plan), strict=True))
    groups = dict.fromkeys(variable.group for variable in schema.variables)
    if schema.warmup:
        groups |= dict.fromkeys(WARMUP_PREFIX + variable.group for variable in sampled)
    entries = [entry for group in groups for entry in _lay_out_group(schema, group, plan, heights)]
    attrs = {
        "created_at": datetime.now(UTC).isoformat(timespec="seconds"),
        "creation_library": "tracekit",
        "creation_library_version": version("tracekit-mcmc"),
        **plain_attrs(tagged_attrs(schema)),
    }
    return Blueprint(
        Layout(tuple(array for array, _ in entries), attrs),
        {array.path: values for array, values in entries if values is not None},
    )


def _lay_out_group(
    schema: Schema, group: str, plan: WritePlan, heights: Mapping[Variable, int]
) -> Iterator[tuple[ArraySpec, np.ndarray | None]]:
    """Yield the arrays of one stored group, each with its values if the schema gives them."""
    declared_as = group.removeprefix(WARMUP_PREFIX)
    variables = [variable for variable in schema.variables if variable.group == declared_as]
    sizes = dim_sizes(schema, declared_as)
    if variables[0].value is None:
        draws = schema.draws if group == declared_as else schema.warmup
        sizes = {"chain": schema.chains, "draw": draws, **sizes}
    levels = {dim: [name for name in dim_labels(schema, dim) if name != dim] for dim in sizes}
    all_levels = [level for names in levels.values() for level in names]
    # Dimensions go first, so that they are spelled alike in every group. CF separates the names of
    # levels by spaces, so those cannot hold any.
    names = [*sizes, *(variable.name for variable in variables), *all_levels]
    naming = Naming(group, sizes, stored_names(names, without_spaces=all_levels))

    def coordinate(name: str, dim: str, dtype: str, role: Role, attrs: Attributes) -> ArraySpec:
        itemsize = _TEXT_BYTES if dtype == "str" else np.dtype(dtype).itemsize
        tiles = tile_constant((sizes[dim],), itemsize, plan)
        return naming.spec(name, (dim,), dtype, role, tiles, attrs)

    for dim in sizes:
        if dim not in dim_labels(schema, dim):
            yield coordinate(dim, dim, "int64", "range", {}), None
        for name, labels in dim_labels(schema, dim).items():
            yield coordinate(name, dim, labels.dtype, "coordinate", labels.attrs), labels.values
    for variable in variables:
        name, dtype = variable.name, variable.dtype
        dims = (*SAMPLE_DIMS, *variable.dims) if variable.value is None else variable.dims
        shape = tuple(sizes[dim] for dim in dims)
        own_levels = [naming.stored[level] for dim in dims for level in levels[dim]]
        attrs = {"coordinates": " ".join(own_levels)} if own_levels else {}
        if variable.value is None:
            tiles = tile_draws(shape, dtype.itemsize, heights[variable], plan)
            yield naming.spec(name, dims, dtype.name, "draws", tiles, attrs), None
        else:
            tiles = tile_constant(shape, dtype.itemsize, plan)
            array = naming.spec(name, dims, dtype.name, "constant", tiles, attrs)
            yield array, variable.value.astype(dtype, copy=False)
