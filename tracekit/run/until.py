"""Ending a run once every parameter has met targets for ESS and R-hat."""

import contextlib
import itertools
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tracekit.errors import InputError
from tracekit.executors.interface import TaskContext
from tracekit.format.schema import Schema
from tracekit.read.view import TraceView
from tracekit.validation import names_of, real_between, suggestion

KEYS = ("ess", "ess_bulk", "ess_tail", "r_hat", "var_names")
CHECK_CUT_SHORT = "the check was cut short"


@dataclass(frozen=True)
class Until:
    """The targets that the user gave as `until`."""

    ess_bulk: float
    ess_tail: float
    r_hat: float
    var_names: list[str] | None

    @classmethod
    def parse(cls, given: object) -> "Until":
        """Check the user's dict, and fill in the targets that it leaves out."""
        if not isinstance(given, Mapping):
            raise InputError(
                f"until must be a dict such as {{'ess': 400, 'r_hat': 1.01}}, not {given!r}."
            )
        targets = {"r_hat" if key == "rhat" else key: value for key, value in given.items()}
        if unknown := [key for key in targets if key not in KEYS]:
            raise InputError(f"until has no target {unknown[0]!r}. {suggestion(unknown[0], KEYS)}")
        ess = targets.get("ess", 400)
        return cls(
            ess_bulk=real_between("The target for ESS", targets.get("ess_bulk", ess), 0),
            ess_tail=real_between("The target for ESS", targets.get("ess_tail", ess), 0),
            r_hat=real_between("The target for R-hat", targets.get("r_hat", 1.01), 1),
            var_names=names_of("The var_names of until", targets.get("var_names")),
        )

    def to_record(self) -> dict[str, object]:
        """Return the targets as they are stored."""
        return {
            "ess_bulk": self.ess_bulk,
            "ess_tail": self.ess_tail,
            "r_hat": self.r_hat,
            "var_names": self.var_names,
        }

    def check_names(self, schema: Schema) -> None:
        """Raise if `var_names` has a variable that the run will not store."""
        stored = [variable.name for variable in schema.variables if variable.group == "posterior"]
        for name in self.var_names or ():
            if name not in stored and name.removeprefix("~") not in stored:
                raise InputError(
                    f"until names {name!r}, which is not stored. {suggestion(name, stored)}"
                )

    def unmet_target(self, view: TraceView, budget: int, context: TaskContext) -> str | None:
        """Describe the first parameter that misses a target, or return None if there is none."""
        from tracekit.diagnostics.batches import each_batch, plan_batches
        from tracekit.diagnostics.series import MIN_DRAWS, Batch

        def measure(batch: Batch) -> np.ndarray:
            found = np.array([batch.ess_bulk(), batch.ess_tail(), batch.r_hat()])
            found[:, batch.has_nan] = np.nan
            return found[:, ~batch.is_constant]

        if view.draws < MIN_DRAWS:
            return "there are too few draws to tell"
        with contextlib.closing(view.source):
            real, moving = view.real_variables("posterior", self.var_names), 0
            for name, _, (bulk, tail, r_hat) in each_batch(
                real, measure, plan_batches(real, budget)
            ):
                moving += len(bulk)
                is_met = (bulk >= self.ess_bulk) & (tail >= self.ess_tail) & (r_hat <= self.r_hat)
                if not is_met.all():
                    first = is_met.argmin()
                    return (
                        f"{name!r} has R-hat {r_hat[first]:.3f}, bulk ESS {bulk[first]:.0f} "
                        f"and tail ESS {tail[first]:.0f}"
                    )
                if context.should_stop():
                    return CHECK_CUT_SHORT
        return None if moving else "no chain has moved"


def check_points(done: int, draws: int, thin: int) -> list[int]:
    """Return the iterations from `done` on at which to check the targets. The last is `draws`.

    The others are those at which a chain has stored 100, 150, 200, 300, 400, 600... draws.
    """
    points = (base * 2**power * thin for power in itertools.count() for base in (100, 150))
    earlier = itertools.takewhile(lambda point: point < draws, points)
    return [*(point for point in earlier if point >= done), draws]
