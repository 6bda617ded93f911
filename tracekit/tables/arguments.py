"""Joining data files into a model's arguments, with codes in place of text."""

from collections.abc import Mapping, Sequence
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
)
from tracekit.tables.columns import Column, Table, Text, plain_name
from tracekit.tables.files import read_data
from tracekit.tables.model_uses import require_outcomes, uses_of_labels
from tracekit.tables.signature import parameters_of, taken_names
from tracekit.validation import listing, printable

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


def read_fit_data(
    model: object, files: Sequence[str], kept: Mapping[str, Coding] | None = None
) -> ModelData:
    """Read the arguments with which a model is to be sampled.

    Args:
        kept: The codings of the run that is being resumed, if there is one.
    """
    given, kept = _GivenData(model, files, skips_empty=False), kept or {}
    labelled = given.labelled
    shared = [pair for pair in overlapping(labelled, given.counted) if not pair <= kept.keys()]
    data = given.coded(codings_for_fit(labelled, shared, kept))
    if files:
        require_outcomes(model, data.kwargs, given.spare_names)
    if not labelled:
        return data
    uses = uses_of_labels(model, data.kwargs)
    data = given.coded(codings_for_fit(labelled, [*shared, *uses.sharing_an_array], kept))
    for name in (name for name in labelled if name in uses.quantities):
        _require_numbers(labelled[name].rows, data.codings[name])
    return data


def read_new_data(
    model: object, files: Sequence[str], fitted: Mapping[str, Coding], *, new_groups: bool = False
) -> ModelData:
    """Read the arguments for an analysis of a fit, with the codes that the fit had.

    Args:
        new_groups: Whether a label that the fit lacked gets the next code, and is not refused.
    """
    # A table of new data often has a column for the outcome, with nothing in it.
    given = _GivenData(model, files, skips_empty=True)
    for name in fitted.keys() & given.values.keys():
        if isinstance((entry := given.entries[name][0]).value, Column):
            raise InputError(
                f"The column {name!r} of {entry.source} has numbers, and in the fit it had "
                f"labels such as {fitted[name].labels[0]!r}. Use the labels."
            )
    return given.coded(codings_as_fitted(given.labelled, fitted, new_groups=new_groups))


class _Entry(NamedTuple):
    """What one file has under a name."""

    source: str
    value: object


class _GivenData:
    """What some files have of a model's arguments, before any labels have been coded."""

    def __init__(self, model: object, files: Sequence[str], *, skips_empty: bool) -> None:
        named, open_ended = parameters_of(model)
        counts = [
            name.removeprefix(COUNT_PREFIX) for name in named if name.startswith(COUNT_PREFIX)
        ]
        wanted = list(dict.fromkeys([*named, *counts]))
        self.entries: dict[str, list[_Entry]] = {}
        self._unused: dict[str, Table] = {}
        for file in files:
            for name, value in self._read(file, wanted, open_ended=open_ended).items():
                if not (skips_empty and isinstance(value, Column) and _is_empty(value)):
                    self.entries.setdefault(name, []).append(_Entry(printable(file), value))
        columns = [n for n, found in self.entries.items() if isinstance(found[0].value, Column)]
        self.counted = [n for n in counts if n in columns and COUNT_PREFIX + n not in self.entries]
        offered = [n for n in self.entries if open_ended or n in named or n not in columns]
        offered += [COUNT_PREFIX + name for name in self.counted]
        self._taken = taken_names(model, offered, self._unused)
        self.spare_names = [*self._unused, *(name for name in offered if name not in self._taken)]
        self.values: dict[str, object] = {}
        self.labelled: dict[str, Labelled] = {}
        for name in (name for name in self.entries if name in self._taken or name in self.counted):
            self._decode(name)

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
        sorted_sources = set[str]()
        for name, each in sorted(self.labelled.items(), key=lambda item: not item[1].table):
            if each.table or (codings[name].has_table and each.rows.text.has_one_row_each):
                order = each.listed.rows_in_code_order(codings[name].labels)
                tables[name] = self._arguments_from(source := each.listed.column.source)
                if source not in sorted_sources:
                    values |= {own: np.asarray(values[own])[order] for own in tables[name]}
                sorted_sources.add(source)
        return ModelData(
            {name: values[name] for name in self._taken}, codings, tables, self._unused
        )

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
        spelt = _as_the_model_spells(content.names, wanted)
        needed = [name for name in spelt if open_ended or spelt[name] in wanted]
        self._unused |= {name: content for name in spelt if name not in needed}
        return {spelt[name]: column for name, column in content.read(needed).items()}

    def _decode(self, name: str) -> None:
        """Find the value of a name, which two tables may share if one is about its labels."""
        entries = self.entries[name]
        columns = [(e.value, decoded(e.value)) for e in entries if isinstance(e.value, Column)]
        texts = [TextColumn(column, text) for column, text in columns if isinstance(text, Text)]
        texts.sort(key=lambda each: each.text.has_one_row_each)
        is_join = len(entries) == len(texts) == 2 and texts[1].text.has_one_row_each
        if len(entries) > 1 and not is_join:
            raise InputError(
                f"{entries[0].source} and {entries[1].source} both give {name!r}. Keep one. Two "
                "tables may share only a column of text, of which one has each label once."
            )
        if texts:
            self.labelled[name] = Labelled(*texts)
        elif name in self.counted:
            raise InputError(
                f"The model needs {COUNT_PREFIX + name!r}, which is counted only for a column of "
                "text. Give it in a JSON file, with a second --data."
            )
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
    if len(coding.labels) > 2 and not rows.column.is_ordered:
        first = rows.text.labels[rows.text.codes[0]]
        raise rows.column.error(
            0,
            f"has {first[:40]!r}, which is a label, and the model takes {rows.column.name!r} as a "
            "quantity",
            f"It would get the codes of {listing(coding.labels, 3)}, which are 0, 1, 2. Give plain "
            "numbers in one unit, or use the column as an index.",
        )


def decoded(column: Column) -> np.ndarray | Text:
    """Return a column's values, or raise an error that names the first cell at fault."""
    from tracekit.tables.cells import decode  # Data that have no table need no pyarrow.

    return decode(column)


def _is_empty(column: Column) -> bool:
    from tracekit.tables.cells import are_all_missing

    return not column.problem and are_all_missing(column)
