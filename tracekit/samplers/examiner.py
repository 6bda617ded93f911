"""The `Examiner` of a run in JAX: its probes, and its checks of data, starts and rounding."""

import threading
from collections.abc import Mapping, Sequence

import jax
import numpy as np

from tracekit.errors import ModelError, ResumeError
from tracekit.format.checkpoint import load_probes
from tracekit.format.fit import Checksums, Probe
from tracekit.format.migrate import NARROWED_ARRAYS, Support, was_narrowed
from tracekit.format.run_record import PrecisionReason
from tracekit.format.schema import Schema
from tracekit.models.checks import may_fail, model_errors
from tracekit.models.comparison import differences_from_fit
from tracekit.models.compiling import (
    Arithmetic,
    local_devices,
)
from tracekit.models.data_checks import check_data, explain_bad_start
from tracekit.models.interface import Model
from tracekit.models.numpyro.model import Potential
from tracekit.models.probes import Prober
from tracekit.models.rounding import REMEDY, RoundingCheck, may_be_rounded
from tracekit.read.source import StoredSource
from tracekit.samplers.interface import (
    State,
)
from tracekit.samplers.kernel import energy_states
from tracekit.samplers.kernels import ReadyKernel
from tracekit.samplers.programs import Programs
from tracekit.samplers.states import leaves_of
from tracekit.validation import printable

_CHAINS_CHECKED_FOR_ROUNDING = 4  # of each batch
_WHY_FLOAT32 = {
    PrecisionReason.MODEL: "The model runs only in float32, for a dtype that it or its data fix. ",
    PrecisionReason.WARM_START: "The run took float32 from warm_start. Pass precision='float64'. ",
}


class JaxExaminer:
    """Implements `Examiner`, which documents the methods. Making one checks the model's data."""

    def __init__(self, model: Model, programs: Programs) -> None:
        self._model, self._programs, self._settings = model, programs, programs.kernel.settings
        self._arithmetic, self._device = Arithmetic.current(), local_devices()[0]
        self._lock = threading.Lock()
        arguments, terms = programs.arguments, model.inspector.random_terms
        self._rounding = None
        if may_be_rounded(check_data(model, arguments, terms, {}, model.names("observed"))):
            density = programs.kernel.model.density.log_density
            self._rounding = RoundingCheck(
                model, arguments, density, programs.position, programs.data
            )

    def prepare_probes(self, schema: Schema) -> None:
        """Compile the probes of the values that the run stores or leaves out."""
        programs, density = self._programs, self._model.density
        stored = (variable for variable in schema.variables if variable.group == "posterior")
        self._prober = Prober(
            programs.kernel.model,
            programs.arguments,
            programs.data,
            programs.position,
            names=[variable.name for variable in (*stored, *schema.unstored)],
            potential_fn=density.potential_fn if isinstance(density, Potential) else None,
        )

    def check_start(self, state: State, chains: range) -> None:
        """Refuse a start at which the density or its gradient is not finite, or badly rounded."""
        is_valid = np.ones(self._programs.width, bool)
        for part in energy_states(state):
            numbers = part.potential_energy, part.z, getattr(part, "z_grad", ())
            for leaf in jax.tree.leaves(numbers):
                is_valid &= np.isfinite(np.asarray(leaf)).reshape(len(is_valid), -1).all(axis=1)
        if not is_valid[: len(chains)].all():  # The last batch may have spare chains.
            chain = chains[int(is_valid.argmin())]
            if reasons := self._model.inspector.take_failures():
                reason = printable(reasons.most_common()[0][0].message)
                raise ModelError(
                    f"Chain {chain} found no start. {reason}. Give initial_values that suit it."
                )
            raise explain_bad_start(self._model, self._programs.starts.hint(chain)) or ModelError(
                f"Chain {chain} found no start at which the log density and its gradient are "
                "finite. Give initial_values that suit the model."
            )
        self._check_rounding(state, at_start=True)

    def measure_rounding(self, state: State) -> float:
        with (
            self._arithmetic.active(),
            jax.default_device(self._device),
            model_errors("Evaluating the model"),
        ):
            return self._check_rounding(state, at_start=False)

    def probe(self, state: State) -> Probe:
        with self._arithmetic.active(), model_errors("Evaluating the model"):
            (position,) = self._programs.first_positions(state, 1)
            return self._prober.probe(position, leaves_of(position))

    def probe_differences(self, probes: Sequence[Probe]) -> list[str]:
        return [each.message for probe in probes for each in self._prober.differences(probe)]

    def landmarks(self) -> Sequence[Checksums]:
        with may_fail("Evaluating the model at its landmarks"):
            return self._prober.landmarks()
        return []

    def prior_only(self) -> Sequence[str]:
        return self._prober.prior_only()

    def differences(self, store: StoredSource) -> list[str]:
        found = [d.message for d in differences_from_fit(store, self._model, prober=self._prober)]
        probes = load_probes(store.manifest, store.read_region) if found else []
        if self._programs.needs_own_arrays and any(map(was_narrowed, probes)):
            raise ResumeError(
                f"This run cannot be resumed, as {found[0]}. {NARROWED_ARRAYS} Nothing was "
                "changed. Start again with overwrite=True (--overwrite) in place of resume."
            )
        return found

    def exact_supports(self) -> Mapping[str, Support]:
        if isinstance(self._programs.kernel, ReadyKernel):
            return {}
        found = self._model.inspector.exact_supports()
        centred = self._settings.reparameterized or ()  # Their priors have always been exact.
        return {name: support for name, support in found.items() if name not in centred}

    def _check_rounding(self, state: State, *, at_start: bool) -> float:
        """Return the largest error from rounding, or raise if it matters and was not asked for."""
        if self._rounding is None:
            return 0.0
        with self._lock:  # Its memory is in no thread's plan.
            positions = self._programs.first_positions(state, _CHAINS_CHECKED_FOR_ROUNDING)
            found = list(map(self._rounding.measure, positions))
        reason, is_float32 = self._settings.precision_reason, not self._arithmetic.x64
        was_asked_for = is_float32 and reason == PrecisionReason.GIVEN
        harmful = [each for each in found if each.matters(at_start=at_start)]
        if harmful and not was_asked_for:
            why = _WHY_FLOAT32[reason] if is_float32 else ""
            raise ModelError(f"{max(harmful)}, so the draws would be wrong. {why}{REMEDY}")
        return max(found).error
