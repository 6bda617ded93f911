"""Showing a run's progress: live in a terminal or a notebook, as occasional lines in a log."""

import contextlib
import html
import sys
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from tracekit.errors import warn
from tracekit.run.tally import Standing, Tally
from tracekit.validation import plural

_MOST_ROWS = 8
_FIRST_LOG_GAP = 5.0
_LONGEST_LOG_GAP = 300.0
_HEADINGS = ("chain", "phase", "", "draws", "divergences", "step size")


class _Row(NamedTuple):
    chain: str
    phase: str
    fraction: float
    draws: str
    divergences: str
    step_size: str

    def __str__(self) -> str:
        step = self.step_size and f", step size {self.step_size}"
        counts = f"{self.draws} draws, {self.divergences} divergent"
        return f"chain {self.chain}: {self.phase}, {counts}{step}"


class Display:
    """Shows nothing, and raises a run's problems as Python warnings."""

    def say(self, line: str) -> None:
        pass

    def warn(self, line: str) -> None:
        warn(line)

    def preparing(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def following(self, tally: Tally) -> Iterator[None]:
        yield

    def update(self, tally: Tally) -> None:
        pass


class _Log(Display):
    """A line soon after the start, then further and further apart, up to five minutes."""

    def __init__(self) -> None:
        self._gap = _FIRST_LOG_GAP
        self._due = 0.0

    def say(self, line: str) -> None:
        with contextlib.suppress(OSError):  # a closed pipe is no reason to lose a run
            print(line, file=sys.stderr, flush=True)

    def warn(self, line: str) -> None:
        self.say(f"Warning: {line}")

    @contextlib.contextmanager
    def following(self, tally: Tally) -> Iterator[None]:
        self._due = time.monotonic() + self._gap
        yield
        self._report(tally, chain_rows(tally))

    def update(self, tally: Tally) -> None:
        if time.monotonic() >= self._due:
            self._gap = min(2 * self._gap, _LONGEST_LOG_GAP)
            self._due = time.monotonic() + self._gap
            rows = chain_rows(tally)
            self._report(tally, [r for r in rows if r.phase not in ("waiting", "done")])

    def _report(self, tally: Tally, rows: list[_Row]) -> None:
        clock = time.strftime("%H:%M:%S")
        for row in rows:
            self.say(f"{clock} {row}")
        self.say(f"{clock} {tally.overall()}")


class _Terminal(Display):
    def __init__(self, console: Console) -> None:
        self._console = console

    def say(self, line: str) -> None:
        self._print(Text(line))

    def warn(self, line: str) -> None:
        self._print(Text.assemble(("Warning: ", "bold yellow"), line))

    def preparing(self) -> contextlib.AbstractContextManager[object]:
        return self._live(Spinner("dots", "Compiling the model"), transient=True)

    @contextlib.contextmanager
    def following(self, tally: Tally) -> Iterator[None]:
        with self._live(get_renderable=lambda: chain_table(tally, tally.overall())):
            yield

    def _print(self, text: Text) -> None:
        self._console.print(text, soft_wrap=True)

    def _live(self, *renderable: Any, **options: Any) -> Live:
        # What the model prints must reach the file that stdout was sent to.
        return Live(
            *renderable, console=self._console, redirect_stdout=sys.stdout.isatty(), **options
        )


class _Notebook(Display):
    """One output that is replaced in place, which needs no widget extension."""

    def __init__(self) -> None:
        self._handle: Any = None
        self._due = 0.0

    def say(self, line: str) -> None:
        print(line, flush=True)

    def warn(self, line: str) -> None:
        print(f"Warning: {line}", file=sys.stderr, flush=True)

    @contextlib.contextmanager
    def following(self, tally: Tally) -> Iterator[None]:
        from IPython.display import display

        self._handle = display(_page(tally), raw=True, display_id=True)
        try:
            yield
        finally:
            self._handle.update(_page(tally), raw=True)

    def update(self, tally: Tally) -> None:
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + 0.5
            self._handle.update(_page(tally), raw=True)


def choose_display(progress: bool) -> Display:
    if not progress:
        return Display()
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if hasattr(shell, "kernel"):
        return _Notebook()
    console = Console(stderr=True)
    live = console.file.isatty() and console.is_interactive
    return _Terminal(console) if live else _Log()


def chain_rows(tally: Standing) -> list[_Row]:
    """A row for each chain, or for the chains around the active one and a sum of the others."""
    count = len(tally.chains)
    size = count if count <= _MOST_ROWS else _MOST_ROWS - 1
    first = min(max(tally.active.start - 1, 0), count - size)
    rows = []
    for number, chain in enumerate(tally.chains[first : first + size], first):
        phase, done, due = tally.phase(chain)
        step = "" if chain.step_size is None else f"{chain.step_size:.3g}"
        counts = f"{done:,}/{due:,}", f"{chain.divergences:,}"
        rows.append(_Row(str(number), phase, tally.fraction(chain), *counts, step))
    if others := tally.chains[:first] + tally.chains[first + size :]:
        phases = {tally.phase(chain)[0] for chain in others}
        rows.append(
            _Row(
                f"+{plural(len(others), 'other')}",
                phases.pop() if len(phases) == 1 else "mixed",
                sum(map(tally.fraction, others)) / len(others),
                f"{sum(chain.draws for chain in others):,}/{len(others) * tally.draws:,}",
                f"{sum(chain.divergences for chain in others):,}",
                "",
            )
        )
    return rows


def chain_table(tally: Standing, *lines: str) -> Group:
    table = Table(box=None, pad_edge=False)
    widths = (0, 8, 0, 2 * len(f"{tally.draws:,}") + 1, 0, 0)
    for heading, width in zip(_HEADINGS, widths, strict=True):
        table.add_column(
            heading, justify="left" if heading == "phase" else "right", min_width=width
        )
    for row in chain_rows(tally):
        divergences = Text(row.divergences, style="" if row.divergences == "0" else "bold red")
        bar = ProgressBar(total=1, completed=row.fraction, width=20, complete_style="cyan")
        table.add_row(row.chain, row.phase, bar, row.draws, divergences, row.step_size)
    return Group(table, *map(Text, lines))


def _page(tally: Tally) -> dict[str, str]:
    lines = ["".join(f"<th>{heading}</th>" for heading in _HEADINGS)]
    for row in chain_rows(tally):
        cells = [html.escape(str(cell)) for cell in row]
        cells[2] = f'<progress value="{row.fraction:.3f}"></progress>'
        lines.append("".join(f"<td>{cell}</td>" for cell in cells))
    table = "".join(f"<tr>{line}</tr>" for line in lines)
    overall = tally.overall()
    return {"text/html": f"<table>{table}</table><p>{overall}</p>", "text/plain": overall}
