"""Sharing the budget between the compiled programs and the writer."""

from dataclasses import dataclass
from typing import Any

from tracekit.layout.chunks import Arrival, WritePlan, draw_bytes, plan_writes, smallest_budget
from tracekit.runner.programs import Programs, working_bytes
from tracekit.schema import Schema
from tracekit.sizes import MIB, budget_too_small, format_size

_LARGEST_BLOCK = 4 * MIB  # more is no faster


@dataclass(frozen=True)
class MemoryPlan:
    block: int
    """How many draws are constrained and copied to the host at a time."""
    record: Any
    """The program that does so, compiled for that block."""
    writes: WritePlan


def plan_memory(
    programs: Programs, schema: Schema, budget: int, lockstep: int, *, on_cpu: bool
) -> MemoryPlan:
    arrival = Arrival(active=lockstep, lockstep=lockstep)
    names = [variable.name for variable in schema.variables if variable.group == "posterior"]
    step = max(lockstep * draw_bytes(schema), 1)
    preferred = min(min(budget // 16, _LARGEST_BLOCK) // step, programs.capacity)
    for block in dict.fromkeys([max(preferred, 1), 1]):
        record = programs.compile_record(names, block)
        # An accelerator keeps its working memory to itself; the host sees a copy of each block.
        computing = programs.advance_bytes() + working_bytes(record) if on_cpu else block * step
        needed = computing + smallest_budget(schema, arrival)
        if needed <= budget:
            return MemoryPlan(block, record, plan_writes(schema, budget - computing, arrival))
    together = f" for {lockstep} vectorized chains" if lockstep > 1 else ""
    raise budget_too_small(
        budget,
        needed,
        f"computing a draw{together} takes {format_size(computing)}, "
        f"and storing it {format_size(needed - computing)}",
    )
