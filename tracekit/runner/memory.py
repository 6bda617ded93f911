"""Sharing the budget between the compiled programs and the writer."""

from tracekit.layout.chunks import Arrival, WritePlan, plan_writes, smallest_budget
from tracekit.schema import Schema
from tracekit.sizes import budget_too_small, format_size


def plan_memory(schema: Schema, budget: int, computing: int, lockstep: int) -> WritePlan:
    """The writer gets what computing leaves, and sizes the blocks that it stores from that."""
    arrival = Arrival(active=lockstep, lockstep=lockstep)
    storing = smallest_budget(schema, arrival)
    if computing + storing > budget:
        together = f" of {lockstep} vectorized chains" if lockstep > 1 else ""
        raise budget_too_small(
            budget,
            computing + storing,
            f"computing a draw{together} takes {format_size(computing)}, "
            f"and storing it {format_size(storing)}",
        )
    return plan_writes(schema, budget - computing, arrival)
