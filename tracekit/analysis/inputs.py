"""What the analyses take in place of a stored trace and its model: a DataTree, and Bambi's own."""

import tempfile
from pathlib import Path

from tracekit.budget import Budget
from tracekit.models.pymc.bambi_private import centred_intercepts, is_bambi_model, pymc_model_of
from tracekit.trace import Trace, TraceLike, as_trace, view_of
from tracekit.write.convert import convert

_folders: list[tempfile.TemporaryDirectory[str]] = []
"""Each is removed when Python exits, as lazy arrays may read it until then."""


def trace_and_model(given: TraceLike, model: object) -> tuple[Trace, object]:
    """Return a trace and a model whose latent sites are the same.

    Bambi's `fit` moves each intercept and drops the offsets of group effects, so those are computed
    again. Whether that gives the stored `lp` is checked when the model is matched to the trace.
    """
    trace = as_trace(given)
    view = view_of(trace)
    is_its_result = view.fit is None and view.own_attrs.get("modeling_interface") == "bambi"
    if not is_bambi_model(model) or not is_its_result:
        return trace, model
    from tracekit.models.pymc.bambi import SampledValues

    pymc_model = pymc_model_of(model)
    values = SampledValues(pymc_model, list(centred_intercepts(model.backend)), trace.posterior)
    return trace.derive(values) if values.names else trace, values.model_of(pymc_model)


def with_a_store(trace: Trace, budget: Budget, progress: bool) -> Trace:
    """Return a trace to which a group can be added. For a DataTree that is a temporary copy."""
    if not view_of(trace).source.stores[0].is_in_memory:
        return trace
    _folders.append(folder := tempfile.TemporaryDirectory(prefix="tracekit-"))
    target = Path(folder.name, "trace.zarr")
    return convert(trace, target, memory_budget=budget.total, progress=progress)
