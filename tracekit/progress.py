"""Progress of one long pass: a bar in a terminal, and otherwise occasional lines."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from tracekit.budget import format_size


@contextlib.contextmanager
def byte_progress(
    doing: str, total: int, shown: bool, *, also_if_quick: bool = False
) -> Iterator[Callable[[int], None]]:
    """A function to call with the bytes that were just done."""
    if shown and sys.stderr.isatty():
        from rich import progress
        from rich.console import Console

        columns = (*progress.Progress.get_default_columns(), progress.DownloadColumn(True))
        console = Console(stderr=True)
        with progress.Progress(*columns, console=console, transient=not also_if_quick) as bar:
            task = bar.add_task(doing, total=total)
            yield lambda size: bar.advance(task, size)
        return
    done, due, closing_line = 0, time.monotonic() + 3, also_if_quick

    def advance(size: int) -> None:
        nonlocal done, due, closing_line
        done += size
        if shown and (time.monotonic() >= due or (closing_line and size and done == total)):
            due, closing_line = time.monotonic() + 15, True
            print(f"{doing}: {format_size(done)} of {format_size(total)}", file=sys.stderr)

    yield advance
