"""A table of data, and its columns. Importing this file imports no pyarrow."""

import dataclasses
import io
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, NamedTuple, Protocol, runtime_checkable

import numpy as np

from tracekit.errors import InputError

if TYPE_CHECKING:
    import pyarrow

ON_MISSING = (
    "Fill it in, or leave out such rows with --missing drop. For a model that takes NaN, give the "
    "column as JSON."
)
REPEATED_NAME = "has the name of another. Rename one of them."


def open_bytes(source: Path | bytes) -> BinaryIO:
    """Open a file, or what was read from a pipe."""
    return source.open("rb") if isinstance(source, Path) else io.BytesIO(source)


def plain_name(name: str) -> str:
    """Return the form in which "Test Score", "test.score" and "# test_score" are one name."""
    return re.sub(r"[\W_]+", "_", name.lstrip("# ").strip().casefold())


def number_in(label: str) -> Decimal | None:
    """Return the number that a label spells, if it does."""
    is_number = re.fullmatch(r"[+-]?[0-9]+([.,][0-9]+)?", label)
    return Decimal(label.replace(",", ".")) if is_number else None


def in_order(labels: Iterable[str]) -> list[str]:
    """Return labels that are numbers by their value, and then the others alphabetically."""
    return sorted(labels, key=lambda label: ((n := number_in(label)) is None, n or 0, label))


def as_coordinate(labels: list[str]) -> list[str] | list[int]:
    """Return labels as integers if that loses nothing, so that `sel(clinic=4107)` works."""
    are_integers = all(re.fullmatch("0|-?[1-9][0-9]{0,17}", label) for label in labels)
    return list(map(int, labels)) if are_integers else labels


class Text(NamedTuple):
    """A column of labels: the distinct ones in the order of their codes, and each row's code."""

    labels: list[str]
    codes: np.ndarray

    @property
    def has_one_row_each(self) -> bool:
        """Whether each label is in exactly one row."""
        return len(self.labels) == len(self.codes) == len(np.unique(self.codes))


@dataclass(frozen=True, eq=False)
class Column:
    """A column as it is in its file. Nothing is checked until a model takes it."""

    name: str
    source: str
    rows: Sequence[int] | np.ndarray
    """The number of each cell's row, as a spreadsheet shows it."""
    cells: "pyarrow.ChunkedArray | None"
    """Text or, from a file that has types, numbers or truth values."""
    separator: str = ","
    is_ordered: bool = False
    """Whether the file states the labels and their order."""
    problem: str = ""
    """Why a model cannot take the column, if that is known without its cells."""

    def take(self, positions: np.ndarray) -> "Column":
        """Return the column with only these rows."""
        cells = None if self.cells is None else self.cells.take(positions)
        return dataclasses.replace(self, rows=np.asarray(self.rows)[positions], cells=cells)

    def error(self, position: int, fault: str, advice: str) -> InputError:
        """Return the error for one cell."""
        place = f"Row {self.rows[position]:,} of the column {self.name!r} in {self.source}"
        return InputError(f"{place} {fault}. {advice}")


@runtime_checkable
class Table(Protocol):
    """A file of named columns, of which only those that are asked for are read."""

    @property
    def names(self) -> list[str]:
        """The distinct names of the columns."""

    def read(self, names: Collection[str]) -> dict[str, Column]:
        """Return these columns."""

    def as_saved(self) -> dict[str, list[object]]:
        """Return every column's cells, unchecked. An empty cell is None."""
