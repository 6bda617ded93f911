"""A trace in the form that `pm.sample` returns, with its draws still on disk."""

import pymc as pm
import xarray as xr

from tracekit.integrations.pymc_arguments import SampleCall
from tracekit.trace import Trace


def as_pymc_result(trace: Trace, call: SampleCall, seconds: float) -> object:
    """Return a lazy `DataTree` for PyMC 6, or a lazy `InferenceData` for PyMC 5."""
    groups = {name: node.to_dataset() for name, node in trace.to_datatree().children.items()}
    for name, dataset in groups.items():
        renamed = {new: old for old, new in call.renamed.items() if new in dataset}
        groups[name] = dataset.drop_vars(renamed.values(), errors="ignore").rename_vars(renamed)
    if call.log_likelihood:
        groups["log_likelihood"] = groups["log_likelihood"][call.log_likelihood]
    # Libraries read these, and keep the attributes of the root for what they need to load a model.
    attrs = {
        "inference_library_version": pm.__version__,
        "sampling_time": seconds,
        "tuning_steps": trace.settings["warmup"],
    }
    groups = {name: dataset.assign_attrs(attrs) for name, dataset in groups.items()}
    if not pm.__version__.startswith("5."):
        return xr.DataTree.from_dict(groups)
    import arviz

    return arviz.InferenceData(**groups)
