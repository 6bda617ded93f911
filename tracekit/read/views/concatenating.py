"""The view of several traces' chains side by side, and the checks that they belong together."""

import collections
import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from tracekit.budget import MIB
from tracekit.errors import InputError, warn
from tracekit.format.arrays import split_region, whole
from tracekit.format.chunks import tile_of
from tracekit.format.fit import (
    Topic,
    checksum_differences,
    fit_of,
    record_differences,
    relative_tolerance,
    same_values,
)
from tracekit.format.schema import SAMPLE_DIMS, is_prior
from tracekit.read.source import Source
from tracekit.read.views.arrays import CHAIN_AXIS, Group, LazyArray, groups_of, join, numbered
from tracekit.read.views.source import ViewSource
from tracekit.validation import listing

if TYPE_CHECKING:
    import pandas as pd

_MAX_DIFFERENCES_SHOWN = 4
_COMPARED_AT_ONCE = MIB // 8  # values
_FIRST_DRAWS_COMPARED = 8
_PARAMETERS_COMPARED = 64
_DECIDE_THE_CHAINS = ("seed", "warmup", "warm_start", "kernel", "adaptation", "runner_version")


_beginnings: "weakref.WeakKeyDictionary[Source, list[bytes | None]]" = weakref.WeakKeyDictionary()
"""What `_beginnings_of` has read, so that joining in a loop reads each trace once."""


class _JoinedSource(ViewSource):
    """The result of `concat`."""


def concat(*parents: Source) -> Source:
    """Return a view of all these sources' chains, with the groups and variables that all have."""
    each = [groups_of(parent) for parent in parents]
    groups = {}
    for name in dict.fromkeys(itertools.chain(*each)):
        found = [own[name] for own in each if name in own]
        if found[0].counts is None:
            groups[name] = found[0]
        elif len(found) == len(parents) and (joined := _side_by_side(found)):
            groups[name] = joined
    parts = [part for parent in parents for part in _parts_of(parent)]
    return _JoinedSource(groups, parts, concat, additions=None)


def _parts_of(source: Source) -> Sequence[Source]:
    """Return the sources that one has joined, so that joining in a loop does not nest."""
    return source.parents if isinstance(source, _JoinedSource) else [source]


def checked_concat(parents: Sequence[Source]) -> Source:
    """Like `concat`, but refuse traces of different posteriors, and warn of what is doubtful."""
    for number, other in enumerate(parents[1:], 1):
        differences = list(
            itertools.islice(_differences(parents[0], other), _MAX_DIFFERENCES_SHOWN)
        )
        if differences:
            raise InputError(
                f"Traces 0 and {number} cannot be joined: {'; '.join(differences)}. "
                "Join runs of one model on the same data. To leave a variable out, use select."
            )
    if twins := _identical_chains([part for parent in parents for part in _parts_of(parent)]):
        raise InputError(
            f"Chains {twins[0]} and {twins[1]} of the joined trace would have the same draws, and "
            "count twice towards its effective sample sizes. Give each run a seed of its own."
        )
    joined = concat(*parents)
    if lost := list(dict.fromkeys(name for each in parents for name in _lost(each, joined))):
        warn(
            f"The joined trace leaves out {listing(lost)}, as it keeps only what tracekit stored "
            "for every chain."
        )
    lengths = [min(parent.manifest.counts["posterior"]) for parent in parents]
    if len(set(lengths)) > 1:
        warn(
            f"The traces have {listing(lengths)} draws, so the joined trace shows and analyses "
            f"only the first {min(lengths):,} of each chain. To choose others, use select."
        )
    return joined


def _side_by_side(groups: Sequence[Group]) -> Group | None:
    """Join the variables that are alike in all these groups, or return None if there are none."""
    first, counts = groups[0], [count for group in groups for count in group.counts or ()]
    if any(group.counts is None for group in groups):
        return None
    variables = {
        name: join([group.arrays[name] for group in groups], CHAIN_AXIS)
        for name in first.variables
        if all(_axes(group, name) == _axes(first, name) for group in groups)
    }
    if not variables:
        return None
    arrays = first.with_variables(variables, counts).arrays
    chains = numbered(arrays["chain"].spec, len(counts))
    others = {name: array for name, array in arrays.items() if array.spec.dims != ("chain",)}
    return Group({"chain": chains, **others}, tuple(counts))


def _differences(one: Source, other: Source) -> Iterator[str]:
    """Describe each way in which two traces are not of the same posterior."""
    ours, theirs = groups_of(one), groups_of(other)
    for name in dict.fromkeys([*ours, *theirs]):
        is_data = (ours | theirs)[name].counts is None
        if is_prior(name):
            continue
        if name in ours and name in theirs:
            yield from _group_differences(name, ours[name], theirs[name], is_data)
        elif is_data:
            yield f"only one of them has {name}"
    yield from _model_differences(one, other)


def _model_differences(one: Source, other: Source) -> Iterator[str]:
    """Compare two records of the fit, and warn if they cannot show that the model is the same."""
    runs = one.manifest.run, other.manifest.run
    was, now = fit_of(one.manifest), fit_of(other.manifest)
    if was is None or now is None or one.stores[0].manifest.id == other.stores[0].manifest.id:
        return
    thins, precisions, kernels = (
        {run.get(key) for run in runs} for key in ("thin", "precision", "kernel")
    )
    if len(thins) > 1 and all(runs[0].get(key) == runs[1].get(key) for key in _DECIDE_THE_CHAINS):
        yield "they are the same chains, thinned differently, as they have one seed"
    found = list(record_differences(was, now)) if len(precisions) == 1 else []
    yield from (each.message for each in found if each.topic in (Topic.DATA, Topic.TERM))
    if was.program and was.program == now.program:
        return
    is_comparable = len(precisions) == len(kernels) == 1 and was.library == now.library
    has_other_latents = any(each.topic in (Topic.LOST_LATENT, Topic.LATENTS) for each in found)
    if not (was.landmarks and now.landmarks and is_comparable) or has_other_latents:
        warn(
            "The traces have the same variables, labels and data, but do not show whether their "
            "models are the same. If the joined chains disagree, that may be why."
        )
        return
    # Far from the posterior a result may be ill-conditioned, so one landmark proves nothing.
    tolerance = relative_tolerance(runs[0]["precision"], same_machine=False)
    votes = collections.Counter(
        difference
        for pair in zip(was.landmarks, now.landmarks, strict=True)
        for difference in checksum_differences(*pair, tolerance)
    )
    shown = groups_of(one)["posterior"].arrays
    for difference, count in votes.items():
        is_shown = difference.topic is Topic.TERM or difference.name in shown
        if is_shown and count > len(was.landmarks) / 2:
            yield difference.message


def _group_differences(name: str, one: Group, other: Group, is_data: bool) -> Iterator[str]:
    """Compare two groups. Outside the posterior and the data, either may have more variables."""
    is_strict = is_data or name == "posterior"
    for label in one.variables | other.variables:
        axes = _axes(one, label), _axes(other, label)
        if None in axes:
            if is_strict:
                yield f"only one of them has {label!r} in {name}"
            continue
        ours, theirs = one.arrays[label], other.arrays[label]
        if axes[0] != axes[1]:
            yield f"{label!r} in {name} has the dimensions {axes[0]} and {axes[1]}"
        elif name == "posterior" and ours.spec.dtype != theirs.spec.dtype:
            yield f"{label!r} is {ours.spec.dtype} in one and {theirs.spec.dtype} in the other"
        elif is_data and not _hold_the_same(ours, theirs):
            yield f"the data in {label!r} differ"
    for dim in one.arrays.keys() & other.arrays.keys() - set(SAMPLE_DIMS):
        is_dim = all(group.dims(dim) == (dim,) for group in (one, other))
        if is_dim and not _labels_agree(one, other, dim):
            yield f"the labels of {dim!r} in {name} differ"


def _axes(group: Group, name: str) -> str | None:
    """Describe a variable's own dimensions as "(row=3, column=2)", or None if it is absent."""
    if name not in group.arrays:
        return None
    sizes = zip(group.dims(name), group.arrays[name].spec.shape, strict=True)
    axes = [f"{dim}={size}" for dim, size in sizes]
    return f"({', '.join(axes[len(SAMPLE_DIMS) :] if group.counts else axes)})"


def _labels_agree(one: Group, other: Group, dim: str) -> bool:
    """Return whether a dimension has the same labels in two groups, in every level."""
    from tracekit.format.coords import decode_coord  # pandas is slow to import.

    def labels(group: Group) -> list["pd.Index"]:
        stored = group.arrays[dim].spec.dims
        return [
            decode_coord(array.read([range(array.spec.shape[0])]), array.spec.attrs)
            for array in group.arrays.values()
            if array.spec.dims == stored and array.spec.role in ("range", "coordinate")
        ]

    ours, theirs = labels(one), labels(other)
    return len(ours) == len(theirs) and all(a.equals(b) for a, b in zip(ours, theirs, strict=True))


def _hold_the_same(one: LazyArray, other: LazyArray) -> bool:
    """Return whether two arrays of data are equal."""
    shape = one.spec.shape
    for part in split_region(whole(shape), tile_of(shape, _COMPARED_AT_ONCE)):
        positions = [range(axis.start, axis.stop) for axis in part.in_array]
        if not same_values(one.read(positions), other.read(positions)):
            return False
    return True


def _lost(parent: Source, joined: Source) -> Iterator[str]:
    """Name the groups and variables of a parent that the joined trace does not have."""
    kept = groups_of(joined)
    for name, group in groups_of(parent).items():
        if name not in kept:
            yield name
            continue
        added = parent.added_variables(parent.groups[name]) or ()
        lacking = [label for label in group.variables if label not in kept[name].arrays]
        yield from (f"{name}/{label}" for label in (*lacking, *added) if not is_prior(name))
    yield from parent.added_groups()


def _identical_chains(parts: Sequence[Source]) -> tuple[int, int] | None:
    """Return two chains of different traces that begin with the same draws, as one seed gives."""
    first_with: dict[bytes, tuple[int, int]] = {}
    chains = itertools.count()
    for number, part in enumerate(parts):
        if part not in _beginnings:
            _beginnings[part] = _beginnings_of(part)
        for beginning, chain in zip(_beginnings[part], chains, strict=False):
            if beginning is not None:
                earlier_part, earlier_chain = first_with.setdefault(beginning, (number, chain))
                if earlier_part != number:
                    return earlier_chain, chain
    return None


def _beginnings_of(source: Source) -> list[bytes | None]:
    """Return each chain's first draw and the one after its first move, if it moves early on."""
    posterior = groups_of(source)["posterior"]
    draws = range(min(_FIRST_DRAWS_COMPARED, *posterior.counts or ()))
    floats = {n: a for n, a in posterior.variables.items() if a.spec.numpy_dtype.kind == "f"}
    chains = range(len(source.chain_numbers))
    for name in sorted(floats) if draws else ():
        shape = floats[name].spec.shape[2:]
        corner = map(range, np.minimum(tile_of(shape, _PARAMETERS_COMPARED), shape).astype(int))
        values = floats[name].read([chains, draws, *corner])
        distinct = [list(dict.fromkeys(draw.tobytes() for draw in chain)) for chain in values]
        if any(len(each) > 1 for each in distinct):  # A deterministic may be constant.
            return [each[0] + each[1] if len(each) > 1 else None for each in distinct]
    return [None] * len(chains)
