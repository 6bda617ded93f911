"""ArviZ's groups as stored arrays: draws, constants, and a coordinate for every dimension."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

import numpy as np
from numpy.typing import NDArray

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
from tracekit.format.chunks import Tiles, WritePlan, shard_heights, tile_constant, tile_draws
from tracekit.format.names import stored_names
from tracekit.schema import SAMPLE_DIMS, WARMUP_PREFIX, Schema, Variable, dim_sizes

_TEXT_BYTES = 64  # a guess at one label's size, only to choose chunks


@dataclass(frozen=True)
class Blueprint:
    """A layout, and the values of the arrays in it that are known before sampling."""

    layout: Layout
    values: Mapping[str, NDArray[Any]]

    def fixed_pieces(self) -> Iterator[Piece]:
        """Constants and coordinates, a shard at a time: a range can be as long as the run."""
        for array in self.layout.arrays:
            if array.role == "range":
                yield from range_pieces(array)
            elif array.path in self.values:
                yield from shard_pieces(Piece(array, whole(array.shape), self.values[array.path]))


def range_pieces(array: ArraySpec, start: int = 0) -> Iterator[Piece]:
    """Whole shards, from the one that holds `start`."""
    start -= start % array.shards[0]
    for (span,) in shard_regions(array, (slice(start, array.shape[0]),)):
        yield Piece(array, (span,), np.arange(span.start, span.stop, dtype="int64"))


def lay_out(schema: Schema, plan: WritePlan) -> Blueprint:
    sampled = [variable for variable in schema.variables if variable.value is None]
    heights = dict(zip(sampled, shard_heights(sampled, plan), strict=True))
    groups = [_Group(schema, plan, g, g) for g in dict.fromkeys(v.group for v in schema.variables)]
    if schema.warmup:
        groups += [_Group(schema, plan, g.name, WARMUP_PREFIX + g.name) for g in groups if g.draws]
    entries = [entry for group in groups for entry in group.arrays(heights)]
    attrs = {
        "created_at": datetime.now(UTC).isoformat(timespec="seconds"),
        "creation_library": "tracekit",
        "creation_library_version": version("tracekit-mcmc"),
        **plain_attrs(schema._tagged_attrs),
    }
    return Blueprint(
        Layout(tuple(array for array, _ in entries), attrs),
        {array.path: values for array, values in entries if values is not None},
    )


class _Group:
    """The arrays of the stored group `name`, from the schema's variables in `source`."""

    def __init__(self, schema: Schema, plan: WritePlan, source: str, name: str) -> None:
        self.name = name
        self._plan = plan
        self._variables = [variable for variable in schema.variables if variable.group == source]
        self.draws = 0
        self._sizes = dim_sizes(schema, source)
        if self._variables[0].value is None:
            self.draws = schema.draws if name == source else schema.warmup
            self._sizes = {"chain": schema.chains, "draw": self.draws, **self._sizes}
        self._labels = {dim: schema._labels.get(dim, {}) for dim in self._sizes}
        self._levels = {
            dim: [level for level in labels if level != dim] for dim, labels in self._labels.items()
        }
        levels = [level for names in self._levels.values() for level in names]
        # Dimensions go first, so that they are spelled alike in every group. CF separates the
        # names of levels by spaces, so those cannot hold any.
        self._stored = stored_names(
            [*self._sizes, *(variable.name for variable in self._variables), *levels],
            without_spaces=levels,
        )

    def arrays(
        self, heights: Mapping[Variable, int]
    ) -> Iterator[tuple[ArraySpec, NDArray[Any] | None]]:
        for dim, labelled in self._labels.items():
            if dim not in labelled:
                yield self._spec(dim, (dim,), "int64", "range"), None
            for name, labels in labelled.items():
                yield (
                    self._spec(name, (dim,), labels.dtype, "coordinate", labels.attrs),
                    labels.values,
                )
        for variable in self._variables:
            dims = (*SAMPLE_DIMS, *variable.dims) if self.draws else variable.dims
            levels = [self._stored[level] for dim in dims for level in self._levels[dim]]
            attrs = {"coordinates": " ".join(levels)} if levels else {}
            if self.draws:
                tiles = tile_draws(variable, self.draws, heights[variable], self._plan)
                yield (
                    self._spec(variable.name, dims, variable.dtype.name, "draws", attrs, tiles),
                    None,
                )
            else:
                array = self._spec(variable.name, dims, variable.dtype.name, "constant", attrs)
                yield array, variable.value.astype(variable.dtype, copy=False)

    def _spec(
        self,
        label: str,
        dims: tuple[str, ...],
        dtype: str,
        role: Role,
        attrs: Attributes | None = None,
        tiles: Tiles | None = None,
    ) -> ArraySpec:
        shape = tuple(self._sizes[dim] for dim in dims)
        itemsize = _TEXT_BYTES if dtype == "str" else np.dtype(dtype).itemsize
        tiles = tiles or tile_constant(shape, itemsize, self._plan)
        naming = Naming(self.name, self._sizes, self._stored)
        return naming.spec(label, dims, dtype, role, tiles, attrs or {})


@dataclass(frozen=True)
class Naming:
    """One group's sizes of dimensions, and its stored names, both by the user's names."""

    group: str
    sizes: Mapping[str, int]
    stored: Mapping[str, str]

    def spec(
        self,
        label: str,
        dims: tuple[str, ...],
        dtype: str,
        role: Role,
        tiles: Tiles,
        attrs: Attributes,
    ) -> ArraySpec:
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
