"""The lazy `Trace` that users hold, and `open` and `concat`, which return one."""

import copy
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeAlias, TypeGuard

from tracekit.errors import InputError
from tracekit.format.manifest import Manifest, Status
from tracekit.format.schema import WARMUP_PREFIX
from tracekit.format.stat_names import with_both_names
from tracekit.format.verdict import Verdict, outcome, stored_verdict
from tracekit.models.frontends import ModelCall
from tracekit.protocol import SinkInfo
from tracekit.read.notebook import as_html
from tracekit.read.opening import open_targets, resolve_targets, with_replacement
from tracekit.read.source import Source
from tracekit.read.view import TraceView, skip_unreadable_additions
from tracekit.read.views import selecting
from tracekit.read.views.arrays import groups_of
from tracekit.read.views.computing import with_formula
from tracekit.read.views.concatenating import checked_concat
from tracekit.target import Location
from tracekit.validation import mapping, names_of, printable, whole_number

if TYPE_CHECKING:
    import xarray as xr


class Trace:
    """A stored trace, as of the commit at which it was opened. Values are read on demand.

    `trace.posterior` and `trace["posterior"]` return a group as a lazy `xarray.Dataset`, and
    iterating gives the groups' names. Get a trace from `open`, `sample` or `TraceWriter.finalize`.

    A *view* is a trace that stores nothing, and reads another on demand. Views can be made of
    views, and whatever takes a trace takes a view.
    """

    def __init__(self, source: Source) -> None:
        self._view = TraceView(source)

    @property
    def status(self) -> Status:
        """The run's state: "running" (also after a kill), "stopped", "failed" or "complete"."""
        return self._view.manifest.status

    @property
    def reason(self) -> str | None:
        """Why `sample` ended: "draws", "converged", "unconverged", or what stopped it.

        That may be "error", "max_time", "callback", "Ctrl-C" or a signal's name.
        """
        return self._view.manifest.progress.get("reason") if self.status != "running" else None

    @functools.cached_property
    def verdict(self) -> Verdict:
        """Whether the draws can be trusted, as stored when the run ended.

        Only a complete run of `sample` has one stored. For any other trace or view, this computes
        it as `diagnose` does, which reads the draws.
        """
        from tracekit.diagnostics.verdict import judge, judged_variables

        stored = stored_verdict(self._view.manifest)
        return judge(self._view, judged_variables(self._view)) if stored is None else stored

    @property
    def chains(self) -> int:
        """The number of chains."""
        return self._view.chains

    @property
    def draws(self) -> int:
        """The number of draws after warmup that are committed in every chain."""
        return self._view.draws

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

        from tracekit.read.datasets import added_group

        view = self._view
        groups = {group: view.open_dataset(group, for_tree=True) for group in view.own_groups}
        for group in ("", *view.added_groups):
            with skip_unreadable_additions():
                groups[group] = added_group(view.source, group)
        for group in {"sample_stats", WARMUP_PREFIX + "sample_stats"} & groups.keys():
            stats = {str(name): values for name, values in groups[group].items()}
            groups[group] = groups[group].assign(with_both_names(stats))
        if chunks is not None:
            from tracekit.read.dask_arrays import as_dask

            identity = view.manifest.id, view.manifest.derived, view.manifest.counts
            groups = as_dask(groups, chunks, repr(identity))
        root = groups.pop("", xr.Dataset()).assign_attrs(self.attrs)
        return xr.DataTree.from_dict({"/": root, **groups})

    def split_warmup(self, n: int) -> "Trace":
        """Return a view in which the first draws count as warmup, after any that was saved.

        Args:
            n: How many draws of each chain to move to the `warmup_*` groups.
        """
        n = whole_number("The number of draws to count as warmup", n, 0, self.draws)
        return Trace(selecting.split_warmup(self._view.source, n))

    def select_chains(self, chains: Iterable[int]) -> "Trace":
        """Return a view of some chains. Leave out those that lag to see more of an unfinished run.

        Args:
            chains: The positions of the chains to show, in the order to show them.
        """
        given = chains if isinstance(chains, Iterable) else [chains]
        chosen = [whole_number("A chain", chain, 0, self.chains - 1) for chain in given]
        if not chosen or len(set(chosen)) < len(chosen):
            raise InputError(f"Select at least one chain, and each only once, not {chosen}.")
        return Trace(selecting.select_chains(self._view.source, chosen))

    def select(
        self, var_names: str | Sequence[str] | None = None, draws: slice = slice(None)
    ) -> "Trace":
        """Return a view of some of the posterior's variables, or of some draws.

        It has no labels but those of the dimensions that its variables have.

        Args:
            var_names: The variables to keep in the posterior. "~name" leaves one out.
            draws: The draws to keep in every group that follows the posterior, such as
                `slice(None, None, 10)`. It counts among the draws that every chain has.
        """
        source = self._view.source
        if asked := names_of("var_names", var_names):
            if not (names := list(self._view.variables("posterior", asked))):
                raise InputError("var_names leaves out every variable. Keep at least one.")
            only_leaves_out = not set(asked) & set(names)
            source = selecting.select_variables(source, names, keep_added=only_leaves_out)
        if not isinstance(draws, slice) or draws != slice(None):
            source = selecting.select_draws(source, _draws_in(draws, self.draws))
        return Trace(selecting.without_unused_labels(source))

    def derive(
        self, fn: "Callable[[xr.Dataset], Mapping[Any, Any]]", group: str = "posterior"
    ) -> "Trace":
        """Return a view in which a group has further variables, which are computed on read.

        Nothing that is computed is kept, so for many reads of single parameters, `convert` the view
        first. `fn` keeps the values that its names have now, but an array or a list that you change
        in place does change the view. A result that selects or reorders the labels of a dimension
        needs another name for that dimension.

        Args:
            fn: Takes a few draws of the group as a Dataset, and returns a dict of DataArrays.
                It must treat each draw by itself, so random numbers and any reduction over `chain`
                or `draw` are refused. Once you take `.values`, the only test is whether a trial's
                draws give the same alone as together.
            group: Any that has draws, such as "posterior_predictive" or "prior_predictive".
        """
        from tracekit.read.views.deriving import DerivedFormula  # xarray is slow to import.

        if not callable(fn):
            raise InputError(f"derive takes a function of the posterior, not {type(fn).__name__}.")
        self._view.variables(group)  # This raises unless the group has draws.
        source = self._view.source
        formula = DerivedFormula(fn, groups_of(source)[group].with_counts(), self[group])
        return Trace(with_formula(source, formula, group))

    def with_model(
        self,
        model: object,
        model_args: Sequence[object] = (),
        model_kwargs: Mapping[str, object] | None = None,
    ) -> "Trace":
        """Return a view that also has the deterministics which were not stored, computed on read.

        A model or data that differ from those of the fit raise a `ModelError`.

        Args:
            model, model_args, model_kwargs: What was given to `sample`.
        """
        from tracekit.models.deterministics import with_deterministics

        kwargs = mapping("model_kwargs", model_kwargs)
        call = ModelCall(model, model_args, kwargs)
        return Trace(with_deterministics(self._view.source, call, check_fit=True))

    def close(self) -> None:
        """Release the store's files, as leaving a `with` block does. A later read reopens them."""
        self._view.source.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[object, ...]:
        return Trace, (self._view.source,)

    def __repr__(self) -> str:
        targets = dict.fromkeys(str(store.target) for store in self._view.source.stores)
        verdict = stored_verdict(self._view.manifest)
        judged = "" if verdict is None else f"; verdict {outcome(verdict)}"
        return printable(
            f"<tracekit.Trace {' + '.join(targets)}: {self.status}, chains={self.chains}, "
            f"draws={self.draws}; {', '.join(self.groups)}{judged}>"
        )

    def _repr_html_(self) -> str:
        verdict = stored_verdict(self._view.manifest)
        return as_html(self._view) + ("" if verdict is None else verdict._repr_html_())


TraceLike: TypeAlias = "Trace | Location | Sequence[Location] | xr.DataTree"
"""A trace, what `open` takes, or a DataTree."""


def open(
    target: Location | Sequence[Location],
    sink: str | SinkInfo | None = None,
    storage_options: Mapping[str, object] | None = None,
) -> Trace:
    """Open a trace without loading its draws: a finished one, a running one, or a killed one.

    It may also be a netCDF file or a Zarr store of ArviZ's, nutpie's or PyMC's, a flat netCDF file,
    emcee's HDF5 file, or Stan's CSV files. The trace shows the last commit at the time of the
    call, so open it again to see more.

    Args:
        target: The trace's path or URL. For Stan's files, also a pattern, a folder or a list.
        sink: The name or `SinkInfo` of the sink to read it with. By default the target's ending
            decides, or else each sink is tried.
        storage_options: fsspec's options for reaching a URL, such as credentials.
    """
    return Trace(open_targets(resolve_targets(target, storage_options), sink, with_replacement))


def open_newest(
    target: Location, sink: str | SinkInfo | None, storage_options: Mapping[str, object] | None
) -> Trace:
    """Open the run that is replacing a trace or, if there is none, that trace."""
    newest = functools.partial(with_replacement, newest=True)
    return Trace(open_targets(resolve_targets(target, storage_options), sink, newest))


def concat(traces: Iterable[Trace | Location]) -> Trace:
    """Return a view of several traces' chains side by side, numbered from 0.

    Traces whose models, variables, labels or data differ are refused, and so are runs with one
    seed. A group that only some of them have is left out, with a warning.

    Args:
        traces: Traces, views or locations. The result has the settings of the first.
    """
    is_several = isinstance(traces, Iterable) and not isinstance(traces, Trace | str)
    if not is_several or not (given := list(traces)):
        raise InputError("concat takes a list of traces, such as concat([first, second]).")
    return Trace(checked_concat([as_view(trace).source for trace in given]))


def as_trace(trace: TraceLike) -> Trace:
    """Return a trace as it is, or open a DataTree or the one at a location."""
    if is_tree(trace):
        from tracekit.read.importers.source import tree_source

        return Trace(tree_source(trace))
    if not isinstance(trace, Trace | str | os.PathLike | list | tuple):
        raise InputError(
            f"Pass a tracekit trace or its location, or a DataTree, not a {type(trace).__name__}."
        )
    return trace if isinstance(trace, Trace) else open(trace)


def is_tree(trace: object) -> "TypeGuard[xr.DataTree]":
    """Return whether this is a DataTree or ArviZ 0's InferenceData, without importing either."""
    return any(each.__name__ in ("DataTree", "InferenceData") for each in type(trace).__mro__)


def is_location(trace: object) -> TypeGuard[Location]:
    """Return whether this is one path or URL."""
    return isinstance(trace, str | os.PathLike)


def as_view(trace: TraceLike) -> TraceView:
    """Return the view behind a public function's argument, on which all the rest then works."""
    return view_of(as_trace(trace))


# These two are functions so that `Trace` has no attributes beyond its public ones and its groups.


def view_of(trace: Trace) -> TraceView:
    """Return what the rest of the package needs of a trace: its source, manifest and variables."""
    return trace._view


def move_to_commit(trace: Trace, manifest: Manifest) -> None:
    """Make a trace show a newer commit of one of its stores, such as one that has added a group."""
    trace._view = TraceView(trace._view.source.at_commits({manifest.id: manifest}))


def _draws_in(draws: slice, count: int) -> range:
    """Return the draws that a slice selects, or raise unless there are some, in their order."""
    try:
        chosen = range(count)[draws] if isinstance(draws, slice) else None
    except (TypeError, ValueError):
        chosen = None
    if chosen is None or chosen.step < 0:
        raise InputError(
            "draws must be a slice of whole numbers that runs forwards, such as slice(100, None) "
            f"or slice(None, None, 10), not {draws!r}."
        )
    if not chosen:
        raise InputError(f"{draws!r} selects none of the {count:,} draws that every chain has.")
    return chosen
