"""The progress display: live in a terminal or a notebook, and as occasional lines in a log.

A task describes how far it is as a `Status`, and a `Display` shows that in the way that suits the
output. `byte_progress` does both for a pass over a known number of bytes.
"""

import contextlib
import html
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

from tracekit.budget import format_size
from tracekit.errors import warn

if TYPE_CHECKING:
    from rich.console import RenderableType
    from rich.live import Live

FIRST_LOG_GAP = 3.0  # seconds
MAX_LOG_GAP = 300.0
NOTEBOOK_GAP = 0.5


class Alert(str):
    """The text of a cell that should stand out."""


class Column(NamedTuple):
    """The heading and the layout of one column of a `Status`."""

    heading: str = ""
    justify: Literal["left", "right"] = "right"
    min_width: int = 0


class Row(NamedTuple):
    """One row of a `Status`."""

    cells: Sequence[str | float]
    """A number is a fraction, which is drawn as a bar."""
    line: str
    """The same facts as a line of a log."""
    is_active: bool = True
    """A log leaves out the other rows until the task ends."""


class Status(NamedTuple):
    """How far a task has come: a table, and some lines below it."""

    columns: Sequence[Column]
    rows: Sequence[Row]
    footer: Sequence[str] = ()

    def as_lines(self, *, only_active: bool = False) -> list[str]:
        """Return the status as lines for a log, each with the time of day."""
        rows = [row.line for row in self.rows if row.is_active or not only_active]
        return [f"{time.strftime('%H:%M:%S')} {line}" for line in (*rows, *self.footer)]

    def as_table(self) -> "RenderableType":
        """Return the status as rich draws it in a terminal."""
        from rich.console import Group
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        def draw(cell: str | float) -> "RenderableType":
            if isinstance(cell, str):
                return Text(cell, style="bold red" if isinstance(cell, Alert) else "")
            return ProgressBar(total=1, completed=cell, width=20, complete_style="cyan")

        table = Table(box=None, pad_edge=False, show_header=any(c.heading for c in self.columns))
        for column in self.columns:
            table.add_column(column.heading, justify=column.justify, min_width=column.min_width)
        for row in self.rows:
            table.add_row(*map(draw, row.cells))
        return Group(table, *map(Text, self.footer))

    def as_output(self) -> dict[str, str]:
        """Return the status as a notebook's output, by MIME type."""

        def draw(cell: str | float) -> str:
            if isinstance(cell, str):
                return f"<td>{html.escape(cell)}</td>"
            return f'<td><progress value="{cell:.3f}"></progress></td>'

        rows = ["".join(f"<th>{column.heading}</th>" for column in self.columns)]
        rows += ["".join(map(draw, row.cells)) for row in self.rows]
        table = "".join(f"<tr>{row}</tr>" for row in rows)
        footer = "".join(f"<p>{html.escape(line)}</p>" for line in self.footer)
        text = "\n".join(self.as_lines())
        return {"text/html": f"<table>{table}</table>{footer}", "text/plain": text}


Refresh: TypeAlias = Callable[[], None]


class Display:
    """Shows nothing, and raises problems as Python warnings. Its subclasses show progress."""

    def say(self, line: str) -> None:
        """Show one line of text."""

    def warn(self, line: str) -> None:
        """Report a problem."""
        warn(line)

    def spinner(self, doing: str) -> contextlib.AbstractContextManager[object]:
        """Show that a step of unknown length is going on, for the length of a `with` block."""
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def follow(self, status: Callable[[], Status], *, quiet: bool = False) -> Iterator[Refresh]:
        """Show a task's status for the length of a `with` block.

        The task calls the yielded function whenever it likes, and the display decides when to
        redraw. A `quiet` task that ends within a few seconds leaves nothing behind.
        """
        yield lambda: None


class LogDisplay(Display):
    """Writes plain lines: soon after the start, and then further and further apart."""

    def say(self, line: str) -> None:
        with contextlib.suppress(OSError):  # a closed pipe is no reason to lose a run
            print(line, file=sys.stderr, flush=True)

    def warn(self, line: str) -> None:
        self.say(f"Warning: {line}")

    @contextlib.contextmanager
    def follow(self, status: Callable[[], Status], *, quiet: bool = False) -> Iterator[Refresh]:
        gap, due = FIRST_LOG_GAP, time.monotonic() + FIRST_LOG_GAP

        def refresh() -> None:
            nonlocal gap, due, quiet
            if time.monotonic() >= due:
                gap, quiet = min(2 * gap, MAX_LOG_GAP), False
                due = time.monotonic() + gap
                self.say("\n".join(status().as_lines(only_active=True)))

        yield refresh
        if not quiet:
            self.say("\n".join(status().as_lines()))


class TerminalDisplay(Display):
    """Redraws a table in place."""

    def __init__(self) -> None:
        from rich.console import Console

        self.console = Console(stderr=True)

    def say(self, line: str) -> None:
        from rich.text import Text

        self.console.print(Text(line), soft_wrap=True)

    def warn(self, line: str) -> None:
        from rich.text import Text

        self.console.print(Text.assemble(("Warning: ", "bold yellow"), line), soft_wrap=True)

    def spinner(self, doing: str) -> contextlib.AbstractContextManager[object]:
        from rich.spinner import Spinner

        spinner = Spinner("dots", doing)
        return self._live(lambda: spinner, transient=True)

    @contextlib.contextmanager
    def follow(self, status: Callable[[], Status], *, quiet: bool = False) -> Iterator[Refresh]:
        with self._live(lambda: status().as_table(), transient=quiet):
            yield lambda: None  # rich redraws on a thread of its own

    def _live(self, draw: Callable[[], "RenderableType"], *, transient: bool) -> "Live":
        from rich.live import Live

        return Live(
            get_renderable=draw,
            console=self.console,
            transient=transient,
            # What the model prints must reach the file that stdout was sent to.
            redirect_stdout=sys.stdout.isatty(),
        )


class NotebookDisplay(Display):
    """Replaces one output in place, which needs no widget extension."""

    def say(self, line: str) -> None:
        print(line, flush=True)

    def warn(self, line: str) -> None:
        print(f"Warning: {line}", file=sys.stderr, flush=True)

    @contextlib.contextmanager
    def follow(self, status: Callable[[], Status], *, quiet: bool = False) -> Iterator[Refresh]:
        from IPython.display import display

        output, due = None, time.monotonic() + (FIRST_LOG_GAP if quiet else 0)

        def refresh() -> None:
            nonlocal output, due
            if time.monotonic() >= due:
                due = time.monotonic() + NOTEBOOK_GAP
                if output is None:
                    output = display(status().as_output(), raw=True, display_id=True)
                else:
                    output.update(status().as_output(), raw=True)

        refresh()
        try:
            yield refresh
        finally:
            if output is not None:
                output.update(status().as_output(), raw=True)


def choose_display(shown: bool) -> Display:
    """Return the display that suits this process's output, or a silent one if not `shown`."""
    if not shown:
        return Display()
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if hasattr(shell, "kernel"):
        return NotebookDisplay()
    if sys.stderr.isatty() and (terminal := TerminalDisplay()).console.is_interactive:
        return terminal
    return LogDisplay()


@contextlib.contextmanager
def byte_progress(
    doing: str, total: int, shown: bool, *, also_if_quick: bool = False
) -> Iterator[Callable[[int], None]]:
    """Show a pass over `total` bytes, and yield a function to call with the bytes just done."""
    done, started = 0, time.monotonic()

    def status() -> Status:
        fraction = done / max(total, 1)
        amount = f"{format_size(done)} of {format_size(total)}"
        if 0 < fraction < 1:
            amount += f", {time_left(time.monotonic() - started, 0, fraction)}"
        row = Row((doing, fraction, amount), f"{doing}: {amount}")
        return Status([Column()] * len(row.cells), [row])

    with choose_display(shown).follow(status, quiet=not also_if_quick) as refresh:

        def advance(size: int) -> None:
            nonlocal done
            done += size
            refresh()

        yield advance


def time_left(elapsed: float, start: float, now: float) -> str:
    """Say how long is left, if it took `elapsed` seconds to get from one fraction to another."""
    if now <= start:
        return "time left unknown"
    return f"{format_duration(elapsed * (1 - now) / (now - start))} left"


def format_duration(seconds: float) -> str:
    """Return a time such as "3.2 s" or "1 h 5 min"."""
    if seconds < 60:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"
