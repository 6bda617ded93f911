"""Stopping when every parameter has met targets for ESS and R-hat."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tracekit.errors import InputError
from tracekit.read.trace import Trace, view_of
from tracekit.validation import names_of, real_between, suggestion

_KEYS = ("ess", "ess_bulk", "ess_tail", "r_hat", "var_names")


@dataclass(frozen=True)
class Until:
    ess_bulk: float
    ess_tail: float
    r_hat: float
    var_names: list[str] | None

    @classmethod
    def parse(cls, given: Any) -> "Until | None":
        if given is None:
            return None
        if not isinstance(given, Mapping):
            raise InputError(
                f"until must be a dict such as {{'ess': 400, 'r_hat': 1.01}}, not {given!r}."
            )
        given = {"r_hat" if key == "rhat" else key: value for key, value in given.items()}
        for key in (key for key in given if key not in _KEYS):
            raise InputError(f"until has no target {key!r}. {suggestion(key, _KEYS)}")
        ess = given.get("ess", 400)
        return cls(
            real_between("The target for ESS", given.get("ess_bulk", ess), 0),
            real_between("The target for ESS", given.get("ess_tail", ess), 0),
            real_between("The target for R-hat", given.get("r_hat", 1.01), 1),
            names_of("The var_names of until", given.get("var_names")),
        )

    def shortfall(self, trace: Trace, budget: int, give_up: Callable[[], bool]) -> str | None:
        """About the first parameter that misses a target. None if they all meet them."""
        from tracekit.diagnostics.batches import each_batch, plan_batches
        from tracekit.diagnostics.series import MIN_DRAWS, Batch

        def measure(batch: Batch) -> Any:
            found = np.array([batch.ess_bulk(), batch.ess_tail(), batch.r_hat()])
            found[:, batch.has_nan] = np.nan
            return found[:, ~batch.is_constant]

        if trace.draws < MIN_DRAWS:
            return "there are too few draws to tell"
        real, moving = view_of(trace).real_variables("posterior", self.var_names), 0
        for name, _, found in each_batch(real, measure, plan_batches(real, budget)):
            (bulk, tail, r_hat), moving = found, moving + found.shape[1]
            met = (bulk >= self.ess_bulk) & (tail >= self.ess_tail) & (r_hat <= self.r_hat)
            for i in np.flatnonzero(~met):
                return (
                    f"{name!r} has R-hat {r_hat[i]:.3f}, bulk ESS {bulk[i]:.0f} "
                    f"and tail ESS {tail[i]:.0f}"
                )
            if give_up():
                return "the check was cut short"
        return None if moving else "no chain has moved"


def check_points(done: int, most: int, thin: int) -> Iterator[int]:
    """The iterations that store 100, 150, 200, 300, 400, 600... draws; and last, `most`."""
    counts = (base * 2**power * thin for power in itertools.count() for base in (100, 150))
    yield from (count for count in itertools.takewhile(most.__gt__, counts) if count >= done)
    yield most
