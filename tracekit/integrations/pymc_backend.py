"""`tracekit.pymc_backend`, which checks its arguments before it imports PyMC."""

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING

from tracekit.budget import parse_budget
from tracekit.protocol import SinkInfo
from tracekit.registry import choose_sink
from tracekit.target import Location, resolve_target
from tracekit.validation import mapping, require_package, seconds
from tracekit.write.destination import Destination
from tracekit.write.replacing import check_target
from tracekit.write.writer import TraceWriter

if TYPE_CHECKING:
    from tracekit.integrations.pymc_trace import Backend


def pymc_backend(
    target: Location,
    sink: str | SinkInfo | None = None,
    memory_budget: int | str = "64MiB",
    *,
    save_warmup: bool = True,
    attrs: Mapping[str, object] | None = None,
    storage_options: Mapping[str, object] | None = None,
    sink_options: Mapping[str, object] | None = None,
    overwrite: bool = False,
    commit_interval: float = 30.0,
) -> "Backend":
    """Return a backend for `pm.sample(trace=...)`, which stores one run in fixed memory.

    Afterwards, `backend.trace` is the stored `Trace`. PyMC's convergence checks load every free
    variable, so prefer `backend.sample(...)`: it calls `pm.sample` without them, and returns the
    trace.

    Warmup goes to the `warmup_*` groups as it is drawn, unless `save_warmup=False`. Statistics have
    ArviZ's names, and one that several step methods report has an axis for them. With several
    processes, the main one writes, and the others wait if the sink is slow. After Ctrl-C the trace
    is "stopped", with the same draws in every variable. The result then holds the chains that came
    furthest, and `tracekit.open` has them all.
    """
    require_package("pymc", "pymc_backend needs PyMC", extra="pymc")
    where = resolve_target(target, storage_options, sink_options)
    interval, budget = seconds("commit_interval", commit_interval), parse_budget(memory_budget)
    info = choose_sink(where, sink)
    check_target(Destination(info, where, overwrite, interval))

    from tracekit.integrations.pymc_recording import RecordingOptions
    from tracekit.integrations.pymc_trace import Backend

    open_writer = functools.partial(
        TraceWriter,
        where.location,
        sink=info,
        memory_budget=budget,
        storage_options=where.storage_options,
        sink_options=where.sink_options,
        overwrite=overwrite,
        commit_interval=interval,
    )
    return Backend(RecordingOptions(where, open_writer, bool(save_warmup), mapping("attrs", attrs)))
