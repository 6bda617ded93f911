"""The `--scheduler` option."""

import contextlib
import importlib.util
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from tracekit.errors import ClusterError, InputError, TracekitError
from tracekit.redaction import errors_without_secrets
from tracekit.target import Target
from tracekit.validation import describe, printable, without_credentials

Scheduler = Annotated[
    str | None, Option(metavar="ADDRESS", help="Work on this Dask cluster; or its scheduler file.")
]


@contextlib.contextmanager
def client_of(scheduler: str | None) -> Iterator[Any]:
    if scheduler is None:
        yield None
        return
    if importlib.util.find_spec("distributed") is None:
        raise TracekitError("--scheduler needs Dask. Install this project's [dask] extra.")
    from distributed import Client

    shown, file = printable(without_credentials(scheduler)), Path(scheduler).expanduser()
    if not file.is_file() and ":" not in scheduler:  # Dask would wait for such a file for ever
        raise InputError(
            f"{shown!r} is neither a scheduler file nor an address like tcp://host:8786."
        )
    where = {"scheduler_file": str(file)} if file.is_file() else {"address": scheduler}
    try:
        with errors_without_secrets(Target(scheduler)):
            client = Client(**where)
    except Exception as error:
        raise ClusterError(
            f"Could not reach a scheduler at {shown}: {describe(error)}. Check that it is running."
        ) from error
    with client:
        yield client
