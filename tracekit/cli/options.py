"""The options that several commands share."""

from typing import Annotated

from typer import Argument, Option

from tracekit.errors import InputError
from tracekit.read.trace import Trace

AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Budget = Annotated[str, Option(metavar="SIZE", help="Such as 512MiB or '2 GB'.")]
Chains = Annotated[str | None, Option(metavar="0,1,...", help="Only these chains.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace a trace at TARGET.")]
Progress = Annotated[bool, Option(help="Show progress.")]
SinkName = Annotated[str | None, Option(metavar="NAME", help="By default, from TARGET's ending.")]
SinkOptions = Annotated[str | None, Option(metavar="JSON", help="Such as compression.")]
StorageOptions = Annotated[str | None, Option(metavar="JSON", help="How to reach a URL.")]
Source = Annotated[str, Argument(metavar="TARGET", help="The trace.")]
VarNames = Annotated[
    list[str] | None, Option(metavar="NAMES", help="Only these; repeat it or use commas.")
]


def chosen_chains(trace: Trace, given: str | None) -> Trace:
    if given is None:
        return trace
    if not all(map(str.isdecimal, numbers := given.replace(",", " ").split())):
        raise InputError(f"--chains takes numbers with commas, such as 0,2, not {given!r}.")
    return trace.select_chains(map(int, numbers))


def split_names(given: list[str] | None) -> list[str] | None:
    return [name.strip() for text in given for name in text.split(",") if name] if given else None
