"""`tracekit.pymc_backend`."""

import importlib.util
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tracekit.budget import parse_budget
from tracekit.errors import TracekitError
from tracekit.protocol import SinkInfo
from tracekit.registry import choose_sink
from tracekit.target import Location, resolve_target
from tracekit.validation import mapping, seconds
from tracekit.write.destination import Destination, check_destination

if TYPE_CHECKING:
    from tracekit.integrations.pymc_trace import Backend


def pymc_backend(
    target: Location,
    sink: str | SinkInfo | None = None,
    memory_budget: int | str = "64MiB",
    *,
    save_warmup: bool = True,
    attrs: Mapping[str, Any] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    sink_options: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    commit_interval: float = 30.0,
) -> "Backend":
    """What `pm.sample(trace=...)` takes, to store one run at `target` in fixed memory.

    PyMC's convergence checks load every free variable. `backend.sample(...)` is `pm.sample`
    without them, and returns the lazy `Trace`.
    """
    if importlib.util.find_spec("pymc") is None:
        raise TracekitError(
            "pymc_backend needs PyMC. Install that, or this project's [pymc] extra."
        )
    where = resolve_target(target, storage_options, sink_options)
    interval, budget = seconds("commit_interval", commit_interval), parse_budget(memory_budget)
    destination = Destination(choose_sink(where, sink), where, overwrite, interval)
    check_destination(destination)

    from tracekit.integrations.pymc_recording import Order
    from tracekit.integrations.pymc_trace import Backend

    return Backend(Order(destination, budget, bool(save_warmup), mapping("attrs", attrs)))
