"""Committing each chain's state together with exactly the draws that led to it."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from tracekit.encoding.state import encode_state
from tracekit.manifest import Status
from tracekit.runner.behaviour import Behaviour
from tracekit.runner.programs import Programs
from tracekit.runner.settings import Settings
from tracekit.runner.states import leaves_of, tree_of
from tracekit.runner.tally import ChainTally, as_progress, from_progress
from tracekit.writer.pipeline import Pipeline
from tracekit.writer.staging import Counts

PROBES = 0
"""The checkpoint's first entry. Each group of chains has one after it."""


class Moment(NamedTuple):
    """A state, once every draw before it has reached the writer."""

    state: Any
    tallies: tuple[ChainTally, ...]


@dataclass
class Group:
    """Chains that advance together. One thread replaces `moment`, and any may read it."""

    chains: range
    entry: int
    moment: Moment
    """Its state is None while it is only in the store, or before the first."""


class Checkpoints:
    def __init__(
        self,
        pipeline: Pipeline,
        programs: Programs,
        settings: Settings,
        behaviour: Behaviour,
        probes: list[Any],
    ) -> None:
        self._pipeline, self._programs, self._settings = pipeline, programs, settings
        self._behaviour, self._probes = behaviour, probes
        self._saved = from_progress(pipeline.store.committed.progress, settings.chains)
        self._committed = list(self._saved)
        self._latest: Any = None
        self.groups = [
            Group(chains, entry, Moment(None, tuple(self._saved[chains.start : chains.stop])))
            for entry, chains in enumerate(settings.chain_groups, PROBES + 1)
        ]

    def state_of(self, group: Group, start: Callable[[range], Any]) -> Any:
        if group.moment.state is not None:
            return group.moment.state
        if group.moment.tallies[0] == ChainTally():
            return start(group.chains)
        leaves = self._pipeline.call(lambda store: store.load(group.entry))
        return tree_of(leaves, self._programs.state)

    def put_away(self, group: Group) -> None:
        """For a group at rest: move its state from the device to the store."""
        self._save(group)
        group.moment = group.moment._replace(state=None)

    def commit(self) -> bool:
        """Returns whether there was anything new."""
        for group in self.groups:
            self._save(group)
        if self._saved == self._committed:
            return False
        self._save_probes()
        self._pipeline.commit(self._counts(), progress=self._progress())
        self._committed = list(self._saved)
        return True

    def close(self, status: Status, reason: str, *, finalize: bool = True) -> None:
        for group in self.groups:
            self.put_away(group)
        self._save_probes()
        progress = {**self._progress(), "reason": reason}
        self._pipeline.close(status, self._counts(), finalize=finalize, progress=progress)

    def _save(self, group: Group) -> None:
        (state, tallies), chains = group.moment, group.chains
        if tallies[0] != self._saved[chains.start]:
            self._store(group.entry, leaves_of(state))
            self._saved[chains.start : chains.stop] = tallies
            self._latest = self._programs.first_position(state)

    def _save_probes(self) -> None:
        """At the run's start, and where a chain is now."""
        if self._latest is not None:
            with contextlib.suppress(Exception):  # if the model is failing, the last probe stays
                self._probes[1:] = [self._behaviour.probe(self._latest)]
            self._latest = None
            self._store(PROBES, self._probes)

    def _store(self, entry: int, state: Any) -> None:
        parts = encode_state(state)
        self._pipeline.call(lambda store: store.save(entry, parts))

    def _progress(self) -> dict[str, Any]:
        return {**as_progress(self._saved), "time": round(time.time(), 3)}

    def _counts(self) -> Counts:
        thin = self._settings.thin
        return {
            True: [chain.warmup // thin for chain in self._saved],
            False: [chain.draws // thin for chain in self._saved],
        }
