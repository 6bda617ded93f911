"""Where a trace's values come from: a store, or a view of other sources."""

import abc
import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

from tracekit.errors import warn
from tracekit.format.arrays import STAND_IN, STATE_GROUP, ArraySpec, Region, whole
from tracekit.format.manifest import Manifest
from tracekit.target import Target
from tracekit.validation import listing

if TYPE_CHECKING:
    import xarray as xr

    from tracekit.read.stored import StoredSource

Positions: TypeAlias = range | np.ndarray
"""The indexes to read along one axis."""


class ChainOrigin(NamedTuple):
    """The store that holds a chain, and the chain's number there."""

    store: "StoredSource"
    chain: int


class Source(abc.ABC):
    """A manifest, and the means to read the arrays that it lists. It can be pickled.

    All that reads a trace does so through this interface, and so works on any view.
    """

    manifest: Manifest
    target: Target
    """The location to name in a message. For a view, it is that of its first store."""
    is_foreign = False

    def __deepcopy__(self, memo: object) -> "Source":
        return self

    @functools.cached_property
    def groups(self) -> dict[str, str]:
        """For each group that a user sees, its name in the manifest. That may be a stand-in's."""
        listed = self.manifest.layout.groups
        return {
            name: group
            for group in listed
            if group != STATE_GROUP
            and ((name := group.removeprefix(STAND_IN)) == group or name not in listed)
        }

    @property
    def chain_numbers(self) -> Sequence[int]:
        """The numbers by which messages name the chains."""
        return range(len(self.manifest.counts["posterior"]))

    @property
    @abc.abstractmethod
    def chain_origins(self) -> Sequence[ChainOrigin]:
        """Where each chain is stored."""

    @property
    @abc.abstractmethod
    def stores(self) -> Sequence["StoredSource"]:
        """The stores that this source reads."""

    @abc.abstractmethod
    def at_commits(self, newer: Mapping[str, Manifest]) -> "Source":
        """Return the same source over newer commits of its stores, given by their manifests' id."""

    @abc.abstractmethod
    def read(self, array: ArraySpec, positions: Sequence[Positions]) -> np.ndarray:
        """Read the values at every combination of `positions`."""

    def read_region(self, array: ArraySpec, region: Region) -> np.ndarray:
        """Read a region that lies within one shard."""
        return self.read(array, [range(axis.start, axis.stop) for axis in region])

    def read_all(self, array: ArraySpec) -> np.ndarray:
        """Read the whole of a small array, such as a coordinate."""
        return self.read(array, [range(axis.stop) for axis in whole(array.shape)])

    def reading_bytes(self, array: ArraySpec) -> int:
        """Return the memory that reading takes, beyond a few chunks of tracekit's own size."""
        return 0

    def draws_cut_off(self, array: ArraySpec) -> int:
        """Return how many draws a view has cut from the start, which shifts the shards' edges."""
        return 0

    @abc.abstractmethod
    def check_unchanged(self, *groups: str) -> None:
        """Raise if the trace, or what was opened of these groups, has been replaced since."""

    def has_newer_commit(self) -> bool:
        """Return whether a stored manifest has changed since this source was opened."""
        return any(store.has_newer_commit() for store in self.stores)

    @abc.abstractmethod
    def close(self) -> None:
        """Release the stores' files until the next read."""

    @abc.abstractmethod
    def added_groups(self) -> list[str]:
        """List the groups that other programs have added."""

    @abc.abstractmethod
    def added_attrs(self, group: str) -> dict[str, dict[str, object]]:
        """Read the attributes that were added to a group, under "", and to its arrays."""

    def new_attrs(self, group: str) -> dict[str, dict[str, object]]:
        """Return `added_attrs` without those that tracekit wrote, as a change may be damage."""
        layout, found = self.manifest.layout, self.added_attrs(group)
        own = {array.name: array.attrs for array in layout.arrays if array.group == group}
        own[""] = layout.attrs
        if changed := [key for name in found for key in found[name] if key in own.get(name, ())]:
            warn(
                f"The attribute {listing(changed)} of {self.target} was changed after tracekit "
                "stored it, and the stored value is shown. Give a new value a new name."
            )
        return {
            name: {key: value for key, value in attrs.items() if key not in own.get(name, ())}
            for name, attrs in found.items()
        }

    @abc.abstractmethod
    def added_variables(self, group: str) -> "xr.Dataset | None":
        """Open the variables that were added to a group."""


def as_range(positions: np.ndarray) -> Positions:
    """Return consecutive positions as a range, which is quicker to read, and others as they are."""
    if len(positions) and (np.diff(positions) == 1).all():
        return range(int(positions[0]), int(positions[-1]) + 1)
    return positions


def among(chosen: Positions, positions: Positions) -> Positions:
    """Return `chosen[positions]`. A range is taken to continue past its end."""
    if not isinstance(chosen, range):
        return as_range(chosen[np.asarray(positions, np.intp)])
    if not isinstance(positions, range):
        return as_range(chosen.start + chosen.step * np.asarray(positions, np.intp))
    start, stop = (chosen.start + chosen.step * at for at in (positions.start, positions.stop))
    return range(start, stop, chosen.step * positions.step)
