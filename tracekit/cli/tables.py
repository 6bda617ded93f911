"""Tables for the commands' output, in which users' text stays text."""

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from tracekit.validation import printable


def print_table(
    headings: Sequence[str], rows: Iterable[Sequence[object]], *, numbers: bool = False
) -> None:
    """Print a table. With `numbers`, every column but the first is aligned to the right."""
    table = Table(box=None, pad_edge=False, show_header=any(headings))
    for i, heading in enumerate(headings):
        table.add_column(heading, overflow="fold", justify="right" if numbers and i else "left")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console()
    if numbers or not console.is_terminal:
        console.width = 10_000  # one line for each row: for grep, and never to fold a number
    for line in console.render_lines(table, pad=False):
        text = Text.assemble(*((segment.text, segment.style or "") for segment in line))
        text.rstrip()
        console.print(text, soft_wrap=True)
