"""The conformance suite as tests, of which only some run in `make test`. CI runs the rest too."""

import pytest

from tracekit_conformance import SinkConformance
from tracekit_conformance.rules import RULES

EXPENSIVE_RULES = {
    *("correctness.state-machine", "memory.flat", "memory.lazy", "memory.series"),
    *("backpressure.budget", "durability.kills", "durability.failed-writes"),
    *("durability.live-readers", "durability.one-writer"),
    *("concurrency.guests", "concurrency.fencing"),
}
"""These rules start child processes, or take seconds for another reason."""


class QuickConformance(SinkConformance):
    """The whole suite, with the expensive rules marked slow."""

    def pytest_generate_tests(self, metafunc):
        marks = {id: [pytest.mark.slow] if id in EXPENSIVE_RULES else [] for id in RULES}
        metafunc.parametrize("rule_id", [pytest.param(id, marks=marks[id]) for id in RULES])
