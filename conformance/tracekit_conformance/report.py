"""A rule's result, and which guarantees the results of a run have shown."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, get_args

from tracekit_conformance.rules import RULES, Guarantee

Standing = Literal["shown", "partly shown", "failed", "not checked"]


@dataclass(frozen=True)
class Result:
    """The outcome of one rule."""

    id: str
    outcome: Literal["passed", "failed", "skipped"]
    message: str
    """What went wrong and what to change, or why the rule was skipped."""
    hint: str = ""
    """For a failure, the part of `message` that says what to change."""
    not_checked: str = ""
    """What applies to this sink but could not be checked, and why."""
    states: int = 0
    """How many different crash states, or failed operations, did no harm."""


def guarantees(results: Iterable[Result]) -> dict[str, Standing]:
    """Say of correctness, memory, kills, power cuts and concurrency whether each was shown.

    One is "shown" only if every rule for it passed in full, or does not apply to the sink.
    """
    by_id = {result.id: result for result in results}
    standings: dict[str, Standing] = {}
    for guarantee in get_args(Guarantee):
        ids = [id for id, rule in RULES.items() if rule.guarantee == guarantee]
        found = [by_id[id] for id in ids if id in by_id]
        outcomes = {result.outcome for result in found}
        if "failed" in outcomes:
            standings[guarantee] = "failed"
        elif "passed" not in outcomes:
            standings[guarantee] = "not checked"
        elif len(found) < len(ids) or any(result.not_checked for result in found):
            standings[guarantee] = "partly shown"
        else:
            standings[guarantee] = "shown"
    return standings
