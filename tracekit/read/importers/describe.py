"""A manifest for a store that has none."""

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tracekit.errors import InputError, held_warnings
from tracekit.format.arrays import NUMERIC_DTYPES, ArraySpec, Layout, Role
from tracekit.format.attrs import encode_attrs, plain_attrs
from tracekit.format.chunks import tile_of
from tracekit.format.coords import Labels, encode_coord
from tracekit.format.layout import Naming
from tracekit.format.manifest import Manifest
from tracekit.format.names import stored_names
from tracekit.read.importers.dialects import Reading
from tracekit.read.importers.nodes import Tree
from tracekit.read.importers.variables import Place, View, read_all
from tracekit.schema import WARMUP_PREFIX, is_prior
from tracekit.validation import listing

_LABELS_IN_A_CHUNK = 8192

Contents = dict[str, Place | NDArray[Any]]
"""By path: where a variable lies, or a coordinate's labels. Ranges have no entry."""


class Description:
    def __init__(self, tree: Tree, reading: Reading) -> None:
        self._tree, self._reading = tree, reading
        self.contents: Contents = {}
        self.counts: dict[str, tuple[int, ...]] = {}
        self._arrays: list[ArraySpec] = []
        self._left_out: list[str] = []
        self.notes = list(reading.notes)
        names = stored_names(reading.groups)
        for group in sorted(
            reading.groups, key=lambda g: (g != "posterior", g.startswith(WARMUP_PREFIX))
        ):
            self._add_group(names[group], group, reading.groups[group])
        if lost := [name for name in self._left_out if "sample_stats" not in name]:
            self.notes.append(f"{listing(lost)} cannot be held in a trace, and so is left out")

    def manifest(self, identity: str) -> Manifest:
        theirs = {**self._tree[""].attrs, **self._tree["posterior"].attrs}
        notes = [f"Written by {self._reading.library}", *self.notes]
        if self._left_out:
            notes.append(f"left out: {listing(self._left_out, most=100)}")
        attrs = _tagged({**theirs, "tracekit_notes": "; ".join(notes) + "."})
        layout = Layout(tuple(self._arrays), plain_attrs(attrs))
        return Manifest(
            identity, self._reading.status, layout, self.counts, attrs, checkpoint=(None,)
        )

    def _add_group(self, stored: str, group: str, places: Mapping[str, Place]) -> None:
        arrays = {name: self._tree[p.group].arrays[p.name] for name, p in places.items()}
        axes = {name: a for name, a in arrays.items() if a and a.dims[:1] == (name,)}
        views = {n: View(a, places[n].first) for n, a in arrays.items() if a and n not in axes}
        sample_sizes = self._sample_sizes(stored, group, views)
        views, sizes = _fitting(views, sample_sizes)
        self._left_out += [f"{group}/{name}" for name in arrays if name not in views | axes]
        naming = Naming(stored, sizes, stored_names([*sizes, *views]))
        for dim, size in sizes.items():
            labels = self._labels(group, dim, size, axes.get(dim), drawn=bool(sample_sizes))
            self._arrays.append(spec := _axis(naming, dim, labels))
            if labels is not None:
                self.contents[spec.path] = labels.values
        role: Role = "draws" if sample_sizes else "constant"
        for name, view in views.items():
            tiles, attrs = (view.chunks, view.unit), plain_attrs(_tagged(view.attrs))
            self._arrays.append(
                spec := naming.spec(name, view.dims, view.dtype.name, role, tiles, attrs)
            )
            self.contents[spec.path] = places[name]

    def _sample_sizes(self, stored: str, group: str, views: Mapping[str, View]) -> dict[str, int]:
        """Those of chain and draw. A group with others than the posterior's is kept as data."""
        shapes = {
            view.shape[:2]
            for view in views.values()
            if view.is_drawn and view.dtype.kind in "biufc"
        }
        if not shapes or is_prior(group) or not self._has_the_posteriors_draws(group):
            return {}
        chains, length = min(shapes)
        if not chains or chains != len(self.counts.get("posterior", range(chains))):
            return {}
        self.counts[stored] = tuple(self._reading.counts.get(group, [length] * chains))
        return {"chain": chains, "draw": max(*self.counts[stored], 1)}

    def _has_the_posteriors_draws(self, group: str) -> bool:
        """One that was thinned by itself keeps its labels, or its draws would be mispaired."""
        own, theirs = (
            self._tree.get(g) and self._tree[g].arrays.get("draw") for g in (group, "posterior")
        )
        if (
            self._reading.library != "ArviZ"
            or group.startswith(WARMUP_PREFIX)
            or not own
            or not theirs
        ):
            return True
        return bool(np.array_equal(read_all(own), read_all(theirs)[: own.shape[0]]))

    def _labels(self, group: str, dim: str, size: int, axis: Any, *, drawn: bool) -> Labels | None:
        if axis is None:
            return None
        values = read_all(axis)
        if values.dtype.kind in "iu" and np.array_equal(values, np.arange(len(values))):
            return None
        if drawn and dim == "draw":
            if (note := "its draws are numbered from 0 again") not in self.notes:
                self.notes.append(note)
            return None
        with contextlib.suppress(InputError, KeyError, UnicodeError):
            given = values.astype(str) if values.dtype.kind == "S" else values
            labels = encode_coord(dim, given.tolist() if given.dtype.kind in "UT" else given)[dim]
            if len(labels.values) == size:
                return labels
        self._left_out.append(f"{group}/{dim}")
        return None


def _fitting(
    views: Mapping[str, View], sample_sizes: Mapping[str, int]
) -> tuple[dict[str, View], dict[str, int]]:
    """The variables that a group of ours can hold together, and the sizes of their dimensions."""
    kept, sizes = {}, dict(sample_sizes)
    for name, view in views.items():
        own = {d: n for d, n in zip(view.dims, view.shape, strict=True) if d not in sample_sizes}
        if (
            view.dtype.name in NUMERIC_DTYPES
            and (view.is_drawn or not sample_sizes)
            and len({name, *view.dims}) == 1 + len(view.dims)
            and name not in sizes
            and all(sizes.get(dim, size) == size for dim, size in own.items())
        ):
            kept[name], sizes = view, sizes | own
    return kept, sizes


def _axis(naming: Naming, dim: str, labels: Labels | None) -> ArraySpec:
    tile = tile_of((naming.sizes[dim],), _LABELS_IN_A_CHUNK)
    if labels is None:
        return naming.spec(dim, (dim,), "int64", "range", (tile, tile), {})
    return naming.spec(dim, (dim,), labels.dtype, "coordinate", (tile, tile), labels.attrs)


def _tagged(attrs: Mapping[str, Any]) -> dict[str, Any]:
    held = held_warnings.set([])  # that an odd one becomes text
    try:
        return encode_attrs(attrs)
    finally:
        held_warnings.reset(held)
