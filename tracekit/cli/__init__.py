"""The `tracekit` command: thin wrappers over the library."""

import sys
import warnings
from collections.abc import Sequence
from typing import Any

import typer

from tracekit.cli.analysis import report, summary
from tracekit.cli.conformance import conformance
from tracekit.cli.info import info
from tracekit.cli.sample import sample
from tracekit.cli.sinks import sinks
from tracekit.cli.transfer import convert, verify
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
for _command in (sample, info, sinks, summary, report, watch, convert, verify, conformance):
    app.command()(_command)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. A user's mistake gets one line, and 1 (2 for the command line's syntax)."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    with warnings.catch_warnings():
        warnings.showwarning = _plain(warnings.showwarning)
        try:
            return int(app(arguments or ["--help"], "tracekit", standalone_mode=False) or 0)
        except TracekitError as error:
            _say("Error", error)
            return STOPPED if isinstance(error, StalledError) else 1
        except typer.TyperException as error:
            message = error.format_message() if hasattr(error, "format_message") else str(error)
            _say("Error", f"{message} (--help shows the usage.)")
            return 2


def _say(kind: str, message: object) -> None:
    print(f"{kind}: {printable(without_credentials(str(message)))}", file=sys.stderr)


def _plain(usual: Any) -> Any:
    def show(message: Warning | str, category: type[Warning], *place: Any) -> None:
        if issubclass(category, TracekitWarning):
            _say("Warning", message)
        else:
            usual(message, category, *place)

    return show
