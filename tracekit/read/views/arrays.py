"""The arrays of a view, and the few ways to make one from others without reading them."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import cast

import numpy as np

from tracekit.format.arrays import ArraySpec
from tracekit.read.source import Positions, Source, among, as_range

CHAIN_AXIS, DRAW_AXIS = 0, 1


@dataclass(frozen=True)
class LazyArray:
    """An array's description, and a function that reads any part of it, as `Source` does."""

    spec: ArraySpec
    read: Callable[[Sequence[Positions]], np.ndarray]
    reading_bytes: int = 0
    draws_cut_off: int = 0
    formulas: Mapping[str, int] = field(default_factory=dict)
    """If it is computed, each variable that a read computes, with its part of `reading_bytes`."""

    def take(self, axis: int, chosen: Positions) -> "LazyArray":
        """Return the array with only these positions along an axis."""
        spec, cut_off = _resized(self.spec, axis, max(len(chosen), 1)), self.draws_cut_off
        if spec.role == "range":  # The numbers become labels.
            spec = dataclasses.replace(spec, role="coordinate")
        if axis == DRAW_AXIS and isinstance(chosen, range):
            cut_off = cut_off + chosen.start if chosen.step == 1 else 0
        read = partial(_read_taken, self, axis, chosen)
        return dataclasses.replace(self, spec=spec, read=read, draws_cut_off=cut_off)


@dataclass(frozen=True)
class Group:
    """A group's variables and coordinates, by the user's names."""

    arrays: Mapping[str, LazyArray]
    counts: tuple[int, ...] | None
    """The draws in each chain, or None if the group does not have the posterior's chains."""

    @property
    def variables(self) -> dict[str, LazyArray]:
        """The arrays that are not coordinates."""
        return {n: a for n, a in self.arrays.items() if a.spec.role in ("draws", "constant")}

    def with_counts(self) -> "Group":
        """Return a group of draws with its own counts, even a prior, which is kept as data."""
        chains, draws = (self.arrays[dim].spec.shape[0] for dim in ("chain", "draw"))
        return Group(self.arrays, self.counts or (draws,) * chains)

    def dims(self, name: str) -> tuple[str, ...]:
        """Return the user's names for the dimensions of one of the arrays."""
        labels = {array.spec.name: label for label, array in self.arrays.items()}
        return tuple(labels[dim] for dim in self.arrays[name].spec.dims)

    def with_variables(self, variables: Mapping[str, LazyArray], counts: Sequence[int]) -> "Group":
        """Return a group of these draws, without the coordinates that only other variables had."""
        before, after = (
            {dim for array in each.values() for dim in array.spec.dims}
            for each in (self.variables, variables)
        )
        unused = before - after
        coordinates = {
            name: array
            for name, array in self.arrays.items()
            if array.spec.role in ("range", "coordinate") and array.spec.dims[0] not in unused
        }
        length = next(iter(variables.values())).spec.shape[DRAW_AXIS]
        coordinates["draw"] = numbered(self.arrays["draw"].spec, length)
        return Group({**coordinates, **variables}, tuple(counts))


def groups_of(source: Source) -> dict[str, Group]:
    """Return a source's groups as they are, without its checkpoint."""
    arrays: dict[str, dict[str, LazyArray]] = {group: {} for group in source.groups.values()}
    for spec in source.manifest.layout.arrays:
        if spec.group in arrays and spec.role == "range":
            arrays[spec.group][spec.label] = numbered(spec, spec.shape[0])
        elif spec.group in arrays:
            arrays[spec.group][spec.label] = _array_of(source, spec)
    counts = source.manifest.counts
    return {name: Group(arrays[group], counts.get(group)) for name, group in source.groups.items()}


class LazySource(Source):
    """A source that is made of lazy arrays. A view of it reads those, and so skips a layer."""

    arrays: Mapping[str, LazyArray]
    """The arrays by path."""


def _array_of(source: Source, spec: ArraySpec) -> LazyArray:
    """Return one of a source's arrays."""
    if isinstance(source, LazySource):
        return source.arrays[spec.path]
    read = partial(source.read, spec)
    return LazyArray(spec, read, source.reading_bytes(spec), source.draws_cut_off(spec))


def numbered(like: ArraySpec, size: int) -> LazyArray:
    """Return a dimension's coordinate as the numbers 0, 1, 2..."""
    attrs = like.attrs if like.role == "range" else {}
    spec = dataclasses.replace(_resized(like, 0, size), role="range", dtype="int64", attrs=attrs)
    return LazyArray(spec, _read_numbers)


def in_memory(spec: ArraySpec, labels: np.ndarray) -> LazyArray:
    """Return a coordinate that has these labels."""
    return LazyArray(spec, partial(_read_labels, labels))


def join(arrays: Sequence[LazyArray], axis: int) -> LazyArray:
    """Lay arrays of draws end to end, along their chains or their draws."""
    spec = arrays[0].spec
    spec = _resized(spec, DRAW_AXIS, max(array.spec.shape[DRAW_AXIS] for array in arrays))
    spec = _resized(spec, axis, sum(array.spec.shape[axis] for array in arrays))
    dtype = np.result_type(*(array.spec.dtype for array in arrays))
    # Where the parts' tiles differ, the tallest and widest is the one that is costly to cut.
    widest = max((array.spec for array in arrays), key=lambda each: math.prod(each.chunks[2:]))
    spec = dataclasses.replace(spec, dtype=dtype.name, chunks=widest.chunks, shards=widest.shards)
    reading = max(array.reading_bytes for array in arrays)
    parts: list[LazyArray] = []
    for array in arrays:  # Joining in a loop must not nest.
        is_joined = isinstance(array.read, _Joined) and array.read.axis == axis
        parts += cast(_Joined, array.read).parts if is_joined else [array]
    return LazyArray(spec, _Joined(parts, axis, dtype), reading)


def _resized(spec: ArraySpec, axis: int, size: int) -> ArraySpec:
    """Return the array with another length along an axis, and no tile longer than that needs."""

    def with_length(lengths: tuple[int, ...], length: int) -> tuple[int, ...]:
        return (*lengths[:axis], length, *lengths[axis + 1 :])

    chunk = min(spec.chunks[axis], max(size, 1))
    per_shard = min(spec.shards[axis] // spec.chunks[axis], max(math.ceil(size / chunk), 1))
    return dataclasses.replace(
        spec,
        shape=with_length(spec.shape, size),
        chunks=with_length(spec.chunks, chunk),
        shards=with_length(spec.shards, chunk * per_shard),
    )


# These are functions of the module, and not closures, so that a view can be pickled.


def _read_numbers(positions: Sequence[Positions]) -> np.ndarray:
    return np.array(positions[0], "int64")


def _read_labels(labels: np.ndarray, positions: Sequence[Positions]) -> np.ndarray:
    return np.asarray(labels[np.asarray(positions[0], np.intp)])


def _read_taken(
    array: LazyArray, axis: int, chosen: Positions, positions: Sequence[Positions]
) -> np.ndarray:
    return array.read([*positions[:axis], among(chosen, positions[axis]), *positions[axis + 1 :]])


@dataclass(frozen=True, eq=False)
class _Joined:
    """Reads arrays that lie end to end along an axis."""

    parts: Sequence[LazyArray]
    axis: int
    dtype: np.dtype

    @cached_property
    def _starts(self) -> np.ndarray:
        return np.cumsum([0, *(part.spec.shape[self.axis] for part in self.parts[:-1])])

    def __call__(self, positions: Sequence[Positions]) -> np.ndarray:
        axis, wanted = self.axis, np.asarray(positions[self.axis], np.intp)
        result = np.empty([len(each) for each in positions], self.dtype)
        places = np.searchsorted(self._starts, wanted, "right") - 1
        for place in np.unique(places):
            own = as_range(wanted[inside := places == place] - self._starts[place])
            values = self.parts[int(place)].read([*positions[:axis], own, *positions[axis + 1 :]])
            if inside.all():
                return values.astype(self.dtype, copy=False)
            result.swapaxes(0, axis)[inside] = values.swapaxes(0, axis)
        return result
