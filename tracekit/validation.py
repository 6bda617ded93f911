"""Checks of what users pass in, and the wording that their messages share."""

import contextlib
import difflib
import importlib.util
import math
import numbers
import operator
import re
from collections.abc import Iterable, Mapping
from typing import Any, SupportsIndex

from tracekit.errors import InputError, TracekitError


def whole_number(name: str, value: object, minimum: int, maximum: int | None = None) -> int:
    """Return `value` as an int, or raise unless it is whole and within bounds. 1e5 is whole."""
    number = None
    if isinstance(value, float) and value.is_integer():
        number = int(value)
    elif isinstance(value, SupportsIndex) and not isinstance(value, bool):
        with contextlib.suppress(TypeError):  # an array that is not one integer
            number = operator.index(value)
    if number is None or number < minimum or (maximum is not None and number > maximum):
        bounds = f"of at least {minimum}" if maximum is None else f"from {minimum} to {maximum}"
        raise InputError(f"{name} must be a whole number {bounds}, not {value!r}.")
    return number


def seconds(name: str, value: object) -> float:
    """Return `value` as a number of seconds, or raise if it is not one."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) >= 0:
        raise InputError(f"{name} must be a number of seconds, 0 or more, not {value!r}.")
    return min(float(value), 1e9)  # a lock cannot wait for infinity


def real_between(name: str, value: object, low: float, high: float = math.inf) -> float:
    """Return `value` as a float, or raise unless it lies strictly between the bounds."""
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Real)
        or not low < float(value) < high
    ):
        bounds = f"above {low:g}" if high == math.inf else f"between {low:g} and {high:g}"
        raise InputError(f"{name} must be a number {bounds}, not {value!r}.")
    return float(value)


def check_model_args(value: object) -> None:
    """Raise unless `model_args` is a tuple or a list."""
    if not isinstance(value, tuple | list):
        raise InputError(
            f"model_args must be a tuple, not {type(value).__name__}. "
            "Write model_args=(x,) for one argument, or use model_kwargs for a dict."
        )


def mapping(name: str, value: object) -> dict[str, Any]:
    """Return a copy of a mapping, or an empty dict for None. Raise for anything else."""
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise InputError(f"{name} must be a dict, not {type(value).__name__}.")
    return dict(value)


def names_of(name: str, value: object) -> list[str] | None:
    """Return one name or several as a list, or None for None. Raise for anything else."""
    if value is None:
        return None
    names = [value] if isinstance(value, str) or not isinstance(value, Iterable) else list(value)
    if not names or not all(isinstance(each, str) for each in names):
        raise InputError(f"{name} must name at least one site, not {value!r}.")
    return [str(each) for each in names]


def require_package(module: str, need: str, *, extra: str) -> None:
    """Raise unless an optional package is installed. `need` is like "chunks needs Dask"."""
    if importlib.util.find_spec(module) is None:
        raise TracekitError(f"{need}. Install that, or this project's [{extra}] extra.")


def listing(names: Iterable[object], limit: int = 8) -> str:
    """Quote names for a message, such as "'a', 'b' and 3 more"."""
    shown = [repr(name) for name in names]
    more = f" and {len(shown) - limit} more" if len(shown) > limit else ""
    return ", ".join(shown[:limit]) + more if shown else "none"


def near_match(name: object, known: Iterable[str]) -> str | None:
    """Return the known name that `name` is probably a misspelling of, if there is one."""
    folded = {candidate.casefold(): candidate for candidate in known}
    matches = difflib.get_close_matches(str(name).casefold(), folded, n=1)
    return folded[matches[0]] if matches else None


def suggestion(name: object, known: Iterable[str]) -> str:
    """Return the sentence to follow a report of an unknown name: a near match, or the choices."""
    choices = list(known)
    match = near_match(name, choices)
    return f"Did you mean {match!r}?" if match else f"Choose from: {listing(choices)}."


def printable(text: object) -> str:
    """Return text as one line with control characters escaped, so it cannot drive a terminal."""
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
    """Return the text with the user, password and query removed from every URL."""
    return re.sub(r"://[^\s'\"]*", lambda url: split_credentials(url[0])[0], text)


def describe(error: BaseException) -> str:
    """Return another library's exception as one short line, to quote in a message of ours."""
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
