"""Reading a data file of any kind, and JSON, NPZ and R's dump as people save them."""

import json
import math
import re
import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np

from tracekit.errors import InputError
from tracekit.models.stan.r_dump import read_r_dump
from tracekit.tables.columns import Table, open_bytes
from tracekit.validation import describe, printable

_WORKBOOK_ENDINGS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
_JSON_OBJECT = re.compile(rb"[\s\0\x80-\xff]*\{")  # after any byte-order mark
_R_ASSIGNMENT = re.compile(rb"""(?:\xef\xbb\xbf)?(?:\s|#.*\n)*["'`]?[A-Za-z][\w.]*["'`]?\s*<-""")
_START_BYTES = 4096
_MAX_DIGITS = 308  # any more may not fit a float64
_MAX_DEPTH = 64  # NumPy's most dimensions

# JSON has no spelling for these. Stan's and R's writers put them in quotes.
_SPECIAL = {"nan": math.nan, "na": math.nan} | {
    sign + word: float(sign + "inf") for sign in ("", "+", "-") for word in ("inf", "infinity")
}


def read_data(file: str, wanted: Collection[str] = ()) -> Mapping[str, object] | Table:
    """Read named values from JSON, NPZ or R's dump, or open a table.

    Lists become arrays. Single numbers stay Python numbers, so that a model can use them as shapes.
    `wanted` has the names that the model takes.
    """
    path = Path(file).expanduser()
    shown, ending = printable(file), path.suffix.lower()
    if ending in _WORKBOOK_ENDINGS:
        raise InputError(f"{shown} is a workbook. Save its sheet as 'CSV UTF-8'.")
    try:
        if ending == ".npz" or (path.is_file() and zipfile.is_zipfile(path)):
            return _read_npz(path, shown)
        source = path if path.is_file() else path.read_bytes()  # A pipe can be read only once.
        with open_bytes(source) as stream:
            start = stream.read(_START_BYTES)
            if ending == ".parquet" or start.startswith(b"PAR1"):
                from tracekit.tables.parquet_table import ParquetTable

                return ParquetTable(source, shown)
            if _R_ASSIGNMENT.match(start):
                text = (start + stream.read()).decode("utf-8-sig", "replace")
                values = read_r_dump(text, missing_as_nan=True).items()
                return {name: array if array.ndim else array.item() for name, array in values}
            if ending != ".json" and not _JSON_OBJECT.match(start):
                from tracekit.tables.text_table import TextTable

                return TextTable(source, shown, wanted)
            content = start + stream.read()
    except OSError as error:
        raise InputError(f"Cannot read {shown}: {error.strerror}. Check the path.") from error
    document = parse_json(content, shown, "correct it, or end the name of a table with .csv")
    if not isinstance(document, dict):
        raise InputError(f'{shown} must hold one object of named values, such as {{"y": [1, 2]}}.')
    return {name: _convert(name, value, shown) for name, value in document.items()}


def parse_json(text: str | bytes, source: str, advice: str) -> object:
    """Parse JSON, refusing repeated keys, huge integers and deep nesting. Errors name `source`."""

    def distinct(pairs: list[tuple[str, object]]) -> dict[str, object]:
        found: dict[str, object] = {}
        for name, value in pairs:
            if name in found:
                raise InputError(f"{source} gives {name!r} twice. Keep one of them.")
            found[name] = value
        return found

    def integer(digits: str) -> int:
        if (length := len(digits.lstrip("-"))) > _MAX_DIGITS:
            raise InputError(
                f"{source} has an integer of {length:,} digits, and the limit is {_MAX_DIGITS}."
            )
        return int(digits)

    too_deep = InputError(f"{source} is nested too deeply: the limit is {_MAX_DEPTH} levels.")
    try:
        # Bytes may have any byte-order mark.
        document = json.loads(text, object_pairs_hook=distinct, parse_int=integer)
        if _depth(document) > _MAX_DEPTH:
            raise too_deep
        return document
    except json.JSONDecodeError as error:
        fault = f"{error.msg}, line {error.lineno}, column {error.colno}"
    except UnicodeDecodeError:
        fault = "it is not Unicode text; save it as UTF-8"
    except RecursionError:
        raise too_deep from None
    raise InputError(f"{source} is not valid JSON ({fault}); {advice}.")


def _depth(document: object) -> int:
    """Count the levels of lists and objects."""
    depth, level = 0, [document]
    while level := [each for each in level if isinstance(each, list | dict)]:
        depth += 1
        level = [x for each in level for x in (each.values() if isinstance(each, dict) else each)]
    return depth


def _convert(name: str, value: object, source: str) -> object:
    """Turn a JSON value into a number, an array, None, or a dict of those."""
    if isinstance(value, dict):
        return {key: _convert(f"{name}.{key}", item, source) for key, item in value.items()}
    if not isinstance(value, list):
        return None if value is None else _number(name, value, source)
    shape, level = [], [value]
    while level and all(isinstance(item, list) for item in level):
        lengths = sorted({len(item) for item in level})
        if len(lengths) > 1:
            raise InputError(
                f"{name!r} in {source} is ragged: it has rows of length {lengths[0]} and "
                f"{lengths[-1]}. Pad them, or store one flat list with an index."
            )
        shape.append(lengths[0])
        level = [item for row in level for item in row]
    numbers = [_number(name, item, source) for item in level]
    array = np.array(numbers)
    return (array.astype(float) if array.dtype == object else array).reshape(shape)


def _number(name: str, value: object, source: str) -> int | float:
    """Return a JSON value as a number, or raise an error that names its entry."""
    if isinstance(value, int | float):
        return value
    if value is None:  # how pandas and JavaScript write NaN
        return math.nan
    if isinstance(value, str) and value.lower() in _SPECIAL:
        return _SPECIAL[value.lower()]
    if isinstance(value, list):
        raise InputError(f"{name!r} in {source} is ragged: it mixes lists and single numbers.")
    raise InputError(
        f"{name!r} in {source} is not numeric: it holds {repr(value)[:40]}. "
        "Write numbers without quotes, and categories as integer codes."
    )


def _read_npz(path: Path, source: str) -> dict[str, object]:
    """Read the numeric arrays of an NPZ archive, without running any pickle."""
    data = {}
    with path.open("rb") as file:
        if not zipfile.is_zipfile(file):
            raise InputError(f"{source} is not an NPZ file. Save it with numpy.savez.")
        file.seek(0)
        archive = np.load(file, allow_pickle=False)
        for name in archive.files:
            try:
                array = np.asarray(archive[name])
            except Exception as error:
                raise InputError(
                    f"{name!r} in {source} is ragged, not numeric or damaged ({describe(error)}). "
                    "Save it as an array of numbers."
                ) from error
            if array.dtype.kind not in "biufc":
                raise InputError(
                    f"{name!r} in {source} is not numeric: its dtype is {array.dtype}. "
                    "Save categories as integer codes."
                )
            array = array.astype(array.dtype.newbyteorder("="), copy=False)
            data[name] = array if array.ndim else array.item()
    return data
