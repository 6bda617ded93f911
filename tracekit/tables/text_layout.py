"""Finding the separator and the header of a text table, as Excel, R and people save it."""

import csv
import io
import itertools
import statistics
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from tracekit.errors import InputError
from tracekit.tables.cells import NUMBER
from tracekit.tables.columns import plain_name
from tracekit.validation import plural

_SEPARATORS = ",;\t| "
_MAX_ROWS_ABOVE_HEADER = 30
_SAMPLE_ROWS = 80


class Row(NamedTuple):
    """The cells of one row of a file, and the row's number for messages."""

    number: int
    cells: list[str]
    last_line: int
    """A value in quotes may have several lines."""

    @property
    def width(self) -> int:
        """The number of cells, up to the last that is filled."""
        width = len(self.cells)
        while width and not self.cells[width - 1].strip():
            width -= 1
        return width


class Layout(NamedTuple):
    """One way to read a file."""

    separator: str
    header_row: int
    header_lines: int
    """The number of lines up to the end of the header."""
    usual_cells: int
    """How many cells most rows have, with any empty ones at their ends."""
    names: tuple[str, ...]
    """The first is empty if that column has row names."""

    def fits(self, row: Row) -> bool:
        """Return whether a row has a cell for each name, and no value beyond them."""
        return row.width <= len(self.names) <= len(row.cells)

    def require_fit(self, row: Row, source: str) -> None:
        """Raise unless a row fits."""
        if self.fits(row):
            return
        if row.cells[0].lstrip().startswith("#"):
            raise comment_error(row.number, source)
        raise InputError(
            f"Row {row.number:,} of {source} has {plural(row.width, 'value')}, and the header in "
            f"row {self.header_row} has {plural(len(self.names), 'name')}. Remove any note or "
            f"second table, and put quotes around a value that has {self.separator!r} in it."
        )


class _Score(NamedTuple):
    """How well a layout reads a file. The fields are compared in this order."""

    is_table: bool
    """Whether the header has words, and most rows fit it."""
    wanted_names: int
    words: int
    earliness: int
    cells: int


def comment_error(row: int, source: str) -> InputError:
    """Return the error for a row below the header that starts with "#"."""
    return InputError(
        f"Row {row:,} of {source} starts with '#', so it seems to be commented out. Delete it or, "
        "if it is data, remove the '#'."
    )


def rows_of(
    lines: Iterable[str], separator: str, source: str | None, first: int = 1
) -> Iterator[Row]:
    """Yield the rows that are not empty. Without a `source` to blame, stop at a fault."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=bool(source))
    number = first - 1
    try:
        for number, cells in enumerate(reader, first):
            if any(map(str.strip, cells)):
                yield Row(number, cells, reader.line_num)
    except csv.Error as error:
        if source:
            raise InputError(
                f"Row {number + 1:,} of {source} cannot be read ({error}). Check its quotes."
            ) from None


def find_layout(text: str, source: str, wanted: Collection[str]) -> Layout:
    """Return the separator and the header with which the top of a file reads best as a table.

    The names in `wanted` help to tell the header from a title.
    """
    names = set(map(plain_name, wanted))
    found = _best_layout(text, names, _SEPARATORS)
    if "\t" in text and " " in text:
        spaced = text.replace("\t", " ")
        mixed = _best_layout(spaced, names, " ")
        if mixed and (not found or _merit(spaced, *mixed) > _merit(text, *found)):
            found = mixed
    if found is None:
        raise InputError(
            f"{source} has no table: a row of names, and rows of values below it. "
            "--data takes CSV, TSV, Parquet, JSON, NPZ or R's dump format."
        )
    return found[0]


def _best_layout(text: str, wanted: set[str], separators: str) -> tuple[Layout, _Score] | None:
    scores = dict(_score_layouts(text, wanted, separators))
    best = max(scores, key=scores.__getitem__, default=None)
    if best is not None and not scores[best].wanted_names:
        # If a row has the model's names, it is the header, and the rows below it are at fault.
        naming = max(scores, key=lambda layout: scores[layout][1:])
        if scores[naming].wanted_names:
            return naming, scores[naming]
    return (best, scores[best]) if best is not None and scores[best].is_table else None


def _merit(text: str, layout: Layout, score: _Score) -> tuple[int, bool, bool]:
    """Return what must improve before tabs count as spaces, since a value may have spaces in it."""
    rows = rows_of(io.StringIO(text, newline=""), layout.separator, None)
    all_fit = all(layout.fits(row) for row in rows if row.number > layout.header_row)
    return score.wanted_names if score.is_table else 0, score.is_table, all_fit


def _score_layouts(text: str, wanted: set[str], separators: str) -> Iterator[tuple[Layout, _Score]]:
    """Try each separator, with each of the first rows as the header."""
    for separator in separators:
        rows = rows_of(io.StringIO(text, newline=""), separator, None)
        sample = list(itertools.islice(rows, _SAMPLE_ROWS))
        for position, row in enumerate(sample[:-1][:_MAX_ROWS_ABOVE_HEADER]):
            body, names = sample[position + 1 :], [name.strip() for name in row.cells[: row.width]]
            if _has_row_names(text, separator, names, body):
                names = ["", *names]
            usual = max(statistics.mode(len(each.cells) for each in body), len(names))
            layout = Layout(separator, row.number, row.last_line, usual, tuple(names))
            words = {name for name in names if name and not NUMBER.fullmatch(name)}
            is_table = bool(words) and 2 * sum(map(layout.fits, body)) > len(body)
            known = wanted & set(map(plain_name, words))
            yield layout, _Score(is_table, len(known), len(words), -row.number, len(names))


def _has_row_names(text: str, separator: str, names: list[str], body: list[Row]) -> bool:
    """Return whether each row starts with a name that has no heading, as R's write.table gives."""
    firsts = {row.cells[0] for row in body}
    if len(firsts) < len(body) or any(len(row.cells) != len(names) + 1 for row in body):
        return False
    if not any(row.width > len(names) for row in body):
        return False
    # With commas, the further cell could as well come from a decimal comma. R quotes its names.
    return separator != "," or f'"{body[0].cells[0]}",' in text
