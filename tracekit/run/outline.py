"""What is known of a run once its model is prepared. Unlike compiled programs, it can travel."""

from dataclasses import dataclass
from typing import Any

from tracekit.format.chunks import WritePlan
from tracekit.samplers.settings import Settings
from tracekit.schema import Schema


@dataclass(frozen=True)
class Outline:
    settings: Settings
    schema: Schema
    record: dict[str, Any]
    fingerprint: dict[str, Any]
    probes: list[Any]
    writes: WritePlan
    checks: int
    """The budget for testing `until`."""
    state_bytes: int
    """The most that one entry of a checkpoint takes."""
    depth_limits: tuple[int, int] | None
    devices: int
    threads: int
    """How many groups of chains one process advances at a time."""
