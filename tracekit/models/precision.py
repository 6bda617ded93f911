"""Falling back to float32 for a model that JAX cannot run in float64. This imports no JAX."""

import re
from collections.abc import Callable
from typing import TypeVar

from tracekit.errors import ModelError, held_warnings, warn
from tracekit.models.checks import users_line
from tracekit.validation import describe

T = TypeVar("T")

_NAMES_A_DTYPE = re.compile(r"\b(float|u?int|[fisu])(32|64)\b")


def in_float64_if_possible(attempt: Callable[[str], T], *, is_news: bool = True) -> T:
    """Return `attempt("float64")` or, if the model fails there over a dtype, that in "float32".

    The user is told of that if it `is_news`.
    """
    held: list[str] = []
    token = held_warnings.set(held)
    try:
        return attempt("float64")
    except ModelError as error:
        if not _may_come_from_precision(cause := error.__cause__):
            raise
        assert cause is not None
        failure = f"{users_line(cause)} ({describe(cause).rstrip(':')})"
        held.clear()  # The second attempt repeats them.
    finally:
        held_warnings.reset(token)
        for message in held:
            warn(message)
    result = attempt("float32")
    if is_news:
        warn(
            f"The model runs in float32, because in float64 it fails{failure}. To have it run in "
            "float64, leave out any dtype that it fixes, and give it NumPy's arrays, not JAX's."
        )
    return result


def _may_come_from_precision(error: BaseException | None) -> bool:
    text = str(error or "")
    return bool(_NAMES_A_DTYPE.search(text)) and "RESOURCE_EXHAUSTED" not in text
