"""Checkpoints: the state of each batch of chains, committed with the draws that led to it."""

import time
from collections.abc import Sequence

from tracekit.format.fit import Probe
from tracekit.format.manifest import Saved, Status
from tracekit.format.run_record import (
    FIRST_BATCH_ENTRY,
    PROBES_ENTRY,
    ChainProgress,
    decode_progress,
    encode_progress,
)
from tracekit.samplers.interface import Arrays
from tracekit.samplers.settings import Settings
from tracekit.write.queue import DrawCounts, Phase, WriteQueue


def entry_of(batch: range, settings: Settings) -> int:
    """Return the entry of the checkpoint that holds the state of this batch of chains."""
    return FIRST_BATCH_ENTRY + batch.start // settings.batch_size


class CheckpointManager:
    """Saves states, and commits for each chain exactly the draws that came before its saved state.

    Draws that were appended later stay uncommitted, and a resumed run makes them again.
    """

    def __init__(self, queue: WriteQueue, settings: Settings) -> None:
        self._queue, self._settings = queue, settings
        self.saved = decode_progress(queue.session.committed)
        """Each chain's progress at the state that was saved last."""
        self.new_probes: list[Probe] | None = None
        """The probes to store with the next commit, if they have changed."""
        self.results: dict[str, object] = {}
        """What is known of the finished draws, such as the verdict, for `Manifest.progress`."""
        self._committed = list(self.saved)

    @property
    def is_committed(self) -> bool:
        """Whether every saved state is part of a commit."""
        return self.saved == self._committed

    def load(self, batch: range) -> Arrays:
        """Return the state that was last saved for a batch."""
        entry = entry_of(batch, self._settings)
        arrays: Arrays = self._queue.call(lambda session: session.load_state(entry))
        return arrays

    def save(self, batch: range, state: Arrays, progress: Sequence[ChainProgress]) -> None:
        """Write a batch's state. Every draw before it must have been appended."""
        self._queue.save_state(entry_of(batch, self._settings), state)
        self.saved[batch.start : batch.stop] = progress

    def adopt(self, batch: range, state: Saved | None, progress: Sequence[ChainProgress]) -> None:
        """Take over a state that a cluster's worker has written, as if it had been saved here."""
        entry = entry_of(batch, self._settings)
        self._queue.call(lambda session: session.adopt_state(entry, state))
        self.saved[batch.start : batch.stop] = progress

    def commit(self) -> None:
        """Make the saved states, and the draws before them, survive a kill."""
        self._save_probes()
        self._queue.commit(self._draw_counts(), progress=self._progress())
        self._committed = list(self.saved)

    def close(self, status: Status, reason: str, *, finalize: bool = True) -> None:
        """Make the last commit, which records why the run ended."""
        self._save_probes()
        progress = {**self._progress(), "reason": reason}
        self._queue.close(status, self._draw_counts(), progress=progress, finalize=finalize)

    def _save_probes(self) -> None:
        probes, self.new_probes = self.new_probes, None
        if probes is not None:
            self._queue.save_state(PROBES_ENTRY, probes)

    def _progress(self) -> dict[str, object]:
        return {**encode_progress(self.saved), **self.results, "time": round(time.time(), 3)}

    def _draw_counts(self) -> DrawCounts:
        return {
            Phase.WARMUP: [chain.warmup // self._settings.thin for chain in self.saved],
            Phase.SAMPLING: [chain.draws // self._settings.thin for chain in self.saved],
        }
