"""`tracekit conformance`."""

import dataclasses
import json
from typing import Annotated

import typer

from tracekit.cli.data import json_option
from tracekit.cli.options import AsJson, SinkOptions, StorageOptions
from tracekit.validation import printable


def conformance(
    sink: Annotated[
        str, typer.Argument(metavar="SINK", help="A sink's name, or module:name of a SinkInfo.")
    ],
    prefix: Annotated[
        str | None,
        typer.Option("--prefix", "--target", metavar="URL", help="A folder or URL to work under."),
    ] = None,
    storage_options: StorageOptions = None,
    sink_options: SinkOptions = None,
    rule: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="Only this rule or family; repeatable.")
    ] = None,
    kills: Annotated[int, typer.Option(min=1, metavar="N", help="How many kills to try.")] = 6,
    as_json: AsJson = False,
) -> None:
    """Hold a sink to the rules that every sink must meet. Fails if any rule does."""
    import tracekit_conformance

    results = []
    for result in tracekit_conformance.run(
        sink,
        prefix=prefix,
        storage_options=json_option("--storage-options", storage_options),
        sink_options=json_option("--sink-options", sink_options),
        rules=rule or None,
        kills=kills,
    ):
        results.append(result)
        if not as_json:  # a row at a time, as the suite takes a while
            mark = "FAILED" if result.outcome == "failed" else result.outcome
            print(f"{result.id:32} {mark:8} {printable(result.message)}".rstrip(), flush=True)
    outcomes = [result.outcome for result in results]
    totals = {kind: outcomes.count(kind) for kind in ("passed", "failed", "skipped")}
    if as_json:
        rules = [dataclasses.asdict(result) for result in results]
        print(json.dumps({"sink": sink, **totals, "rules": rules}, indent=2))
    else:
        print(", ".join(f"{count} {kind}" for kind, count in totals.items()))
    if totals["failed"]:
        raise typer.Exit(1)
