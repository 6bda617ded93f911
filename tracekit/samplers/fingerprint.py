"""What a resumed run must match: its kernel's settings, and what its model computes.

A model's file may be moved or edited freely. It is the same model if its probes stay the same.
"""

import functools
import inspect
from collections.abc import Sequence
from importlib.metadata import version

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer.mcmc import MCMCKernel

from tracekit.errors import ResumeError
from tracekit.format.fingerprint import WHOLE_DENSITY
from tracekit.format.run_record import runner_version
from tracekit.machine import all_cores
from tracekit.models.arguments import Data
from tracekit.models.arithmetic import FULL_PRECISION, Arithmetic
from tracekit.models.cache import processor
from tracekit.models.compiling import compile_for_few_runs, runs_on_cpu
from tracekit.models.fingerprint import (
    checksum,
    checksums_agree,
    describe_digest,
    digest,
    probe_checksums,
    tolerances,
)
from tracekit.models.interface import Model, PyTree, Values, fixed_key
from tracekit.models.numpyro import KernelWithoutModel
from tracekit.models.numpyro_private import kernel_option
from tracekit.samplers.interface import Probe
from tracekit.samplers.programs import Programs
from tracekit.samplers.states import leaves_of, tree_of

RUNNER_VERSION = 4
"""It rises when the same call would give other draws. The first release stored none, and is 1."""

# The first release narrowed the user's arrays. Up to this, that only rounded its density.
_NARROWING_TOLERANCE = 1e-3


def describe_environment(model: Model, device: jax.Device) -> dict[str, object]:
    """Return the entries of `Trace.settings` for the precision, the hardware and the libraries."""
    return {
        "precision": jnp.result_type(float).name,
        "matmul_precision": Arithmetic.current().matmul_precision or FULL_PRECISION,
        "device": device.device_kind,
        "processor": processor(),
        "versions": {name: version(name) for name in (model.library, "numpyro", "jax", "jaxlib")},
        "runner_version": RUNNER_VERSION,
    }


def kernel_settings(kernel: MCMCKernel) -> dict[str, str]:
    """Return the arguments of a kernel's constructor, as far as it has kept them."""
    settings: dict[str, str] = {}
    for name in inspect.signature(type(kernel).__init__).parameters:
        value = kernel_option(kernel, name)
        if isinstance(value, MCMCKernel):
            settings |= {name: type(value).__name__, **kernel_settings(value)}
        elif name == "init_strategy":
            settings[name] = _strategy_name(value)
        elif not callable(value):
            settings["target_accept" if name == "target_accept_prob" else name] = str(_plain(value))
    return settings


def _plain(value: object) -> object:
    """Return a setting in a form that prints the same in every process."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, MCMCKernel):
        return [type(value).__name__, kernel_settings(value)]
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value if value is None or isinstance(value, int | float | str) else digest(value)


def _strategy_name(strategy: object) -> str:
    """Name an `init_strategy`, so that init_to_median and init_to_median() are the same."""
    if not isinstance(strategy, functools.partial):
        return str(getattr(strategy, "__name__", type(strategy).__name__))
    defaults = inspect.signature(strategy.func).parameters
    given = {
        name: value
        for name, value in strategy.keywords.items()
        if name not in defaults or digest(value) != digest(defaults[name].default)
    }
    return _strategy_name(strategy.func) + (digest(given) or "")


class ModelChecksum:
    """Makes and repeats probes: checksums of the stored values and the density at a position."""

    def __init__(
        self, programs: Programs, stored: Sequence[str], environment: dict[str, str]
    ) -> None:
        self._programs, self._stored, self._environment = programs, stored, environment
        traced = jax.jit(self._checksums).trace(programs.position, programs.data)
        self._program = compile_for_few_runs(traced)

    def probe(self, position: PyTree) -> Probe:
        """Evaluate the model at one chain's position."""
        return {
            "position": leaves_of(position),
            "digests": jax.device_get(self._program(position, self._programs.data)),
            "environment": self._environment,
            "cores": all_cores(),
            "runner_version": RUNNER_VERSION,
        }

    def repeat(self, stored: Sequence[Probe]) -> tuple[list[Probe], list[str]]:
        """Return the stored probes as they come out now, and a phrase for each difference."""
        probes = [self.probe(tree_of(was["position"], self._programs.position)) for was in stored]
        found = [line for pair in zip(stored, probes, strict=True) for line in self._changes(*pair)]
        return probes, list(dict.fromkeys(found))

    def _changes(self, was: Probe, now: Probe) -> list[str]:
        tolerance, floor = tolerances().same_program, 0
        if was["environment"] != now["environment"]:
            tolerance, floor = tolerances().other_machine, 1
        elif (
            any(was.get(key) != now[key] for key in ("cores", "runner_version"))
            or not runs_on_cpu()
        ):
            tolerance, floor = tolerances().other_cores, 1
        was_narrowed = runner_version(was) == 1 and self._programs.needs_own_arrays
        if was_narrowed:
            tolerance, floor = max(tolerance, _NARROWING_TOLERANCE), 1
        old, new = was["digests"], now["digests"]
        changes = [
            f"{describe_digest(key)} differs at a stored position"
            for key in old
            if key not in new or not checksums_agree(old[key], new[key], tolerance, floor)
        ] + [f"{describe_digest(key)} is new" for key in new if key not in old]
        if changes and was_narrowed:
            raise ResumeError(
                "This run cannot be resumed. tracekit 0.1.0 converted the model's arrays to 32 "
                f"bits before the model used them, and with the original arrays {changes[0]}. "
                "Unless you have changed the model since, the stored draws are wrong. Nothing was "
                "changed. Start again with overwrite=True (--overwrite) in place of resume."
            )
        return changes

    def _checksums(self, position: PyTree, data: Data) -> Values:
        programs, model = self._programs, self._programs.kernel.model
        values = programs.values.at(fixed_key(), position, data)
        found = probe_checksums(model, values, programs.arguments.with_arrays(data), self._stored)
        if isinstance(model, KernelWithoutModel) and model.potential_fn:
            found[WHOLE_DENSITY] = checksum(model.potential_fn(position))
        return found
