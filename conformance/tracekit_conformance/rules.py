"""What a rule is, and the ways in which it fails or does not apply."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from tracekit_conformance.harness import Harness

Guarantee: TypeAlias = Literal["correctness", "memory", "kills", "power cuts", "concurrency"]


class RuleFailed(AssertionError):
    """The sink did not do what the rule says. `hint` replaces the rule's usual advice."""

    def __init__(self, problem: str, hint: str = "") -> None:
        super().__init__(problem)
        self.hint = hint


class NotApplicable(Exception):
    """The protocol does not ask this of the sink or the target, for the reason given."""


@dataclass(frozen=True)
class Evidence:
    """How far a rule that passed has gone."""

    states: int = 0
    """The number of different crash states, or of failures, that were tried."""
    not_checked: str = ""
    """What it had to leave out, and why."""


Check: TypeAlias = Callable[[Harness], Evidence | None]


@dataclass(frozen=True)
class Rule:
    """A check, with advice on what to change when it fails."""

    check: Check
    advice: str
    guarantee: Guarantee
    needs: str | None
    """The field of `SinkInfo` that a sink must set for the rule to apply."""
    works_staged: bool
    """Whether it reads only finalized traces, which are all that a staging sink shows at a URL."""
    is_long: bool
    """Whether it tries so many cases that it may take minutes."""


RULES: dict[str, Rule] = {}
"""Every rule by its id, in the order in which they run."""

_GUARANTEE_OF_FAMILY: dict[str, Guarantee] = {
    "correctness": "correctness",
    "memory": "memory",
    "backpressure": "memory",
    "durability": "correctness",
    "concurrency": "concurrency",
}


def rule(
    id: str,
    advice: str,
    *,
    shows: Guarantee | None = None,
    needs: str | None = None,
    works_staged: bool = False,
    is_long: bool = False,
) -> Callable[[Check], None]:
    """Return a decorator that adds a check to `RULES`. It `shows` its family's guarantee."""
    guarantee = shows or _GUARANTEE_OF_FAMILY[id.partition(".")[0]]
    fields = advice, guarantee, needs, works_staged, is_long
    return lambda check: RULES.update({id: Rule(check, *fields)})


def require(condition: object, problem: str, hint: str = "") -> None:
    """Fail the rule unless the condition holds."""
    if not condition:
        raise RuleFailed(problem, hint)


def require_same(found: ArrayLike, expected: ArrayLike, what: str) -> None:
    """Fail the rule unless two arrays have the same shape, dtype and bytes."""
    got, wanted = np.asarray(found), np.asarray(expected)
    require(got.shape == wanted.shape, f"{what} has the shape {got.shape}, not {wanted.shape}")
    require(got.dtype == wanted.dtype, f"{what} has the dtype {got.dtype}, not {wanted.dtype}")
    is_text = wanted.dtype == object
    is_same = got.tolist() == wanted.tolist() if is_text else got.tobytes() == wanted.tobytes()
    require(is_same, f"{what} came back with other values")


def explain(error: BaseException) -> str:
    """Return an error's text. Unless a rule raised it, add its type and where it came from."""
    text = str(error).rstrip(".")
    if isinstance(error, RuleFailed):
        return text
    frames = traceback.extract_tb(error.__traceback__)
    place = (
        f" (in `{frames[-1].name}`, {frames[-1].filename}:{frames[-1].lineno})" if frames else ""
    )
    return f"{type(error).__name__}: {text}{place}"
