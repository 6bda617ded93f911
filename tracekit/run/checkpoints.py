"""Storing each chain's state together with exactly the draws that led to it."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from tracekit.format.manifest import Status
from tracekit.run.ledger import PROBES, Ledger
from tracekit.run.prepare import Prepared
from tracekit.run.tally import ChainTally
from tracekit.samplers.states import leaves_of, tree_of
from tracekit.write.queue import WriteQueue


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
    def __init__(self, pipeline: WriteQueue, prepared: Prepared) -> None:
        self._pipeline, self._programs = pipeline, prepared.programs
        self._behaviour, self._probes = prepared.behaviour, list(prepared.outline.probes)
        self.ledger = ledger = Ledger(pipeline, settings := prepared.outline.settings)
        self._latest: Any = None
        self.groups = [
            Group(chains, entry, Moment(None, tuple(ledger.saved[chains.start : chains.stop])))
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
        if self.ledger.is_committed:
            return False
        self._save_probes()
        self.ledger.commit()
        return True

    def close(self, status: Status, reason: str, *, finalize: bool = True) -> None:
        for group in self.groups:
            self.put_away(group)
        self._save_probes()
        self.ledger.close(status, reason, finalize=finalize)

    def new_probes(self) -> list[Any] | None:
        """At the run's start, and where a chain is now. None if no state was stored since."""
        if self._latest is None:
            return None
        with contextlib.suppress(Exception):  # if the model is failing, the last probe stays
            self._probes[1:] = [self._behaviour.probe(self._latest)]
        self._latest = None
        return self._probes

    def _save(self, group: Group) -> None:
        (state, tallies), chains = group.moment, group.chains
        if tallies[0] != self.ledger.saved[chains.start]:
            self.ledger.store(group.entry, leaves_of(state))
            self.ledger.saved[chains.start : chains.stop] = tallies
            self._latest = self._programs.first_position(state)

    def _save_probes(self) -> None:
        if (probes := self.new_probes()) is not None:
            self.ledger.store(PROBES, probes)
