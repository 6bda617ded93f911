"""`tracekit sinks` and `tracekit conformance`."""

import dataclasses
import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

import tracekit
from tracekit.cli import options
from tracekit.cli.options import print_table
from tracekit.validation import printable

if TYPE_CHECKING:
    from tracekit_conformance import Result


def sinks(as_json: options.AsJson = False) -> None:
    """List the installed sinks, and any that cannot be used."""
    entries, rows = [], []
    for sink in tracekit.sinks().values():
        description = sink.info.description if sink.info else ""
        suffixes, schemes = (sink.info.suffixes, sink.info.schemes) if sink.info else ((), ())
        entries.append(
            {
                "name": sink.name,
                "provider": sink.provider,
                "description": description,
                "suffixes": suffixes,
                "schemes": schemes,
                "problem": sink.problem,
            }
        )
        reaches = ", ".join(["local", *schemes]).replace("*", "any fsspec URL")
        if sink.problem:
            reaches, description = "", f"UNUSABLE: {sink.problem}"
        rows.append((sink.name, " ".join(suffixes), reaches, sink.provider, description))
    if as_json:
        print(json.dumps(entries, indent=2))
    else:
        print_table(("sink", "endings", "reaches", "provider", "description"), rows)


def conformance(
    sink: Annotated[
        str, Argument(metavar="SINK", help="A sink's name, or module:name of a SinkInfo.")
    ],
    prefix: Annotated[
        str | None,
        Option("--prefix", "--target", metavar="URL", help="A folder or URL to work under."),
    ] = None,
    storage_options: options.StorageOptions = None,
    sink_options: options.SinkOptions = None,
    rule: Annotated[
        list[str] | None, Option(metavar="ID", help="Only this rule or family; repeatable.")
    ] = None,
    kills: Annotated[
        int, Option(min=1, metavar="N", help="How many real kills, if no tracer can run.")
    ] = 6,
    as_json: options.AsJson = False,
) -> None:
    """Check a sink against the rules that every sink must meet. Fails if any rule does."""
    import tracekit_conformance

    results = []
    for result in tracekit_conformance.run(
        sink,
        prefix=prefix,
        storage_options=storage_options,
        sink_options=sink_options,
        rules=rule or None,
        kills=kills,
    ):
        results.append(result)
        if not as_json:  # a row at a time, as the suite takes a while
            print(_row(result), flush=True)
    outcomes = [result.outcome for result in results]
    totals = {kind: outcomes.count(kind) for kind in ("passed", "failed", "skipped")}
    guarantees = tracekit_conformance.guarantees(results)
    if as_json:
        rules = [dataclasses.asdict(result) for result in results]
        report = {"sink": sink, **totals, "guarantees": guarantees, "rules": rules}
        print(json.dumps(report, indent=2))
    else:
        print(", ".join(f"{count} {kind}" for kind, count in totals.items()))
        print(_last_line(guarantees))
    if totals["failed"]:
        raise Exit(1)


def _row(result: "Result") -> str:
    """Return a rule's line in the table."""
    mark, note = "FAILED" if result.outcome == "failed" else result.outcome, result.message
    if result.outcome == "passed" and result.not_checked:
        note = f"Not checked: {result.not_checked}."
    elif result.states:
        note = f"{result.states:,} cases"
    return f"{result.id:32} {mark:8} {printable(note)}".rstrip()


def _last_line(guarantees: Mapping[str, str]) -> str:
    """Say which guarantees were shown, and how it stands with the others."""
    sentences = []
    for standing in ("shown", "partly shown", "failed", "not checked"):
        names = ", ".join(name for name, found in guarantees.items() if found == standing)
        if names or standing == "shown":
            sentences.append(f"{standing.capitalize()}: {names or 'nothing'}.")
    return " ".join(sentences)
