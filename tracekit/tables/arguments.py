"""Joining data files into a model's arguments, with codes in place of text."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tracekit.errors import InputError
from tracekit.tables.codings import (
    Coding,
    Labelled,
    TextColumn,
    codings_as_fitted,
    codings_for_fit,
    overlapping,
    refuse_two_spellings,
)
from tracekit.tables.columns import Column, Table, Text, as_coordinate, number_in, plain_name
from tracekit.tables.files import read_data
from tracekit.tables.model_uses import require_outcomes, uses_of_labels
from tracekit.tables.rows import Rows, find_rows, without_missing
from tracekit.tables.signature import parameters_of, taken_names
from tracekit.validation import listing, printable, suggestion

COUNT_PREFIX = "n_"
"""A model that takes "n_school" gets the number of labels in the column "school"."""


@dataclass
class ModelData:
    """A model's arguments, and what is known of those that came from text."""

    kwargs: dict[str, object]
    codings: dict[str, Coding]
    label_tables: dict[str, list[str]]
    """For each text column that has a table with a row for each label, that table's arguments."""
    unused: dict[str, Table]
    """The tables of the columns that were not read. One may still label a dimension of its name."""
    rows: Rows | None
    columns: dict[str, Column]
    """The arguments that have a value for each of those rows."""


def read_fit_data(
    model: object,
    files: Sequence[str],
    kept: Mapping[str, Coding] | None = None,
    *,
    drops_missing: bool = False,
) -> ModelData:
    """Read the arguments with which a model is to be sampled.

    Args:
        kept: The codings of the run that is being resumed, if there is one.
    """
    given, kept = _GivenData(model, files, drops_missing), kept or {}
    labelled = given.labelled
    shared = [pair for pair in overlapping(labelled, given.counted) if not pair <= kept.keys()]
    data = given.coded(codings_for_fit(labelled, shared, kept))
    if files:
        require_outcomes(model, data.kwargs, given.spare_names)
    if not labelled:
        return data
    uses = uses_of_labels(model, data.kwargs)
    for names in uses.sharing_an_array:
        # Beside `team`, whose numbers are labels, those of `opponent` must get the same codes.
        if any(map(_has_numbers, (data.codings[name] for name in names & data.codings.keys()))):
            for name in (names & data.columns.keys()) - labelled.keys():
                given.decode(name, as_labels=True)
    data = given.coded(codings_for_fit(labelled, [*shared, *uses.sharing_an_array], kept))
    for name in (name for name in labelled if name in uses.quantities):
        _require_numbers(labelled[name].rows, data.codings[name])
    return data


def read_new_data(
    model: object,
    files: Sequence[str],
    fitted: Mapping[str, Coding],
    *,
    new_groups: bool = False,
    drops_missing: bool = False,
    outcomes: Collection[str] = (),
) -> ModelData:
    """Read the arguments for an analysis of a fit, with the codes that the fit had.

    Args:
        new_groups: Whether a label that the fit lacked gets the next code, and is not refused.
        outcomes: The columns that are to be predicted, and so are not read if they have gaps.
    """
    named, _ = parameters_of(model)
    optional = [name for name in outcomes if name in named and named[name].default is None]

    def is_skipped(name: str, column: Column) -> bool:
        from tracekit.tables.cells import missing_cells

        # A table of new data often has a column for the outcome, with nothing in it.
        is_missing = missing_cells(column)
        return bool(is_missing.any() if name in optional else is_missing.all())

    numbered = [name for name in fitted if _has_numbers(fitted[name])]
    given = _GivenData(model, files, drops_missing, is_skipped, numbered)
    for name in fitted.keys() & given.values.keys():
        if isinstance((entry := given.entries[name][0]).value, Column):
            raise InputError(
                f"The column {name!r} of {entry.source} has numbers, and in the fit it had "
                f"labels such as {fitted[name].labels[0]!r}. Use the labels."
            )
    return given.coded(codings_as_fitted(given.labelled, fitted, new_groups=new_groups))


def _has_numbers(coding: Coding) -> bool:
    return any(number_in(label) is not None for label in coding.labels)


class _Entry(NamedTuple):
    """What one file has under a name."""

    source: str
    value: object


class _GivenData:
    """What some files have of a model's arguments, before any labels have been coded."""

    def __init__(
        self,
        model: object,
        files: Sequence[str],
        drops_missing: bool,
        is_skipped: Callable[[str, Column], bool] = lambda *_: False,
        numbered: Collection[str] = (),
    ) -> None:
        """Read the files. In the columns that are `numbered` or counted, numbers are labels."""
        named, open_ended = parameters_of(model)
        counts = [
            name.removeprefix(COUNT_PREFIX) for name in named if name.startswith(COUNT_PREFIX)
        ]
        wanted = list(dict.fromkeys([*named, *counts]))
        self.entries: dict[str, list[_Entry]] = {}
        self._unused: dict[str, Table] = {}
        self._tables: dict[str, Table] = {}
        for file in files:
            for name, value in self._read(file, wanted, open_ended=open_ended).items():
                if not (isinstance(value, Column) and is_skipped(name, value)):
                    self.entries.setdefault(name, []).append(_Entry(printable(file), value))
        columns = [n for n, found in self.entries.items() if isinstance(found[0].value, Column)]
        self.counted = [n for n in counts if n in columns and COUNT_PREFIX + n not in self.entries]
        offered = [n for n in self.entries if open_ended or n in named or n not in columns]
        offered += [COUNT_PREFIX + name for name in self.counted]
        self._taken = taken_names(model, offered, self._unused)
        self.spare_names = [*self._unused, *(name for name in offered if name not in self._taken)]
        self.values: dict[str, object] = {}
        self.labelled: dict[str, Labelled] = {}
        used = [name for name in self.entries if name in self._taken or name in self.counted]
        self._columns: dict[str, Column] = {}
        self._rows = self._choose_rows(used, drops_missing)
        for name in used:
            self.decode(name, as_labels=name in self.counted or name in numbered)

    def coded(self, codings: dict[str, Coding]) -> ModelData:
        """Return the arguments, with these codes for the labels."""
        values, tables = dict(self.values), dict[str, list[str]]()
        for name, (rows, table) in self.labelled.items():
            if table:
                rows.codes(
                    table.text.labels, f"{table.column.source} has no row for", "Or add a row."
                )
            values[name] = rows.codes(codings[name].labels)
        values |= {COUNT_PREFIX + name: len(codings[name].labels) for name in self.counted}
        sorted_sources, observations = set[str](), self._rows
        for name, each in sorted(self.labelled.items(), key=lambda item: not item[1].table):
            if each.table or (codings[name].has_table and each.rows.text.has_one_row_each):
                order = each.listed.rows_in_code_order(codings[name].labels)
                tables[name] = self._arguments_from(source := each.listed.column.source)
                if source not in sorted_sources:
                    values |= {own: np.asarray(values[own])[order] for own in tables[name]}
                    if observations and source in observations.tables:
                        observations = observations._replace(
                            positions=observations.positions[order]
                        )
                sorted_sources.add(source)
        kwargs = {name: values[name] for name in self._taken}
        columns = {name: column for name, column in self._columns.items() if name in kwargs}
        return ModelData(kwargs, codings, tables, self._unused, observations, columns)

    def _choose_rows(self, used: Sequence[str], drops_missing: bool) -> Rows | None:
        """Find the table of observations, and keep only the rows that the model is to get."""
        given = {name: [entry.value for entry in self.entries[name]] for name in used}
        columns = {name: [v for v in given[name] if isinstance(v, Column)] for name in used}
        if (rows := find_rows(self._tables, list(filter(None, columns.values())))) is None:
            return None
        if drops_missing:
            others = {name: given[name][0] for name in used if not columns[name]}
            rows = without_missing(rows, [c for same in columns.values() for c in same], others)
        for name in used:
            for place, (source, column) in enumerate(self.entries[name]):
                if isinstance(column, Column) and source in rows.tables:
                    self._columns[name] = column.take(rows.positions) if rows.dropped else column
                    self.entries[name][place] = _Entry(source, self._columns[name])
        return rows

    def _arguments_from(self, source: str) -> list[str]:
        """Return the arguments that only this file gives."""
        return [
            name
            for name in self._taken
            if [entry.source for entry in self.entries.get(name, ())] == [source]
        ]

    def _read(self, file: str, wanted: Sequence[str], *, open_ended: bool) -> Mapping[str, object]:
        """Return what a file has. Of a table, read only the columns that the model may take."""
        if not isinstance(content := read_data(file, wanted), Table):
            return content
        self._tables[printable(file)] = content
        spelt = _as_the_model_spells(content.names, wanted)
        needed = [name for name in spelt if open_ended or spelt[name] in wanted]
        self._unused |= {name: content for name in spelt if name not in needed}
        return {spelt[name]: column for name, column in content.read(needed).items()}

    def decode(self, name: str, *, as_labels: bool) -> None:
        """Find the value of a name, which two tables may share if one is about its labels."""
        entries = self.entries[name]
        columns = [
            (e.value, decoded(e.value, as_labels)) for e in entries if isinstance(e.value, Column)
        ]
        texts = [TextColumn(column, text) for column, text in columns if isinstance(text, Text)]
        texts.sort(key=lambda each: each.text.has_one_row_each)
        is_join = len(entries) == len(texts) == 2 and texts[1].text.has_one_row_each
        if len(entries) > 1 and not is_join:
            raise InputError(
                f"{entries[0].source} and {entries[1].source} both give {name!r}. Keep one. Two "
                "tables may share only a column of labels, of which one has each label once."
            )
        if texts:
            self.labelled[name] = Labelled(*texts)
        else:
            self.values[name] = columns[0][1] if columns else entries[0].value


def _as_the_model_spells(columns: Sequence[str], wanted: Sequence[str]) -> dict[str, str]:
    """Return each column's name, or the model's if they differ only in case or in punctuation."""
    spelt = {name: name for name in columns}
    for name in (name for name in wanted if name not in spelt):
        alike = [n for n in columns if n not in wanted and plain_name(n) == plain_name(name)]
        if len(alike) > 1:
            raise InputError(f"Each of the columns {listing(alike)} could be {name!r}. Rename one.")
        if alike and sum(plain_name(other) == plain_name(name) for other in wanted) == 1:
            spelt[alike[0]] = name
    return spelt


def _require_numbers(rows: TextColumn, coding: Coding) -> None:
    """Raise for labels that the model computes with, unless their codes mean something."""
    numbers = list(map(number_in, coding.labels))
    if None not in numbers and numbers != list(range(len(numbers))):
        name = rows.column.name
        raise InputError(
            f"The model counts the numbers in the column {name!r} of {rows.column.source} as "
            "labels, so it gets their codes. But it also computes with them. "
            "Copy the column under another name for that."
        )
    if None in numbers and len(coding.labels) > 2 and not rows.column.is_ordered:
        first = rows.text.labels[rows.text.codes[0]]
        raise rows.column.error(
            0,
            f"has {first[:40]!r}, which is a label, and the model takes {rows.column.name!r} as a "
            "quantity",
            f"It would get the codes of {listing(coding.labels, 3)}, which are 0, 1, 2. Give plain "
            "numbers in one unit, or use the column as an index.",
        )


def decoded(column: Column, as_labels: bool = False) -> np.ndarray | Text:
    """Return a column's values, or raise an error that names the first cell at fault."""
    from tracekit.tables.cells import decode  # Data that have no table need no pyarrow.

    return decode(column, as_labels=as_labels)


def labels_in_column(files: Sequence[str], name: str, rows: Rows | None) -> np.ndarray:
    """Return a column's label for each row, or for each of the `rows` that a model gets."""
    tables = rows.tables.values() if rows else [read_data(file, [name]) for file in files]
    names: list[str] = []
    for table in (table for table in tables if isinstance(table, Table)):
        names += table.names
        for own, spelt in _as_the_model_spells(table.names, [name]).items():
            if spelt == name:
                column = table.read([own])[own]
                column = column.take(rows.positions) if rows else column
                text = decoded(column, as_labels=True)
                assert isinstance(text, Text)
                refuse_two_spellings([TextColumn(column, text)])
                return np.asarray(np.array(as_coordinate(text.labels))[text.codes])
    raise InputError(f"No table of --data has the column {name!r}. {suggestion(name, names)}")
