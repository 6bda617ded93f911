"""Writing a table to CSV or to Parquet within a budget, a strip of rows at a time."""

import contextlib
import csv
import io
import math
from collections.abc import Iterable, Sequence
from typing import IO, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tracekit.analysis.output import spreadsheet_text
from tracekit.budget import KIB, MIB, Budget
from tracekit.errors import BudgetError

Strip: TypeAlias = Sequence[np.ndarray]
"""Some rows of a table, in *parts*: (row, column) arrays that lie side by side."""

_NAME_BYTES = 200  # a column's name, and the set that shows it to be unique
_READING_COPIES = 4  # a strip, and the three copies that the protocol allows a sink
_OVERHEAD_BYTES = 2 * MIB

_TEXT_BYTES = 4 * 28  # a value's text, as it is cast, joined twice, and left in the allocator
_CSV_STRIP_BYTES = 2 * MIB
_CSV_VALUES_AT_ONCE = 2**14

# These two were measured with pyarrow 27, which holds both until the file is closed.
_BYTES_PER_COLUMN = 5 * KIB // 2
_BYTES_PER_COLUMN_OF_A_ROW_GROUP = 1100
_ROW_GROUP_COPIES = _READING_COPIES + 1  # It is also laid out by columns.
_MIN_ROW_GROUP_BYTES = 2 * MIB
_PARQUET_REMEDY = (
    "Or choose fewer variables with var_names, fewer draws with select, or a .csv file, for which "
    "the number of rows does not matter."
)


class TableSize(NamedTuple):
    """A table's numbers of rows and of columns, and the size of one row's values."""

    rows: int
    columns: int
    row_bytes: int


def plan_csv(size: TableSize, budget: Budget) -> int:
    """Return how many rows a strip may have, or raise a `BudgetError`."""
    text = _TEXT_BYTES * max(size.columns, _CSV_VALUES_AT_ONCE) + _NAME_BYTES * size.columns
    budget = budget.reserve(text, "the text of a row").reserve(_OVERHEAD_BYTES)
    budget = budget.reserve(each := _READING_COPIES * size.row_bytes, "reading it").check()
    return budget.grow(1, each, most=_CSV_STRIP_BYTES // size.row_bytes)[0]


def write_csv(file: IO[bytes], names: Sequence[str], strips: Iterable[Strip]) -> None:
    """Write each number with the fewest digits that read back as the same number.

    pyarrow's own writer has a cost for each column, which is too high for very many of them.
    """
    csv.writer(header := io.StringIO()).writerow(map(spreadsheet_text, names))
    file.write(header.getvalue().removesuffix("\r\n").encode(errors="backslashreplace") + b"\n")
    step, pool = max(_CSV_VALUES_AT_ONCE // len(names), 1), pa.system_memory_pool()

    def as_text(part: np.ndarray) -> pa.Array:
        cells = pc.cast(pa.array(part.ravel()), pa.string(), memory_pool=pool)
        rows = pa.ListArray.from_arrays(np.arange(0, part.size + 1, part.shape[1]), cells)
        return pc.binary_join(rows, ",", memory_pool=pool)

    for strip in strips:
        for first in range(0, len(strip[0]), step):
            parts = [as_text(part[first : first + step]) for part in strip if part.size]
            for line in pc.binary_join_element_wise(*parts, ",", memory_pool=pool):
                file.writelines([line.as_buffer(), b"\n"])


def plan_parquet(size: TableSize, budget: Budget) -> int:
    """Return how many rows a row group should have, or raise a `BudgetError`.

    A large group takes memory itself, and each further group takes some for its metadata.
    """
    per_row = _ROW_GROUP_COPIES * size.row_bytes
    per_group = _BYTES_PER_COLUMN_OF_A_ROW_GROUP * size.columns

    def left_with(rows: int) -> Budget:
        groups = math.ceil(size.rows / rows)
        metadata = (_BYTES_PER_COLUMN + _NAME_BYTES) * size.columns + per_group * groups
        left = budget.reserve(metadata, f"Parquet's metadata for {size.columns:,} columns")
        return left.reserve(rows * per_row, "a row group").reserve(_OVERHEAD_BYTES)

    leanest = math.ceil(math.sqrt(size.rows * per_group / per_row))
    leanest = math.ceil(size.rows / math.ceil(size.rows / leanest))  # in groups of equal size
    try:
        left_with(leanest).check()
    except BudgetError as error:
        raise BudgetError(f"{error} {_PARQUET_REMEDY}", error.smallest) from None
    usual = min(max(leanest, _MIN_ROW_GROUP_BYTES // size.row_bytes), size.rows)
    return usual if left_with(usual).free >= 0 else leanest


def write_parquet(file: IO[bytes], names: Sequence[str], strips: Iterable[Strip]) -> None:
    """Write each strip as a row group. Dictionaries and statistics are of no use for draws."""
    options = {"use_dictionary": False, "write_statistics": False, "store_schema": False}
    names = [name.encode(errors="backslashreplace").decode() for name in names]
    with contextlib.ExitStack() as stack:
        writer = None
        for strip in strips:
            columns = [pa.array(each) for part in strip for each in np.ascontiguousarray(part.T)]
            table = pa.table(columns, names)
            if writer is None:
                pool = pa.system_memory_pool()
                writer = pq.ParquetWriter(file, table.schema, memory_pool=pool, **options)
                stack.enter_context(writer)
            writer.write_table(table, row_group_size=len(table))
            del strip, columns, table  # before the next strip is read
