"""Sharing the budget between the threads that compute, the chains' states and the writer."""

import math
from dataclasses import dataclass

from tracekit.budget import MIB, Budget
from tracekit.errors import warn
from tracekit.format.chunks import (
    WritePattern,
    WritePlan,
    about_stored_shards,
    draw_bytes,
    plan_writes,
    smallest_budget,
)
from tracekit.format.schema import Schema
from tracekit.machine import cores
from tracekit.samplers.interface import MemoryNeeds
from tracekit.samplers.settings import Settings

DEFAULT_BUDGET = 256 * MIB

# The allocator keeps what each thread frees, so a further thread costs twice what it uses.
ALLOCATOR_FACTOR = 2
# On a CPU, the device's own threads keep as much again.
CPU_DEVICE_FACTOR = 2
# Saving a state from an accelerator copies it to the host, and encodes that copy.
SAVED_STATE_COPIES = 2

# Each extra may take at most this fraction of what is still free. The writer gets the rest.
SHARE_FOR_FLOOR = 1 / 2
SHARE_FOR_THREADS = 1 / 2
SHARE_FOR_CPU_DEVICE = 1 / 2
SHARE_FOR_OVERLAP = 1 / 4
SHARE_FOR_RESTING_STATES = 1 / 8
SHARE_FOR_UNTIL = 1 / 4


@dataclass(frozen=True)
class MemoryPlan:
    """How a run uses its budget. None of this changes a draw."""

    devices: list[int]
    """The device of each thread that advances chains."""
    overlap: bool
    """Whether each such thread has a second, which appends a block while the next is computed."""
    rounds: list[list[range]]
    """The batches of chains. Those in one round take turns, and a round ends before the next."""
    writes: WritePlan
    until_bytes: int
    """The memory for checking the targets of `until`."""


def plan_memory(
    budget: Budget,
    settings: Settings,
    schema: Schema,
    needs: MemoryNeeds,
    *,
    stored_shard: int,
    has_until: bool,
) -> MemoryPlan:
    """Plan a run, or raise `BudgetError`. `stored_shard` is a resumed trace's largest shard."""
    batches = settings.batches
    size = len(batches[0])
    computing = needs.thread_bytes + (0 if needs.on_cpu else SAVED_STATE_COPIES * needs.state_bytes)
    storing = smallest_budget(schema, WritePattern(size, size), stored_shard)
    together = f" of {size} vectorized chains" if size > 1 else ""
    in_floor = min(needs.floor_bytes, computing)  # It counts only as far as the budget has room.
    budget = budget.reserve(computing - in_floor, f"computing a draw{together}")
    budget = budget.reserve(storing, "storing it")
    checking = 0
    if has_until:
        from tracekit.diagnostics.batches import smallest_batch_budget

        checking = smallest_batch_budget(schema.chains * schema.draws)
        budget = budget.reserve(checking, "checking for convergence")
    budget.check(about_stored_shards(stored_shard))
    budget = budget.reserve(min(in_floor, int(SHARE_FOR_FLOOR * budget.free)))

    batch_draw = size * draw_bytes(schema)
    per_thread = ALLOCATOR_FACTOR * computing + batch_draw
    useful, spent = _useful_threads(settings, needs), budget.total - budget.free
    threads, budget = budget.grow(1, per_thread, share=SHARE_FOR_THREADS, most=useful)
    # On a CPU, whoever has lowered the budget has chosen memory over speed.
    if threads < useful and (not needs.on_cpu or budget.total >= DEFAULT_BUDGET):
        further = (useful - 1) * per_thread
        overlapping = 0 if needs.on_cpu else useful * computing / SHARE_FOR_OVERLAP
        wanted = max(further / SHARE_FOR_THREADS, further + overlapping)
        enough = math.ceil((spent + wanted + in_floor) / MIB)
        warn(
            f"The memory budget has room for the draws of only {threads} of {useful} "
            f"{'cores' if needs.on_cpu else 'devices'}, so the others stay idle. "
            f"memory_budget='{enough}MiB' would keep all of them busy."
        )
    if needs.on_cpu:
        kept = CPU_DEVICE_FACTOR * computing
        _, budget = budget.grow(0, 1, share=SHARE_FOR_CPU_DEVICE, most=kept)

    has_spare_cores = not needs.on_cpu or 2 * threads <= cores()
    overlap = has_spare_cores and threads * computing <= SHARE_FOR_OVERLAP * budget.free
    if overlap:
        budget = budget.reserve(threads * computing)

    resting = (len(batches) - threads) * needs.state_bytes
    if settings.chain_method != "sequential" and resting <= SHARE_FOR_RESTING_STATES * budget.free:
        rounds, budget = [batches], budget.reserve(resting)
    else:
        rounds = [batches[first : first + threads] for first in range(0, len(batches), threads)]

    if has_until:
        checking, budget = budget.grow(checking, 1, share=SHARE_FOR_UNTIL)
    writing = storing + (threads - 1) * batch_draw + budget.free
    return MemoryPlan(
        devices=[thread % needs.devices for thread in range(threads)],
        overlap=overlap,
        rounds=rounds,
        writes=plan_writes(schema, writing, WritePattern(threads * size, size), stored_shard),
        until_bytes=checking,
    )


def _useful_threads(settings: Settings, needs: MemoryNeeds) -> int:
    """Return how many threads could be kept busy if memory were no limit."""
    if settings.chain_method == "sequential":
        return 1
    places = needs.devices
    if needs.on_cpu and not settings.vectorized:
        places = max(places, cores())
    return min(places, len(settings.batches))
