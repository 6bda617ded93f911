"""Reading the cells of a column as numbers, truth values or labels."""

import contextlib
import dataclasses
import re
import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tracekit.errors import InputError
from tracekit.tables.columns import ON_MISSING, Column, Text, in_order

MISSING = re.compile(r"(?i:|na|n/a|nan|null|<na>|[-–—.?]|#(n/a|nv|div/0!|value!|ref!|num!|name\?))")
_TRUE, _FALSE = re.compile("(?i:true)"), re.compile("(?i:false)")
_SPACERS = "'’ \u00a0\u202f"  # These separate thousands in any locale.
_INFINITY = re.compile(r"(?i:[+-]?inf(inity)?)")
_DATE_OR_TIME = re.compile(
    r"(?i)\d{1,4}([-/.])\d{1,2}\1\d{1,4}([ t].*)?|\d{1,2}:\d\d.*|(\d{1,2}\S*[ -])?"
    r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?[ -](\d{1,2}\S*[ -])?\d{2,4}"
)
_NUMBER_WITH_UNIT = re.compile(r"(?!#)\W*\d[\d.,'’\s]*(?P<unit>\D*)")
_SHORTENED_ID = re.compile(r"[0-9]([.,][0-9]+)?[eE]\+[1-9][0-9]+")
_NO_PLAIN_NUMBER = re.compile(r"0[0-9].*|.*[eE][0-9]+|[0-9]{16,}")  # 007, 12E3, a card's number
_TOTALS = ("total", "totals", "grand total", "sum", "mean", "average")


def _number_pattern(decimal: str, thousands: str) -> re.Pattern[str]:
    """Return the pattern of a number with these marks."""
    whole = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{thousands}{_SPACERS}][0-9]{{3}})+)"
    digits = rf"(?:{whole}(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)"
    return re.compile(rf"[+−-]?{digits}(?:[eE][+-]?[0-9]+)?")


_NUMBERS = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}
"""By decimal mark."""
NUMBER = re.compile("|".join(pattern.pattern for pattern in (*_NUMBERS.values(), _INFINITY)))


def decode(column: Column, *, as_labels: bool = False) -> np.ndarray | Text:
    """Return a column's values, or raise an error that names the first cell at fault.

    With `as_labels`, numbers are labels too.
    """
    if column.problem:
        raise InputError(f"The column {column.name!r} of {column.source} {column.problem}")
    cells = column.cells
    assert cells is not None
    if _is_text(cells):
        return _Cells(column).decode(as_labels)
    if (first := pc.index(cells.is_null(nan_is_null=True), True).as_py()) >= 0:
        raise column.error(first, "is missing", ON_MISSING)
    if as_labels:
        if pa.types.is_floating(cells.type):
            with contextlib.suppress(pa.ArrowInvalid):  # They are not all whole.
                cells = cells.cast("int64")
        return decode(dataclasses.replace(column, cells=cells.cast("large_string")), as_labels=True)
    if pa.types.is_integer(cells.type) and pc.max(cells).as_py() < 2**63:
        cells = cells.cast("int64")
    return np.array(cells.to_numpy())


def missing_cells(column: Column) -> np.ndarray:
    """Return which rows of a column have no value."""
    if column.problem or column.cells is None:
        return np.zeros(len(column.rows), bool)
    if _is_text(column.cells):
        return _Cells(column).missing()
    return np.asarray(column.cells.is_null(nan_is_null=True), bool)


def refuse_total(column: Column) -> None:
    """Raise if a column of text ends in a word such as "Total", which no other row has."""
    assert column.cells is not None
    last = (column.cells[-1].as_py() if len(column.cells) else None) or ""
    if last.strip(" :").casefold() in _TOTALS and column.cells.to_pylist().count(last) == 1:
        fault = f"has {last.strip()!r}, so the last row seems to sum up the others"
        raise column.error(-1, fault, "Remove that row, or rename the label if it is one.")


def has_repeats(column: Column) -> bool:
    """Return whether a value is in several rows."""
    return column.cells is None or len(column.cells.unique()) < len(column.cells)


def matches(texts: pa.Array, pattern: re.Pattern[str]) -> np.ndarray:
    """Return which of some texts a pattern matches as a whole."""
    found = pc.match_substring_regex(texts, f"^(?:{pattern.pattern})$")
    return np.asarray(found.fill_null(False), bool)


def _is_text(cells: pa.ChunkedArray) -> bool:
    return bool(pa.types.is_dictionary(cells.type) or pa.types.is_large_string(cells.type))


def _clean(texts: pa.Array) -> pa.Array:
    """Return texts without what cannot be seen: outer spaces, and how accents are made."""
    trimmed = pc.utf8_trim_whitespace(texts.cast("large_string").fill_null(""))
    if pc.all(pc.string_is_ascii(trimmed)).as_py():
        return trimmed
    return pa.array(
        [unicodedata.normalize("NFC", text) for text in trimmed.to_pylist()], trimmed.type
    )


class _Cells:
    """The distinct texts of a column, in the order in which they first appear."""

    def __init__(self, column: Column) -> None:
        assert column.cells is not None
        self._column, stored = column, column.cells.dictionary_encode().combine_chunks()
        self._stated = _clean(stored.dictionary)
        cleaned = pa.concat_arrays(
            [self._stated, pa.array([""], "large_string")]
        ).dictionary_encode()
        places = stored.indices.cast("int64").fill_null(len(self._stated))
        used = cleaned.indices.take(places).dictionary_encode()
        self.texts, self._indexes = (
            cleaned.dictionary.take(used.dictionary),
            np.asarray(used.indices),
        )

    def missing(self) -> np.ndarray:
        return self._by_row(self._match(MISSING))

    def decode(self, as_labels: bool) -> np.ndarray | Text:
        if (missing := self._first(self._match(MISSING))) is not None:
            fault = f"is missing ({missing!r})" if missing else "is empty"
            raise self._column.error(self._position(missing), fault, ON_MISSING)
        if as_labels and self._match(NUMBER).any():
            return self._numbers_as_labels()
        if as_labels:
            return self._labels()
        if ((is_true := self._match(_TRUE)) | self._match(_FALSE)).all():
            return self._by_row(is_true)
        numeric = self._by_row(self._match(NUMBER))
        if numeric.all():
            return self._numbers()
        if numeric.any():
            mostly_numbers = numeric.mean() >= 0.5
            odd = self.texts[self._indexes[(numeric != mostly_numbers).argmax()]].as_py()
            kind = "numbers" if mostly_numbers else "text"
            advice = "Correct it or, if the values are labels, start them all with a letter."
            raise self._error(odd, f"but other rows have {kind}", advice)
        return self._labels()

    def _numbers(self) -> np.ndarray:
        mark = self._decimal_mark()
        thousands = {",": ".", ".": ","}[mark] + _SPACERS
        plain = pc.replace_substring_regex(self.texts, rf"^\+|[{thousands}]", "")
        plain = pc.replace_substring(pc.replace_substring(plain, mark, "."), "−", "-")
        if not matches(plain, re.compile("-?[0-9]+")).all():
            return self._by_row(plain.cast("float64"))
        if too_large := self._first(abs(np.asarray(plain.cast("float64"))) >= 2**63):
            advice = "Rescale it or, if the values are labels, start them all with a letter."
            raise self._error(too_large, "which is too large for a 64-bit integer", advice)
        return self._by_row(plain.cast("int64"))

    def _numbers_as_labels(self) -> Text:
        """Return labels as they were typed, except that 4107.0 and 4,107 are 4107."""
        if shortened := self._first(self._match(_SHORTENED_ID)):
            advice = "Format the column as text, and save it again from the original."
            raise self._error(shortened, "so a spreadsheet has cut off a label's digits", advice)
        texts: list[str] = self.texts.to_pylist()
        refuse_total(self._column)
        if self._match(NUMBER).all() and not self._match(_NO_PLAIN_NUMBER).any():
            values = self._numbers()[np.unique(self._indexes, return_index=True)[1]]
            if np.isfinite(values).all() and (values % 1 == 0).all():
                texts = [str(int(value)) for value in values]
        return self._labels(texts)

    def _decimal_mark(self) -> str:
        """Return the column's decimal mark. In a number such as 1.234 it could be either."""
        is_finite = ~self._match(_INFINITY)
        misfits = {
            mark: self._first(is_finite & ~self._match(pattern))
            for mark, pattern in _NUMBERS.items()
        }
        usual, other = (",", ".") if self._column.separator == ";" else (".", ",")
        if None not in misfits.values():
            fault = f"but another row has {misfits[other]!r}"
            raise self._error(str(misfits[usual]), fault, "Use one decimal mark throughout.")
        if misfits[usual] is not None or misfits[other] is not None:
            return usual if misfits[usual] is None else other
        doubtful = self._first(np.asarray(pc.match_substring(self.texts, other)))
        # Where a comma is no separator, 987 beside 1.234 suggests a mark between thousands.
        if self._column.separator != "," and self._match(re.compile(r"[+-]?\d{2,3}")).any():
            doubtful = doubtful or self._first(np.asarray(pc.match_substring(self.texts, usual)))
        if doubtful:
            advice = "Save the numbers with no thousands separator, or with another decimal place."
            raise self._error(doubtful, "which could have decimals or thousands", advice)
        return usual

    def _labels(self, respelt: list[str] | None = None) -> Text:
        texts: list[str] = respelt or self.texts.to_pylist()
        if self._column.is_ordered:
            texts, labels = self.texts.to_pylist(), list(dict.fromkeys(self._stated.to_pylist()))
        else:
            if not respelt:
                self._refuse_what_are_not_labels(texts)
            # With one row for each label, the codes number the rows.
            labels = texts if len(set(texts)) == len(self._indexes) else in_order(set(texts))
        codes = {label: code for code, label in enumerate(labels)}
        return Text(labels, self._by_row([codes[text] for text in texts]))

    def _refuse_what_are_not_labels(self, texts: list[str]) -> None:
        """As codes, these would silently take the place of the quantities that they state."""
        first = texts[0]
        as_labels = "or start each with a letter if they are labels."
        if all(map(_DATE_OR_TIME.fullmatch, texts)):
            advice = f"Give numbers, such as days since the start, {as_labels}"
            raise self._error(first, "which is a date or a time", advice)
        found = [_NUMBER_WITH_UNIT.fullmatch(text) for text in texts]
        if all(found) and len({match["unit"].strip(" )") for match in found if match}) == 1:
            advice = f"Format the cells as plain numbers, {as_labels}"
            raise self._error(first, "which is a number with a sign or a unit", advice)
        refuse_total(self._column)

    def _match(self, pattern: re.Pattern[str]) -> np.ndarray:
        return matches(self.texts, pattern)

    def _first(self, is_chosen: np.ndarray) -> str | None:
        return str(self.texts[is_chosen.argmax()].as_py()) if is_chosen.any() else None

    def _by_row(self, values: object) -> np.ndarray:
        return np.asarray(np.asarray(values)[self._indexes])

    def _position(self, text: str) -> int:
        return int((self._indexes == self.texts.index(text).as_py()).argmax())

    def _error(self, text: str, fault: str, advice: str) -> InputError:
        return self._column.error(self._position(text), f"has {text[:40]!r}, {fault}", advice)
