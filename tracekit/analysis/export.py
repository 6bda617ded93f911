"""`tracekit.export`: draws as a table, in the layout that R's posterior package reads."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tracekit.analysis.output import is_stream, output_file
from tracekit.budget import Budget
from tracekit.errors import InputError, warn
from tracekit.progress import byte_progress
from tracekit.read.by_chain import ChainReader, bytes_to_read_by_chain
from tracekit.read.draws import Draws
from tracekit.target import Location, resolve_target
from tracekit.trace import TraceLike, as_view
from tracekit.validation import printable
from tracekit.waiting import preserve_interrupts

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

INDEX_COLUMNS = (".chain", ".iteration", ".draw")

_COMPLEX_PARTS = ("real", "imag")  # as Stan names them
_SEPARATORS = re.compile(r"[,\[\]%]")
_NUMBER_IN_R = re.compile(
    r"\s*[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|0x[\da-f]+|inf)\s*", re.IGNORECASE
)


@preserve_interrupts()
def export(
    trace: TraceLike,
    output: Location,
    var_names: str | Sequence[str] | None = None,
    *,
    group: str = "posterior",
    memory_budget: int | str = "256MiB",
    progress: bool = True,
) -> Path:
    """Write the draws that every chain has as a table, and return its path.

    There is a row for each draw. The columns are `.chain`, `.iteration` and `.draw`, and then one
    for each scalar, such as `theta[2,b]`. As in R, whatever has no label is numbered from 1.
    A label that is a number follows its dimension's name, as in `rate[year=2020]`, since R would
    take it for a position. In a label, the characters `,` `[` `]` `%` are written `%2C` `%5B` `%5D`
    `%25`, which `urllib.parse.unquote` and R's `URLdecode` undo. Booleans are 0 and 1, and a
    complex value has the two columns `[real]` and `[imag]`.

    In CSV, here and for `summary`, a name that a spreadsheet would take for a formula gets a
    leading `'`. Parquet's writer holds about 1 KB for each column of each row group until the end.
    So a very wide table may not fit the budget, and is then refused before anything is written.

    Args:
        output: A file that ends in ".parquet" or ".csv". It is replaced only once it is whole.
        var_names: The variables to write. "~name" leaves one out.
        group: The group of draws.
    """
    from tracekit.analysis import table_files

    if resolve_target(output).scheme is not None:
        raise InputError("export writes a local file. Copy that to the URL afterwards.")
    ending = Path(output).suffix.lower()
    if ending not in (".parquet", ".csv") and not is_stream(output):
        raise InputError(f"The output must end in .parquet or .csv, not {printable(output)!r}.")
    view, budget = as_view(trace), Budget.parse(memory_budget)
    if not (variables := view.variables(group, var_names)):
        raise InputError("var_names leaves out every variable. Keep at least one.")
    view.common_draws(group)  # This raises if a chain has no draws yet.
    first = next(iter(variables.values()))
    empty = _columns((np.empty((0, d.size), d.dtype) for d in variables.values()), range(0), 1)
    size = table_files.TableSize(
        rows=first.chains * first.count,
        columns=sum(part.shape[1] for part in empty),
        row_bytes=sum(part.shape[1] * part.itemsize for part in empty),
    )
    plan, write = table_files.plan_csv, table_files.write_csv
    if ending == ".parquet":
        plan, write = table_files.plan_parquet, table_files.write_parquet
    reading = max(draws.reading_bytes for draws in variables.values())
    reading += bytes_to_read_by_chain(variables.values(), budget.total)
    rows_per_strip = plan(size, budget.reserve(reading, "reading a chunk"))
    names = _column_names(view.dataset(group), variables)

    def strips(advance: Callable[[int], None]) -> Iterator[list[np.ndarray]]:
        for start in range(0, size.rows, rows_per_strip):
            rows = range(start, min(start + rows_per_strip, size.rows))
            yield _strip(reader, rows, first.count)
            advance(len(rows) * size.row_bytes)

    counts = [first.count] * first.chains
    with (
        ChainReader(variables, range(first.chains), counts, budget.total) as reader,
        output_file(output, view, binary=True) as (path, file),
        byte_progress("Exporting", size.rows * size.row_bytes, progress) as advance,
    ):
        write(file, names, strips(advance))
    return path


def _strip(reader: ChainReader, rows: range, count: int) -> list[np.ndarray]:
    """Read consecutive rows of chains that have `count` draws."""
    pieces, at = [], rows.start
    while at < rows.stop:
        chain, draw = divmod(at, count)
        span = range(draw, min(draw + rows.stop - at, count))
        pieces.append(_columns(reader.read(chain, span).values(), range(at, at + len(span)), count))
        at += len(span)
    return pieces[0] if len(pieces) == 1 else list(map(np.concatenate, zip(*pieces, strict=True)))


def _columns(variables: Iterable[np.ndarray], rows: range, count: int) -> list[np.ndarray]:
    """Return some rows, as (row, column) arrays: the index columns, and then each variable's."""
    numbers = np.array(rows, "int64")
    parts = [np.stack([*divmod(numbers, count), numbers], axis=1) + 1]
    for values in variables:
        if values.dtype.kind == "c":
            values = np.ascontiguousarray(values).view(values.real.dtype)
        elif values.dtype.name in ("bool", "float16"):  # posterior takes neither.
            values = values.astype("int8" if values.dtype == bool else "float32")
        parts.append(values)
    return parts


def _column_names(dataset: "xr.Dataset", variables: Mapping[str, Draws]) -> list[str]:
    """Name every column. Within a variable, the last index changes fastest."""
    dims = {name: list(map(str, dataset[name].dims[2:])) for name in variables}
    used = dict.fromkeys(itertools.chain(*dims.values()))
    labels = {dim: _labels(dim, dataset.get_index(dim)) for dim in used}
    names = list(INDEX_COLUMNS)
    for name, draws in variables.items():
        axes = [labels[dim] for dim in dims[name]]
        if draws.dtype.kind == "c":
            axes.append(_COMPLEX_PARTS)
        names += [f"{name}[{','.join(at)}]" if at else name for at in itertools.product(*axes)]
    seen: set[str] = set()
    for name in names:
        if name in seen:
            raise InputError(
                f"Two columns would be named {name!r}. Leave one of their variables out with "
                "var_names, or give it another name with derive."
            )
        seen.add(name)
    return names


def _labels(dim: str, index: "pd.Index") -> Sequence[str]:
    """Return a dimension's labels as text or, if it has none that tell its items apart, numbers."""
    import pandas as pd

    labels = [":".join(map(str, at)) if isinstance(at, tuple) else str(at) for at in index]
    positions = [str(number) for number in range(1, len(labels) + 1)]
    if len(set(labels)) < len(labels):
        warn(f"The labels of {dim!r} repeat, so the columns are numbered from 1 instead.")
        return positions
    if isinstance(index, pd.RangeIndex) or labels == positions:
        return positions
    # R takes a number for a position, and loses an empty label.
    if all(map(_NUMBER_IN_R.fullmatch, labels)) or "" in labels:
        labels = [f"{dim}={label}" for label in labels]
    return [_SEPARATORS.sub(lambda found: f"%{ord(found[0]):02X}", label) for label in labels]
