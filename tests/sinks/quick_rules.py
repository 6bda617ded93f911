"""The conformance suite as tests, of which only some run in `make test`. CI runs the rest too."""

import unittest

import pytest

from tracekit_conformance import SinkConformance
from tracekit_conformance.rules import RULES

CRASH_RULES = [
    f"durability.{name}" for name in ("kills", "power-cuts", "failed-writes", "short-writes")
]
EXPENSIVE_RULES = {
    *CRASH_RULES,
    *("correctness.state-machine", "memory.flat", "memory.append", "memory.lazy", "memory.series"),
    *("backpressure.budget", "durability.live-readers", "durability.harmless-readers"),
    *("durability.one-writer", "concurrency.guests", "concurrency.fencing"),
}
"""These rules start child processes, or take seconds for another reason."""


class QuickConformance(SinkConformance):
    """The suite, with the expensive rules marked slow. None may go unchecked."""

    left_out = ()
    may_go_unchecked = ()

    def pytest_generate_tests(self, metafunc):
        ids = [id for id in RULES if id not in self.left_out]
        marks = {id: [pytest.mark.slow] if id in EXPENSIVE_RULES else [] for id in RULES}
        metafunc.parametrize("rule_id", [pytest.param(id, marks=marks[id]) for id in ids])

    @pytest.mark.filterwarnings("error:Not checked")
    def test_rule(self, rule_id):
        try:
            super().test_rule(rule_id)
        except unittest.SkipTest as skip:
            reason = str(skip)
            assert reason.startswith("Does not apply") or rule_id in self.may_go_unchecked, reason
