"""`tracekit.verify`."""

from collections.abc import Mapping
from typing import Any

from tracekit.errors import FormatError
from tracekit.layout.regions import committed_bytes, committed_regions, region_bytes
from tracekit.meter import meter
from tracekit.opening import open
from tracekit.protocol import SinkInfo
from tracekit.sizes import parse_budget
from tracekit.target import Location
from tracekit.trace.trace import Trace
from tracekit.transfer.walk import checkpoint_pieces, plan_walk

_MOST_FAULTS = 10


def verify(
    target: Location,
    sink: str | SinkInfo | None = None,
    storage_options: Mapping[str, Any] | None = None,
    *,
    memory_budget: int | str = "256MiB",
    progress: bool = True,
) -> Trace:
    """Read all that is committed, and return the trace. Damage raises `FormatError`."""
    budget = parse_budget(memory_budget)
    faults: list[str] = []
    with open(target, sink, storage_options) as trace:
        source, manifest = trace._source, trace._source.manifest
        units = plan_walk(source, budget).units
        try:
            for _piece in checkpoint_pieces(source):
                pass
        except FormatError as fault:
            faults += [] if source.has_moved_on() else [str(fault)]
        with meter("Verifying", committed_bytes(manifest), progress, also_if_quick=True) as advance:
            for array, unit in zip(manifest.layout.arrays, units, strict=True):
                for region in committed_regions(manifest, unit):
                    if len(faults) == _MOST_FAULTS:
                        break
                    try:
                        source.read_region(array, region)
                    except FormatError as fault:
                        faults.append(str(fault))
                    advance(region_bytes(array, region))
        source.check_unchanged()
    if faults:
        more = "\nThere may be more." if len(faults) == _MOST_FAULTS else ""
        raise FormatError("\n".join(faults) + more)
    return trace
