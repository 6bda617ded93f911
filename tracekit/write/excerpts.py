"""What `convert` copies of a trace: all that it shows, or what is still sound."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from tracekit.budget import Budget
from tracekit.errors import warn
from tracekit.format.arrays import STATE_GROUP, ArraySpec, Layout, Region, shard_regions
from tracekit.format.manifest import Manifest
from tracekit.read.source import Source
from tracekit.schema import WARMUP_PREFIX
from tracekit.validation import listing
from tracekit.write.verify import Fault, find_faults

if TYPE_CHECKING:
    import xarray as xr


@dataclasses.dataclass(frozen=True)
class Excerpt:
    """A manifest that describes all or part of `source`."""

    source: Source
    manifest: Manifest

    def read(self, array: ArraySpec, region: Region) -> np.ndarray:
        """Read a region of one of the excerpt's arrays."""
        # A sink reads within one shard, but another library's store reads any region.
        if self.source.is_foreign or len(list(shard_regions(array, region))) == 1:
            return self.source.read_region(array, region)
        return self.source.read(array, [range(axis.start, axis.stop) for axis in region])

    def of_added(self, group: str, variables: "xr.Dataset") -> "xr.Dataset":
        """Select the excerpt's part of variables that another program added to a group."""
        if group in self.manifest.counts and "draw" in variables.dims:
            stored, kept = variables.sizes["draw"], min(self.manifest.counts[group])
            if stored < kept:  # These chains ran ahead of the others.
                return variables.rename_dims(draw=f"draw_{stored}")
            return variables.isel(draw=slice(kept))
        return variables


def all_of(source: Source) -> Excerpt:
    """Return an excerpt of everything. If a view has changed the chains, its settings say so."""
    manifest, origins = source.manifest, source.chain_origins
    if manifest.run and origins != source.stores[0].chain_origins:
        run = {**manifest.run, "chains": len(origins), "superchains": len(origins)}
        manifest = dataclasses.replace(manifest, run=run)
    return Excerpt(source, manifest)


def sound_part(excerpt: Excerpt, budget: Budget, progress: bool) -> Excerpt:
    """Read everything, and leave out what is damaged, with a warning that says what that is.

    A chain ends before its first damaged draw, as a chain with a gap is no Markov chain.
    """
    manifest, target = excerpt.manifest, excerpt.source.target
    faults = list(find_faults(excerpt.source, budget, progress))
    counts = _sound_counts(manifest, faults)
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


def _sound_counts(manifest: Manifest, faults: list[Fault]) -> Mapping[str, tuple[int, ...]]:
    """Return each group's counts, cut before the first damaged draw of each chain.

    The groups that a sampler writes together are cut together, and derived ones follow them.
    """
    sampled = {array.group for array in manifest.sampled_arrays()}
    counts = {group: list(row) for group, row in manifest.counts.items()}
    for array, region, _ in (fault for fault in faults if fault.array.role == "draws"):
        affected = [array.group]
        if array.group in sampled:
            in_warmup = array.group.startswith(WARMUP_PREFIX)
            affected = [g for g in counts if g.startswith(WARMUP_PREFIX) == in_warmup]
        for chain in range(region[0].start, region[0].stop):
            for group in affected:
                counts[group][chain] = min(counts[group][chain], region[1].start)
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
