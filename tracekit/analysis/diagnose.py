"""Computing the verdict on any trace."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tracekit.analysis.context import analysis_context, map_parameters
from tracekit.budget import Budget
from tracekit.format.verdict import Verdict
from tracekit.trace import TraceLike, as_view
from tracekit.waiting import preserve_interrupts

if TYPE_CHECKING:
    from distributed import Client


@preserve_interrupts()
def diagnose(
    trace: TraceLike,
    var_names: str | Sequence[str] | None = None,
    *,
    deterministics: bool = False,
    memory_budget: int | str = "256MiB",
    progress: bool = True,
    client: "Client | None" = None,
) -> Verdict:
    """Say whether a trace's draws can be trusted and, if not, where in the model to look.

    It reads the draws, where `trace.verdict` returns what was stored when the run ended. By default
    the two are equal: both cover the sampler's statistics, the log density and every stored latent.
    If no latent is stored, or another library made the trace, they cover every variable.

    Args:
        trace: A trace, a view or a location. It may be unfinished.
        var_names: The variables to examine instead. "~name" leaves one out.
        deterministics: Examine every variable of the posterior, and not only the latents.
    """
    from tracekit.diagnostics.evidence import Evidence
    from tracekit.diagnostics.verdict import can_be_scored, conclude, judged_variables

    view, budget = as_view(trace), Budget.parse(memory_budget)
    if var_names is None and not deterministics:
        evidence = Evidence(view, judged_variables(view))
    else:
        evidence = Evidence(view, view.real_variables("posterior", var_names))
    with analysis_context(view, budget, progress, client) as context:
        if can_be_scored(evidence) and evidence.variables:
            for batch in map_parameters(evidence.variables, evidence.scorer, context, "Diagnosing"):
                evidence.add(*batch)
        return context.executor.run(lambda _: conclude(evidence, (), budget))
