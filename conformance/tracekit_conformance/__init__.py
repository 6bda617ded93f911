"""The rules that every tracekit sink must meet. Run them with `tracekit conformance SINK`."""

from tracekit_conformance.report import Result, guarantees
from tracekit_conformance.suite import SinkConformance, run

__all__ = ["Result", "SinkConformance", "guarantees", "run"]
