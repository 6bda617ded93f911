"""What is still sound of a damaged trace."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

from tracekit.budget import Budget
from tracekit.errors import FormatError, ManifestError, warn
from tracekit.format.arrays import Layout, split_region
from tracekit.format.checkpoint import state_array
from tracekit.format.manifest import Manifest
from tracekit.format.schema import WARMUP_PREFIX
from tracekit.protocol import SinkInfo
from tracekit.read.checked import SalvagingReader
from tracekit.read.opening import open_targets, resolve_targets
from tracekit.read.source import Source, StoredSource
from tracekit.target import Location, Target
from tracekit.trace import Trace
from tracekit.validation import listing, plural
from tracekit.write.copying import Excerpt
from tracekit.write.verify import Fault, find_faults

_MAX_CHAINS_SHOWN = 16


class SalvagedSource(StoredSource):
    """A stored trace that is read in spite of damage to its manifest or its table of checksums."""

    reader_class = SalvagingReader

    def _stored_manifest(self) -> Manifest | None:
        try:
            return super()._stored_manifest()
        except ManifestError as error:
            if self.manifest not in error.copies:
                raise
            return self.manifest


def open_to_salvage(
    location: Location | Sequence[Location], options: Mapping[str, object] | None, budget: Budget
) -> Trace:
    """Open a trace, if need be by the copy of its manifest that best fits what is stored."""

    def opener(info: SinkInfo, target: Target) -> StoredSource:
        try:
            return StoredSource(info, target)
        except ManifestError as error:
            if not error.copies:
                raise
            sources = [SalvagedSource(info, target, copy) for copy in error.copies]
        warn(f"The manifest of {target} is damaged, so the salvage goes by a copy of it.")
        if len(sources) > 1:
            sources.sort(key=lambda source: sum(1 for _ in find_faults(source, budget, False)))
        return sources[0]

    return Trace(open_targets(resolve_targets(location, options), None, opener))


def sound_part(excerpt: Excerpt, budget: Budget, progress: bool) -> Excerpt:
    """Read everything, and leave out what is damaged, with a warning that says what that is.

    A chain ends before its first damaged draw, as a chain with a gap is no Markov chain.
    """
    manifest, target = excerpt.manifest, excerpt.source.target
    source = excerpt.source
    if type(source) is StoredSource:
        source = SalvagedSource(source.info, source.target, source.manifest)
    found = find_faults(source, budget, progress)
    faults = [chunk for fault in found for chunk in _damaged_chunks(source, fault)]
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
        f"{group} keeps {_describe_counts(row, manifest.counts[group])}"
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
    return Excerpt(source, sound, may_leave_out=True)


def _damaged_chunks(source: Source, fault: Fault) -> Iterator[Fault]:
    """Narrow a fault in draws down to the chunks that cannot be read."""
    if fault.array.role != "draws":
        yield fault
        return
    for chunk in split_region(fault.region, fault.array.chunks):
        try:
            source.read_region(fault.array, chunk.in_array)
        except FormatError:
            yield fault._replace(region=chunk.in_array)


def _describe_counts(kept: Sequence[int], before: Sequence[int]) -> str:
    """Say how many draws are left: in each chain, or for many chains in all."""
    if len(kept) <= _MAX_CHAINS_SHOWN:
        return f"{list(kept)} of {list(before)} draws by chain"
    cut = [now for now, was in zip(kept, before, strict=True) if now < was]
    return (
        f"{sum(kept):,} of {sum(before):,} draws, with {plural(len(cut), 'chain')} cut to "
        f"{min(cut):,} or more"
    )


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
    slots = state_array(manifest.layout)
    arrays = tuple(array for array in manifest.layout.arrays if array != slots)
    return dataclasses.replace(
        manifest,
        layout=Layout(arrays, manifest.layout.attrs),
        checkpoint=() if any(manifest.checkpoint) else manifest.checkpoint,
        progress={key: value for key, value in manifest.progress.items() if key == "reason"},
    )
