"""Views of part of a trace: some of its chains, draws or variables, or its warmup split off."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from tracekit.format.labels import with_labels_of
from tracekit.format.schema import WARMUP_PREFIX, is_prior
from tracekit.read.source import Source
from tracekit.read.views.arrays import CHAIN_AXIS, DRAW_AXIS, Group, groups_of, join
from tracekit.read.views.source import ViewSource, all_additions

if TYPE_CHECKING:
    import xarray as xr

POSTERIORS = ("posterior", WARMUP_PREFIX + "posterior")


def select_chains(parent: Source, chains: Sequence[int]) -> Source:
    """Return a view of these chains, in this order. They keep their labels."""
    if list(chains) == list(range(len(parent.chain_numbers))):
        return parent
    groups, chosen = groups_of(parent), np.array(chains, np.intp)
    for name, group in groups.items():
        if group.counts:
            arrays = {
                label: array.take(CHAIN_AXIS, chosen) if array.spec.dims[0] == "chain" else array
                for label, array in group.arrays.items()
            }
            groups[name] = Group(arrays, tuple(group.counts[chain] for chain in chains))
    remake, additions = partial(select_chains, chains=chains), partial(_added_chains, chains)
    return ViewSource(groups, [parent], remake, chains=chains, additions=additions)


def select_draws(parent: Source, draws: range) -> Source:
    """Return a view of these draws after warmup, numbered from 0."""
    groups = {
        name: _take_draws(group, draws) if _is_after_warmup(name, group) else group
        for name, group in groups_of(parent).items()
    }
    additions = partial(_added_draws, slice(draws.start, draws.stop, draws.step))
    return ViewSource(groups, [parent], partial(select_draws, draws=draws), additions=additions)


def select_variables(parent: Source, names: Sequence[str], *, keep_added: bool) -> Source:
    """Return a view whose posterior has only these variables of its own."""
    groups = groups_of(parent)
    for name in POSTERIORS:
        if (group := groups.get(name)) and group.counts:
            if variables := {each: group.arrays[each] for each in names if each in group.arrays}:
                groups[name] = group.with_variables(variables, group.counts)
            else:
                del groups[name]
    remake = partial(select_variables, names=names, keep_added=keep_added)
    additions = all_additions if keep_added else _added_outside_posterior
    return ViewSource(groups, [parent], remake, additions=additions)


def without_unused_labels(parent: Source) -> Source:
    """Return a view with only the labels of dimensions that its variables have."""
    groups, labelled = groups_of(parent), set[str]()
    for name, group in groups.items():
        labelled.update(*map(group.dims, group.variables))
        used = {dim for array in group.variables.values() for dim in array.spec.dims}
        arrays = {label: a for label, a in group.arrays.items() if used.issuperset(a.spec.dims)}
        groups[name] = Group(arrays, group.counts)
    view = ViewSource(groups, [parent], without_unused_labels)
    layout = replace(
        view.manifest.layout, attrs=with_labels_of(view.manifest.layout.attrs, labelled)
    )
    attrs = with_labels_of(view.manifest.attrs, labelled)
    view.manifest = replace(view.manifest, layout=layout, attrs=attrs)
    return view


def split_warmup(parent: Source, count: int) -> Source:
    """Return a view in which the first draws count as warmup, after any that was saved."""
    if not count:
        return parent
    groups = groups_of(parent)
    for name, group in list(groups.items()):
        if _is_after_warmup(name, group):
            length = group.arrays["draw"].spec.shape[0]
            groups[name] = _take_draws(group, range(count, length))
            moved, saved = _take_draws(group, range(count)), groups.get(WARMUP_PREFIX + name)
            groups[WARMUP_PREFIX + name] = _after(saved, moved) if saved else moved
    remake, additions = partial(split_warmup, count=count), partial(_added_after_split, count)
    return ViewSource(groups, [parent], remake, additions=additions)


def follows_chains(source: Source, group: str, variables: "xr.Dataset") -> bool:
    """Return whether the chains of these added variables are those of the posterior."""
    return not is_prior(group) and variables.sizes.get("chain") == len(source.chain_numbers)


def _is_after_warmup(name: str, group: Group) -> bool:
    """Return whether a group has a value for each of the posterior's draws."""
    return group.counts is not None and not name.startswith(WARMUP_PREFIX)


def _take_draws(group: Group, draws: range) -> Group:
    """Return a group with as many of these draws as each chain has."""
    counts = [len(range(draws.start, min(draws.stop, n), draws.step)) for n in group.counts or ()]
    variables = {name: array.take(DRAW_AXIS, draws) for name, array in group.variables.items()}
    return group.with_variables(variables, counts)


def _after(earlier: Group, later: Group) -> Group:
    """Return the draws that every chain has in one group, followed by those of another."""
    length = min(earlier.counts or [0])
    variables = {
        name: join([array.take(DRAW_AXIS, range(length)), later.arrays[name]], DRAW_AXIS)
        for name, array in earlier.variables.items()
        if length and name in later.arrays
    }
    if not variables:
        return later
    return earlier.with_variables(variables, [length + count for count in later.counts or ()])


# What other programs have added is cut in the same way.


def _added_chains(chains: Sequence[int], parent: Source, group: str) -> "xr.Dataset | None":
    added = all_additions(parent, group)
    if added is None or not follows_chains(parent, group, added):
        return added
    return added.isel(chain=list(chains))


def _added_draws(draws: slice, parent: Source, group: str) -> "xr.Dataset | None":
    added = all_additions(parent, group)
    if added is None or "draw" not in added.dims or group.startswith(WARMUP_PREFIX):
        return added
    if group in parent.groups:
        has_counts = parent.groups[group] in parent.manifest.counts
        return added.isel(draw=draws) if has_counts else added
    if not follows_chains(parent, group, added):
        return added
    added = added.isel(draw=draws)
    return added.assign_coords(draw=np.arange(added.sizes["draw"]))


def _added_after_split(count: int, parent: Source, group: str) -> "xr.Dataset | None":
    if group not in parent.groups and (rest := group.removeprefix(WARMUP_PREFIX)) in parent.groups:
        return _added_draws(slice(count), parent, rest)
    return _added_draws(slice(count, None), parent, group)


def _added_outside_posterior(parent: Source, group: str) -> "xr.Dataset | None":
    return None if group in POSTERIORS else all_additions(parent, group)
