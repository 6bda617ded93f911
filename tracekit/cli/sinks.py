"""`tracekit sinks`."""

import json
from typing import Any

import tracekit
from tracekit.cli.options import AsJson
from tracekit.cli.tables import print_table


def sinks(as_json: AsJson = False) -> None:
    """List the installed sinks, and any that cannot be used."""
    entries: list[dict[str, Any]] = [
        {
            "name": sink.name,
            "provider": sink.provider,
            "description": sink.info.description if sink.info else "",
            "suffixes": list(sink.info.suffixes) if sink.info else [],
            "schemes": list(sink.info.schemes) if sink.info else [],
            "problem": sink.problem,
        }
        for sink in tracekit.sinks().values()
    ]
    if as_json:
        print(json.dumps(entries, indent=2))
        return
    print_table(
        ("sink", "endings", "reaches", "provider", "description"),
        [
            (
                entry["name"],
                " ".join(entry["suffixes"]),
                ", ".join(["local", *entry["schemes"]]).replace("*", "any fsspec URL")
                if not entry["problem"]
                else "",
                entry["provider"],
                f"UNUSABLE: {entry['problem']}" if entry["problem"] else entry["description"],
            )
            for entry in entries
        ],
    )
