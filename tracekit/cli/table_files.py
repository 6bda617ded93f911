"""Writing the table that `-o` asks for, as CSV or JSON, a row at a time."""

import contextlib
import csv
import functools
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from tracekit.analysis.output import is_stream, output_file, spreadsheet_text
from tracekit.errors import InputError
from tracekit.trace import Trace, view_of

if TYPE_CHECKING:
    import pandas as pd

_Columns = Mapping[str, Iterable[Any]]
_SIGNED_NUMBER = re.compile(r"[+-][0-9.,]+([eE][+-]?[0-9]+)?")


@contextlib.contextmanager
def table_file(
    output: str | None, trace: Trace, inputs: Iterable[str] = ()
) -> Iterator[Callable[[_Columns], None]]:
    """Check the file that `-o` names, and yield the function that writes a table to it."""
    if output is None:
        yield lambda _: None
        return
    suffix = Path(output).suffix.lower()
    if suffix not in (".csv", ".json") and not is_stream(output):
        raise InputError(f"The output file must end in .csv or .json, not {output!r}.")
    with output_file(output, view_of(trace), inputs=inputs) as (_, file):
        yield functools.partial(write_json if suffix == ".json" else _write_csv, file=file)


def summary_columns(table: "pd.DataFrame") -> dict[str, Any]:
    """Return the columns of a summary, with the labels of its rows as the first."""
    return {"parameter": table.index, **{str(name): table[name].to_numpy() for name in table}}


def write_json(columns: _Columns, file: IO[str]) -> None:
    """Write the rows as a JSON list. A value that is not finite is null."""
    file.write("[")
    for i, row in enumerate(zip(*columns.values(), strict=True)):
        cells = (None if isinstance(c, float) and not math.isfinite(c) else c for c in row)
        text = json.dumps(dict(zip(columns, cells, strict=True)), default=str)
        file.write(f"{',' if i else ''}\n{text}")
    file.write("\n]\n")


def _write_csv(columns: _Columns, file: IO[str]) -> None:
    writer = csv.writer(file)
    writer.writerow(map(spreadsheet_text, columns))
    writer.writerows(map(_csv_cell, row) for row in zip(*columns.values(), strict=True))


def _csv_cell(cell: object) -> object:
    """Return NaN as an empty cell, and text so that no spreadsheet runs it."""
    if isinstance(cell, float):
        return "" if math.isnan(cell) else float(cell)
    if cell is None or _SIGNED_NUMBER.fullmatch(str(cell)):
        return cell
    return spreadsheet_text(str(cell))
