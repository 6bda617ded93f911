"""The lazy trace that `sample`, `TraceWriter.finalize` and `open` return."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self

from tracekit.errors import InputError
from tracekit.format.manifest import Manifest, Status
from tracekit.format.stat_names import with_both_names
from tracekit.read.source import Source
from tracekit.read.view import TraceView, skip_unreadable_additions
from tracekit.schema import WARMUP_PREFIX
from tracekit.validation import whole_number

if TYPE_CHECKING:
    import xarray as xr


class Trace:
    """A stored trace, as of the commit at which it was opened. Values are read on demand.

    `trace.posterior` and `trace["posterior"]` return a group as a lazy `xarray.Dataset`, and
    iterating gives the groups' names. Get a trace from `open`, `sample` or `TraceWriter.finalize`.
    """

    def __init__(
        self, source: Source, chains: tuple[int, ...] | None = None, split: int = 0
    ) -> None:
        all_chains = range(len(source.manifest.counts["posterior"]))
        self._view = TraceView(source, chains or tuple(all_chains), split)

    @property
    def status(self) -> Status:
        """The run's state: "running" (also after a kill), "stopped", "failed" or "complete"."""
        return self._view.manifest.status

    @property
    def reason(self) -> str | None:
        """Why `sample` ended: "draws", "converged", "unconverged", or what stopped it."""
        return self._view.manifest.progress.get("reason") if self.status != "running" else None

    @property
    def chains(self) -> int:
        """The number of chains."""
        return len(self._view.stored_chains)

    @property
    def draws(self) -> int:
        """The number of draws after warmup that are committed in every chain."""
        return min(self.chain_draws)

    @property
    def chain_draws(self) -> tuple[int, ...]:
        """The number of draws after warmup that are committed in each chain."""
        return self._view.chain_draws

    @property
    def groups(self) -> tuple[str, ...]:
        """The names of the trace's own groups, and then of any that other programs have added."""
        return (*self._view.own_groups, *self._view.added_groups)

    @property
    def attrs(self) -> dict[str, Any]:
        """The trace's attributes, with any that other programs have added."""
        return {**self._view.own_attrs, **copy.deepcopy(self._view.added_attrs)}

    @property
    def settings(self) -> dict[str, Any]:
        """The settings that `tracekit.sample` ran with. Another sampler's trace has none."""
        return copy.deepcopy(dict(self._view.manifest.run))

    def __getitem__(self, group: str) -> "xr.Dataset":
        return self._view.dataset(group)

    def __getattr__(self, group: str) -> "xr.Dataset":
        if group.startswith("_"):
            raise AttributeError(group)
        return self[group]

    def __iter__(self) -> Iterator[str]:
        return iter(self.groups)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self.groups]

    def to_datatree(
        self, chunks: Mapping[str, int | str] | int | str | None = None
    ) -> "xr.DataTree":
        """Return every group, still lazy, as a tree that ArviZ accepts.

        A tree cannot hold a name such as "a/b", so it has the stored name, "a.b".

        Args:
            chunks: If given, the values are Dask arrays. `{}` follows the stored shards, "auto"
                joins those, and a dict such as `{"draw": -1}` sets some dimensions, as in xarray.
        """
        import xarray as xr

        from tracekit.read.additions import added_group

        view = self._view
        groups = {group: view.open_dataset(group, for_tree=True) for group in view.own_groups}
        for group in ("", *view.added_groups):
            with skip_unreadable_additions():
                groups[group] = added_group(
                    view.source, group, view.stored_chains, view.warmup_split
                )
        for group in {"sample_stats", WARMUP_PREFIX + "sample_stats"} & groups.keys():
            stats = {str(name): values for name, values in groups[group].items()}
            groups[group] = groups[group].assign(with_both_names(stats))
        if chunks is not None:
            from tracekit.read.dask_arrays import as_dask

            identity = view.manifest.id, view.manifest.derived, view.stored_chains, view.own_groups
            groups = as_dask(groups, chunks, repr(identity))
        root = groups.pop("", xr.Dataset()).assign_attrs(self.attrs)
        return xr.DataTree.from_dict({"/": root, **groups})

    def split_warmup(self, n: int) -> "Trace":
        """Return a view in which the first draws count as warmup, after any that was saved.

        Args:
            n: How many draws of each chain to move to the `warmup_*` groups.
        """
        n = whole_number("The number of draws to count as warmup", n, 0, self.draws)
        return Trace(self._view.source, self._view.stored_chains, self._view.warmup_split + n)

    def select_chains(self, chains: Iterable[int]) -> "Trace":
        """Return a view of some chains. Leave out those that lag to see more of an unfinished run.

        Args:
            chains: The positions of the chains to show, in the order to show them.
        """
        given = chains if isinstance(chains, Iterable) else [chains]
        chosen = [whole_number("A chain", chain, 0, self.chains - 1) for chain in given]
        if not chosen or len(set(chosen)) < len(chosen):
            raise InputError(f"Select at least one chain, and each only once, not {chosen}.")
        stored_chains = tuple(self._view.stored_chains[i] for i in chosen)
        return Trace(self._view.source, stored_chains, self._view.warmup_split)

    def close(self) -> None:
        """Release the store's files, as leaving a `with` block does. A later read reopens them."""
        self._view.source.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[object, ...]:
        return Trace, (self._view.source, self._view.stored_chains, self._view.warmup_split)

    def __repr__(self) -> str:
        return (
            f"<tracekit.Trace {self._view.source.target}: {self.status}, chains={self.chains}, "
            f"draws={self.draws}; {', '.join(self.groups)}>"
        )


# These two are functions so that `Trace` has no attributes beyond its public ones and its groups.


def view_of(trace: Trace) -> TraceView:
    """Return what the rest of the package needs of a trace: its source, manifest and variables."""
    return trace._view


def move_to_commit(trace: Trace, manifest: Manifest) -> None:
    """Make a trace show a newer commit of its store, such as one that has added a group."""
    view = trace._view
    source = Source(view.source.info, view.source.target, manifest)
    trace._view = TraceView(source, view.stored_chains, view.warmup_split)
