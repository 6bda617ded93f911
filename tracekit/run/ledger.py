"""Committing how far each chain has come, once its state and its draws are in the store."""

import time
from typing import Any

from tracekit.format.manifest import Status
from tracekit.format.state import encode_state
from tracekit.run.tally import as_progress, from_progress
from tracekit.samplers.settings import Settings
from tracekit.write.buffers import Counts
from tracekit.write.queue import WriteQueue

PROBES = 0
"""The checkpoint's first entry. Each group of chains has one after it."""


class Ledger:
    def __init__(self, pipeline: WriteQueue, settings: Settings) -> None:
        self._pipeline, self._thin = pipeline, settings.thin
        self.saved = from_progress(pipeline.store.committed.progress, settings.chains)
        """Each chain's tally at the state that was stored last."""
        self._committed = list(self.saved)

    @property
    def is_committed(self) -> bool:
        return self.saved == self._committed

    def store(self, entry: int, state: Any) -> None:
        parts = encode_state(state)
        self._pipeline.call(lambda store: store.save(entry, parts))

    def commit(self) -> None:
        self._pipeline.commit(self._counts(), progress=self._progress())
        self._committed = list(self.saved)

    def close(self, status: Status, reason: str, *, finalize: bool) -> None:
        progress = {**self._progress(), "reason": reason}
        self._pipeline.close(status, self._counts(), finalize=finalize, progress=progress)

    def _progress(self) -> dict[str, Any]:
        return {**as_progress(self.saved), "time": round(time.time(), 3)}

    def _counts(self) -> Counts:
        return {
            True: [chain.warmup // self._thin for chain in self.saved],
            False: [chain.draws // self._thin for chain in self.saved],
        }
