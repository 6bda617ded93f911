"""Run and store large MCMC in fixed memory. The names listed here are the whole public API."""

import importlib
import sys
import typing

if sys.platform == "win32":
    raise ImportError(
        "tracekit needs the locks, signals and atomic renames of Linux or macOS. "
        "On Windows, install it in WSL (the Windows Subsystem for Linux)."
    )

from tracekit.analysis.calibration import loo_pit
from tracekit.analysis.comparison import compare
from tracekit.analysis.derived import log_likelihood, log_prior, posterior_predictive
from tracekit.analysis.diagnose import diagnose
from tracekit.analysis.export import export
from tracekit.analysis.loo import loo
from tracekit.analysis.prior import prior_predictive
from tracekit.analysis.report import report
from tracekit.analysis.sensitivity import prior_sensitivity
from tracekit.analysis.summary import summary
from tracekit.errors import (
    BackpressureTimeout,
    BudgetError,
    ClusterError,
    FormatError,
    InputError,
    ModelError,
    ResumeError,
    SinkError,
    TargetError,
    TracekitError,
    TracekitWarning,
)
from tracekit.format.arrays import ArraySpec, Block, Layout, Piece, Region, split_region
from tracekit.format.manifest import Manifest
from tracekit.format.schema import Schema, Variable
from tracekit.format.verdict import Finding, Verdict
from tracekit.integrations.pymc_backend import pymc_backend
from tracekit.integrations.pymc_sampler import pymc_sampler
from tracekit.models.frontends import LogDensity
from tracekit.models.stan.source import StanModel
from tracekit.protocol import (
    ConcurrentSink,
    EditableSink,
    SinkInfo,
    SwappingSink,
    TraceSink,
    hookimpl,
)
from tracekit.registry import sinks
from tracekit.run.api import sample
from tracekit.target import Target
from tracekit.trace import Trace, concat, open
from tracekit.waiting import note_progress
from tracekit.write.convert import convert
from tracekit.write.removing import remove
from tracekit.write.verify import verify
from tracekit.write.writer import TraceWriter

__all__ = [
    "ArraySpec",
    "BackpressureTimeout",
    "Block",
    "BudgetError",
    "ClusterError",
    "ConcurrentSink",
    "EditableSink",
    "Finding",
    "FormatError",
    "InputError",
    "Layout",
    "LogDensity",
    "Manifest",
    "ModelError",
    "Piece",
    "Region",
    "ResumeError",
    "Schema",
    "SinkError",
    "SinkInfo",
    "StanModel",
    "SwappingSink",
    "Target",
    "TargetError",
    "Trace",
    "TraceSink",
    "TraceWriter",
    "TracekitError",
    "TracekitWarning",
    "Variable",
    "Verdict",
    "compare",
    "concat",
    "convert",
    "diagnose",
    "export",
    "hookimpl",
    "log_likelihood",
    "log_prior",
    "loo",
    "loo_pit",
    "note_progress",
    "open",
    "posterior_predictive",
    "prior_predictive",
    "prior_sensitivity",
    "pymc_backend",
    "pymc_sampler",
    "remove",
    "report",
    "sample",
    "sinks",
    "split_region",
    "summary",
    "verify",
]


if typing.TYPE_CHECKING:  # a type checker that saw `__getattr__` would accept any name
    from tracekit import sinkkit as sinkkit
else:

    def __getattr__(name: str) -> object:
        """Import `tracekit.sinkkit` on first use, as only adapters need it."""
        if name == "sinkkit":
            return importlib.import_module("tracekit.sinkkit")
        raise AttributeError(f"module 'tracekit' has no attribute {name!r}")
