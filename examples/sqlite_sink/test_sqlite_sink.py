from tracekit_conformance import SinkConformance


class TestSQLiteSink(SinkConformance):
    sink = "sqlite"
