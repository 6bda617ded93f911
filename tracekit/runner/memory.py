"""Sharing the budget between the compiled programs, the chains' states and the writer."""

from dataclasses import dataclass

from tracekit.layout.chunks import (
    Arrival,
    WritePlan,
    about_stored_shards,
    plan_writes,
    smallest_budget,
)
from tracekit.runner.programs import Programs
from tracekit.runner.settings import Request
from tracekit.schema import Schema
from tracekit.sizes import budget_too_small, format_size


@dataclass(frozen=True)
class MemoryPlan:
    rounds: list[list[range]]
    """Groups of chains. Those in one round take turns; a round ends before the next begins."""
    writes: WritePlan
    checks: int
    """The budget for testing `until`."""


def plan_memory(
    request: Request, programs: Programs, schema: Schema, stored_shard: int = 0
) -> MemoryPlan:
    """The writer gets what computing leaves, and sizes the blocks that it stores from that."""
    groups = request.settings.chain_groups
    lockstep = len(groups[0])
    arrival = Arrival(active=lockstep, lockstep=lockstep)
    # Besides the new state there is the one before it, and one that is being saved.
    computing = programs.host_bytes() + 2 * programs.state_bytes
    storing = smallest_budget(schema, arrival, stored_shard)
    checks = 0
    if request.until:
        from tracekit.diagnostics.batches import least_budget

        checks = least_budget(schema.chains * schema.draws)
    spare = request.budget - computing - storing - checks
    if spare < 0:
        together = f" of {lockstep} vectorized chains" if lockstep > 1 else ""
        raise budget_too_small(
            request.budget,
            computing + storing + checks,
            f"computing a draw{together} takes {format_size(computing)}, "
            f"and storing it {format_size(storing)}{about_stored_shards(stored_shard)}"
            + (f", and checking for convergence {format_size(checks)}" if checks else ""),
        )
    # Turns change no draw, so unlike the chain method they may depend on the budget.
    resting = (len(groups) - 1) * programs.state_bytes
    if request.settings.chain_method == "interleaved" and resting <= spare // 8:
        rounds, computing = [groups], computing + resting
    else:
        rounds = [[chains] for chains in groups]
    checks += spare // 4 if checks else 0
    writes = plan_writes(schema, request.budget - computing - checks, arrival, stored_shard)
    return MemoryPlan(rounds, writes, checks)
