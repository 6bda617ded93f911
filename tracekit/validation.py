"""Checks of what users pass in, and the wording that their messages share."""

import difflib
import math
import numbers
import operator
import re
from collections.abc import Iterable, Mapping
from typing import Any

from tracekit.errors import InputError


def whole_number(name: str, value: Any, least: int, most: int | None = None) -> int:
    """`value` as an int within bounds. A float such as 1e5 passes if it is whole."""
    try:
        whole = isinstance(value, float) and value.is_integer()
        number = int(value) if whole else operator.index(value)
    except TypeError:
        number = least - 1
    if isinstance(value, bool) or number < least or (most is not None and number > most):
        bounds = f"of at least {least}" if most is None else f"from {least} to {most}"
        raise InputError(f"{name} must be a whole number {bounds}, not {value!r}.")
    return number


def seconds(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) >= 0:
        raise InputError(f"{name} must be a number of seconds, 0 or more, not {value!r}.")
    return min(float(value), 1e9)  # a lock cannot wait for infinity


def real_between(name: str, value: Any, low: float, high: float = math.inf) -> float:
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not real or not low < float(value) < high:
        bounds = f"above {low:g}" if high == math.inf else f"between {low:g} and {high:g}"
        raise InputError(f"{name} must be a number {bounds}, not {value!r}.")
    return float(value)


def mapping(name: str, value: Any) -> dict[Any, Any]:
    """A copy of an optional mapping."""
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise InputError(f"{name} must be a dict, not {type(value).__name__}.")
    return dict(value)


def names_of(name: str, value: Any) -> list[str] | None:
    """One name or several, as a list."""
    if value is None:
        return None
    names = [value] if isinstance(value, str) or not isinstance(value, Iterable) else list(value)
    if not names or not all(isinstance(each, str) for each in names):
        raise InputError(f"{name} must name at least one site, not {value!r}.")
    return names


def listing(names: Iterable[object], most: int = 8) -> str:
    shown = [repr(name) for name in names]
    more = f" and {len(shown) - most} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + more if shown else "none"


def near_match(name: object, known: Iterable[str]) -> str | None:
    folded = {candidate.casefold(): candidate for candidate in known}
    matches = difflib.get_close_matches(str(name).casefold(), folded, n=1)
    return folded[matches[0]] if matches else None


def suggestion(name: object, known: Iterable[str]) -> str:
    """The sentence that follows the report of an unknown name."""
    choices = list(known)
    match = near_match(name, choices)
    return f"Did you mean {match!r}?" if match else f"Choose from: {listing(choices)}."


def printable(text: object) -> str:
    """One line with no control characters, so that users' text cannot drive a terminal."""
    line = " ".join(part.strip() for part in str(text).strip().split("\n"))
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)


def split_credentials(url: str) -> tuple[str, str, str]:
    """Split a URL into what is safe to show, its user and password, and its query."""
    scheme, separator, rest = url.partition("://")
    place, _, query = rest.partition("?")
    # A password may hold "/" or "?", a query "@", and so may a bucket's key.
    if "@" in query and re.match(r"[^/@\[]*:(?!\d+(/|$))[^@]*$", place):
        user, _, rest = rest.rpartition("@")
        place, _, query = rest.partition("?")
    elif re.search(r"(^|://)[^/]*[:@]", place.replace("::", "")):
        user, _, place = place.rpartition("@")
    else:
        user = ""
    return scheme + separator + place, user, query


def without_credentials(text: str) -> str:
    """Every URL in `text` without its user, password and query."""
    return re.sub(r"://[^\s'\"]*", lambda url: split_credentials(url[0])[0], text)


def describe(error: BaseException) -> str:
    """Someone else's exception, short enough to quote in a message of ours."""
    text = without_credentials(str(error)).strip()
    if "Traceback (most recent call last)" in text:  # how JAX reports a callback's error
        text = text.splitlines()[-1]
    text = text.split("\n\n")[0]
    text = printable(text.split(" [source locations=")[0]).rstrip(".")
    if len(text) > 400:  # the cause may come first or last
        text = f"{text[:250]} ... {text[-150:]}"
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def plural(count: int, noun: str) -> str:
    """Return a count with its noun, such as "1 chain" or "2,000 draws"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
