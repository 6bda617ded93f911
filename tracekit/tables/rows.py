"""Which rows of the user's tables a model gets, and leaving out those with a missing cell."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tracekit.errors import InputError, warn
from tracekit.tables.columns import Column, Table
from tracekit.validation import plural

DROPPED_ATTRIBUTE = "dropped_rows"
"""The attribute in which a fit counts the rows that were left out, if any were."""


class Rows(NamedTuple):
    """The rows of the table of observations, or of several such tables side by side."""

    tables: dict[str, Table]
    """By the name of the file."""
    total: int
    positions: np.ndarray
    """For each row that the model gets, its place among the table's rows, from 0."""

    @property
    def dropped(self) -> int:
        """How many rows the model does not get."""
        return self.total - len(self.positions)


def find_rows(tables: Mapping[str, Table], used: Sequence[Sequence[Column]]) -> Rows | None:
    """Return the rows of the longest tables that are not about another table's labels.

    Args:
        used: For each name that the model takes, the columns that have it.
    """
    if not used:
        return None
    from tracekit.tables.cells import has_repeats  # Data that have no table need no pyarrow.

    about_labels = {
        (same[0] if has_repeats(same[1]) else same[1]).source for same in used if len(same) > 1
    }
    lengths = {c.source: len(c.rows) for same in used for c in same if c.source not in about_labels}
    total = max(lengths.values(), default=0)
    longest = {source: tables[source] for source in lengths if lengths[source] == total}
    return Rows(longest, total, np.arange(total)) if longest else None


def without_missing(rows: Rows, columns: Sequence[Column], others: Mapping[str, object]) -> Rows:
    """Return the rows that have a value in each of these columns, and say how many do not.

    Args:
        others: The model's arguments that come from no table.
    """
    from tracekit.tables.cells import missing_cells

    gaps = {column: found for column in columns if (found := missing_cells(column)).any()}
    if not gaps:
        return rows
    files = " and ".join(rows.tables)
    for column in (column for column in gaps if column.source not in rows.tables):
        advice = f"Fill it in. Only rows of {files} are dropped, as they refer to it."
        raise column.error(int(gaps[column].argmax()), "is missing", advice)
    for name, value in others.items():
        if _may_follow_the_rows(value, rows.total):
            raise InputError(
                f"{name!r} seems to go with the {rows.total:,} rows of {files}, and "
                "would not fit once some are dropped. Make it a column, or let the model count."
            )
    kept = np.flatnonzero(~np.any(list(gaps.values()), axis=0))
    counts = ", ".join(f"{found.sum():,} lack {column.name!r}" for column, found in gaps.items())
    if not kept.size:
        raise InputError(f"Every row of {files} has a missing cell: {counts}.")
    warn(
        f"Dropped {rows.total - kept.size:,} of the {plural(rows.total, 'row')} of "
        f"{files}: {counts}."
    )
    return rows._replace(positions=kept)


def _may_follow_the_rows(value: object, total: int) -> bool:
    if isinstance(value, Mapping):
        return any(_may_follow_the_rows(item, total) for item in value.values())
    return total in value.shape if isinstance(value, np.ndarray) else value == total
