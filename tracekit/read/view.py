"""A source's groups and variables by name. The rest of the package reads a trace through this."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

from tracekit.errors import InputError, MissingGroupError, SinkError, warn
from tracekit.format.attrs import decode_attrs
from tracekit.format.fit import Fit, fit_of
from tracekit.format.run_record import RunRecord, run_of, unstored_dims
from tracekit.format.schema import SAMPLE_DIMS, WARMUP_PREFIX
from tracekit.read.draws import Draws
from tracekit.read.source import Source
from tracekit.registry import sink_errors
from tracekit.validation import listing, names_of, suggestion

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

HOW_TO_COMPUTE = (
    "That deterministic was not stored. To compute it on read, use "
    "trace.with_model(model, model_args, model_kwargs)."
)


class TraceView:
    """What a `Trace` shows. `view_of(trace)` returns the one behind it.

    A trace's *own* groups are those that tracekit wrote; *added* groups were put there by other
    programs.
    """

    def __init__(self, source: Source) -> None:
        self.source = source
        self.manifest = source.manifest
        self.own_groups = source.groups
        self._datasets: dict[str, xr.Dataset] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return TraceView, (self.source,)

    @property
    def chains(self) -> int:
        """The number of chains."""
        return len(self.chain_draws)

    @property
    def draws(self) -> int:
        """The number of draws after warmup that every chain has."""
        return min(self.chain_draws)

    @functools.cached_property
    def fit(self) -> Fit | None:
        """The record of the fit, if `tracekit.sample` made the trace."""
        return fit_of(self.manifest)

    @functools.cached_property
    def run(self) -> RunRecord | None:
        """The settings of the run, if `tracekit.sample` made the trace."""
        return run_of(self.manifest)

    @property
    def chain_draws(self) -> tuple[int, ...]:
        """The number of committed draws after warmup in each chain."""
        return self.manifest.counts["posterior"]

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
            return self.source.new_attrs("").get("", {})
        return {}

    def _stored_name(self, group: str) -> str:
        """Return the manifest's name for one of the trace's own groups, or raise if it is none."""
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
        if self.manifest.has_only_a_prior:
            advice = f"It is a prior check, with the groups {listing(self.own_groups)}."
        raise MissingGroupError(f"The trace has no group {group!r}. {advice}")

    def variables(
        self, group: str, var_names: str | Iterable[str] | None = None
    ) -> dict[str, Draws]:
        """Return the chosen variables of a group of draws, by name. "~name" leaves one out."""
        stored = self._stored_name(group)
        arrays = {
            array.label: array
            for array in self.manifest.layout.arrays
            if array.group == stored and array.dims[:2] == SAMPLE_DIMS
        }
        if not arrays:
            raise InputError(
                f"{group!r} holds data, not draws. Choose a group such as 'posterior'."
            )
        asked = names_of("var_names", var_names) or []
        unwanted = [name[1:] for name in asked if name.startswith("~") and name not in arrays]
        wanted = [name for name in asked if not name.startswith("~") or name in arrays]
        for name in (name for name in (*wanted, *unwanted) if name not in arrays):
            if name not in self.unstored(group):
                raise InputError(f"{group} has no variable {name!r}. {suggestion(name, arrays)}")
            if name in wanted:
                raise InputError(f"{group} has no variable {name!r}. {HOW_TO_COMPUTE}")
        return {
            name: Draws(self.source, arrays[name], range(self.manifest.shape_of(arrays[name])[1]))
            for name in wanted or arrays
            if name not in unwanted
        }

    def unstored(self, group: str) -> list[str]:
        """Return the fitted model's deterministics that belong in a group, but are not stored."""
        if group.removeprefix(WARMUP_PREFIX) != "posterior":
            return []
        manifests = self.manifest, self.source.stores[0].manifest
        arrays = (array for manifest in manifests for array in manifest.layout.arrays)
        present = {array.label for array in arrays if array.group == "posterior"}
        fit = self.fit
        return [name for name in fit.deterministics if name not in present] if fit else []

    def real_variables(
        self, group: str, var_names: str | Iterable[str] | None = None
    ) -> dict[str, Draws]:
        """Return the chosen variables that are not complex, and so can be ranked."""
        variables = self.variables(group, var_names)
        return {name: draws for name, draws in variables.items() if draws.dtype.kind != "c"}

    def common_draws(self, group: str) -> int:
        """Return how many draws of a group every chain has. Raise if there are none."""
        count = next(iter(self.variables(group).values())).count
        if not count:
            raise InputError(
                f"Not every chain has draws in {group} yet: they have {self.chain_draws}. "
                "Leave out those that lag with select_chains (--chains), or let the run continue."
            )
        return count

    def coords(self, sizes: Mapping[str, int]) -> "dict[str, pd.Index]":
        """Return the labels that the run gave to dimensions of these names and sizes."""
        labelled = {a.group for a in self.manifest.layout.arrays if a.role == "coordinate"}
        store = self.source.stores[0]  # It still has the labels that a selection has left out.
        return ({} if store is self.source else TraceView(store).coords(sizes)) | {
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
        from tracekit.read.datasets import (  # xarray is slow to import
            added_group,
            explaining_absence,
            lazy_dataset,
            with_additions,
        )

        source = self.source
        if group not in self.own_groups and group in self.added_groups:
            return added_group(source, group)
        stored = self._stored_name(group)
        draws = self.variables(group) if stored in self.manifest.counts else {}
        dataset = lazy_dataset(source, stored, draws, for_tree=for_tree)
        dataset.attrs = self.own_attrs
        doing = f"show what was added to {group!r}"
        with skip_unreadable_additions(), sink_errors(doing, "Check it with xarray."):
            dataset = with_additions(dataset, source, stored)
        # Other runs keep xarray's own class, which `xarray.testing` insists on.
        if not for_tree and unstored_dims(self.manifest) and (unstored := self.unstored(group)):
            return explaining_absence(dataset, unstored, HOW_TO_COMPUTE)
        return dataset


@contextlib.contextmanager
def skip_unreadable_additions() -> Iterator[None]:
    """Turn an error into a warning, so that a broken addition does not hide the trace itself."""
    try:
        yield
    except SinkError as error:
        warn(f"{error} What other programs added there is left out.")
