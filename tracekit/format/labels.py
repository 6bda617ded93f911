"""The attribute in which a fit records the labels of its text columns, to code new data alike."""

import json
from collections.abc import Collection, Mapping
from typing import TypeVar

CODINGS_ATTRIBUTE = "data_labels"

T = TypeVar("T")


def with_labels_of(attrs: Mapping[str, T], dims: Collection[str]) -> dict[str, T | str]:
    """Return attributes whose record has only those columns that label one of these dimensions."""
    kept: dict[str, T | str] = {
        key: value for key, value in attrs.items() if key != CODINGS_ATTRIBUTE
    }
    try:
        records = json.loads(str(attrs[CODINGS_ATTRIBUTE]))
        records = {name: each for name, each in records.items() if set(each["dims"]) & set(dims)}
    except (ValueError, TypeError, KeyError, AttributeError):
        return dict(attrs)  # There is no such record, or the attribute is the user's own.
    return kept | {CODINGS_ATTRIBUTE: json.dumps(records)} if records else kept
