"""Run and store large MCMC in fixed memory. The names listed here are the whole public API."""

from tracekit.analysis.derived import log_likelihood, posterior_predictive
from tracekit.analysis.loo import loo
from tracekit.analysis.report import report
from tracekit.analysis.summary import summary
from tracekit.arrays import ArraySpec, Block, Layout, Piece, Region, split_region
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
from tracekit.manifest import Manifest
from tracekit.opening import open
from tracekit.protocol import (
    ConcurrentSink,
    EditableSink,
    SinkInfo,
    SwappingSink,
    TraceSink,
    hookimpl,
)
from tracekit.pymc.api import pymc_backend
from tracekit.registry import sinks
from tracekit.runner.api import sample
from tracekit.runner.frontends.log_density import LogDensity
from tracekit.schema import Schema, Variable
from tracekit.target import Target
from tracekit.trace.trace import Trace
from tracekit.transfer.convert import convert
from tracekit.transfer.verify import verify
from tracekit.waiting import note_progress
from tracekit.writer.writer import TraceWriter

__all__ = [
    "ArraySpec",
    "BackpressureTimeout",
    "Block",
    "BudgetError",
    "ClusterError",
    "ConcurrentSink",
    "EditableSink",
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
    "SwappingSink",
    "Target",
    "TargetError",
    "Trace",
    "TraceSink",
    "TraceWriter",
    "TracekitError",
    "TracekitWarning",
    "Variable",
    "convert",
    "hookimpl",
    "log_likelihood",
    "loo",
    "note_progress",
    "open",
    "posterior_predictive",
    "pymc_backend",
    "report",
    "sample",
    "sinks",
    "split_region",
    "summary",
    "verify",
]
