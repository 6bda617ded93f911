"""Reading the columns of a table: from text as Excel, R and people save it, or from Parquet."""

import csv
import io
import itertools
import re
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tracekit.cli.columns import Column, is_number
from tracekit.errors import InputError
from tracekit.validation import describe, plural

if TYPE_CHECKING:
    import pyarrow

_SEPARATORS = ",;\t| "
_MAX_ROWS_ABOVE_HEADER = 30
_SAMPLE_ROWS = 80
_ROWS_PER_BLOCK = 10_000  # As Python strings, cells take several times their size in an array.
_TEXT = np.dtypes.StringDType()


class _Row(NamedTuple):
    """The cells of one row of a file, and the row's number for messages."""

    number: int
    cells: list[str]

    @property
    def width(self) -> int:
        """The number of cells, up to the last that is filled."""
        width = len(self.cells)
        while width and not self.cells[width - 1].strip():
            width -= 1
        return width


class _Layout(NamedTuple):
    """One way to read a file."""

    separator: str
    header_row: int
    names: tuple[str, ...]
    """The first is empty if that column has row names."""

    def fits(self, row: _Row) -> bool:
        """Return whether a row has a cell for each name, and no value beyond them."""
        return row.width <= len(self.names) <= len(row.cells)


class _Score(NamedTuple):
    """How well a layout reads a file. The fields are compared in this order."""

    is_table: bool
    """Whether the header has words, and most rows fit it."""
    wanted_names: int
    words: int
    earliness: int
    cells: int


def plain_name(name: str) -> str:
    """Return the form in which "Test Score", "test.score" and "test_score" are one name."""
    return re.sub(r"[\W_]+", "_", name.strip().casefold())


def read_csv(content: bytes, source: str, wanted: Collection[str]) -> dict[str, Column]:
    """Return the named columns. The names in `wanted` help to tell the header from a title."""
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"Line {line:,} of {source} is not UTF-8 text. Save the file as 'CSV UTF-8'."
        ) from None
    layout = _find_layout(text, source, {plain_name(name) for name in wanted})
    numbers, blocks = list[int](), list[np.ndarray]()
    rows = (row for row in _rows(text, layout.separator, source) if row.number > layout.header_row)
    while block := list(itertools.islice(rows, _ROWS_PER_BLOCK)):
        for row in block:
            _require_fit(layout, row, source)
        numbers += [row.number for row in block]
        blocks.append(np.array([row.cells[: len(layout.names)] for row in block], _TEXT))
    cells, row_numbers = np.concatenate(blocks), np.array(numbers)
    columns = [
        Column(name, source, row_numbers, cells[:, i], layout.separator)
        for i, name in enumerate(layout.names)
    ]
    return _by_name(columns)


def _rows(text: str, separator: str, source: str | None) -> Iterator[_Row]:
    """Yield the rows that are not empty. Without a `source` to blame, stop at a fault."""
    lines = io.StringIO(text, newline="")
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=bool(source))
    number = 0
    try:
        for number, cells in enumerate(reader, 1):
            if any(map(str.strip, cells)):
                yield _Row(number, cells)
    except csv.Error as error:
        if source:
            raise InputError(
                f"Row {number + 1:,} of {source} cannot be read ({error}). Check its quotes."
            ) from None


def _find_layout(text: str, source: str, wanted: set[str]) -> _Layout:
    """Return the separator and the header with which the top of a file reads best as a table."""
    scores = dict(_score_layouts(text, wanted))
    best = max(scores, key=scores.__getitem__, default=None)
    if best is not None and not scores[best].wanted_names:
        # If a row has the model's names, it is the header, and the rows below it are at fault.
        naming = max(scores, key=lambda layout: scores[layout][1:])
        if scores[naming].wanted_names:
            return naming
    if best is None or not scores[best].is_table:
        raise InputError(
            f"{source} has no table: a row of names, and rows of values below it. "
            "--data takes CSV, TSV, Parquet, JSON or NPZ."
        )
    return best


def _score_layouts(text: str, wanted: set[str]) -> Iterator[tuple[_Layout, _Score]]:
    """Try each separator, with each of the first rows as the header."""
    for separator in _SEPARATORS:
        sample = list(itertools.islice(_rows(text, separator, None), _SAMPLE_ROWS))
        for position, row in enumerate(sample[:-1][:_MAX_ROWS_ABOVE_HEADER]):
            body, names = sample[position + 1 :], [name.strip() for name in row.cells[: row.width]]
            if _has_row_names(text, separator, names, body):
                names = ["", *names]
            layout = _Layout(separator, row.number, tuple(names))
            words = {name for name in names if name and not is_number(name)}
            is_table = bool(words) and 2 * sum(map(layout.fits, body)) > len(body)
            known = wanted & set(map(plain_name, words))
            yield layout, _Score(is_table, len(known), len(words), -row.number, len(names))


def _has_row_names(text: str, separator: str, names: list[str], body: list[_Row]) -> bool:
    """Return whether each row starts with a name that has no heading, as R's write.table gives."""
    firsts = {row.cells[0] for row in body}
    if len(firsts) < len(body) or any(len(row.cells) != len(names) + 1 for row in body):
        return False
    if not any(row.width > len(names) for row in body):
        return False
    # With commas, the further cell could as well come from a decimal comma. R quotes its names.
    return separator != "," or f'"{body[0].cells[0]}",' in text


def _require_fit(layout: _Layout, row: _Row, source: str) -> None:
    if not layout.fits(row):
        raise InputError(
            f"Row {row.number:,} of {source} has {plural(row.width, 'value')}, and the header in "
            f"row {layout.header_row} has {plural(len(layout.names), 'name')}. Remove any note or "
            "second table, and put quotes around a value that has "
            f"{layout.separator!r} in it."
        )


def read_parquet(content: bytes, source: str) -> dict[str, Column]:
    """Return the columns of a Parquet file."""
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.read_table(pyarrow.BufferReader(content))
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{source} cannot be read as Parquet ({describe(error)}).") from error
    if not table.num_rows:
        raise InputError(f"{source} has no rows.")
    return _by_name(
        [
            _parquet_column(name, source, values.combine_chunks())
            for name, values in zip(table.column_names, table.columns, strict=True)
            if not name.startswith("__index_level_")
        ]
    )


def _parquet_column(name: str, source: str, values: "pyarrow.Array") -> Column:
    """Return a column with the widest type of its kind, as text would give."""
    from pyarrow import types

    rows = np.arange(1, len(values) + 1)
    order: tuple[str, ...] = ()
    if types.is_dictionary(values.type):
        order = tuple(map(str, values.dictionary.to_pylist())) if values.type.ordered else ()
        values = values.dictionary_decode()
    kind = values.type
    if types.is_floating(kind) or types.is_decimal(kind):
        numbers = values.cast("float64").to_numpy(zero_copy_only=False)
        return Column(name, source, rows, np.array(numbers))
    is_text = "string" in str(kind) and not types.is_nested(kind)
    if is_text or types.is_integer(kind) or types.is_boolean(kind) or types.is_null(kind):
        texts = values.cast("large_string").fill_null("").to_pylist()
        return Column(name, source, rows, np.array(texts, _TEXT), order=order)
    problem = f"has the type {kind}. Give numbers or text, and a date as days since the start."
    return Column(name, source, rows, np.zeros(len(rows)), problem=problem)


def _by_name(columns: list[Column]) -> dict[str, Column]:
    """Leave out the columns that have no name, and mark those whose name is repeated."""
    found: dict[str, Column] = {}
    for column in (column for column in columns if column.name):
        if column.name in found:
            problem = "has the name of another. Rename one of them."
            column = Column(column.name, column.source, column.rows, column.cells, problem=problem)
        found[column.name] = column
    return found
