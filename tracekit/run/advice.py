"""What a new run says of the options that would make it much smaller or faster."""

import re

from tracekit.budget import MIB, format_size
from tracekit.run.prepare import RunPlan

LARGE_TRACE_BYTES = 1024 * MIB
MOSTLY = 0.9

_SLOW_IN_FLOAT64 = re.compile(r"\b(GeForce|RTX|T4|L4|L40S?|A2|A10G?|A16|A40)\b")
"""By NVIDIA's specifications, these cards have a 32nd or a 64th of their speed in float32."""


def advice_on(plan: RunPlan) -> list[str]:
    """Return the advice for a run, which for most is none."""
    return list(filter(None, [_advice_on_deterministics(plan), _advice_on_precision(plan)]))


def _advice_on_deterministics(plan: RunPlan) -> str | None:
    """Mention `deterministics=False` if a large trace is nearly all deterministics."""
    schema, names = plan.schema, set(plan.fit.deterministics)
    stored = [v for v in schema.variables if v.group == "posterior" and v.name in names]
    size = schema.chains * (schema.draws + schema.warmup) * sum(v.nbytes for v in stored)
    is_worth_it = schema.nbytes > LARGE_TRACE_BYTES and size > MOSTLY * schema.nbytes
    if not is_worth_it or not plan.record.get("deterministics", True):
        return None
    return (
        f"Deterministics are {format_size(size)} of that. With deterministics=False "
        f"(--no-deterministics) it would take {format_size(schema.nbytes - size)}, and they would "
        "be computed on read."
    )


def _advice_on_precision(plan: RunPlan) -> str | None:
    """Mention float32 on a card that is slow in float64."""
    device = str(plan.record["device"])
    if plan.record["precision"] != "float64" or not _SLOW_IN_FLOAT64.search(device):
        return None
    return (
        f"The {device} is at least 32 times slower at arithmetic in float64 than in float32. If "
        "the model has much of that, precision='float32' (--precision float32) can gain as much, "
        "and the verdict then says whether its rounding matters."
    )
