"""Starting a search from a rule, and turning its findings into the rule's outcome."""

import importlib
import sys

from tracekit_conformance.crashes.search import Finding
from tracekit_conformance.harness import Harness, NotChecked
from tracekit_conformance.rules import Evidence, RuleFailed


def search_in_child(harness: Harness, module: str, task: str, *arguments: object) -> Evidence:
    """Run a task that needs the tracer. It is named, as only Linux can import its module."""
    if harness.is_remote or sys.platform != "linux":
        raise NotChecked("the tracer needs a local folder on Linux")
    function = getattr(importlib.import_module(f"tracekit_conformance.crashes.{module}"), task)
    with harness.start_child(function, *arguments) as child:
        return evidence_of([Finding(*finding) for finding in child.receive()])


def evidence_of(findings: list[Finding]) -> Evidence:
    """Fail at the first finding of harm, or else return how much was tried."""
    # If the log of one workload is not whole, then what seems to be harm in another may not be.
    for finding in findings:
        if finding.not_checked:
            raise NotChecked(finding.not_checked)
    for finding in findings:
        if finding.problem:
            raise RuleFailed(finding.problem, finding.hint)
    return Evidence(states=sum(finding.tried for finding in findings))
