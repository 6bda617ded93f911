"""Running the user's model: at which line it fails, and whether it would not in float32.

Importing this file imports no JAX.
"""

import contextlib
import logging
import re
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from tracekit.errors import ModelError, TracekitError, TracekitWarning, held_warnings, warn
from tracekit.validation import describe, printable

_LIBRARY_FOLDERS = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    str(Path(__file__).parents[1]) + "/",
    "<frozen",
)


T = TypeVar("T")

_NAMES_A_DTYPE = re.compile(r"\b(float|u?int|[fisu])(32|64)\b")


@contextlib.contextmanager
def model_errors(doing: str) -> Iterator[None]:
    """Turn an exception from the user's model into a `ModelError` that names the user's line."""
    try:
        yield
    except (TracekitError, TracekitWarning):  # The user may have turned warnings into errors.
        raise
    except Exception as error:
        raise ModelError(
            f"{doing} failed{users_line(error)}: {describe(error)}. "
            "Check the model and its arguments."
        ) from error


def users_line(error: BaseException) -> str:
    """Return " at FILE, line N" for the last line of the user's that led to an error, if any."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(_LIBRARY_FOLDERS)]
    return f" at {printable(Path(own[-1].filename).name)}, line {own[-1].lineno}" if own else ""


@contextlib.contextmanager
def may_fail(doing: str) -> Iterator[None]:
    """Log an exception and continue, for a step that a valid model need not support."""
    try:
        yield
    except Exception:
        logging.getLogger(__name__).debug("%s failed.", doing, exc_info=True)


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
