"""The verdict on a run's draws, as users get it and as it is stored."""

import html
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tracekit.errors import FormatError
from tracekit.format.manifest import Manifest
from tracekit.validation import describe, printable

VERDICT = "verdict"
"""The key in a complete run's `Manifest.progress` for `Verdict.to_dict()`."""

UNMET_TARGET = "unmet_target"
"""The key in `Manifest.progress` for what the last check of `until` found wanting."""


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong with a run, or worth knowing about it, and where it lies."""

    kind: str
    """A word for a program to read, such as "divergences". docs/convergence.md lists them."""
    message: str
    """What was found, and what to try next."""
    variables: list[str] = field(default_factory=list)
    """The variables concerned, the likeliest culprit first. The log density is "lp"."""
    indices: list[list[int]] = field(default_factory=list)
    """For each of `variables`, the index of its worst element. A scalar's is empty."""
    chains: list[int] = field(default_factory=list)
    """The chains concerned, if some are in particular. A view's keep their stored numbers."""
    is_fault: bool = True
    """False for a note, which says something about the model and leaves the verdict ok."""


@dataclass(frozen=True, repr=False)
class Verdict:
    """Whether a trace's draws can be trusted and, if not, where to look. It is true if it is ok."""

    findings: list[Finding]
    """The faults, the worst first, and then the notes."""
    checked: str
    """A sentence on what was examined."""

    @property
    def ok(self) -> bool:
        """Whether the chains could be judged, and no fault was found."""
        return not any(finding.is_fault for finding in self.findings)

    def to_dict(self) -> dict[str, Any]:
        """Return it in plain types, as `tracekit diagnose --json` prints it."""
        findings = [
            {
                "kind": finding.kind,
                "message": finding.message,
                "variables": finding.variables,
                "indices": finding.indices,
                "chains": finding.chains,
                "is_fault": finding.is_fault,
            }
            for finding in self.findings
        ]
        return {"ok": self.ok, "findings": findings, "checked": self.checked}

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        lines = [f"{headline(self)} {self.checked}".strip()]
        lines += [f"- {as_line(finding)}" for finding in self.findings]
        return "\n".join(
            textwrap.fill(printable(line), 100, subsequent_indent="  ", break_on_hyphens=False)
            for line in lines
        )

    def _repr_html_(self) -> str:
        items = "".join(f"<li>{html.escape(as_line(each))}</li>" for each in self.findings)
        return (
            f'<div style="border-left: 4px solid {"#2e7d32" if self.ok else "#c62828"}; '
            f'padding-left: 1em"><p><b>{html.escape(headline(self))}</b> '
            f"{html.escape(self.checked)}</p><ul>{items}</ul></div>"
        )


def outcome(verdict: Verdict) -> str:
    """Return "ok", or a phrase such as "not ok (divergences)"."""
    kinds = dict.fromkeys(finding.kind for finding in verdict.findings if finding.is_fault)
    return f"not ok ({', '.join(kinds)})" if kinds else "ok"


def headline(verdict: Verdict) -> str:
    """Return a sentence such as "Verdict: ok."."""
    return f"Verdict: {outcome(verdict)}."


def as_line(finding: Finding) -> str:
    """Return a finding's message, marked if it is only a note."""
    return finding.message if finding.is_fault else f"Note: {finding.message}"


def stored_verdict(manifest: Manifest) -> Verdict | None:
    """Return the verdict that a complete run ended with. No view has one."""
    if manifest.status != "complete" or VERDICT not in manifest.progress:
        return None
    try:
        stored = manifest.progress[VERDICT]
        return Verdict(list(map(_read_finding, stored["findings"])), str(stored["checked"]))
    except (LookupError, TypeError, ValueError) as error:
        raise FormatError(
            f"The trace's verdict is damaged ({describe(error)}). `diagnose` computes it again."
        ) from error


def _read_finding(stored: Mapping[str, Any]) -> Finding:
    return Finding(
        kind=str(stored["kind"]),
        message=str(stored["message"]),
        variables=list(map(str, stored["variables"])),
        indices=[list(map(int, index)) for index in stored["indices"]],
        chains=list(map(int, stored["chains"])),
        is_fault=bool(stored["is_fault"]),
    )
