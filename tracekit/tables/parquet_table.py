"""Reading some columns of a Parquet file, with the types that it gives them."""

import contextlib
from collections.abc import Collection, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.compute
import pyarrow.parquet
from pyarrow import types

from tracekit.budget import FLOAT64_BYTES, format_size
from tracekit.errors import InputError
from tracekit.tables.columns import REPEATED_NAME, Column
from tracekit.validation import describe, listing

MAX_BYTES = 2**31
"""The most that the columns of one read may take. A file of a few KiB can stand for any size."""


class ParquetTable:
    """Implements `Table`. Opening it reads only the file's footer."""

    def __init__(self, file: Path | bytes, source: str) -> None:
        self._file, self._source = file, source
        with self._open() as parquet:
            self._schema, self._metadata = parquet.schema_arrow, parquet.metadata
        if not self._metadata.num_rows:
            raise InputError(f"{source} has no rows.")
        named = (name for name in self._schema.names if not name.startswith("__index_level_"))
        self.names = list(dict.fromkeys(filter(None, named)))

    def read(self, names: Collection[str]) -> dict[str, Column]:
        """Return these columns."""
        problems = {name: self._problem(name) for name in names}
        readable = [name for name in names if not problems[name]]
        self._require_room(readable)
        texts = [name for name in readable if _is_text(self._schema.field(name).type)]
        with self._open(read_dictionary=texts) as parquet:
            table = parquet.read(readable, use_threads=False)
        rows = range(1, self._metadata.num_rows + 1)
        return {
            name: Column(name, self._source, rows, None, problem=problems[name])
            if problems[name]
            else Column(
                name,
                self._source,
                rows,
                _as_usual_type(table[name]),
                is_ordered=getattr(self._schema.field(name).type, "ordered", False),
            )
            for name in names
        }

    def as_saved(self) -> dict[str, list[object]]:
        """Return every column's cells, unchecked. An empty cell is None."""
        self._require_room(self.names)
        with self._open() as parquet:
            return dict(parquet.read(self.names, use_threads=False).to_pydict())

    def _require_room(self, names: Collection[str]) -> None:
        if (size := self._size_of(names)) > MAX_BYTES:
            raise InputError(
                f"In {self._source}, {listing(names)} would take {format_size(size)}, and the "
                f"limit is {format_size(MAX_BYTES)}. For more, call tracekit.sample from Python."
            )

    @contextlib.contextmanager
    def _open(self, **options: object) -> Iterator[pyarrow.parquet.ParquetFile]:
        file = self._file if isinstance(self._file, Path) else pa.BufferReader(self._file)
        try:
            with pyarrow.parquet.ParquetFile(file, **options) as parquet:
                yield parquet
        except (pa.ArrowException, OSError) as error:
            fault = f"{self._source} cannot be read as Parquet ({describe(error)})."
            raise InputError(fault) from error

    def _problem(self, name: str) -> str:
        if self._schema.names.count(name) > 1:
            return REPEATED_NAME
        kind = _values_type(self._schema.field(name).type)
        usable = (types.is_floating, types.is_decimal, types.is_integer, types.is_boolean)
        if any(is_usable(kind) for is_usable in (*usable, types.is_null, _is_text)):
            return ""
        return f"has the type {kind}. Give numbers or text, and a date as days since the start."

    def _size_of(self, names: Collection[str]) -> int:
        """Return the bytes that some columns take once they are read, from the footer."""
        groups = map(self._metadata.row_group, range(self._metadata.num_row_groups))
        chunks = (group.column(place) for group in groups for place in range(group.num_columns))
        return sum(
            max(chunk.total_uncompressed_size, FLOAT64_BYTES * chunk.num_values)
            for chunk in chunks
            if chunk.path_in_schema in names
        )


def _values_type(kind: pa.DataType) -> pa.DataType:
    return kind.value_type if types.is_dictionary(kind) else kind


def _is_text(kind: pa.DataType) -> bool:
    return _values_type(kind) in (pa.string(), pa.large_string(), pa.string_view())


def _as_usual_type(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return text, truth values, integers or floats. float32 stays, so that its rounding shows."""
    kind = _values_type(cells.type)
    if _is_text(kind):
        return cells if types.is_dictionary(cells.type) else cells.cast("large_string")
    if types.is_decimal(kind):
        is_whole = kind.scale == 0 and all(abs(end.as_py() or 0) < 2**63 for end in _ends(cells))
        return cells.cast("int64" if is_whole else "float64")
    return cells.cast({pa.float16(): pa.float32(), pa.null(): pa.float64()}.get(kind, kind))


def _ends(cells: pa.ChunkedArray) -> list[pa.Scalar]:
    return list(pyarrow.compute.min_max(cells).values())
