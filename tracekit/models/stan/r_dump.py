"""Reading data in the format of R's `dump`, as far as Stan reads it."""

import re
from collections.abc import Iterator

import numpy as np

from tracekit.errors import InputError
from tracekit.validation import printable

_COMMENT = re.compile(r"#.*")
_ASSIGNMENT = re.compile(r"""["'`]?([A-Za-z][\w.]*)["'`]?\s*<-""")
_STRUCTURE = re.compile(r"structure\((.*),(?:\.Dim|dim)=(.*)\)")
_MISSING = re.compile(r"\bNA(_real_|_integer_)?\b")
_ZEROS = re.compile(r"(integer|double|numeric)\((\d*)\)")
_RANGE = re.compile(r"([-+]?\d+)L?:([-+]?\d+)L?")


def read_r_dump(text: str, *, missing_as_nan: bool = False) -> dict[str, np.ndarray]:
    """Return the variables that a text assigns."""
    before, *parts = _ASSIGNMENT.split(_COMMENT.sub("", text))
    if before.strip():
        raise InputError("The data are neither a JSON object nor R's assignments, such as N <- 3.")
    data = {}
    for name, value in zip(parts[::2], parts[1::2], strict=True):
        try:
            array = "".join(value.split()).rstrip(";")
            data[name] = _array(_MISSING.sub("NaN", array) if missing_as_nan else array)
        except ValueError as error:
            raise InputError(
                f"The data in {name!r} are no array: {printable(str(error))}."
            ) from None
    return data


def _array(text: str) -> np.ndarray:
    if structure := _STRUCTURE.fullmatch(text):
        values, shape = map(_array, structure.groups())
        return values.reshape(np.atleast_1d(shape).astype(int), order="F")
    if zeros := _ZEROS.fullmatch(text):
        return np.zeros(int(zeros[2] or 0), int if zeros[1] == "integer" else float)
    if text.startswith("c(") and text.endswith(")"):
        items = text[2:-1].split(",") if text != "c()" else []
        return np.array([number for item in items for number in _numbers(item)])
    numbers = list(_numbers(text))
    return np.array(numbers if ":" in text else numbers[0])


def _numbers(text: str) -> Iterator[float]:
    if ends := _RANGE.fullmatch(text):
        first, last = map(int, ends.groups())
        step = 1 if first <= last else -1
        yield from range(first, last + step, step)
    elif text in ("TRUE", "FALSE"):
        yield text == "TRUE"
    else:
        number = float(text.removesuffix("L"))  # R writes the integer 100000 as 1e+05.
        yield int(number) if number.is_integer() and abs(number) < 2**31 else number
