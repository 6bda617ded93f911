"""Choosing the codes of labels, so that one thing has one code in every column and analysis."""

import dataclasses
import itertools
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tracekit.errors import InputError
from tracekit.tables.columns import Column, Text, in_order, number_in
from tracekit.validation import listing, suggestion


@dataclass(frozen=True)
class Coding:
    """How a text column became codes. A fit stores this, so that predictions use the same."""

    labels: list[str]
    """In the order of their codes."""
    has_table: bool = False
    """Whether a table had one row for each label, in that order."""
    dims: list[str] = field(default_factory=list)
    """The model's dimensions that have these labels."""


class TextColumn(NamedTuple):
    """A column of labels, and how it codes them by itself."""

    column: Column
    text: Text

    def codes(self, labels: Sequence[str], fault: str = "", advice: str = "") -> np.ndarray:
        """Return each row's place in `labels`, or raise for the first row with another label."""
        places = {label: code for code, label in enumerate(labels)}
        codes = np.array([places.get(label, -1) for label in self.text.labels])[self.text.codes]
        if (codes < 0).any():
            row = int(codes.argmin())
            label = self.text.labels[self.text.codes[row]]
            advice = f"{suggestion(label, labels)} {advice}"
            raise self.column.error(row, f"has {label!r}, which {fault}", advice)
        return np.asarray(codes)

    def rows_in_code_order(self, labels: Sequence[str]) -> np.ndarray:
        """Return the order that puts each row of a table at the place of its label's code."""
        if lacking := sorted(set(labels) - set(self.text.labels)):
            raise InputError(
                f"{self.column.source} has no row for {listing(lacking)} of {self.column.name!r}. "
                "The model finds a row by its label's code, so it needs one for each label."
            )
        return np.argsort(self.codes(labels))


class Labelled(NamedTuple):
    """An argument that is given as labels."""

    rows: TextColumn
    table: TextColumn | None = None
    """The column of the same name in another table, which has one row for each label."""

    @property
    def listed(self) -> TextColumn:
        """The column that has all the labels."""
        return self.table or self.rows


def overlapping(labelled: Mapping[str, Labelled], counted: Collection[str]) -> list[set[str]]:
    """Return the pairs of columns that have mostly the same labels, as `home` and `away` do.

    Two labels may be meant as 0 and 1. An order in the file is kept, and so are the codes of two
    columns that the model has `counted` separately.
    """
    candidates = {
        name: set(each.listed.text.labels)
        for name, each in labelled.items()
        if len(each.listed.text.labels) > 2 and not each.listed.column.is_ordered
    }
    return [
        {one, other}
        for (one, ours), (other, theirs) in itertools.combinations(candidates.items(), 2)
        if 2 * len(ours & theirs) > max(len(ours), len(theirs))
        and not (one in counted and other in counted)
    ]


def codings_for_fit(
    labelled: Mapping[str, Labelled], shared: Iterable[set[str]], kept: Mapping[str, Coding]
) -> dict[str, Coding]:
    """Return each column's coding. Those in one set of `shared` get the same labels.

    A run that is resumed has `kept` its codings, which stay if they still fit.
    """
    codings: dict[str, Coding] = {}
    for names in _merged(labelled, shared):
        columns = {name: labelled[name].listed for name in names}
        union = {label for each in columns.values() for label in each.text.labels}
        was = {name: kept[name] for name in names if name in kept}
        if len(was) == len(names) and all(c.labels == was[names[0]].labels for c in was.values()):
            used = {
                c.text.labels[code] for c in columns.values() for code in np.unique(c.text.codes)
            }
            if used <= set(was[names[0]].labels):
                codings |= was
                continue
        refuse_two_spellings(columns.values())
        labels, has_table = _order_labels(columns.values(), union), set[str]()
        for name, (column, text) in columns.items():
            is_whole = text.has_one_row_each and len(text.labels) == len(labels)
            is_table = bool(labelled[name].table) or (is_whole and column.source not in has_table)
            has_table.update([column.source] if is_table else [])
            codings[name] = Coding(labels, has_table=is_table)
    return {name: codings[name] for name in labelled}


def codings_as_fitted(
    labelled: Mapping[str, Labelled], fitted: Mapping[str, Coding], *, new_groups: bool
) -> dict[str, Coding]:
    """Return the fit's codings. Any new groups follow, alike in all columns that shared one."""
    extended: dict[tuple[str, ...], list[str]] = {}
    for name, each in labelled.items():
        if name not in fitted:
            raise InputError(
                f"The column {name!r} of {each.listed.column.source} has labels, and the trace "
                "does not say which codes the fit gave to them. Give the codes themselves or, "
                "if the trace is a selected copy, use the original."
            )
        known, text = tuple(fitted[name].labels), each.listed.text
        if new_groups:
            refuse_two_spellings([each.listed], extended.get(known, known))
        else:
            advice = "For groups that are new, use `tracekit predict --new-groups`."
            each.listed.codes(known, "the fit did not have", advice)
        used = (text.labels[code] for code in np.unique(text.codes))
        extended[known] = list(dict.fromkeys([*extended.get(known, known), *used]))
    return {
        name: dataclasses.replace(fitted[name], labels=extended[tuple(fitted[name].labels)])
        for name in labelled
    }


def refuse_two_spellings(columns: Iterable[TextColumn], known: Collection[str] = ()) -> None:
    """Raise for a label such as "oslo" beside "Oslo", unless it is `known` or a stated category."""
    spellings, settled = {_likeness(label): label for label in known}, set(known)
    for column, text in sorted(columns, key=lambda each: not each.column.is_ordered):
        settled.update(text.labels if column.is_ordered else ())
        for row in np.sort(np.unique(text.codes, return_index=True)[1]):
            label = text.labels[text.codes[row]]
            other = spellings.setdefault(_likeness(label), label)
            if other != label and label not in settled:
                advice = (
                    "If they are one, spell them alike. If they are two, rename one, or give the "
                    "column as an ordered category in Parquet."
                )
                fault = f"has {label!r}, and there is also the label {other!r}"
                raise column.error(int(row), fault, advice)


def _likeness(label: str) -> str:
    """Return what is left of a label without its case, spaces and punctuation.

    "A+" stays apart from "A", and "plot 1.12" from "plot 11.2". "007" is like "7".
    """
    if (number := number_in(label)) is not None:
        return str(number.as_integer_ratio())
    folded = unicodedata.normalize("NFKC", label).casefold()
    return re.sub(r"(?<=\d)(\W+|_)(?=\d)|[\s\0.,;:_*'\"]", r"\1", folded)


def _order_labels(columns: Collection[TextColumn], union: set[str]) -> list[str]:
    """Order labels as the first table or category that lists them does, and the rest by name."""
    sources = [each.column.source for each in columns]
    for column, text in columns:
        is_about_them = sources.count(column.source) == 1 or len(text.labels) == len(union)
        if column.is_ordered or (text.has_one_row_each and is_about_them):
            return [*text.labels, *in_order(union - set(text.labels))]
    return in_order(union)


def _merged(names: Collection[str], links: Iterable[set[str]]) -> list[list[str]]:
    """Split names into the groups that some links connect."""
    groups = [{name} for name in names]
    for link in links:
        joined = set().union(*(group for group in groups if group & link))
        groups = [group for group in groups if not group & link] + [joined]
    return [[name for name in names if name in group] for group in groups if group]
