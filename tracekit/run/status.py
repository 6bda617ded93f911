"""How far a run has come, as a table of its chains and in words."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

from tracekit.budget import format_size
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
    latest: int = 0
    """The chain that moved last. If there are too many to list, the table shows those near it."""

    def fraction_done(self) -> float:
        """Return the share of all iterations that are done."""
        return self._fraction(self.chains)

    def status(self, *footer: str) -> Status:
        """Return a row for each chain, or for some of them and one that sums up the others."""
        count = len(self.chains)
        shown = count if count <= MAX_ROWS else MAX_ROWS - 1
        first = min(max(self.latest - 1, 0), count - shown)
        rows = [self._row(str(i), [self.chains[i]]) for i in range(first, first + shown)]
        if others := self.chains[:first] + self.chains[first + shown :]:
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
        count = f"{sum(chain.draws for chain in chains):,}/{len(chains) * self.draws:,}"
        if phase == "warmup":
            count = f"{sum(chain.warmup for chain in chains):,}/{len(chains) * self.warmup:,}"
        divergences = f"{sum(chain.divergences for chain in chains):,}"
        line, step_size = f"chain {name}: {phase}, {count} draws, {divergences} divergent", ""
        if len(chains) == 1 and chains[0].step_size is not None:
            step_size = f"{chains[0].step_size:.3g}"
            line += f", step size {step_size}"
        if divergences != "0":
            divergences = Alert(divergences)
        cells = (name, phase, self._fraction(chains), count, divergences, step_size)
        return Row(cells, line, is_active=phase not in ("waiting", "done"))

    def _phase(self, chain: ChainProgress) -> str:
        if not chain.has_started:
            return "waiting"
        if chain.warmup < self.warmup:
            return "warmup"
        return "done" if chain.draws == self.draws else "sampling"

    def _fraction(self, chains: Sequence[ChainProgress]) -> float:
        done = sum(chain.warmup + chain.draws for chain in chains)
        return done / (len(chains) * (self.warmup + self.draws))


class RunProgress(ChainTable):
    """The chains of the run that this process drives, with the bytes written and the time spent."""

    def __init__(self, settings: Settings, queue: WriteQueue) -> None:
        manifest = queue.session.committed
        arrays = manifest.sampled_arrays()
        super().__init__(settings.warmup, settings.draws, decode_progress(manifest))
        self.bytes_written_by_workers, self.seconds_waited_by_workers = 0, 0.0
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
        how = "Ended early,"
        if manifest.status == "stopped":
            how = f"Stopped by {manifest.progress['reason']}"
        return (
            f"{how} after {took}. The trace keeps {plural(sum(counts), 'draw')}, {min(counts):,} "
            "of them in every chain, and the sampler's state. To continue, run it again with "
            "resume=True (--resume)."
        )

    def problems(self, max_tree_depth: int | None) -> list[str]:
        """Return a warning if any transition diverged, and one if any tree was cut short."""
        total = sum(chain.draws for chain in self.chains)
        found = []
        if count := sum(chain.divergences for chain in self.chains):
            found.append(
                f"{count:,} of {total:,} transitions after warmup diverged, so the draws may be "
                "biased. Raise target_accept, or reparameterise the model."
            )
        if count := sum(chain.saturated for chain in self.chains):
            found.append(
                f"{count:,} of {total:,} transitions after warmup reached the maximum tree depth "
                f"of {max_tree_depth}, so chains may mix slowly. Raise max_tree_depth, or "
                "reparameterise the model."
            )
        return found

    def _time_waited(self) -> str:
        return format_duration(self._queue.seconds_waited + self.seconds_waited_by_workers)
