"""Reading some columns of a text table. pyarrow parses it, a block at a time."""

import codecs
import io
import re
from collections.abc import Collection
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from tracekit.budget import MIB, format_size
from tracekit.errors import InputError
from tracekit.tables.cells import MISSING, NUMBER, matches, refuse_total
from tracekit.tables.columns import REPEATED_NAME, Column, open_bytes
from tracekit.tables.text_layout import Row, comment_error, find_layout, rows_of
from tracekit.validation import describe

MAX_ROW_BYTES = 4 * MIB

_BLANK, _COMMENT, _NUMBERED = map(re.compile, (r"\s*", r"(?s:\s*#.*)", r"\s*#\d+\s*"))


class TextTable:
    """Implements `Table` for CSV and its like. Opening it reads only the top of the file."""

    def __init__(self, file: Path | bytes, source: str, wanted: Collection[str]) -> None:
        self._file, self._source = file, source
        with open_bytes(file) as stream:
            top = stream.read(MAX_ROW_BYTES)
        if len(top) == MAX_ROW_BYTES:
            top = top[: max(top.rfind(b"\n"), top.rfind(b"\r")) + 1]
            if len(top.splitlines()) < 2:
                raise self._too_long()
        self._layout = find_layout(self._decode(top, first_line=1), source, wanted)
        if self._layout.separator == " ":  # Tabs may stand among the spaces.
            with open_bytes(file) as stream:
                self._file = stream.read().replace(b"\t", b" ")
        self.names = list(dict.fromkeys(filter(None, self._layout.names)))

    def read(self, names: Collection[str]) -> dict[str, Column]:
        """Return these columns, without the rows that are empty throughout."""
        layout = self._layout
        places = sorted({0, *map(layout.names.index, names)})
        try:
            table, numbers = self._parse(places)
        except pa.ArrowInvalid as error:
            if "straddl" in str(error):  # which is its word for a row longer than a block
                raise self._too_long() from error
            self._check_every_row()
            raise InputError(f"{self._source} cannot be read ({describe(error)}).") from error
        self._refuse_comments(table["0"].combine_chunks(), numbers)
        refuse_total(Column(layout.names[0], self._source, numbers, table["0"]))
        return {
            name: Column(
                name,
                self._source,
                numbers,
                table[str(layout.names.index(name))],
                layout.separator,
                problem=REPEATED_NAME if layout.names.count(name) > 1 else "",
            )
            for name in names
        }

    def as_saved(self) -> dict[str, list[object]]:
        """Return every column's cells, unchecked. An empty cell is None."""
        columns = self.read(self.names).items()
        return {name: each.cells.to_pylist() for name, each in columns if each.cells is not None}

    def _parse(self, places: list[int]) -> tuple[pa.Table, np.ndarray]:
        """Return the cells at these places of each row that has data, and those rows' numbers."""
        layout, kept = self._layout, list(map(str, places))
        uneven: list[pyarrow.csv.InvalidRow] = []
        parts, filled, odd_rows, skipped = [], [], list[Row](), list[int]()
        is_doubtful = False

        def take_uneven_rows() -> None:
            """Keep those that are only padded, with spaces or with empty cells."""
            while uneven:
                number, text = (row := uneven.pop(0)).number, row.text
                skipped.append(number := number - layout.header_lines + layout.header_row)
                for row in rows_of(
                    io.StringIO(text, newline=""), layout.separator, self._source, number
                ):
                    layout.require_fit(row, self._source)
                    odd_rows.append(row._replace(cells=[row.cells[place] for place in places]))

        with self._open_reader(uneven) as reader:
            schema = pa.schema([reader.schema.field(name) for name in kept])
            for batch in reader:
                take_uneven_rows()
                parts.append(batch.select(kept))
                filled.append(_has_values(batch))
                is_doubtful = is_doubtful or self._is_doubtful(batch)
        take_uneven_rows()
        if is_doubtful:
            self._check_every_row()
        table = pa.Table.from_batches(parts, schema)
        numbers = layout.header_row + 1 + np.arange(len(table) + len(skipped))
        numbers = np.setdiff1d(numbers, skipped, assume_unique=True)
        is_kept = np.concatenate([*filled, np.zeros(0, bool)])
        if len(layout.names) == 1:  # An empty row is then an empty cell, unless no value follows.
            last_value = max([0, *numbers[is_kept][-1:], *(row.number for row in odd_rows[-1:])])
            is_kept = (numbers <= last_value) | np.asarray(
                pc.equal(table["0"], "").fill_null(False)
            )
        odd = [[row.cells[place] for row in odd_rows] for place in range(len(places))]
        table = pa.concat_tables([table.filter(is_kept), pa.table(odd, schema)])
        numbers = np.concatenate([numbers[is_kept], np.array([r.number for r in odd_rows], int)])
        # pyarrow takes quotes for part of a value if a space comes before them.
        table = pa.table(
            [pc.replace_substring_regex(c, '^ +"(.*)"$', r"\1") for c in table.columns], schema
        )
        return (table.take(numbers.argsort()), np.sort(numbers)) if odd_rows else (table, numbers)

    def _open_reader(self, uneven: list[pyarrow.csv.InvalidRow]) -> pyarrow.csv.CSVStreamingReader:
        """Read every cell as text. The rows that have another number of cells go to `uneven`."""

        def set_aside(row: pyarrow.csv.InvalidRow) -> str:
            uneven.append(row)
            return "skip"

        layout, file = self._layout, self._file
        names = list(map(str, range(layout.usual_cells)))
        return pyarrow.csv.open_csv(
            pa.OSFile(str(file)) if isinstance(file, Path) else pa.BufferReader(file),
            pyarrow.csv.ReadOptions(
                use_threads=False,
                block_size=MAX_ROW_BYTES,
                skip_rows=layout.header_lines,
                column_names=names,
            ),
            pyarrow.csv.ParseOptions(
                delimiter=layout.separator,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=set_aside,
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.large_string()),
                null_values=[""],
                strings_can_be_null=True,
                quoted_strings_can_be_null=False,
            ),
        )

    def _is_doubtful(self, batch: pa.RecordBatch) -> bool:
        """Return whether pyarrow may have passed over a stray quote, or a value too many or few."""
        count, is_spaced = len(self._layout.names), self._layout.separator == " "
        return any(
            pc.any(pc.match_substring_regex(cells, r"[\r\n]" if place < count else r"\S")).as_py()
            or (is_spaced and place < count and cells.null_count)
            for place, cells in enumerate(batch.columns)
        )

    def _check_every_row(self) -> None:
        """Raise for the first row that is at fault. This is slower than pyarrow, and stricter."""
        layout = self._layout
        # In Latin-1 each byte is a character, so this splits lines without decoding them.
        with io.TextIOWrapper(open_bytes(self._file), "latin-1", newline="") as text:
            lines = (self._decode(line.encode("latin-1"), n) for n, line in enumerate(text, 1))
            for row in rows_of(lines, layout.separator, self._source):
                if row.number > layout.header_row:
                    layout.require_fit(row, self._source)

    def _refuse_comments(self, first_cells: pa.Array, numbers: np.ndarray) -> None:
        """A "#" is data only if every row starts with one, or if it numbers labels, as in "#1"."""
        is_marked = matches(first_cells, _COMMENT)
        if not is_marked.any():
            return
        is_missing = matches(pc.utf8_trim_whitespace(first_cells).fill_null(""), MISSING)
        is_marked &= ~is_missing
        are_labels = matches(first_cells, _NUMBERED)[is_marked].all()
        are_labels &= not matches(pc.utf8_trim_whitespace(first_cells), NUMBER).any()
        if is_marked.any() and not are_labels and not (is_marked | is_missing).all():
            raise comment_error(int(numbers[is_marked.argmax()]), self._source)

    def _decode(self, content: bytes, first_line: int) -> str:
        try:
            return codecs.decode(content, "utf-8-sig")
        except UnicodeDecodeError as error:
            line = first_line + content.count(b"\n", 0, error.start)
            raise InputError(
                f"Line {line:,} of {self._source} is not UTF-8 text. Save the file as 'CSV UTF-8'."
            ) from None

    def _too_long(self) -> InputError:
        return InputError(
            f"{self._source} has a row of over {format_size(MAX_ROW_BYTES)}, which is the limit. "
            "Check its line breaks and quotes, or save the values as NPZ."
        )


def _has_values(batch: pa.RecordBatch) -> np.ndarray:
    """Return which rows have a cell that is not blank."""
    is_filled = np.zeros(len(batch), bool)
    for cells in batch.columns:
        if is_filled.all():
            break
        is_filled |= ~matches(cells.fill_null(""), _BLANK)
    return is_filled
