"""Building a manifest for another library's store, which has none."""

import contextlib
from collections.abc import Mapping
from typing import TypeAlias

import numpy as np

from tracekit.errors import InputError, held_warnings
from tracekit.format.arrays import NUMERIC_DTYPES, ArraySpec, Layout, Role
from tracekit.format.attrs import encode_attrs, plain_attrs
from tracekit.format.chunks import tile_of
from tracekit.format.coords import Labels, encode_coord
from tracekit.format.layout import Naming
from tracekit.format.manifest import Manifest
from tracekit.format.names import stored_names
from tracekit.format.schema import WARMUP_PREFIX, is_prior
from tracekit.read.importers.decoding import DecodedArray, read_all
from tracekit.read.importers.interface import Array, Group, Interpretation, Place, Tree
from tracekit.read.importers.stat_names import with_arviz_names
from tracekit.validation import listing, plural

_LABELS_PER_CHUNK = 8192

Contents: TypeAlias = dict[str, Place | np.ndarray]
"""For each array's path, a variable's place or a coordinate's labels. A range has no entry."""


class ManifestBuilder:
    """Describes an interpreted tree as a trace's arrays, and notes what a trace cannot hold."""

    def __init__(self, tree: Tree, interpretation: Interpretation) -> None:
        self._tree, self._interpretation = tree, interpretation
        self.contents: Contents = {}
        self.counts: dict[str, tuple[int, ...]] = {}
        self.notes = list(interpretation.notes)
        self._arrays: list[ArraySpec] = []
        self._left_out: list[str] = []
        groups = interpretation.groups
        names = stored_names(groups)
        # The posterior comes first, because the other groups are compared with it.
        for group in sorted(groups, key=lambda g: (g != "posterior", g.startswith(WARMUP_PREFIX))):
            places = with_arviz_names(groups[group]) if "sample_stats" in group else groups[group]
            self._add_group(group, names[group], places)
        if lost := [name for name in self._left_out if "sample_stats" not in name]:
            self.notes.append(f"{listing(lost)} cannot be held in a trace, and so is left out")

    def manifest(self, trace_id: str) -> Manifest:
        """Return the manifest. Its attribute `tracekit_notes` keeps the notes."""
        notes = [f"Written by {self._interpretation.library}", *self.notes]
        if self._left_out:
            notes.append(f"left out: {listing(self._left_out, limit=100)}")
        given = {**self._tree[""].attrs, **self._tree.get("posterior", Group({})).attrs}
        attrs = _encode_quietly({**given, "tracekit_notes": "; ".join(notes) + "."})
        layout = Layout(tuple(self._arrays), plain_attrs(attrs))
        status = self._interpretation.status
        return Manifest(trace_id, status, layout, self.counts, attrs, checkpoint=(None,))

    def _add_group(self, group: str, stored_name: str, places: Mapping[str, Place]) -> None:
        """Add the coordinates and the variables of one group."""
        coords, variables = {}, {}
        for name, place in places.items():
            array = self._tree[place.group].arrays[place.name]
            if array and array.dims[:1] == (name,):
                coords[name] = array
            elif array:
                variables[name] = DecodedArray(array, place.first_draw)
        sample_sizes = {}
        if counts := self._draw_counts(group, variables):
            self.counts[stored_name] = counts
            sample_sizes = {"chain": len(counts), "draw": max(*counts, 1)}
        variables, sizes = _compatible_variables(variables, sample_sizes)
        self._left_out += [f"{group}/{name}" for name in places if name not in variables | coords]
        naming = Naming(stored_name, sizes, stored_names([*sizes, *variables]))
        for dim, size in sizes.items():
            tile = tile_of((size,), _LABELS_PER_CHUNK)
            if labels := self._labels(group, dim, size, coords.get(dim), has_draws=bool(counts)):
                spec = naming.spec(
                    dim, (dim,), labels.dtype, "coordinate", (tile, tile), labels.attrs
                )
                self.contents[spec.path] = labels.values
            else:
                spec = naming.spec(dim, (dim,), "int64", "range", (tile, tile), {})
            self._arrays.append(spec)
        role: Role = "draws" if counts else "constant"
        for name, variable in variables.items():
            tiles = variable.chunks, variable.unit
            attrs = plain_attrs(_encode_quietly(variable.attrs))
            spec = naming.spec(name, variable.dims, variable.dtype.name, role, tiles, attrs)
            self._arrays.append(spec)
            self.contents[spec.path] = places[name]

    def _draw_counts(self, group: str, variables: Mapping[str, DecodedArray]) -> tuple[int, ...]:
        """Return the draws in each chain, or nothing if the group is to be kept as data.

        It is data unless it has the posterior's chains and draws.
        """
        shapes = {
            v.shape[:2] for v in variables.values() if v.has_draws and v.dtype.kind in "biufc"
        }
        if not shapes or is_prior(group) or self._has_other_draws(group):
            return ()
        chains, length = min(shapes)
        if not chains or chains != len(self.counts.get("posterior", range(chains))):
            return ()
        if len(shapes) > 1 and group not in self._interpretation.counts:
            self.notes.append(
                f"the variables of {group} have different numbers of chains or draws, so only "
                f"{plural(chains, 'chain')} of {plural(length, 'draw')} can be shown"
            )
        return tuple(self._interpretation.counts.get(group, [length] * chains))

    def _has_other_draws(self, group: str) -> bool:
        """Return whether a group was thinned by itself, so its draws are not the posterior's."""
        if self._interpretation.library != "ArviZ" or group.startswith(WARMUP_PREFIX):
            return False
        own = self._tree[group].arrays.get("draw") if group in self._tree else None
        posterior = self._tree["posterior"].arrays.get("draw")
        if own is None or posterior is None:
            return False
        return not np.array_equal(read_all(own), read_all(posterior)[: own.shape[0]])

    def _labels(
        self, group: str, dim: str, size: int, coord: Array | None, *, has_draws: bool
    ) -> Labels | None:
        """Return the labels of a dimension, or None if it is to be numbered from 0."""
        if coord is None:
            return None
        values = read_all(coord)
        if values.dtype.kind in "iu" and np.array_equal(values, np.arange(len(values))):
            return None
        if has_draws and dim == "draw":
            if (note := "its draws are numbered from 0 again") not in self.notes:
                self.notes.append(note)
            return None
        with contextlib.suppress(InputError, KeyError):
            is_bytes = values.dtype.kind == "S"
            given = np.strings.decode(values, errors="surrogateescape") if is_bytes else values
            labels = encode_coord(dim, given.tolist() if given.dtype.kind in "UT" else given)[dim]
            if len(labels.values) == size:
                return labels
        self._left_out.append(f"{group}/{dim}")
        return None


def _compatible_variables(
    variables: Mapping[str, DecodedArray], sample_sizes: Mapping[str, int]
) -> tuple[dict[str, DecodedArray], dict[str, int]]:
    """Return the variables that one group can hold together, and the sizes of their dimensions."""
    kept, sizes = {}, dict(sample_sizes)
    for name, variable in variables.items():
        dims = zip(variable.dims, variable.shape, strict=True)
        own_sizes = {dim: size for dim, size in dims if dim not in sample_sizes}
        if (
            variable.dtype.name in NUMERIC_DTYPES
            and (variable.has_draws or not sample_sizes)
            and len({name, *variable.dims}) == 1 + len(variable.dims)
            and name not in sizes
            and all(sizes.get(dim, size) == size for dim, size in own_sizes.items())
        ):
            kept[name] = variable
            sizes |= own_sizes
    return kept, sizes


def _encode_quietly(attrs: Mapping[str, object]) -> dict[str, object]:
    """Encode attributes for a manifest, without the warning that an odd one becomes text."""
    token = held_warnings.set([])
    try:
        return encode_attrs(attrs)
    finally:
        held_warnings.reset(token)
