"""The `tracekit` command: thin wrappers over the library."""

import sys
import warnings
from collections.abc import Callable, Sequence

import typer

from tracekit.cli.analysis import diagnose, export, report, summary
from tracekit.cli.checking import check, compare, loo
from tracekit.cli.predictions import predict
from tracekit.cli.sample import sample
from tracekit.cli.sinks import conformance, sinks
from tracekit.cli.traces import convert, info, remove, verify
from tracekit.cli.watch import watch
from tracekit.errors import StalledError, TracekitError, TracekitWarning
from tracekit.run.stopping import STOPPED
from tracekit.validation import printable, without_credentials

app = typer.Typer(
    help="Run and store large MCMC in fixed memory.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _command in (
    *(sample, info, sinks, diagnose, summary, report, check, loo, compare, predict),
    *(export, watch, convert, verify, remove, conformance),
):
    app.command()(_command)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit code. A user's mistake gets one line, not a traceback."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    with warnings.catch_warnings():
        warnings.showwarning = _one_line_warnings(warnings.showwarning)
        try:
            return int(app(arguments or ["--help"], "tracekit", standalone_mode=False) or 0)
        except TracekitError as error:
            _print_message("Error", error)
            return STOPPED if isinstance(error, StalledError) else 1
        except typer.TyperException as error:
            message = error.format_message() if hasattr(error, "format_message") else str(error)
            _print_message("Error", f"{message} (--help shows the usage.)")
            return 2


def _print_message(kind: str, message: object) -> None:
    """Print an error or a warning to stderr as one line, without credentials."""
    print(f"{kind}: {printable(without_credentials(str(message)))}", file=sys.stderr)


def _one_line_warnings(show_others: Callable[..., None]) -> Callable[..., None]:
    """Return a `warnings.showwarning` that prints tracekit's warnings without file and line."""

    def show(message: Warning | str, category: type[Warning], *place: object) -> None:
        if issubclass(category, TracekitWarning):
            _print_message("Warning", message)
        else:
            show_others(message, category, *place)

    return show
