"""Parsing the numbers of Stan's CSV files, once, into a temporary file that any part is read from.

A line has one draw of every value, and an analysis wants every draw of a few. Reading those from
the text would parse each file again and again.
"""

import collections
import functools
import itertools
import math
import os
import tempfile
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import google_crc32c
import numpy as np

from tracekit.budget import FLOAT64_BYTES, MIB, format_size
from tracekit.errors import TargetError
from tracekit.read.importers.cmdstan.files import ChainFile, is_row, lines_of
from tracekit.validation import describe

_BLOCK_BYTES = 1 * MIB  # of numbers, unless one row has more
_MAX_BLOCK_ROWS = 8192
_THREADS = 2
_MAX_TEXT_BYTES = 26  # of one number, with 18 significant figures
_TEXT_COPIES = 3  # the lines, their join, and that with one number on each line
_NUMBER_COPIES = 4  # the parser's offsets, its result, that in one piece, and that transposed


def _block_rows(width: int) -> int:
    """Return how many rows of this many numbers are parsed, and stored, together."""
    return min(max(_BLOCK_BYTES // (width * FLOAT64_BYTES), 1), _MAX_BLOCK_ROWS)


def parsing_bytes(width: int) -> int:
    """Return the most memory that parsing rows of this many numbers takes."""
    each = _TEXT_COPIES * _MAX_TEXT_BYTES + _NUMBER_COPIES * FLOAT64_BYTES
    return _THREADS * _block_rows(width) * width * each


class ParsedValues:
    """The numbers of some files. Each is parsed when it is first read.

    The temporary file has blocks of rows, and within a block one column after another.
    """

    def __init__(self, files: Sequence[ChainFile], order: np.ndarray) -> None:
        self._files, self._order = files, order
        self.block_rows = _block_rows(len(order))
        self._row_bytes = len(order) * FLOAT64_BYTES
        self._first_rows = [0, *itertools.accumulate(file.rows for file in files)]
        self._parsed: set[int] = set()
        self._lock = threading.Lock()
        self._scratch = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115

    def close(self) -> None:
        """Remove the temporary file."""
        self._scratch.close()

    def read(self, chain: int, rows: range, columns: range) -> np.ndarray:
        """Return consecutive rows of consecutive columns, which count in the given order."""
        with self._lock:
            if chain not in self._parsed:
                self._parse(chain)
                self._parsed.add(chain)
        values = np.empty((len(rows), len(columns)))
        for first in range(rows.start - rows.start % self.block_rows, rows.stop, self.block_rows):
            height = min(self.block_rows, self._files[chain].rows - first)
            column_bytes = height * FLOAT64_BYTES
            offset = self._offset(chain, first) + columns.start * column_bytes
            stored = os.pread(self._scratch.fileno(), len(columns) * column_bytes, offset)
            block = np.frombuffer(stored).reshape(len(columns), height).T
            start, stop = max(rows.start, first), min(rows.stop, first + height)
            values[start - rows.start : stop - rows.start] = block[start - first : stop - first]
        return values

    def _offset(self, chain: int, row: int) -> int:
        return (self._first_rows[chain] + row) * self._row_bytes

    def _parse(self, chain: int) -> None:
        """Parse a whole file. The parser releases the GIL, so the blocks go to threads."""
        pending: collections.deque[Future[None]] = collections.deque()
        with ThreadPoolExecutor(_THREADS, "tracekit-csv") as pool:
            for first_row, lines in _blocks(self._files[chain], self.block_rows):
                if len(pending) == _THREADS:
                    pending.popleft().result()
                pending.append(pool.submit(self._store, chain, first_row, lines))
            for future in pending:
                future.result()

    def _store(self, chain: int, first_row: int, lines: list[bytes]) -> None:
        file = self._files[chain]
        try:
            numbers = _parse_numbers(b"".join(lines)).reshape(len(lines), len(self._order))
        except ValueError as error:
            raise _bad_number(file, first_row, lines) from error
        remaining = np.ascontiguousarray(numbers.take(self._order, axis=1).T).data.cast("B")
        offset = self._offset(chain, first_row)
        try:
            while remaining:
                written = os.pwrite(self._scratch.fileno(), remaining, offset)
                remaining, offset = remaining[written:], offset + written
        except OSError as error:
            raise TargetError(
                f"Reading Stan's files takes {format_size(self._offset(len(self._files), 0))} in "
                f"the temporary folder, which could not be written ({describe(error)}). "
                "Set TMPDIR to a disk with room."
            ) from error


def _blocks(file: ChainFile, height: int) -> Iterator[tuple[int, list[bytes]]]:
    """Yield the rows that the scan counted, in blocks, each with the number of its first row."""
    rows = itertools.islice(filter(is_row, lines_of(file.target)), 1, 1 + file.rows)
    blocks, checksum = math.ceil(file.rows / height), 0
    for block in range(blocks):
        lines = list(itertools.islice(rows, height))
        checksum = functools.reduce(google_crc32c.extend, lines, checksum)
        is_short = len(lines) < min(height, file.rows - block * height)
        if is_short or (block == blocks - 1 and checksum != file.checksum):
            raise TargetError(f"{file.target} was overwritten after it was opened. Open it again.")
        yield block * height, lines


def _parse_numbers(text: bytes) -> np.ndarray:
    """Return all the numbers of some lines, or raise a `ValueError`.

    They are parsed as a single column, because a CSV parser is very slow on thousands.
    """
    import pyarrow
    import pyarrow.csv

    table = pyarrow.csv.read_csv(
        pyarrow.BufferReader(text.replace(b",", b"\n")),
        pyarrow.csv.ReadOptions(column_names=["number"], use_threads=False),
        pyarrow.csv.ParseOptions(quote_char=False, ignore_empty_lines=False),
        pyarrow.csv.ConvertOptions(column_types={"number": pyarrow.float64()}, null_values=[]),
        memory_pool=pyarrow.system_memory_pool(),  # Its own keeps tens of MiB for each thread.
    )
    return np.concatenate([np.from_dlpack(chunk) for chunk in table["number"].chunks])


def _bad_number(file: ChainFile, first_row: int, lines: list[bytes]) -> TargetError:
    """Return the error that names the first row of a block that cannot be parsed."""
    for row, line in enumerate(lines, first_row + 1):
        try:
            _parse_numbers(line)
        except ValueError as error:
            return TargetError(
                f"Row {row:,} of the draws in {file.target} has a value that is not a number "
                f"({describe(error).rpartition(': ')[2]}). Restore the file, or leave it out."
            )
    return TargetError(f"{file.target} was overwritten after it was opened. Open it again.")
