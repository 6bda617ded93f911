"""What a rule is, and the ways in which it fails or does not apply."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from tracekit_conformance.harness import Harness

Check = Callable[[Harness], None]


class RuleFailed(AssertionError):
    """The sink did not do what the rule says."""


class NotApplicable(Exception):
    """The rule does not apply to this sink or target, for the reason given."""


@dataclass(frozen=True)
class Rule:
    """A check, with advice on what to change when it fails."""

    check: Check
    advice: str
    needs: str | None
    """The field of `SinkInfo` that a sink must set for the rule to apply."""

    def apply(self, harness: Harness) -> None:
        """Run the check at a new location. Raise `RuleFailed` or `NotApplicable`, or pass."""
        if self.needs and not getattr(harness.info, self.needs):
            raise NotApplicable(f"the sink does not set {self.needs}")
        harness.use_new_location()
        try:
            self.check(harness)
        except NotApplicable:
            raise
        except Exception as error:
            kind = "" if isinstance(error, RuleFailed) else f"{type(error).__name__}: "
            steps = "".join(f" {note}" for note in getattr(error, "__notes__", ()))
            message = f"{kind}{str(error).rstrip('.')}.{steps} To fix it: {self.advice}"
            raise RuleFailed(message) from error
        finally:
            harness.remove_trace()


RULES: dict[str, Rule] = {}
"""Every rule by its id, in the order in which they run."""


def rule(id: str, advice: str, *, needs: str | None = None) -> Callable[[Check], None]:
    """Return a decorator that adds a check to `RULES`."""
    return lambda check: RULES.update({id: Rule(check, advice, needs)})


def require(condition: object, problem: str) -> None:
    """Fail the rule unless the condition holds."""
    if not condition:
        raise RuleFailed(problem)


def require_same(found: ArrayLike, expected: ArrayLike, what: str) -> None:
    """Fail the rule unless two arrays have the same shape, dtype and bytes."""
    got, wanted = np.asarray(found), np.asarray(expected)
    require(got.shape == wanted.shape, f"{what} has the shape {got.shape}, not {wanted.shape}")
    require(got.dtype == wanted.dtype, f"{what} has the dtype {got.dtype}, not {wanted.dtype}")
    require(got.tobytes() == wanted.tobytes(), f"{what} came back with other values")
