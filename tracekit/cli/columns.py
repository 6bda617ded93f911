"""A column of a data table, and reading its cells as numbers, truth values or labels."""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tracekit.errors import InputError, warn

_MISSING = re.compile(r"(?i)|na|n/a|nan|null|<na>|[-–—.?]|#(n/a|nv|div/0!|value!|ref!|num!|name\?)")
_TRUTH_VALUES = {"true": True, "false": False}
_SPACERS = "'’ \u00a0\u202f"  # These separate thousands in any locale.
_INFINITY = re.compile(r"(?i)[+-]?inf(inity)?")
_DATE_OR_TIME = re.compile(
    r"(?i)\d{1,4}([-/.])\d{1,2}\1\d{1,4}([ t].*)?|\d{1,2}:\d\d.*|(\d{1,2}\S*[ -])?"
    r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?[ -](\d{1,2}\S*[ -])?\d{2,4}"
)
_NUMBER_WITH_UNIT = re.compile(r"\W*\d[\d.,'’\s]*(?P<unit>\D*)")
_TOTALS = ("total", "totals", "grand total", "sum", "mean", "average")


def _number_pattern(decimal: str, thousands: str) -> re.Pattern[str]:
    """Return the pattern of a number with these marks."""
    whole = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{thousands}{_SPACERS}][0-9]{{3}})+)"
    digits = rf"(?:{whole}(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)"
    return re.compile(rf"[+−-]?{digits}(?:[eE][+-]?[0-9]+)?")


_NUMBERS = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}
"""By decimal mark."""


class Text(NamedTuple):
    """A column of labels: the distinct ones in the order of their codes, and each row's code."""

    labels: list[str]
    codes: np.ndarray


@dataclass(frozen=True, eq=False)
class Column:
    """A column as it is in its file. Nothing is checked until a model takes it."""

    name: str
    source: str
    rows: np.ndarray
    """The number of each cell's row, as a spreadsheet shows it."""
    cells: np.ndarray
    """Text or, from a file that has types, numbers. A missing number is NaN."""
    separator: str = ","
    order: tuple[str, ...] = ()
    """The order of the labels, if the file states one."""
    problem: str = ""
    """Why a model cannot take the column, if its type says so."""

    @property
    def is_empty(self) -> bool:
        """Whether every value is missing."""
        return all(_MISSING.fullmatch(str(cell).strip()) for cell in self.cells)

    def decode(self) -> np.ndarray | Text:
        """Return the values, or raise an error that names the first cell at fault."""
        if self.problem:
            raise InputError(f"The column {self.name!r} of {self.source} {self.problem}")
        if self.cells.dtype.kind == "T":
            return _Cells(self).decode()
        if self.cells.dtype.kind == "f" and np.isnan(self.cells).any():
            raise self.error(int(np.isnan(self.cells).argmax()), "is missing", _ON_MISSING)
        return self.cells

    def error(self, position: int, fault: str, advice: str) -> InputError:
        """Return the error for one cell."""
        place = f"Row {self.rows[position]:,} of the column {self.name!r} in {self.source}"
        return InputError(f"{place} {fault}. {advice}")


_ON_MISSING = "Fill it in or remove the row. For a model that takes NaN, give the column as JSON."


def is_number(cell: str) -> bool:
    """Return whether a cell is a number with either decimal mark."""
    return any(pattern.fullmatch(cell) for pattern in (*_NUMBERS.values(), _INFINITY))


def _clean(cell: str) -> str:
    """Return a cell's text without what cannot be seen: outer spaces, and how accents are made."""
    return unicodedata.normalize("NFC", cell.strip())


def _likeness(label: str) -> str:
    """Return what is left of a label without its case, spaces and punctuation. "A+" stays."""
    return re.sub(r"[\s\0.,;:_*'\"]", "", unicodedata.normalize("NFKC", label).casefold())


class _Cells:
    """The distinct texts of a column, in the order in which they first appear."""

    def __init__(self, column: Column) -> None:
        self._column = column
        known: dict[str, int] = {}
        texts = map(_clean, column.cells)
        self._indexes = np.array([known.setdefault(text, len(known)) for text in texts])
        self._texts = list(known)

    def decode(self) -> np.ndarray | Text:
        if (missing := self._first(_MISSING.fullmatch)) is not None:
            fault = f"is missing ({missing!r})" if missing else "is empty"
            raise self._column.error(self._position(missing), fault, _ON_MISSING)
        if all(text.lower() in _TRUTH_VALUES for text in self._texts):
            return self._by_row([_TRUTH_VALUES[text.lower()] for text in self._texts])
        numeric = self._by_row([is_number(text) for text in self._texts])
        if numeric.all():
            return self._numbers()
        if numeric.any():
            mostly_numbers = numeric.mean() >= 0.5
            odd = self._texts[self._indexes[(numeric != mostly_numbers).argmax()]]
            kind = "numbers" if mostly_numbers else "text"
            advice = "Correct it or, if the values are labels, start them all with a letter."
            raise self._error(odd, f"but other rows have {kind}", advice)
        return self._labels()

    def _numbers(self) -> np.ndarray:
        mark = self._decimal_mark()
        removed = {",": ".", ".": ","}[mark] + _SPACERS
        table = str.maketrans(mark + "−", ".-", removed)
        plain = [text.translate(table) for text in self._texts]
        if not all(text.lstrip("+-").isdigit() for text in plain):
            return self._by_row([float(text) for text in plain])
        for text, digits in zip(self._texts, plain, strict=True):
            if abs(float(digits)) >= 2**63:
                advice = "Rescale it or, if the values are labels, start them all with a letter."
                raise self._error(text, "which is too large for a 64-bit integer", advice)
        return self._by_row([int(text) for text in plain])

    def _decimal_mark(self) -> str:
        """Return the column's decimal mark. In a number such as 1.234 it could be either."""
        finite = [text for text in self._texts if not _INFINITY.fullmatch(text)]
        misfits = {
            mark: next((text for text in finite if not pattern.fullmatch(text)), None)
            for mark, pattern in _NUMBERS.items()
        }
        usual, other = (",", ".") if self._column.separator == ";" else (".", ",")
        if None not in misfits.values():
            fault = f"but another row has {misfits[other]!r}"
            raise self._error(str(misfits[usual]), fault, "Use one decimal mark throughout.")
        if misfits[usual] is not None or misfits[other] is not None:
            return usual if misfits[usual] is None else other
        doubtful = self._first(lambda text: other in text)
        # Where a comma is no separator, 987 beside 1.234 suggests a mark between thousands.
        if self._column.separator != "," and self._first(re.compile(r"[+-]?\d{2,3}").fullmatch):
            doubtful = doubtful or self._first(lambda text: usual in text)
        if doubtful:
            advice = "Save the numbers with no thousands separator, or with another decimal place."
            raise self._error(doubtful, "which could have decimals or thousands", advice)
        return usual

    def _labels(self) -> Text:
        self._refuse_what_are_not_labels()
        spellings: dict[str, str] = {}
        for text in self._texts:
            if (other := spellings.setdefault(_likeness(text), text)) != text:
                advice = "If they are one, spell them alike."
                warn(str(self._error(text, f"which is another label than {other!r}", advice)))
                break
        labels = sorted(self._texts)
        if self._column.order:
            ranks = {_clean(label): rank for rank, label in enumerate(self._column.order)}
            labels.sort(key=ranks.__getitem__)
        elif len(labels) == len(self._indexes):  # The codes then number the rows.
            labels = self._texts
        codes = {label: code for code, label in enumerate(labels)}
        return Text(labels, self._by_row([codes[text] for text in self._texts]))

    def _refuse_what_are_not_labels(self) -> None:
        """As codes, these would silently take the place of the quantities that they state."""
        first, last = self._texts[0], self._texts[self._indexes[-1]]
        as_labels = "or start each with a letter if they are labels."
        if all(map(_DATE_OR_TIME.fullmatch, self._texts)):
            advice = f"Give numbers, such as days since the start, {as_labels}"
            raise self._error(first, "which is a date or a time", advice)
        matches = [_NUMBER_WITH_UNIT.fullmatch(text) for text in self._texts]
        if all(matches) and len({match["unit"].strip(" )") for match in matches if match}) == 1:
            advice = f"Format the cells as plain numbers, {as_labels}"
            raise self._error(first, "which is a number with a sign or a unit", advice)
        if last.casefold() in _TOTALS and self._position(last) == len(self._indexes) - 1:
            advice = "Remove that row, or rename the label if it is one."
            raise self._error(last, "so the last row seems to sum up the others", advice)

    def _first(self, test: Callable[[str], object]) -> str | None:
        return next((text for text in self._texts if test(text)), None)

    def _by_row(self, values: list[bool] | list[int] | list[float]) -> np.ndarray:
        return np.asarray(np.array(values)[self._indexes])

    def _position(self, text: str) -> int:
        return int((self._indexes == self._texts.index(text)).argmax())

    def _error(self, text: str, fault: str, advice: str) -> InputError:
        return self._column.error(self._position(text), f"has {text[:40]!r}, {fault}", advice)
