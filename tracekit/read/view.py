"""Which stored draws a `Trace` shows. The rest of the package reads a trace through this class."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

from tracekit.errors import InputError, MissingGroupError, SinkError, warn
from tracekit.format.arrays import STAND_IN, STATE_GROUP
from tracekit.format.attrs import decode_attrs
from tracekit.read.draws import Draws, StoredRange
from tracekit.read.source import Source
from tracekit.registry import sink_errors
from tracekit.schema import WARMUP_PREFIX
from tracekit.validation import names_of, suggestion

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr


class GroupPart(NamedTuple):
    """A stored group, and which of its draws are shown. `draws` is None for a group of data."""

    group: str
    draws: range | None


class TraceView:
    """Some chains of one commit, of which the first `warmup_split` draws count as warmup.

    `view_of(trace)` returns the one behind a `Trace`. A trace's *own* groups are those that
    tracekit wrote; *added* groups were put there by other programs.
    """

    def __init__(self, source: Source, stored_chains: tuple[int, ...], warmup_split: int) -> None:
        self.source = source
        self.manifest = source.manifest
        self.stored_chains = stored_chains
        self.warmup_split = warmup_split
        self._datasets: dict[str, xr.Dataset] = {}

    @property
    def chain_draws(self) -> tuple[int, ...]:
        """The number of committed draws after warmup in each chain."""
        counts = self.manifest.counts["posterior"]
        return tuple(counts[chain] - self.warmup_split for chain in self.stored_chains)

    @functools.cached_property
    def own_groups(self) -> dict[str, list[GroupPart]]:
        """The groups that tracekit wrote, each with the stored parts that it is joined from."""
        groups: dict[str, list[GroupPart]] = {}
        as_warmup = {}
        stored = self.manifest.layout.groups
        for group in stored:
            name, draws = group.removeprefix(STAND_IN), None
            if group == STATE_GROUP or (name != group and name in stored):
                continue
            if counts := self.manifest.counts.get(group):
                draws = range(min(counts[chain] for chain in self.stored_chains))
                if self.warmup_split and not group.startswith(WARMUP_PREFIX):
                    as_warmup[name] = GroupPart(group, draws[: self.warmup_split])
                    draws = draws[self.warmup_split :]
            groups[name] = [GroupPart(group, draws)]
        for name, part in as_warmup.items():
            groups.setdefault(WARMUP_PREFIX + name, []).append(part)
        return groups

    @functools.cached_property
    def added_groups(self) -> list[str]:
        """The groups that other programs have added."""
        with skip_unreadable_additions():
            return [group for group in self.source.added_groups() if group not in self.own_groups]
        return []

    @property
    def own_attrs(self) -> dict[str, object]:
        """The attributes that tracekit wrote."""
        return {**self.manifest.layout.attrs, **decode_attrs(self.manifest.attrs)}

    @functools.cached_property
    def added_attrs(self) -> dict[str, object]:
        """The attributes that other programs have added to the root."""
        with skip_unreadable_additions():
            return self.source.added_attrs("").get("", {})
        return {}

    def parts(self, group: str) -> list[GroupPart]:
        """Return the stored parts of one of the trace's own groups, or raise if it is not one."""
        if group in self.own_groups:
            return self.own_groups[group]
        if group in self.added_groups:
            raise MissingGroupError(
                f"Another program added {group!r}, and tracekit analyses only the groups that it "
                "wrote. Use ArviZ on trace.to_datatree(), or store the group with tracekit."
            )
        advice = suggestion(group, [*self.own_groups, *self.added_groups])
        if str(group).removeprefix(WARMUP_PREFIX) in self.manifest.counts:
            advice = "Sample with save_warmup=True to store it, or use split_warmup(n)."
        raise MissingGroupError(f"The trace has no group {group!r}. {advice}")

    def variables(
        self, group: str, var_names: str | Iterable[str] | None = None
    ) -> dict[str, Draws]:
        """Return the chosen variables of a group of draws, by name. "~name" leaves one out."""
        parts = [(stored, draws) for stored, draws in self.parts(group) if draws is not None]
        if not parts:
            raise InputError(
                f"{group!r} holds data, not draws. Choose a group such as 'posterior'."
            )
        arrays = {(a.group, a.label): a for a in self.manifest.layout.arrays if a.role == "draws"}
        known = [label for stored, label in arrays if stored == parts[0][0]]
        asked = names_of("var_names", var_names) or []
        unwanted = [name[1:] for name in asked if name.startswith("~") and name not in known]
        wanted = [name for name in asked if not name.startswith("~") or name in known]
        for name in (*wanted, *unwanted):
            if name not in known:
                raise InputError(f"{group} has no variable {name!r}. {suggestion(name, known)}")
        return {
            name: Draws(
                self.source,
                [StoredRange(arrays[stored, name], draws) for stored, draws in parts],
                self.stored_chains,
            )
            for name in wanted or known
            if name not in unwanted
        }

    def real_variables(
        self, group: str, var_names: str | Iterable[str] | None = None
    ) -> dict[str, Draws]:
        """Return the chosen variables that are not complex, and so can be ranked."""
        variables = self.variables(group, var_names)
        return {name: draws for name, draws in variables.items() if draws.dtype.kind != "c"}

    def common_draws(self, group: str) -> int:
        """Return how many draws of a group every chain has. Raise if there are none."""
        count = sum(len(part.draws or ()) for part in self.parts(group))
        if not count:
            raise InputError(
                f"Not every chain has draws in {group} yet: they have {self.chain_draws}. "
                "Leave out those that lag with select_chains (--chains), or let the run continue."
            )
        return count

    def coords(self, sizes: Mapping[str, int]) -> "dict[str, pd.Index]":
        """Return the labels that the run gave to dimensions of these names and sizes."""
        labelled = {a.group for a in self.manifest.layout.arrays if a.role == "coordinate"}
        return {
            dim: index
            for group in reversed(self.own_groups)
            if group in labelled and group not in self.manifest.derived
            for dim, size in sizes.items()
            if (index := self.dataset(group).indexes.get(dim)) is not None and len(index) == size
        }

    def dataset(self, group: str) -> "xr.Dataset":
        """Return a group as a lazy Dataset. Every call returns the same object."""
        if group not in self._datasets:
            self._datasets[group] = self.open_dataset(group)
        return self._datasets[group]

    def open_dataset(self, group: str, *, for_tree: bool = False) -> "xr.Dataset":
        """Build a new lazy Dataset of a group. `for_tree` uses names that a DataTree can hold."""
        from tracekit.read.additions import added_group, with_additions  # xarray is slow to import
        from tracekit.read.datasets import lazy_dataset

        source, chains = self.source, self.stored_chains
        if group not in self.own_groups and group in self.added_groups:
            return added_group(source, group, chains, self.warmup_split)
        parts = self.parts(group)
        stored, draws = parts[0]
        if draws is None:
            dataset = lazy_dataset(source, stored, {}, None, for_tree=for_tree)
        else:
            dataset = lazy_dataset(source, stored, self.variables(group), chains, for_tree=for_tree)
        dataset.attrs = self.own_attrs
        if len(parts) == 1:  # or it joins saved warmup and draws, which share no additions
            doing = f"show what was added to {group!r}"
            with skip_unreadable_additions(), sink_errors(doing, "Check it with xarray."):
                return with_additions(dataset, source, stored, chains, draws)
        return dataset


@contextlib.contextmanager
def skip_unreadable_additions() -> Iterator[None]:
    """Turn an error into a warning, so that a broken addition does not hide the trace itself."""
    try:
        yield
    except SinkError as error:
        warn(f"{error} What other programs added there is left out.")
