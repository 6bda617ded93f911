"""Sharing the budget between the threads that compute, the chains' states and the writer."""

from dataclasses import dataclass
from typing import Any

from tracekit.budget import budget_too_small, format_size
from tracekit.format.chunks import (
    WritePattern,
    WritePlan,
    about_stored_shards,
    draw_bytes,
    plan_writes,
    smallest_budget,
)
from tracekit.machine import cores
from tracekit.samplers.settings import Request
from tracekit.schema import Schema


@dataclass(frozen=True)
class MemoryPlan:
    """None of it changes a draw, so unlike the chain method it may depend on the budget."""

    workers: list[Any]
    """The device of each thread that runs chains."""
    overlap: bool
    """Whether each worker stores one stride, on a second thread, while it computes the next."""
    rounds: list[list[range]]
    """Groups of chains. Those in one round take turns; a round ends before the next begins."""
    writes: WritePlan
    checks: int
    """The budget for testing `until`."""


def plan_memory(
    request: Request,
    schema: Schema,
    devices: list[Any],
    computing: int,
    state_bytes: int,
    stored_shard: int,
) -> MemoryPlan:
    """`computing` is what one worker needs. The writer gets what the workers leave."""
    settings = request.settings
    groups, on_cpu = settings.chain_groups, devices[0].platform == "cpu"
    lockstep = len(groups[0])
    computing += 0 if on_cpu else 2 * state_bytes  # the host's copies, while one is saved
    storing = smallest_budget(schema, WritePattern(lockstep, lockstep), stored_shard)
    checks = 0
    if request.until:
        from tracekit.diagnostics.batches import smallest_batch_budget

        checks = smallest_batch_budget(schema.chains * schema.draws)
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
    wanted = max(len(devices), cores() * (on_cpu and not settings.vectorized))
    wanted = 1 if settings.chain_method == "sequential" else min(wanted, len(groups))
    # The allocator keeps what each thread frees, which doubles a further one's cost.
    each = 2 * computing + lockstep * draw_bytes(schema)
    count = min(wanted, 1 + spare // 2 // each)
    left = spare - (count - 1) * each
    left -= min(2 * computing * on_cpu, left // 2)  # and XLA's own threads keep as much again
    overlap = (not on_cpu or 2 * count <= cores()) and count * computing <= left // 4
    left -= overlap * count * computing
    resting = (len(groups) - count) * state_bytes
    if settings.chain_method != "sequential" and resting <= left // 8:
        rounds, left = [groups], left - resting
    else:
        rounds = [groups[first : first + count] for first in range(0, len(groups), count)]
    more = left // 4 if checks else 0
    budget = storing + (count - 1) * lockstep * draw_bytes(schema) + left - more
    writes = plan_writes(schema, budget, WritePattern(count * lockstep, lockstep), stored_shard)
    workers = [devices[i % len(devices)] for i in range(count)]
    return MemoryPlan(workers, overlap, rounds, writes, checks + more)
