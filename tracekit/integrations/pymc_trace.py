"""The objects that `pm.sample` takes for its trace.

At the end of a run PyMC loads the whole of any backend, unless that is a `ZarrTrace`. So `Backend`
inherits from that class, and has the members that `pm.sample` then uses, but none of its storage.
"""

import sys
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, NoReturn

import numpy as np
import pymc
from pymc.step_methods import CompoundStep
from pytensor.tensor import TensorVariable

from tracekit.errors import InputError, TargetError, warn
from tracekit.integrations.pymc_recording import Point, Recording, RecordingOptions, RunSize, Stats
from tracekit.models.pymc.pymc_private import IBaseTrace, ZarrTraceBase
from tracekit.trace import Trace

if TYPE_CHECKING:
    import xarray as xr


class Backend(ZarrTraceBase):  # type: ignore[misc]
    """Stores one run of PyMC's samplers. Only `sample` and `trace` are meant for users."""

    def __init__(self, options: RecordingOptions) -> None:
        self._options = options
        self._recording: Recording | None = None

    def sample(self, *args: object, **options: object) -> Trace:
        """Call `pm.sample` with this backend, and return the trace without loading its draws.

        After Ctrl-C it returns the chains that have come furthest, as PyMC does.
        """
        if options.get("nuts_sampler") not in (None, "pymc"):
            raise InputError(
                "Only PyMC's own samplers write to a backend. For NUTS in JAX, call "
                "tracekit.sample(model, target)."
            )
        if options.get("idata_kwargs"):
            raise InputError(
                "idata_kwargs would not reach the stored trace. Give dims and coords to the model, "
                "and call tracekit.log_likelihood afterwards."
            )
        try:
            pymc.sample(*args, **{"compute_convergence_checks": False, **options}, trace=self)
        except BaseException as error:
            if self._recording is not None:
                self._recording.end(error)
            raise
        if (trace := self._longest_chains()).status != "complete":
            warn(
                f"The run was stopped, and its chains have {self.trace.chain_draws} draws. "
                f"The result shows {trace.chains} of the chains; tracekit.open shows them all."
            )
        return trace

    @property
    def trace(self) -> Trace:
        """The stored trace, once `pm.sample` has returned."""
        trace = self._recording.end() if self._recording else None
        if trace is None:
            target = self._options.target
            raise TargetError(f"PyMC made no draw, so there is no trace at {target}. Sample again.")
        return trace

    def _longest_chains(self) -> Trace:
        """Select the chains that give the most draws when they are cut to one length."""
        trace = self.trace
        counts = np.array(trace.chain_draws)
        length = max(sorted(counts), key=lambda count: count * (counts >= count).sum())
        return trace.select_chains(np.flatnonzero(counts >= length))

    # The rest is what `pm.sample` uses of a `ZarrTrace`.

    sampling_time = 0.0

    def init_trace(
        self,
        chains: int,
        draws: int,
        tune: int,
        step: CompoundStep,
        model: pymc.Model,
        vars: Sequence[TensorVariable] | None,
        test_point: Point,
    ) -> None:
        """Prepare for a run, before its first draw."""
        if self._recording is not None:
            raise InputError("A backend stores one run. Call tracekit.pymc_backend for another.")
        size = RunSize(chains, tune, draws)
        self._recording = Recording(self._options, size, model, vars, step.stats_dtypes)
        self.straces = [_Chain(self._recording, chain) for chain in range(chains)]
        # The trace is closed as a stopped one if PyMC never reaches the end of the run.
        weakref.finalize(self, self._recording.end, KeyboardInterrupt())

    def split_warmup_groups(self) -> None:
        """Close the trace. PyMC calls this when sampling has ended."""
        if self._recording is not None:
            self._recording.end()

    @property
    def _sampling_state(self) -> "_SamplingState":
        return _SamplingState(draw_idx=np.array([len(chain) for chain in self.straces]))

    @property
    def tuning_steps(self) -> int:
        """The number of warmup iterations in each chain."""
        return self._recording.size.tune if self._recording else 0

    @property
    def posterior(self) -> "xr.Dataset":
        """The lazy posterior."""
        return self._longest_chains().posterior

    def to_inferencedata(self, save_warmup: bool = False) -> object:
        """Return the lazy trace as the type that this version of `pm.sample` returns."""
        tree = self._longest_chains().to_datatree()
        tree = tree.drop_nodes([g for g in tree if g.startswith("warmup_") and not save_warmup])
        if not pymc.__version__.startswith("5."):
            return tree
        import arviz

        return arviz.InferenceData(attrs=tree.attrs, **{g: tree[g].to_dataset() for g in tree})


class _SamplingState(dict[str, np.ndarray]):
    """How far each chain has come. PyMC 6 reads this as a dict, and PyMC 5 by its attributes."""

    @property
    def draw_idx(self) -> np.ndarray:
        return self["draw_idx"]

    @property
    def global_warnings(self) -> list[object]:
        return []


class _Chain(IBaseTrace):  # type: ignore[misc]
    """The object to which PyMC gives one chain's draws."""

    def __init__(self, recording: Recording, chain: int) -> None:
        self._recording, self.chain, self.varnames = recording, chain, recording.names
        self._earlier_error = sys.exception()

    def __len__(self) -> int:
        return int(self._recording.iterations[self.chain])

    def record(self, draw: Point, stats: Stats, **_: object) -> None:
        self._recording.record(self.chain, draw, stats)

    def get_values(self, *args: object, **options: object) -> NoReturn:
        raise InputError(
            "Earlier draws are not kept in memory. In a callback, use its `draw` argument, or "
            "read the trace with tracekit.open."
        )

    get_sampler_stats = point = get_values

    def close(self) -> None:
        """Commit or, if PyMC is handling an error, close the trace as a failed one.

        This is the only call that PyMC makes when it fails. After Ctrl-C it may start a new chain.
        """
        error = sys.exception()
        if isinstance(error, Exception) and error is not self._earlier_error:
            self._recording.end(error)
        else:
            self._recording.flush()
