"""The rules that every tracekit sink must meet. Run them with `tracekit conformance SINK`."""

from tracekit_conformance.suite import Result, SinkConformance, run

__all__ = ["Result", "SinkConformance", "run"]
