"""What `pm.sample` expects of a trace.

PyMC loads the whole of any backend at the end, unless that is a `ZarrTrace`. So this passes for
one, and has the members that `pm.sample` then uses, though none of its storage.
"""

import sys
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np
import pymc
from pymc.backends.base import IBaseTrace

from tracekit.errors import InputError, TargetError, warn
from tracekit.integrations.pymc_recording import Order, Recording, Stats
from tracekit.read.trace import Trace

_BASE: Any = getattr(pymc.backends, "_ZarrTraceBase", None) or pymc.backends.ZarrTrace


class Backend(_BASE):  # type: ignore[misc]
    def __init__(self, order: Order) -> None:
        self._order = order
        self._recording: Recording | None = None

    def sample(self, *args: Any, **options: Any) -> Trace:
        """`pm.sample` into this backend, with nothing loaded at the end.

        After Ctrl-C it returns, as PyMC does, the chains that have come furthest.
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
        if (trace := self._longest()).status != "complete":
            warn(
                f"The run was stopped with {self.trace.chain_draws} draws in its chains. "
                f"This is a view of {trace.chains} of them; tracekit.open has all."
            )
        return trace

    @property
    def trace(self) -> Trace:
        """Once `pm.sample` has returned."""
        trace = self._recording.end() if self._recording else None
        if trace is None:
            target = self._order.destination.target
            raise TargetError(f"PyMC made no draw, so there is no trace at {target}. Sample again.")
        return trace

    # The rest is for PyMC to call.

    def init_trace(
        self, chains: int, draws: int, tune: int, step: Any, model: Any, vars: Any, test_point: Any
    ) -> None:
        if self._recording is not None:
            raise InputError("A backend stores one run. Call tracekit.pymc_backend for another.")
        self._recording = recording = Recording(
            self._order, model, vars, step, (chains, tune, draws)
        )
        self.straces = [_Chain(recording, chain) for chain in range(chains)]
        weakref.finalize(self, recording.end, KeyboardInterrupt())  # if PyMC never gets to its end

    def split_warmup_groups(self) -> None:
        if self._recording is not None:
            self._recording.end()

    @property
    def _sampling_state(self) -> "_SamplingState":
        return _SamplingState(draw_idx=np.array([len(chain) for chain in self.straces]))

    @property
    def tuning_steps(self) -> int:
        return self._recording.tune if self._recording else 0

    @property
    def posterior(self) -> Any:
        return self._longest().posterior

    sampling_time = 0.0

    def to_inferencedata(self, save_warmup: bool = False) -> Any:
        tree = self._longest().to_datatree()
        tree = tree.drop_nodes([g for g in tree if g.startswith("warmup_") and not save_warmup])
        if not pymc.__version__.startswith("5."):
            return tree
        import arviz

        return arviz.InferenceData(attrs=tree.attrs, **{g: tree[g].to_dataset() for g in tree})

    def _longest(self) -> Trace:
        """After Ctrl-C, as in PyMC: the chains that have the most draws when cut to one length."""
        trace = self.trace
        counts = np.array(trace.chain_draws)
        length = max(sorted(counts), key=lambda count: count * (counts >= count).sum())
        return trace.select_chains(np.flatnonzero(counts >= length))


class _SamplingState(dict[str, Any]):
    """PyMC 6 reads items, and PyMC 5 attributes."""

    @property
    def draw_idx(self) -> Any:
        return self["draw_idx"]

    @property
    def global_warnings(self) -> list[Any]:
        return []


class _Chain(IBaseTrace):  # type: ignore[misc]
    def __init__(self, recording: Recording, chain: int) -> None:
        self._recording, self.chain, self.varnames = recording, chain, recording.names
        self._earlier_error = sys.exception()

    def __len__(self) -> int:
        return int(self._recording.counts[self.chain])

    def record(self, draw: Mapping[str, Any], stats: Stats, **_: Any) -> None:
        self._recording.record(self.chain, draw, stats)

    def get_values(self, *args: Any, **options: Any) -> Any:
        raise InputError(
            "Earlier draws are not in memory. In a callback use `draw`, or tracekit.open."
        )

    get_sampler_stats = point = get_values

    def close(self) -> None:
        """The only call that PyMC makes when it fails. After Ctrl-C it may start another chain."""
        error = sys.exception()
        if isinstance(error, Exception) and error is not self._earlier_error:
            self._recording.end(error)
        else:
            self._recording.flush()
