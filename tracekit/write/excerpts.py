"""Parts of a trace for `convert` to copy: some of its chains, or what is still sound."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from tracekit.budget import Budget
from tracekit.errors import warn
from tracekit.format.arrays import STATE_GROUP, ArraySpec, Layout, Region, shard_regions
from tracekit.format.manifest import Manifest
from tracekit.read.source import Positions, Source
from tracekit.schema import WARMUP_PREFIX
from tracekit.validation import listing
from tracekit.write.verify import Fault, find_faults

if TYPE_CHECKING:
    import xarray as xr


@dataclasses.dataclass(frozen=True)
class Excerpt:
    """A manifest that describes all or part of `source`, and the source's number for each chain."""

    source: Source
    manifest: Manifest
    chains: tuple[int, ...]

    @functools.cached_property
    def has_all_chains(self) -> bool:
        """Whether the excerpt has every chain of the source, in the same order."""
        return self.chains == tuple(range(len(self.source.manifest.counts["posterior"])))

    def read(self, array: ArraySpec, region: Region) -> np.ndarray:
        """Read a region of one of the excerpt's arrays."""
        spans: list[Positions] = [range(axis.start, axis.stop) for axis in region]
        if self.has_all_chains or not _follows_chains(self.manifest, array):
            # A sink reads within one shard, but another library's store reads any region.
            if self.source.is_foreign or len(list(shard_regions(array, region))) == 1:
                return self.source.read_region(array, region)
            return self.source.read(array, spans)
        stored = next(a for a in self.source.manifest.layout.arrays if a.path == array.path)
        chains = np.array(self.chains[region[0]], "int64")
        return chains if stored.role == "range" else self.source.read(stored, [chains, *spans[1:]])

    def of_added(self, group: str, variables: "xr.Dataset") -> "xr.Dataset":
        """Select the excerpt's part of variables that another program added to a group."""
        from tracekit.read.additions import follows_chains  # xarray is slow to import.

        if not self.has_all_chains and follows_chains(self.source, group, variables):
            variables = variables.isel(chain=list(self.chains))
        if group in self.manifest.counts and "draw" in variables.dims:
            stored, kept = variables.sizes["draw"], min(self.manifest.counts[group])
            if stored < kept:  # These chains ran ahead of the others.
                return variables.rename_dims(draw=f"draw_{stored}")
            return variables.isel(draw=slice(kept))
        return variables


def chosen_chains(source: Source, chains: tuple[int, ...]) -> Excerpt:
    """Return an excerpt of these chains, in this order. They keep their labels."""
    excerpt = Excerpt(source, manifest := source.manifest, chains)
    if excerpt.has_all_chains:
        return excerpt

    def narrowed(array: ArraySpec) -> ArraySpec:
        if not _follows_chains(manifest, array):
            return array
        role = "coordinate" if array.role == "range" else array.role
        return dataclasses.replace(array, shape=(len(chains), *array.shape[1:]), role=role)

    changed = dataclasses.replace(
        manifest,
        layout=Layout(tuple(map(narrowed, manifest.layout.arrays)), manifest.layout.attrs),
        counts={group: tuple(row[c] for c in chains) for group, row in manifest.counts.items()},
        run={**manifest.run, "chains": len(chains)} if manifest.run else {},
    )
    return Excerpt(source, _without_checkpoint(changed), chains)


def sound_part(excerpt: Excerpt, budget: Budget, progress: bool) -> Excerpt:
    """Read everything, and leave out what is damaged, with a warning that says what that is.

    A chain ends before its first damaged draw, as a chain with a gap is no Markov chain.
    """
    manifest, target = excerpt.manifest, excerpt.source.target
    faults = list(find_faults(excerpt.source, budget, progress))
    counts = _sound_counts(excerpt, faults)
    lost = {f.array.path: f.array for f in faults if f.array.role in ("constant", "coordinate")}
    arrays = []
    for array in manifest.layout.arrays:
        if array.path not in lost:
            arrays.append(array)
        elif array.dims == (array.name,):  # A dimension without its labels is numbered from 0.
            arrays.append(dataclasses.replace(array, role="range", dtype="int64", attrs={}))
    sound = dataclasses.replace(
        manifest, counts=counts, layout=Layout(tuple(arrays), manifest.layout.attrs)
    )
    losses = [
        f"{group} keeps {list(row)} of {list(manifest.counts[group])} draws by chain"
        for group, row in counts.items()
        if row != manifest.counts[group]
    ]
    if lost:
        losses.append(f"the data or labels in {listing(lost)} are left out")
    cut_short = any(counts[a.group] != manifest.counts[a.group] for a in manifest.sampled_arrays())
    if any(manifest.checkpoint) and (cut_short or any(f.array.role == "state" for f in faults)):
        sound = _without_checkpoint(sound)
        losses.append("it has no checkpoint, so it cannot be resumed")
    if cut_short:
        sound = dataclasses.replace(sound, status="stopped", progress={"reason": "damage"})
    if losses:
        warn(f"{target} is damaged. In the copy, {'; '.join(losses)}.")
    return dataclasses.replace(excerpt, manifest=sound)


def _sound_counts(excerpt: Excerpt, faults: list[Fault]) -> Mapping[str, tuple[int, ...]]:
    """Return each group's counts, cut before the first damaged draw of each chain.

    The groups that a sampler writes together are cut together, and derived ones follow them.
    """
    manifest = excerpt.manifest
    sampled = {array.group for array in manifest.sampled_arrays()}
    counts = {group: list(row) for group, row in manifest.counts.items()}
    for array, region, _ in (fault for fault in faults if fault.array.role == "draws"):
        affected = [array.group]
        if array.group in sampled:
            in_warmup = array.group.startswith(WARMUP_PREFIX)
            affected = [g for g in counts if g.startswith(WARMUP_PREFIX) == in_warmup]
        for place, chain in enumerate(excerpt.chains):
            if region[0].start <= chain < region[0].stop:
                for group in affected:
                    counts[group][place] = min(counts[group][place], region[1].start)
    return {group: tuple(row) for group, row in counts.items()}


def _without_checkpoint(manifest: Manifest) -> Manifest:
    """Return the manifest without its saved states, and the progress that goes with them."""
    arrays = tuple(array for array in manifest.layout.arrays if array.group != STATE_GROUP)
    return dataclasses.replace(
        manifest,
        layout=Layout(arrays, manifest.layout.attrs),
        checkpoint=() if any(manifest.checkpoint) else manifest.checkpoint,
        progress={key: value for key, value in manifest.progress.items() if key == "reason"},
    )


def _follows_chains(manifest: Manifest, array: ArraySpec) -> bool:
    """Return whether an array's first axis is the posterior's chains."""
    return array.group in manifest.counts and array.dims[:1] == ("chain",)
