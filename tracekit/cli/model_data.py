"""Joining the files of `--data` into a model's arguments, with codes in place of text."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tracekit.cli.columns import Column, Text
from tracekit.cli.data import read_data
from tracekit.cli.data_tables import plain_name
from tracekit.cli.models import model_kwargs, parameters_of
from tracekit.errors import InputError
from tracekit.validation import listing, printable, suggestion

COUNT_PREFIX = "n_"
"""A model that takes "n_school" gets the number of labels in the column "school"."""


@dataclass(frozen=True)
class Coding:
    """How a text column became codes. A fit stores this, so that predictions use the same."""

    labels: list[str]
    """In the order of their codes."""
    has_table: bool = False
    """Whether a table had one row for each label, in that order."""
    dims: list[str] = field(default_factory=list)
    """The model's dimensions that have these labels."""


@dataclass
class ModelData:
    """A model's arguments, and what is known of those that came from text."""

    kwargs: dict[str, object]
    codings: dict[str, Coding]
    label_tables: dict[str, list[str]]
    """For each text column that has a table with a row for each label, that table's arguments."""
    unused: dict[str, Column]
    """The columns that the model does not take. One may still label a dimension of its name."""


def read_model_data(
    model: object,
    files: Sequence[str],
    fitted: Mapping[str, Coding] | None = None,
    *,
    new_groups: bool = False,
) -> ModelData:
    """Read a model's arguments from files.

    Args:
        fitted: The codings of the fit, if this is for an analysis of one.
        new_groups: Whether a label that the fit lacked gets the next code, and is not refused.
    """
    named, open_ended = parameters_of(model)
    counted = [name.removeprefix(COUNT_PREFIX) for name in named if name.startswith(COUNT_PREFIX)]
    wanted = list(dict.fromkeys([*named, *counted]))
    entries: dict[str, list[_Entry]] = {}
    for file in files:
        for name, value in _respelt(read_data(file, wanted), wanted).items():
            # A table of new data often has a column for the outcome, with nothing in it.
            if not (fitted is not None and isinstance(value, Column) and value.is_empty):
                entries.setdefault(name, []).append(_Entry(printable(file), value))
    given = {name: found[0].value for name, found in entries.items()}
    columns = {name: value for name, value in given.items() if isinstance(value, Column)}
    to_count = [name for name in counted if name in columns and COUNT_PREFIX + name not in given]
    unused = {name: c for name, c in columns.items() if not (open_ended or name in named)}
    offered = {name: value for name, value in given.items() if name not in unused}
    offered |= dict.fromkeys(COUNT_PREFIX + name for name in to_count)
    if named.keys() - offered.keys():  # Only then can an unused column be a misnamed argument.
        offered |= {name: column for name, column in unused.items() if name not in to_count}
    taken = model_kwargs(model, offered)

    decoder = _Decoder(fitted, new_groups=new_groups)
    needed = [name for name in entries if name in taken or name in to_count]
    values = {name: decoder.decode(name, entries[name]) for name in needed}
    for name in to_count:
        if name not in decoder.codings:
            raise InputError(
                f"The model needs {COUNT_PREFIX + name!r}, which is counted only for a column of "
                "text. Give it in a JSON file, with a second --data."
            )
        values[COUNT_PREFIX + name] = len(decoder.codings[name].labels)
    data = ModelData({name: values[name] for name in taken}, decoder.codings, {}, unused)
    for key, (source, order) in decoder.label_tables.items():
        own = [n for n in needed if n in taken and [e.source for e in entries[n]] == [source]]
        data.label_tables[key] = own
        data.kwargs |= {name: np.asarray(values[name])[order] for name in own}
    return data


def _respelt(values: Mapping[str, object], wanted: Sequence[str]) -> dict[str, object]:
    """Give a column the model's name for it, if they differ only in case or in punctuation."""
    respelt = dict(values)
    columns = [name for name, value in values.items() if isinstance(value, Column)]
    for name in (name for name in wanted if name not in values):
        alike = [n for n in columns if n not in wanted and plain_name(n) == plain_name(name)]
        if len(alike) > 1:
            raise InputError(f"Each of the columns {listing(alike)} could be {name!r}. Rename one.")
        if alike and sum(plain_name(other) == plain_name(name) for other in wanted) == 1:
            respelt[name] = respelt.pop(alike[0])
    return respelt


class _Entry(NamedTuple):
    """What one file has under a name."""

    source: str
    value: object


class _Decoder:
    """Turns entries into arguments, and keeps what it learns of their labels."""

    def __init__(self, fitted: Mapping[str, Coding] | None, *, new_groups: bool) -> None:
        self._fitted, self._new_groups = fitted, new_groups
        self.codings: dict[str, Coding] = {}
        self.label_tables: dict[str, tuple[str, np.ndarray]] = {}
        """By column, the file with a row for each label, and those rows in the codes' order."""

    def decode(self, name: str, entries: Sequence[_Entry]) -> object:
        """Return the value of a name, which two tables may share if one is about its labels."""
        columns = [(e.value, e.value.decode()) for e in entries if isinstance(e.value, Column)]
        texts = [(column, text) for column, text in columns if isinstance(text, Text)]
        texts.sort(key=lambda each: _is_one_row_each(each[1]))
        is_join = len(entries) == len(texts) == 2 and _is_one_row_each(texts[1][1])
        if len(entries) > 1 and not is_join:
            raise InputError(
                f"{entries[0].source} and {entries[1].source} both give {name!r}. Keep one. Two "
                "tables may share only a column of text, of which one has each label once."
            )
        if texts:
            return self._encode(name, *texts)
        if columns and self._fitted and name in self._fitted:
            raise InputError(
                f"The column {name!r} of {entries[0].source} has numbers, and in the fit it had "
                f"labels such as {self._fitted[name].labels[0]!r}. Use the labels."
            )
        return columns[0][1] if columns else entries[0].value

    def _encode(
        self, name: str, rows: tuple[Column, Text], table: tuple[Column, Text] | None = None
    ) -> np.ndarray:
        """Return the codes of some rows. If there is a `table` of their labels, it lists them."""
        column, text = table or rows
        coding = Coding(text.labels, has_table=_is_one_row_each(text))
        if self._fitted is not None:
            coding = _as_fitted(name, self._fitted, column, text, new_groups=self._new_groups)
        if table:
            _codes(*rows, text.labels, f"{column.source} has no row for", "Or add a row.")
        if table or (coding.has_table and _is_one_row_each(text)):
            order = _rows_in_code_order(column, text, coding.labels)
            self.label_tables[name] = column.source, order
        self.codings[name] = coding
        return _codes(*rows, coding.labels)


def _is_one_row_each(text: Text) -> bool:
    return len(text.labels) == len(text.codes)


def _as_fitted(
    name: str, fitted: Mapping[str, Coding], column: Column, text: Text, *, new_groups: bool
) -> Coding:
    """Return the fit's coding, followed by any new groups."""
    if name not in fitted:
        raise InputError(
            f"The column {name!r} of {column.source} has text, and the trace does not say which "
            "codes the fit gave to its labels. Give the codes themselves."
        )
    labels, known = fitted[name].labels, set(fitted[name].labels)
    if not new_groups:
        advice = "For groups that are new, use `tracekit predict --new-groups`."
        _codes(column, text, labels, "the fit did not have", advice)
    new = [label for label in text.labels if label not in known]
    return dataclasses.replace(fitted[name], labels=[*labels, *new])


def _codes(
    column: Column, text: Text, labels: Sequence[str], fault: str = "", advice: str = ""
) -> np.ndarray:
    """Return each row's position in `labels`, or raise for the first row that has another label."""
    positions = {label: code for code, label in enumerate(labels)}
    codes = np.array([positions.get(label, -1) for label in text.labels])[text.codes]
    if (codes < 0).any():
        row = int(codes.argmin())
        label = text.labels[text.codes[row]]
        advice = f"{suggestion(label, labels)} {advice}"
        raise column.error(row, f"has {label!r}, which {fault}", advice)
    return np.asarray(codes)


def _rows_in_code_order(column: Column, text: Text, labels: Sequence[str]) -> np.ndarray:
    """Return the order that puts each row of a table at the position of its label's code."""
    if lacking := sorted(set(labels) - set(text.labels)):
        raise InputError(
            f"{column.source} has no row for {listing(lacking)} of {column.name!r}. The model "
            "finds a row by its label's code, so it needs one for each label of the fit."
        )
    return np.argsort(_codes(column, text, labels))
