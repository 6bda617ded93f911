"""What the model does at a position, in a few numbers for each site.

A file may be moved or edited freely. It is the same model if these numbers stay the same.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers

from tracekit.errors import ResumeError
from tracekit.format.run_record import runner_version
from tracekit.machine import all_cores
from tracekit.models.compiling import compile_program
from tracekit.models.fingerprint import RUNNER_VERSION
from tracekit.models.numpyro import Problem
from tracekit.models.numpyro_private import compute_log_probs
from tracekit.models.rerun import DefaultKey
from tracekit.samplers.programs import Programs
from tracekit.samplers.states import leaves_of, tree_of

# Relative to a site's norm: where the same code gives the same bits; on another number of cores,
# among which sums may be split; and on other hardware or libraries.
_TOLERANCES = {"float32": (1e-6, 1e-4, 1e-2), "float64": (1e-12, 1e-9, 1e-6)}
_MOST_VALUES = 2**16
# The first release narrowed the user's arrays. Up to this, that only rounded its density.
_NARROWING_TOLERANCE = 1e-3


class Behaviour:
    def __init__(
        self,
        problem: Problem,
        programs: Programs,
        stored: Sequence[str],
        environment: dict[str, str],
    ) -> None:
        self._where = {
            "environment": environment,
            "cores": all_cores(),
            "runner_version": RUNNER_VERSION,
        }
        self._problem, self._programs, self._stored = problem, programs, stored
        self._tolerances = _TOLERANCES[jnp.result_type(float).name]
        with problem.params_held():
            lowered = jax.jit(self._digests).lower(programs.position, programs.data)
        self._program = compile_program(lowered, runs_once=True)

    def probe(self, position: Any) -> dict[str, Any]:
        """One chain's position and what the model does there, ready to be stored."""
        digests = jax.device_get(self._program(position, self._programs.data))
        return {"position": leaves_of(position), "digests": digests, **self._where}

    def repeat(self, stored: Sequence[dict[str, Any]]) -> tuple[list[dict[str, Any]], list[str]]:
        """The stored probes as they come out here, and how they differ."""
        probes = [self.probe(tree_of(was["position"], self._programs.position)) for was in stored]
        found = [line for pair in zip(stored, probes, strict=True) for line in self._changes(*pair)]
        return probes, list(dict.fromkeys(found))

    def _changes(self, was: dict[str, Any], now: dict[str, Any]) -> list[str]:
        moved = 2 if was["environment"] != now["environment"] else was["cores"] != now["cores"]
        tolerance, floor = self._tolerances[moved], float(moved > 0)
        was_narrowed = runner_version(was) == 1 and self._programs.needs_own_arrays
        if was_narrowed:
            tolerance, floor = max(tolerance, _NARROWING_TOLERANCE), 1.0
        changes = [
            f"{what} differs at a stored position"
            for what, old in was["digests"].items()
            if not _alike(old, now["digests"].get(what), tolerance, floor)
        ] + [f"{what} is new" for what in now["digests"] if what not in was["digests"]]
        if changes and was_narrowed:
            raise ResumeError(
                "tracekit 0.1.0 narrowed this model's arrays before the model did its own "
                f"arithmetic on them, and with the arrays as they are, {changes[0]}. Unless you "
                "have changed the model since, the stored draws are wrong. Nothing was changed. "
                "Start again with overwrite=True (--overwrite) in place of resume."
            )
        return changes

    def _digests(self, position: Any, data: Any) -> dict[str, Any]:
        problem = self._problem
        values = self._programs.values.at(position, data, problem.key)
        terms = {f"the value of {name!r}": _some_of(values[name]) for name in self._stored}
        if problem.model is not None:
            latents = {n: values[n] for n in problem.names("continuous", "discrete") if n in values}
            latents |= {name: position[name] for name in problem.hidden}
            model = DefaultKey(problem.model)
            args, kwargs = self._programs.arguments.with_arrays(data)
            densities, _ = compute_log_probs(
                handlers.seed(model, problem.key), args, kwargs, latents, sum_log_prob=False
            )
            terms |= {f"the density of {name!r}": term for name, term in densities.items()}
        elif potential := getattr(problem.kernel, "_potential_fn", None):
            terms["the density"] = potential(position)
        return {what: digest(term) for what, term in terms.items()}


def _some_of(values: Any) -> Any:
    """A large deterministic is sampled, so that it is never made whole just for this."""
    return jnp.ravel(values)[:: values.size // _MOST_VALUES | 1]


def digest(values: Any) -> Any:
    """Reduce values to a sum with scrambled signs, the norm, and the count of what is not finite.

    In a plain sum, one changed datum among a million would be lost to rounding.
    """
    values = jnp.ravel(values)
    values = (values.real + values.imag if jnp.iscomplexobj(values) else values).astype(float)
    finite = jnp.isfinite(values)
    values = jnp.where(finite, values, 0)
    scrambled = jnp.arange(values.size, dtype="uint32") * np.uint32(2654435761)
    scrambled = (scrambled ^ (scrambled >> 15)) * np.uint32(2246822519) >> 24
    weights = (1 + (scrambled >> 1) / 128) * (1 - 2 * (scrambled & 1).astype(float))
    return jnp.stack([(weights * values).sum(), jnp.sqrt((values**2).sum()), (~finite).sum()])


def is_alike_elsewhere(old: Any, new: Any) -> bool:
    """Compare digests that two different programs computed, which may round differently."""
    return _alike(old, new, _TOLERANCES[jnp.result_type(float).name][1], floor=1.0)


def _alike(old: Any, new: Any, tolerance: float, floor: float) -> bool:
    if new is None or old[2] != new[2]:
        return False
    if not math.isfinite(old[1]):  # the norm overflowed, and leaves nothing to compare by
        return not math.isfinite(new[1])
    return bool(np.abs(old[:2] - new[:2]).max() <= tolerance * (old[1] + floor))
