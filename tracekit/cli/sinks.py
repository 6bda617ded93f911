"""`tracekit sinks` and `tracekit conformance`."""

import dataclasses
import json
from typing import Annotated

from typer import Argument, Exit, Option

import tracekit
from tracekit.cli import options
from tracekit.cli.tables import print_table
from tracekit.validation import printable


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
    kills: Annotated[int, Option(min=1, metavar="N", help="How many kills to try.")] = 6,
    as_json: options.AsJson = False,
) -> None:
    """Check a sink against the rules that every sink must meet. Fails if any rule does."""
    import tracekit_conformance

    results, totals = [], {"passed": 0, "failed": 0, "skipped": 0}
    for result in tracekit_conformance.run(
        sink,
        prefix=prefix,
        storage_options=storage_options,
        sink_options=sink_options,
        rules=rule or None,
        kills=kills,
    ):
        results.append(dataclasses.asdict(result))
        totals[result.outcome] += 1
        if not as_json:  # a row at a time, as the suite takes a while
            mark = "FAILED" if result.outcome == "failed" else result.outcome
            print(f"{result.id:32} {mark:8} {printable(result.message)}".rstrip(), flush=True)
    if as_json:
        print(json.dumps({"sink": sink, **totals, "rules": results}, indent=2))
    else:
        print(", ".join(f"{count} {kind}" for kind, count in totals.items()))
    if totals["failed"]:
        raise Exit(1)
