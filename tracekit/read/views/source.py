"""The `Source` of a view."""

import dataclasses
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from tracekit.format.arrays import ArraySpec, Layout
from tracekit.format.manifest import Manifest
from tracekit.read.source import ChainOrigin, Positions, Source
from tracekit.read.views.arrays import Group, LazyArray, LazySource

if TYPE_CHECKING:
    import xarray as xr

    from tracekit.read.source import StoredSource

Additions: TypeAlias = Callable[[Source, str], "xr.Dataset | None"]
"""Given a parent and a group, returns the view's part of what other programs added there."""


def all_additions(parent: Source, group: str) -> "xr.Dataset | None":
    """Return all the variables that were added to a group. A group that a view made has none."""
    if group and group not in parent.groups and group not in parent.added_groups():
        return None
    return parent.added_variables(parent.groups.get(group, group))


class ViewSource(LazySource):
    """Some groups that are made from those of other sources. `Source` documents the methods.

    Args:
        groups: The view's contents.
        parents: The sources that it reads. It has the attributes and the settings of the first.
        remake: Makes the same view of other parents, such as newer commits of the same stores.
        chains: The view's chains as positions among all its parents' chains, if it leaves any out.
        additions: How to show what other programs added, or None to leave that out.
    """

    def __init__(
        self,
        groups: Mapping[str, Group],
        parents: Sequence[Source],
        remake: Callable[..., Source],
        *,
        chains: Sequence[int] | None = None,
        additions: Additions | None = all_additions,
    ) -> None:
        self.parents, self._remake, self._chains = parents, remake, chains
        self._additions, self.target = additions, parents[0].target
        self.arrays: dict[str, LazyArray] = {}
        for name, group in groups.items():
            for array in group.arrays.values():
                spec = dataclasses.replace(array.spec, group=name)
                self.arrays[spec.path] = dataclasses.replace(array, spec=spec)
        first = parents[0].manifest
        unfinished = (each.manifest for each in parents if each.manifest.status != "complete")
        ending = next(unfinished, first)
        self.manifest = dataclasses.replace(
            first,
            id=uuid.uuid4().hex,
            status=ending.status,
            layout=Layout(tuple(a.spec for a in self.arrays.values()), first.layout.attrs),
            counts={name: group.counts for name, group in groups.items() if group.counts},
            progress={key: value for key, value in ending.progress.items() if key == "reason"},
            checkpoint=() if any(first.checkpoint) else first.checkpoint,
            derived={group: token for group, token in first.derived.items() if group in groups},
            rewinds=(),
        )

    @property
    def chain_numbers(self) -> Sequence[int]:
        if len(self.parents) > 1:
            return super().chain_numbers
        numbers = self.parents[0].chain_numbers
        return numbers if self._chains is None else [numbers[chain] for chain in self._chains]

    @property
    def chain_origins(self) -> Sequence[ChainOrigin]:
        origins = [origin for parent in self.parents for origin in parent.chain_origins]
        return origins if self._chains is None else [origins[chain] for chain in self._chains]

    @property
    def stores(self) -> Sequence["StoredSource"]:
        return [store for parent in self.parents for store in parent.stores]

    def at_commits(self, newer: Mapping[str, Manifest]) -> Source:
        return self._remake(*(parent.at_commits(newer) for parent in self.parents))

    def read(self, array: ArraySpec, positions: Sequence[Positions]) -> np.ndarray:
        return self.arrays[array.path].read(positions)

    def reading_bytes(self, array: ArraySpec) -> int:
        return self.arrays[array.path].reading_bytes

    def draws_cut_off(self, array: ArraySpec) -> int:
        return self.arrays[array.path].draws_cut_off

    def check_unchanged(self, *groups: str) -> None:
        for parent in self.parents:  # One of the view's groups may be made from any of theirs.
            parent.check_unchanged(*(parent.groups.values() if groups else ()))

    def close(self) -> None:
        for parent in self.parents:
            parent.close()

    def added_groups(self) -> list[str]:
        return self.parents[0].added_groups() if self._additions else []

    def added_attrs(self, group: str) -> dict[str, dict[str, object]]:
        parent = self.parents[0]
        if group not in self.groups:
            return parent.added_attrs(group)
        attrs = parent.added_attrs(parent.groups[group]) if group in parent.groups else {}
        return {n: each for n, each in attrs.items() if not n or f"{group}/{n}" in self.arrays}

    def added_variables(self, group: str) -> "xr.Dataset | None":
        return self._additions(self.parents[0], group) if self._additions else None
