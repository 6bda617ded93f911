"""`tracekit.verify`: reading a whole trace to find damage."""

import contextlib
import itertools
from collections.abc import Generator, Mapping
from typing import NamedTuple

from tracekit.budget import Budget
from tracekit.errors import DAMAGE_ADVICE, FormatError, warn
from tracekit.format.arrays import ArraySpec, Region, whole
from tracekit.format.checkpoint import state_array
from tracekit.format.regions import committed_bytes, committed_regions, region_bytes
from tracekit.progress import byte_progress
from tracekit.protocol import SinkInfo, checked_by_tracekit
from tracekit.read.source import Source, StoredSource
from tracekit.trace import Trace, TraceLike, open, view_of
from tracekit.waiting import preserve_interrupts
from tracekit.write.walk import checkpoint_pieces, plan_walk

_MAX_FAULTS_SHOWN = 10


class Fault(NamedTuple):
    """A committed region that cannot be read."""

    array: ArraySpec
    region: Region
    message: str


@preserve_interrupts()
def verify(
    target: TraceLike,
    sink: str | SinkInfo | None = None,
    storage_options: Mapping[str, object] | None = None,
    *,
    memory_budget: int | str = "256MiB",
    progress: bool = True,
) -> Trace:
    """Read all that is committed, and return the trace. Damage raises a `FormatError`.

    Given a view, it reads the whole of each trace behind the view. For a trace without tracekit's
    checksums, a warning says what could not be checked.
    """
    budget = Budget.parse(memory_budget)
    with target if isinstance(target, Trace) else open(target, sink, storage_options) as trace:
        for store in view_of(trace).source.stores:
            with checked_by_tracekit(False):  # Other readers rely on the sink's own checksums.
                _require_sound(store, budget, progress)
            if store.manifest.checksums is None:
                warn(_what_was_not_checked(store))
    return trace


def _what_was_not_checked(store: StoredSource) -> str:
    """Say what reading cannot show of a trace that has none of tracekit's checksums."""
    why = "is in format 1, which has none of tracekit's checksums"
    remedy = "It gains them when it is next written to, and so does a copy made with convert."
    if store.is_foreign:
        why, remedy = "is another library's", "A copy made with convert has checksums."
    unchecked = "changed bytes"
    if store.info.detects_damage:
        unchecked = "changed labels or settings, or a shard that was swapped for another whole one"
    return (
        f"{store.target} {why}. All of it can be read, but it could not be checked for "
        f"{unchecked}. {remedy}"
    )


def _require_sound(source: Source, budget: Budget, progress: bool) -> None:
    """Read all that is committed, and raise a `FormatError` that lists the first faults."""
    with contextlib.closing(find_faults(source, budget, progress)) as faults:
        lines = [fault.message for fault in itertools.islice(faults, _MAX_FAULTS_SHOWN)]
    if len(lines) == _MAX_FAULTS_SHOWN:
        lines.append("There may be more.")
    if lines:
        raise FormatError("\n".join([*lines, DAMAGE_ADVICE]))


def find_faults(source: Source, budget: Budget, progress: bool) -> Generator[Fault, None, None]:
    """Read all that is committed, and yield each part that cannot be read."""
    manifest, total = source.manifest, committed_bytes(source.manifest)
    units = plan_walk(source, manifest.layout, budget).units
    try:
        for _piece in checkpoint_pieces(source):
            pass
    except FormatError as error:
        if not source.has_newer_commit() and (array := state_array(manifest.layout)):
            yield _fault(array, whole(array.shape), error)
    with byte_progress("Verifying", total, progress, also_if_quick=True) as advance:
        for array, unit in zip(manifest.layout.arrays, units, strict=True):
            for region in committed_regions(manifest, unit):
                try:
                    source.read_region(array, region)
                except FormatError as error:
                    # A store that was replaced, or is out of reach, is not damaged.
                    source.check_unchanged(array.group)
                    yield _fault(array, region, error)
                advance(region_bytes(array, region))
    source.check_unchanged(*manifest.layout.groups)


def _fault(array: ArraySpec, region: Region, error: FormatError) -> Fault:
    """Describe a failed read, leaving the advice to be given once for all faults."""
    return Fault(array, region, str(error).removesuffix(DAMAGE_ADVICE).strip())
