"""What the commands share: their options, and printing a table."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from rich.console import Console
from rich.table import Table
from rich.text import Text
from typer import Argument, CallbackParam, Option

from tracekit.errors import ClusterError, InputError
from tracekit.redaction import errors_without_secrets
from tracekit.tables.files import parse_json
from tracekit.target import Target
from tracekit.trace import Trace
from tracekit.validation import describe, printable, require_package, without_credentials

if TYPE_CHECKING:
    from distributed import Client

JsonObject = dict[str, Any] | None


def json_option(flag: str, text: str | None) -> object:
    """Parse an option's JSON, given in place or in a file. It may be secret, so is never quoted."""
    if text is None:
        return None
    if text.lstrip().startswith(("{", "[")):
        return parse_json(text, flag, "keys and text need double quotes")
    try:
        content = Path(text).expanduser().read_bytes()
    except OSError:
        raise InputError(f"{flag} takes JSON text, or a file that exists and holds it.") from None
    return parse_json(content, f"The file of {flag}", "correct the file")


def json_flag(help_text: str) -> object:
    """Declare an option that takes JSON text, or the name of a file that holds it."""

    def parse(param: CallbackParam, text: str | None) -> object:
        return json_option(param.opts[0], text)

    # Not as the `parser`: typer would quote the text in its error, and the text may be secret.
    return Option(metavar="JSON", help=help_text, parser=str, callback=parse)


def _split_names(given: list[str] | None) -> list[str] | None:
    """Return the names in an option that may be repeated, and may have commas."""
    return [name.strip() for text in given for name in text.split(",") if name] if given else None


AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Chains = Annotated[str | None, Option(metavar="0,1,...", help="Only these chains.")]
DataFiles = Annotated[
    list[str] | None,
    Option(
        metavar="FILE", help="The model's arguments: a table, JSON, NPZ or R's dump. Repeatable."
    ),
]
MemoryBudget = Annotated[str, Option(metavar="SIZE", help="Such as 512MiB or '2 GB'.")]
Missing = Annotated[
    Literal["refuse", "drop"],
    Option(help="What to do with a row that lacks a cell the model takes."),
]
ModelArgument = Annotated[
    str,
    Argument(
        metavar="MODEL.py[:name]",
        help="A file, and the model or kernel in it. The name defaults to `model`.",
    ),
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace a trace at TARGET.")]
Progress = Annotated[bool, Option(help="Show progress.")]
ReportOutput = Annotated[str, Option("--output", "-o", metavar="FILE", help="The page to write.")]
Scheduler = Annotated[
    str | None, Option(metavar="ADDRESS", help="Work on this Dask cluster; or its scheduler file.")
]
SinkName = Annotated[str | None, Option(metavar="NAME", help="By default, from TARGET's ending.")]
SinkOptions = Annotated[JsonObject, json_flag("Such as compression.")]
StorageOptions = Annotated[JsonObject, json_flag("How to reach a URL.")]
SummaryOutput = Annotated[
    str | None, Option("--output", "-o", metavar="FILE", help="Write all rows, as .csv or .json.")
]
TraceArgument = Annotated[str, Argument(metavar="TARGET", help="The trace.")]
TraceArguments = Annotated[
    list[str], Argument(metavar="TARGET", help="The trace, or the CSV files of a run of Stan.")
]
VarNames = Annotated[
    list[str] | None,
    Option(metavar="NAMES", help="Only these; repeat it or use commas.", callback=_split_names),
]


def chosen_chains(trace: Trace, given: str | None) -> Trace:
    """Return a view of the chains that `--chains` lists, or the whole trace without it."""
    if given is None:
        return trace
    if not all(map(str.isdecimal, numbers := given.replace(",", " ").split())):
        raise InputError(f"--chains takes numbers with commas, such as 0,2, not {given!r}.")
    return trace.select_chains(map(int, numbers))


@contextlib.contextmanager
def dask_client(scheduler: str | None) -> "Iterator[Client | None]":
    """Yield a client of the cluster that `--scheduler` names, or None without it."""
    if scheduler is None:
        yield None
        return
    require_package("distributed", "--scheduler needs Dask's distributed package", extra="dask")
    from distributed import Client

    shown, file = printable(without_credentials(scheduler)), Path(scheduler).expanduser()
    if not file.is_file() and ":" not in scheduler:  # Dask would wait for such a file for ever
        raise InputError(
            f"{shown!r} is neither a scheduler file nor an address like tcp://host:8786."
        )
    try:
        with errors_without_secrets(Target(scheduler)):
            client = Client(scheduler_file=str(file)) if file.is_file() else Client(scheduler)
    except Exception as error:
        raise ClusterError(
            f"Could not reach a scheduler at {shown}: {describe(error)}. Check that it is running."
        ) from error
    with client:
        yield client


def print_table(
    headings: Sequence[str], rows: Iterable[Sequence[object]], *, numbers: bool = False
) -> None:
    """Print a table. With `numbers`, every column but the first is aligned to the right."""
    table = Table(box=None, pad_edge=False, show_header=any(headings))
    for i, heading in enumerate(headings):
        table.add_column(
            Text(printable(heading)), overflow="fold", justify="right" if numbers and i else "left"
        )
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console()
    if numbers or not console.is_terminal:
        console.width = 10_000  # one line for each row: for grep, and never to fold a number
    for line in console.render_lines(table, pad=False):
        text = Text.assemble(*((segment.text, segment.style or "") for segment in line))
        text.rstrip()
        console.print(text, soft_wrap=True)
