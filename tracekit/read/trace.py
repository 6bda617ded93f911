"""The lazy trace that `sample`, `TraceWriter.finalize` and `open` return."""

import contextlib
import copy
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self

from tracekit.errors import InputError, MissingGroupError, SinkError, warn
from tracekit.format.arrays import STAND_IN, STATE_GROUP
from tracekit.format.attrs import decode_attrs
from tracekit.format.manifest import Manifest, Status
from tracekit.format.stat_names import with_both_names
from tracekit.read.draws import Draws, Stretch
from tracekit.read.source import Source
from tracekit.registry import sink_errors
from tracekit.schema import WARMUP_PREFIX
from tracekit.validation import names_of, suggestion, whole_number

if TYPE_CHECKING:
    import xarray as xr


class Trace:
    """A stored trace as of the commit at which it was opened. Values are read on demand."""

    def __init__(
        self, source: Source, chains: tuple[int, ...] | None = None, split: int = 0
    ) -> None:
        self._source = source
        self._manifest = source.manifest
        self._chains = chains or tuple(range(len(self._manifest.counts["posterior"])))
        self._split = split
        self._datasets: dict[str, xr.Dataset] = {}

    @property
    def status(self) -> Status:
        """One of "running" (also what a kill leaves), "stopped", "failed" and "complete"."""
        return self._manifest.status

    @property
    def reason(self) -> str | None:
        """Why `sample` ended: "draws", "converged", "unconverged", or what stopped it."""
        return self._manifest.progress.get("reason") if self.status != "running" else None

    @property
    def chains(self) -> int:
        return len(self._chains)

    @property
    def draws(self) -> int:
        """The draws after warmup that are committed in every chain."""
        return min(self.chain_draws)

    @property
    def chain_draws(self) -> tuple[int, ...]:
        """The draws after warmup that are committed in each chain."""
        counts = self._manifest.counts["posterior"]
        return tuple(counts[chain] - self._split for chain in self._chains)

    @property
    def groups(self) -> tuple[str, ...]:
        """The trace's own groups, and then any that other programs have added."""
        own = self._own_groups
        return (*own, *(group for group in self._added_groups if group not in own))

    @property
    def attrs(self) -> dict[str, Any]:
        return {**self._own_attrs, **copy.deepcopy(self._added_attrs)}

    @property
    def settings(self) -> dict[str, Any]:
        """The settings that `tracekit.sample` ran with; empty for another sampler's trace."""
        return copy.deepcopy(dict(self._manifest.run))

    def __getitem__(self, group: str) -> "xr.Dataset":
        if group not in self._datasets:
            self._datasets[group] = self._dataset(group)
        return self._datasets[group]

    def __getattr__(self, group: str) -> "xr.Dataset":
        if group.startswith("_"):
            raise AttributeError(group)
        return self[group]

    def __iter__(self) -> Iterator[str]:
        return iter(self.groups)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self.groups]

    def to_datatree(self, chunks: Any = None) -> "xr.DataTree":
        """Every group, still lazy, for ArviZ. A tree cannot hold the name "a/b": it has "a.b".

        With `chunks` the values are Dask arrays. `{}` follows the stored shards, "auto" joins
        those, and a dict such as `{"draw": -1}` sets some dimensions, as in xarray.
        """
        import xarray as xr

        from tracekit.read.additions import added_group

        groups = {group: self._dataset(group, for_tree=True) for group in self._own_groups}
        for group in ("", *self.groups[len(groups) :]):
            with _leaving_out_on_error():
                groups[group] = added_group(self._source, group, self._chains, self._split)
        for group in {"sample_stats", WARMUP_PREFIX + "sample_stats"} & groups.keys():
            stats = {str(name): values for name, values in groups[group].items()}
            groups[group] = groups[group].assign(with_both_names(stats))
        if chunks is not None:
            from tracekit.read.chunking import as_dask

            view = self._manifest.id, self._manifest.derived, self._chains, self._stretches()
            groups = as_dask(groups, chunks, repr(view))
        root = groups.pop("", xr.Dataset()).assign_attrs(self.attrs)
        return xr.DataTree.from_dict({"/": root, **groups})

    def split_warmup(self, n: int) -> "Trace":
        """A view in which the first `n` draws count as warmup, after any that was saved."""
        n = whole_number("The number of draws to count as warmup", n, 0, self.draws)
        return Trace(self._source, self._chains, self._split + n)

    def select_chains(self, chains: Iterable[int]) -> "Trace":
        """A view of some chains. Leave out those that lag to see more of an unfinished run."""
        given = chains if isinstance(chains, Iterable) else [chains]
        chosen = [whole_number("A chain", chain, 0, self.chains - 1) for chain in given]
        if not chosen or len(set(chosen)) < len(chosen):
            raise InputError(f"Select at least one chain, and each only once, not {chosen}.")
        return Trace(self._source, tuple(self._chains[i] for i in chosen), self._split)

    def close(self) -> None:
        """Release the store's files. A later read opens them again."""
        self._source.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return Trace, (self._source, self._chains, self._split)

    def __repr__(self) -> str:
        return (
            f"<tracekit.Trace {self._source.target}: {self.status}, chains={self.chains}, "
            f"draws={self.draws}; {', '.join(self.groups)}>"
        )

    @property
    def _own_groups(self) -> tuple[str, ...]:
        return tuple(self._stretches())

    @property
    def _own_attrs(self) -> dict[str, Any]:
        return {**self._manifest.layout.attrs, **decode_attrs(self._manifest.attrs)}

    @functools.cached_property
    def _added_groups(self) -> list[str]:
        with _leaving_out_on_error():
            return self._source.added_groups()
        return []

    @functools.cached_property
    def _added_attrs(self) -> dict[str, Any]:
        with _leaving_out_on_error():
            return self._source.added_attrs("").get("", {})
        return {}

    def _dataset(self, group: str, *, for_tree: bool = False) -> "xr.Dataset":
        from tracekit.read.additions import added_group, with_additions  # xarray is slow to import
        from tracekit.read.datasets import lazy_dataset

        source, chains = self._source, self._chains
        if group not in self._own_groups and group in self._added_groups:
            return added_group(source, group, chains, self._split)
        stretches = self._group(group)
        dataset = lazy_dataset(source, stretches, chains, self._own_attrs, for_tree=for_tree)
        if len(stretches) == 1:  # or it joins saved warmup and draws, which share no additions
            doing = f"show what was added to {group!r}"
            with _leaving_out_on_error(), sink_errors(doing, "Check it with xarray."):
                return with_additions(dataset, source, stretches[0][0], chains, stretches[0][1])
        return dataset

    def _group(self, group: str) -> list[tuple[str, range | None]]:
        stretches = self._stretches()
        if group not in stretches and group in self._added_groups:
            raise MissingGroupError(
                f"Another program added {group!r}, and tracekit analyses only the groups that it "
                "wrote. Use ArviZ on trace.to_datatree(), or store the group with tracekit."
            )
        if group not in stretches:
            advice = suggestion(group, self.groups)
            if str(group).removeprefix(WARMUP_PREFIX) in self._manifest.counts:
                advice = "Sample with save_warmup=True to store it, or use split_warmup(n)."
            raise MissingGroupError(f"The trace has no group {group!r}. {advice}")
        return stretches[group]

    def _stretches(self) -> dict[str, list[tuple[str, range | None]]]:
        """For each group of this view, the stored groups and draws that make it up."""
        view: dict[str, list[tuple[str, range | None]]] = {}
        moved = {}
        stored = self._manifest.layout.groups
        for group in stored:
            name, draws = group.removeprefix(STAND_IN), None
            if group == STATE_GROUP or (name != group and name in stored):
                continue
            if counts := self._manifest.counts.get(group):
                draws = range(min(counts[chain] for chain in self._chains))
                if self._split and not group.startswith(WARMUP_PREFIX):
                    moved[name], draws = (group, draws[: self._split]), draws[self._split :]
            view[name] = [(group, draws)]
        for name, stretch in moved.items():
            view.setdefault(WARMUP_PREFIX + name, []).append(stretch)
        return view

    # For the analyses.

    def _variables(self, group: str, var_names: Any = None) -> dict[str, Draws]:
        """The chosen variables of a group of draws, by name. "~name" leaves one out."""
        stretches = self._group(group)
        spans = [(stored, span) for stored, span in stretches if span is not None]
        if not spans:
            raise InputError(
                f"{group!r} holds data, not draws. Choose a group such as 'posterior'."
            )
        arrays = {(a.group, a.label): a for a in self._manifest.layout.arrays if a.role == "draws"}
        known = [label for stored, label in arrays if stored == spans[0][0]]
        asked = names_of("var_names", var_names) or []
        unwanted = [name[1:] for name in asked if name.startswith("~") and name not in known]
        wanted = [name for name in asked if not name.startswith("~") or name in known]
        for name in (name for name in (*wanted, *unwanted) if name not in known):
            raise InputError(f"{group} has no variable {name!r}. {suggestion(name, known)}")
        return {
            name: Draws(self._source, [Stretch(arrays[g, name], s) for g, s in spans], self._chains)
            for name in wanted or known
            if name not in unwanted
        }

    def _real_variables(self, group: str, var_names: Any = None) -> dict[str, Draws]:
        """Those that can be ranked."""
        variables = self._variables(group, var_names)
        return {name: draws for name, draws in variables.items() if draws.dtype.kind != "c"}

    def _common_draws(self, group: str) -> int:
        count = sum(len(span or ()) for _, span in self._group(group))
        if not count:
            raise InputError(
                f"Not every chain has draws in {group} yet: they have {self.chain_draws}. "
                "Leave out those that lag with select_chains (--chains), or let the run go on."
            )
        return count

    def _coords(self, sizes: Mapping[str, int]) -> dict[str, Any]:
        """The labels that the run gave dimensions of these names and sizes."""
        arrays = self._manifest.layout.arrays
        groups = {array.group for array in arrays if array.role == "coordinate"}
        return {
            dim: index
            for group in reversed(self._own_groups)
            if group in groups and group not in self._manifest.derived
            for dim, size in sizes.items()
            if (index := self[group].indexes.get(dim)) is not None and len(index) == size
        }

    def _refresh(self, manifest: Manifest) -> None:
        self._source = Source(self._source.info, self._source.target, manifest)
        self._manifest, self._datasets = manifest, {}


@contextlib.contextmanager
def _leaving_out_on_error() -> Iterator[None]:
    """An addition that cannot be read must not keep the user from the trace itself."""
    try:
        yield
    except SinkError as error:
        warn(f"{error} What other programs added there is left out.")
