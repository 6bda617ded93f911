"""How far a run has come, and the verdict on it."""

import math
import time
from dataclasses import dataclass
from typing import Any

from tracekit.runner.settings import Settings
from tracekit.sizes import format_size
from tracekit.writer.pipeline import Pipeline


@dataclass
class ChainTally:
    """Counts are of iterations, whether or not thinning stores them; problems, after warmup."""

    warmup: int = 0
    draws: int = 0
    divergences: int = 0
    saturated: int = 0
    step_size: float = math.nan


class Tally:
    def __init__(self, settings: Settings, pipeline: Pipeline, size: int) -> None:
        self.settings = settings
        self.chains = [ChainTally() for _ in range(settings.chains)]
        self.active = range(0)
        self._pipeline, self._size = pipeline, size
        self._started = time.monotonic()

    def count(self, chains: range, warmup: bool, stride: Any) -> None:
        self.active = chains
        for i, chain in enumerate(self.chains[chains.start : chains.stop]):
            chain.step_size = float(stride.step_size[i])
            if warmup:
                chain.warmup = int(stride.iteration)
            else:
                chain.draws = int(stride.iteration)
                chain.divergences += int(stride.divergences[i])
                chain.saturated += int(stride.saturated[i])

    def phase(self, chain: ChainTally) -> tuple[str, int, int]:
        """The chain's phase, and the iterations that are done and due in it."""
        if not chain.warmup and not chain.draws:
            return "waiting", 0, self.settings.draws
        if chain.warmup < self.settings.warmup:
            return "warmup", chain.warmup, self.settings.warmup
        finished = chain.draws == self.settings.draws
        return "done" if finished else "sampling", chain.draws, self.settings.draws

    def fraction(self, chain: ChainTally) -> float:
        return (chain.warmup + chain.draws) / (self.settings.warmup + self.settings.draws)

    def overall(self) -> str:
        done = sum(map(self.fraction, self.chains)) / len(self.chains)
        elapsed = time.monotonic() - self._started
        left = f"{duration(elapsed * (1 - done) / done)} left" if done else "time left unknown"
        return (
            f"{format_size(self._pipeline.bytes_written)} of {format_size(self._size)} written, "
            f"{left}, {duration(self._pipeline.seconds_waited)} waiting on the sink"
        )

    def outcome(self) -> str:
        counts = self._pipeline.committed.counts["posterior"]
        took = duration(time.monotonic() - self._started)
        if self._pipeline.committed.status != "complete":
            kept = f"{plural(sum(counts), 'draw')}, {min(counts):,} of them in every chain"
            return f"Ended early, after {took}. The trace keeps {kept}."
        return (
            f"Stored {plural(len(counts), 'chain')} of {plural(counts[0], 'draw')} "
            f"({format_size(self._size)}) in {took}, "
            f"{duration(self._pipeline.seconds_waited)} of it waiting on the sink."
        )

    def problems(self, depth_limit: int | None) -> list[str]:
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
                f"of {depth_limit}, so chains may mix slowly. Raise max_tree_depth, or "
                "reparameterise the model."
            )
        return found


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"
