"""What a rule is, and the ways in which it fails or does not apply."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tracekit_conformance.subject import Subject

Check = Callable[[Subject], None]


class Broken(AssertionError):
    """The sink did not do what the rule says."""


class NotApplicable(Exception):
    """The rule does not apply to this sink or target, for the reason given."""


@dataclass(frozen=True)
class Rule:
    id: str
    advice: str
    check: Check


RULES: dict[str, Rule] = {}


def rule(id: str, advice: str) -> Callable[[Check], Check]:
    """Register a check. `advice` says what to change when it fails."""

    def register(check: Check) -> Check:
        RULES[id] = Rule(id, advice, check)
        return check

    return register


def require(condition: object, problem: str) -> None:
    if not condition:
        raise Broken(problem)


def require_same(found: Any, expected: Any, what: str) -> None:
    found, expected = np.asarray(found), np.asarray(expected)
    require(
        found.shape == expected.shape, f"{what} has the shape {found.shape}, not {expected.shape}"
    )
    require(
        found.dtype == expected.dtype, f"{what} has the dtype {found.dtype}, not {expected.dtype}"
    )
    require(found.tobytes() == expected.tobytes(), f"{what} came back with other values")
