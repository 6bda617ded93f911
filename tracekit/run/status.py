"""How far a run has come, as a table of its chains and in words."""

import math
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from tracekit.budget import format_size
from tracekit.errors import Failure
from tracekit.format.incoming import describe_wait
from tracekit.format.run_record import ChainProgress, decode_progress
from tracekit.progress import Alert, Column, Row, Status, format_duration, time_left
from tracekit.samplers.settings import Settings
from tracekit.validation import plural
from tracekit.write.queue import WriteQueue

MAX_ROWS = 8


@dataclass
class ChainTable:
    """Where each chain is, in a run of `warmup` and then `draws` iterations."""

    warmup: int
    draws: int
    chains: list[ChainProgress]
    group_size: int = 1
    """How many chains advance together. If there are many chains, each group gets one row."""
    latest: int = 0
    """The chain that moved last. If there are too many rows, the table shows those near it."""

    def fraction_done(self) -> float:
        """Return the share of all iterations that are done."""
        return self._fraction(self.chains)

    def status(self, *footer: str) -> Status:
        """Return a row for each chain or group, or for some and one that sums up the others."""
        size = self.group_size if len(self.chains) > MAX_ROWS else 1
        count = math.ceil(len(self.chains) / size)
        shown = count if count <= MAX_ROWS else MAX_ROWS - 1
        first = size * min(max(self.latest // size - 1, 0), count - shown)
        end, rows = first + size * shown, []
        for start in range(first, end, size):
            group = self.chains[start : start + size]
            name = f"{start}-{start + len(group) - 1}" if len(group) > 1 else str(start)
            rows.append(self._row(name, group))
        if others := self.chains[:first] + self.chains[end:]:
            rows.append(self._row(f"+{plural(len(others), 'other')}", others))
        columns = [
            Column("chain"),
            Column("phase", justify="left", min_width=len("sampling")),
            Column(),
            Column("draws", min_width=len(f"{self.draws:,}/{self.draws:,}")),
            Column("divergences"),
            Column("step size"),
        ]
        return Status(columns, rows, footer)

    def _row(self, name: str, chains: Sequence[ChainProgress]) -> Row:
        phases = {self._phase(chain) for chain in chains}
        phase = phases.pop() if len(phases) == 1 else "mixed"
        # Chains that are level with each other, as those of a group are, show what each has done.
        done = [chain.warmup if phase == "warmup" else chain.draws for chain in chains]
        counted = done[:1] if len(set(done)) == 1 else done
        lengths = (chain.warmup_length or self.warmup for chain in chains)
        planned = max(lengths) if phase == "warmup" else self.draws
        count = f"{sum(counted):,}/{len(counted) * planned:,}"
        divergences = f"{sum(chain.divergences for chain in chains):,}"
        line = f"chain {name}: {phase}, {count} draws, {divergences} divergent"
        if len(chains) > 1 and (affected := sum(chain.divergences > 0 for chain in chains)):
            line += (where := f" in {plural(affected, 'chain')}")
            divergences += where
        if step_size := _range_of_step_sizes(chains):
            line += f", step size {step_size}"
        if divergences != "0":
            divergences = Alert(divergences)
        cells = (name, phase, self._fraction(chains), count, divergences, step_size)
        return Row(cells, line, is_active=phase not in ("waiting", "done"))

    def _phase(self, chain: ChainProgress) -> str:
        if not chain.has_started:
            return "waiting"
        if chain.warmup_left(self.warmup):
            return "warmup"
        return "done" if chain.draws == self.draws else "sampling"

    def _fraction(self, chains: Sequence[ChainProgress]) -> float:
        done = sum(chain.warmup + chain.draws for chain in chains)
        # A chain that has not begun will most likely warm up for as long as the others.
        usual = min((c.warmup_length for c in self.chains if c.warmup_length), default=self.warmup)
        return done / sum((chain.warmup_length or usual) + self.draws for chain in chains)


def _range_of_step_sizes(chains: Sequence[ChainProgress]) -> str:
    """Return text such as "0.4" or "0.31 to 0.52", which is empty if no chain has a step size."""
    sizes = sorted(chain.step_size for chain in chains if chain.step_size is not None)
    return " to ".join(dict.fromkeys(f"{size:.3g}" for size in sizes[:1] + sizes[-1:]))


class RunProgress(ChainTable):
    """The chains of the run that this process drives, with the bytes written and the time spent."""

    def __init__(self, settings: Settings, queue: WriteQueue) -> None:
        manifest = queue.session.committed
        arrays = manifest.sampled_arrays()
        chains = decode_progress(manifest)
        super().__init__(settings.warmup, settings.draws, chains, settings.batch_size)
        self.bytes_written_by_workers, self.seconds_waited_by_workers = 0, 0.0
        self.failures = Counter[Failure]()
        """How often the model has given NaN, by its own reason."""
        self._queue = queue
        self._started, self._done_at_start = time.monotonic(), self.fraction_done()
        self._total_bytes = sum(array.nbytes for array in arrays)
        self._bytes_at_start = sum(
            array.nbytes // math.prod(array.shape[:2]) * sum(manifest.counts[array.group])
            for array in arrays
        )

    @property
    def bytes_written(self) -> int:
        """The size of the draws that the trace has, committed or not."""
        return self._bytes_at_start + self._queue.bytes_written + self.bytes_written_by_workers

    def update(self, chains: range, progress: Sequence[ChainProgress]) -> None:
        """Record how far some chains have come."""
        self.chains[chains.start : chains.stop], self.latest = progress, chains.start

    def current_status(self) -> Status:
        """Return the table of chains, with a line on the whole run below it."""
        elapsed = time.monotonic() - self._started
        return self.status(
            f"{format_size(self.bytes_written)} of {format_size(self._total_bytes)} written, "
            f"{time_left(elapsed, self._done_at_start, self.fraction_done())}, "
            f"{self._time_waited()} waiting on the sink"
        )

    def outcome(self) -> str:
        """Say how the run ended, and how to resume it if it is not complete."""
        manifest = self._queue.session.committed
        counts = manifest.counts["posterior"]
        took = format_duration(time.monotonic() - self._started)
        if manifest.status == "complete":
            return (
                f"Stored {plural(len(counts), 'chain')} of {plural(counts[0], 'draw')} "
                f"({format_size(self._total_bytes)}) in {took}, "
                f"{self._time_waited()} of it waiting on the sink."
            )
        how, target = "Ended early,", self._queue.session.destination.target
        if manifest.status == "stopped":
            how = f"Stopped by {manifest.progress['reason']}"
        return (
            f"{how} after {took}. The trace keeps {plural(sum(counts), 'draw')}, {min(counts):,} "
            "of them in every chain, and the sampler's state. To continue, run it again with "
            f"resume=True (--resume).{f' {describe_wait(target)}' if target.replaces else ''}"
        )

    def _time_waited(self) -> str:
        return format_duration(self._queue.seconds_waited + self.seconds_waited_by_workers)
