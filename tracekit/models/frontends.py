"""Models that are not NumPyro's, each as a `Problem` that the runner can take."""

import sys
from typing import TYPE_CHECKING, Any

from tracekit.models.log_density import LogDensity
from tracekit.samplers.settings import Request

if TYPE_CHECKING:
    from tracekit.models.numpyro import Problem


def is_pymc(model: Any) -> bool:
    core = sys.modules.get("pymc.model.core")  # whoever has such a model has imported it
    return core is not None and isinstance(model, getattr(core, "BaseModel", core.Model))


def problem_for(request: Request, *, sampled: bool = True) -> "Problem":
    if is_pymc(request.model):
        from tracekit.models.pymc import PyMCProblem

        return PyMCProblem(request, sampled=sampled)
    if isinstance(request.model, LogDensity):
        from tracekit.models.density import DensityProblem

        return DensityProblem(request, sampled=sampled)
    from tracekit.models.numpyro import Problem

    return Problem(request, sampled=sampled)


def own_precision(model: Any) -> str | None:
    """A PyMC model is built in one; others take JAX's."""
    return str(sys.modules["pytensor"].config.floatX) if is_pymc(model) else None


def advice_for(model: Any) -> str:
    """What to do when a model cannot be prepared."""
    if is_pymc(model):
        return (
            "If JAX cannot run this model, use PyMC's own samplers: "
            "pm.sample(trace=tracekit.pymc_backend(target))."
        )
    return "Check the model and its arguments."
