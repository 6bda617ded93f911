"""Attributes as tagged JSON that keeps their types, and as plain values for other readers."""

import datetime
import json
import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from tracekit.errors import InputError, warn
from tracekit.format.arrays import Attributes

_TAG = "$type"

# Each type's name, class, and conversions to and from text. A subclass stands before its base.
_AS_TEXT: dict[str, tuple[type, Callable[[Any], str], Callable[[str], object]]] = {
    "float": (float, lambda value: repr(float(value)), float),
    "complex": (complex, repr, complex),
    "bytes": (bytes, bytes.hex, bytes.fromhex),
    "datetime": (datetime.datetime, datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    "date": (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "path": (PurePath, str, Path),
}
_COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset}

# Keys that every format takes, and that mean nothing to xarray or to HDF5's dimension scales.
_PLAIN_KEY = re.compile(r"(?!(?:coordinates|tracekit_manifest|CLASS|NAME)$)[^\W_][\w.-]{0,99}")


def encode_attrs(attrs: Mapping[str, object]) -> dict[str, object]:
    """Return attributes as JSON, in which a value that JSON lacks is tagged with its type."""
    encoded = {}
    for key, value in attrs.items():
        if not isinstance(key, str):
            raise InputError(f"Attribute names must be text; write {str(key)!r} for {key!r}.")
        try:
            encoded[key] = _encode(value, key)
        except RecursionError:
            raise InputError(f"The attribute {key!r} contains itself. Leave it out.") from None
    return encoded


def decode_attrs(encoded: Mapping[str, object]) -> dict[str, object]:
    """Return the attributes that `encode_attrs` was given."""
    return {key: _decode(value) for key, value in encoded.items()}


def plain_attrs(encoded: Mapping[str, object]) -> Attributes:
    """Return encoded attributes as readers without tracekit see them.

    Text and numbers stay as they are, and all else becomes JSON text.
    """
    return {
        key: _plain(value)
        for key, value in decode_attrs(encoded).items()
        if _PLAIN_KEY.fullmatch(key)
    }


def json_attrs(attrs: Mapping[str, object]) -> dict[str, object]:
    """Return attributes as strict JSON, without their exact types."""
    return {key: _untyped(value) for key, value in attrs.items()}


def _encode(value: object, key: str) -> object:
    """Return one value as tagged JSON. `key` names its attribute in a warning."""
    if hasattr(value, "__array__") and (array := np.asarray(value)).dtype.kind in "biufcmMU":
        items = array.astype("int64") if array.dtype.kind in "mM" else array
        return {
            _TAG: "numpy",
            "dtype": array.dtype.str,
            "shape": None if isinstance(value, np.generic) else list(array.shape),
            "value": _encode(items.ravel().tolist(), key),
        }
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float) and math.isfinite(value):
        return value
    if isinstance(value, list):
        return [_encode(item, key) for item in value]
    if isinstance(value, Mapping):
        if all(type(name) is str and name != _TAG for name in value):
            return {name: _encode(item, key) for name, item in value.items()}
        return {_TAG: "dict", "value": [_encode(list(pair), key) for pair in value.items()]}
    for name, collection in _COLLECTIONS.items():
        if isinstance(value, collection):
            return {_TAG: name, "value": [_encode(item, key) for item in value]}
    for name, (kind, to_text, _) in _AS_TEXT.items():
        if isinstance(value, kind):
            return {_TAG: name, "value": to_text(value)}
    warn(f"The attribute {key!r} holds a {type(value).__name__}, which is stored as text.")
    return str(value)


def _decode(value: object) -> Any:
    """Return the value that `_encode` was given."""
    if isinstance(value, list):
        return [_decode(item) for item in value]
    if not isinstance(value, dict):
        return value
    if _TAG not in value:
        return {name: _decode(item) for name, item in value.items()}
    tag, content = value[_TAG], _decode(value["value"])
    if tag == "numpy":
        dtype = np.dtype(value["dtype"])
        array = np.array(content, "int64" if dtype.kind in "mM" else dtype).astype(dtype)
        return array[0] if value["shape"] is None else array.reshape(value["shape"])
    if tag == "dict":
        return dict(content)
    return _COLLECTIONS[tag](content) if tag in _COLLECTIONS else _AS_TEXT[tag][2](content)


def _plain(value: object) -> str | int | float:
    """Return one value as a number or text that every format can hold."""
    value = _untyped(value)
    if type(value) is float or (type(value) is int and abs(value) < 2**63):
        return value
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text.replace("\0", "").encode(errors="backslashreplace").decode()


def _untyped(value: object) -> object:
    """Return one value as strict JSON, with text for whatever JSON lacks."""
    if isinstance(value, np.ndarray | np.generic):
        return _untyped((value.astype(str) if value.dtype.kind in "mM" else value).tolist())
    if isinstance(value, dict):
        return {str(name): _untyped(item) for name, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_untyped(item) for item in value]
    finite = isinstance(value, float) and math.isfinite(value)
    return value if finite or value is None or isinstance(value, str | int) else str(value)
