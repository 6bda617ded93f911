"""Running the user's model, and saying at which of its lines it fails."""

import contextlib
import logging
import sysconfig
import traceback
from collections.abc import Iterator
from pathlib import Path

from tracekit.errors import ModelError, TracekitError, TracekitWarning
from tracekit.validation import describe, printable

CHECK_THE_MODEL = "Check the model and its arguments."

_LIBRARY_FOLDERS = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    str(Path(__file__).parents[1]) + "/",
    "<frozen",
)


@contextlib.contextmanager
def model_errors(doing: str, advice: str = CHECK_THE_MODEL) -> Iterator[None]:
    """Turn an exception from the user's model into a `ModelError` that names the user's line."""
    try:
        yield
    except (TracekitError, TracekitWarning):  # The user may have turned warnings into errors.
        raise
    except Exception as error:
        raise ModelError(
            f"{doing} failed{users_line(error)}: {describe(error)}. {advice}"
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
