"""How far a run has come, and the verdict on it."""

import math
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tracekit.budget import format_size
from tracekit.samplers.settings import Settings
from tracekit.validation import plural
from tracekit.write.queue import WriteQueue


class ChainTally(NamedTuple):
    """Counts are of iterations, whether or not thinning stores them; problems, after warmup."""

    warmup: int = 0
    draws: int = 0
    divergences: int = 0
    saturated: int = 0
    step_size: float | None = None

    def after(self, stride: Any, chain: int, warmup: bool) -> "ChainTally":
        """`chain` is its place in its group."""
        step = float(stride.step_size[chain])
        tally = self._replace(step_size=step if math.isfinite(step) else None)
        if warmup:
            return tally._replace(warmup=int(stride.iteration))
        return tally._replace(
            draws=int(stride.iteration),
            divergences=self.divergences + int(stride.divergences[chain]),
            saturated=self.saturated + int(stride.saturated[chain]),
        )


def as_progress(chains: Sequence[ChainTally]) -> dict[str, Any]:
    return {name: [getattr(chain, name) for chain in chains] for name in ChainTally._fields}


def from_progress(progress: Mapping[str, Any], chains: int) -> list[ChainTally]:
    if "draws" not in progress:
        return [ChainTally()] * chains
    return list(map(ChainTally, *(progress[name] for name in ChainTally._fields)))


class Standing:
    """Each chain's place among `warmup` and then `draws` iterations."""

    def __init__(self, warmup: int, draws: int, chains: list[ChainTally]) -> None:
        self.warmup, self.draws, self.chains = warmup, draws, chains
        self.active = range(0)

    def phase(self, chain: ChainTally) -> tuple[str, int, int]:
        """The chain's phase, and the iterations that are done and due in it."""
        if not chain.warmup and not chain.draws:
            return "waiting", 0, self.draws
        if chain.warmup < self.warmup:
            return "warmup", chain.warmup, self.warmup
        finished = chain.draws == self.draws
        return "done" if finished else "sampling", chain.draws, self.draws

    def fraction(self, chain: ChainTally) -> float:
        return (chain.warmup + chain.draws) / (self.warmup + self.draws)

    def done(self) -> float:
        return sum(map(self.fraction, self.chains)) / len(self.chains)


class Tally(Standing):
    """The standing of a run in this process."""

    def __init__(self, settings: Settings, pipeline: WriteQueue) -> None:
        chains = from_progress(pipeline.store.committed.progress, settings.chains)
        super().__init__(settings.warmup, settings.draws, chains)
        self._pipeline = pipeline
        self._started, self._done_before = time.monotonic(), self.done()
        manifest = pipeline.store.committed
        drawn = manifest.sampled_arrays()
        self._size = sum(array.nbytes for array in drawn)
        self._written_before = sum(
            a.nbytes // math.prod(a.shape[:2]) * sum(manifest.counts[a.group]) for a in drawn
        )

    @property
    def written(self) -> int:
        return self._written_before + self._pipeline.bytes_written

    def overall(self) -> str:
        done, elapsed = self.done(), time.monotonic() - self._started
        left = "time left unknown"
        if done > self._done_before:
            left = f"{duration(elapsed * (1 - done) / (done - self._done_before))} left"
        return (
            f"{format_size(self.written)} of {format_size(self._size)} written, "
            f"{left}, {duration(self._pipeline.seconds_waited)} waiting on the sink"
        )

    def outcome(self) -> str:
        manifest = self._pipeline.store.committed
        counts = manifest.counts["posterior"]
        took = duration(time.monotonic() - self._started)
        if manifest.status != "complete":
            kept = f"{plural(sum(counts), 'draw')}, {min(counts):,} of them in every chain"
            stopped = manifest.status == "stopped"
            how = f"Stopped by {manifest.progress['reason']}" if stopped else "Ended early,"
            return (
                f"{how} after {took}. The trace keeps {kept}, and the sampler's state. "
                "To go on, run it again with resume=True (--resume)."
            )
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


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"
